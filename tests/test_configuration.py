"""From overrides to settings: what is accepted, and what a mistake is told."""

import shutil

import hydra
import pytest

from opnet.config.compose import compose
from opnet.config.options import CONF, GROUPS, listing, purpose
from opnet.errors import UserError

ROD = """\
domain: {x: [0, 1]}
constants: {k: 1e-3}
outputs: [T]
equations: {balance: k * T_xx = -1, left: T(0) = 0, right: T(1) = 0}
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def test_values_take_their_types_and_new_names_need_no_plus():
    config = compose(
        [
            *("steps=1e3", "w_phys=2", "p=auto", "loss=hybrid", "loss.weights.shape=0", "optimizer=adam"),
            *("optimizer.options.eps=1e-9", "features.options.rate=2", "problem.constants.c={guess:1}"),
            *("data.inputs=[X.0]", "data.outputs=[T (K), θ]", "data.seed=${seed}", "seed=7"),
        ]
    )
    assert (repr(config["steps"]), repr(config["w_phys"]), config["p"]) == ("1000", "2.0", None)
    assert (config["loss"]["name"], config["loss"]["weights"]) == ("hybrid", {"shape": 0})
    assert (config["optimizer"]["options"]["eps"], config["features"]["options"]) == (1e-9, {"rate": 2})
    assert config["problem"]["constants"]["c"] == {"guess": 1}
    assert (config["data"]["inputs"], config["data"]["outputs"]) == (["X.0"], ["T (K)", "θ"])
    assert config["data"]["seed"] == 7
    assert "hydra" not in config


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("stpes=3", "Did you mean 'steps'"),
        ("+stpes=3", "Did you mean 'steps'"),
        ("lr=1", "Did you mean 'optimizer.lr'"),
        ("optimzer.lr=1", "Did you mean 'optimizer.lr'"),
        ("optimizer=sopa", "Did you mean 'soap'"),
        ("problem=wav", "Did you mean 'wave'"),
        ("dtype=float46", "Unknown dtype"),
        ("problem.constants.cc=1", "Did you mean 'c'"),
        ("problem.equations.lfet=0", "Did you mean 'left'"),
        ("hydra.rn.dir=x", "hydra.rn.dir"),
        ("p=abc", "whole number"),
        ("p=2.5", "whole number"),
        ("p=true", "whole number"),
        ("p=0", "between 1 and"),
        ("w_phys=nan", "between 0 and"),
        ("loss.weights.shape=-1", "between 0 and"),
        ("device=gpu", "cuda"),
        ("p=1,2", "-m"),
        ("p=[1", "bracket"),
        ("p=${missing}", "missing"),
        ("rod.yaml", "problem=rod.yaml"),
        ("problem=rod.yaml", "Cannot read the problem file rod.yaml"),
        ("optimizer.name=adam", "optimizer=adam"),
    ],
)
def test_a_mistake_is_named_in_a_few_lines(override, told):
    with pytest.raises(UserError, match=told) as refusal:
        compose([override])
    assert len(str(refusal.value).splitlines()) <= 4
    assert " +" not in str(refusal.value)


@pytest.mark.parametrize("name", ["my rod (2)", "a,b", "it's=θ", "wave"])
def test_paths_are_taken_as_typed(name, tmp_path):
    write(tmp_path / f"{name}.yaml", ROD)
    write(tmp_path / f"{name}.npz", "")
    config = compose([f"problem={name}.yaml", f"data.train={name}.npz"])
    assert (config["problem"]["name"], config["problem"]["folder"]) == (name, str(tmp_path))
    assert config["problem"]["constants"] == {"k": 0.001}
    assert config["data"]["train"] == str(tmp_path / f"{name}.npz")


def test_numbers_are_decimal_in_problems_options_and_overrides(tmp_path):
    numbers = "{a: 010, b: -09, c: 1:30, d: 1:30.5, e: 010.5, f: 1e3, g: 1_000, h: 0x10, i: -.inf, j: 2.}"
    expected = [10, -9, "1:30", "1:30.5", 10.5, 1000.0, 1000, 16, float("-inf"), 2.0]
    write(tmp_path / "rod.yaml", f"constants: {numbers}")
    write(tmp_path / "mine/optimizer/odd.yaml", f"name: odd\noptions: {numbers}")
    write(tmp_path / "mine/experiment/e.yaml", "# @package _global_\nsteps: 010\nloss: {scaled: no}")
    config = compose(["problem=rod.yaml", "optimizer=odd", "experiment=e", "features.options.t=1:30"], "mine")
    for found in (config["problem"]["constants"], config["optimizer"]["options"]):
        assert list(map(repr, found.values())) == list(map(repr, expected))
    assert (config["steps"], config["loss"]["scaled"], config["features"]["options"]["t"]) == (
        10,
        False,
        "1:30",
    )
    with pytest.raises(UserError, match="whole number, but is '010'"):
        compose(["steps=010"])


def test_a_hydra_application_that_calls_opnet_keeps_its_own_configuration(tmp_path):
    write(tmp_path / "app/config.yaml", "defaults: [problem: mine, _self_]")
    write(tmp_path / "app/problem/mine.yaml", "size: 3")
    for _ in range(2):
        with hydra.initialize_config_dir(str(tmp_path / "app"), version_base="1.3"):
            assert compose(["problem=heat"], "app")["problem"]["name"] == "heat"
            assert hydra.compose("config").problem.size == 3


def test_a_problem_file_stays_text(tmp_path):
    texts = ["${oc.env:HOME}", "${", r"\${seed}", "???"]
    write(
        tmp_path / "rod.yaml", "outputs: [NO, on]\nequations:\n" + "".join(f"- '{text}'\n" for text in texts)
    )
    problem = compose(["problem=rod.yaml"])["problem"]
    assert (problem["outputs"], problem["equations"]) == (["NO", "on"], texts)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("equations:\n  end: T(0) = 0\n  end: T(1) = 0\n", "'end' is given twice"),
        ("domain: {x: [0, 1}\n", "line 1"),
        ("", "must hold the keys"),
        ("outputs: !!python/object/apply:os.mkdir [ran]\n", "not valid YAML"),
        ("outputs: &loop [*loop]\n", "nested too deeply"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "more than"),
    ],
    ids=["duplicate", "unclosed", "empty", "python", "endless", "huge"],
)
def test_a_bad_problem_file_is_refused(text, told, tmp_path):
    write(tmp_path / "rod.yaml", text)
    with pytest.raises(UserError, match=told):
        compose(["problem=rod.yaml"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("override", "kept"),
    [
        ("problem.constants.c=1.37", True),
        ("problem.domain.t=[0,1]", True),
        ("problem.domain.x=[0,2]", False),
        ("problem.equations.wave=u_tt = u_xx - u_t", False),
        ("~problem.equations.shape", False),
        ("problem.outputs=[u,v]", False),
    ],
)
def test_a_built_in_reference_goes_when_it_no_longer_fits(override, kept):
    assert ("reference" in compose(["problem=wave", override])["problem"]) == kept


def test_a_users_own_reference_stays(tmp_path):
    write(tmp_path / "rod.yaml", ROD + "reference: solver.py:solve\n")
    assert (
        compose(["problem=rod.yaml", "problem.domain.x=[0,2]"])["problem"]["reference"] == "solver.py:solve"
    )


def test_the_users_options_come_before_built_in_ones(tmp_path):
    write(tmp_path / "mine/problem/wave.yaml", ROD)
    write(tmp_path / "mine/loss/data.yaml", "name: data\nw_data: 3\n")
    shutil.copy(CONF / "problem/heat.yaml", tmp_path / "mine/problem/slab.yaml")
    config = compose(["loss=data"], "mine")
    assert (config["problem"]["outputs"], config["loss"]["w_data"]) == (["T"], 3)
    assert compose(["problem=slab"], "mine")["problem"]["folder"] == str(tmp_path / "mine/problem")
    assert "folder" not in compose(["problem=heat"], "mine")["problem"]


def test_an_option_is_read_as_an_editor_saved_it_or_as_it_was_copied_from_a_page(tmp_path):
    (tmp_path / "experiment").mkdir()
    for text, encoding in [
        ("# @package _global_\n# 20 °C\np: 7\n", "utf-16"),
        ("```yaml\n# @package _global_\np: 7\n```\n", "utf-8"),
    ]:
        (tmp_path / "experiment/mine.yaml").write_text(text, encoding=encoding)
        assert compose(["experiment=mine"], str(tmp_path))["p"] == 7


def test_what_is_typed_wins_over_an_experiment(tmp_path):
    write(tmp_path / "rod.yaml", ROD)
    write(
        tmp_path / "mine/experiment/slow.yaml",
        "# @package _global_\ndefaults:\n- override /problem: heat\n- override /optimizer: adam\n"
        "steps: 9\np: 5\ndata: {cases: 3}\n",
    )
    preset = compose(["+experiment=slow"], "mine")
    assert (preset["problem"]["name"], preset["optimizer"]["name"], preset["steps"]) == ("heat", "adam", 9)
    typed = compose(["steps=2", "optimizer=soap", "problem=rod.yaml", "experiment=slow"], "mine")
    assert (typed["problem"]["name"], typed["steps"], typed["p"], typed["data"]["cases"]) == ("rod", 2, 5, 3)
    assert typed["optimizer"] == compose(["optimizer=soap"])["optimizer"]


def test_every_option_is_listed_with_its_purpose():
    lines = listing().splitlines()
    for file in (file for group in GROUPS for file in (CONF / group).glob("*.yaml")):
        assert purpose(file), file
        assert any(line.split()[:1] == [file.stem] and line.endswith(purpose(file)) for line in lines)
