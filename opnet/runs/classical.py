"""A problem's cases by the classical solver alone: `opnet.solve`, with no operator and no run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opnet.errors import RunFailed, UserError
from opnet.model.chunks import count_cases
from opnet.planning.facts import complete_domain
from opnet.planning.supply import BATCH
from opnet.problem.expression import Node
from opnet.problem.problem import Problem, read_problem
from opnet.problem.ranges import Range
from opnet.problem.source import Source
from opnet.report.metrics import even_grid
from opnet.report.wording import counted, percent
from opnet.runs.correction.ladder import own_solver
from opnet.runs.predictions import Predictions
from opnet.runs.questions import (
    as_points,
    check_size,
    grid_order,
    read_coordinates,
    read_expression,
    read_inputs,
)
from opnet.runs.refusals import UNSOLVED_THERE, listed, refuse_off_the_shape, refuse_outside_the_domain
from opnet.runs.solved import Batch, Question, gather, solved_in_batches
from opnet.solvers.solver import Solver

#: Not a valid name, so it meets none of the user's. It is one within a case's shape, and NaN elsewhere.
INSIDE = "(inside)"
#: What a figure shows: so many cases and fields, at so many points an axis for each number of coordinates.
FIGURE_CASES, FIGURE_FIELDS, FIGURE_POINTS = 2, 6, {1: 1001, 2: 201, 3: 41, 4: 17}


class Classical(NamedTuple):
    """`first` is the first batch of cases, which can still be read anywhere."""

    answers: Predictions
    first: Batch
    expressions: dict[str, Node]

    def figure(self) -> bytes:
        """The first cases on an even grid, as a PNG."""
        from opnet.report.figures import sections, sheet, stills  # matplotlib is slow to import
        from opnet.report.figures.scene import PlotData, View

        signature = self.first.solver.problem.signature
        grid = even_grid(signature, FIGURE_POINTS[len(signature.domain)])
        axes = {name: axis.numpy() for name, axis in zip(signature.domain, grid.coords, strict=True)}
        views = [
            [
                sections.flatten(View(name, f"case {case}", PlotData(axes, values, grid=True)))
                for case, values in enumerate(own[:FIGURE_CASES].numpy())
            ]
            for name, own in self.first.at(self.expressions, grid).items()
        ]
        with sheet.style():
            return stills.prediction(views[:FIGURE_FIELDS], None)


def read_settings(overrides: Sequence[str], config_dir: str | None = None) -> tuple[dict[str, Any], Problem]:
    from opnet.config.compose import compose  # `opnet predict` has no use for Hydra

    if not any(word.startswith(("problem=", "experiment=")) for word in overrides):
        raise UserError("Name the problem to solve, as in problem=rod.yaml.")
    config = compose(overrides, config_dir)
    if "equations" not in config["problem"]:
        raise UserError("There are no equations to solve. Name a problem that has some: problem=FILE.")
    complete_domain(config["problem"])
    problem = read_problem(config["problem"])
    if problem.unknowns:
        raise UserError(
            f"The constant '{next(iter(problem.unknowns))}' is unknown, so there is nothing to solve yet. "
            "Give it a value, or fit it with `opnet train`."
        )
    return config, problem


def solve(
    config: Mapping[str, Any],
    problem: Problem,
    inputs: Mapping[str, Any],
    grid: Mapping[str, Any] | None = None,
    points: Mapping[str, Any] | None = None,
    fields: Sequence[str] | None = None,
) -> Classical:
    signature, names = problem.signature, list(problem.domain)
    values = read_inputs(inputs, signature, False, config["tolerance"])
    values = {name: own.detach().cpu().double() for name, own in values.items()}
    if grid is not None and points is not None:
        raise UserError("Give either a grid or points, not both.")
    asked, given = even_grid(signature), points if grid is None else grid
    if given is not None:
        asked = as_points(read_coordinates(given, signature, grid is not None), grid is not None)
    wanted = [fields] if isinstance(fields, str) else fields or problem.outputs
    expressions = {name: read_expression(name, problem) for name in wanted}
    count = count_cases(values)
    check_size(asked, count, len(expressions), torch.float64)
    refuse_outside_the_domain(signature, asked)

    solver, sample = _solver_for(config, problem, values), problem.through(values)
    question = Question(expressions | {INSIDE: 1.0}, asked, quantities=True)
    # The cases of a figure are a batch of their own, so that no others are read on its grid.
    shown = torch.arange(count) < (FIGURE_CASES if count > BATCH // 8 else count)
    (first,), batches = (solved_in_batches(solver, sample, own, solver.solve) for own in (shown, ~shown))
    found = gather(_with_own_meshes(config, problem, chain([first], batches)), count, question)
    _refuse_failures(found.error, config["tolerance"], solver)
    inside = found.fields.pop(INSIDE).isfinite()
    if not asked.grid:
        refuse_off_the_shape(signature, inside, asked, UNSOLVED_THERE)
    return Classical(
        found.predictions(names, asked).in_order(grid_order(signature, grid)), first, expressions
    )


def _solver_for(config: Mapping[str, Any], problem: Problem, inputs: Mapping[str, Tensor]) -> Solver:
    """Set up on these very cases. If that fails, the family's solver shows which of them are to blame."""
    try:
        solver, cause = own_solver(config, Source(_spanning(problem, inputs), inputs), None, trust=True)
    except UserError:
        if not (problem.shape and problem.shape.inputs and count_cases(inputs) > 1):
            raise
        return _solver_for(config, problem, {name: own[:1] for name, own in inputs.items()})
    if not solver and problem.drawable and count_cases(inputs) > 1:
        solver, _ = own_solver(config, Source(problem, {}), None, trust=True)
    if not solver:
        raise RunFailed(f"No solver can be trusted with this problem: {cause}.")
    return solver


def _with_own_meshes(
    config: Mapping[str, Any], problem: Problem, batches: Iterable[Batch]
) -> Iterator[Batch]:
    """A case that the shared mesh cannot be stretched to gets its own, until one fails there too."""
    hopeful = bool(problem.shape and problem.shape.inputs)
    for batch in batches:
        yield batch
        for index in (~batch.kept).nonzero():
            alone, solver = batch.sample.take(index), None
            if hopeful:
                with suppress(UserError):
                    solver = _solver_for(config, problem, alone.sensors)
            hopeful = solver is not None
            if solver:
                solution = solver.solve(alone)
                yield Batch(solver, batch.cases[index], alone, solution, solution.converged)


def _spanning(problem: Problem, inputs: Mapping[str, Tensor]) -> Problem:
    """A shape is meshed at the middle of its ranges, so those become the ranges of these cases."""
    narrowed = {}
    for name in problem.shape.inputs if problem.shape else ():
        span = Range(float(inputs[name].min()), float(inputs[name].max()))
        narrowed[name] = replace(problem.inputs[name], ranges={name: span})
    return replace(problem, inputs=problem.inputs | narrowed) if narrowed else problem


def _refuse_failures(errors: Tensor, tolerance: float | None, solver: Solver) -> None:
    if failed := (~errors.isfinite()).nonzero()[:, 0].tolist():
        raise RunFailed(
            f"{counted(len(failed), 'case')} of {len(errors):,} could not be solved by {solver.title}: "
            f"{listed(failed)}, counted from 0."
        )
    if tolerance and errors.max() > tolerance:
        raise RunFailed(
            f"The error of {solver.title} is {percent(float(errors.max()))} in case {int(errors.argmax())}, "
            f"which misses the tolerance of {percent(tolerance)}."
        )
