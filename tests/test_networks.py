"""The networks: derivatives equal autograd's, built-in conditions are exact, and parts rebuild themselves."""

import math
import weakref

import pytest
import torch

from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.model import branches, features, trunks
from opnet.model.aligned import Aligned, Alignment, Phase
from opnet.model.envelope import Envelope, Enveloped
from opnet.model.operator import Operator
from opnet.model.part import build, describe
from opnet.model.waves import Spline
from opnet.numerics import jets
from opnet.numerics.chebyshev import Partition

CASES, P = 3, 4
DOMAIN = {"x": [-1.0, 2.0], "t": [0.5, 1.5]}
MAPS = ["identity", "fourier_time", "fourier", "chebyshev", "kernel"]
TRUNKS = {
    "spectral": lambda maps: trunks.Spectral(maps, P),
    "separable": lambda maps: trunks.Separable(maps, P, 5, 2, True),
    "linear_separable": lambda maps: trunks.Separable(maps, P, 0, 0, True),
    "dense": lambda maps: trunks.Dense(maps, P, 5, 2, True),
    "fused": lambda maps: trunks.Fused(maps, P, 5, 2),
    "modulated": lambda maps: trunks.Modulated(maps, 5, 2),
}
BRANCHES = [branches.Plain, branches.Network, branches.Gated, branches.Stacked]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def even(low, high, count):
    return torch.linspace(low, high, count, dtype=torch.float64)


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def feature_maps(name, periodic=False, vanishing=(0, 0), domain=DOMAIN):
    """One map per axis, each on two pieces. The conditions are those of the first axis."""
    correlation = features.Correlation(even(0, 1, 9), 0.4, 0.0, 0.0)
    maps = []
    for coordinate, (low, high) in domain.items():
        mesh = Partition([low, low + 0.4 * (high - low), high], [7, 8])
        conditions = (False, (0, 0)) if maps else (periodic, vanishing)
        axis = features.Axis(coordinate, mesh, 2, 3.0, *conditions, True, lambda: correlation)
        maps.append(getattr(features, name)(axis))
    return maps


def enveloped(trunk):
    return Enveloped(trunk, [Envelope(DOMAIN["x"], [2, 1], 3.0), Envelope(DOMAIN["t"], [1, 0], 1.0)])


def random_coords(*shape, domain=DOMAIN):
    return tuple(low + (high - low) * torch.rand(shape, dtype=torch.float64) for low, high in domain.values())


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= 1e-7 * (1 + expected.abs().max())


def by_autograd(values, coords):
    """Every derivative up to fourth order, of values that each depend on their own point alone."""
    found = {(0, 0): values}
    for m, n in [(i, j) for i in range(5) for j in range(5 - i)][1:]:
        lower, x = (found[m, n - 1], coords[1]) if n else (found[m - 1, n], coords[0])
        # The added zero keeps a derivative that is constant in the graph.
        (found[m, n],) = torch.autograd.grad((lower + 0 * x**9).sum(), x, create_graph=True)
    return found


@pytest.mark.parametrize("wrap", [lambda trunk: trunk, enveloped], ids=["bare", "enveloped"])
@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("model", TRUNKS)
def test_derivatives_to_fourth_order_are_autograds_on_any_points(model, name, wrap):
    trunk = wrap(TRUNKS[model](feature_maps(name))).double()
    coefficients = normal(CASES, trunk.size)
    grid = Points((random_coords(3)[0], random_coords(2)[1]), grid=True)
    shared = grid.scattered()
    order = torch.stack([torch.randperm(grid.count) for _ in range(CASES)])
    own = Points(tuple(x[0][order].requires_grad_() for x in shared.coords), grid=False)
    expected = by_autograd(trunk(coefficients, own, [(0, 0)])[0], own.coords)
    # Training asks for a few derivatives at a time, and in any order.
    for wanted in (list(expected), [(0, 2), (2, 0)], [(1, 3)]):
        answers = (trunk(coefficients, points, wanted) for points in (own, shared, grid))
        for orders, per_case, listed, on_grid in zip(wanted, *answers, strict=True):
            assert_close(per_case, expected[orders])
            assert_close(listed.gather(1, order), expected[orders])
            assert_close(on_grid, listed.unflatten(1, grid.shape))


@pytest.mark.parametrize("axes", ["x", "xyt", "xyzt"])
@pytest.mark.parametrize("model", TRUNKS)
def test_grids_keep_their_axes_in_order_in_any_dimension(model, axes):
    trunk = TRUNKS[model](feature_maps("fourier", domain=dict.fromkeys(axes, (0.0, 2.0)))).double()
    coefficients, wanted = normal(CASES, trunk.size), [(1,) * len(axes)]
    grid = Points(tuple(even(0.1, 1.7, 2 + n) for n in range(len(axes))), grid=True)
    (listed,) = trunk(coefficients, grid.scattered(), wanted)
    assert_close(trunk(coefficients, grid, wanted)[0], listed.unflatten(1, grid.shape))


def at_ends(trunk, dtype, orders):
    """The derivatives across the first axis at its two ends, each (cases, 2, times)."""
    points = Points((even(*DOMAIN["x"], 2), even(0.6, 1.4, 4)), grid=True).to(dtype)
    return trunk.to(dtype)(normal(CASES, trunk.size).to(dtype), points, [(n, 0) for n in range(orders)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("model", "name"),
    [*((model, None) for model in TRUNKS), ("spectral", "chebyshev"), ("linear_separable", "kernel")],
)
def test_a_clamped_and_a_zero_face_are_exact_and_nothing_more_is_held(model, name, dtype):
    if name:
        trunk = TRUNKS[model](feature_maps(name, vanishing=(2, 1)))
    else:
        trunk = enveloped(TRUNKS[model](feature_maps("fourier")))
    value, slope, curvature = at_ends(trunk, dtype, 3)
    assert not value.any() and not slope[:, 0].any()
    assert slope[:, 1].all() and curvature[:, 0].all()


@pytest.mark.parametrize("name", ["fourier", "chebyshev", "kernel"])
@pytest.mark.parametrize("model", TRUNKS)
def test_periodic_features_give_equal_values_and_slopes_at_both_ends(model, name):
    trunk = TRUNKS[model](feature_maps(name, periodic=True)).double()
    # Just inside the ends, so that wrapping the coordinate cannot hide a jump.
    points = Points((even(-1 + 1e-11, 2 - 1e-11, 2), even(0.6, 1.4, 4)), grid=True)
    for values in trunk(normal(CASES, trunk.size), points, [(0, 0), (1, 0)]):
        assert values.any()
        assert_close(values[:, 0], values[:, 1])


def test_polynomial_features_are_as_smooth_across_a_break_as_the_equation_needs():
    polynomials = feature_maps("chebyshev")[0]
    sides = even(0.2 - 1e-12, 0.2 + 1e-12, 2)
    jumps = [float(polynomials(sides, order).diff(dim=0).abs().max()) for order in range(3)]
    assert max(jumps[:2]) < 1e-9 and jumps[2] > 0.1


def examples(count=CASES):
    return {"a": normal(count, 5, 2), "c": 2 + normal(count).abs()}


def operator_with(model, branch=branches.Gated):
    encoder = branches.principal_encoder(examples(30), 1e-6, inverted=["c"])
    own = {
        "u": enveloped(TRUNKS[model](feature_maps("chebyshev"))),
        "v": TRUNKS[model](feature_maps("fourier")),
    }
    network = branch(encoder.size, sum(trunk.size for trunk in own.values()), 6, 2)
    return Operator(encoder, network, own, {"u": 300.0, "v": 0.0}, {"u": 20.0, "v": 1e-3}).double()


WANTED = [Field("u", (0, 0)), Field("v", (0, 0)), Field("u", (1, 1))]
PAIRS = [*((model, branches.Gated) for model in TRUNKS), *(("dense", branch) for branch in BRANCHES)]


@pytest.mark.parametrize(("model", "branch"), list(dict.fromkeys(PAIRS)))
def test_every_weight_gets_a_gradient(model, branch):
    operator = operator_with(model, branch)
    answers = operator(examples())(Points(random_coords(1, 7), grid=False), WANTED)
    sum(values.square().sum() for values in answers.values()).backward()
    assert [name for name, w in operator.named_parameters() if w.grad is None or not w.grad.any()] == []


@pytest.mark.parametrize(("model", "branch"), list(dict.fromkeys(PAIRS)))
def test_a_description_and_the_weights_rebuild_the_same_operator(model, branch, tmp_path):
    operator, inputs, points = operator_with(model, branch), examples(), Points(random_coords(4), grid=True)
    torch.save([describe(operator), operator.state_dict()], tmp_path / "operator.pt")
    description, weights = torch.load(tmp_path / "operator.pt", weights_only=True)
    rebuilt = build(description).double()
    rebuilt.load_state_dict(weights)
    expected = operator(inputs)(points, WANTED)
    assert all(torch.equal(values, expected[f]) for f, values in rebuilt(inputs)(points, WANTED).items())


@pytest.mark.parametrize("name", ["builtins:dict", "opnet.model.part:describe", "opnet.model.part:nn.Linear"])
def test_only_opnets_own_parts_are_built(name):
    with pytest.raises(UserError, match="--trust"):
        build({"_part": name})


def test_an_offset_moves_the_value_but_not_its_derivatives():
    x, t = random_coords(4)
    answers = operator_with("dense")(examples())(Points((x[:1] * 0 - 1, t), grid=True), WANTED)
    assert (answers[WANTED[0]] == 300).all() and not answers[WANTED[2]].any()


def test_the_encoder_finds_the_components_whatever_the_units():
    low_rank = normal(200, 3) @ normal(3, 20)
    inputs = {
        "a": 1e9 * low_rank + 1e10,
        "b": 1e-9 * normal(200),
        "fixed": torch.full((200, 4), 0.1).double(),
    }
    code = branches.principal_encoder(inputs, 1e-6, white=True)(inputs)
    assert code.square().mean(0).tolist() == pytest.approx([1, 1, 1, 1, 0])


def ring(name):
    """An aligned operator on x, and two inputs as functions of x."""
    low, high = DOMAIN["x"]
    amplitudes, phases, k = normal(2, CASES, 1, 3), normal(2, CASES, 1, 3), even(1, 3, 3)

    def inputs(shift):
        x = even(low, high, 12)[:, None] - shift
        return dict(
            zip(
                "ab",
                (amplitudes * torch.sin(2 * math.pi * k * x / (high - low) + phases)).sum(-1),
                strict=True,
            )
        )

    alignment = Alignment(0, {key: Phase(DOMAIN["x"], 12) for key in "ab"})
    encoder, trunk = branches.plain_encoder(inputs(0)), trunks.Spectral(feature_maps(name, periodic=True), P)
    branch = branches.Gated(encoder.size, P, 6, 2)
    return Aligned(encoder, branch, {"u": trunk}, {"u": 0.0}, {"u": 1e3}, alignment).double(), inputs


@pytest.mark.parametrize("shape", [(5,), (1, 5), (CASES, 5)], ids=["grid", "shared", "per_case"])
@pytest.mark.parametrize("name", ["fourier", "chebyshev"])
def test_the_aligned_operator_commutes_with_shifts(name, shape):
    (operator, inputs), (x, t), wanted = ring(name), random_coords(*shape), [WANTED[0], WANTED[2]]
    expected = operator(inputs(0))(Points((x, t), len(shape) == 1), wanted)
    rebuilt = build(describe(operator)).double()
    rebuilt.load_state_dict(operator.state_dict())
    for field, values in rebuilt(inputs(0.77))(Points((x + 0.77, t), len(shape) == 1), wanted).items():
        assert values.abs().max() > 0.01
        assert_close(values, expected[field])


def test_the_aligned_operator_is_differentiable_in_its_inputs():
    (operator, inputs), points = ring("chebyshev"), Points(random_coords(2), grid=True)
    a, b = inputs(0).values()

    def answer(a):
        return operator({"a": a, "b": b})(points, WANTED[:1])[WANTED[0]]

    assert torch.autograd.gradcheck(answer, a.requires_grad_(), fast_mode=True)


def test_features_have_finite_gradients_at_their_ends_and_do_not_hold_on_to_the_points():
    polynomials, x = feature_maps("chebyshev")[0], even(*DOMAIN["x"], 3).requires_grad_()
    for _ in range(2):
        assert torch.autograd.grad(polynomials.at(x, 0).sum(), x)[0].isfinite().all()
    watched = weakref.ref(x)
    del x
    assert watched() is None


@pytest.mark.parametrize("count", [2, 4, 6, 15])
def test_splines_interpolate_and_reproduce_polynomials_with_their_derivatives(count):
    positions, x = torch.linspace(0.5, 1.5, count).double() ** 2, torch.linspace(0.25, 2.25, 23).double()
    spline, degree = Spline(positions.tolist()), min(5, count - 1)
    torch.testing.assert_close(spline(positions, 0), torch.eye(count).double())
    for order in range(5):
        true = math.perm(degree, order) * x ** max(degree - order, 0)
        torch.testing.assert_close(spline(x, order) @ positions**degree, true)


def test_the_adjoint_of_a_tanh_jet_matches_finite_differences_to_second_order():
    index, generator = jets.closure([(2, 1), (0, 3)]), torch.Generator().manual_seed(0)
    jet, shift = (
        torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)
        for shape in [(len(index), 1, 2), (3, 2)]
    )
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *given: jets.tanh(*given, index), (jet, shift))
