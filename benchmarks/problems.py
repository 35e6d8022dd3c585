"""The problems in examples/, each trained with no settings and checked against an independent solution.

    python -m benchmarks problems first                  every problem that solutions/first.py solves
    python -m benchmarks problems hard                   stiff, chaotic, oscillating and the like
    python -m benchmarks problems shapes                 holes, solids, shapes that vary, a mesh file
    python -m benchmarks problems second footbridge --unit 1500 --out runs

Each run is timed as a whole command. The solutions share no code with opnet's solvers, and no run sees them.
Errors are `centered`: relative to the truth less its overall mean.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
import torch

import opnet
from benchmarks import measure, textbook
from benchmarks.solutions import first, hard, second, shapes
from opnet.config import problem_file
from opnet.fields import Points
from opnet.numerics.curved import holds
from opnet.problem.problem import Problem, read_problem
from opnet.solvers.reference import call_reference

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
CASES, SEED = 16, 7919
#: Test points an axis, by the number of coordinates.
POINTS = {1: 400, 2: 50, 3: 20}
#: On a shape, each case is tested at those of so many random points in the box that lie in it.
POINTS_ON_A_SHAPE = 4000
#: The solutions are good to about this, so a reported error is not judged below it.
FLOOR = 1e-7


@dataclass(frozen=True)
class ProblemSet:
    """A module with a function for each problem, named like its file in `folder`, and the set's targets."""

    module: ModuleType
    median: float
    worst: float
    speedup: int
    folder: Path = EXAMPLES

    @property
    def solutions(self) -> dict[Path, Callable]:
        files = sorted(self.folder.glob("*.yaml"))
        return {file: getattr(self.module, file.stem) for file in files if hasattr(self.module, file.stem)}


SETS = {
    "first": ProblemSet(first, 5e-4, 5e-3, 30),
    "second": ProblemSet(second, 5e-4, 5e-3, 30),
    "hard": ProblemSet(hard, 1e-4, 5e-3, 25),
}
SOLUTIONS = {file: function for own in SETS.values() for file, function in own.solutions.items()}
SETS["shapes"] = ProblemSet(shapes, 2e-4, 3e-3, 12, EXAMPLES / "shapes")


def read(file: Path) -> Problem:
    return read_problem(problem_file.read_problem(file))


def independent_error(
    file: Path, run: Path, solutions: Mapping[Path, Callable] = SOLUTIONS
) -> tuple[float, str]:
    """A run's error on fresh cases, averaged over cases and then outputs, and what `predict` refused."""
    if solutions[file].__module__ == shapes.__name__:
        return error_on_shape(run, solutions[file])
    problem = read(file)
    sample = problem.draw(CASES, torch.Generator().manual_seed(SEED))
    grid = {
        name: textbook.midpoints(*ends, POINTS[len(problem.domain)]) for name, ends in problem.domain.items()
    }
    truth = call_reference(solutions[file], problem, sample, Points(tuple(grid.values()), grid=True))
    inputs = {name: values.numpy() for name, values in sample.sensors.items()}
    found, refusal = measure.answer(run, inputs, grid={name: axis.numpy() for name, axis in grid.items()})
    errors = [
        measure.case_errors(found[name], true.numpy(), float(true.mean())) for name, true in truth.items()
    ]
    return float(np.mean(errors)), refusal


def error_on_shape(run: Path, solution: Callable) -> tuple[float, str]:
    """The same for a function of `solutions/shapes.py`. Its points are even in area or volume."""
    stored = opnet.load(run).run
    problem, generator = read_problem(stored.config["problem"]), torch.Generator().manual_seed(SEED)
    sample, errors, refusals = problem.draw(CASES, generator), [], []
    for case in range(CASES):
        inputs = {name: own[case : case + 1] for name, own in sample.sensors.items()}
        empty = torch.empty(1, POINTS_ON_A_SHAPE, dtype=torch.float64)
        coords = [empty.clone().uniform_(*ends, generator=generator) for ends in problem.domain.values()]
        anywhere = Points(tuple(coords), grid=False)
        if problem.shape.file:
            inside = holds(stored.operator.mesh.simplices, stored.operator.mesh.rest[None], anywhere)
        else:
            inside = problem.shape.contains(anywhere, inputs)
        points = {name: own[inside].numpy() for name, own in zip(problem.domain, coords, strict=True)}
        numbers = {name: float(own) for name, own in inputs.items()}
        found, refusal = measure.answer(run, numbers, points=points)
        truth = solution(**points, **numbers, **problem.constants)
        errors += [measure.case_errors(found[name], own[None], own.mean()) for name, own in truth.items()]
        refusals.append(refusal)
    return float(np.mean(errors)), max(refusals)


def percent(error: float | None) -> str:
    return "" if error is None else "failed" if math.isinf(error) else f"{100 * error:.2g}%"


def table(problems: ProblemSet, names: list[str], seeds: list[int], out: Path, unit: float) -> None:
    measure.print_head("Problem", "Seed", "Status", "Route", "True", "Reported", "Time", "")
    errors, seconds, remarks, solutions = [], [], {}, problems.solutions
    for file in (file for file in solutions if not names or file.stem in names):
        for seed in seeds:
            run = measure.train([f"problem={file}", f"seed={seed}"], out / f"{file.stem}-{seed}")
            error, refusal = independent_error(file, run.folder, solutions) if run.answers else (math.inf, "")
            reported = run.metrics.get("centered")
            flatters = reported is not None and error > measure.HONEST_FACTOR * max(reported, FLOOR)
            measure.print_row(
                f"`{file.stem}`",
                str(seed),
                run.status,
                run.route,
                percent(error),
                percent(reported),
                measure.timing(run.seconds, unit, None),
                "UNDER-REPORTED" if flatters else "REFUSED" if refusal else "",
            )
            errors.append(error)
            seconds.append(run.seconds)
            remarks[f"{file.stem}, seed {seed}"] = run.complaint or refusal
    for label, choose, target in (
        ("Median", statistics.median, problems.median),
        ("Worst", max, problems.worst),
    ):
        met = choose(errors) <= target and choose(seconds) <= unit / problems.speedup
        figures = f"{percent(choose(errors))} ({percent(target)})", ""
        taken = measure.timing(choose(seconds), unit, problems.speedup)
        measure.print_row(label, "", "", "", *figures, taken, "met" if met else "MISSED")
    measure.print_remarks(remarks)


def main(sets: Mapping[str, ProblemSet] = SETS) -> None:
    parser = measure.table_parser(__doc__, seeds=[0])
    parser.add_argument("set", choices=sets)
    parser.add_argument("names", nargs="*", help="only these problems")
    arguments = parser.parse_intermixed_args()
    known = [file.stem for file in sets[arguments.set].solutions]
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"there is no problem {unknown[0]}; choose from {', '.join(known)}")
    table(sets[arguments.set], arguments.names, arguments.seeds, *measure.prepare(arguments))
