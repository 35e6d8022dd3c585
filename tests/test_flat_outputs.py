"""An output that is constant or zero but for the solver's error does not disturb the fit of the others."""

import pytest
import torch
import yaml
from serving_runs import selected, train

from opnet.fields import Points
from opnet.problem.problem import read_problem
from opnet.report.metrics import answer
from opnet.solvers.noise import flat_outputs

T, K = torch.linspace(0, 1, 50, dtype=torch.float64), torch.linspace(1, 2, 7, dtype=torch.float64)
A = 1 / (1 + K[:, None] * T)


def reaction(**derived):
    laws = ["a_t = -k * a^2", "b_t = k * a", "a(0) = 1", "b(0) = 0"]
    return {
        "domain": {"t": [0, 1]},
        "inputs": {"k": {"range": [1, 2]}},
        "outputs": ["a", "b", *derived],
        "equations": [*laws, *(f"{name} = {formula}" for name, formula in derived.items())],
    }


@pytest.mark.parametrize("model", ["pod", "projected", "stepper"])
def test_a_conserved_total_and_its_drift_leave_the_other_outputs_right(model, tmp_path):
    (file := tmp_path / "reaction.yaml").write_text(
        yaml.dump(reaction(total="a * exp(b)", drift="total - 1"))
    )
    found = answer(selected(f"problem={file}", f"model={model}")[1].operator, {"k": K}, Points((T,), True))
    for name, true in {"a": A, "b": -A.log(), "total": 1, "drift": 0}.items():
        assert (found[name] - true).abs().max() < 1e-4


def test_an_output_that_is_small_by_its_own_law_is_not_noise():
    problem = read_problem(reaction(trace="1e-20 * a", kelvin="300 + 1e-7 * a", drift="5 * a * exp(b) - 5"))
    values = {"a": A, "b": -A.log(), "trace": 1e-20 * A, "kelvin": 300 + 1e-7 * A, "drift": 1e-10 * A.sin()}
    flat = flat_outputs(problem, {"k": K}, values, 1e-10)
    assert list(flat) == ["drift"]
    assert (flat["drift"].level, flat["drift"].size) == (0, pytest.approx(10))


@pytest.mark.parametrize(
    "derived", [{"drift": "a * exp(b) - 1"}, {"total": "a * exp(b)"}, {"nothing": "0 * a"}]
)
def test_a_flat_output_is_measured_against_the_terms_of_its_equation(derived, tmp_path):
    (file := tmp_path / "reaction.yaml").write_text(yaml.dump(reaction(**derived)))
    metrics = train(tmp_path / "run", f"problem={file}").metrics
    assert metrics["status"] == "finished"
    assert all(metrics["outputs"][name]["centered"] < 1e-4 for name in ("a", "b", *derived))
