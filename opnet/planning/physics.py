"""The equations' part of the plan: their scales and weights, and their cases and points a step."""

from __future__ import annotations

import math
from dataclasses import replace

from opnet.errors import UserError
from opnet.fit.plan import PhysicsFit, Plan
from opnet.planning import effort
from opnet.planning.architecture import Design
from opnet.planning.brief import Brief
from opnet.planning.knowledge import Knowledge
from opnet.planning.situation import Situation
from opnet.planning.sizing import term_sizes
from opnet.planning.unknowns import starting_constants
from opnet.problem.scales import typical_size

#: Cases and points a step, for each layout. A jittered grid has that many points an axis.
BATCHES = {"gauss": (32, 0), "jittered": (32, 32), "shared": (32, 256), "per_case": (64, 32)}


def with_equations(plan: Plan, situation: Situation, known: Knowledge, brief: Brief, made: Design) -> Plan:
    """Even equations without weight get their scales, so that the run can report their residual."""
    choices, problem, train = situation.choices, known.problem, situation.cases.train
    if problem.unknowns and train:
        constants, shares = starting_constants(problem, situation.weights.equations, brief.sizing, train)
        choices.note("constants", constants, "starting values, from a scan against the measurements")
        noise = {name: record.noise * record.spread for name, record in situation.records.items()}
        notes = [
            f"The scatter of the measurements leaves {name} uncertain by about {100 * share:.2g}% "
            "(one standard deviation)."
            for name, share in shares.items()
        ]
        plan = replace(plan, constants=constants, noise=noise, notes=notes)
    plan = replace(plan, term_sizes=term_sizes(brief.sizing, known.source, plan.constants))
    met = [e for e in problem.equations if brief.constraints.meets(e, problem, made.wrapped)]
    names = ", ".join(dict.fromkeys(equation.name for equation in met))
    choices.note("exact conditions", names or "none", "built into the model")
    if not situation.weights.physics:
        return plan
    w_phys = choices.pick("w_phys", *_best_w_phys(situation, made.polynomial))
    scaled, weights = choices.given("loss.scaled") is not False, []
    for equation, own, sizes in zip(
        problem.equations, situation.weights.equations, plan.term_sizes, strict=True
    ):
        weights.append(0.0 if equation in met else w_phys * own)
        if scaled and weights[-1]:
            why = f"the size of its terms ({equation.kind})"
            choices.note(f"scale of '{equation.name}'", f"{typical_size(sizes):.3g}", why)
    cases, points, on_faces = _batch(situation, known, brief, made)
    fit = PhysicsFit(weights, scaled, made.layout, cases, points, _recorded(situation, known), on_faces)
    return replace(plan, equations=fit)


def _recorded(situation: Situation, known: Knowledge) -> list[str]:
    """The inputs that the equations take from the training cases."""
    if situation.exact or situation.choices.given("loss.draw") != "record":
        return list(known.source.recorded)
    if not situation.cases.train:
        raise UserError(
            "loss.draw=record takes the inputs from the training cases, and loss=physics has none."
        )
    return list(known.problem.inputs)


def _batch(situation: Situation, known: Knowledge, brief: Brief, made: Design) -> tuple[int, int, int | None]:
    """The cases, the points, and the points on a face."""
    choices, dimensions = situation.choices, len(known.problem.domain)
    cases, points = BATCHES[made.layout]
    if situation.exact:
        return cases, points, None
    if made.layout == "gauss" and known.nonlinear_term:
        cases = effort.cases_a_step(math.prod(sum(mesh.terms) for mesh in brief.sizing.meshes))
    elif made.polynomial:
        cases = max(cases, 2 * (made.components + 1))  # twice as many as fix an affine operator
    elif made.layout == "jittered" and dimensions > 2:
        points = 36 // dimensions
    return (
        choices.pick("loss.cases", cases, "fresh inputs a step"),
        points and choices.pick("loss.points", points, "fresh points a step"),
        choices.given("loss.face_points") if made.layout in ("shared", "per_case") else None,
    )


def _best_w_phys(situation: Situation, preconditioned: bool) -> tuple[float, str]:
    if situation.weights.data:
        if situation.generator:
            noise = situation.choices.peek("data.noise") or 0
        else:
            noise = max(record.noise for record in situation.records.values())
        if noise > 1e-3:
            return 100.0, "the record is noisy, so the equations count for more"
        if not preconditioned:
            return 0.1, "without whitening, a heavier residual slows the fit"
        if situation.known and situation.known.nonlinear_term and len(situation.cases.train or ()) >= 256:
            return 0.1, "a record this large carries most of the answer"
    return 1.0, "data and equations are scaled alike"
