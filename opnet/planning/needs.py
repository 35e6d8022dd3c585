"""What a network must be able to represent: from the equations where they fix it, or else from the record."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opnet.config.choices import Choices
from opnet.data.cases import Observations
from opnet.errors import UserError
from opnet.fields import Points
from opnet.geometry.box import Box
from opnet.geometry.domain import Place
from opnet.geometry.resolution import Scatter
from opnet.model.aligned import Alignment
from opnet.numerics.chebyshev import Partition
from opnet.numerics.pca import principal_axes
from opnet.planning.constraints import Constraints, find_constraints
from opnet.planning.facts import Facts, find_solver
from opnet.planning.losses import Weights
from opnet.planning.record import Record
from opnet.planning.supply import Supply
from opnet.planning.unmeasured import refuse_without_condition
from opnet.problem import structure
from opnet.problem.equations import Equation
from opnet.problem.problem import DOUBLE
from opnet.problem.scales import Scales
from opnet.problem.source import seeded
from opnet.problem.symmetry import find_alignment
from opnet.solvers.collocation.discretisation import first_meshes
from opnet.solvers.collocation.survey import (
    TOLERANCE,
    Survey,
    refuse_contradiction,
    refuse_undetermined,
    survey,
)

#: Least squares reaches far below what gradient steps do, and needs a mesh to match.
EXACT_TOLERANCE = 1e-10
#: Terms an axis where the survey did not converge, and the most on a piece that a record may ask for.
UNSOLVED_TERMS, MOST_RECORD_TERMS = 32, 96
#: Inputs enough to find their principal components.
MOST_EXAMPLES = 2000
#: Stored inputs add to the family's own only if this share of them lies outside it. Less is their noise.
BEYOND_NOISE = 0.05
#: The points of a record on a shape, and the cases that show the sizes of its outputs.
SHAPE_POINTS, SHAPE_DRAWS = 4096, 4


@dataclass(frozen=True)
class Needs:
    """`partitions` resolve the solution and `scales` give its size. `survey` found them, if equations did.

    `examples` are inputs that span all that the operator is trained on. `nonlinear` says why it cannot be
    affine, if it cannot. `exact` says that least squares will set the weights.
    """

    weights: Weights
    exact: bool
    equations: Sequence[Equation]
    partitions: list[Partition]
    scales: Scales
    survey: Survey | None
    records: Mapping[str, Record]
    constraints: Constraints
    alignment: Alignment | None
    examples: Mapping[str, Tensor]
    nonlinear: str | None

    @property
    def products(self) -> int:
        """How many products of polynomials all the outputs take."""
        return len(self.scales.spreads) * math.prod(sum(axis.terms) for axis in self.partitions)


def find_needs(
    choices: Choices,
    facts: Facts,
    weights: Weights,
    exact: bool,
    train: Observations | None,
    inputs: Mapping[str, Tensor],
    supply: Supply | None = None,
) -> Needs:
    """`train` is the record or a part of it, and `inputs` are those of the whole record."""
    if not weights.data:
        train, inputs = None, {}
    records = {name: Record(train, name, facts.signature.domain) for name in train.values} if train else {}
    if weights.physics:
        found = weighted_survey(choices, facts, weights, exact)
    else:
        found = record_survey(choices, facts)
    why, shown = "from a collocation solve of separate draws" if found else "from the record", records
    unmeasured = set(facts.signature.outputs) - set(records)
    if unmeasured and weights.physics and facts.problem and facts.problem.needs_mesh:
        why, shown = "from a solve of separate draws", _solved_draws(choices, facts, supply) | records
    partitions, scales = _from_survey(found) if found else from_record(facts, weights.physics, shown)
    for name, spread in scales.spreads.items():
        choices.note(f"scale of {name}", f"{scales.means[name]:.3g} +- {spread:.3g}", why)
    for name, axis in zip(facts.signature.domain, partitions, strict=True):
        cuts = ", ".join(f"{cut:.3g}" for cut in axis.breaks[1:-1])
        choices.note(
            f"resolution in {name}", f"{sum(axis.terms)} terms" + (f", cut at {cuts}" if cuts else ""), why
        )

    constraints = find_constraints(choices, facts.problem) if facts.problem else Constraints()
    nonlinear = facts.nonlinear
    if not nonlinear and choices.peek("model.branch") not in (None, "affine"):
        nonlinear = "its branch is a network"
    return Needs(
        weights=weights,
        exact=exact,
        equations=facts.problem.equations if facts.problem else [],
        partitions=partitions,
        scales=scales,
        survey=found,
        records=records,
        constraints=constraints,
        alignment=_alignment(facts) if weights.physics and constraints.periodic else None,
        examples=_examples(facts, weights, inputs),
        nonlinear=nonlinear,
    )


def survey_of(
    choices: Choices, facts: Facts, exact: bool = False, equations: Sequence[Equation] | None = None
) -> Survey:
    """A collocation solve of a few draws, as fine as the fit can use."""
    assert facts.source
    kept = tuple(equations) if equations else None
    if exact and (finest := survey(facts.source, facts.seed, EXACT_TOLERANCE, kept)).converged:
        return finest
    return survey(facts.source, facts.seed, min(TOLERANCE, (choices.peek("tolerance") or 1.0) / 10), kept)


def record_survey(choices: Choices, facts: Facts) -> Survey | None:
    """The survey on whose mesh a generated record lies, unless the user has asked for other points."""
    if facts.recording is None or facts.recording.fixed or (facts.problem and facts.problem.needs_mesh):
        return None
    found = survey_of(choices, facts)
    return found if found.converged else None


def weighted_survey(choices: Choices, facts: Facts, weights: Weights, exact: bool) -> Survey | None:
    """The survey of the equations that have weight, or None if they need the data to fix the answer."""
    problem = facts.problem
    if problem is None or problem.needs_mesh:
        return None
    kept = [equation for equation, weight in zip(problem.equations, weights.equations, strict=True) if weight]
    read = {reading.field.name for equation in kept for reading in equation.readings}
    if unread := [name for name in problem.outputs if name not in read]:
        if weights.data:
            return None
        raise UserError(f"The equations do not determine {unread[0]}: none that has weight mentions it.")
    found = survey_of(choices, facts, exact, kept)
    if found.undetermined and weights.data:
        if facts.stored and facts.stored.train:
            refuse_without_condition(found, facts.stored.train.values)
        return None
    refuse_undetermined(found)
    refuse_contradiction(found)
    return found


def points_in_shape(facts: Facts) -> Points:
    """Random points in the shape, or in the box if the shape varies: a case's values are NaN outside it."""
    assert facts.problem
    shape, domain = facts.problem.shape, facts.problem.domain
    everywhere = Place(tuple((low, high) for low, high in domain.values()))
    region = (shape if shape and not shape.inputs else Box(domain)).region(everywhere)
    axes = [Partition(ends, [1]) for ends in domain.values()]
    return region.quadrature(Scatter(axes, (1, SHAPE_POINTS), seeded(facts.seed, "points"), DOUBLE)).points


def _solved_draws(choices: Choices, facts: Facts, supply: Supply | None) -> dict[str, Record]:
    """What a survey is to a plain box. These cases give sizes alone, and are not trained on."""
    assert facts.source
    if supply is None:
        solver, unsolved = find_solver(choices, facts.source)
        if solver is None:
            raise UserError(f"Nothing gives the sizes of the outputs that are not measured: {unsolved}.")
        supply = Supply(solver)
    solved = supply.observe(supply.draw("survey", SHAPE_DRAWS), points_in_shape(facts))[1]
    if solved is None:
        raise UserError(f"{supply.solver.title} could not solve the draws that give the outputs' sizes.")
    return {name: Record(solved, name, facts.signature.domain) for name in solved.values}


def _from_survey(found: Survey) -> tuple[list[Partition], Scales]:
    # A network is not bound by the survey's limit on all axes together.
    if found.too_large:
        return first_meshes(found.problem, UNSOLVED_TERMS), found.scales
    partitions = []
    for axis in found.meshes:
        growth = 1 if found.converged else max(1, UNSOLVED_TERMS / sum(axis.terms))
        partitions.append(Partition(axis.breaks, [math.ceil(terms * growth) for terms in axis.terms]))
    return partitions, found.scales


def from_record(facts: Facts, physics: bool, records: Mapping[str, Record]) -> tuple[list[Partition], Scales]:
    """Each piece has terms enough for the shortest length that the record shows along its axis."""
    problem, scales = facts.problem, Scales({}, {}, {})
    if unmeasured := [name for name in facts.signature.outputs if name not in records]:
        if not (facts.source and physics):
            raise UserError(
                f"The data has no values of '{unmeasured[0]}', so only the equations can give it. "
                "Use loss=hybrid."
            )
        solved = survey(facts.source, facts.seed).scales
        scales = replace(solved, means={**solved.means}, spreads={**solved.spreads}, rates={**solved.rates})
    whole = [Partition(ends, [1]) for ends in facts.signature.domain.values()]
    axes, partitions = first_meshes(problem, 1) if problem else whole, []
    for number, axis in enumerate(axes):
        share = min(record.length(number) for record in records.values())
        length = share * (axis.breaks[-1] - axis.breaks[0])
        terms = [min(MOST_RECORD_TERMS, 10 + int(2.2 * (high - low) / length)) for low, high in axis.pieces]
        partitions.append(Partition(axis.breaks, terms))
    for name, record in records.items():
        scales.means[name], scales.spreads[name] = record.mean, record.spread
        orders = [
            structure.order(problem.equations, name, axis) if problem else 1 for axis in range(len(axes))
        ]
        scales.rates[name] = [record.rate(axis, max(1, order)) for axis, order in enumerate(orders)]
    return partitions, scales


def _alignment(facts: Facts) -> Alignment | None:
    if not (facts.source and facts.nonlinear) or facts.source.problem.needs_mesh:
        return None
    return find_alignment(facts.source.problem, facts.source.draw(16, seeded(facts.seed, "alignment")))


def _examples(facts: Facts, weights: Weights, recorded: Mapping[str, Tensor]) -> dict[str, Tensor]:
    recorded = {name: values[:MOST_EXAMPLES] for name, values in recorded.items()}
    if not weights.physics:
        return recorded
    examples = {name: values[:MOST_EXAMPLES] for name, values in facts.family.items()}
    for name, values in recorded.items():
        if facts.stored and share_outside(values, examples[name]) > BEYOND_NOISE:
            examples[name] = torch.cat([examples[name], values.double()])
    return examples


def share_outside(values: Tensor, examples: Tensor) -> float:
    """The share of some inputs, counted from the examples' mean, that no affine mix of the examples gives."""
    values, examples = (own.reshape(len(own), -1).double() for own in (values, examples[:512]))
    directions, centred = principal_axes(examples - examples.mean(0), 1e-6)[1], values - examples.mean(0)
    return float((centred - centred @ directions.T @ directions).norm() / (centred.norm() + 1e-300))
