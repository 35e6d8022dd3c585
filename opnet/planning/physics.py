"""The equations' part of a network's plan: their scales and weights, and their cases and points a step."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

import torch

from opnet.config.choices import Choices
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.fit.plan import PhysicsFit, Plan
from opnet.model.operator import Operator
from opnet.numerics.chebyshev import Partition
from opnet.planning.facts import Facts
from opnet.planning.needs import Needs
from opnet.planning.recipes import cases_a_step
from opnet.problem.problem import DOUBLE
from opnet.problem.quadrature import gauss_rules
from opnet.problem.scales import TermSizes, measured, typical_size
from opnet.problem.source import Source, seeded

#: Cases and points a step, for each layout. A jittered grid has that many points an axis.
BATCHES = {"gauss": (32, 0), "jittered": (32, 32), "shared": (32, 256), "per_case": (64, 32)}
#: A record is noisy above this share of its spread, and large from this many cases.
NOISY, LARGE_RECORD = 1e-3, 256
#: A residual that is only reported is sampled at about this many points a case.
RESIDUAL_POINTS = 5000


class Shape(NamedTuple):
    """What the loss must know of a network. `wrapped` has each exactly periodic (output, axis)."""

    layout: str
    spectral: bool
    components: int
    wrapped: Collection[tuple[str, int]]


def with_equations(
    plan: Plan, choices: Choices, facts: Facts, needs: Needs, shape: Shape, recorded: int
) -> Plan:
    """`recorded` counts the record's cases. Equations without weight get scales too, for their residual."""
    assert facts.source
    problem = facts.source.problem
    if needs.weights.physics or not problem.needs_mesh:
        plan = replace(plan, term_sizes=_term_sizes(needs, facts.source))
    met = [e for e in problem.equations if needs.constraints.meets(e, problem, shape.wrapped)]
    names = ", ".join(dict.fromkeys(equation.name for equation in met))
    choices.note("exact conditions", names or "none", "built into the model")
    if not needs.weights.physics:
        return plan

    w_phys = choices.pick("w_phys", *_best_w_phys(facts, needs, shape.spectral, recorded))
    scaled, weights = choices.given("loss.scaled") is not False, []
    for equation, own, sizes in zip(problem.equations, needs.weights.equations, plan.term_sizes, strict=True):
        weights.append(0.0 if equation in met else w_phys * own)
        if scaled and weights[-1]:
            why = f"the size of its terms ({equation.kind})"
            choices.note(f"scale of '{equation.name}'", f"{typical_size(sizes):.3g}", why)
    from_record = list(facts.source.recorded)
    if not needs.exact and choices.given("loss.draw") == "record":
        if not recorded:
            raise UserError(
                "loss.draw=record takes the inputs from the training cases, and loss=physics has none."
            )
        from_record = list(problem.inputs)
    cases, points, on_faces = _batch(choices, facts, needs, shape)
    return replace(
        plan, equations=PhysicsFit(weights, scaled, shape.layout, cases, points, from_record, on_faces)
    )


@torch.no_grad()
def with_residual(plan: Plan, facts: Facts, operator: Operator, partitions: Sequence[Partition]) -> Plan:
    """For an operator that was fitted without the equations: what it takes to report their residual."""
    assert facts.source
    if facts.source.problem.needs_mesh:
        return plan
    problem, sample = facts.source.problem, facts.source.draw(4, seeded(0, "scales"))
    share = min(
        1.0, (RESIDUAL_POINTS / math.prod(sum(axis.terms) for axis in partitions)) ** (1 / len(partitions))
    )
    partitions = [
        Partition(axis.breaks, [math.ceil(share * terms) for terms in axis.terms]) for axis in partitions
    ]
    answers = operator(sample.to(operator.like).sensors)

    def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, torch.Tensor]:
        return {field: values.double() for field, values in answers(points.to(operator.like), wanted).items()}

    scales, rules = measured(problem, fields, partitions), gauss_rules(problem.equations, partitions, DOUBLE)
    sizes = [
        scales.of_terms(e, rule, fields, sample) for e, rule in zip(problem.equations, rules, strict=True)
    ]
    return replace(plan, term_sizes=sizes, meshes=[asdict(axis) for axis in partitions])


def _term_sizes(needs: Needs, source: Source) -> list[TermSizes]:
    scales, generator = needs.scales, seeded(0, "scales")

    def typical(points: Points, wanted: Sequence[Field]) -> dict[Field, torch.Tensor]:
        """Random values of the outputs' sizes, where there is no solution to take them from."""
        shape = (len(wanted), 16, *(1 for _ in points.shape))
        draws = 2 * torch.rand(shape, dtype=torch.float64, generator=generator) - 1
        return {
            field: scales.size(field) * draw + (0 if any(field.orders) else scales.means[field.name])
            for field, draw in zip(wanted, draws, strict=True)
        }

    found, equations = needs.survey, source.problem.equations
    fields, sample = (found.trial.fields, found.sample) if found else (typical, source.draw(16, generator))
    rules = gauss_rules(
        equations, needs.partitions, DOUBLE, 1.0 if len(needs.partitions) < 3 else 0.3, sample.sensors
    )
    return [scales.of_terms(e, rule, fields, sample) for e, rule in zip(equations, rules, strict=True)]


def _batch(choices: Choices, facts: Facts, needs: Needs, shape: Shape) -> tuple[int, int, int | None]:
    """The cases, the points, and the points on a face."""
    # Where the problem's shape varies, each case has points of its own.
    varies = facts.problem and facts.problem.shape and facts.problem.shape.inputs
    (cases, points), dimensions = BATCHES["per_case" if varies else shape.layout], len(needs.partitions)
    if needs.exact:
        return cases, points, None
    if shape.layout == "gauss" and facts.nonlinear:
        cases = cases_a_step(math.prod(sum(axis.terms) for axis in needs.partitions))
    elif shape.spectral:
        cases = max(cases, 2 * (shape.components + 1))  # twice as many as fix an affine operator
    elif shape.layout == "jittered" and dimensions > 2:
        points = 36 // dimensions
    return (
        choices.pick("loss.cases", cases, "fresh inputs a step"),
        points and choices.pick("loss.points", points, "fresh points a step"),
        choices.given("loss.face_points") if shape.layout in ("shared", "per_case") else None,
    )


def _best_w_phys(facts: Facts, needs: Needs, preconditioned: bool, recorded: int) -> tuple[float, str]:
    if needs.weights.data:
        noise = facts.recording.noise if facts.recording else max(own.noise for own in needs.records.values())
        if noise > NOISY:
            return 100.0, "the record is noisy, so the equations count for more"
        if not preconditioned:
            return 0.1, "without a preconditioner, a heavier residual slows the fit"
        if facts.nonlinear and recorded >= LARGE_RECORD:
            return 0.1, "a record this large carries most of the answer"
    return 1.0, "data and equations are scaled alike"
