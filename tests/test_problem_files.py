"""Problem files: how they are read, and what is said about those that are wrong."""

import pytest

from opnet.config import problem_file
from opnet.config.compose import compose
from opnet.errors import UserError
from opnet.problem import structure
from opnet.problem.equations import MAX_EQUATIONS
from opnet.problem.problem import read_problem
from opnet.problem.source import seeded
from opnet.problem.symmetry import find_alignment
from opnet.runs import pipeline

ROD = {
    "domain": "{x: [0, L], t: [0, 0.5]}",
    "constants": "{L: 2, kappa: 0.1}",
    "inputs": "{a: {over: [x], sensors: 17, family: fourier, modes: 3}}",
    "outputs": "[u]",
    "equations": "\n  heat: u_t = kappa * u_xx\n  start: u(x, 0) = a(x)",
}


@pytest.fixture
def write(tmp_path):
    def write(extra=None, **changes):
        """The rod's file, with one more equation, and with sections changed or (for None) left out."""
        sections = {**ROD, **changes}
        if extra:
            sections["equations"] += f"\n  extra: {extra}"
        path = tmp_path / "rod.yaml"
        path.write_text("".join(f"{key}: {text}\n" for key, text in sections.items() if text is not None))
        return path

    return write


@pytest.fixture
def read(write):
    return lambda *extra, **changes: read_problem(problem_file.read_problem(write(*extra, **changes)))


def refusal(action, *arguments, **changes):
    with pytest.raises(UserError) as caught:
        action(*arguments, **changes)
    return str(caught.value)


@pytest.mark.parametrize(
    ("equation", "cause"),
    [
        ("u(0, t) = kapa", "Unknown name 'kapa'. Did you mean 'kappa'?"),
        ("u_y(0, t) = 0", "Unknown name 'u_y'"),
        ("u(0) = 0", "takes 2 argument(s), as in u(x, t), not 1"),
        ("u = a(x, t)", "takes 1 argument(s), as in a(x), not 2"),
        ("u = sin(x, t)", "'sin' takes 1 argument, not 2"),
        ("u = max(x)", "2 or more arguments"),
        ("u = sin", "write sin(...)"),
        ("u(3, t) = 0", "x = 3 is outside the domain, [0, 2]"),
        ("u(t, x) = 0", "that coordinate itself"),
        ("u(x, t - 1) = 0", "that coordinate itself"),
        ("u = a_t", "does not depend"),
        ("u = kappa(1 + x)", "For a product, write *"),
        ("u = 2 x", "write every product with *"),
        ("u = 0,5", "not arithmetic"),
        ("u'(0, t) = 0", "as in u_x."),
        ("u_t = kappa*u''", "as in u_xx."),
        ("2*du/dt = u", "as in u_t."),
        ("u_t = d^2u / dx^2", "as in u_xx."),
        ("u = open('file').read()", "not arithmetic"),
        ("u >= 0", "not arithmetic"),
        ("u == 0", "exactly one '='"),
        ("u(0, t) = u(L, t) = 0", "exactly one '='"),
        ("u_t - u_xx", "exactly one '='"),
        ("u = (1 + x))", "brackets do not match"),
        ("u = x / (L - 2)", "divides by zero"),
        ("u = log(-L)", "not a finite number"),
        ("a(0) = 0", "says nothing about any output"),
        ("u_t = diff(1 + step(x - 1), x) * u_x", "A step cannot be differentiated here"),
        ("u_t = diff(u, x, 2)", "'diff' takes 2 arguments"),
        ("diff(u(L, t), x) = -u(L, t)", "write u_x(...)"),
        ("u_t = " + "*".join(["sin(u)"] * 120), "It expands to more than"),
        ("{eq: u(0, t) = 0, where: {t: [0, 0.2]}}", "put it in quotes"),
        ("{eq: 'u(0, t) = 0', where: {x: [0, 1]}}", "'x' does not range here"),
        ("{eq: 'u(0, t) = 0', where: {t: [0, 1]}}", "t = 1 is outside the domain"),
        ("{eq: 'u(0, t) = 0', where: {t: 0.2}}", "Expected [low, high]"),
        ("{eq: 'u(0, t) = 0', where: {t: [0, 1e-14]}}", "must be below"),
        ("{eq: 'u(0, t) = 0', where: t < 0.2}", "In 'where'"),
        ("{eq: 'u(0, t) = 0', were: {t: [0, 0.2]}}", "Did you mean 'where'?"),
        ("{where: {t: [0, 0.2]}}", "'eq' is missing"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_equation_is_named_with_its_cause(read, equation, cause):
    message = refusal(read, equation)
    assert "equation 'extra'" in message and cause in message


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("", "needs a 'range'"),
        ("[0, 1]", "Expected entries"),
        ("{range: 1}", "Expected [low, high]"),
        ("{range: [2, 1]}", "must be below"),
        ("{range: (0, 1)}", "An interval is written [low, high]"),
        ("{range: [0, 1], over: [x]}", "Unknown key 'over'"),
        ("{family: sine, modes: 3}", "'over' is missing"),
        ("{over: [x], family: sine}", "'modes' is missing"),
        ("{over: [x], family: sin, modes: 3}", "Did you mean 'sine'?"),
        ("{over: [x], family: sine, mode: 3}", "Did you mean 'modes'?"),
        ("{over: [x], modes: 3}", "Unknown key 'modes'"),
        ("{over: [x], family: sine, modes: 2.5}", "whole number"),
        ("{over: [x], family: sine, modes: many}", "In 'modes'"),
        ("{over: [x], family: sine, modes: [2, 3]}", "needs one number"),
        ("{over: [x, t], family: sine, modes: 4096}", "the limit is"),
        ("{over: [x], family: sine, modes: 3, amplitude: 1/n}", "In 'amplitude': Unknown name 'n'"),
        ("{over: [x], family: sine, modes: 3, amplitude: 1/(k - 1)}", "not finite"),
        ("{over: [x], family: sine, modes: 3, transform: exp(a)}", "In 'transform'"),
        ("{over: [x], family: sine, modes: 3, transform: exp(x)}", "must use v"),
        ("{over: [x], family: gaussian_process, length: 0}", "must be positive"),
        ("{over: [x], family: gaussian_process, length: 1e-6}", "the limit is"),
        ("{over: [y], formula: 1}", "'over' must list coordinates"),
        ("{over: [t, x], formula: 1}", "in the domain's order"),
        ("{over: [x], formula: x * t}", "'t' is a coordinate that cannot be used here"),
        ("{over: [x], formula: max(x, 1)}", "put it in quotes"),
        ("{over: [x], formula: h * x}", "Unknown name 'h'"),
        ("{over: [x], formula: h * x, draw: {h: 1}}", "In 'draw'"),
        ("{over: [x], formula: x, draw: {x: [0, 1]}}", "is a coordinate"),
        ("{over: [x], sensors: 1}", "whole number from 2"),
        ("{over: [x], sensors: [0, 1, 0.5]}", "must increase"),
        ("{over: [x], sensors: [0, 1, 3]}", "outside the domain"),
        ("{over: [x, t], sensors: 1000}", "the limit is"),
    ],
)
def test_a_bad_input_is_named_with_its_cause(read, entry, cause):
    message = refusal(read, inputs=f"\n  a: {entry}")
    assert "input 'a'" in message and cause in message


@pytest.mark.parametrize(
    ("section", "text", "cause"),
    [
        ("domain", None, "'domain' is missing"),
        ("domain", "[x, t]", "In 'domain'"),
        ("domain", "{x: [0, 1], time: [0, 1]}", "one letter each"),
        ("domain", "{x: [0, 1], y: [0, 1], z: [0, 1], w: [0, 1], t: [0, 1]}", "one to four"),
        ("domain", "{x: (0, 1), t: (0, 2)}", "An interval is written [low, high]"),
        ("domain", "\n  x: 0, 1\n  t: [0, 1]", "domain of x: Expected [low, high]"),
        ("domain", "{x: [0, .inf], t: [0, 1]}", "domain of x"),
        ("domain", "{x: [0, a], t: [0, 1]}", "'a' varies"),
        ("constants", "{L: 2, kappa: 0,1}", "decimals are written with a point"),
        ("constants", "{L: 2 m, kappa: 1}", "constant 'L'"),
        ("constants", "{L: 2, kappa: }", "constant 'kappa': Expected a number"),
        ("constants", "{L: true, kappa: 1}", "constant 'L': Expected a number"),
        ("constants", "{L: 2, kappa: 1 + x}", "'x' varies"),
        ("constants", "{L: kappa, kappa: L}", "in terms of itself"),
        ("constants", "{L: {guess: 2}, kappa: 1}", "must be a fixed number"),
        ("constants", "{L: 2, kappa: {gues: 1}}", "Did you mean 'guess'?"),
        ("constants", "{L: 2, kappa: 1, c: {guess: 1}}", "'c' is in no equation"),
        ("constants", "{L: 2, kappa: 1, a: 1}", "'a' is declared twice"),
        ("constants", "".join(f"\n  c{n}: c{n + 1}" for n in range(500)), "constants wait on later ones"),
        ("inputs", "[a]", "In 'inputs'"),
        ("inputs", "{a: {over: [x], formula: log(x - 1)}}", "Input 'a' is not finite"),
        ("outputs", None, "'outputs' is missing"),
        ("outputs", "[]", "'outputs' is empty"),
        ("outputs", "u, v", "Outputs are listed as [u, v]"),
        ("outputs", "[u, v]", "Output 'v' is in no equation"),
        ("equations", None, "'equations' is missing"),
        ("equations", "1", "must be a list"),
        ("equations", "[u_t = u_xx, u(0, t) = 0]", "put it in quotes"),
        ("equations", "{heat: u_t = u_xx, left: u(0, t) = 0}", "put it in quotes"),
        ("equations", "\n  - heat: u_t = u_xx", "either 'name: equation' or '- equation'"),
        ("equations", "\n  data: u_t = u_xx", "another term of the loss"),
        ("equations", "\n  - u = 0" * (MAX_EQUATIONS + 1), f"the limit is {MAX_EQUATIONS}"),
        ("equation", "u = 0", "Did you mean 'equations'?"),
    ],
    ids=lambda text: str(text)[:30],
)
def test_a_bad_section_is_refused_with_its_cause(read, section, text, cause):
    assert cause in refusal(read, **{section: text})


def test_a_step_inside_an_input_cannot_be_differentiated_either(read):
    message = refusal(read, "u_t = diff(a * u_x, x)", inputs="{a: {over: x, formula: 1 + step(x - 1)}}")
    assert "equation 'extra'" in message and "A step cannot be differentiated" in message


@pytest.mark.parametrize(
    "changes",
    [
        {"reference": "5"},
        {"reference": "missing.py:solve"},
        {"record": "5"},
        {"record": "{case: 10}", "loss": "hybrid"},
        {"loss": "[physics]"},
        {"loss": "physic"},
    ],
    ids=str,
)
def test_a_files_own_settings_are_checked(write, changes):
    overrides = [f"problem={write('u(0, t) = u(L, t)', **changes)}"]
    assert next(iter(changes)) in refusal(lambda: pipeline.check(compose(overrides), overrides))


def test_numbers_may_be_text_and_expressions_in_any_order(read):
    problem = read(
        constants="{L: 2 * R, R: '1.5', kappa: 1e-3, n: 2^3}",
        inputs="{a: {over: x, sensors: n + 1, family: sine, modes: '3'}}",
        outputs="u",
    )
    assert problem.constants == {"L": 3, "R": 1.5, "kappa": 1e-3, "n": 8}
    assert problem.domain["x"] == [0, 3] and problem.outputs == ["u"]
    assert problem.inputs["a"].sensors["x"] == pytest.approx([3 * n / 8 for n in range(9)])


def test_an_unknown_constant_keeps_its_guess(read):
    problem = read(constants="{L: 2, kappa: c**2, c: {guess: L / 4}}")
    assert problem.unknowns["c"].guess == 0.5 and problem.constants == {"L": 2}


def test_an_equation_holds_where_its_free_coordinates_range(read):
    heat, start, edge = read("{eq: 'u_x(L, t) = -u(L, t)', where: {t: [0.1, 1/2]}}").equations
    assert (heat.kind, heat.spans) == ("residual", {0: (0, 2), 1: (0, 0.5)})
    assert (start.kind, start.spans) == ("initial", {0: (0, 2)})
    assert (edge.kind, edge.spans) == ("boundary", {1: (0.1, 0.5)})


def test_equal_ends_also_match_the_slopes(read):
    added = read("u(0, t) = u(L, t)").equations[-1]
    assert [(r.field.orders, r.pins) for r in added.readings] == [((1, 0), (0, None)), ((1, 0), (2, None))]


@pytest.mark.parametrize(
    ("equation", "found"),
    [
        ("2 * u_x(L, t) - 6 = 0", (structure.Face("u", 0, 1, 1), 3)),
        ("u(0, t) = t", None),
        ("u(1, t) = 0", None),
        ("u_t(0, t) = 0", None),
        ("u(0, t) + step(u(0, t) - 1) = 3", None),
        ("{eq: 'u(0, t) = 0', where: {t: [0, 0.2]}}", None),
    ],
)
def test_only_a_whole_face_at_a_number_counts_as_fixed(read, equation, found):
    problem = read(equation)
    assert structure.fixed_face(problem.equations[-1], problem.domain) == found


@pytest.mark.parametrize(
    ("equation", "term"),
    [
        ("u_t = sin(x) * u / (1 + t) + a", None),
        ("u_t = u * u_x", "u * u_x"),
        ("u_t = a * u", "a * u"),
        ("u_t = exp(u)", "exp(u)"),
        ("u_t = 1 / u", "1 / u"),
    ],
)
def test_the_term_that_is_not_affine_is_named(read, equation, term):
    found = structure.nonlinear_term(read(equation).equations, ["u", "a"])
    assert found == (term and f"{term} in equation 'extra'")


def test_kinks_are_found_to_rounding(read):
    residual = read("u = step(x^2 - 2) + abs(x - 0.3) + min(t, x) + max(x, 1)").equations[-1].residual
    assert sorted(structure.kinks([residual], "x", 0, 2)) == pytest.approx([0.3, 1, 2**0.5], abs=1e-14)


@pytest.mark.parametrize(
    ("changes", "symmetric"),
    [
        ({}, True),
        ({"inputs": "{a: {over: [x], formula: h, draw: {h: [1, 2]}}}"}, True),
        ({"inputs": "{a: {over: [x], family: sine, modes: 3}}"}, False),
        ({"equations": "\n  heat: u_t = u_xx + x\n  start: u(x, 0) = a"}, False),
        ({"equations": "\n  heat: u_t = u_xx + a(1)\n  start: u(x, 0) = a"}, False),
    ],
)
def test_a_ring_is_symmetric_unless_something_marks_a_place(read, changes, symmetric):
    problem = read("u(0, t) = u(L, t)", **changes)
    assert (find_alignment(problem, problem.draw(4, seeded(0, "test"))) is not None) == symmetric
