"""Unknown numbers and functions are fitted as least squares would, and say how well they are known."""

from pathlib import Path

import numpy as np
import pytest
import torch
from serving_runs import cli, train

import opnet
from opnet.config.choices import Choices
from opnet.config.compose import compose
from opnet.data.cases import Observations
from opnet.errors import RunFailed, UserError
from opnet.fields import Points, midpoints
from opnet.fit.inverse.estimation import estimate
from opnet.fit.inverse.misses import Forward
from opnet.fit.inverse.readings import Readings
from opnet.problem.unknowns import Unknown
from opnet.report.figures.functions import functions
from opnet.runs.pipeline import calibrated_facts

T = np.linspace(0.1, 5, 40)
RING = """
domain: {x: [-1, 1], y: [-1, 1]}
constants: {h: %s}
parts: {outer: "disk(0, 0, 1)", hole: "disk(0, 0, 0.3)"}
shape: outer - hole
outputs: [T]
equations: [T_xx + T_yy = 0, {eq: T = 1, boundary: hole}, {eq: -T_n = h * T, boundary: outer}]
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noisy(values, noise):
    return values + np.random.default_rng(0).normal(0, noise, np.shape(values))


def saved(problem, **columns):
    Path("p.yaml").write_text(problem)
    np.savetxt(
        "d.csv", np.column_stack([*columns.values()]), delimiter=",", header=",".join(columns), comments=""
    )
    return ["problem=p.yaml", "data.train=d.csv"]


def in_time(constants, outputs, equations, **columns):
    problem = (
        f"domain: {{t: [0, 5]}}\nconstants: {{{constants}}}\noutputs: [{outputs}]\nequations: [{equations}]"
    )
    return saved(problem, **columns)


def calibration(settings):
    return calibrated_facts(Choices(compose(settings, None), settings), fit=True).calibration


def numbers(settings):
    return {name: own["coefficients"][0] for name, own in calibration(settings)["fitted"].items()}


class Decay(Forward):
    error = 1e-9

    def prepare(self, coefficients, rough):
        return True

    def __call__(self, coefficients, readings, together=False):
        return coefficients[:, :1] * np.exp(-coefficients[:, 1:] * T)


@pytest.mark.parametrize("noise", [0.02, 0.1 * np.exp(-0.8 * T)], ids=["even", "relative"])
def test_95_percent_intervals_cover_the_truth_and_are_not_far_too_wide(noise):
    domain, random, scores = {"t": [0.0, 5.0]}, np.random.default_rng(0), []
    unknowns = [Unknown("start", 1.0, domain), Unknown("rate", 0.1, domain)]
    for _ in range(40):
        values = torch.tensor(2 * np.exp(-0.8 * T) + noise * random.normal(size=(1, len(T))))
        readings = Readings(Observations({}, Points((torch.tensor(T),), True), {"h": values}), domain)
        found = estimate(unknowns, Decay(), readings, seed=0)
        scores.append(np.abs(found.coefficients - [2, 0.8]) / np.linalg.norm(found.factor, axis=1))
    assert (np.sum(np.array(scores) <= 1.96, axis=0) >= 34).all()
    assert (np.sqrt(np.square(scores).mean(0)) > 0.7).all()


def test_exact_readings_of_one_output_give_all_constants_whatever_the_guesses_signs():
    equations = "a_t = -k * a, b_t = k * a - b, a(0) = s, b(0) = 0"
    b = -2 * 0.4 / 0.6 * (np.exp(-0.4 * T) - np.exp(-T))
    found = numbers(in_time("k: {guess: 3}, s: {guess: 1}", "a, b", equations, t=T, b=b))
    assert found == pytest.approx({"k": 0.4, "s": -2}, rel=1e-5)


def test_an_oscillation_is_found_from_a_guess_in_another_valley():
    settings = in_time("k: {guess: 2}", "u", "u_tt + k * u = 0, u(0) = 1, u_t(0) = 0", t=T, u=np.cos(5 * T))
    assert numbers(settings)["k"] == pytest.approx(25, rel=1e-5)


def test_all_cases_are_fitted_and_the_operator_has_the_fitted_constant():
    starts = np.linspace(1, 2, 12)
    np.savez("d.npz", s=starts, t=T, h=noisy(np.outer(starts, np.exp(-0.8 * T)), 0.01))
    Path("p.yaml").write_text(
        "domain: {t: [0, 5]}\nconstants: {k: {guess: 5}, half: 0.693 / k}\ninputs: {s: {range: [1, 2]}}\n"
        "outputs: [h]\nequations: [h_t = -k * h, h(0) = s]"
    )
    metrics = train("run", "problem=p.yaml", "data.train=d.npz").metrics
    k, slopes = metrics["constants"]["k"], np.outer(starts, T * np.exp(-0.8 * T))
    # At the least squares of all readings, the misfits are orthogonal to their slopes.
    misses = np.outer(starts, np.exp(-k * T)) - np.load("d.npz")["h"]
    assert abs(np.sum(misses * slopes)) / np.sum(slopes**2) < 0.15 * metrics["constants_std"]["k"]
    assert metrics["constants_std"]["k"] == pytest.approx(0.01 / np.linalg.norm(slopes), rel=0.15)
    found = opnet.load("run").predict({"s": 1.5}, grid={"t": [2.0]}, fields=["h", "half"])
    assert [found["h"].item(), found["half"].item()] == pytest.approx(
        [1.5 * np.exp(-2 * k), 0.693 / k], rel=1e-5
    )


def test_constants_that_the_readings_cannot_tell_apart_are_named():
    constants, h = "a: {guess: 1}, b: {guess: 2}, s: {guess: 1}", noisy(2 * np.exp(-0.8 * T), 0.01)
    with pytest.raises(RunFailed, match="cannot tell 'a' and 'b' apart"):
        numbers(in_time(constants, "h", "h_t = -a * b * h, h(0) = s", t=T, h=h))
    with pytest.raises(RunFailed, match="do not determine 'b':"):
        numbers(in_time(constants, "h, g", "h_t = -a * h, h(0) = s, g_t = b * h, g(0) = 0", t=T, h=h))


def test_a_function_that_no_reading_sees_is_named():
    constants, equations = (
        "k: {guess: 1}, f: {over: [t], guess: 1}",
        "h_t = -k * h, h(0) = 1, g_t = f, g(0) = 0",
    )
    with pytest.raises(RunFailed, match="do not determine 'f':"):
        numbers(in_time(constants, "h, g", equations, t=T, h=noisy(np.exp(-0.8 * T), 0.01)))


def test_a_stray_reading_is_named():
    h = noisy(np.exp(-0.8 * T), 0.005)
    h[-1] = 0.5
    notes = calibration(in_time("k: {guess: 1}", "h", "h_t = -k * h, h(0) = 1", t=T, h=h))["notes"]
    assert "far from the fit, such as 0.5 at t = 5" in notes[0]


SWING = "w: {guess: 1}, a: {guess: 1}", "y", "y_tt = -w**2 * y, y(0) = a, y_t(0) = 0"


@pytest.mark.parametrize("index", [3, 20])
def test_a_loggers_mark_for_a_gap_gives_no_values(index):
    y = noisy(np.cos(3 * T), 0.02)
    y[index] = -999
    with pytest.raises(RunFailed, match=f"-999 at t = {T[index]:g}.*no value is given"):
        numbers(in_time(*SWING, t=T, y=y))


def test_a_fit_that_meets_one_huge_reading_must_still_explain_the_rest():
    t = np.linspace(0, 5, 120)
    h = np.append(-9999, noisy(np.exp(-0.8 * t[1:]), 0.01))
    with pytest.raises(RunFailed, match="One reading dwarfs the rest"):
        numbers(in_time("k: {guess: 1}, a: {guess: 1}", "h", "h_t = -k * h, h(0) = a", t=t, h=h))


@pytest.mark.parametrize("amplitude", [0, 1])
def test_a_frequency_that_only_fits_the_noise_is_not_given(amplitude):
    t = np.sort(np.random.default_rng(1).uniform(0, 5, 60))
    with pytest.raises(RunFailed, match=r"(?s)Check the guesses.*do not determine 'w'"):
        numbers(in_time(*SWING, t=t, y=noisy(amplitude * np.cos(400 * t), 0.1)))


def test_a_faint_signal_is_still_fitted_and_no_signal_is_bounded():
    t = np.linspace(0, 5, 400)
    assert numbers(in_time(*SWING, t=t, y=noisy(np.cos(3 * t), 1.5)))["w"] == pytest.approx(3, abs=0.1)
    (found,) = calibration(in_time("q: {guess: 1}", "h", "h_t = q, h(0) = 0", t=t, h=noisy(0 * t, 1)))[
        "fitted"
    ].values()
    assert abs(found["coefficients"][0]) < 3 * abs(found["factor"][0][0]) < 0.06


def test_check_fits_nothing():
    settings = in_time("k: {guess: 1}", "h", "h_t = -k * h, h(0) = 1", t=T, h=np.sin(3 * T))
    result = cli("check", *settings)
    assert result.exit_code == 0 and "unknown, guessed at 1" in result.output


def test_a_function_is_found_with_a_band_that_holds_it_and_widens_away_from_the_readings():
    x, truth = np.linspace(0.02, 0.6, 30), lambda x: np.sin(4 * x)
    problem = "domain: {x: [0, 1]}\nconstants: {q: {over: [x], guess: 0}}\noutputs: [u]\n"
    problem += "equations: [u_x = q, u(0) = q(0)]"
    run = train("run", *saved(problem, x=x, u=noisy((1 - np.cos(4 * x)) / 4, 1e-3)))
    x = np.linspace(0, 1, 21)
    found = opnet.load("run").predict({}, grid={"x": x}, fields=["q", "q.std", "q_x"])
    misses, std = np.abs(found["q"][0] - truth(x)), found["q.std"][0]
    assert misses[x < 0.5].max() < 0.02 and np.mean(misses < 2 * std) > 0.75
    assert std[-1] > 10 * std[5] and std[5] < 0.02
    assert found["q_x"][0, 4] == pytest.approx(4 * np.cos(0.8), rel=0.1)
    assert run.metrics["functions"]["q"]["std"][::5] == pytest.approx(std)
    assert functions(run.metrics["functions"]).startswith(b"\x89PNG")


@pytest.mark.parametrize("noise", [0, 0.003])
def test_the_band_of_a_smooth_source_holds_nearly_all_of_it(noise):
    """-u_xx = exp(3 x) with zero ends, where the readings show least of it."""
    unknown, x = Unknown("q", 0.0, {"x": [0, 1]}, ["x"]), midpoints([0, 1], 200)
    basis, truth, held = unknown.bases[0](x, 0).numpy(), np.exp(3 * x.numpy()), []
    for draw in range(4):
        random = np.random.default_rng(draw)
        at = torch.tensor(random.random(15))[:, None]
        green = (at.minimum(x) * (1 - at.maximum(x)) / len(x)).numpy()

        class Poisson(Decay):
            error = 1e-6

            def __call__(self, coefficients, readings, together=False, matrix=green @ basis):
                return coefficients @ matrix.T

        u = torch.tensor(green @ truth + random.normal(0, noise, len(at)))
        readings = Readings(Observations({}, Points((at.T,), False), {"u": u[None]}), unknown.domain)
        found = estimate([unknown], Poisson(), readings, 0)
        misses, std = abs(basis @ found.coefficients - truth), np.linalg.norm(basis @ found.factor, axis=1)
        held.append(np.mean(misses < 1.96 * std))
        assert np.median(std) < 0.1 * np.median(truth)
    assert np.mean(held) > 0.9


@pytest.mark.parametrize(
    ("equations", "remedy"),
    [("u_t = q, u(0) = 0", "over: \\[t\\]"), ("u_t = -u, u(0) = 1, q_t = u", "the condition that it lacks")],
)
def test_an_output_that_nothing_determines_is_refused(equations, remedy):
    with pytest.raises(UserError, match=f"Neither the equations nor the measurements determine q.*{remedy}"):
        train("run", *in_time("", "u, q", equations, t=T, u=np.exp(-T)))


def test_readings_on_a_shape_fit_its_constants_and_judge_its_equations():
    pytest.importorskip("ngsolve")
    radius, angle = np.linspace(0.3, 1, 40), 0.1 * np.arange(40)
    places = {"x": (radius * np.cos(angle)).round(4), "y": (radius * np.sin(angle)).round(4)}
    values = (1 - 3 * np.log(radius)) / (1 - 3 * np.log(0.3))
    assert numbers(saved(RING % "{guess: 10}", **places, T=values))["h"] == pytest.approx(3, rel=1e-3)
    assert "cannot explain" in calibration(saved(RING % "2", **places, T=values))["remarks"][0]
    with pytest.raises(UserError, match=r"x = 0\.1, y = 0\.2 lies outside the shape"):
        calibration(saved(RING % "3", x=[0.5, 0.1], y=[0.0, 0.2], T=[0.7, 1.0]))
