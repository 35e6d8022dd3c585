"""What an operator must do, settled before any of it is built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from opnet.data.cases import Signature
from opnet.errors import UserError
from opnet.model.aligned import Alignment
from opnet.planning.constraints import Constraints, find_constraints
from opnet.planning.record import Record
from opnet.planning.situation import Situation
from opnet.planning.sizing import Sizing, from_record, from_solver, with_unmeasured
from opnet.planning.suitability import best_features, best_model, choose_alignment, refuse_inexact
from opnet.problem.equations import Equation
from opnet.solvers.collocation.discretisation import first_meshes

#: The weakest principal component of an input that is kept, as a share of the strongest.
CUT, EXACT_CUT = 1e-4, 1e-9


@dataclass(frozen=True)
class Brief:
    """`inputs` are examples of all that the operator will be asked.

    `features` is the default map, with its reason. `nonlinear` says why the operator cannot be affine, if it
    cannot. `exact` says that least squares will set the weights.
    """

    signature: Signature
    model: str
    features: tuple[str, str]
    sizing: Sizing
    equations: Sequence[Equation]
    constraints: Constraints
    records: Mapping[str, Record]
    inputs: Mapping[str, Tensor]
    nonlinear: str | None
    alignment: Alignment | None
    exact: bool
    cut: float


def write_brief(situation: Situation) -> Brief:
    choices, known = situation.choices, situation.known
    if not situation.signature.domain:
        raise UserError("Outputs without coordinates need no trunk network. Use model=pod.")
    sizing, constraints = _sizing(situation), _constraints(situation)
    alignment = choose_alignment(situation, constraints)
    model = choices.pick("model.name", *best_model(situation, sizing, alignment))
    if situation.exact:
        refuse_inexact(situation, sizing)
    if model == "modulated" and known:
        # Its features only have to bend the coordinates; the layers after them make the fronts.
        meshes, scales = first_meshes(known.problem, 10), sizing.scales.flat(known.problem)
        sizing = replace(sizing, meshes=meshes, scales=scales)
    nonlinear = known.nonlinear_term if known else "nothing says that the data is affine"
    if not nonlinear and choices.peek("model.branch") not in (None, "affine"):
        nonlinear = "its branch is a network"
    return Brief(
        signature=situation.signature,
        model=model,
        features=best_features(situation, model, sizing),
        sizing=sizing,
        equations=known.problem.equations if known else [],
        constraints=constraints,
        records=situation.records,
        inputs=situation.examples,
        nonlinear=nonlinear,
        alignment=alignment,
        exact=situation.exact,
        cut=EXACT_CUT if situation.exact and situation.weights.physics and situation.generator else CUT,
    )


def _sizing(situation: Situation) -> Sizing:
    solver, generator = situation.solver, situation.generator
    if not solver and generator and not situation.weights.physics and generator.on_mesh:
        solver = generator.known.solver
    sizing = from_solver(solver) if solver else _recorded_sizing(situation)
    why = "from a collocation solve of separate draws" if solver else "from the record"
    for name, spread in sizing.scales.spreads.items():
        situation.choices.note(f"scale of {name}", f"{sizing.scales.means[name]:.3g} +- {spread:.3g}", why)
    for name, mesh in zip(situation.signature.domain, sizing.meshes, strict=True):
        cuts = ", ".join(f"{cut:.3g}" for cut in mesh.breaks[1:-1])
        terms = f"{sum(mesh.terms)} terms" + (f", cut at {cuts}" if cuts else "")
        situation.choices.note(f"resolution in {name}", terms, why)
    return sizing


def _recorded_sizing(situation: Situation) -> Sizing:
    known = situation.known
    sizing = from_record(situation.records, situation.signature, known.problem if known else None)
    unmeasured = [name for name in situation.signature.outputs if name not in situation.records]
    if not unmeasured:
        return sizing
    if not (known and situation.weights.physics):
        raise UserError(
            f"The data has no values of '{unmeasured[0]}', so only the equations can give it. "
            "Use loss=hybrid."
        )
    return with_unmeasured(sizing, known)


def _constraints(situation: Situation) -> Constraints:
    if not situation.known:
        return Constraints()
    problem, weights = situation.known.problem, situation.choices.peek("loss.weights")
    kept = [equation for equation in problem.equations if weights.get(equation.name) != 0]
    return find_constraints(situation.choices.pick("constraint.name", "auto", "the default"), problem, kept)
