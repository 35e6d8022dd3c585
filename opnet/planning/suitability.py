"""Which model, features and optimizer suit a problem, and why."""

from __future__ import annotations

import math

from opnet.config.choices import Choices
from opnet.errors import UserError
from opnet.model.aligned import Alignment
from opnet.planning.constraints import Constraints
from opnet.planning.knowledge import Knowledge
from opnet.planning.situation import Situation
from opnet.planning.sizing import Sizing
from opnet.problem import structure
from opnet.problem.source import seeded
from opnet.problem.symmetry import find_alignment
from opnet.solvers.collocation.discretisation import MOST_UNKNOWNS, unknowns


def wants_lstsq(choices: Choices, known: Knowledge | None) -> bool:
    """Whether the fit is one least-squares solve. If that was asked for and cannot be, it says why."""
    clashes = [
        f"{key.removesuffix('.name')}={value}"
        for key, fitting in (("model.name", ["spectral", "pod"]), ("features.name", ["chebyshev", "kernel"]))
        if (value := choices.peek(key)) not in (None, *fitting)
    ]
    if choices.peek("optimizer.name") == "lstsq":
        if clashes:
            raise UserError(
                "optimizer=lstsq solves for a spectral trunk on polynomial features, so it cannot go "
                f"with {clashes[0]}."
            )
        if known and choices.peek("model.name") != "pod" and (known.nonlinear_term or known.problem.unknowns):
            term = known.nonlinear_term or f"the unknown constant '{next(iter(known.problem.unknowns))}'"
            raise UserError(
                "optimizer=lstsq needs a problem that is affine in its inputs and outputs, but this one "
                f"has {term}. Use optimizer=soap."
            )
        return True
    if (
        not known
        or clashes
        or any(choices.peek(key) for key in ("optimizer.name", "model.branch", "data.train"))
    ):
        return False
    problem = known.problem
    order = max(sum(r.field.orders) for equation in problem.equations for r in equation.readings)
    return (
        order > 2
        and len(problem.domain) > 1
        and not known.nonlinear_term
        and not problem.unknowns
        and not known.solver.too_large
    )


def refuse_inexact(situation: Situation, sizing: Sizing) -> None:
    known, train = situation.known, situation.cases.train
    if known is None:
        raise UserError(
            "On stored data alone, optimizer=lstsq fits model=pod. Leave model and features at auto."
        )
    size, solver = unknowns(known.problem, sizing.meshes), sizing.solver
    if size > MOST_UNKNOWNS or (solver and not solver.converged):
        need = f"{size:,}" if size > MOST_UNKNOWNS else f"more than the {size:,} that were tried"
        raise UserError(
            f"optimizer=lstsq solves for up to {MOST_UNKNOWNS:,} basis functions, and this problem needs "
            f"{need}. Use optimizer=soap."
        )
    if (
        train
        and situation.weights.data
        and not (
            train.points.shared and all((v.isnan() == v[:1].isnan()).all() for v in train.values.values())
        )
    ):
        raise UserError(
            "optimizer=lstsq needs every case to have values at the same points. Use optimizer=soap."
        )


def choose_alignment(situation: Situation, constraints: Constraints) -> Alignment | None:
    known, choices = situation.known, situation.choices
    model, features = choices.peek("model.name"), choices.peek("features.name")
    chosen = model not in (None, "spectral") or features not in (None, "chebyshev")
    if (
        not known
        or not known.nonlinear_term
        or not constraints.periodic
        or chosen
        or not situation.weights.physics
    ):
        return None
    alignment = find_alignment(known.problem, known.source.draw(16, seeded(known.seed, "alignment")))
    if alignment:
        choices.note(
            "alignment",
            f"along {list(known.problem.domain)[alignment.axis]}",
            "the problem looks the same from every point of it",
        )
    return alignment


def best_model(situation: Situation, sizing: Sizing, alignment: Alignment | None) -> tuple[str, str]:
    known = situation.known
    if situation.exact or alignment:
        return (
            "spectral",
            "least squares solves for it" if situation.exact else "aligned inputs suit a fixed basis",
        )
    if known and sizing.solver and not sizing.solver.converged:
        problem = known.problem
        if problem.inputs and (
            terms := structure.speeds(problem.equations, [*problem.inputs, *problem.outputs])
        ):
            return "modulated", f"fronts move with the input: {next(iter(terms.values()))}"
    features, depth = map(situation.choices.peek, ("features.name", "model.depth"))
    if features not in (None, "chebyshev", "kernel") or depth:
        return "separable", "these settings ask for hidden layers"
    if (
        len(situation.signature.outputs) * math.prod(sum(mesh.terms) for mesh in sizing.meshes)
        > MOST_UNKNOWNS
    ):
        return "separable", "the solution needs too many products of features for a spectral trunk"
    return "spectral", "a few products of features resolve the solution"


def best_features(situation: Situation, model: str, sizing: Sizing) -> tuple[str, str]:
    if model == "modulated":
        return "chebyshev", "they bend the coordinates, and the trunk makes the fronts"
    if model not in ("spectral", "separable"):
        kinked = (
            situation.known
            and any(len(mesh.terms) > 1 for mesh in sizing.meshes)
            and sizing.solver
            and sizing.solver.converged
        )
        return (
            ("chebyshev", "they are cut where the solution is rough")
            if kinked
            else ("fourier", "smooth inputs for a deep trunk")
        )
    if sizing.solver or situation.weights.physics:
        return "chebyshev", "as fine as the solution needs"
    return "kernel", "data alone cannot tell what lies between its points"
