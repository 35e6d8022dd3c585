"""How large and how rough the solution is: from the equations where they fix it, or else from the record."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from opnet.data.cases import Signature
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.numerics.chebyshev import Partition
from opnet.planning.knowledge import TOLERANCE, Knowledge
from opnet.planning.losses import Weights
from opnet.planning.record import Record
from opnet.problem import structure
from opnet.problem.problem import DOUBLE, Problem
from opnet.problem.quadrature import gauss_rules
from opnet.problem.scales import Scales, TermSizes
from opnet.problem.source import Source, seeded
from opnet.solvers.collocation.discretisation import first_meshes
from opnet.solvers.collocation.posedness import short_of_conditions
from opnet.solvers.collocation.survey import Survey

UNSOLVED_TERMS, MOST_RECORD_TERMS = 32, 96


@dataclass(frozen=True)
class Sizing:
    """`solver` is the one that found all this, if the equations did."""

    meshes: list[Partition]
    scales: Scales
    solver: Survey | None = None


def weighted_solver(known: Knowledge, weights: Weights, tolerance: float = TOLERANCE) -> Survey | None:
    """The solver of the equations that have weight, or None if they need the data to fix the answer."""
    problem = known.problem
    if problem.unknowns or not weights.physics:
        return None
    kept = [equation for equation, weight in zip(problem.equations, weights.equations, strict=True) if weight]
    read = {reading.field.name for equation in kept for reading in equation.readings}
    free, runaway = next((name for name in problem.outputs if name not in read), None), False
    if free is None:
        whole = kept == problem.equations and tolerance == TOLERANCE
        solver = known.solver if whole else Survey(known.source, known.seed, tolerance, kept)
        if not solver.undetermined:
            refuse_contradiction(solver)
            return solver
        free, runaway = solver.undetermined, solver.runaway
    if weights.data:
        return None
    if runaway:
        raise UserError(
            f"{free} grows so steeply in time that rounding errors swamp it: its start no longer fixes its "
            "end. Shorten the span of t, or take the growth out, as by solving for the logarithm."
        )
    if free not in read:
        cause = f"No equation that has weight mentions {free}."
    elif short := short_of_conditions(replace(problem, equations=kept)):
        cause = f"{' '.join(short)} Look for a missing condition, or one whose weight is 0."
    else:
        cause = (
            "Each axis has conditions enough, so look for a wrong sign (as in heat that flows backward), "
            "a resonance, or conditions on slopes alone."
        )
    raise UserError(
        f"The equations do not determine {free}: many functions meet them all.\n{cause}\n"
        "Where measurements stand in for a condition, use loss=hybrid with data.train=FILE."
    )


def refuse_contradiction(solver: Survey) -> None:
    if solver.contradiction:
        names = ", ".join(dict.fromkeys(f"'{equation.name}'" for equation in solver.contradiction))
        raise UserError(
            "The equations contradict each other, or have no solution: no function meets "
            f"{names} together. Look for a condition too many, or a sign; "
            "note that a bare u means u everywhere."
        )


def from_solver(solver: Survey) -> Sizing:
    meshes = solver.meshes
    # A network is not bound by the solver's limit on all axes together.
    if solver.too_large:
        meshes = first_meshes(solver.problem, UNSOLVED_TERMS)
    elif not solver.converged:
        meshes = [_at_least(mesh, UNSOLVED_TERMS) for mesh in meshes]
    return Sizing(meshes, solver.scales, solver)


def _at_least(mesh: Partition, total: int) -> Partition:
    return Partition(
        mesh.breaks, [max(terms, math.ceil(terms * total / sum(mesh.terms))) for terms in mesh.terms]
    )


def from_record(records: Mapping[str, Record], signature: Signature, problem: Problem | None) -> Sizing:
    """Each piece has terms enough for the shortest length that the record shows along its axis."""
    plain = [Partition(ends, [1]) for ends in signature.domain.values()]
    meshes = []
    for axis, mesh in enumerate(first_meshes(problem, 1) if problem else plain):
        length = min(record.length(axis) for record in records.values()) * (mesh.breaks[-1] - mesh.breaks[0])
        terms = [min(MOST_RECORD_TERMS, 10 + int(2.2 * (high - low) / length)) for low, high in mesh.pieces]
        meshes.append(Partition(mesh.breaks, terms))
    scales = Scales({}, {}, {})
    for name, record in records.items():
        scales.means[name], scales.spreads[name] = record.mean, record.spread
        orders = [
            structure.order(problem.equations, name, axis) if problem else 1 for axis in range(len(meshes))
        ]
        scales.rates[name] = [record.rate(axis, max(1, order)) for axis, order in enumerate(orders)]
    return Sizing(meshes, scales)


def with_unmeasured(sizing: Sizing, known: Knowledge) -> Sizing:
    """Outputs that the record lacks take their scales from the equations."""
    found = sizing.scales
    if set(found.spreads) == set(known.problem.outputs):
        return sizing
    solved = known.solver.scales
    return replace(
        sizing,
        scales=Scales(solved.means | found.means, solved.spreads | found.spreads, solved.rates | found.rates),
    )


def term_sizes(sizing: Sizing, source: Source, constants: Mapping[str, float]) -> list[TermSizes]:
    """The size of each equation's terms."""
    scales, generator = sizing.scales, seeded(0, "scales")

    def typical(points: Points, wanted: Sequence[Field]) -> dict[Field, torch.Tensor]:
        """Random values of the outputs' sizes, where there is no solution to take them from."""
        shape = (len(wanted), 16, *(1 for _ in points.shape))
        draws = 2 * torch.rand(shape, dtype=torch.float64, generator=generator) - 1
        return {
            field: scales.size(field) * draw + (0 if any(field.orders) else scales.means[field.name])
            for field, draw in zip(wanted, draws, strict=True)
        }

    solver, equations = sizing.solver, source.problem.equations
    fields, sample = (solver.trial.fields, solver.sample) if solver else (typical, source.draw(16, generator))
    rules = gauss_rules(equations, sizing.meshes, DOUBLE, 1.0 if len(sizing.meshes) < 3 else 0.3)
    return [
        scales.of_terms(e, rule, fields, sample, constants) for e, rule in zip(equations, rules, strict=True)
    ]
