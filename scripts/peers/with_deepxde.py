"""DeepXDE in its fastest modes, with the networks, rate, functions and points of its own ZCS example."""

import os

import numpy as np
import torch
from peers.contests import Contest, Material, Race

os.environ["DDE_BACKEND"] = "pytorch"
import deepxde as dde

LAYERS, RATE, FUNCTIONS_A_STEP = [128, 128, 128], 5e-4, 50


class Family(dde.data.function_spaces.FunctionSpace):
    """The functions that every rival gets. A function's one feature is its number."""

    def __init__(self, fine: np.ndarray) -> None:
        self.fine, self.positions = fine, np.linspace(0, 1, fine.shape[1])

    def random(self, size: int) -> np.ndarray:
        return np.arange(size)

    def eval_one(self, feature: int, x: np.ndarray) -> np.ndarray:
        return np.interp(x, self.positions, self.fine[feature]).astype(np.float32)

    def eval_batch(self, features: np.ndarray, xs: np.ndarray) -> np.ndarray:
        return np.stack([self.eval_one(feature, xs[:, 0]) for feature in features])


def physics(contest: Contest, material: Material, built_in_walls: bool) -> dde.data.Data:
    def residuals(shift: dict, u: torch.Tensor, f: torch.Tensor) -> list[torch.Tensor]:
        lazy = dde.zcs.LazyGrad(shift, u)
        found = [contest.residual(lambda *orders: lazy.compute(orders) if any(orders) else u, f)]
        # ZCS has no condition on a derivative, so rest is a residual that counts only at the start.
        return [*found, lazy.compute((0, 1)) * at_start] if contest.at_rest else found

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, contest.end))
    start = (lambda _, f: f) if contest.starts_at_input else (lambda _: 0)
    conditions = [dde.icbc.IC(domain, start, lambda _, on: on)]
    if penalised_walls := contest.walls and not built_in_walls:
        conditions.append(dde.icbc.DirichletBC(domain, lambda _: 0, lambda _, on: on))
    # 260 points in all. Where the walls need none, the start gets theirs.
    on_walls = 40 * penalised_walls
    pde = dde.data.TimePDE(domain, residuals, conditions, 200, on_walls, 60 - on_walls)
    at_start = torch.from_numpy(pde.train_x[:, 1] == 0) / (10 * np.pi)
    sensors = np.linspace(0, 1, material.functions.shape[1])[:, None]
    family = Family(material.fine.numpy())
    return dde.zcs.PDEOperatorCartesianProd(pde, family, sensors, len(family.fine), [0], 1, FUNCTIONS_A_STEP)


def train(contest: Contest, material: Material, race: Race) -> None:
    dde.config.set_random_seed(0)
    sizes = [material.functions.shape[1], *LAYERS], [contest.feature_count, *LAYERS]
    net = dde.nn.DeepONetCartesianProd(*sizes, "tanh", "Glorot normal")
    net.apply_feature_transform(contest.features)
    # The string gets the textbook's help. diffusion_reaction stays as DeepXDE's example has it.
    if built_in_walls := contest.walls and contest.starts_at_input:
        net.apply_output_transform(lambda given, u: u * 4 * given[1][:, 0] * (1 - given[1][:, 0]))
    if record := material.record:
        cases = (record.inputs.numpy(), record.points.numpy()), record.values.float().numpy()
        model = dde.Model(dde.data.TripleCartesianProd(*cases, *cases), net)
    else:
        model = dde.zcs.Model(physics(contest, material, built_in_walls), net)
    model.compile("adam", lr=RATE, verbose=0)

    class Timing(dde.callbacks.Callback):
        def on_train_begin(self) -> None:
            race.start()

        def on_batch_end(self) -> None:
            step = model.train_state.step
            race.after(step, lambda *given: net(given), last=step == race.steps)

    # One step more than is wanted keeps DeepXDE's closing evaluation off the clock.
    model.train(race.steps + 1, display_every=race.steps + 1, callbacks=[Timing()], verbose=0)
