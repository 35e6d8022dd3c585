"""pyMOR's greedy reduced basis on the thermal block, timed beside opnet by the benchmark `hard`."""

import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy.interpolate import LinearNDInterpolator

import opnet
from benchmarks import measure

BLOCKS, LOW, HIGH = 3, 0.1, 1.0
#: pyMOR's grid, whose lines follow the blocks' edges; its training set; and the size of its basis.
INTERVALS, TRAINING_SET, MODES = 99, 1000, 60
#: opnet answers so many cases at once, at so many points. pyMOR's query gives only the coefficients.
BATCH, POINTS = 1000, 16
#: opnet's times may be this share of pyMOR's.
TARGET = 0.5


def _seconds(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def with_pymor(conductivities: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Its answers, (cases, points); the seconds of its training, without imports; and those of a query."""
    from pymor import basic

    basic.set_log_levels({"pymor": "ERROR"})
    began = time.perf_counter()
    problem = basic.thermal_block_problem((BLOCKS, BLOCKS), (LOW, HIGH))
    model, parts = basic.discretize_stationary_cg(problem, diameter=1 / (INTERVALS - 0.5))
    coercivity = basic.ExpressionParameterFunctional("min(diffusion)", model.parameters)
    reductor = basic.CoerciveRBReductor(
        model, product=model.h1_0_semi_product, coercivity_estimator=coercivity
    )
    training = problem.parameter_space.sample_randomly(TRAINING_SET)
    reduced = basic.rb_greedy(model, reductor, training, max_extensions=MODES)["rom"]
    seconds = time.perf_counter() - began

    cases = [model.parameters.parse(row) for row in conductivities]
    nodal = np.stack([reductor.reconstruct(reduced.solve(case)).to_numpy().ravel() for case in cases], axis=1)
    answers = LinearNDInterpolator(parts["grid"].centers(2), nodal)(points).T
    return answers, seconds, _seconds(lambda: reduced.solve(cases[0]), repeats=200)


def compare(run: measure.Trained, truth: Path) -> None:
    """The problem's inputs are k0 to k8, row by row, and its output is T."""
    if not find_spec("pymor"):
        print("\npyMOR is not installed (the extra `peers`), so thermal_block is compared with nothing.")
        return
    inputs, outputs, _, grid, points = measure.stored_solution(truth)
    if grid:
        points = dict(
            zip(grid, (own.ravel() for own in np.meshgrid(*grid.values(), indexing="ij")), strict=True)
        )
    names = [f"k{block}" for block in range(BLOCKS**2)]
    theirs, training, query = with_pymor(
        np.column_stack([inputs[name] for name in names]), np.column_stack([points["x"], points["y"]])
    )
    op, true = opnet.load(run.folder), outputs["T"].reshape(theirs.shape)
    batch = dict(zip(names, np.random.default_rng(0).uniform(LOW, HIGH, (len(names), BATCH)), strict=True))
    few = {name: own[:POINTS] for name, own in points.items()}
    a_case = _seconds(lambda: op.predict(batch, points=few), repeats=5) / BATCH
    errors = [
        measure.case_errors(own, true).mean() for own in (theirs, op.predict(inputs, points=points)["T"])
    ]

    measure.print_head("`thermal_block`", "Error", "Training", "A case", "")
    measure.print_row("pyMOR", f"{errors[0]:.1e}", f"{training:.1f} s", f"{1e3 * query:.3f} ms", "")
    met = run.seconds <= TARGET * training and a_case <= TARGET * query
    taken = (
        f"{run.seconds:.1f} s ({TARGET * training:.1f})",
        f"{1e3 * a_case:.3f} ms ({1e3 * TARGET * query:.3f})",
    )
    measure.print_row("opnet", f"{errors[1]:.1e}", *taken, "met" if met else "MISSED")
