"""A sweep's table, spreadsheet and page."""

import csv
import itertools
import json
import math
import shutil
import subprocess
import sys

import pytest
import yaml
from PIL import Image

from opnet.errors import UserError
from opnet.files import LEDGER
from opnet.report.figures.charts import charts
from opnet.report.jobs import read_jobs, score
from opnet.report.report import report
from opnet.report.table import over_seeds, print_table

MARKUP = "<img src=x onerror=\"document.title='ran'\"> $\\bad$"


def write_job(folder, overrides, error=None, problem="string", **metrics):
    """A finished job if it has an `error` figure; otherwise one with only the metrics given."""
    (folder / "figures").mkdir(parents=True)
    equations = {"wave": "u_tt = u_xx", problem: {"eq": f"u = {problem}", "where": {"x": [0, 0.5]}}}
    config = {"problem": {"name": problem, "equations": equations}, "overrides": overrides}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    if isinstance(error, float):
        times = [0.05 * index for index in range(1, 11)]
        metrics = {
            "status": "finished",
            "problem": problem,
            "validation": error,
            "validation_kind": "error",
            "interpolation": 1.5 * error,
            "extrapolation": 0.01 / error**0.2,
            "train_seconds": 2.0,
            "record_end": 0.25,
            "by_time": {"t": times, "mean": [error * (1 + 20 * time**2) for time in times]},
            **metrics,
        }
        Image.new("RGB", (40, 30), "blue").save(folder / "figures" / "prediction.png")
    elif error:
        metrics = {"status": "failed", "error": error}
    if metrics:
        (folder / "metrics.json").write_text(json.dumps({"overrides": overrides, **metrics}))


@pytest.fixture
def sweep(tmp_path):
    for number, (p, weight, seed) in enumerate(itertools.product([8, 16, 128], [0, 10], [0, 1])):
        error = (1 + seed) * 0.8 / p / (1 + weight)
        write_job(
            tmp_path / str(number), ["loss=hybrid", f"p={p}", f"w_phys={weight}", f"seed={seed}"], error
        )
    write_job(tmp_path / "12", ["loss=hybrid", "p=4", "w_phys=0", "seed=0"], "The loss is not finite.")
    write_job(tmp_path / "13", ["loss=hybrid", "p=4", "w_phys=0", "seed=1"])
    plan = {"name": "14", "overrides": ["loss=hybrid", "p=4", "w_phys=10", "seed=0"]}
    (tmp_path / "sweep.json").write_text(json.dumps({"jobs": [plan]}))
    return tmp_path


def test_the_table_ranks_by_validation_and_shows_what_did_not_finish(sweep, capsys):
    print_table(sweep, read_jobs(sweep))
    printed = capsys.readouterr().out
    heading, *rows = (line.split() for line in printed.strip().splitlines()[:16])
    assert heading[:5] == ["job", "p", "w_phys", "seed", "validation"]
    assert rows[0][:5] == ["10", "128", "10", "0", "0.0568%"]
    errors = [float(row[4].rstrip("%")) for row in rows[:12]]
    assert errors == sorted(errors)
    assert [(row[0], row[-1]) for row in rows[12:]] == [
        ("12", "failed"),
        ("13", "unfinished"),
        ("14", "started"),
    ]
    assert "Job 12 failed: The loss is not finite." in printed


def test_seeds_are_averaged(sweep):
    heading, *rows = over_seeds(read_jobs(sweep))
    assert heading[:4] == ["p", "w_phys", "runs", "validation"]
    assert rows[-1][:4] == ["8", "0", "2", "15% +/- 7.07%"]


def test_a_job_ranked_by_its_residual_is_pointed_out(tmp_path, capsys):
    write_job(tmp_path / "0", ["loss=data"], 0.04)
    write_job(tmp_path / "1", ["loss=physics"], 1e-6, validation_kind="residual")
    print_table(tmp_path, read_jobs(tmp_path))
    assert [job.name for job in read_jobs(tmp_path)] == ["1", "0"]
    assert "only a guide" in capsys.readouterr().out


@pytest.mark.parametrize("released", [False, True])
def test_the_whole_domain_decides_in_the_table_over_seeds_and_in_a_search(released, tmp_path):
    best_first = [(1, 1e-4, 1e-4), (1e-9, 1e-6, 0.3), (0, 1e-8, 0.2), (0.0, 1e-7, 0.1)]
    for number, (seed, (weight, error, residual)) in enumerate(itertools.product([0, 1], best_first[::-1])):
        figures = {"settings": {"loss": "hybrid", "w_phys": weight}, "residual": residual}
        if not released:
            figures = {"whole_domain": weight > 0, "validation_residual": residual, "residual": 1 - residual}
        write_job(tmp_path / str(number), [f"w_phys={weight}", f"seed={seed}"], error, **figures)
    jobs, expected = read_jobs(tmp_path), ["1", "1e-09", "0", "0.0"]
    assert [job.value("w_phys") for job in jobs[::2]] == expected
    assert [row[0] for row in over_seeds(jobs)[1:]] == expected
    scores = [score(job.metrics) for job in jobs[::2]]
    assert scores == pytest.approx([2e-4, 0.300001, 1000 + 1e-8, 1000 + 1e-7], rel=1e-13)


def test_an_inaccurate_job_keeps_its_errors_and_figures_after_the_finished_ones(tmp_path, capsys):
    write_job(tmp_path / "0", ["p=2"], "It diverged.")
    write_job(tmp_path / "1", ["p=4"], 0.01, status="inaccurate", verdict="Inaccurate: v is 90% wrong.")
    write_job(tmp_path / "2", ["p=8"], 0.02)
    report(tmp_path)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:5]]
    assert [(row[2], row[-1]) for row in rows] == [("2%", "finished"), ("1%", "inaccurate"), ("-", "failed")]
    page = (tmp_path / "report.html").read_text()
    assert "<b>Inaccurate: v is 90% wrong.</b>" in page and page.count("<h3>Figures") == 2
    assert [score(job.metrics) for job in read_jobs(tmp_path)] == [0.02, 0.01, math.inf]


@pytest.mark.parametrize("name", ["results.csv", "report.html"])
@pytest.mark.parametrize("kind", ["file", "link", "edited"])
def test_a_report_replaces_nothing_of_the_users(name, kind, tmp_path):
    write_job(tmp_path / "run", [], 0.1)
    mine = tmp_path / "mine" if kind == "link" else tmp_path / "run" / name
    if kind == "edited":
        report(tmp_path / "run")
    if kind == "link":
        (tmp_path / "run" / name).symlink_to(mine)
    with mine.open("a") as file:
        file.write("job,status,notes\n")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=name):
        report(tmp_path / "run")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("ledger_kept", [True, False])
def test_a_report_replaces_an_earlier_one(ledger_kept, tmp_path):
    write_job(tmp_path, ["steps=20"], 0.1, constants={"k": 1.0})
    report(tmp_path)
    if not ledger_kept:
        (tmp_path / LEDGER).unlink()
    (tmp_path / "metrics.json").write_text(json.dumps({"status": "finished", "interpolation": 0.125}))
    report(tmp_path)
    assert "0.125" in (tmp_path / "results.csv").read_text()
    assert "12.5%" in (tmp_path / "report.html").read_text()


def test_the_table_needs_neither_torch_nor_matplotlib():
    script = "import sys, opnet.report.table; print({'torch', 'matplotlib'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_a_search_over_many_numbers_gets_a_chart_a_key_and_no_heat_map(tmp_path):
    for number in range(14):
        write_job(tmp_path / str(number), [f"optimizer.lr={1e-5 * 1.9**number}", f"p={number}"], 0.1 + number)
    captions = [caption for caption, _ in charts(read_jobs(tmp_path))]
    assert captions[:2] == ["Against optimizer.lr.", "Against p."]
    assert "Of 14 settings, 8 are shown" in captions[2]


def test_the_spreadsheet_keeps_numbers_exact_and_formulas_as_text(tmp_path):
    write_job(tmp_path / "0", ["data.train==1+1", "problem.constants.c=-1.5"], 1 / 3, constants={"k": 2.5})
    write_job(tmp_path / "1", ["data.train=@a", "problem.constants.c=-2+3"], "=SUM(A1)")
    report(tmp_path)
    with (tmp_path / "results.csv").open(newline="") as file:
        good, bad = csv.DictReader(file)
    assert (float(good["validation"]), good["problem.constants.c"], good["fitted k"]) == (
        1 / 3,
        "-1.5",
        "2.5",
    )
    assert good["data.train"] == "'=1+1"
    assert (bad["data.train"], bad["problem.constants.c"], bad["error"]) == ("'@a", "'-2+3", "'=SUM(A1)")


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(UserError, match="no run in"):
        report(tmp_path / "missing")


@pytest.mark.parametrize("error", [None, "It diverged."])
def test_a_run_without_results_is_reported_as_such(tmp_path, error):
    write_job(tmp_path, ["p=8"], error)
    report(tmp_path)
    assert f"status is: {'failed' if error else 'unfinished'}" in (tmp_path / "report.html").read_text()


def test_a_linked_figure_does_not_pull_another_file_into_the_page(tmp_path):
    write_job(tmp_path / "run", [], 0.1)
    (tmp_path / "private").write_text("private")
    (tmp_path / "run" / "figures" / "basis.png").symlink_to(tmp_path / "private")
    report(tmp_path / "run")
    assert (tmp_path / "run" / "report.html").read_text().count("<img") == 1


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("No Chromium on the PATH.")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def open_alone(browser, folder):
    """The folder's report, moved away from every other file."""
    report(folder)
    (folder / "elsewhere").mkdir()
    page = browser.new_page()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((folder / "report.html").rename(folder / "elsewhere" / "report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    return page


def test_a_sweeps_page_shows_its_table_and_charts_in_a_browser(browser, sweep):
    page = open_alone(browser, sweep)
    assert page.locator("table").first.locator("tbody tr").count() == 15
    captions = page.locator("body > figure > figcaption").all_inner_texts()
    expected = ["Against p", "Against w_phys", "p by w_phys", "The mean error against time"]
    assert [caption.split(".")[0] for caption in captions] == expected
    assert page.get_by_text("u_tt = u_xx").first.is_visible()


def test_no_number_is_broken_on_a_phone(browser, tmp_path):
    write_job(tmp_path, [], 3e-7, notes=[" ".join(f"{n}.5e-05%" for n in range(60))])
    page = open_alone(browser, tmp_path)
    page.set_viewport_size({"width": 330, "height": 600})
    lines_taken = """() => {
        const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
        while (texts.nextNode()) for (const number of texts.currentNode.data.matchAll(/[\\d.]+e-\\d+%/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, number.index);
            range.setEnd(texts.currentNode, number.index + number[0].length);
            found.push(range.getClientRects().length);
        }
        return found;
    }"""
    assert page.evaluate(lines_taken) == [1] * 61
    assert page.evaluate("document.documentElement.scrollWidth") <= 330


def test_users_words_stay_text_in_a_browser(browser, tmp_path):
    for number, name in enumerate([MARKUP, "plain"]):
        write_job(
            tmp_path / str(number),
            [f"problem={name}"],
            0.1 + number,
            name,
            notes=[name],
            settings={name: name},
        )
    page = open_alone(browser, tmp_path)
    assert page.title() == f"{MARKUP}, plain: opnet report"
    assert page.locator("img[src=x]").count() == 0
    assert f"u = {MARKUP}" in page.inner_text("body")
