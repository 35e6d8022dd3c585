"""The figures show the right numbers for every layout of data, and never cost a run."""

import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from opnet.data.cases import Observations, Signature
from opnet.fields import Points
from opnet.model.operator import Operator, Trunk
from opnet.model.part import Part
from opnet.report.board import Board
from opnet.report.figures import stills
from opnet.report.figures.sheet import Sheet
from opnet.report.figures.staging import stage
from opnet.report.figures.worker import figure_worker
from opnet.report.metrics import answer, errors

MODES = 8


class Passing(Part):
    def __init__(self):
        super().__init__()

    def forward(self, values):
        return values["a"] if isinstance(values, dict) else values


class Waves(Trunk):
    """Standing waves: a sine along each coordinate but the last of several, and a cosine along that."""

    size = MODES

    def __init__(self, fixed_basis):
        super().__init__()
        self.fixed_basis = fixed_basis

    def forward(self, coefficients, points, orders):
        total = 0
        for k, weights in enumerate(coefficients.T, start=1):
            term = weights.view(-1, *[1] * len(points.shape))
            for axis in range(len(points.coords)):
                wave = torch.cos if 0 < axis == len(points.coords) - 1 else torch.sin
                term = term * wave(k * torch.pi * points.along(axis))
            total = total + term
        return [total]


def example(names, layout="grid", cases=30, outputs=("u",), missing=0.0, fixed_basis=True, rank=MODES):
    """An operator, and a truth that it misses by 0.1% in the first case, 0.2% in the second and so on."""
    torch.manual_seed(0)
    trunks = {name: Waves(fixed_basis) for name in outputs}
    operator = Operator(
        Passing(), Passing(), trunks, dict.fromkeys(outputs, 0.0), dict.fromkeys(outputs, 1.0)
    )
    decay = torch.arange(1, MODES + 1) ** -2.0 * (torch.arange(MODES) < rank)
    inputs = {"a": torch.randn(cases, MODES * len(outputs)) * decay.repeat(len(outputs))}
    if layout == "grid":
        lengths = {0: [], 1: [80], 2: [128, 100], 3: [24, 20, 16], 4: [12, 10, 8, 6]}[len(names)]
        points = Points(tuple(torch.linspace(0, 1, length) for length in lengths), grid=True)
    else:
        shape = (1, 1500) if layout == "mesh" else (cases, 200)
        coords = [torch.rand(shape) for _ in names]
        if layout == "mesh" and names[-1] == "t":
            coords = [axis[:, :300].repeat(1, 5) for axis in coords[:-1]]
            coords.append(torch.linspace(0, 1, 5).repeat_interleave(300)[None])
        points = Points(tuple(coords), grid=False)
    misses = 1 - 0.001 * torch.arange(1, cases + 1).view(-1, *[1] * len(points.shape))
    values = {
        name: (found / misses).masked_fill(torch.rand(found.shape) < missing, torch.nan)
        for name, found in answer(operator, inputs, points).items()
    }
    signature = Signature({name: [0.0, 1.0] for name in names}, {"a": {}}, list(outputs))
    observations = Observations(inputs, points, values)
    metrics = {**errors(operator, signature, observations, 0.5), "record_end": 0.5, "steps": 7}
    return operator, signature, observations, metrics


LAYOUTS = {
    "no coordinates": {"names": "", "outputs": ("peak $\\frac$", "<b>mass</b>")},
    "no coordinates or truth": {"names": "", "missing": 1},
    "line": {"names": "x", "cases": 1},
    "ode system": {"names": "t", "outputs": ("prey", "_predator$")},
    "readings on a line": {"names": "x", "layout": "own", "missing": 0.8},
    "string": {"names": "xt"},
    "string with gaps": {"names": "xt", "missing": 0.3},
    "string without truth": {"names": "xt", "missing": 1, "fixed_basis": False},
    "readings of a string": {"names": "xt", "layout": "own", "missing": 0.2},
    "mesh": {"names": "xy", "layout": "mesh", "outputs": ("u", "v", "p")},
    "mesh in time": {"names": "xyt", "layout": "mesh"},
    "cloud": {"names": "xyz", "layout": "own"},
    "four coordinates": {"names": "xyzt"},
}


def paint(folder, *subject):
    with Board(folder) as board:
        figure_worker.paint(folder, board, *subject)
    return {path.name for path in folder.glob("figures/*")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gets_the_figures_that_apply_as_files_and_on_the_board(layout, tmp_path, capsys):
    options = LAYOUTS[layout]
    expected = {"prediction.png"} | ({"basis.png"} if options["names"] else set())
    if "t" in options["names"]:
        expected |= {"animation.gif"} | (set() if options.get("missing") == 1 else {"error_by_time.png"})

    assert paint(tmp_path, *example(**options)) == expected, capsys.readouterr().err

    board = EventAccumulator(str(tmp_path)).Reload()
    for name in expected:
        (shown,) = board.Images(f"figures/{name[:-4]}")
        assert shown.encoded_image_string == (tmp_path / "figures" / name).read_bytes()
        with Image.open(tmp_path / "figures" / name) as image:
            assert name.endswith(".png") or image.n_frames >= 5


def test_the_median_and_the_worst_case_are_shown_with_their_errors():
    ((median, worst),) = stage(*example("xt", cases=9)).views
    assert median.caption == "median case (no. 4), overall error 0.5%"
    assert worst.caption == "worst of 9 (no. 8), overall error 0.9%"
    np.testing.assert_allclose(worst.error.values, worst.prediction.values - worst.truth.values, atol=1e-12)


@pytest.mark.parametrize("names", ["", "x", "xt"])
def test_long_headings_stay_apart_and_on_the_sheet(names, monkeypatch):
    monkeypatch.setattr(Sheet, "png", lambda sheet: sheet.figure)
    outputs = ("Deflection (mm)", "VON MISES STRESS AT THE ROOT OF THE WEB (MPA)")
    figure = stills.prediction(stage(*example(names, outputs=outputs)).views, None)
    boxes = [text.get_window_extent() for text in figure.texts if text.get_weight() == "bold"]
    assert len(boxes) >= 2
    for box in boxes:
        assert box.count_overlaps(boxes) == 1 and figure.bbox.contains(box.x1, box.y1)


def test_singular_values_count_only_the_basis_functions_that_the_inputs_use():
    (spectrum,) = stage(*example("xt", rank=3)).spectra
    assert spectrum.p == MODES
    assert (spectrum.learned > 1e-5 * spectrum.learned[0]).sum() == len(spectrum.modes) == 3
    np.testing.assert_allclose(spectrum.learned[:3], spectrum.truth[:3], rtol=0.03)


def test_a_single_case_has_a_singular_value_for_each_term():
    subject = example("x", cases=1)
    (spectrum,) = stage(*subject).spectra
    sizes = subject[2].inputs["a"][0].abs().sort(descending=True).values
    np.testing.assert_allclose(spectrum.learned / spectrum.learned[0], sizes / sizes[0], rtol=1e-3)


def test_each_frame_holds_the_answer_at_its_time():
    operator, signature, cases, metrics = example("xt", cases=1)
    frames = stage(operator, signature, cases, metrics).frames
    whole = answer(operator, cases.inputs, cases.points)["u"][0]
    assert [frames[0.0][0].caption, frames[1.0][0].caption] == ["t = 0", "t = 1"]
    np.testing.assert_allclose(frames[1.0][0].prediction.values, whole[:, -1])


def test_a_failure_is_reported_and_the_next_job_still_gets_its_figures(tmp_path, capsys):
    operator, signature, cases, metrics = example("x")
    assert paint(tmp_path, operator, signature, cases, {"by_time": {"t": [0]}}) == {
        "prediction.png",
        "basis.png",
    }
    assert "Could not draw error_by_time.png" in capsys.readouterr().err

    (tmp_path / "next").mkdir()
    figure_worker.worker.kill()
    figure_worker.worker.wait()
    assert "prediction.png" in paint(tmp_path / "next", operator, signature, cases, metrics)


@pytest.mark.parametrize("name", ["figures", "figures/prediction.png", "events.out.tfevents.1.opnet"])
def test_nothing_is_written_through_a_link(name, tmp_path):
    mine, run = tmp_path / "mine/prediction.png", tmp_path / "run"
    for folder in (mine.parent, (run / name).parent):
        folder.mkdir(parents=True)
    mine.write_text("mine")
    (run / name).symlink_to(mine.parent if name == "figures" else mine)
    paint(run, *example(""))
    assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "mine"


def test_the_worst_of_many_outputs_is_drawn():
    *subject, metrics = example("x", outputs=tuple("abcdef"))
    scene = stage(*subject, metrics | {"worst_output": "f"})
    assert [views[0].output for views in scene.views] == [one.output for one in scene.spectra] == list("abcf")


def test_jobs_of_one_process_share_a_worker(tmp_path):
    figure_worker.start()
    worker = figure_worker.worker
    paint(tmp_path, *example(""))
    assert figure_worker.worker is worker and worker.poll() is None


def test_the_worker_starts_without_torch_and_ends_when_its_job_is_killed():
    script = (
        "import sys; from opnet.report.figures.worker import figure_worker as w; w.start();"
        "print(w.worker.pid, 'torch' in sys.modules, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as job:
        pid, has_torch = job.stdout.readline().split()
        worker = psutil.Process(int(pid))
        job.kill()
    assert has_torch == b"False"
    for _ in range(600):
        if not psutil.wait_procs([worker], timeout=0.1)[1] or worker.status() == psutil.STATUS_ZOMBIE:
            return
    pytest.fail("The worker outlived its job.")
