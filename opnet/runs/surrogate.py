"""A trained operator, ready for questions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opnet.data.cases import Signature
from opnet.data.names import in_parts, with_complex
from opnet.data.positions import missed_limit
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.model.chunks import basis_of, coefficients_of, count_cases, in_chunks
from opnet.planning.devices import full_precision
from opnet.problem.expression import Node, leaves, name_of
from opnet.report.wording import counted
from opnet.runs.conformal import error_bound
from opnet.runs.correction import corrector_of
from opnet.runs.folder import StoredRun, open_run
from opnet.runs.other_grids import averaged, laid_out_like
from opnet.runs.quantities import answers_of, names_of, quantities_of
from opnet.runs.questions import (
    as_points,
    cases_not_finite,
    check_size,
    grid_order,
    read_coordinates,
    read_fields,
    read_inputs,
    read_times,
    read_tolerance,
)
from opnet.runs.refusals import (
    SHOWN,
    UNSOLVED_THERE,
    Outside,
    cases_outside,
    refuse_off_the_shape,
    refuse_outside_the_domain,
    refuse_questions,
    refuse_uncorrected,
    refuse_uncovered,
    refuse_unfinished,
    refuse_unlike_cases,
    shape_of,
)
from opnet.runs.solved import Question, Solved, as_expressions, gather
from opnet.solvers.solver import Unsolved

REMEMBERED_PLACES = 4
MOST_BASIS_VALUES, MOST_BASIS_FUNCTIONS = 2**23, 256


def load(path: str | Path, trust: bool = False, device: str = "cpu") -> Surrogate:
    """Open the operator in a run's folder. `trust` lets the run import classes that are not opnet's."""
    run = open_run(Path(path).expanduser(), trust)
    if run.recovered:
        raise UserError(
            f"Only an earlier checkpoint of this run is left. Finish it with: opnet resume {path}"
        )
    try:
        run.operator.to(device)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise UserError(f"Cannot use device '{device}': {str(error).splitlines()[0]}") from error
    return Surrogate(run)


@dataclass(eq=False)
class _Place:
    """Points that were asked about, with what need not be worked out for them again."""

    points: Points
    bases: dict[Field, Tensor] = field(default_factory=dict)
    inside: Tensor | None = None


class Surrogate:
    """`sensors[input][coordinate]`, or `mesh[coordinate]`, says where an input is read; `predict` answers."""

    def __init__(self, run: StoredRun) -> None:
        run.operator.eval().requires_grad_(False)
        self.run = run
        self.domain, self.outputs = run.signature.domain, run.signature.outputs
        self.sensors = {
            name: {coordinate: np.array(positions) for coordinate, positions in sensors.items()}
            for name, sensors in run.signature.sensors.items()
        }
        self.mesh = {coordinate: np.array(nodes) for coordinate, nodes in run.signature.mesh.items()}
        self._places: dict[Any, _Place] = {}
        self._layout = _Place(run.layout)

    def __repr__(self) -> str:
        gives = f"{', '.join(self.outputs)} over ({', '.join(self.domain)})"
        return f"<opnet operator from ({', '.join(self.sensors)}) to {gives}, in {self.run.path}>"

    @full_precision()
    def predict(
        self,
        inputs: Mapping[str, Any],
        grid: Mapping[str, Any] | None = None,
        points: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = None,
        allow_outside: bool = False,
        tolerance: float | None = None,
    ) -> dict[str, Any]:
        """Outputs, or the derivatives, definitions and expressions in `fields`, for new inputs.

        A function input is (cases, *sensors) and a scalar one (cases,). On a `grid` each answer is
        (cases, *axes) in the grid's own order; at `points` it is (cases, count); with neither it is laid out
        like the training data, or for `model=fno` like the inputs. Arrays give arrays; tensors give tensors,
        differentiable in the inputs.

        With a `tolerance`, the answers to any inputs are corrected by the equations until they are within it.
        """
        if (run := laid_out_like(self.run, inputs)) is not self.run:
            if tolerance is not None:  # Only here is it still known what the sensors miss.
                read_inputs(inputs, run.signature, allow_outside, read_tolerance(tolerance))
            ask = partial(
                Surrogate(run).predict, grid=grid, points=points, fields=fields, tolerance=tolerance
            )
            return self._as_given(
                averaged(ask, inputs, run.signature, allow_outside, tolerance is None), inputs
            )
        if tolerance is not None:
            found = self.corrected(inputs, tolerance, grid, points, fields, allow_outside)
            return self._as_given(found.fields, inputs)
        fields = fields and in_parts([fields] if isinstance(fields, str) else fields, self.outputs)
        wanted, expressions = read_fields(fields, self.run)
        values = self._read(inputs, allow_outside)
        place = self._place(grid, points)
        check_size(
            place.points, count_cases(values), len(wanted) + len(expressions), self.run.operator.like.dtype
        )
        if not allow_outside:
            refuse_uncovered(self.run, values, place.points, list(wanted.values()))
        inside = self._inside(place, values)
        if inside is not None and points is not None and not allow_outside:
            refuse_off_the_shape(self.run.signature, inside, place.points)
        answers = self._answer(values, place, wanted, allow_outside) if wanted else {}
        if expressions:
            cases = answers_of(
                self.run, values, None if allow_outside else partial(refuse_questions, self.run)
            )
            answers |= {name: cases.at(node, place.points) for name, node in expressions.items()}
        if inside is not None and points is None:
            answers = {
                name: own.masked_fill(~inside.to(own.device), torch.nan) for name, own in answers.items()
            }
        if place is self._layout and (holes := self.run.history.get("holes")):
            answers = _with_holes(answers, holes, wanted, expressions)
        answers = answers if points is not None else self._laid_out(answers, grid)
        return self._as_given(with_complex(answers), inputs)

    def error(self, inputs: Mapping[str, Any]) -> Any:
        """(cases,): the estimated relative error of each answer, in its worst output, for any inputs.

        It is never less than the solver's own error, and is infinite for a case that cannot be solved.
        From data with no equations to solve, it is a bound that 95% of unseen cases keep.
        """
        signature = self.run.signature
        values = read_inputs(inputs, signature, True, missed_limit(signature, allow_outside=False))
        try:
            errors = corrector_of(self.run).estimates(values, ~cases_outside(self.run, values)).plain
        except Unsolved as cause:
            if not self.run.config["data"]["train"]:
                raise UserError(f"The error of an answer cannot be estimated: {_sentence(cause)}") from None
            errors = error_bound(self.run, values)
        return self._as_given({"error": errors}, inputs)["error"]

    def corrected(
        self,
        inputs: Mapping[str, Any],
        tolerance: float,
        grid: Mapping[str, Any] | None = None,
        points: Mapping[str, Any] | None = None,
        fields: Sequence[str] | None = None,
        allow_outside: bool = False,
        quantities: bool = False,
    ) -> Solved:
        """What `predict` gives for a tolerance, with each case's error, and its `quantities` if wanted."""
        tolerance, (wanted, expressions) = read_tolerance(tolerance), read_fields(fields, self.run)
        values = read_inputs(inputs, self.run.signature, allow_outside, tolerance)
        place = self._place(grid, points)
        if any(own.requires_grad for own in values.values()) and torch.is_grad_enabled():
            raise UserError("Corrected answers have no gradients. Detach the inputs, or leave out tolerance.")
        count, asked = count_cases(values), place.points.to("cpu", torch.float64)
        check_size(asked, count, len(wanted) + len(expressions), torch.float64)
        if not allow_outside:
            refuse_unfinished(self.run)
        refuse_outside_the_domain(self.run.signature, asked)
        if points is not None and (inside := self._inside(place, values)) is not None:
            refuse_off_the_shape(self.run.signature, inside, asked, UNSOLVED_THERE)
        question = Question(as_expressions(wanted) | expressions, asked, quantities)
        try:
            batches = corrector_of(self.run).corrected(values, ~cases_outside(self.run, values), tolerance)
            found = gather(batches, count, question)
        except Unsolved as cause:
            raise UserError(f"The answers cannot be corrected: {_sentence(cause)}") from None
        refuse_uncorrected(found.error, tolerance)
        return found if points is not None else replace(found, fields=self._laid_out(found.fields, grid))

    @full_precision()
    def quantities(
        self,
        inputs: Mapping[str, Any],
        t: Any = None,
        allow_outside: bool = False,
        tolerance: float | None = None,
    ) -> dict[str, Any]:
        """The problem file's quantities: each as (cases,), or as (cases, times) for a list `t`.

        Without `t` they are taken at the end of time. Tensors give tensors, differentiable in the inputs.
        With a `tolerance`, they are those of the corrected answers, as in `predict`.
        """
        if not names_of(self.run).quantities:
            raise UserError("This run has no quantities. List them under 'quantities' in the problem's file.")
        times = read_times(t, self.run.signature)
        if tolerance is not None:
            grid = {name: ends[:1] for name, ends in self.domain.items()} | ({"t": times} if times else {})
            found = self.corrected(inputs, tolerance, grid, None, None, allow_outside, True).quantities
        else:
            values, guard = self._read(inputs, allow_outside), partial(refuse_questions, self.run)
            if not allow_outside:
                refuse_unfinished(self.run)
                refuse_unlike_cases(self.run, values)
            found = quantities_of(self.run, values, times, None if allow_outside else guard)
        if times and not np.ndim(t):
            found = {name: own[:, 0] for name, own in found.items()}
        return self._as_given(found, inputs)

    def _read(self, inputs: Mapping[str, Any], allow_outside: bool) -> dict[str, Tensor]:
        given = read_inputs(inputs, self.run.signature, allow_outside)
        return {name: own.to(self.run.operator.like.dtype) for name, own in given.items()}

    def _inside(self, place: _Place, inputs: Mapping[str, Tensor]) -> Tensor | None:
        """Which points each case's shape holds, unless it is a box."""
        if (shape := shape_of(self.run)) and (shape.inputs or place.inside is None):
            place.inside = answers_of(self.run, inputs).contains(place.points).cpu()
        return place.inside

    def _as_given(self, answers: dict[str, Tensor], inputs: Mapping[str, Any]) -> dict[str, Any]:
        if any(isinstance(own, Tensor) for name, own in inputs.items() if name not in self.domain):
            return answers
        return {name: answer.numpy(force=True) for name, answer in answers.items()}

    def _laid_out(self, answers: dict[str, Tensor], grid: Mapping[str, Any] | None) -> dict[str, Tensor]:
        """With the axes in the order of `grid`, or else as the training data had them."""
        signature, layout = self.run.signature, self.run.layout
        if grid is None and not layout.grid:
            shape = _stored_shape(signature, layout.count)
            return {name: answer.reshape(-1, *shape) for name, answer in answers.items()}
        order = grid_order(signature, grid)
        if order == list(self.domain):
            return answers
        axes = [1 + list(self.domain).index(name) for name in order]
        return {name: answer.permute(0, *axes) for name, answer in answers.items()}

    def _place(self, grid: Mapping[str, Any] | None, points: Mapping[str, Any] | None) -> _Place:
        given = points if grid is None else grid
        if given is None:
            if not self.run.layout.shared:
                raise UserError("Each training case had points of its own, so give a grid or points.")
            return self._layout
        if grid is not None and points is not None:
            raise UserError("Give either a grid or points, not both.")
        coords = read_coordinates(given, self.run.signature, grid is not None)
        # By value, since a caller may reuse an array for other points.
        key = tuple((values.shape, values.tobytes()) for values in coords)
        place = self._places.pop(key, None)
        if place is None:
            with torch.inference_mode(False):
                asked = as_points(coords, grid is not None)
            place = _Place(asked)
        self._places = dict([*self._places.items(), (key, place)][-REMEMBERED_PLACES:])
        return place

    def _answer(
        self, inputs: dict[str, Tensor], place: _Place, wanted: dict[str, Field], allow_outside: bool
    ) -> dict[str, Tensor]:
        """One matrix product a field where the trunk is a fixed basis small enough to keep."""
        operator, points = self.run.operator, place.points
        trunks = [operator.trunk_of[field.name] for field in wanted.values()]
        fixed = (
            points.shared and all(trunk.fixed_basis for trunk in trunks) and not hasattr(operator, "horizon")
        )
        if not fixed or not _worth_keeping([trunk.size for trunk in trunks], points):
            answers = in_chunks(operator, inputs, points, wanted)
            if not allow_outside:
                _refuse_overflow(answers)
            return answers
        if not all(field in place.bases for field in wanted.values()):
            # What is kept must serve a later call that wants gradients.
            with torch.inference_mode(False):
                place.bases = {
                    field: place.bases[field] if field in place.bases else basis_of(operator, field, points)
                    for field in wanted.values()
                }
        coefficients = coefficients_of(operator, inputs)
        if not allow_outside:
            _refuse_overflow(coefficients)  # They are far fewer than the answers.
        return {
            name: _product(coefficients[field.name], place.bases[field]).view(-1, *points.shape)
            for name, field in wanted.items()
        }


def _sentence(cause: Exception) -> str:
    return str(cause).removesuffix(".") + "."


def _with_holes(
    answers: dict[str, Tensor],
    holes: Mapping[str, Tensor],
    fields: Mapping[str, Field],
    expressions: Mapping[str, Node],
) -> dict[str, Tensor]:
    """NaN wherever no training case had an output that the answer depends on."""
    for name, own in answers.items():
        for output in [fields[name].name] if name in fields else map(name_of, leaves(expressions[name])):
            own = own.masked_fill(holes[output].to(own.device), torch.nan) if output in holes else own
        answers[name] = own
    return answers


def _stored_shape(signature: Signature, count: int) -> list[int]:
    """That of one case's `count` training points, less any times that were cut off at the record's end."""
    shape = list(signature.shape)
    if "t" in signature.axes:
        time = signature.axes.index("t")
        shape[time] = count * shape[time] // math.prod(shape)
    return shape if shape and math.prod(shape) == count else [count]


def _refuse_overflow(tables: Mapping[str, Tensor]) -> None:
    """Refuse the cases that have a value that is not finite, as when a rollout in time blows up."""
    for table in tables.values():
        if cases := cases_not_finite(table):
            raise Outside(
                f"The operator has no finite answer for {counted(len(cases), 'case')}, such as "
                f"{', '.join(map(str, cases[:SHOWN]))}: its state left the range that training covered.",
                tuple(cases),
            )


def _worth_keeping(sizes: Sequence[int], points: Points) -> bool:
    """Larger bases are tensor products, which are cheaper to sum an axis at a time."""
    return max(sizes) <= MOST_BASIS_FUNCTIONS and sum(sizes) * points.count <= MOST_BASIS_VALUES


def _product(coefficients: Tensor, basis: Tensor) -> Tensor:
    if coefficients.requires_grad or not coefficients.is_cpu or len(coefficients) * basis.shape[1] < 2**22:
        return coefficients @ basis
    # A large answer's cost is in touching fresh memory, and NumPy asks the system for large pages.
    return torch.from_numpy(coefficients.numpy() @ basis.numpy())
