"""DeepXDE with ZCS for physics and its Cartesian-product DeepONet for data.

The networks, functions and points are those of its own ZCS example. `as_documented` is that example as it
stands. Otherwise it gets what makes it faster or more accurate: exact walls, a decaying rate, and conditions
written as residuals, since DeepXDE's own classes for them loop over the functions in Python.
"""

import os

import numpy as np
import torch

from benchmarks.peers.contests import Contest, Material, Race

os.environ["DDE_BACKEND"] = "pytorch"
import deepxde as dde

LAYERS, RATE, FUNCTIONS_A_STEP = [128, 128, 128], 1e-3, 50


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


def physics(contest: Contest, material: Material) -> dde.data.Data:
    def residuals(shift: dict, u: torch.Tensor, f: torch.Tensor) -> list[torch.Tensor]:
        lazy = dde.zcs.LazyGrad(shift, u)
        inside = contest.residual(lambda *orders: lazy.compute(orders) if any(orders) else u, f)
        if contest.as_documented:
            return [inside]
        starts = [u - f * contest.starts_at_input, *([lazy.compute((0, 1))] if contest.at_rest else [])]
        return [inside, *(miss * at_start for miss in starts)]

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(0, 1), dde.geometry.TimeDomain(0, contest.end))
    if contest.as_documented:
        zeros = [kind(domain, lambda _: 0, lambda _, on: on) for kind in (dde.icbc.DirichletBC, dde.icbc.IC)]
        pde = dde.data.TimePDE(domain, residuals, zeros, num_domain=200, num_boundary=40, num_initial=20)
    else:
        pde = dde.data.TimePDE(domain, residuals, [], num_domain=contest.points, num_initial=60)
    # Weighted so that a mean over all points is a mean over those at the start.
    at_start = torch.from_numpy(pde.train_x[:, 1] == 0).float()
    at_start /= at_start.mean().sqrt()
    sensors = np.linspace(0, 1, material.functions.shape[1])[:, None]
    family = Family(material.fine.numpy())
    return dde.zcs.PDEOperatorCartesianProd(pde, family, sensors, len(family.fine), [0], 1, FUNCTIONS_A_STEP)


def train(contest: Contest, material: Material, race: Race) -> None:
    dde.config.set_random_seed(0)
    sizes = [material.functions.shape[1], *LAYERS], [contest.feature_count, *LAYERS]
    net = dde.nn.DeepONetCartesianProd(*sizes, "tanh", "Glorot normal")
    net.apply_feature_transform(contest.features)
    if contest.walls and not contest.as_documented:
        net.apply_output_transform(lambda given, u: u * 4 * given[1][:, 0] * (1 - given[1][:, 0]))
    if record := material.record:
        cases = (record.inputs.numpy(), record.points.numpy()), record.values.float().numpy()
        model = dde.Model(dde.data.TripleCartesianProd(*cases, *cases), net)
    else:
        model = dde.zcs.Model(physics(contest, material), net)
    model.compile("adam", lr=RATE, decay=("step", race.steps // 4, 0.5), verbose=0)

    class Timing(dde.callbacks.Callback):
        def on_train_begin(self) -> None:
            race.start()

        def on_batch_end(self) -> None:
            step = model.train_state.step
            race.after(step, lambda *given: net(given), last=step == race.steps)

    # One step more than is wanted keeps DeepXDE's closing evaluation off the clock.
    model.train(race.steps + 1, display_every=race.steps + 1, callbacks=[Timing()], verbose=0)
