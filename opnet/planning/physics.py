"""The equations' part of the loss: its weight, and its cases and points a step."""

from __future__ import annotations

import math

from opnet.errors import UserError
from opnet.model.polynomials import Mesh
from opnet.planning import effort
from opnet.planning.architecture import Design
from opnet.planning.knowledge import Knowledge
from opnet.planning.plan import PhysicsFit
from opnet.planning.situation import Situation

#: Cases and points a step, for each layout. A jittered grid has that many points an axis.
BATCHES = {"gauss": (32, 0), "jittered": (32, 32), "shared": (32, 256), "per_case": (64, 32)}


def physics_fit(
    situation: Situation,
    known: Knowledge,
    made: Design,
    meshes: list[Mesh],
    exact: list[bool],
    sizes: list[float] | None,
) -> PhysicsFit:
    choices, problem, train = situation.choices, known.problem, situation.cases.train
    w_phys = choices.pick("w_phys", *_best_w_phys(situation, made.polynomial))
    weights = [
        w_phys * weight * (not met) for weight, met in zip(situation.weights.equations, exact, strict=True)
    ]
    for equation, scale, weight in zip(problem.equations, sizes or [], weights, strict=False):
        if weight:
            choices.note(
                f"scale of '{equation.name}'", f"{scale:.3g}", f"the size of its terms ({equation.kind})"
            )
    recorded = list(known.source.recorded)
    if not situation.exact and choices.given("loss.draw") == "record":
        if not train:
            raise UserError(
                "loss.draw=record takes the inputs from the training cases, and loss=physics has none."
            )
        recorded = list(problem.inputs)
    cases, points = BATCHES[made.layout]
    if made.layout == "gauss":
        count = math.prod(sum(mesh.terms) for mesh in meshes)
        if known.nonlinear_term:
            cases = effort.cases_a_step(count)
        elif made.polynomial:
            cases = max(cases, 2 * (made.components + 1))  # twice as many as fix an affine operator
    if not situation.exact:
        cases = choices.pick("loss.cases", cases, "fresh inputs a step")
        if points:
            points = choices.pick(
                "loss.points",
                points if len(problem.domain) < 3 or made.layout != "jittered" else 36 // len(problem.domain),
                "fresh points a step",
            )
    on_faces = choices.given("loss.face_points") if made.layout in ("shared", "per_case") else None
    return PhysicsFit(weights, sizes is not None, made.layout, cases, points, recorded, on_faces)


def _best_w_phys(situation: Situation, whitened: bool) -> tuple[float, str]:
    if situation.weights.data and situation.weights.physics:
        noise = (
            max(record.noise for record in situation.records.values())
            if not situation.generator
            else situation.choices.peek("data.noise") or 0
        )
        if noise > 1e-3:
            return 100.0, "the record is noisy, so the equations count for more"
        if not whitened:
            return 0.1, "without whitening, a heavier residual slows the fit"
        if situation.known and situation.known.nonlinear_term and len(situation.cases.train or ()) >= 256:
            return 0.1, "a record this large carries most of the answer"
    return 1.0, "data and equations are scaled alike"
