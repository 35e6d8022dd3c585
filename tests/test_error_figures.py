"""The definitions of the errors, on an operator whose answer is known: u = a * (1 + x) * (1 + t)."""

import numpy as np
import pytest
import torch

from opnet.data.cases import Observations, Signature
from opnet.fields import Points
from opnet.model.branches import Identity, plain_encoder
from opnet.model.operator import Operator, Trunk
from opnet.report.metrics import answer, centered_error, errors

SIGNATURE = Signature({"x": [0, 1], "t": [0, 1]}, {"a": {}}, ["u"])
INPUTS = {"a": torch.tensor([1.0, 2.0, -3.0, 0.0], dtype=torch.float64)}
GRID = Points((torch.linspace(0, 1, 5).double(), torch.tensor([0.1, 0.3, 0.6, 0.9])), grid=True)
DRAWN = torch.rand(2, 4, 200, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
LAYOUTS = {
    "grid": GRID,
    "shared": GRID.to(torch.float64).scattered(),
    "own": Points(tuple(DRAWN), grid=False),
}


class Plane(Trunk):
    size = 1

    def forward(self, coefficients, points, orders):
        return [
            coefficients.view(-1, *[1] * len(points.shape)) * (1 + points.along(0)) * (1 + points.along(1))
        ]


def operator(offset=0.0):
    return Operator(plain_encoder(INPUTS), Identity(), {"u": Plane()}, {"u": offset}, {"u": 1.0}).double()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_errors_are_relative_per_case_and_span_and_skip_missing_values(layout):
    points, model = LAYOUTS[layout], operator(offset=1e6)
    found = answer(model, INPUTS, points)["u"]
    truth = found + torch.randn(found.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    truth[0, 0] = torch.nan
    figures = errors(model, SIGNATURE, Observations(INPUTS, points, {"u": truth}), record_end=0.3)

    def by_case(size, where):
        miss, size = ((values**2 * where).flatten(1).nansum(1) for values in (found - truth, size))
        return (miss / size).sqrt().numpy()

    late = points.along(1) > 0.3 + 1e-7
    assert figures["interpolation"] == pytest.approx(by_case(truth, ~late).mean())
    assert figures["centered"] == pytest.approx(by_case(truth - truth.nanmean(), 1).mean())
    beyond = by_case(truth, late)
    assert figures["spread"]["extrapolation"] == pytest.approx(
        {
            "mean": figures["extrapolation"],
            "median": np.median(beyond),
            "p95": np.quantile(beyond, 0.95),
            "worst": beyond.max(),
        }
    )


@pytest.mark.parametrize("layout", ["grid", "shared"])
@pytest.mark.parametrize(
    ("course", "decays"),
    [([1, 0.1, 1e-2, 1e-6], True), ([1, 1e-9, -1, 0.5], False), ([1e-9, 1, 2, 3], False)],
)
def test_error_by_time_follows_a_decay_and_stays_level_where_the_truth_passes_zero(layout, course, decays):
    """The operator answers 1e-3 everywhere, and the truth is the same along x."""
    inputs, course = {"a": torch.zeros(1, dtype=torch.float64)}, np.array(course)
    truth = torch.tensor(course).repeat(1, 5, 1).reshape(1, *LAYOUTS[layout].shape)
    model = operator(offset=1e-3)
    model.scales["u"] = 0.0
    curve = errors(model, SIGNATURE, Observations(inputs, LAYOUTS[layout], {"u": truth}), None)["by_time"]
    size = abs(course) if decays else np.sqrt(np.mean(course**2))
    assert curve["decays"] == decays and curve["mean"] == pytest.approx(abs(course - 1e-3) / size)


def test_a_zero_case_gives_no_nan_and_a_broken_operator_no_good_figure():
    cases = Observations(INPUTS, GRID, {"u": answer(operator(), INPUTS, GRID)["u"] / 1.01})
    figures = errors(operator(), SIGNATURE, cases, None)
    assert figures["interpolation"] == pytest.approx(0.0075) and figures["extrapolation"] is None
    assert errors(operator(offset=np.nan), SIGNATURE, cases, None)["interpolation"] == np.inf


@pytest.mark.parametrize("layout", LAYOUTS)
def test_physical_errors_are_in_the_outputs_units_however_the_cases_are_cut(layout, monkeypatch):
    points = LAYOUTS[layout]
    monkeypatch.setattr("opnet.report.metrics.VALUES_AT_ONCE", 2 * points.count)
    monkeypatch.setattr("opnet.model.chunks.MOST_CASES", 3)
    found = answer(operator(offset=300), INPUTS, points)["u"]
    truth = 300 + 1.1 * (found - 300)
    truth[0, 0] = torch.nan
    own = errors(operator(offset=300), SIGNATURE, Observations(INPUTS, points, {"u": truth}), None)
    misses = (found - truth).abs().numpy()
    assert own["physical"]["u"] == {
        "range": [np.nanmin(truth.numpy()), np.nanmax(truth.numpy())],
        "rms_error": pytest.approx(np.nanmean(misses**2) ** 0.5),
        "max_error": pytest.approx(np.nanmax(misses)),
    }


@pytest.mark.parametrize(
    ("layout", "readings", "pooled"),
    [("own", 3, True), ("own", 16, False), ("shared", 3, True), ("shared", 12, False)],
)
def test_a_few_scattered_readings_are_measured_against_all_cases(layout, readings, pooled):
    """Each case is constant, one of them nearly zero, and the operator answers 0.1 everywhere."""
    points, sizes, model = LAYOUTS[layout], np.array([1e-3, 1, 2, 3]), operator(offset=0.1)
    model.scales["u"] = 0.0
    truth = torch.tensor(sizes)[:, None].repeat(1, points.count)
    truth[:, readings:] = torch.nan
    figures = errors(model, SIGNATURE, Observations(INPUTS, points, {"u": truth}), None)
    yardstick = np.mean(sizes**2) ** 0.5 if pooled else sizes
    assert figures["interpolation"] == pytest.approx(np.mean(abs(sizes - 0.1) / yardstick))


@pytest.mark.parametrize(("lost", "refused", "error"), [(2, 2, 1 / 11), (3, 0, np.inf)])
def test_a_few_cases_without_an_answer_are_counted_and_more_make_the_error_infinite(lost, refused, error):
    a = torch.linspace(1, 2, 40, dtype=torch.float64)
    truth = 1.1 * answer(operator(), {"a": a}, GRID)["u"]
    a[:lost] = torch.nan
    figures = errors(operator(), SIGNATURE, Observations({"a": a}, GRID, {"u": truth}), None)
    assert figures["refused_cases"] == refused
    assert centered_error(operator(), SIGNATURE, Observations({"a": a}, GRID, {"u": truth})) == np.inf
    assert figures["interpolation"] == pytest.approx(error) == figures["spread"]["interpolation"]["worst"]


def test_a_long_series_is_gathered_in_bins_that_keep_the_record_apart():
    times = torch.linspace(0, 1, 5001, dtype=torch.float64)
    points = Points((GRID.coords[0], times), grid=True)
    truth = answer(operator(offset=9), INPUTS, points)["u"] / torch.where(times <= 0.3, 1.01, 1.5)
    figures = errors(operator(offset=9), SIGNATURE, Observations(INPUTS, points, {"u": truth}), 0.3)
    assert (figures["interpolation"], figures["extrapolation"]) == pytest.approx((0.01, 0.5), rel=1e-5)
    assert 200 < len(figures["by_time"]["t"]) < 300
