"""The plan for a network: which model, which terms at which points, and for how long."""

from __future__ import annotations

import math
from dataclasses import asdict, replace

import torch

from opnet.errors import UserError
from opnet.model.aligned import Alignment
from opnet.model.operator import Operator
from opnet.model.polynomials import Mesh
from opnet.planning import effort, recipes
from opnet.planning import sizing as sizings
from opnet.planning.architecture import MODELS, Brief, Design, design
from opnet.planning.choices import Choices
from opnet.planning.constraints import Constraints, find_constraints
from opnet.planning.knowledge import Knowledge
from opnet.planning.plan import PhysicsFit, Plan
from opnet.planning.situation import Situation
from opnet.planning.sizing import Sizing
from opnet.planning.unknowns import starting_constants
from opnet.problem import structure
from opnet.problem.scales import typical_size
from opnet.problem.source import seeded
from opnet.problem.symmetry import find_alignment
from opnet.solvers.adaptive import MOST_UNKNOWNS
from opnet.solvers.discretisation import first_meshes, unknowns
from opnet.training.whitening import spectral_weights

#: Cases and points a step, for each layout. A jittered grid has that many points an axis.
BATCHES = {"gauss": (32, 0), "jittered": (32, 32), "shared": (32, 256), "per_case": (64, 32)}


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


def plan_network(situation: Situation) -> tuple[Plan, Operator]:
    choices, known, weights, train = (
        situation.choices,
        situation.known,
        situation.weights,
        situation.cases.train,
    )
    if not situation.signature.domain:
        raise UserError("Outputs without coordinates need no trunk network. Use model=pod.")
    sizing = _sizing(situation)
    constraints = _constraints(situation)
    alignment = _alignment(situation, constraints)
    model = choices.pick("model.name", *_best_model(situation, sizing, alignment))
    if model not in MODELS:
        raise UserError(f"Unknown model '{model}'. Choose from: {', '.join(MODELS)}, pod.")
    if situation.exact:
        _refuse_inexact(situation, sizing)
    if model == "modulated" and known:
        # Its features only have to bend the coordinates; the layers after them make the fronts.
        sizing = replace(
            sizing, meshes=first_meshes(known.problem, 10), scales=sizing.scales.flat(known.problem)
        )
    nonlinear = known.nonlinear_term if known else "nothing says that the data is affine"
    equations = known.problem.equations if known else []
    cut = 1e-9 if situation.exact and weights.physics and situation.generator else 1e-4
    features = _best_features(situation, model, sizing)
    brief = Brief(
        situation.signature,
        model,
        features,
        sizing,
        equations,
        constraints,
        situation.records,
        situation.examples,
        nonlinear,
        alignment,
        situation.exact,
        cut,
    )
    made = design(choices, brief)
    dtype = recipes.choose_dtype(
        choices, situation.signature, sizing.scales, situation.examples, situation.exact
    )

    plan = Plan(
        None,
        None,
        None,
        weights.physics,
        not nonlinear and model != "fused",
        situation.cases.record_end,
        meshes=list(map(asdict, sizing.meshes)),
    )
    scaled = choices.given("loss.scaled") is not False
    if known:
        problem = known.problem
        if problem.unknowns and train:
            constants = starting_constants(problem, weights.equations, sizing, train)
            choices.note("constants", constants, "starting values, from a scan against the measurements")
            plan = replace(
                plan, constants=constants, noise={n: r.noise * r.spread for n, r in situation.records.items()}
            )
        plan = replace(plan, term_sizes=sizings.term_sizes(sizing, known.source, plan.constants))
        exact = [constraints.meets(equation, problem, made.wrapped) for equation in equations]
        names = dict.fromkeys(e.name for e, met in zip(equations, exact, strict=True) if met)
        choices.note("exact conditions", ", ".join(names) or "none", "built into the model")
        if weights.physics:
            sizes = list(map(typical_size, plan.term_sizes)) if scaled else None
            plan = replace(plan, equations=_physics_fit(situation, known, made, sizing.meshes, exact, sizes))
    if weights.data and train:
        spreads = {name: sizing.scales.spreads[name] if scaled else 1.0 for name in train.values}
        layout = "per_case" if alignment else made.layout
        plan = replace(
            plan,
            data=recipes.data_fit(
                weights.data,
                spreads,
                train,
                layout,
                effort.cases_a_step(train.points.count) if nonlinear else None,
            ),
        )
    if situation.exact:
        from opnet.training import lstsq

        choices.pick(
            "optimizer.name", "lstsq", "the problem is affine, and above second order in several coordinates"
        )
        sample = situation.generator.train_sample if situation.generator and plan.data else None
        if train and not situation.generator:
            sample = problem.through(train.to(torch.float64).inputs)
        lstsq.fit(made.operator.double(), plan, problem, train, sample)
        return plan, made.operator.to(dtype)
    operator = made.operator.to(dtype)
    if made.polynomial and effort.products(operator) <= MOST_UNKNOWNS:
        plan = replace(plan, ridge=(1e-9 if nonlinear else 1e-14) if sizing.solver else effort.CAUTIOUS_RIDGE)
    defaults, heavy = effort.schedule(plan, operator, model)
    return replace(plan, recipe=recipes.recipe(choices, operator, defaults, heavy)), operator


def _sizing(situation: Situation) -> Sizing:
    known, generator = situation.known, situation.generator
    solver = situation.solver
    if not solver and generator and not situation.weights.physics and generator.on_mesh:
        solver = generator.known.solver
    if solver:
        sizing = sizings.from_solver(solver)
    else:
        sizing = sizings.from_record(situation.records, situation.signature, known.problem if known else None)
        if missing := set(situation.signature.outputs) - set(situation.records):
            if not (known and situation.weights.physics):
                raise UserError(
                    f"The data has no values of '{missing.pop()}', so only the equations can give it. Use "
                    "loss=hybrid."
                )
            sizing = sizings.with_unmeasured(sizing, known)
    why = "from a collocation solve of separate draws" if solver else "from the record"
    for name, spread in sizing.scales.spreads.items():
        situation.choices.note(f"scale of {name}", f"{sizing.scales.means[name]:.3g} +- {spread:.3g}", why)
    for name, mesh in zip(situation.signature.domain, sizing.meshes, strict=True):
        cuts = f", cut at {', '.join(f'{cut:.3g}' for cut in mesh.breaks[1:-1])}" * (len(mesh.terms) > 1)
        situation.choices.note(f"resolution in {name}", f"{sum(mesh.terms)} terms{cuts}", why)
    return sizing


def _constraints(situation: Situation) -> Constraints:
    if not situation.known:
        return Constraints()
    problem, left_out = situation.known.problem, situation.choices.peek("loss.weights")
    kept = [equation for equation in problem.equations if left_out.get(equation.name) != 0]
    return find_constraints(situation.choices.pick("constraint.name", "auto", "the default"), problem, kept)


def _alignment(situation: Situation, constraints: Constraints) -> Alignment | None:
    known, choices = situation.known, situation.choices
    chosen = choices.peek("model.name") not in (None, "spectral") or choices.peek("features.name") not in (
        None,
        "chebyshev",
    )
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


def _best_model(situation: Situation, sizing: Sizing, alignment: Alignment | None) -> tuple[str, str]:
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
    if situation.choices.peek("features.name") not in (None, "chebyshev", "kernel") or situation.choices.peek(
        "model.depth"
    ):
        return "separable", "these settings ask for hidden layers"
    if (
        len(situation.signature.outputs) * math.prod(sum(mesh.terms) for mesh in sizing.meshes)
        > MOST_UNKNOWNS
    ):
        return "separable", "the solution needs too many products of features for a spectral trunk"
    return "spectral", "a few products of features resolve the solution"


def _best_features(situation: Situation, model: str, sizing: Sizing) -> tuple[str, str]:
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


def _refuse_inexact(situation: Situation, sizing: Sizing) -> None:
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


def _physics_fit(
    situation: Situation,
    known: Knowledge,
    made: Design,
    meshes: list[Mesh],
    exact: list[bool],
    sizes: list[float] | None,
) -> PhysicsFit:
    choices, problem, train = situation.choices, known.problem, situation.cases.train
    w_phys = choices.pick("w_phys", *_best_w_phys(situation))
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
        cases = (
            effort.cases_a_step(count)
            if known.nonlinear_term
            else max(32, 2 * len(spectral_weights(made.operator)[0]) if made.polynomial else 0)
        )
    if not situation.exact:
        cases = choices.pick("loss.cases", cases, "fresh inputs a step")
        if points:
            points = choices.pick(
                "loss.points",
                points if len(problem.domain) < 3 or made.layout != "jittered" else 36 // len(problem.domain),
                "fresh points a step",
            )
    return PhysicsFit(weights, sizes is not None, made.layout, cases, points, recorded)


def _best_w_phys(situation: Situation) -> tuple[float, str]:
    if situation.weights.data and situation.weights.physics:
        noise = (
            max(record.noise for record in situation.records.values())
            if not situation.generator
            else situation.choices.peek("data.noise") or 0
        )
        if noise > 1e-3:
            return 100.0, "the record is noisy, so the equations count for more"
        if situation.known and situation.known.nonlinear_term and len(situation.cases.train or ()) >= 256:
            return 0.1, "a record this large carries most of the answer"
    return 1.0, "data and equations are scaled alike"
