"""neuraloperator's FNO, with the settings of its tutorial "Training an FNO on Darcy-Flow".

On trajectories it learns one step, and is rolled out. There it departs from the tutorial where that helps
it: it predicts the change, and minimises the L2 error. On a line it has more modes, and no grid channel.
"""

import torch
from neuralop import H1Loss, LpLoss
from neuralop.models import FNO
from neuralop.training import AdamW
from torch import Tensor

BATCH = 32


def learn(inputs: Tensor, outputs: Tensor, epochs: int, stepping: bool):
    """A function from (cases, *grid) to the same."""
    axes = inputs.ndim - 1
    model = FNO(
        n_modes=(64,) if axes == 1 else (16,) * axes,
        in_channels=1,
        out_channels=1,
        hidden_channels=32,
        positional_embedding=None if stepping and axes == 1 else "grid",
    )
    spread, mean = torch.std_mean(outputs - inputs if stepping else outputs)
    size = inputs.std() if stepping else 1.0

    def answer(given: Tensor) -> Tensor:
        found = mean + spread * model(given[:, None] / size)[:, 0]
        return given + found if stepping else found

    optimizer = AdamW(model.parameters(), lr=8e-3, weight_decay=1e-4)
    loss = LpLoss(d=axes) if stepping else H1Loss(d=axes)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(inputs)).split(BATCH):
            optimizer.zero_grad()
            loss(answer(inputs[batch])[:, None], outputs[batch, None]).backward()
            optimizer.step()
        schedule.step()
    return torch.no_grad()(answer)


def train(inputs: Tensor, outputs: Tensor, epochs: int):
    """The outputs are (cases, *grid), or trajectories (cases, times, *grid) that start from the inputs."""
    if outputs.ndim == inputs.ndim:
        return learn(inputs, outputs, epochs, stepping=False)
    before = torch.cat([inputs[:, None], outputs[:, :-1]], dim=1)
    step = learn(before.flatten(0, 1), outputs.flatten(0, 1), epochs, stepping=True)

    def rollout(state: Tensor) -> Tensor:
        return torch.stack([state := step(state) for _ in range(outputs.shape[1])], dim=1)

    return rollout
