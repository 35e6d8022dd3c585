"""A run says whether it can be relied on, and its exit status and its later answers follow from that."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from serving_runs import cli, train

import opnet
from opnet.errors import RunFailed, UserError
from opnet.runs import folder as files
from opnet.runs.evaluation import evaluate
from opnet.runs.refusals import Outside

X = np.linspace(0, 1, 16)
DECAY = """
domain: {t: [0, 5]}
constants: {k: RATE}
inputs: {s: {range: [1, 2]}}
outputs: [h]
equations: [h_t = -k * h, h(0) = s]
"""
# No smooth function of `s` comes near sin(4000 s) from a few hundred cases.
ROUGH = """
domain: {t: [0, 1]}
inputs: {s: {range: [1, 2]}}
outputs: [h]
equations: ["h = t * sin(4000 * s)"]
reference: rough.py:solve
"""
ROUGH_SOLVER = """
import numpy as np
def solve(inputs, grid, constants):
    return {"h": np.outer(np.sin(4000 * inputs["s"]), grid["t"])}
"""
GAPPY_SOLVER = """
import numpy as np
def solve(inputs, grid, constants):
    s = inputs["s"][:, None]
    return {"h": np.where(s > LAST, np.nan, s * np.exp(-grid["t"]))}
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).write_text(text)


def stored(**outputs):
    a = np.random.default_rng(0).uniform(1, 2, 80)
    np.savez("d.npz", a=a, x=X, **{name: law(a[:, None]) for name, law in outputs.items()})
    names = ",".join(outputs)
    return [
        "problem=dataset",
        "data.train=d.npz",
        "data.inputs=[a]",
        f"data.outputs=[{names}]",
        "data.coords=[x]",
    ]


@pytest.mark.parametrize("offset", [0, 293])
def test_outputs_out_of_step_with_their_inputs_are_inaccurate_and_refused(offset):
    result = cli("train", *stored(u=lambda a: offset + 5 * X + np.roll(a, 1) * X**2), "hydra.run.dir=run")
    assert result.exit_code == 1 and "Inaccurate: u is predicted no better than by its mean" in result.output
    with pytest.raises(Outside):
        opnet.load("run").predict({"a": [1.5]})
    assert opnet.load("run").predict({"a": [1.5]}, allow_outside=True)["u"].shape == (1, 16)
    assert cli("export", "run", "-o", "m.pt2").exit_code == 2


def test_one_useless_output_is_not_averaged_away_and_a_constant_one_is_not_useless():
    laws = {f"u{k}": lambda a, k=k: a * (X + k) for k in range(5)} | {"same": lambda a: 0 * a + X}
    assert train("good", *stored(**laws)).metrics["status"] == "finished"
    noise = np.random.default_rng(1).normal(size=(80, 16))
    metrics = train("bad", *stored(**laws, stress=lambda _: noise)).metrics
    assert (metrics["status"], metrics["worst_output"]) == ("inaccurate", "stress")
    assert metrics["outputs"]["u0"]["centered"] < 1e-5 and metrics["spread"]["centered"]["worst"] > 0.9


def test_generated_cases_missed_by_over_five_percent_are_inaccurate_unless_the_user_shaped_the_fit():
    write("rough.yaml", ROUGH)
    write("rough.py", ROUGH_SOLVER)
    own = train("own", "problem=rough.yaml", "model=deeponet", "steps=2", "loss=data", "data.times=8").metrics
    assert own["status"] == "finished" and own["interpolation"] > 0.5
    run = files.open_run("own")
    run.config |= {"steps": None, "model": run.config["model"] | {"name": "auto"}}
    run.config |= {
        "loss": run.config["loss"] | {"name": "auto"},
        "data": run.config["data"] | {"times": None},
    }
    assert evaluate(run, files.open_cases(run.path))["status"] == "inaccurate"


def test_a_missed_tolerance_is_inaccurate_and_a_met_one_is_finished():
    job = ["problem=conduction", "data.test_cases=8"]
    assert train("short", *job, "steps=5", "tolerance=1e-4").metrics["status"] == "inaccurate"
    metrics = train("tight", *job, "loss=physics", "tolerance=1e-9").metrics
    assert metrics["status"] == "finished" and metrics["interpolation"] < 1e-9


def test_a_tolerance_buys_more_steps_up_to_ten_times_and_stops_when_it_is_met():
    job = ["problem=conduction", "loss=data", "data.test_cases=8", "optimizer=soap"]
    assert train("easy", *job, "tolerance=1e-2").metrics["steps"] == 300
    noisy = train("noisy", *job, "data.noise=0.1", "tolerance=1e-6").metrics
    assert (noisy["steps"], noisy["status"]) == (3000, "inaccurate")


def test_times_that_a_run_does_not_answer_do_not_count_against_it():
    metrics = train("run", "problem=wave", "loss=data", "tolerance=1e-2", "data.test_cases=8").metrics
    assert metrics["status"] == "finished" and metrics["extrapolation"] > 0.1 and not metrics["whole_domain"]


def test_a_run_without_an_error_figure_is_unverified():
    write("p.yaml", DECAY.replace("RATE", "1").replace(", h(0) = s", "").replace("-k * h", "-k * h + 0 * s"))
    t = np.linspace(0, 5, 20)
    np.savez("d.npz", s=[1.0, 2.0], t=t, h=np.outer([1, 2], np.exp(-t)))
    result = cli("train", "problem=p.yaml", "data.train=d.npz", "steps=5", "hydra.run.dir=run")
    assert result.exit_code == 1 and "Unverified: no error could be measured" in result.output
    assert files.read_metrics(Path("run"))["residual"] is not None


def test_cases_that_cannot_be_solved_are_counted_and_their_like_is_refused():
    write("p.yaml", DECAY.replace("RATE", "1") + "reference: gappy.py:solve")
    write("gappy.py", GAPPY_SOLVER.replace("LAST", "1.9"))
    assert "could not be solved" in train("run", "problem=p.yaml").metrics["verdict"]
    op = opnet.load("run")
    assert op.predict({"s": 1.5}, grid={"t": [1.0]})["h"] == pytest.approx(1.5 / np.e, rel=1e-4)
    with pytest.raises(Outside):
        op.predict({"s": 1.95})


def measurements(floor):
    random, t = np.random.default_rng(0), np.linspace(0, 5, 30)
    s = random.uniform(1, 2, 20)
    h = (s[:, None] - floor) * np.exp(-0.8 * t) + floor + 0.02 * random.normal(size=(20, 30))
    np.savez("d.npz", s=s, t=t, h=h)
    return ["problem=p.yaml", "data.train=d.npz"]


def test_no_constant_is_fitted_to_equations_that_cannot_explain_the_measurements():
    write("p.yaml", DECAY.replace("RATE", "{guess: 1}"))
    with pytest.raises(RunFailed, match="cannot explain the measured h"):
        train("wrong", *measurements(floor=0.1), "steps=300")
    assert train("right", *measurements(floor=0), "steps=300").metrics["constants"]["k"] == pytest.approx(
        0.8, rel=0.02
    )


@pytest.mark.parametrize(("rate", "explained"), [("0.8", True), ("0.7", False)])
def test_measurements_that_contradict_fixed_equations_are_reported_as_that(rate, explained):
    write("p.yaml", DECAY.replace("RATE", rate))
    assert ("cannot explain" not in train("run", *measurements(floor=0)).metrics["verdict"]) == explained


@pytest.mark.parametrize("name", ["cases.pt", "checkpoint.previous.pt", "figures"])
def test_a_run_does_not_start_in_a_folder_with_a_users_file_of_one_of_its_names(name, tmp_path):
    write(name, "mine")
    with pytest.raises(UserError, match="would write over it"):
        train(tmp_path, "problem=conduction")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


def test_a_refused_run_leaves_its_folder_free(tmp_path):
    with pytest.raises(UserError, match="features=identity"):
        train(tmp_path, "problem=conduction", "model=spectral", "features=identity")
    assert not list(tmp_path.iterdir())


def test_resuming_reads_large_data_again_only_if_it_has_not_changed(monkeypatch):
    monkeypatch.setattr(files, "MOST_STORED_BYTES", 0)
    train("run", *stored(u=lambda a: a * X), "model=deeponet", "steps=2")
    assert cli("resume", "run", "steps=3").exit_code == 0
    stored(u=lambda a: -a * X)
    result = cli("resume", "run", "steps=4")
    assert result.exit_code == 2 and "has changed" in result.output


def test_a_few_large_cases_in_a_wide_range_do_not_stall_the_steps():
    write(
        "p.yaml",
        DECAY.replace("RATE", "1")
        .replace("[1, 2]", "[1, 1000]")
        .replace("h(0) = s", "h(0) = 0")
        .replace("-k * h", "s * (1 + 2 * step(t - 2)) - k * h"),
    )
    assert train("run", "problem=p.yaml", "loss=hybrid").metrics["interpolation"] < 1e-4


def test_slow_solves_outlive_an_interruption(monkeypatch):
    write("p.yaml", DECAY.replace("RATE", "1") + "reference: counting.py:solve")
    write(
        "counting.py",
        GAPPY_SOLVER.replace("LAST", "9").replace(
            "    s =", "    print('asked for', len(inputs['s']))\n    s ="
        ),
    )
    monkeypatch.setattr("opnet.planning.supply.SLOW", 0)
    with mock.patch("opnet.runs.start.with_tests", side_effect=KeyboardInterrupt):
        first = cli("train", "problem=p.yaml", "data.cases=77", "steps=2", "hydra.run.dir=run")
    second = cli("resume", "run", "--trust")
    assert (first.exit_code, second.exit_code) == (1, 0)
    assert "asked for 77" in first.output and "asked for 77" not in second.output
    assert not list(Path("run").glob(".solved*"))


@pytest.mark.parametrize(("guess", "jumps"), [("2", False), ("1 - s", True)])
def test_the_verdict_names_where_a_guess_changes_branch(tmp_path, guess, jumps):
    """Both h = s and h = -s solve it."""
    (tmp_path / "p.yaml").write_text(
        "domain: {x: [0, 1]}\ninputs: {s: {range: [0.5, 1.7]}}\noutputs: [h]\n"
        f"equations: [h_x = 0, h(0)**2 = s**2]\nguess: {{h: {guess}}}"
    )
    verdict = train(tmp_path / "run", f"problem={tmp_path / 'p.yaml'}", "model=pod").metrics["verdict"]
    places = [float(own) for own in re.findall(r"s = ([\d.]+)", verdict)]
    assert places == pytest.approx([1.0] * jumps, abs=0.03)


def test_an_input_that_nothing_reads_is_named(tmp_path):
    (tmp_path / "p.yaml").write_text(DECAY.replace("RATE", "1").replace("h(0) = s", "h(0) = 1"))
    notes = train(tmp_path / "run", f"problem={tmp_path / 'p.yaml'}").metrics["notes"]
    assert "The input s is in no equation." in notes
