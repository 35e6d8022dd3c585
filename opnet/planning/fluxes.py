"""Layers along one coordinate, in mixed form: each flux across a step becomes an unknown of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from torch import Tensor

from opnet.fields import Field, Points
from opnet.problem.answers import Answers
from opnet.problem.expression import Call, Node, Reading, call, leaves, partial, substitute
from opnet.problem.inputs import Sample
from opnet.problem.problem import Problem
from opnet.problem.source import Source
from opnet.solvers.solver import Solution, Solver


def is_layered(problem: Problem) -> bool:
    return len(set(problem.domain) - {"t"}) == 1 and any(equation.jumps for equation in problem.equations)


class Mixed(Solver):
    """A solver for boxes, on the mixed form. The fluxes stay inside it."""

    def __init__(self, kind: type[Solver], source: Source, seed: int, tolerance: float) -> None:
        super().__init__(source, seed, tolerance)
        self.inner = kind(replace(source, problem=mixed_form(source.problem)), seed, tolerance)
        self.title, self.error, self.cost = self.inner.title, self.inner.error, self.inner.cost

    def solve(self, sample: Sample) -> Solution:
        return self.inner.solve(sample)

    def correct(self, sample: Sample, start: Answers | None) -> Solution:
        if start is None:
            return self.inner.correct(sample, None)

        def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
            """The fluxes start from zero."""
            found = start.fields(points, [key for key in wanted if key.name in self.problem.outputs])
            zero = start.like.new_zeros(len(sample), *points.shape)
            return {key: found.get(key, zero) for key in wanted}

        return self.inner.correct(sample, replace(start, fields=fields))


def mixed_form(problem: Problem) -> Problem:
    """The same problem with no `diff` across a step, and with further outputs, which are continuous."""
    scope, every = problem.scope, tuple(range(len(problem.domain)))
    fluxes: dict[Node, Reading] = {}

    def named(node: Node) -> Node:
        nonlocal scope
        if not isinstance(node, Call):
            return node
        node = call(node.function, *map(named, node.arguments))
        if not scope.jumps(node):
            return node
        inner, along = cast(Call, node).arguments
        field = Field(f"flux {len(fluxes) + 1}", (0,) * len(every))
        flux = fluxes.setdefault(scope.expanded(inner), Reading(field, (None,) * len(every)))
        scope = replace(scope, axes_of={**scope.axes_of, flux.field.name: every})
        return call("diff", flux, along)

    written = [named(e.written) if e.jumps and e.written else e.residual for e in problem.equations]
    outputs = [*problem.outputs, *(flux.field.name for flux in fluxes.values())]
    # A condition on the slope becomes one on the flux, since the mixed form is of lower order.
    slopes: dict[Field, Node] = {}
    for inner, flux in fluxes.items():
        readings = [
            leaf for leaf in leaves(inner) if isinstance(leaf, Reading) and leaf.field.name in outputs
        ]
        top = max(readings, key=lambda reading: sum(reading.field.orders))
        if any(top.field.orders) and top not in leaves(factor := partial(inner, top)):
            slopes[top.field] = call("/", call("-", flux, substitute(inner, {top: 0.0})), factor)
    equations = []
    for equation, node in zip(problem.equations, written, strict=True):
        read = [reading for reading in equation.readings if equation.pinned and reading.field in slopes]
        node = substitute(scope.expanded(node), {r: scope.held(slopes[r.field], r.pins) for r in read})
        equations.append(replace(equation, residual=node, written=node, outputs=outputs, jumps=False))
    whole = {axis: (low, high) for axis, (low, high) in enumerate(problem.domain.values())}
    for inner, flux in fluxes.items():
        node = call("-", flux, inner)
        equations.append(
            replace(equations[0], name=flux.field.name, residual=node, written=node, spans=whole)
        )
    return replace(problem, outputs=outputs, equations=equations, reference=None)
