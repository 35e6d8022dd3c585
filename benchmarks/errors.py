"""Each answer's estimated error against its true one, and what estimates and corrections cost.

    python -m benchmarks errors                          the built-in problems
    python -m benchmarks errors rlc_circuit footbridge   built-ins, or files in examples/, by name

--runs DIR holds a finished run for each, as DIR/<name>; any that is missing is trained first. The truth is
the problem's reference, the example's independent solution, or else the solver's own. Times are the
processor's, a case, with the solvers set up. `python -m benchmarks serving trust` has the refusals.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from benchmarks import measure, problems
from benchmarks.trial import Compared, Trial, built_in, finished, outside, strangers, taken
from opnet.errors import UserError
from opnet.fields import Points
from opnet.report.wording import duration
from opnet.runs.surrogate import Surrogate

#: The family's cases: as many as take so many operations to solve, within these limits.
BUDGET, FEWEST_CASES, MOST_CASES = 3e10, 16, 256
#: Outside inputs of each kind.
EACH = 4
#: A correction is asked for this share of the operator's median error.
CORRECTED = 0.03


def solvable_strangers(few: Tensor) -> Iterator[Tensor]:
    """A positive function, such as a speed or a temperature, stays above its least value."""
    if (least := few.min()) <= 0:
        return strangers(few)
    return (least + own.abs() for own in strangers(few - least))


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def measured(name: str, op: Surrogate, solution: Callable | None) -> tuple[Compared, Compared]:
    """Prints the problem's row."""
    trial, generator = Trial(op, solution), torch.manual_seed(problems.SEED)
    count = int(min(max(BUDGET / trial.solver.cost, FEWEST_CASES), MOST_CASES))
    count = count if trial.problem.inputs else 1
    drawn = trial.problem.draw(count, generator)
    family, fresh = drawn.sensors, trial.problem.draw(count, generator).sensors
    inside = trial.compared(family, drawn)
    beyond = trial.compared(outside(trial.problem, family, EACH, solvable_strangers))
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
    parser.add_argument("problems", nargs="*", default=built_in())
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
        found[name] = measured(name, finished(arguments.runs, str(file)), solutions.get(file))
    plot(found, figure := arguments.runs / "errors.png")
    print(f"The estimates are plotted in {figure}.")
