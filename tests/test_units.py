"""Units and offsets decide nothing: under x -> a x + b, a run chooses and refuses the same."""

import numpy as np
import pytest
import yaml
from serving_runs import train

import opnet
from opnet.runs.refusals import Outside

#: (a, b) by quantity: kelvin, pascals, Unix seconds, nanometres and a reversed sign among them. A positive
#: parameter over more than a decade and a half is logarithmic, so its ratio must stay below that.
CHANGES = {
    "inputs": {"k": (1e9, 2e11), "f": (0.5, 293.0), "p": (np.array([1e-9, -3.0]), np.array([0.0, 1e4]))},
    "output": {"u": (-20.0, 101_325.0)},
    "small output": {"u": (1e-9, 0.0)},
    "coordinates": {"x": (1e-6, -3e-4), "t": (60.0, 1.7e9)},
}
X, T, SENSORS = np.linspace(0, 1, 21), np.linspace(0, 1, 6), np.linspace(0, 1, 30)
SHAPES = np.sin(np.pi * np.outer([1, 2], SENSORS))
USUAL = {"k": 1.5, "f": 0.3 * SHAPES[0], "p": np.array([1.5, 1.5]), "x": 0.5, "t": 0.4, "fields": "u"}
#: Changes to the usual question, and whether each is answered from stored data and from the equations.
QUESTIONS = [
    ({}, True, True),
    ({"k": 2.1}, False, False),
    ({"k": 0.9}, False, False),
    ({"p": np.array([1.5, 2.1])}, False, True),
    ({"p": np.array([1.1, 1.9])}, False, True),
    ({"f": 0.3 * SHAPES[0] + 0.1 * np.sin(20 * SENSORS)}, False, False),
    ({"f": 30 * SHAPES[1]}, False, True),
    ({"x": 0.513}, True, True),
    ({"x": 1.001}, False, False),
    ({"t": 1.001}, False, False),
    ({"t": 0.5}, False, True),
    ({"fields": "u_x"}, True, True),
    ({"fields": "u_t"}, False, True),
]


def converted(change, **values):
    return {
        name: change.get(name, (1, 0))[0] * own + change.get(name, (1, 0))[1] for name, own in values.items()
    }


def from_data(folder, change):
    """Fine in x and coarse in t, with two parameters that move together."""
    random = np.random.default_rng(0)
    k, first, weights = random.uniform(1, 2, 80), random.uniform(1, 2, 80), random.normal(size=(80, 2))
    p = np.c_[first, first + 0.01 * random.normal(size=80)]
    u = (np.sin(k[:, None] * X) * p[:, :1] + weights @ [X, X**2])[..., None] * np.cos(12 * T)
    np.savez(folder / "d.npz", **converted(change, k=k, f=weights @ SHAPES, p=p, x=X, t=T, u=u))
    names = ["data.inputs=[k,f,p]", "data.outputs=[u]", "data.coords=[x,t]"]
    return train(folder / "run", "problem=dataset", f"data.train={folder / 'd.npz'}", *names)


def from_equations(folder, change):
    """A rod that is held at k at one end and heated by f, written in the changed units."""
    a, b = ({name: float(change.get(name, (1, 0))[part]) for name in "kfuxt"} for part in (0, 1))
    x, t = ([b[name], a[name] + b[name]] for name in "xt")
    rate, flow, heat = a["t"] / a["u"], 0.2 * a["x"] ** 2 / a["u"], f"(f - {b['f']}) / {a['f']}"
    held = f"{b['u']} + {a['u']} * (k - {b['k']}) / {a['k']}"
    family = {"family": "sine", "modes": 2, "amplitude": a["f"], "mean": b["f"]}
    file = {
        "domain": {"x": x, "t": t},
        "inputs": {
            "k": {"range": [a["k"] + b["k"], 2 * a["k"] + b["k"]]},
            "f": {"over": ["x"], "sensors": 30, **family},
        },
        "outputs": ["u"],
        "equations": [
            f"{rate} * u_t = {flow} * u_xx + {heat}",
            *(f"u({end}, t) = {held}" for end in x),
            f"u(x, {t[0]}) = {held}",
        ],
    }
    (folder / "rod.yaml").write_text(yaml.safe_dump(file, sort_keys=False))
    return train(folder / "run", f"problem={folder / 'rod.yaml'}", "data.test_cases=8")


def outcome(fit, folder, change):
    run = fit(folder, change)
    op, answers = opnet.load(run.path), []
    for question, *_ in QUESTIONS:
        asked = USUAL | question
        field = asked.pop("fields")
        asked = converted(change, **asked)
        inputs, point = (
            {name: [asked[name]] for name in op.sensors},
            {name: asked[name] for name in op.domain},
        )
        try:
            found = op.predict(inputs, points=point, fields=field)[field].item()
        except Outside:
            answers.append(np.nan)
            continue
        scale, offset = change.get("u", (1, 0))
        answers.append((found - offset if field == "u" else found * change.get(field[-1], (1, 0))[0]) / scale)
    return run.metrics, np.array(answers)


@pytest.fixture(scope="module", params=[from_data, from_equations])
def plain(request, tmp_path_factory):
    return request.param, *outcome(request.param, tmp_path_factory.mktemp("plain"), {})


def test_in_plain_units_the_right_questions_are_answered(plain):
    fit, metrics, answers = plain
    assert metrics["status"] == "finished"
    assert np.isfinite(answers).tolist() == [own[1 if fit is from_data else 2] for own in QUESTIONS]


@pytest.mark.parametrize("change", CHANGES)
def test_other_units_give_the_same_choices_refusals_and_centered_error(plain, change, tmp_path):
    fit, metrics, answers = plain
    found, changed = outcome(fit, tmp_path, CHANGES[change])
    assert (found["status"], found["settings"]) == (metrics["status"], metrics["settings"])
    # A kernel's matrix is nearly singular, so rounding alone moves its error by a few millionths.
    assert found["centered"] == pytest.approx(metrics["centered"], rel=0.1, abs=3e-6)
    np.testing.assert_allclose(changed, answers, atol=1e-4)
