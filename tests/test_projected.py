"""The reduced-basis model, against closed-form solutions."""

import numpy as np
import pytest
import torch
import yaml
from serving_runs import cli, selected, train

import opnet
from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.fit.projected.branch import ProjectedBranch
from opnet.fit.projected.projection import branch_of

LAYERS = 8
CONDUCTIVITY = " + ".join(
    ["k0", *(f"(k{n} - k{n - 1}) * step(x - {n / LAYERS})" for n in range(1, LAYERS))],
)
ROD = {
    "domain": {"x": [0, 1]},
    "inputs": {f"k{n}": {"range": [0.1, 10]} for n in range(LAYERS)},
    "outputs": ["T", "q"],
    "equations": [f"q = -({CONDUCTIVITY}) * T_x", "q_x = 1", "q(0) = 0", "T(1) = 300"],
}
LOGISTIC = {
    "domain": {"t": [0, 2]},
    "inputs": {
        "r": {"over": ["t"], "sensors": 41, "family": "gaussian_process", "length": 0.5, "std": 1, "mean": 1},
        "a": {"range": [0.1, 0.5]},
    },
    "outputs": ["u"],
    "equations": ["u_t = r(t) * u * (1 - u)", "u(0) = a"],
}


def written(folder, problem):
    (folder / "problem.yaml").write_text(yaml.safe_dump(problem, sort_keys=False))
    return f"problem={folder / 'problem.yaml'}"


def on_axis(operator, inputs, x, name):
    field = Field(name, (0,))
    return operator(inputs)(Points((x,), grid=True), [field])[field]


def layers(cases):
    """Conductivities from end to end of their range, by name."""
    unit = torch.rand(LAYERS, cases, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return {f"k{n}": 0.1 * 100**own for n, own in enumerate(unit)}


def rod_temperature(k, x):
    """The flux is x, so the temperature falls by the integral of x / k."""
    ends = [(x.clamp(n / LAYERS, (n + 1) / LAYERS), (n + 1) / LAYERS) for n in range(LAYERS)]
    return 300 + sum((b**2 - a**2) / (2 * k[f"k{n}"][:, None]) for n, (a, b) in enumerate(ends))


def logistic(a, t):
    """The inputs and the solution, for the rate 1 + sin(2t)."""
    sensors = torch.linspace(0, 2, 41, dtype=torch.float64)
    growth = t + (1 - torch.cos(2 * t)) / 2
    inputs = {"r": (1 + torch.sin(2 * sensors)).expand(len(a), -1), "a": a}
    return inputs, 1 / (1 + (1 / a[:, None] - 1) * torch.exp(-growth))


@pytest.fixture(scope="module")
def rod(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rod")
    return train(folder / "run", written(folder, ROD), "model=projected", "data.test_cases=16")


@pytest.fixture(scope="module")
def growth(tmp_path_factory):
    return selected(written(tmp_path_factory.mktemp("growth"), LOGISTIC), "model=projected")[1].operator


def test_a_layered_rod_is_right_with_its_slope_over_two_decades_of_every_layer(rod):
    k, x = layers(200), torch.linspace(0.01, 0.99, 50, dtype=torch.float64)
    found = opnet.load(rod.path).predict(k, grid={"x": x.numpy()}, fields=["T", "T_x"])
    local = torch.stack(list(k.values()), dim=1)[:, (x * LAYERS).long()]
    assert (found["T"] - rod_temperature(k, x)).abs().max() < 1e-6
    assert (found["T_x"] + x / local).abs().max() < 1e-5
    assert rod.metrics["status"] == "finished"
    assert rod.metrics["centered"] < 1e-6


def test_gradients_in_the_inputs_are_those_of_the_solution(rod):
    k, x = {name: own.requires_grad_() for name, own in layers(5).items()}, torch.zeros(1).double()
    found = opnet.load(rod.path).predict(k, grid={"x": x.numpy()})["T"]
    gradients, exact = (
        torch.autograd.grad(T.sum(), list(k.values())) for T in (found, rod_temperature(k, x))
    )
    assert torch.allclose(torch.stack(gradients), torch.stack(exact), rtol=1e-4)


def test_an_exported_file_solves_the_same_equations_without_a_factorisation(rod, tmp_path):
    assert cli("export", rod.path, "-o", tmp_path / "rod.pt2").exit_code == 0
    program = torch.export.load(tmp_path / "rod.pt2")
    k, x = layers(7), torch.linspace(0, 1, 9, dtype=torch.float64)
    assert (program.module()(**k, points=x[:, None])["T"] - rod_temperature(k, x)).abs().max() < 1e-6
    assert not [node for node in program.graph.nodes if "cholesky" in str(node.target)]


def test_a_lightly_damped_bar_is_right_on_its_resonances(tmp_path):
    bar = {
        "domain": {"x": [0, 1]},
        "inputs": {"k": {"range": [2, 14]}, "eta": {"range": [0.002, 0.02]}},
        "outputs": ["a", "b"],
        "equations": [
            *("a_xx + k**2 * (a - eta * b) = 0", "b_xx + k**2 * (b + eta * a) = 0"),
            *("a(0) = 0", "b(0) = 0", "a(1) = 1", "b(1) = 0"),
        ],
    }
    operator = selected(written(tmp_path, bar), "model=projected")[1].operator
    k = torch.cat([torch.pi * torch.arange(1, 5), torch.linspace(2, 14, 40)]).double()
    inputs, x = {"k": k, "eta": torch.full_like(k, 0.002)}, torch.linspace(0, 1, 33).double()
    wavenumber = (k * torch.sqrt(1 + 1j * inputs["eta"]))[:, None]
    exact = torch.sin(wavenumber * x) / torch.sin(wavenumber)
    found = on_axis(operator, inputs, x, "a") + 1j * on_axis(operator, inputs, x, "b")
    assert ((found - exact).norm(dim=1) / exact.norm(dim=1)).max() < 1e-5


def test_a_nonlinear_equation_is_solved_from_a_functions_sensors(growth):
    t = torch.linspace(0, 2, 30).double()
    inputs, exact = logistic(torch.linspace(0.1, 0.5, 5).double(), t)
    assert (on_axis(growth, inputs, t, "u") - exact).abs().max() < 1e-5


def test_a_case_that_its_schedule_leaves_unconverged_is_solved_again_or_is_nan(growth):
    inputs, _ = logistic(torch.tensor([0.1, 0.5]).double(), torch.zeros(1))
    hasty = branch_of(growth).arguments | {"schedule": [False]}
    assert torch.allclose(ProjectedBranch(**hasty).double()(inputs), growth.branch(inputs), atol=1e-4)
    hopeless = ProjectedBranch(**hasty | {"tolerance": -1.0, "limit": -1.0}).double()
    assert hopeless(inputs).isnan().all()


def test_auto_takes_it_for_a_random_conductivity(tmp_path):
    field = {"over": ["x"], "sensors": 65, "family": "gaussian_process", "length": 0.2, "std": 0.7}
    problem = {
        "domain": {"x": [0, 1]},
        "inputs": {"K": field | {"transform": "exp(v)"}},
        "outputs": ["u"],
        "equations": ["diff(K * u_x, x) = 0", "u(0) = 0", "K(1) * u_x(1) = 1"],
    }
    candidate, x = selected(written(tmp_path, problem))[1], torch.linspace(0, 1, 65).double()
    found = on_axis(candidate.operator, {"K": 1 / (1 + torch.sin(5 * x)[None] / 2)}, x, "u")
    assert candidate.name == "projected"
    assert (found - x - (1 - torch.cos(5 * x)) / 10).abs().max() < 1e-4


def test_a_record_ends_the_basis_and_the_answers(tmp_path):
    run = train(tmp_path / "run", written(tmp_path, LOGISTIC), "model=projected", "data.record_end=1")
    surrogate, t = opnet.load(run.path), torch.linspace(0, 1, 9).double()
    inputs, exact = logistic(torch.tensor([0.3]).double(), t)
    assert (surrogate.predict(inputs, grid={"t": t.numpy()})["u"] - exact).abs().max() < 1e-5
    assert surrogate.run.operator.trunks[0].nodes.axes[0].edges[-1] == 1
    with pytest.raises(UserError, match="record"):
        surrogate.predict(inputs, grid={"t": [1.5]})


@pytest.mark.parametrize("setting", ["loss=physics", "loss=hybrid", "data.noise", "dtype=float32"])
def test_a_setting_that_it_cannot_keep_to_is_refused_by_name(tmp_path, setting):
    with pytest.raises(UserError, match=setting):
        selected(
            written(tmp_path, LOGISTIC), "model=projected", setting if "=" in setting else f"{setting}=0.1"
        )


def test_stored_data_is_refused(tmp_path):
    a, t = np.linspace(0.1, 0.5, 20), np.linspace(0, 2, 10)
    np.savez(tmp_path / "cases.npz", r=np.ones((20, 41)), a=a, t=t, u=a[:, None] * np.exp(t))
    with pytest.raises(UserError, match="stored data"):
        selected(written(tmp_path, LOGISTIC), f"data.train={tmp_path / 'cases.npz'}", "model=projected")


def test_a_flux_across_a_step_is_refused_since_the_expanded_equation_loses_its_continuity(tmp_path):
    rod = ROD | {
        "outputs": ["T"],
        "equations": [f"diff(({CONDUCTIVITY}) * T_x, x) = 1", "T(0) = 0", "T(1) = 0"],
    }
    with pytest.raises(UserError, match="across a step"):
        selected(written(tmp_path, rod), "model=projected")
