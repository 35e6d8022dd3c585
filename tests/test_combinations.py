"""Every pair of settings either trains, or is refused beforehand by name."""

import math
import random
from itertools import combinations, product

import pytest
import torch
from serving_runs import selected

from opnet.errors import UserError
from opnet.fit.loop import GradientDescent
from opnet.planning.supply import Supply
from opnet.report.metrics import errors, even_grid

PROBLEMS = {
    "rod": """
        domain: {x: [0, 1], t: [0, 0.5]}
        inputs: {f: {over: [x], sensors: 12, family: sine, modes: 2}}
        outputs: [u]
        equations: ["u_t = 0.1 * u_xx", "u(0, t) = 0", "u(1, t) = 0", "u(x, 0) = f"]""",
    "nonlinear_ring": """
        domain: {x: [0, 1]}
        inputs: {f: {over: [x], sensors: 17, family: fourier, modes: 2}, a: {range: [1, 2]}}
        outputs: [u, q]
        equations: ["q = u_x", "a * u + u**3 - q_x = f", "u(0) = u(1)", "q(0) = q(1)"]""",
    "one_beam": """
        domain: {x: [0, 2]}
        outputs: [u]
        equations: [u_xxxx = 1, u(0) = 0, u_x(0) = 0, u_xx(2) = 0, u_xxx(2) = 0]""",
    "block": """
        domain: {x: [0, 1], y: [0, 1], z: [0, 1], t: [0, 1]}
        inputs: {a: {range: [1, 2]}}
        outputs: [u]
        equations: ["u_t = a * x * y + z", "u(x, y, z, 0) = 0"]""",
}
OPTIONS = {
    "problem": ["rod", "nonlinear_ring", "one_beam"],
    "model": ["spectral", "separable", "deeponet", "stacked", "fused", "modulated"],
    "features": ["identity", "fourier_time", "fourier", "chebyshev", "kernel"],
    "constraint": ["auto", "envelope", "soft"],
    "loss": ["data", "physics", "hybrid"],
    "optimizer": ["soap", "adam"],
    "dtype": ["float32", "float64"],
}
CLASHES = [
    ("model=spectral", "features=identity"),
    ("model=spectral", "features=fourier_time"),
    ("features=kernel", "loss=physics"),
]


def covering():
    """A few combinations that hold, between them, every pair of options that can go together."""
    every = product(*([f"{group}={option}" for option in options] for group, options in OPTIONS.items()))
    pairs = {row: set(combinations(row, 2)) for row in every}
    allowed = [row for row in pairs if pairs[row].isdisjoint(CLASHES)]
    random.Random(0).shuffle(allowed)
    missing, chosen = set().union(*(pairs[row] for row in allowed)), []
    while missing:
        chosen.append(max(allowed, key=lambda row: len(pairs[row] & missing)))
        missing -= pairs[chosen[-1]]
    return [" ".join(row) for row in chosen]


@pytest.fixture
def plan(tmp_path):
    def plan(settings):
        problem, *typed = settings.split()
        (tmp_path / "problem.yaml").write_text(PROBLEMS[problem.removeprefix("problem=")])
        typed += [f"problem={tmp_path / 'problem.yaml'}", "steps=2"]
        return selected(*typed)

    return plan


def error_of(facts, operator):
    supply = Supply(facts.solver)
    test = supply.observe(supply.draw("test", 2), even_grid(facts.signature, 9))[1]
    return errors(operator, facts.signature, test, None)["interpolation"]


@pytest.mark.parametrize(
    "settings",
    [
        *covering(),
        "problem=nonlinear_ring loss=hybrid",
        "problem=block model=spectral loss=physics",
        "problem=block model=separable loss=hybrid",
    ],
)
def test_a_combination_trains(plan, settings):
    facts, candidate = plan(settings)
    operator = candidate.operator
    before = torch.nn.utils.parameters_to_vector(operator.parameters()).clone()
    fitter = GradientDescent(candidate.plan, facts.problem, candidate.train, 0, trust=False)
    (progress,) = fitter.fit(operator, {"steps": 2})
    assert 0 < progress.losses["total"] < math.inf and math.isfinite(error_of(facts, operator))
    assert not torch.equal(before, torch.nn.utils.parameters_to_vector(operator.parameters()))
    assert "dtype" not in settings or settings.endswith(str(operator.like.dtype).removeprefix("torch."))


@pytest.mark.parametrize(
    "settings",
    [
        "problem=rod loss=data constraint=auto dtype=float64",
        "problem=rod loss=physics constraint=soft dtype=float32",
        "problem=rod loss=hybrid constraint=envelope model=spectral features=chebyshev",
        "problem=one_beam",
    ],
)
def test_least_squares_needs_no_steps(plan, settings):
    facts, candidate = plan(f"{settings} optimizer=lstsq")
    assert candidate.plan.recipe is None and error_of(facts, candidate.operator) < 1e-4


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *((f"problem=rod {' '.join(pair)}", next(s for s in pair if "features" in s)) for pair in CLASHES),
        ("problem=rod optimizer=lstsq model=deeponet", "model=deeponet"),
        ("problem=rod optimizer=lstsq features=fourier", "features=fourier"),
        ("problem=nonlinear_ring optimizer=lstsq", "a * u"),
        ("problem=rod model=pod loss=physics", "model=pod"),
        ("problem=one_beam model=pod loss=data", "model=pod"),
    ],
)
def test_a_clash_is_refused_by_name(plan, settings, named):
    with pytest.raises(UserError) as refusal:
        plan(settings)
    assert named in str(refusal.value)
