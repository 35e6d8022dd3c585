"""Each answer's estimated error against its true one, and what estimates and corrections cost.

    python -m benchmarks errors                          the built-in problems
    python -m benchmarks errors rlc_circuit footbridge   built-ins, or files in examples/, by name

--runs DIR holds a finished run for each, as DIR/<name>; any that is missing is trained first. The truth is
the problem's reference, the example's independent solution, or else the solver's own. Times are the
processor's, a case, with the solvers set up. `python -m benchmarks serving trust` has the refusals.
"""

import argparse
import math
import pkgutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import measure, problems, serving, textbook
from benchmarks.on_shapes import solved_on_shape
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source
from opnet.report.wording import duration
from opnet.runs.correction import corrector_of
from opnet.runs.correction.ladder import own_solver
from opnet.runs.refusals import cases_outside
from opnet.runs.solved import Question, as_expressions, gather, solved_in_batches
from opnet.runs.surrogate import Surrogate
from opnet.solvers.reference import call_reference
from opnet.solvers.solver import Solver

#: Points an axis at which the true error is taken, by the number of coordinates.
POINTS = {1: 1000, 2: 100, 3: 24, 4: 10}
#: The family's cases: as many as take so many operations to solve, within these limits.
BUDGET, FEWEST_CASES, MOST_CASES = 3e10, 16, 256
#: Outside inputs of each of seven kinds. A scalar goes up to this share of its range past an end.
EACH, BEYOND = 4, 0.5
#: A correction is asked for this share of the operator's median error.
CORRECTED = 0.03
#: An answer that is this wrong, or not finite, need only be called so.
USELESS = 10.0

Inputs = Mapping[str, Tensor]


class Compared(NamedTuple):
    """`true` is never below the solver's own error, which is all that an estimate can then give.

    Neither is below the accuracy of the independent solutions.
    """

    true: Tensor
    estimated: Tensor

    @property
    def within_two(self) -> str:
        ratios = self.estimated.clamp(max=USELESS) / self.true.clamp(max=USELESS)
        return f"{int(((ratios > 0.5) & (ratios < 2)).sum())} of {len(ratios)}"


class Trial:
    def __init__(self, op: Surrogate, reference: Callable | None) -> None:
        self.op, self.corrector, self.reference = op, corrector_of(op.run), reference
        self.problem: Problem = self.corrector.problem
        solver, cause = own_solver(op.run.config, Source(self.problem, {}), None, trust=True)
        assert solver, cause
        self.solver: Solver = solver
        count = POINTS[len(op.domain)]
        self.grid = {name: textbook.midpoints(*ends, count) for name, ends in self.corrector.spans.items()}
        self.points, self.roots = Points(tuple(self.grid.values()), grid=True), torch.ones(())
        if "t" in self.grid:
            # The times crowd at the start, where diffusion wipes out a rough input, and its error with it.
            (start, end), unit = self.corrector.spans["t"], textbook.midpoints(0, 1, count)
            self.grid["t"].copy_(start + (end - start) * unit**3)
            self.roots = self.points.along(list(self.grid).index("t"), unit)

    def solved(self, inputs: Inputs, points: Points) -> dict[str, Tensor]:
        sample = self.problem.through(inputs)
        outputs = {name: Field(name, (0,) * len(self.grid)) for name in self.problem.outputs}
        batches = solved_in_batches(
            self.solver, sample, torch.ones(len(sample), dtype=torch.bool), self.solver.solve
        )
        return gather(batches, len(sample), Question(as_expressions(outputs), points)).fields

    def true_errors(self, inputs: Inputs, found: Inputs, drawn: Sample | None = None) -> Tensor:
        """NaN for a case that has no true solution to go by. Inputs that were `drawn` are known exactly."""
        count = len(next(iter(found.values())))
        try:
            if self.reference and self.problem.shape:
                truth = solved_on_shape(self.reference, self.problem, inputs, self.points, found)
            elif self.reference:
                truth = call_reference(
                    self.reference, self.problem, drawn or self.problem.through(inputs), self.points
                )
            else:
                truth = self.solved(inputs, self.points)
        except UserError:
            if count == 1:
                return torch.tensor([math.nan])
            cases = [slice(case, case + 1) for case in range(count)]
            return torch.cat([self.true_errors(taken(inputs, own), taken(found, own)) for own in cases])
        misses = [
            self.norm(torch.as_tensor(found[name]).nan_to_num(math.inf) - own) / self.norm(own)
            for name, own in truth.items()
        ]
        return torch.stack(misses).amax(0) if misses else torch.full((count,), math.nan)

    def norm(self, values: Tensor) -> Tensor:
        return (self.roots * values.double()).nan_to_num(0, math.inf, math.inf).flatten(1).norm(dim=1)

    def compared(self, inputs: Inputs, drawn: Sample | None = None) -> Compared:
        true = self.true_errors(inputs, self.op.predict(inputs, self.grid, allow_outside=True), drawn)
        found, known = self.corrector.estimates(inputs, ~cases_outside(self.op.run, inputs)), ~true.isnan()
        accuracy = (found.solver * found.plain / found.centered).nan_to_num(0)
        return Compared(
            *(own[known].clamp(min=problems.FLOOR) for own in (true.maximum(accuracy), found.plain))
        )


def taken(values: Inputs, cases: slice) -> dict[str, Tensor]:
    return {name: own[cases] for name, own in values.items()}


def outside(problem: Problem, family: Inputs) -> dict[str, Tensor]:
    """Steps, spikes, rougher and larger functions; in a problem that has none, scalars past their ranges."""
    if any(own.ndim > 1 for own in family.values()):
        few = taken(family, slice(EACH))
        return {
            name: unlike(own, family[name]) if own.ndim > 1 else torch.cat([own] * 7)
            for name, own in few.items()
        }
    if not problem.inputs:
        return {}
    unit = torch.rand(7 * EACH, len(problem.ranges), dtype=torch.float64)
    for case, row in enumerate(unit):
        row[case % len(row)] = 1 + BEYOND * row[case % len(row)]
    return problem.at(unit, torch.default_generator).sensors


def unlike(few: Tensor, family: Tensor) -> Tensor:
    """A positive function, such as a speed or a temperature, stays above the family's least value."""
    if (least := family.min()) <= 0:
        return torch.cat(list(serving.strangers(few)))
    return least + torch.cat(list(serving.strangers(few - least))).abs()


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def measured(name: str, op: Surrogate, reference: Callable | None) -> tuple[Compared, Compared]:
    """Prints the problem's row."""
    trial, generator = Trial(op, reference), torch.manual_seed(problems.SEED)
    count = int(min(max(BUDGET / trial.solver.cost, FEWEST_CASES), MOST_CASES))
    count = count if trial.problem.inputs else 1
    drawn = trial.problem.draw(count, generator)
    family, fresh = drawn.sensors, trial.problem.draw(count, generator).sensors
    inside, beyond = trial.compared(family, drawn), trial.compared(outside(trial.problem, family))
    few = {name: axis[:: len(axis) // 4] for name, axis in trial.grid.items()}
    points = Points(tuple(few.values()), grid=True)
    trial.solved(taken(family, slice(1)), points)  # A solver may keep a factorisation from its first case.
    estimating = seconds(lambda: op.error(fresh))
    solving = seconds(lambda: trial.solved(fresh, points))

    tolerance = max(CORRECTED * float(inside.true.median()), 10 * trial.solver.error, 10 * problems.FLOOR)
    try:
        missed = (
            trial.true_errors(family, op.predict(family, trial.grid, tolerance=tolerance), drawn).max()
            / tolerance
        )
        gain = solving / seconds(lambda: op.predict(fresh, few, tolerance=tolerance))
        corrected = f"{tolerance:.0e}", f"{missed:.2g}", f"{gain:.1f}"
    except UserError:
        corrected = f"{tolerance:.0e}", "refused", ""
    costs = duration(solving / count), f"{solving / estimating:.1f}"
    measure.print_row(f"`{name}`", inside.within_two, beyond.within_two, *costs, *corrected)
    return inside, beyond


def plot(found: Mapping[str, tuple[Compared, Compared]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes, ends = figure.subplots(), torch.tensor([problems.FLOOR / 3, 10.0])
    axes.fill_between(ends, ends / 2, 2 * ends, color="0.88", label="within a factor of two")
    for name, (inside, beyond) in found.items():
        (marks,) = axes.loglog(*inside, ".", markersize=3, label=name)
        axes.loglog(*beyond, "x", markersize=4, color=marks.get_color())
    axes.set(xlabel="true error, or the solver's own if larger", ylabel="op.error", xlim=ends, ylim=ends)
    axes.set_title("Dots are the family's inputs, and crosses lie outside it", fontsize=10)
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("problems", nargs="*", default=serving.built_in())
    parser.add_argument("--runs", type=Path, default=Path("outputs/serving"))
    arguments, found = parser.parse_intermixed_args(), {}
    measure.print_head(
        "Problem",
        "Within 2x, inside (95%)",
        "Outside (95%)",
        "A solve",
        "Over an estimate (5)",
        "Tolerance",
        "Worst error over it (1)",
        "A solve over a correction (3)",
    )
    solutions = problems.SOLUTIONS | problems.SETS["shapes"].solutions
    for name in arguments.problems:
        file = next(problems.EXAMPLES.rglob(f"{name}.yaml"), Path(name))
        op = serving.finished(arguments.runs, str(file))
        named = op.run.config["problem"].get("reference")
        found[name] = measured(name, op, pkgutil.resolve_name(named) if named else solutions.get(file))
    plot(found, figure := arguments.runs / "errors.png")
    print(f"The estimates are plotted in {figure}.")
