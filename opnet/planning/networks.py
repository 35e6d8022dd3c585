"""The plan for a network, put together from the separate choices."""

from __future__ import annotations

from dataclasses import asdict, replace

import torch

from opnet.errors import UserError
from opnet.model.operator import Operator
from opnet.planning import effort, recipes
from opnet.planning import sizing as sizings
from opnet.planning.architecture import MODELS, Brief, design
from opnet.planning.constraints import Constraints, find_constraints
from opnet.planning.physics import physics_fit
from opnet.planning.plan import Plan
from opnet.planning.situation import Situation
from opnet.planning.sizing import Sizing
from opnet.planning.suitability import best_features, best_model, choose_alignment, refuse_inexact
from opnet.planning.unknowns import starting_constants
from opnet.problem.scales import typical_size
from opnet.solvers.discretisation import MOST_UNKNOWNS, first_meshes
from opnet.training import lstsq


def plan_network(situation: Situation) -> tuple[Plan, Operator]:
    choices, known = situation.choices, situation.known
    weights, train = situation.weights, situation.cases.train
    if not situation.signature.domain:
        raise UserError("Outputs without coordinates need no trunk network. Use model=pod.")
    sizing = _sizing(situation)
    constraints = _constraints(situation)
    alignment = choose_alignment(situation, constraints)
    model = choices.pick("model.name", *best_model(situation, sizing, alignment))
    if model not in MODELS:
        raise UserError(f"Unknown model '{model}'. Choose from: {', '.join(MODELS)}, pod.")
    if situation.exact:
        refuse_inexact(situation, sizing)
    if model == "modulated" and known:
        # Its features only have to bend the coordinates; the layers after them make the fronts.
        sizing = replace(
            sizing, meshes=first_meshes(known.problem, 10), scales=sizing.scales.flat(known.problem)
        )
    nonlinear = known.nonlinear_term if known else "nothing says that the data is affine"
    if not nonlinear and choices.peek("model.branch") not in (None, "affine"):
        nonlinear = "its branch is a network"
    equations = known.problem.equations if known else []
    cut = 1e-9 if situation.exact and weights.physics and situation.generator else 1e-4
    features = best_features(situation, model, sizing)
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
        not nonlinear and model not in ("fused", "stacked", "modulated"),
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
            plan = replace(plan, equations=physics_fit(situation, known, made, sizing.meshes, exact, sizes))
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
    if plan.ridge and choices.peek("optimizer.name") == "adam":
        defaults["optimizer"] = "adam"  # whitening has done most of SOAP's work, so its schedule suits both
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
