"""The parser and the evaluator against plain arithmetic, and symbolic derivatives against autograd."""

import json
import math
import operator
from contextlib import suppress

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from opnet.errors import UserError
from opnet.fields import Field
from opnet.problem.expression import (
    FORGIVING,
    MAX_DEPTH,
    MAX_NODES,
    Call,
    Reading,
    Symbol,
    differentiate,
    evaluate,
    from_plain,
    partial,
    to_plain,
    walk,
)
from opnet.problem.parser import Scope, read_field
from opnet.problem.problem import read_problem
from opnet.problem.syntax import MAX_BRACKETS, MAX_CHARACTERS

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)

CONSTANTS = {"E": 2.5, "I": 0.75, "gamma": 1.4, "lambda": 0.3, "T_bc": 1.25, "w0": 0.9}
POINT = {"x": 0.37, "t": 0.81}
SCOPE = Scope(CONSTANTS, {"x": [0.0, 1.0], "t": [0.0, 1.0]}, {"u": (0, 1), "a": (0,)})
ONE = {name: getattr(math, name) for name in "sin cos tan exp log sqrt tanh sinh cosh".split()}  # noqa: SIM905
ONE |= {name: getattr(math, name) for name in ("asin", "acos", "atan", "erf")}
ONE |= {"ln": math.log, "sech": lambda x: 1 / math.cosh(x)}
ONE |= {"abs": abs, "step": lambda x: float(x >= 0), "-": operator.neg}
TWO = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
TWO |= {"**": math.pow, "^": math.pow, "min": min, "max": max}
BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "**": 4, "^": 4}

# A tree is a word, or a tuple of a function and its arguments.
numbers = st.sampled_from(["0", "1", "2", "3", "0.5", ".25", "2.", "1e-1", "1.5E+0", "007", "pi", *CONSTANTS])
trees = st.recursive(
    st.sampled_from(list(POINT)) | numbers,
    lambda inner: (
        st.tuples(st.sampled_from(list(TWO)), inner, inner) | st.tuples(st.sampled_from(list(ONE)), inner)
    ),
    max_leaves=8,
)


def written(tree, least=0):
    """The text with only those brackets that the usual order of operations needs."""
    if isinstance(tree, str):
        return tree
    function, *arguments = tree
    if function.isalpha():
        return f"{function}({', '.join(map(written, arguments))})"
    if len(arguments) == 1:
        own, text = 3, f"-{written(arguments[0], 3)}"
    else:
        own = BINDING[function]
        left, right = (5, 3) if own == 4 else (own, own + 1)
        text = f"{written(arguments[0], left)} {function} {written(arguments[1], right)}"
    return text if own >= least else f"({text})"


def worked_out(tree):
    """The value by Python's own floats. Trees that leave the reals, or grow huge, are passed over."""
    if isinstance(tree, str):
        names = {**CONSTANTS, **POINT, "pi": math.pi}
        return names[tree] if tree in names else float(tree)
    function, *arguments = tree
    try:
        value = (ONE if len(arguments) == 1 else TWO)[function](*map(worked_out, arguments))
    except (ArithmeticError, ValueError):
        value = math.inf
    assume(abs(value) < 1e4)
    return value


def at_point():
    return {Symbol(n): torch.tensor(v, dtype=torch.float64, requires_grad=True) for n, v in POINT.items()}


def value_of(text):
    with torch.no_grad():
        return float(evaluate(SCOPE.parse(text), at_point()))


@seeded
@given(trees)
def test_any_expression_has_the_value_of_its_tree(tree):
    expected = worked_out(tree)
    assert value_of(written(tree)) == pytest.approx(expected, rel=1e-8, abs=1e-10)


@seeded
@given(st.tuples(st.sampled_from(list(TWO)), trees, st.tuples(st.sampled_from(list(ONE)), st.just("x"))))
def test_any_derivative_is_autograds(tree):
    worked_out(tree)
    node, values, x = SCOPE.parse(written(tree)), at_point(), Symbol("x")
    value = evaluate(node, values)
    assume(isinstance(value, torch.Tensor) and value.requires_grad)
    (expected,) = torch.autograd.grad(value, values[x], materialize_grads=True)
    # Where the two sides of a kink meet at the very point, or a power's base is zero, no slope is defined.
    assume(
        expected.isfinite()
        and not any(f"{zero} {power}" in written(tree) for zero in "0)" for power in ("**", "^"))
    )
    with torch.no_grad():
        assert float(evaluate(partial(node, x), values)) == pytest.approx(float(expected), rel=1e-7, abs=1e-9)


@pytest.mark.parametrize(
    "text",
    [f"{name}(0.3 + x * x)" for name in ONE if name != "step"]
    + ["atan2(x^2, t - 3 * x)", "atan2(2, x)", "atan2(x, -2)"]
    + ["x**t", "(1 + x)**x", "2^x", "t / (1 + x^2)", "min(x^3, t)", "max(x^3, t * x)", "abs(x^5 - 1)"],
)
def test_every_rule_matches_autograd_to_the_order_that_it_allows(text):
    node, values = SCOPE.parse(text), at_point()
    expected = evaluate(node, values)
    for _ in range(1 if text[:3] in ("min", "max", "abs") else 2):
        node = differentiate(node, 0, "x", SCOPE.axes_of)
        (expected,) = torch.autograd.grad(expected, values[Symbol("x")], create_graph=True)
        assert torch.allclose(torch.as_tensor(evaluate(node, values), dtype=torch.float64), expected)


WORDS = ["u", "u_x", "a", "x", "t", "0", "1", "1e999", "sin", "min", "diff", "lambda", "if", "None", "_"]
SIGNS = list("()+-*/^,. =[]'\"<@#\\\n\0") + ["**", "//", "\u00b2", "\u0663"]  # noqa: RUF005


@seeded
@given(st.lists(st.sampled_from(WORDS + SIGNS), max_size=10).map("".join) | st.text(max_size=12))
def test_any_text_is_read_or_refused_as_the_users_mistake(text):
    with suppress(UserError):
        assert isinstance(SCOPE.parse(text), float | tuple)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2^3^2", 512),
        ("-2^2", -4),
        ("2 * 3^2 + 1", 19),
        ("2^-1", 0.5),
        ("1 / 2 / 4", 0.125),
        ("E * I + gamma - lambda", 2.5 * 0.75 + 1.4 - 0.3),
        ("2E+1 + 2*E+1", 26),
        ("max(1, x, 3) + min(4, 2, x)", 3.37),
        ("2 \u00d7 3 \u2212 1", 5),
        ("step(0)", 1),
        ("sign(x) + 10 * sign(x - 0.37) + 100 * sign(-t)", -99),
        ("atan2(1, -x)", math.atan2(1, -0.37)),
        ("atan2(-x, t)", math.atan2(-0.37, 0.81)),
    ],
)
def test_notation(text, expected):
    assert value_of(text) == pytest.approx(expected)


def test_declared_names_come_before_functions_and_derivatives():
    scope = Scope({"pi": 3.0, "step": 2.0, "u_x": 5.0}, SCOPE.domain, SCOPE.axes_of)
    assert scope.parse("pi * step * u_x") == 30


def test_derivatives_and_arguments_name_a_field_and_a_place():
    assert SCOPE.parse("u_xtx(1, t)") == Reading(Field("u", (2, 1)), (1.0, None))
    assert SCOPE.parse("u") == SCOPE.parse("u(x, t)")
    assert SCOPE.parse("a_x(0.1 + 0.2 + 0.7 + 1e-14)") == Reading(Field("a", (1, 0)), (1.0, None))


def test_diff_follows_the_product_rule_through_inputs_and_outputs():
    given_values = {"a": 2.0, "a_x": 3.0, "u_x": 5.0, "u_xx": 7.0, "u_xt": 11.0, "x": 13.0}
    values = {SCOPE.parse(name): value for name, value in given_values.items()}
    assert evaluate(SCOPE.parse("diff(x * a * u_x, x)"), values) == 2 * 5 + 13 * (3 * 5 + 2 * 7)
    assert evaluate(SCOPE.parse("diff(step(x) * 0 + a * u_x, t)"), values) == 2 * 11


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "u.real",
        "u[0]",
        "x if t else 1",
        "lambda: 1",
        "x < 1",
        "x // 2",
        "x % 2",
        "2x",
        "",
    ],
)
def test_what_is_not_arithmetic_is_refused(text):
    with pytest.raises(UserError, match="not arithmetic"):
        SCOPE.parse(text)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("x+" * 10**6 + "x", MAX_CHARACTERS),
        ("(" * (MAX_BRACKETS + 1) + "x" + ")" * (MAX_BRACKETS + 1), MAX_BRACKETS),
        ("-" * 3000 + "x", MAX_DEPTH),
        ("x^" * 1500 + "x", MAX_DEPTH),
        ("diff(" * 20 + "tan(x * tan(x))" + ", x)" * 20, MAX_NODES),
        ("u_xxxxx", 4),
        ("diff(u_xxxx, t)", 4),
        ("9^9^9^9", "not a finite number"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_limits_are_stated_when_passed(text, limit):
    with pytest.raises(UserError, match=rf"\b{limit}\b"):
        SCOPE.parse(text)


@pytest.mark.parametrize("text", ["sqrt(x)", "log(x)", "ln(x)", "x**1.5", "asin(1.5 * x)", "acos(x)"])
def test_forgiving_functions_agree_inside_their_domain_and_stay_finite_outside(text):
    x = torch.tensor([-1.0, 0.0, 0.5], requires_grad=True)
    values = evaluate(SCOPE.parse(text), {Symbol("x"): x}, FORGIVING)
    assert values[2] == evaluate(SCOPE.parse(text), {Symbol("x"): x})[2]
    assert values.isfinite().all() and torch.autograd.grad(values.sum(), x)[0].isfinite().all()


def test_forgiving_functions_leave_values_in_tiny_units_alone():
    root = evaluate(SCOPE.parse("sqrt(x)"), {Symbol("x"): torch.tensor(4e-24)}, FORGIVING)
    assert float(root) == pytest.approx(2e-12, rel=1e-6, abs=0)


def test_sech_and_its_gradient_vanish_far_out():
    x = torch.tensor([-1e4, 1e4], requires_grad=True)
    values = evaluate(SCOPE.parse("sech(x)"), {Symbol("x"): x})
    assert values.tolist() == torch.autograd.grad(values.sum(), x)[0].tolist() == [0, 0]


def test_an_equation_keeps_diff_as_written_and_expands_it_in_its_residual():
    file = {"domain": SCOPE.domain, "outputs": ["u"], "equations": ["u_t = diff(x * u_x, x)"]}
    (equation,) = read_problem(file).equations
    (diff,) = (node for node in walk(equation.written) if isinstance(node, Call) and node.function == "diff")
    assert diff.arguments == (SCOPE.parse("x * u_x"), Symbol("x"))
    assert equation.residual == SCOPE.parse("u_t - (u_x + x * u_xx)")


@pytest.mark.parametrize(
    ("word", "field"),
    [
        ("u", ("u", (0, 0, 0))),
        ("u_time", ("u", (0, 1, 0))),
        ("u_ttimet", ("u", (2, 1, 0))),
        ("u_x_1x_1", ("u", (0, 0, 2))),
        ("u_t", ("u_t", (0, 0, 0))),
        ("u_t_t", ("u_t", (1, 0, 0))),
        ("p.re_t", ("p.re", (1, 0, 0))),
        *[(word, None) for word in ("u_", "u_tim", "u_x", "v_t", "_t", "")],
    ],
)
def test_fields_are_read_with_names_and_coordinates_of_any_length(word, field):
    assert read_field(word, ["u", "u_t", "p.re"], ["t", "time", "x_1"]) == field


def test_a_tree_comes_back_from_plain_data():
    node = SCOPE.parse("u_xt(1, t) / (2 - sech(x)) - atan2(a, 3)**u")
    assert from_plain(json.loads(json.dumps(to_plain(node)))) == node


@pytest.mark.parametrize(
    "items",
    [[], ["eval", ["x"]], ["+", ["x"]], [1.0, 2.0], [None], [["u", [9], [None]]], ["sin"] * 500 + [["x"]]],
)
def test_plain_data_that_is_no_tree_is_refused(items):
    with pytest.raises(UserError, match=r"damaged|inside one another"):
        from_plain(items)
