"""The progress lines, the summary and the TensorBoard events."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data
from werkzeug.test import Client

from opnet.report.board import Board
from opnet.report.progress import ProgressDisplay
from opnet.report.summary import payback, print_summary
from opnet.report.wording import duration, percent

ONE_PIXEL = b"P5 1 1 255 \x00"


@pytest.mark.parametrize(
    ("fraction", "text"),
    [
        (None, "not measured"),
        (0, "0%"),
        (8.123e-5, "0.00812%"),
        (0.245, "24.5%"),
        (11.3, "1,130%"),
        (2e-11, "2.0e-09%"),
    ],
)
def test_percentages(fraction, text):
    assert percent(fraction) == text


def test_durations_change_unit_before_they_get_long():
    assert list(map(duration, [2e-5, 0.9999, 90, 600, 9000])) == ["20 us", "1 s", "90 s", "10 min", "2.5 h"]


@pytest.mark.parametrize("start", [0, 1000])
def test_progress_is_ten_plain_lines_off_a_terminal(start, capsys):
    with ProgressDisplay(2000, start) as display:
        for step in range(start + 20, 2001, 20):
            display.update(step, {"total": 1 / step})
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 10
    assert lines[0].endswith("left)")
    assert lines[-1].startswith("step 2,000/2,000  total 5.00e-04")


def test_progress_is_a_bar_on_a_terminal_and_shows_names_as_they_are(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr("multiprocessing.parent_process", lambda: None)
    monkeypatch.setenv("TERM", "xterm")
    with ProgressDisplay(100) as display:
        display.update(50, {"[/bold]": 0.25})
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("━", "50/100", "left", "[/bold] 2.50e-01"))


def summary(capsys, folder, **metrics):
    print_summary(folder, metrics)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_the_summary_gives_the_errors_and_a_command_that_a_shell_reads_back(tmp_path, capsys):
    folder = tmp_path / "it's a $(run)"
    curve = {"t": [0.1, 0.2, 0.3], "mean": [0.01, 0.02, 0.5], "median": [0.01, 0.01, 0.4]}
    lines = summary(
        capsys,
        folder,
        interpolation=1e-4,
        record_end=0.25,
        by_time=curve,
        constants={"c": 1.37},
        notes=["A note."],
        physical={"T": {"range": [280.5, 300], "rms_error": 0.25, "max_error": None}},
    )
    expected = [
        "Interpolation error 0.01%",
        "Error beyond the record not measured",
        "RMS error of T 0.25 largest inf, where T ranges from 280.5 to 300",
        "Fitted c 1.37",
        "A note.",
    ]
    assert {*expected, "t 0.1 0.2 | 0.3", "mean 1% 2% | 50%"} <= set(lines)
    _, program, *arguments = shlex.split(lines[-1])
    assert shutil.which(program) and Path(program).is_absolute()
    assert arguments == ["--logdir", str(folder)]


@pytest.mark.parametrize(("centered", "shown"), [(0.012, False), (0.3, True)])
def test_the_centered_error_is_shown_where_an_offset_flatters(centered, shown, tmp_path, capsys):
    lines = summary(capsys, tmp_path, interpolation=0.01, centered=centered)
    assert any(line.startswith("Centered error") for line in lines) == shown


@pytest.mark.parametrize(
    ("solver", "told"),
    [(0.51, "after about 20 queries"), (0.03, "never"), (0.002, "under 10 ms"), (None, "")],
)
def test_payback_claims_no_more_than_one_timing_can_show(solver, told):
    times = {"train_seconds": 10, "solver_seconds": solver, "query_seconds": 0.01}
    said = "".join(payback(times | {"status": "finished"}))
    assert told in said and bool(said) == bool(told)
    assert payback(times | {"status": "inaccurate"}) == []


@pytest.mark.parametrize("released", [False, True])
def test_the_summary_opens_with_the_verdict_and_shows_the_worst_of_many_outputs(released, tmp_path, capsys):
    errors = dict(zip("abcdefg", [0.01] * 5 + [0.9, 0.01], strict=True))
    metrics = {"physical": {n: {"range": [0, 1], "rms_error": e, "max_error": 1} for n, e in errors.items()}}
    if not released:
        outputs = {
            name: {"interpolation": e / 2, "extrapolation": None, "centered": e} for name, e in errors.items()
        }
        metrics |= {"verdict": "Inaccurate: f is wrong.", "worst_output": "f", "outputs": outputs}
    lines = summary(capsys, tmp_path, status="finished" if released else "inaccurate", **metrics)
    assert lines[1] == ("Finished." if released else "Inaccurate: f is wrong.")
    assert [line.split()[3] for line in lines if line.startswith("RMS")] == list("abcf")
    assert released or "Worst output, f 90% its centered error" in lines


def logged(folder):
    paths = sorted(folder.rglob("*tfevents*"))
    events = (event for path in paths for event in LegacyEventFileLoader(str(path)).Load())
    return [(event.step, value) for event in events for value in event.summary.value]


def run(board, steps):
    for step in steps:
        board.scalars(step, {"loss/total": 1 / step, "error/extrapolation": None})
    board.hparams(
        {"p": 8, "loss": "data", "times": [1, 2], "unset": None},
        {"steps": step, "residual": 0.5, "overrides": ["problem.constants.c=1.5"]},
    )
    board.image(step, "figures/basis", ONE_PIXEL)


def test_a_run_has_one_row_of_hparams_and_its_final_figures(tmp_path):
    with Board(tmp_path) as board:
        run(board, [1])
    values = {value.tag: value for _, value in logged(tmp_path)}
    row = parse_session_start_info_plugin_data(values[SESSION_START_INFO_TAG].metadata.plugin_data.content)
    assert (row.hparams["p"].number_value, row.hparams["times"].string_value) == (8, "[1, 2]")
    assert row.hparams["problem.constants.c"].number_value == 1.5
    assert values["final/residual"].simple_value == 0.5
    assert "error/extrapolation" not in values


@pytest.mark.parametrize(("logdir", "rows"), [("a/x/run", 1), (".", 2)])
def test_tensorboard_gives_each_run_a_row_with_metrics(logdir, rows, tmp_path):
    for folder in (tmp_path / "a/x/run", tmp_path / "b/x/run"):
        folder.mkdir(parents=True)
        with Board(folder) as board:
            run(board, [1])
    reader = EventMultiplexer().AddRunsFromDirectory(str(tmp_path / logdir)).Reload()
    context = TBContext(data_provider=MultiplexerDataProvider(reader, str(tmp_path / logdir)))
    client = Client(HParamsPlugin(context).get_plugin_apps()["/session_groups"])
    answer = client.post(json={"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9}).json
    found = [
        {one["name"]["tag"]: one["value"] for one in row["metricValues"]} for row in answer["sessionGroups"]
    ]
    assert [row["final/residual"] for row in found] == [0.5] * rows


def test_final_errors_follow_the_candidates_and_can_be_read_however_small(tmp_path):
    with Board(tmp_path) as board:
        for step, error in enumerate([0.1, 1e-7, 0.01]):
            board.scalars(step, {"error/validation": error})
        board.hparams({}, {"steps": 0, "validation": 1e-7, "interpolation": 4.5e-7})
    points = [(step, value.simple_value) for step, value in logged(tmp_path) if "log10_error/v" in value.tag]
    assert sorted(set(points)) == [(0, -1), (1, -7), (2, -2), (3, -7)]
    (text,) = (value.tensor.string_val[0] for _, value in logged(tmp_path) if value.tag == "summary")
    assert b"Interpolation error  4.5e-05%" in text


@pytest.mark.parametrize("resume_step", [3, 5])
@pytest.mark.parametrize("torn_bytes", [0, 1, 30, 200])
def test_a_resumed_run_logs_what_an_unbroken_one_does(tmp_path, resume_step, torn_bytes):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    for folder, last in ((whole, 8), (broken, 5)):
        folder.mkdir()
        with Board(folder) as board:
            run(board, range(1, last + 1))
    (path,) = broken.glob("*tfevents*")
    path.write_bytes(path.read_bytes()[: path.stat().st_size - torn_bytes])

    with Board(broken, resume_step) as board:
        run(board, range(resume_step, 9))

    expected, found = (
        [(step, value.tag, value.simple_value) for step, value in logged(f)] for f in (whole, broken)
    )
    assert found == expected
