"""The textbook's networks, Adam and nested reverse-mode autograd, in plain PyTorch."""

from functools import cache

import torch
from torch import Tensor

from benchmarks import textbook
from benchmarks.peers.contests import Contest, Material, Race


def train(contest: Contest, material: Material, race: Race) -> None:
    torch.manual_seed(0)
    branch = textbook.network(material.functions.shape[1], 64, 64)
    trunk = textbook.network(contest.feature_count, 64, 64)

    def basis(points: Tensor) -> Tensor:
        x = points[:, :1]
        return trunk(contest.features(points)) * (x * (1 - x) if contest.walls else 1)

    def answer(inputs: Tensor, points: Tensor) -> Tensor:
        return branch(inputs) @ basis(points).T

    def pairs(coefficients: Tensor, latest: float) -> tuple:
        """Derivatives at fresh (function, point) pairs, and the function's value at each."""
        cases, places = (torch.randint(count, (textbook.PHYSICS_PAIRS,)) for count in material.fine.shape)
        x = (places / (material.fine.shape[1] - 1)).requires_grad_()
        t = (latest * torch.rand(len(x))).requires_grad_()

        @cache
        def u(in_x: int, in_t: int) -> Tensor:
            if not in_x + in_t:
                return (coefficients[cases] * basis(torch.stack([x, t], dim=1))).sum(1)
            lower, along = (u(in_x - 1, in_t), x) if in_x else (u(0, in_t - 1), t)
            return torch.autograd.grad(lower.sum(), along, create_graph=True)[0]

        return u, material.fine[cases, places]

    def misses() -> list[Tensor]:
        if record := material.record:
            return [answer(record.inputs, record.points) - record.values.float()]
        coefficients = branch(material.functions)
        (start, f), (inside, source) = pairs(coefficients, 0), pairs(coefficients, contest.end)
        found = [contest.residual(inside, source), start(0, 0) - f * contest.starts_at_input]
        found += [start(0, 1)] if contest.at_rest else []
        for u in (start, inside):
            u.cache_clear()  # or its graphs would wait for the garbage collector, and count as memory
        return found

    optimizer = torch.optim.Adam([*branch.parameters(), *trunk.parameters()], lr=1e-3)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5000, gamma=0.5)
    race.start()
    for step in range(1, race.steps + 1):
        optimizer.zero_grad()
        sum(miss.square().mean() for miss in misses()).backward()
        optimizer.step()
        schedule.step()
        race.after(step, answer, last=step == race.steps)
