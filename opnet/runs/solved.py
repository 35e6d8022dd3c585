"""Answers that come from a classical solver, put together from the batches in which they were solved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.fields import Field, Points
from opnet.numerics.curved import fields_of
from opnet.planning.supply import BATCH, Supply
from opnet.problem.answers import Answers
from opnet.problem.expression import Leaf, Node, Reading, leaves
from opnet.problem.inputs import Sample
from opnet.problem.recognition import recognised
from opnet.problem.reductions import measure
from opnet.runs.predictions import Predictions
from opnet.runs.questions import quantity_times
from opnet.solvers.solver import Solution, Solver, anywhere


class Batch(NamedTuple):
    """Some `cases` by their numbers, with their inputs and solutions. Only those that are `kept` count."""

    solver: Solver
    cases: Tensor
    sample: Sample
    solution: Solution
    kept: Tensor

    def at(self, expressions: Mapping[str, Node], points: Points) -> dict[str, Tensor]:
        """For all of its cases, and NaN outside their shapes."""
        problem, mesh = self.solver.problem, self.solution.mesh
        fields = fields_of(mesh) if mesh and problem.shape else anywhere(self.solution.fields)
        like = torch.zeros(len(self.cases), dtype=torch.float64)
        answers = Answers(problem, self.sample, fields, like, mesh=mesh)
        # A solver reads several fields together more quickly than one by one.
        plain = [
            leaf
            for leaf in dict.fromkeys(leaf for node in expressions.values() for leaf in leaves(node))
            if isinstance(leaf, Reading) and leaf.field.name in problem.outputs and set(leaf.pins) == {None}
        ]
        read = fields(points, [leaf.field for leaf in plain]) if plain else {}
        known: dict[Leaf, Tensor] = {leaf: read[leaf.field] for leaf in plain}
        found = {name: answers.at(node, points, known) for name, node in expressions.items()}
        if not problem.shape:
            return found
        inside = answers.contains(points)
        return {name: own.where(inside, torch.nan) for name, own in found.items()}

    def quantities(self, points: Points) -> dict[str, Tensor]:
        """For the kept cases, at the times that go with these points."""
        answers = Supply(self.solver).answers(self.solution, self.sample, self.kept)
        if (times := quantity_times(points, list(self.solver.problem.domain))) is None:
            return measure(answers)
        found = measure(answers, times.ravel().tolist())
        return {name: own.view(-1, *times.shape) for name, own in found.items()}


@dataclass(frozen=True)
class Question:
    """Expressions at points. The problem's `quantities` may be wanted too."""

    expressions: Mapping[str, Node]
    points: Points
    quantities: bool = False


@dataclass
class Solved:
    """Each tensor has a row for each case. The `error` is infinite for a case that no batch answered."""

    error: Tensor
    fields: dict[str, Tensor] = field(default_factory=dict)
    quantities: dict[str, Tensor] = field(default_factory=dict)

    def predictions(self, names: list[str], points: Points) -> Predictions:
        fields, quantities = (
            {name: own.numpy() for name, own in part.items()} for part in (self.fields, self.quantities)
        )
        return Predictions(names, points, fields, errors=self.error.numpy(), quantities=quantities)


def as_expressions(fields: Mapping[str, Field]) -> dict[str, Node]:
    return {name: Reading(own, (None,) * len(own.orders)) for name, own in fields.items()}


def solved_in_batches(
    solver: Solver, sample: Sample, chosen: Tensor, solve: Callable[[Sample], Solution]
) -> Iterator[Batch]:
    for cases in filter(len, chosen.nonzero()[:, 0].split(BATCH)):
        some = recognised(solver.problem, sample.take(cases))
        solution = solve(some)
        yield Batch(solver, cases, some, solution, solution.converged)


def gather(batches: Iterable[Batch], count: int, question: Question) -> Solved:
    found = Solved(torch.full((count,), torch.inf, dtype=torch.float64))

    def put(table: dict[str, Tensor], cases: Tensor, values: Mapping[str, Tensor]) -> None:
        for name, own in values.items():
            if name not in table:
                table[name] = own.new_full((count, *own.shape[1:]), torch.nan)
            table[name][cases] = own

    for batch in batches:
        solver, kept, cases = batch.solver, batch.kept, batch.cases[batch.kept]
        if not len(cases):
            continue
        found.error[cases] = batch.solution.error[kept]
        values = batch.at(question.expressions, question.points.take(batch.cases))
        put(found.fields, cases, {name: own[kept] for name, own in values.items()})
        if question.quantities and solver.problem.quantities:
            put(found.quantities, cases, batch.quantities(question.points))
    return found
