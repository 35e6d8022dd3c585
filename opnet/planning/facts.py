"""What is known of a problem and its data before anything is fitted."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opnet import plugins
from opnet.config.choices import Choices
from opnet.data.cases import Cases, Signature
from opnet.errors import UserError, suggest
from opnet.planning.fluxes import Mixed, is_layered
from opnet.planning.recording import Recording, read_recording
from opnet.planning.unmeasured import refuse_without_equation
from opnet.problem import structure
from opnet.problem.entries import blaming, mapping
from opnet.problem.parts import shape_file
from opnet.problem.problem import Problem, read_problem
from opnet.problem.source import Source, seeded
from opnet.solvers.solver import OtherKind, Solver, Unsolved

LOSSES = ("data", "physics", "hybrid")
#: The solver aims this low unless a `tolerance` asks for less, and then stays well below that.
SOLVER_TOLERANCE, SOLVER_MARGIN = 1e-7, 30
#: Draws that show the whole family, unless they would hold too many values.
FAMILY_DRAWS, FEWEST_FAMILY_DRAWS, MOST_FAMILY_VALUES = 20_000, 500, 10_000_000


@dataclass(frozen=True, eq=False)
class Facts:
    """A run has `stored` cases, or else generates them with `solver` as `recording` says.

    `problem` and `source` are None for data without equations. `family` holds many draws of the inputs at
    their sensors. `loss` is the one that the user or the problem's file asked for, if any. `nonlinear` names
    what keeps the operator from being affine. `unsolved` says why generated cases have no solver.
    `calibration` is what the run keeps of the fit of its unknowns, and of the solver's view of its data.
    """

    signature: Signature
    seed: int
    loss: str | None
    record_end: float | None
    stored: Cases | None = None
    problem: Problem | None = None
    source: Source | None = None
    family: dict[str, Tensor] = field(default_factory=dict)
    nonlinear: str | None = None
    recording: Recording | None = None
    solver: Solver | None = None
    unsolved: str = ""
    calibration: dict[str, Any] = field(default_factory=dict)


def analyse(choices: Choices) -> Facts:
    """Read the problem and the data. Where cases are to be generated, find a solver, on a few draws."""
    file, seed, loss = choices.config["problem"], choices.given("data.seed"), choices.peek("loss.name")
    complete_domain(file)
    problem = None if file == {"name": "dataset"} else read_problem(file)
    if problem is None:
        signature, stored = read_stored(choices, None)
        nonlinear = "nothing says that the data is affine"
        return Facts(signature, seed, loss, stored.record_end, stored, nonlinear=nonlinear)

    undrawable = [name for name, item in problem.inputs.items() if not item.drawable]
    term = nonlinear_part(problem)
    if choices.peek("data.train") is not None:
        signature, stored = read_stored(choices, problem.signature)
        refuse_without_equation(problem, stored.train.values if stored.train else ())
        source = Source(problem, {name: stored.train.inputs[name] for name in undrawable if stored.train})
        return Facts(
            signature, seed, loss, stored.record_end, stored, problem, source, _family(source, seed), term
        )

    if undrawable:
        raise UserError(
            f"Input '{undrawable[0]}' has no family or formula, so its cases must come from data.train=FILE."
        )
    if problem.unknowns:
        raise UserError(
            f"Fitting the constant '{next(iter(problem.unknowns))}' takes measurements: give data.train=FILE."
        )
    if (own := file.get("loss")) not in (None, *LOSSES):
        raise UserError(f"The problem file asks for the unknown loss '{own}'. {suggest(str(own), LOSSES)}")
    source, recording = Source(problem, {}), read_recording(choices, problem, file.get("record"))
    solver, unsolved = find_solver(choices, source)
    return Facts(
        problem.signature,
        seed,
        loss or own,
        recording.end,
        problem=problem,
        source=source,
        family=_family(source, seed),
        nonlinear=term,
        recording=recording,
        solver=solver,
        unsolved=unsolved,
    )


def nonlinear_part(problem: Problem) -> str | None:
    term = structure.nonlinear_term(problem.equations, [*problem.outputs, *problem.inputs])
    if problem.shape and problem.shape.inputs:
        return term or f"a shape that varies with {problem.shape.inputs[0]}"
    return term


def _whole_domain(path: Path, given: Any) -> dict[str, Any]:
    if not find_spec("ngsolve"):
        raise UserError(
            f"Reading {path} takes NGSolve (pip install ngsolve; it has no wheel for Linux on ARM)."
        )
    from opnet.solvers.elements.files import whole_domain

    with blaming("'domain'"):
        given = mapping(given)
    return whole_domain(path, given)


def read_stored(choices: Choices, signature: Signature | None) -> tuple[Signature, Cases]:
    from opnet.data import stored  # its readers are slow to import

    return stored.load(choices, signature)


def complete_domain(file: dict[str, Any]) -> None:
    """The settings keep the whole domain of a shape's file, so that the trained run needs that no more."""
    if path := shape_file(file):
        file["domain"] = _whole_domain(path, file.get("domain"))


def solver_tolerance(tolerance: float | None) -> float:
    return min(SOLVER_TOLERANCE, (tolerance or 1.0) / SOLVER_MARGIN)


def find_solver(choices: Choices, source: Source, aim: float | None = None) -> tuple[Solver | None, str]:
    """The first solver that passes its own checks on this problem, or else why none does.

    `aim` takes the place of its usual tolerance. A mesh is too dear to make twice, and so is never coarser.
    """
    kinds = plugins.implementations("opnet.solvers", Solver)
    wanted = plugins.chosen(Solver, choices.given("solver.name"), choices.given("solver._target_"), kinds)
    usual = solver_tolerance(choices.given("tolerance"))
    causes, layered = [], is_layered(source.problem)
    needs_mesh = None if layered else source.problem.needs_mesh
    for kind in [wanted] if wanted else sorted(kinds, key=lambda own: own.rank_for(source.problem)):
        if needs_mesh and not kind.takes_shapes:
            continue
        tolerance = min(aim or usual, usual) if kind.takes_shapes else aim or usual
        try:
            solver = (partial(Mixed, kind) if layered else kind)(
                source, choices.given("data.seed"), tolerance
            )
        except Unsolved as cause:
            if wanted or needs_mesh or not isinstance(cause, OtherKind):
                causes.append(str(cause))
        else:
            choices.note("solver", kind.name, "as set" if wanted else "the first that passes its checks")
            return solver, ""
    if needs_mesh:
        why = "; ".join(causes) or "the solver that is set takes only plain boxes"
        raise UserError(f"This problem needs finite elements, since {needs_mesh}, but {why}.")
    if wanted:
        raise UserError(f"solver={wanted.name} cannot solve this problem: {causes[0]}. Use solver=auto.")
    return None, "; ".join(causes)


def try_solver(choices: Choices, source: Source, aim: float | None = None) -> tuple[Solver | None, str]:
    """`find_solver`, for a caller that can do without one: a refusal is only another cause."""
    try:
        return find_solver(choices, source, aim)
    except UserError as error:
        return None, str(error)


def _family(source: Source, seed: int) -> dict[str, Tensor]:
    sensors = sum(item.stations(torch.zeros(())).count for item in source.problem.inputs.values())
    count = min(FAMILY_DRAWS, max(FEWEST_FAMILY_DRAWS, MOST_FAMILY_VALUES // max(1, sensors)))
    return source.draw(count, seeded(seed, "family")).sensors
