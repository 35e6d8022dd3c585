"""Ask a trained operator for the few arrays that its figures need."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opnet.data.cases import Observations, Signature
from opnet.fields import Points
from opnet.model.operator import Operator
from opnet.problem.problem import Problem
from opnet.report.figures import sections
from opnet.report.figures.scene import PlotData, Scene, Spectrum, View, evenly, levels
from opnet.report.figures.shaped import Portrait
from opnet.report.metrics import answer, case_errors, even_grid
from opnet.report.summary import shown_outputs
from opnet.report.wording import percent

# Bounds that keep the figures' cost apart from the data's size.
CASES, MODES = 200, 6
SURVEYED_POINTS, SHOWN_POINTS = 2500, 200_000


@torch.no_grad()
def stage(
    operator: Operator,
    signature: Signature,
    cases: Observations,
    metrics: Mapping[str, Any],
    problem: Problem | None = None,
) -> Scene:
    outputs = shown_outputs([name for name in signature.outputs if name in cases.values], metrics)
    cases = Observations(cases.inputs, cases.points, {name: cases.values[name] for name in outputs})
    cases = cases.take(slice(CASES))
    survey, shaped = _thin(cases, SURVEYED_POINTS), bool(metrics.get("solver"))
    answers = _within_shape(answer(operator, survey.inputs, survey.points), survey, shaped)
    by_time, record_end = metrics.get("by_time"), metrics.get("record_end")
    if survey.points.grid and survey.points.count == 1:
        views = [[_all_cases(name, answers[name], survey.values[name])] for name in outputs]
        return Scene(views, {}, [], None, None)

    shown = {
        caption: _thin(cases.take(slice(index, index + 1)), SHOWN_POINTS)
        for index, caption in _cases_to_show(case_errors(answers, signature, survey).numpy()).items()
    }
    whole = [_views(operator, signature, case, caption, shaped) for caption, case in shown.items()]
    caption, flow, solids = next(iter(shown)), [], []
    if problem:
        portraits = [Portrait(operator, problem, case.inputs) for case in shown.values()]
        whole = [portrait.sharpened(own) for portrait, own in zip(portraits, whole, strict=True)]
        flow, solids = portraits[0].flow(), portraits[0].solids(outputs)
        caption += f", t = {problem.domain['t'][1]:.3g}" if "t" in problem.domain else ""
    views = [[sections.flatten(case[name]) for case in whole] for name in outputs]
    frames = sections.frames([whole[0][name] for name in outputs])

    if not survey.points.shared:
        unknown = torch.full((len(survey), 1), torch.nan)
        grid = _regular_grid(signature, SURVEYED_POINTS)
        survey = Observations(survey.inputs, grid, dict.fromkeys(outputs, unknown))
        answers = answer(operator, survey.inputs, survey.points)
    spectra = [_spectrum(operator, signature, survey, name, answers[name]) for name in outputs]
    functions = metrics.get("functions", {})
    return Scene(views, frames, spectra, by_time, record_end, caption, flow, solids, functions)


def _within_shape(answers: dict[str, Tensor], cases: Observations, shaped: bool) -> dict[str, Tensor]:
    """A solver's cases have no values outside their shapes, and there the figures stay empty."""
    outside = next(iter(cases.values.values())).isnan().cpu()
    if not shaped or outside.all():
        return answers
    return {name: own.masked_fill(outside, torch.nan) for name, own in answers.items()}


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().double().numpy()


def _thin(cases: Observations, at_most: int) -> Observations:
    """The same cases at fewer points, evenly spread."""
    points = cases.points
    if not points.grid or points.count <= at_most:
        return cases.at_fewer_points(at_most)
    per_axis = max(points.shape)
    while np.minimum(points.shape, per_axis).prod() > at_most:
        per_axis = int(0.95 * per_axis)
    picks = [torch.from_numpy(evenly(length, per_axis)) for length in points.shape]
    values = cases.values
    for axis, pick in enumerate(picks, start=1):
        values = {name: table.index_select(axis, pick.to(table.device)) for name, table in values.items()}
    coords = tuple(axis[pick] for axis, pick in zip(points.coords, picks, strict=True))
    return Observations(cases.inputs, Points(coords, grid=True), values)


def _regular_grid(signature: Signature, count: int) -> Points:
    return even_grid(signature, min(200, round(count ** (1 / len(signature.domain)))))


def _cases_to_show(errors: np.ndarray) -> dict[int, str]:
    """The median and the worst case, with captions; without a truth, simply the first two."""
    ranked = [index for index in errors.argsort().tolist() if not np.isnan(errors[index])]
    if len(ranked) < 2:
        return {index: f"case {index}" for index in ranked or range(min(2, len(errors)))}
    median, worst = ranked[(len(ranked) - 1) // 2], ranked[-1]
    return {median: f"median case (no. {median})", worst: f"worst of {len(ranked)} (no. {worst})"}


def _sample(signature: Signature, points: Points, values: np.ndarray) -> PlotData:
    """One case's values: on a grid in ascending order, or else at the points that have one."""
    coords = {name: _array(axis).ravel() for name, axis in zip(signature.domain, points.coords, strict=True)}
    if not points.grid:
        known = np.isfinite(values)
        return PlotData({name: axis[known] for name, axis in coords.items()}, values[known], False)
    ordered = values[np.ix_(*map(np.argsort, coords.values()))]
    axes = {name: np.sort(axis) for name, axis in coords.items() if len(axis) > 1}
    return PlotData(axes, ordered.squeeze(), True)


def _all_cases(output: str, prediction: Tensor, truth: Tensor) -> View:
    predicted, true = (PlotData({}, _array(values).ravel(), False) for values in (prediction, truth))
    return View(output, f"{len(truth)} cases", predicted, true if np.isfinite(true.values).any() else None)


def _views(
    operator: Operator, signature: Signature, case: Observations, caption: str, shaped: bool
) -> dict[str, View]:
    at_points = _within_shape(answer(operator, case.inputs, case.points), case, shaped)
    # Between scattered readings on a line the prediction is worth seeing. In a plane the points may be
    # a mesh, whose holes must stay empty.
    canvas, on_canvas = case.points, at_points
    if not case.points.grid and len(signature.domain.keys() - {"t"}) <= 1:
        canvas = _canvas(signature, case)
        on_canvas = answer(operator, case.inputs, canvas)

    views = {}
    for name in case.values:
        truth, predicted = _array(case.values[name][0]), _array(on_canvas[name][0])
        error = _array(at_points[name][0]) - truth
        if not np.isfinite(truth).any():
            views[name] = View(name, caption, _sample(signature, canvas, predicted))
            continue
        if not canvas.shared and canvas is case.points:
            predicted = np.where(np.isnan(truth), np.nan, predicted)  # Padding is no part of the mesh.
        size = np.sqrt(np.nansum(truth**2))
        evaluation = f", overall error {percent(np.sqrt(np.nansum(error**2)) / size)}" if size else ""
        observed = (_sample(signature, case.points, values) for values in (truth, error))
        views[name] = View(name, caption + evaluation, _sample(signature, canvas, predicted), *observed)
    return views


def _canvas(signature: Signature, case: Observations) -> Points:
    """A regular grid, plus any times that the readings share, so that a frame compares like with like."""
    axes = dict(zip(signature.domain, _regular_grid(signature, 128**2).coords, strict=True))
    if "t" in axes and len(axes) > 1:
        times = levels(_array(case.points.coords[list(axes).index("t")]).ravel())
        axes["t"] = torch.from_numpy(np.union1d(axes["t"].numpy(), [] if times is None else times))
    return Points(tuple(axes.values()), grid=True)


def _spectrum(
    operator: Operator, signature: Signature, cases: Observations, output: str, answers: Tensor
) -> Spectrum:
    """The singular values of `coefficients @ basis`, which are those of the answers less their offset.

    The basis alone would mislead, since the branch may scale any of its functions up or down.
    """
    trunk, offset = operator.trunk_of[output], operator.offsets[output]
    rows = _array(answers) - offset
    if trunk.fixed_basis and len(cases) == 1:
        # A single answer has a single mode, so take the largest terms of its sum apart.
        inputs = {name: values.to(operator.like) for name, values in cases.inputs.items()}
        coefficients = operator.coefficients(inputs)[output][0]
        largest = coefficients.abs().topk(min(CASES, trunk.size)).indices
        terms = torch.nn.functional.one_hot(largest, trunk.size) * coefficients
        rows = _array(trunk(terms, cases.points.to(operator.like), [(0,) * len(signature.domain)])[0])

    _, learned, modes = np.linalg.svd(np.nan_to_num(rows.reshape(len(rows), -1)), full_matrices=False)
    truth = _array(cases.values[output]).reshape(len(cases), -1) - offset
    comparable = len(cases) > 1 and np.isfinite(truth).all()
    # Modes further down are rounding error.
    leading = modes[:MODES][learned[:MODES] > 1e-6 * learned[0]]
    leading[:, answers.flatten(1).isnan().all(0).numpy()] = np.nan
    samples = (_sample(signature, cases.points, mode.reshape(cases.points.shape)) for mode in leading)
    true = np.linalg.svd(truth, compute_uv=False) if comparable else None
    size = trunk.size if trunk.fixed_basis else None
    return Spectrum(output, size, len(cases), learned, true, list(map(sections.through_peak, samples)))
