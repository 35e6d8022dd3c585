"""Refusing the questions that training did not cover, and saying how far out they are."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from opnet.data.cases import Observations, Signature
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.model.chunks import batches, count_cases
from opnet.problem.shape import Shape
from opnet.report.wording import percent
from opnet.runs.correction import WRONG, corrector_of
from opnet.runs.coverage.clouds import Cloud, region
from opnet.runs.coverage.moving import MovingMesh
from opnet.runs.coverage.points import derivative_name, recorded_box
from opnet.runs.folder import StoredRun, read_metrics
from opnet.runs.lock import resume_command
from opnet.runs.residuals import problem_of
from opnet.solvers.solver import Unsolved

SHOWN, MOST_LISTED = 5, 20
UNSOLVED_THERE = "The equations are not solved there."
ANYWAY = "To answer anyway, use --allow-outside (allow_outside=True in Python)."
CORRECT_OR_ANYWAY = f"To correct the answers with the equations, give a tolerance. {ANYWAY}"
#: A solver cannot show a smaller error than this, however good the test cases were.
LEAST_ERROR = 1e-6
#: So many distances between points and a mesh's nodes are taken at a time.
DISTANCES_AT_ONCE = 2**22
#: A point may pass an end by its rounding in single precision, but always between these shares of the span.
LEAST_ROUNDING, MOST_ROUNDING = 1e-6, 1e-4


class Outside(UserError):
    """A question that training did not cover. `cases` lists every refused case, if inputs are the cause."""

    def __init__(self, reason: str, cases: tuple[int, ...] = (), remedy: str = ANYWAY) -> None:
        super().__init__(f"{reason}\n{remedy}")
        self.reason, self.cases, self.remedy = reason, cases, remedy

    def __reduce__(self) -> tuple[type, tuple[str, tuple[int, ...], str]]:
        return Outside, (self.reason, self.cases, self.remedy)


class PointRule(NamedTuple):
    """`covers` flags points given as (count, len(axes)) in float64. `reason` says where the others are.

    `ends` are those of an interval, from which a message can say how far out a point is.
    """

    axes: list[int]
    covers: Callable[[Tensor], Tensor]
    reason: str
    ends: tuple[float, float] | None = None


def refuse_uncovered(
    run: StoredRun, inputs: Mapping[str, Tensor], points: Points, fields: Sequence[Field]
) -> None:
    refuse_unfinished(run)
    refuse_questions(run, points, fields)
    refuse_unlike_cases(run, inputs)
    if mesh := moving_mesh(run):
        _refuse_off_the_mesh(run, mesh, inputs, points)


def refuse_questions(run: StoredRun, points: Points, fields: Sequence[Field]) -> None:
    for field in fields:
        if any(field.orders):
            _refuse_unreliable_derivative(run, field)
    if points is not run.layout:
        for output in dict.fromkeys(field.name for field in fields):
            if reason := _points_outside(run, points, output):
                raise Outside(reason)


def refuse_outside_the_domain(signature: Signature, points: Points) -> None:
    """The only limit on the points of a solved case."""
    for axis, (name, (low, high)) in enumerate(signature.domain.items()):
        places = points.coords[axis].reshape(-1, 1).double()
        if len(refused := places[~_interval(axis, low, high, "").covers(places)]):
            raise Outside(
                f"{_place([name], refused[0])} is outside the domain, {low:.12g} to {high:.12g}.",
                (),
                UNSOLVED_THERE,
            )


def refuse_uncorrected(errors: Tensor, tolerance: float) -> None:
    if cases := (~(errors <= tolerance)).nonzero()[:, 0].tolist():
        raise Outside(
            f"{len(cases)} of {len(errors)} cases cannot be solved to within {tolerance:g}: {listed(cases)}.",
            tuple(cases),
            "Leave those cases out, or ask for a larger tolerance if they do have a solution.",
        )


def listed(cases: Sequence[int]) -> str:
    return ", ".join(map(str, cases[:MOST_LISTED])) + (", ..." if cases[MOST_LISTED:] else "")


def shape_of(run: StoredRun) -> Shape | None:
    """None for a box, which this finds out without reading the problem."""
    problem = problem_of(run) if run.config["problem"].get("shape") else None
    return problem.shape if problem else None


def refuse_off_the_shape(signature: Signature, inside: Tensor, points: Points, remedy: str = ANYWAY) -> None:
    """`inside` flags the points, for one shape or for each case's."""
    if inside.all():
        return
    case, index = (~inside).nonzero()[0].tolist()
    place = _place(list(signature.domain), torch.stack([x[case % len(x), index] for x in points.coords]))
    whose = f"the shape of case {case}" if len(inside) > 1 else "the shape"
    raise Outside(
        f"{int((~inside).sum())} of the {inside.numel()} points cannot be answered: "
        f"{place} is outside {whose}.\nOn a grid, such points are NaN.",
        tuple((~inside).any(1).nonzero()[:, 0].tolist()) if len(inside) > 1 else (),
        remedy,
    )


def refuse_unfinished(run: StoredRun) -> None:
    if run.status != "finished":
        metrics = read_metrics(run.path)
        cause = metrics.get("error") or metrics.get("verdict") or f"Finish it: {resume_command(run.path)}"
        raise Outside(f"The status of {run.path} is '{run.status}', so it cannot be relied on.\n{cause}")


def _refuse_unreliable_derivative(run: StoredRun, field: Field) -> None:
    if (resolution := run.coverage.resolution) is None:
        return
    name = derivative_name(field.name, field.orders, run.signature.domain)
    error, limit = resolution.derivative_error(name), resolution.derivative_limit(field.name)
    if error <= limit:
        return
    found = f"its error is about {percent(error)} (limit {percent(limit)})"
    raise Outside(
        f"The data are too coarse or too noisy to give {name}, a derivative of order {sum(field.orders)}: "
        f"{found if math.isfinite(error) else 'its error cannot be measured'}.\n"
        "Train on finer or cleaner data, or add the equations."
    )


def point_rules(run: StoredRun, output: str) -> Iterator[PointRule]:
    """All that a point must meet for this output to be answered there."""
    horizon, record_end = getattr(run.operator, "horizon", None), run.plan["record_end"]
    for axis, (name, (low, high)) in enumerate(run.signature.domain.items()):
        if name == "t" and horizon is not None:
            reach = f"the times for which the error was measured, {low:.12g} to {horizon:.12g}"
            yield _interval(axis, low, float(horizon), f"outside {reach}.")
            continue
        yield _interval(axis, low, high, f"outside the domain, {low:.12g} to {high:.12g}.")
        if name == "t" and record_end is not None and not run.plan["physics"]:
            why = "No equations had weight in this run, so nothing has taught it about later times."
            yield _interval(
                axis, low, record_end, f"beyond the record, which ends at {record_end:.12g}.\n{why}"
            )
    # A model that steps in time meets the record's points again at later times.
    stepped = list(run.signature.domain).index("t") if horizon is not None else None
    gap = getattr(run.operator, "gap", None)
    for cloud in _clouds(run):
        reason = "in a hole of the data's points, or outside them."
        yield PointRule(cloud.axes, partial(_in_cloud, cloud, stepped, gap), reason)
    if resolution := run.coverage.resolution:
        for label, cloud in resolution.answered.get(output, {}).items():
            error = resolution.between[output][label]
            reason = (
                f"between the data's points, which are too far apart there: {output} is wrong by about "
                f"{percent(error)}.\nAsk at the data's own values of {label}, or train on finer data."
            )
            yield PointRule(cloud.axes, partial(_in_cloud, cloud, stepped, gap), reason)


@lru_cache(maxsize=4)
def _clouds(run: StoredRun) -> list[Cloud]:
    """A run of format 1 stored none, but it has the points of its mesh."""
    layout = run.layout
    if run.coverage.resolution or run.plan["physics"] or layout.grid or not layout.shared:
        return run.coverage.clouds
    cases = Observations({}, layout, {"any": layout.coords[0]})
    return region(cases, recorded_box(run.signature, run.plan["record_end"]))


def _interval(axis: int, low: float, high: float, reason: str) -> PointRule:
    single = torch.finfo(torch.float32).eps * max(abs(low), abs(high))
    rounding = min(MOST_ROUNDING * (high - low), LEAST_ROUNDING * (high - low) + single)
    ends = torch.tensor([low - rounding, high + rounding], dtype=torch.float64)
    return PointRule(
        [axis], lambda places: (places[:, 0] >= ends[0]) & (places[:, 0] <= ends[1]), reason, (low, high)
    )


def _in_cloud(cloud: Cloud, stepped: int | None, gap: float | None, places: Tensor) -> Tensor:
    """Where the steps go from one recorded time to the next, a `gap` later, the record's pattern repeats."""
    if stepped not in cloud.axes:
        return cloud.covers(places)
    column = cloud.axes.index(stepped)
    beyond = places[:, column] - cloud.low[column] - cloud.span[column]
    if gap is None:
        return cloud.covers(places) | (beyond > 0)
    back = gap * (beyond / gap).ceil().clamp(min=0)
    columns = [own - back if number == column else own for number, own in enumerate(places.unbind(1))]
    return cloud.covers(torch.stack(columns, dim=1))


@lru_cache(maxsize=16)
def _points_outside(run: StoredRun, points: Points, output: str) -> str | None:
    """What is wrong with asking at these points, if anything is."""
    for axes, covers, reason, ends in point_rules(run, output):
        coords = Points(tuple(points.coords[axis] for axis in axes), points.grid).scattered().coords
        places = torch.stack([own.flatten() for own in coords], dim=1).cpu().double()
        refused = places[~covers(places)]
        if not len(refused):
            continue
        shown = refused[0]
        if ends:
            beyond, farthest = (refused - refused.clamp(*ends)).abs()[:, 0].max(0)
            shown, reason = refused[farthest], f"{beyond:g} {reason}"
        names = [list(run.signature.domain)[axis] for axis in axes]
        return (
            f"Training did not cover {len(refused)} of the {len(places)} values of {', '.join(names)}: "
            f"{_place(names, shown)} is {reason}"
        )
    return None


@lru_cache(maxsize=4)
def moving_mesh(run: StoredRun) -> MovingMesh | None:
    return MovingMesh.of(run.operator, run.signature.outputs[0])


@torch.no_grad()
def _refuse_off_the_mesh(
    run: StoredRun, mesh: MovingMesh, inputs: Mapping[str, Tensor], points: Points
) -> None:
    like = run.operator.like
    places = torch.stack(points.scattered().coords, dim=-1).to(like).expand(count_cases(inputs), -1, -1)
    for case, own in enumerate(places):
        values = {name: given[case : case + 1].to(like) for name, given in inputs.items()}
        for some in own.split(max(1, DISTANCES_AT_ONCE // len(mesh.stretch))):
            if len(refused := some[~mesh.covers(values, some[None])[0]]):
                place = _place(list(run.signature.domain), refused[0])
                raise Outside(f"In case {case}, {place} is in a hole of that case's mesh, or outside it.")


def _place(names: list[str], values: Tensor) -> str:
    digits = 12 if values.dtype == torch.float64 else 6
    return ", ".join(f"{name} = {value:.{digits}g}" for name, value in zip(names, values, strict=True))


def cases_outside(run: StoredRun, inputs: Mapping[str, Tensor], usual: bool = False) -> Tensor:
    """For each case, whether it is unlike those of training, or else unlike the `usual` ones."""
    inputs = {name: values.detach().cpu() for name, values in inputs.items()}
    return ~torch.cat([run.coverage.covers(part, usual) for part in batches(inputs)])


def refuse_unlike_cases(run: StoredRun, inputs: Mapping[str, Tensor]) -> None:
    if not (reasons := refused_cases(run, inputs)):
        return
    cases = list(reasons)
    lines = [f"{len(cases)} of {count_cases(inputs)} cases lie outside what this operator was trained on:"]
    lines += [f"  case {case}: {reasons[case]()}" for case in cases[:SHOWN]]
    if rest := cases[SHOWN:]:
        lines.append(f"  also cases {listed(rest)}")
    raise Outside("\n".join(lines), tuple(cases), CORRECT_OR_ANYWAY if problem_of(run) else ANYWAY)


def refused_cases(run: StoredRun, inputs: Mapping[str, Tensor]) -> dict[int, Callable[[], str]]:
    """Each with a call that gives the reason. Where the equations can judge an unusual input, they decide."""
    # Measured data may differ from the equations, which are then no reason to refuse what it covers.
    cases = cases_outside(run, inputs, usual=not run.config["data"]["train"]).nonzero()[:, 0]
    if not len(cases):
        return {}
    unusual = _taken(inputs, cases)
    covered = ~cases_outside(run, unusual)
    errors, limits = torch.full((2, len(cases)), torch.nan, dtype=torch.float64)
    with suppress(Unsolved):
        corrector = corrector_of(run)
        # Covered inputs may be noisy, and the noise may cost more than the worst test case's error.
        if covered.any():
            limits[covered] = limit = max(WRONG, corrector.worst_error)
            errors[covered] = corrector.errors_against(_taken(unusual, covered), limit, covered=True)
        if (others := ~covered & run.coverage.in_ranges(unusual)).any():
            limits[others] = limit = min(max(LEAST_ERROR, corrector.worst_error), WRONG)
            errors[others] = corrector.errors_if_small(_taken(unusual, others), limit)

    def reason(index: int) -> str:
        found = f"its error may be {percent(float(errors[index]))} (limit {percent(float(limits[index]))})"
        found = "the solver finds no solution for it" if errors[index].isinf() else found
        if covered[index]:
            return f"it is at the edge of the training inputs, and {found}"
        unlike = run.coverage.explain(_taken(unusual, torch.tensor([index])))
        return unlike if errors[index].isnan() else f"{unlike}, and {found}"

    refused = torch.where(errors.isnan(), ~covered, errors > limits).nonzero()[:, 0].tolist()
    return {int(cases[index]): partial(reason, index) for index in refused}


def _taken(inputs: Mapping[str, Tensor], cases: Tensor) -> dict[str, Tensor]:
    return {name: own.detach().cpu()[cases] for name, own in inputs.items()}
