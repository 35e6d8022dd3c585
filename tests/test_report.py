"""A sweep's table, spreadsheet and page."""

import csv
import itertools
import json
import shutil
import subprocess
import sys

import pytest
import yaml
from PIL import Image

from opnet.errors import UserError
from opnet.report.figures.charts import charts
from opnet.report.report import report
from opnet.report.sweep import read_outcomes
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
    print_table(sweep, read_outcomes(sweep))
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
    heading, *rows = over_seeds(read_outcomes(sweep))
    assert heading[:4] == ["p", "w_phys", "runs", "validation"]
    assert rows[-1][:4] == ["8", "0", "2", "15% +/- 7.07%"]


def test_errors_and_residuals_are_not_ranked_together(tmp_path, capsys):
    write_job(tmp_path / "0", ["loss=physics"], 1e-6, validation_kind="residual")
    write_job(tmp_path / "1", ["loss=data"], 0.5)
    print_table(tmp_path, read_outcomes(tmp_path))
    assert [job.name for job in read_outcomes(tmp_path)] == ["1", "0"]
    assert "do not compare" in capsys.readouterr().out


def test_the_table_needs_neither_torch_nor_matplotlib():
    script = "import sys, opnet.report.table; print({'torch', 'matplotlib'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_a_search_over_many_numbers_gets_a_chart_a_key_and_no_heat_map(tmp_path):
    for number in range(14):
        write_job(tmp_path / str(number), [f"optimizer.lr={1e-5 * 1.9**number}", f"p={number}"], 0.1 + number)
    captions = [caption for caption, _ in charts(read_outcomes(tmp_path))]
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
