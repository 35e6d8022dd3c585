"""A trained operator beside the truth, on inputs from its family and from outside it."""

import contextlib
import io
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

import opnet
from benchmarks import problems, textbook
from benchmarks.on_shapes import solved_on_shape
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source
from opnet.runs.correction import corrector_of
from opnet.runs.correction.ladder import own_solver
from opnet.runs.refusals import cases_outside
from opnet.runs.solved import Question, as_expressions, gather, solved_in_batches
from opnet.runs.surrogate import Surrogate
from opnet.solvers.reference import call_reference
from opnet.solvers.solver import Solver

PROBLEMS = Path(__file__).parent.parent / "conf" / "problem"
#: Points an axis at which the true error is taken, by the number of coordinates.
POINTS = {1: 1000, 2: 100, 3: 24, 4: 10}
#: The kinds of input from outside a family. A scalar goes up to this share of its range past an end.
KINDS, BEYOND = 7, 0.5
#: An answer that is this wrong, or not finite, need only be called so.
USELESS = 10.0

Inputs = Mapping[str, Tensor]


def built_in() -> list[str]:
    return sorted(file.stem for file in PROBLEMS.glob("*.yaml") if "equations:" in file.read_text())


def finished(runs: Path, problem: str) -> Surrogate:
    """`problem` is a built-in's name, or a file."""
    if not (folder := runs / Path(problem).stem).exists():
        with contextlib.redirect_stdout(io.StringIO()):
            opnet.train([f"problem={problem}", f"hydra.run.dir={folder}"])
    return opnet.load(folder)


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
    """The truth is the problem's reference, or else `solution`, or else the solver's own."""

    def __init__(self, op: Surrogate, solution: Callable | None = None) -> None:
        named = op.run.config["problem"].get("reference")
        self.op, self.corrector = op, corrector_of(op.run)
        self.reference = pkgutil.resolve_name(named) if named else solution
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


def size_of(values: Tensor) -> Tensor:
    """Each case's root mean square, shaped to broadcast against the cases."""
    return values.reshape(len(values), -1).square().mean(1).sqrt().view(-1, *[1] * (values.ndim - 1))


def strangers(family: Tensor) -> Iterator[Tensor]:
    """Inputs from outside a family: five times its amplitude, and steps, spikes and rougher fields.

    Each shape comes alone, and added to a member of the family at 0.3% to 100% of that member's size.
    """
    yield 5 * family
    count, shape = len(family), family.shape[1:]

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty_like(size_of(family)).uniform_(low, high)

    axes = torch.meshgrid(*(torch.linspace(0, 1, length) for length in shape), indexing="ij")
    steps = math.prod((axis > uniform(0.05, 0.9)).double() for axis in axes)
    squares = sum((axis - uniform(0, 1)) ** 2 for axis in axes)
    spikes = torch.exp(-squares / (1 / min(shape) + uniform(0, 0.1)) ** 2)
    widths = uniform(0.005, 0.08).flatten().tolist()
    rough = [gaussian_filter(torch.randn(shape).double().numpy(), [w * n for n in shape]) for w in widths]
    for odd in (steps, spikes, torch.from_numpy(np.stack(rough))):
        odd = odd * size_of(family) / size_of(odd) * torch.randn(count).sign().view_as(size_of(odd))
        yield odd
        yield family + odd * 10 ** uniform(-2.5, 0)


def past_the_ranges(problem: Problem, count: int) -> dict[str, Tensor]:
    """Each range in turn is overshot."""
    unit = torch.rand(count, len(problem.ranges), dtype=torch.float64)
    for case, row in enumerate(unit):
        row[case % len(row)] = 1 + BEYOND * row[case % len(row)]
    return problem.at(unit, torch.default_generator).sensors


def outside(
    problem: Problem, family: Inputs, each: int, unlike: Callable[[Tensor], Iterator[Tensor]] = strangers
) -> dict[str, Tensor]:
    """So many of each kind of function `unlike` the family; without functions, scalars past their ranges."""
    if not any(own.ndim > 1 for own in family.values()):
        return past_the_ranges(problem, KINDS * each) if problem.inputs else {}
    few = taken(family, slice(each))
    return {name: torch.cat([*unlike(own)] if own.ndim > 1 else [own] * KINDS) for name, own in few.items()}
