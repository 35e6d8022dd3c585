"""Equations that leave the answer open, or contradict each other, are refused; awkward ones are not."""

import pytest
import yaml

from opnet.config.compose import compose
from opnet.errors import UserError
from opnet.runs import pipeline

SPANS = {"x": [0, 1], "y": [0, 1], "z": [0, 1], "t": [0, 0.5]}
INPUTS = {
    "a": {"range": [1, 2]},
    "f": {"over": ["x"], "sensors": 16, "family": "sine", "modes": 2},
    "g": {"over": ["x"], "sensors": 16, "family": "cosine", "modes": 2},
}
HEAT = "u_t = 0.1 * u_xx; u(0, t) = 0; u(1, t) = 0"


@pytest.fixture
def check(tmp_path):
    def check(coordinates, given, equations, *overrides):
        """Check a problem with this one input. Its outputs are u and, if it is used, v."""
        problem = {
            "domain": {name: SPANS[name] for name in coordinates},
            "inputs": {given: INPUTS[given]},
            "outputs": ["u", "v"] if "v" in equations else ["u"],
            "equations": equations.split("; "),
        }
        (tmp_path / "problem.yaml").write_text(yaml.safe_dump(problem, sort_keys=False))
        typed = [f"problem={tmp_path / 'problem.yaml'}", *overrides]
        return pipeline.check(compose(typed), typed)

    return check


UNDETERMINED = {
    "no initial value": ("t", "a", "u_t = -a * u"),
    "no initial velocity": ("xt", "f", "u_tt = u_xx; u(0, t) = 0; u(1, t) = 0; u(x, 0) = f"),
    "heat with no start": ("xt", "f", "u_t = u_xx + f; u(0, t) = 0; u(1, t) = 0"),
    "one end forgotten": ("xt", "f", "u_t = 0.1 * u_xx; u(0, t) = 0; u(x, 0) = f"),
    "one end twice": ("xt", "f", "u_t = 0.1 * u_xx; u(0, t) = 0; u(0, t) = 0; u(x, 0) = f"),
    "heat that flows backward": ("xt", "f", "u_t = -0.1 * u_xx; u(0, t) = 0; u(1, t) = 0; u(x, 0) = f"),
    "no inflow": ("xt", "f", "u_t + u_x = 0; u(x, 0) = f"),
    "slopes alone": (
        "xy",
        "g",
        "u_xx + u_yy = g; u_x(0, y) = 0; u_x(1, y) = 0; u_y(x, 0) = 0; u_y(x, 1) = 0",
    ),
    "a beam with three conditions": ("x", "f", "u_xxxx = f; u(0) = 0; u(1) = 0; u_xx(0) = 0"),
    "a pendulum with no velocity": ("t", "a", "u_tt = -sin(u); u(0) = a"),
    "steep growth with no start": ("t", "a", "u_t = 50 * a * u"),
    "logistic growth": ("t", "a", "u_t = a * u * (1 - u)"),
    "predators with no start": ("t", "a", "u_t = u - u * v; v_t = u * v - v; u(0) = a"),
}
CONTRADICTORY = {
    "two initial values": ("t", "a", "u_t = -u; u(0) = a; u(0) = 1.02 * a"),
    "zero and one": ("t", "a", "u_t = -a * u; u(0) = 0; u(0) = 1"),
    "two initial shapes": ("xt", "f", f"{HEAT}; u(x, 0) = f; u(x, 0) = 0"),
    "a condition too many": ("x", "f", "u_xx = f; u(0) = 0; u(1) = 0; u_x(0) = 0"),
    "a source with no way out": ("x", "a", "u_xx = a; u_x(0) = 0; u_x(1) = 0"),
    "an end that growth misses": ("t", "a", "u_t = u * (1 - u); u(0) = a; u(0.5) = 3"),
    "a slope beside a value": ("xt", "f", f"{HEAT}; u(x, 0) = f; u_x(0, t) = 0"),
    "an end beside a start": ("xt", "f", "u_t = u_xx; u(0, t) = 0; u(1, t) = 0; u(x, 0) = f; u(x, 0.5) = 0"),
    "heat that starts at rest": ("xt", "f", f"{HEAT}; u(x, 0) = f; u_t(x, 0) = 0"),
    "a flat outflow": (
        "xt",
        "a",
        "u_t + u_x = 0; u(x, 0) = a * sin(x); u(0, t) = -a * sin(t); u_x(1, t) = 0",
    ),
    "no real root": ("t", "a", "u**2 = -a"),
    "a bare output at an end": ("x", "f", "u_xx = f; u(0) = 0; u_x(1) = 1 - u"),
}
WELL_POSED = {
    "stiff": ("t", "a", "u_t = -2000 * (u - cos(t)); u(0) = a"),
    "growth by e to the 25": ("t", "a", "u_t = 50 * u; u(0) = a"),
    "growth in a rod": ("xt", "f", "u_t = 0.1 * u_xx + 60 * u; u(0, t) = 0; u(1, t) = 0; u(x, 0) = f"),
    "a column past its critical load": ("x", "a", "u_xx + 2.5 * a * sin(u) = -0.02; u(0) = 0; u_x(1) = 0"),
    "an epidemic in millions": (
        "t",
        "a",
        "u_t = -2e-5 * a * u * v; v_t = 2e-5 * a * u * v - 112 * v; u(0) = 9e6; v(0) = 8",
    ),
    "an output that an equation gives": ("t", "a", "u_t = v; u = a * sin(t)"),
    "no slope at zero": ("t", "a", "u**3 = a + t"),
    "a straight end": ("xt", "f", "u_t = 0.1 * u_xx; u(0, t) = 0; u_xx(1, t) = 0; u(x, 0) = f"),
    "corners that disagree": ("xt", "a", "u_t = u_xx; u(0, t) = a; u(1, t) = 0; u(x, 0) = 0"),
    "final value": ("xt", "f", "u_t + 0.1 * u_xx = 0; u(0, t) = 0; u(1, t) = 0; u(x, 0.5) = f"),
    "a weak Robin end": ("x", "f", "u_xx = f; u_x(0) = 0; u_x(1) = -1e-4 * u(1)"),
    "an algebraic output": ("x", "f", "v = -u_x; v_x = f; u(0) = 0; u(1) = 0"),
    "an output that is zero": ("t", "a", "u_t = -u; u(0) = a; v_t = -v; v(0) = 0"),
    "a condition that follows": ("t", "a", "u_t = -u; u(0) = a; u_t(0) = -a"),
    "slopes and one value": ("x", "g", "u_xx = g; u_x(0) = 0; u_x(1) = 0; u(0.5) = 0"),
    "a singular coefficient": ("x", "a", "u_xx + u_x / x = -a; u_x(0) = 0; u(1) = 0"),
}


CAUSES = {
    "no initial value": "u is of order 1 in t, and has no condition at a fixed t",
    "no initial velocity": "u is of order 2 in t, and has 1 condition at a fixed t",
    "one end forgotten": "u is of order 2 in x, and has 1 condition at a fixed x",
    "one end twice": ".*'equation_2' and 'equation_3' are the same",
    "predators with no start": "u, v are together of order 2 in t, and have 1 condition",
    "heat that flows backward": "Each axis has conditions enough",
    "slopes alone": "Each axis has conditions enough",
}


@pytest.mark.parametrize("name", UNDETERMINED)
def test_an_answer_left_open_is_refused(check, name):
    with pytest.raises(UserError, match=f"do not determine.*\n{CAUSES.get(name, '')}"):
        check(*UNDETERMINED[name], "loss=physics")


@pytest.mark.parametrize("name", CONTRADICTORY)
def test_a_contradiction_is_refused_and_names_the_last_equation(check, name):
    last = CONTRADICTORY[name][-1].count(";") + 1
    with pytest.raises(UserError, match=f"contradict each other.*'equation_{last}'"):
        check(*CONTRADICTORY[name])


@pytest.mark.parametrize("name", WELL_POSED)
def test_a_well_posed_problem_is_accepted(check, name):
    equation = WELL_POSED[name][-1].partition(";")[0]
    assert equation in check(*WELL_POSED[name], "loss=physics")


def test_a_weight_of_zero_counts_as_leaving_the_equation_out(check):
    with pytest.raises(UserError, match=r"do not determine u.*\n.*no condition at a fixed t"):
        check("xt", "f", f"{HEAT}; u(x, 0) = f", "loss=physics", "loss.w_ic=0")


def test_a_missing_start_is_refused_in_a_problem_too_large_to_solve(check):
    faces = ["0, y, z", "1, y, z", "x, 0, z", "x, 1, z", "x, y, 0", "x, y, 1"]
    walls = "; ".join(f"u({face}, t) = 0" for face in faces)
    with pytest.raises(UserError, match=r"do not determine u.*\nu, v are together of order 2 in t"):
        check("xyzt", "a", f"u_t = u_xx + u_yy + u_zz + a; v_t = u; {walls}; v(x, y, z, 0) = 0")


@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e5)])
def test_units_and_offsets_decide_no_verdict(check, unit, offset):
    rod = f"u_xx = {unit} * a; u(0) = {offset}; u(1) = {offset}"
    assert "u_xx" in check("x", "a", f"{rod}; u_x(0.5) = 0")
    with pytest.raises(UserError, match="contradict each other"):
        check("x", "a", f"{rod}; u_x(0.49) = 0")
    with pytest.raises(UserError, match="do not determine u"):
        check("x", "a", f"u_xx = 0; u_x(0) = {unit} * a; u_x(1) = {unit} * a")
