"""The POD trunk interpolates, its branches regress, and the validation cases choose between them."""

from dataclasses import asdict

import numpy as np
import pytest
import torch

from benchmarks import data as baselines
from opnet.architectures.pod import Pod
from opnet.config.choices import Choices
from opnet.config.schema import Settings
from opnet.data.cases import Cases, Observations, Signature
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.fit.regression import ridge
from opnet.fit.regression.closed_forms import ClosedForms
from opnet.fit.regression.encoding import encode
from opnet.fit.regression.projection import project
from opnet.model.nodes import Lattice, Mesh
from opnet.model.part import build, describe
from opnet.model.pod import PodTrunk
from opnet.numerics.gaps import fill_gaps
from opnet.numerics.pca import leading_modes
from opnet.planning.facts import Facts
from opnet.planning.model import Contest
from opnet.report.metrics import answer, errors
from opnet.runs.selection import select


def uniform(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def even(count):
    return torch.linspace(0, 1, count, dtype=torch.float64)


def listed(places):
    return Points(tuple(places.movedim(-1, 0).reshape(places.shape[-1], -1, places.shape[-2])), grid=False)


def choices(branch=None, **settings):
    config = asdict(Settings()) | settings
    config["model"]["branch"] = branch
    return Choices(config)


def nonlinear(a, b, x, y):
    return 300 + torch.exp(-a * x) * torch.sin(2 * b * y + 1)


def observe(law, points, cases=60, seed=0):
    """Two parameters in very different units."""
    drawn = 1 + uniform(cases, 2, seed=seed)
    a, b = drawn.T.reshape(2, cases, *[1] * len(points.shape))
    values = law(a, b, *(points.along(axis) for axis in range(len(points.coords))))
    return Observations({"a": drawn[:, 0] * 1e9, "b": drawn[:, 1] * 1e-6}, points, {"u": values})


def signature_of(cases):
    return Signature({name: [0, 1] for name in "xyzt"[: len(cases.points.coords)]}, {"a": {}, "b": {}}, ["u"])


def chosen(signature, train, validation, **settings):
    """The candidate that a run would go on with."""
    facts = Facts(signature, 0, None, None, Cases(train, validation), nonlinear="unknown")
    selection = select([Pod(choices(**settings), facts)], Contest(None, validation, {}), None)
    return selection.untrained or selection.finished


def fit(cases, **settings):
    return chosen(signature_of(cases), cases.take(slice(10, None)), cases.take(slice(10)), **settings)


def error(operator, cases):
    return errors(operator, signature_of(cases), cases, None)["centered"]


#: By order of derivative. A mesh's local fits are damped, so they are not exact even for a quadratic.
MESH_ERRORS = (1e-4, 1e-3, 2e-2)
GRID, BETWEEN = Points((even(12).flip(0), even(15)), True), listed(0.1 + 0.8 * uniform(50, 2, seed=5))


@pytest.mark.parametrize("dimensions", [1, 2, 3, 4])
@pytest.mark.parametrize("kind", ["lattice", "mesh"])
def test_interpolation_is_exact_at_nodes_and_follows_a_quadratic(kind, dimensions):
    axes = [even(5 + axis) ** 1.5 for axis in range(dimensions)]
    places = (
        torch.cartesian_prod(*axes).view(-1, dimensions) if kind == "lattice" else uniform(600, dimensions)
    )
    nodes = Lattice(axes) if kind == "lattice" else Mesh(places, torch.ones(dimensions).double())
    none, rough = (0,) * dimensions, uniform(len(places), 1)
    asked = 0.25 + 0.5 * uniform(20, dimensions, seed=1)
    found = nodes.interpolate(rough, listed(torch.cat([places, asked])), none)
    torch.testing.assert_close(found[: len(places)], rough)
    table = places.sum(1, keepdim=True).square()
    for order, expected in enumerate([asked.sum(1).square(), 2 * asked.sum(1), 2 + 0 * asked[:, 0]]):
        found = nodes.interpolate(table, listed(asked), (order, *none[1:]))
        assert (found[:, 0] - expected).abs().median() < (1e-10 if kind == "lattice" else MESH_ERRORS[order])
    with pytest.raises(UserError, match="derivative of order 3"):
        nodes.interpolate(table, listed(asked), (3, *none[1:]))


def test_modes_of_a_large_table_equal_its_singular_vectors():
    table = (uniform(400, 20) - 0.5) @ (uniform(20, 500, seed=1) * 0.6 ** torch.arange(20)[:, None])
    vectors, coefficients = leading_modes(table, 0.0, 1.0, 1e-6)
    torch.testing.assert_close(coefficients.norm(dim=0), torch.linalg.svdvals(table)[:20])
    torch.testing.assert_close(coefficients @ vectors.T, table)


@pytest.mark.parametrize("known", [0.9, 0.4])
def test_the_gaps_of_a_low_rank_table_are_restored(known):
    table = 300 + uniform(80, 3) @ uniform(3, 90, seed=1)
    gappy = table.masked_fill(uniform(80, 90, seed=2) > known, torch.nan).view(80, 9, 10)
    torch.testing.assert_close(torch.cat(list(fill_gaps(gappy).split(32))), table, rtol=0, atol=1e-2)


def test_an_error_has_the_same_size_on_the_modes_as_at_the_points():
    trunk, values = PodTrunk(Lattice([even(12), even(15)]), uniform(180, 4)), uniform(6, 12, 15, seed=1)
    coefficients, projected = uniform(6, 4, seed=2), project(trunk, values, GRID)
    at_points = trunk(coefficients, GRID, [(0, 0)])[0] + 7 - values
    on_modes = coefficients @ projected.modes + 7 * projected.constant - projected.values
    torch.testing.assert_close(on_modes.square().sum(1), at_points.square().mean((1, 2)))


def test_dense_readings_at_own_points_are_projected_like_shared_ones():
    trunk, own = PodTrunk(Lattice([even(9)]), torch.stack([even(9), even(9) ** 2], dim=1)), uniform(3, 600)
    coefficients = uniform(3, 2, seed=1)
    projected = project(trunk, trunk(coefficients, Points((own,), False), [(0,)])[0], Points((own,), False))
    torch.testing.assert_close(coefficients @ projected.modes, projected.values, rtol=0, atol=1e-4)


def test_no_network_is_trained_where_only_noise_is_left():
    points = Points((even(40), even(50)), True)
    noisy = observe(lambda a, b, x, y: a * x + b * y + 0.1 * uniform(160, 40, 50), points, 160)
    rough = observe(lambda a, b, x, y: x * torch.sin(60 * a * b) + y, points, 160)
    assert fit(noisy).plan.recipe is None and fit(rough).plan.recipe is not None


def test_leave_one_out_in_closed_form_equals_refitting():
    x, y = uniform(15, 3), uniform(15, 2, seed=1)
    path = ridge.RidgePath(x @ x.T, ridge.Targets([y], [torch.ones(15)], 1e-16))
    missed = []
    for case in range(15):
        a, b = x[torch.arange(15) != case], y[torch.arange(15) != case]
        centred = a - a.mean(0)
        weights = torch.linalg.solve(centred.T @ centred + path.ridges[0] * torch.eye(3), centred.T @ b)
        missed.append(float(((x[case] - a.mean(0)) @ weights + b.mean(0) - y[case]).norm()))
    assert path.error == pytest.approx(sum(missed) / 15)


def test_a_linear_law_gets_the_linear_branch():
    def linear(a, b, x, y):
        return a * x + b * y**2

    start = fit(observe(linear, GRID))
    assert start.name == "pod/linear" and error(start.operator, observe(linear, GRID, seed=1)) < 1e-7


@pytest.mark.parametrize("branch", ["polynomial", "kernel"])
def test_a_smooth_law_is_learned_alike_on_any_offset(branch):
    found = []
    for shift in (-300, 1e4):

        def law(*arguments, shift=shift):
            return nonlinear(*arguments) + shift

        found.append(error(fit(observe(law, GRID), branch=branch).operator, observe(law, GRID, seed=1)))
    assert found[0] < 1e-4 and found[1] == pytest.approx(found[0], rel=0.3, abs=1e-6)


def test_a_parameter_over_decades_is_learned_in_its_logarithm():
    def cases(seed):
        a, b = 0.01 + uniform(150, seed=seed) ** 2, uniform(150, seed=seed + 1) - 0.5
        values = b[:, None] * a[:, None] ** (-even(20)) + even(20)
        return Observations({"a": a, "b": b}, Points((even(20),), True), {"u": values})

    assert error(fit(cases(0)).operator, cases(2)) < 1e-6


def test_a_sensor_that_holds_only_rounding_does_not_steer_the_answer():
    inputs = uniform(50, 3) @ torch.sin(torch.pi * torch.arange(1, 4)[:, None] * even(20))
    encoder = encode({"a": inputs}, Signature({}, {"a": {"i": list(range(20))}}, ["u"])).encoder()
    torch.testing.assert_close(encoder({"a": inputs + 1e-15}), encoder({"a": inputs}))


def test_fewer_centres_than_cases_still_fit_every_case(monkeypatch):
    monkeypatch.setattr(ridge, "MOST_CENTRES", 40)
    start = fit(observe(nonlinear, GRID, 120), branch="kernel")
    assert len(start.operator.branch.centres) == 40
    assert error(start.operator, observe(nonlinear, GRID, seed=1)) < 1e-3


def with_gaps(cases):
    values = cases.values["u"]
    values[uniform(*values.shape) < 0.3], values[:, 4, 5] = torch.nan, torch.nan
    return cases


LAYOUTS = {
    "grid": (lambda: observe(nonlinear, GRID), 1e-3),
    "mesh": (lambda: observe(nonlinear, listed(uniform(400, 2))), 2e-3),
    "gaps": (lambda: with_gaps(observe(nonlinear, GRID)), 5e-3),
    "scattered": (lambda: observe(nonlinear, listed(uniform(60, 40, 2))), 5e-3),
    "dense and scattered": (lambda: observe(nonlinear, listed(uniform(30, 600, 2)), 30), 5e-3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_answers_between_its_points_also_when_rebuilt_and_exported(layout):
    make, bound = LAYOUTS[layout]
    operator, test = build(describe(fit(make()).operator)).double(), observe(nonlinear, BETWEEN, seed=1)
    assert error(operator, test) < bound
    if layout in ("grid", "mesh"):
        require_export(operator, test)


def require_export(operator, cases):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.operator = operator

        def forward(self, inputs, places):
            field = Field("u", (0,) * places.shape[1])
            return self.operator(inputs)(Points(tuple(places.T[:, None]), grid=False), [field])[field]

    places, free = torch.cat(cases.points.scattered().coords).T, {0: torch.export.Dim.DYNAMIC}
    few = ({name: values[:3].clone() for name, values in cases.inputs.items()}, places[:5].clone())
    program = torch.export.export(Plain(), few, dynamic_shapes=(dict.fromkeys(cases.inputs, free), free))
    expected = answer(operator, cases.inputs, cases.points)["u"].flatten(1)
    torch.testing.assert_close(program.module()(cases.inputs, places), expected, rtol=1e-5, atol=1e-5)


def test_a_mesh_that_moves_with_a_front_is_followed():
    def moving(seed):
        front = 0.3 + 0.4 * uniform(40, 1, seed=seed)
        x = front + 0.3 * (2 * even(60) - 1) ** 3
        inputs = {"a": front[:, 0], "b": torch.ones(40).double()}
        return Observations(inputs, Points((x,), False), {"u": torch.tanh(200 * (x - front))})

    start = fit(moving(0))
    assert error(start.operator, moving(1)) < 1e-5
    require_export(start.operator, Observations(moving(1).inputs, listed(0.3 + 0.4 * even(9)[:, None]), {}))


def test_an_output_without_coordinates_and_a_case_of_zeros():
    cases = observe(lambda a, b: (a - a[20]) * b, Points((), True))
    start = fit(cases)
    assert error(start.operator, cases) < 1e-9


def test_cases_that_lack_an_output_do_not_pull_on_its_fit():
    cases = observe(nonlinear, GRID)
    cases.values["u"][::4] = torch.nan
    assert error(fit(cases).operator, observe(nonlinear, GRID, seed=1)) < 1e-3


def test_sparse_readings_of_many_cases_give_a_linear_law():
    def linear(a, b, x):
        return a * torch.sin(5 * x) + b * x

    start = fit(observe(linear, listed(uniform(80, 2, 1, seed=3)), 80))
    assert error(start.operator, observe(linear, listed(0.1 + 0.8 * even(20)[:, None]), seed=1)) < 1e-3


def test_p_is_the_number_of_modes():
    assert fit(observe(nonlinear, GRID), p=3).operator.trunk_of["u"].size == 3


@pytest.mark.parametrize(("branch", "side"), [("network", 9), ("convolution", 9), ("convolution", 40)])
def test_a_network_branch_learns_and_every_weight_takes_part(branch, side):
    torch.manual_seed(0)
    grid = {"x": even(side).tolist(), "y": even(side + 1).tolist()}
    inputs = {"k": uniform(12, side, side + 1).float(), "q": uniform(12).float()}
    cases = Observations(inputs, Points((even(side), even(side + 1)), True), {"u": inputs["k"].square()})
    signature = Signature({"x": [0, 1], "y": [0, 1]}, {"k": grid, "q": {}}, ["u"])
    start = chosen(signature, cases, None, branch=branch)
    operator, field, points = start.operator, Field("u", (0, 0)), cases.points.to(torch.float32)
    optimizer, losses = torch.optim.Adam(operator.parameters(), start.plan.recipe.lr), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append((operator(inputs)(points, [field])[field] - cases.values["u"]).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0] and all(weights.grad.any() for weights in operator.parameters())


def test_a_convolution_needs_a_grid():
    with pytest.raises(UserError, match="2-D grid"):
        fit(observe(nonlinear, GRID), branch="convolution")


def test_the_linear_branch_keeps_inputs_that_vary_in_few_of_many_cases():
    inputs = uniform(3000, 40) * (uniform(3000, 40, seed=1) < torch.tensor([1.0] * 4 + [0.004] * 36))
    wanted = 1 + inputs @ uniform(40, 5, seed=2)
    encoding = encode({"a": inputs}, Signature({}, {"a": {"i": list(range(40))}}, ["u"]))
    branch = ridge.fit_linear(encoding, ridge.Targets([wanted], [wanted.norm(dim=1)], 2e-16))
    torch.testing.assert_close(branch(encoding.features), wanted, rtol=1e-5, atol=0)


def test_the_kernel_interpolates_between_the_levels_of_a_factorial_table():
    def cases(drawn):
        a, b = drawn.T
        values = (a / b**3)[:, None] * even(6).square()
        return Observations({"a": a, "b": b}, Points((even(6),), True), {"u": values})

    table = cases(torch.cartesian_prod(1 + 5 * even(6)[[0, 1, 2, 3, 5]], 1 + even(6)[[0, 1, 3, 4, 5]]))
    new = cases(1 + uniform(50, 2) * torch.tensor([5, 1]))
    start = chosen(signature_of(table), table.take(slice(1, None)), table.take(slice(1)), branch="kernel")
    assert error(start.operator, new) < 0.02


def test_the_kernel_learns_a_warp_and_which_inputs_the_answer_is_linear_in():
    def cases(count, seed):
        k, *loads = uniform(4, count, 1, seed=seed)
        k, x = 0.1 + 9.9 * k, even(20)
        values = 2 + sum((2 * load - 1) * torch.exp(-x * n / k) for n, load in enumerate(loads, start=1))
        return Observations({"p": torch.cat([k, *loads], dim=1)}, Points((x,), True), {"u": values})

    signature = Signature({"x": [0, 1]}, {"p": {"i": [0, 1, 2, 3]}}, ["u"])
    operator = chosen(signature, cases(80, 0), cases(20, 1), branch="kernel").operator
    branch = operator.branch
    assert errors(operator, signature, cases(100, 2), None)["spread"]["centered"]["median"] < 1e-4
    assert branch.lengths[1:].min() > 10 * branch.lengths[0]
    assert branch.warp.powers[0] < 0.5 * branch.warp.curvatures[0]
    far = torch.tensor([[-5.0, 0, 0, 0], [1e9, 0, 0, 0]]).double()
    assert answer(operator, {"p": far}, Points((even(3),), True))["u"].isfinite().all()


def test_tuning_many_lengths_on_few_cases_does_not_lose_to_a_plain_kernel():
    mixing, x = np.random.default_rng(12).normal(size=(12, 3)) / 7, np.linspace(0, 1, 48)
    p = np.random.default_rng([0, 20]).uniform(-1, 1, (220, 12))
    a, b, c = (p @ mixing).T[..., None]
    u = np.exp(0.3 * c - 8 * (x - 0.5 - 0.1 * a) ** 2 * np.exp(0.3 * b))
    cases = Observations({"p": torch.tensor(p)}, Points((even(48),), grid=True), {"u": torch.tensor(u)})
    signature = Signature({"x": [0, 1]}, {"p": {"entry": list(range(12))}}, ["u"])
    operator = ClosedForms(signature, cases.take(slice(20)), False, None, torch.float64).fit("kernel")
    found = answer(operator, cases.inputs, cases.points)["u"].numpy()[20:]
    plain = baselines.kernel(p[:20], u[:20], p[20:])
    assert baselines.error(found, u[20:]) < 1.2 * baselines.error(plain, u[20:])
