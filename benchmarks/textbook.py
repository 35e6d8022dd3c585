"""The textbook DeepONet recipe in plain PyTorch: the baseline for opnet's errors and times.

    python -m benchmarks textbook textbook_beam textbook_hybrid --seeds 0 1 2
    python -m benchmarks textbook --unit

It shares no code with opnet. A seed changes the weights and the physics points, never the cases.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from math import pi

import torch
from torch import Tensor, nn

TEST_CASES = 100
PHYSICS_PAIRS = 4096
PHYSICS_WEIGHT = 10
STRING_MODES = 10

Solution = Callable[[Tensor], Tensor]
"""From points (count, coordinates) to the true values (cases, count)."""


def even(count: int, end: float = 1) -> Tensor:
    return torch.linspace(0, end, count, dtype=torch.float64)


def midpoints(start: float, end: float, count: int = 50) -> Tensor:
    return start + (end - start) * (torch.arange(count, dtype=torch.float64) + 0.5) / count


def draws(test: bool) -> torch.Generator:
    return torch.Generator().manual_seed(2 if test else 1)


def conduction(cases: int, test: bool) -> tuple[Tensor, Solution]:
    values = [60] if test else [value for value in range(10, 120, 10) if value != 60][:cases]
    hot_end = torch.tensor(values, dtype=torch.float64)[:, None]
    return hot_end, lambda points: hot_end * points[:, 0]


def beam(cases: int, test: bool) -> tuple[Tensor, Solution]:
    weights = 2 * torch.rand(cases, 7, generator=draws(test), dtype=torch.float64) - 1
    k = pi * torch.arange(1, 4, dtype=torch.float64)[:, None]

    def combine(constant: Tensor, waves: Tensor) -> Tensor:
        return weights @ torch.cat([constant[None], waves.real, waves.imag])

    def deflection(points: Tensor) -> Tensor:
        # For the load exp(i k x): a particular solution, plus the cubic that meets the four end conditions.
        x, z = points[:, 0], 1j * k
        free_end = torch.exp(z) * (z**2 * x**2 / 2 + z**3 * (x**3 / 6 - x**2 / 2))
        return combine(-(x**4) / 24 + x**3 / 6 - x**2 / 4, (1 + z * x + free_end - torch.exp(z * x)) / k**4)

    sensors = even(20)
    return combine(torch.ones_like(sensors), torch.exp(1j * k * sensors)), deflection


def sine_series(
    modes: int, evolve: Callable[[Tensor, Tensor], Tensor], cases: int, test: bool
) -> tuple[Tensor, Solution]:
    k = torch.arange(1, modes + 1, dtype=torch.float64)
    weights = torch.randn(cases, modes, generator=draws(test), dtype=torch.float64) * k**-1.5
    rate = pi * k[:, None]
    return (
        weights @ torch.sin(rate * even(128)),
        lambda points: weights @ (torch.sin(rate * points[:, 0]) * evolve(rate, points[:, 1])),
    )


def heat(cases: int, test: bool) -> tuple[Tensor, Solution]:
    return sine_series(20, lambda rate, t: torch.exp(-(rate**2) * t), cases, test)


def string(cases: int, test: bool) -> tuple[Tensor, Solution]:
    return sine_series(STRING_MODES, lambda rate, t: torch.cos(rate * t), cases, test)


@dataclass(frozen=True)
class Recipe:
    draw: Callable[[int, bool], tuple[Tensor, Solution]]
    cases: int
    points: int = 128
    times: Tensor | None = None
    end: float | None = None
    width: int = 64
    p: int = 64
    steps: int = 20_000
    lr: float = 1e-3
    halving: float = 0.5
    fourier_time: bool = False
    physics: bool = False


SHORT_RECORD = Recipe(string, 40, times=even(9, 0.25)[1:], end=0.5, fourier_time=True)
PRESETS = {
    "textbook_conduction": Recipe(conduction, 10, 25, width=32, p=16, steps=2000, lr=5e-4, halving=1),
    "textbook_beam": Recipe(beam, 200, 25, width=32, p=16, steps=5000, halving=1),
    "textbook_heat": Recipe(heat, 100, times=0.5 * even(32) ** 2, end=0.5),
    "textbook_wave": Recipe(string, 40, times=even(33)[1:], end=1, fourier_time=True),
    "textbook_record": SHORT_RECORD,
    "textbook_hybrid": replace(SHORT_RECORD, physics=True),
}


def network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in (inputs, width, width, width):
        layers += [nn.Linear(size, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


class DeepONet(nn.Module):
    def __init__(self, recipe: Recipe, sensors: int) -> None:
        super().__init__()
        self.recipe = recipe
        features = 1 + (2 * STRING_MODES if recipe.fourier_time else recipe.times is not None)
        self.branch = network(sensors, recipe.width, recipe.p)
        self.trunk = network(features, recipe.width, recipe.p)

    def basis(self, points: Tensor) -> Tensor:
        if self.recipe.times is None:
            return self.trunk(points)
        x = points[:, :1]
        if self.recipe.fourier_time:
            phase = pi * torch.arange(1, STRING_MODES + 1) * points[:, 1:]
            points = torch.cat([x, torch.cos(phase), torch.sin(phase)], dim=1)
        return x * (1 - x) * self.trunk(points)

    def forward(self, inputs: Tensor, points: Tensor) -> Tensor:
        """(cases, sensors) and (count, coordinates) give (cases, count)."""
        return self.branch(inputs) @ self.basis(points).T


def grid(x: Tensor, t: Tensor | None) -> Tensor:
    return x[:, None] if t is None else torch.cartesian_prod(x, t)


def physics_loss(model: DeepONet, inputs: Tensor, end: float) -> Tensor:
    def pairs(latest: float) -> tuple[Tensor, Tensor, Tensor]:
        x = torch.rand(PHYSICS_PAIRS).requires_grad_()
        t = (latest * torch.rand(PHYSICS_PAIRS)).requires_grad_()
        chosen = coefficients[torch.randint(len(inputs), (PHYSICS_PAIRS,))]
        return (chosen * model.basis(torch.stack([x, t], dim=1))).sum(dim=1), x, t

    def slope(values: Tensor, *along: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(values.sum(), along, create_graph=True)

    coefficients = model.branch(inputs)
    u, x, t = pairs(end)
    u_x, u_t = slope(u, x, t)
    residual = (slope(u_t, t)[0] - slope(u_x, x)[0]) / (STRING_MODES * pi) ** 2
    u, _, t = pairs(0)
    return residual.square().mean() + slope(u, t)[0].square().mean()


def start(preset: str, seed: int = 0) -> tuple[DeepONet, Iterator[None]]:
    """An untrained model, and an endless iterator that takes one training step an item."""
    recipe = PRESETS[preset]
    inputs, solution = recipe.draw(recipe.cases, False)
    points = grid(even(recipe.points), recipe.times)
    inputs, points, values = inputs.float(), points.float(), solution(points).float()
    torch.manual_seed(seed)
    model = DeepONet(recipe, inputs.shape[1])

    def training() -> Iterator[None]:
        while True:
            loss = (model(inputs, points) - values).square().mean()
            if recipe.physics and recipe.end:
                loss = loss + PHYSICS_WEIGHT * physics_loss(model, inputs, recipe.end)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            yield

    optimizer = torch.optim.Adam(model.parameters(), lr=recipe.lr)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5000, gamma=recipe.halving)
    return model, training()


def timed(training: Iterator[None], steps: int) -> float:
    began = time.perf_counter()
    for _ in islice(training, steps):
        pass
    return time.perf_counter() - began


@torch.no_grad()
def errors(model: DeepONet) -> dict[str, float | None]:
    """The mean relative L2 error of unseen cases, inside the record and beyond it."""
    recipe = model.recipe
    inputs, solution = recipe.draw(TEST_CASES, True)

    def error(times: Tensor | None) -> float:
        points = grid(midpoints(0, 1, 100), times)
        truth = solution(points)
        return ((model(inputs.float(), points.float()) - truth).norm(dim=1) / truth.norm(dim=1)).mean().item()

    if recipe.times is None or recipe.end is None:
        return {"interpolation": error(None), "extrapolation": None}
    recorded = recipe.times[-1].item()
    beyond = error(midpoints(recorded, recipe.end)) if recorded < recipe.end else None
    return {"interpolation": error(midpoints(0, recorded)), "extrapolation": beyond}


def run(preset: str, seed: int, steps: int | None = None) -> dict[str, str | float | None]:
    model, training = start(preset, seed)
    steps = PRESETS[preset].steps if steps is None else steps
    seconds = timed(training, steps)
    return {"preset": preset, "seed": seed, "steps": steps, **errors(model), "seconds": seconds}


def unit_seconds() -> float:
    """R, the benchmarks' unit of time: the hybrid run's 20,000 steps, estimated from 200."""
    _, training = start("textbook_hybrid")
    timed(training, 10)
    return 100 * timed(training, 200)


def string_forward() -> tuple[DeepONet, Tensor, Tensor]:
    """The string's untrained model, one input and a 128x32 grid, for timing `model(inputs, points)`."""
    model, _ = start("textbook_hybrid")
    return model, string(1, True)[0].float(), grid(even(128), even(32, 0.5)).float()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the textbook recipe; print a JSON line a run.")
    parser.add_argument("presets", nargs="*", help=f"any of {', '.join(PRESETS)}; all by default")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, help="in place of each preset's own")
    parser.add_argument("--unit", action="store_true", help="only measure R, the unit of time")
    arguments = parser.parse_args()
    if unknown := [preset for preset in arguments.presets if preset not in PRESETS]:
        parser.error(f"no preset '{unknown[0]}'; choose from {', '.join(PRESETS)}")
    if arguments.unit:
        print(json.dumps({"unit_seconds": unit_seconds()}))
        return
    for seed in arguments.seeds:
        for preset in arguments.presets or PRESETS:
            print(json.dumps(run(preset, seed, arguments.steps)), flush=True)
