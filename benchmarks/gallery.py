"""Write docs/gallery.md, with a small picture and the problem file of each example.

    python -m benchmarks gallery [NAME ...] [--out runs]

A run that is already in the folder `--out`, as the benchmark `problems` leaves it, is not trained again.
With names, only those pictures are drawn anew. The page lists every example that has one.
"""

import argparse
import io
import tempfile
from itertools import takewhile
from pathlib import Path

import torch
from PIL import Image

from benchmarks import measure
from benchmarks.problems import EXAMPLES
from opnet.report.figures import portraits, sheet
from opnet.report.figures.staging import stage
from opnet.report.records import METRICS
from opnet.runs import folder as files
from opnet.runs.evaluation import cases_to_show
from opnet.runs.residuals import problem_of

DOCS = EXAMPLES.parent / "docs"
WIDTH, HEIGHT, COLOURS = 3.4, 2.2, 128
HEAD = """# Gallery

Each example is one problem file. Train it with no settings, as in
`opnet train problem=examples/footbridge.yaml`. A picture shows one output of the trained operator
for an unseen case. `python -m benchmarks gallery` draws this page.

| Picture | Problem |
|---|---|
"""


@torch.no_grad()
def picture(folder: Path) -> Image.Image:
    run = files.open_run(folder, trust=False)
    cases = cases_to_show(run, files.open_cases(folder))
    scene = stage(run.operator, run.signature, cases, files.read_metrics(folder), problem_of(run))
    view, page = scene.views[0][0], sheet.Sheet(WIDTH, HEIGHT)
    if scene.solids:
        solid = scene.solids[0]
        surface = next(iter(solid.surfaces.values()))
        colours = sheet.colour_scale([surface]).to_rgba(surface.values)
        axes = page.panel(0.7, 0.25, HEIGHT - 0.3, HEIGHT - 0.3)
        portraits.draw_surface(axes, surface, colours, solid.output, solid.coordinates)
    elif len(view.prediction.coords) == 2:
        axes = page.panel(0.7, 0.25, *sheet.map_size(view.prediction, WIDTH - 0.9, HEIGHT - 0.7))
        sheet.draw_map(axes, view.prediction, sheet.colour_scale([view.prediction]))
        sheet.frame_map(axes, view.prediction, view.output, leftmost=True)
    else:
        axes = page.panel(0.7, 0.25, WIDTH - 0.9, HEIGHT - 0.7)
        sheet.draw_curve(axes, view.prediction, sheet.BLUE, joined=True)
        axes.set(title=view.output, xlabel=next(iter(view.prediction.coords)))
    return Image.open(io.BytesIO(page.png())).quantize(COLOURS, dither=Image.Dither.NONE)


def row(file: Path) -> str:
    comments = takewhile(lambda line: line.startswith("#"), file.read_text(encoding="utf-8").splitlines())
    about = " ".join(line.lstrip("# ") for line in comments).replace("|", "\\|")
    link = f"[`{file.stem}`](../{file.relative_to(DOCS.parent).as_posix()})"
    return f"| ![{file.stem}](gallery/{file.stem}.png) | {link}<br>{about} |\n"


def main() -> None:
    examples = {
        file.stem: file for file in [*sorted(EXAMPLES.glob("*/*.yaml")), *sorted(EXAMPLES.glob("*.yaml"))]
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="only these examples")
    parser.add_argument("--out", type=Path, help="where the runs go; a temporary folder by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(examples):
        parser.error(f"there is no example {min(unknown)}")
    out = arguments.out or Path(tempfile.mkdtemp(prefix="opnet-gallery-"))
    (pictures := DOCS / "gallery").mkdir(exist_ok=True)
    for name in arguments.names or examples:
        if not ((folder := out / f"{name}-0") / METRICS).exists():
            measure.train([f"problem={examples[name]}"], folder)
        if (status := files.read_metrics(folder).get("status", "not finished")) == "finished":
            with sheet.style():
                picture(folder).save(pictures / f"{name}.png", optimize=True)
        print(f"{name}: {status}", flush=True)
    rows = [row(file) for name, file in examples.items() if (pictures / f"{name}.png").exists()]
    (DOCS / "gallery.md").write_text(HEAD + "".join(rows), encoding="utf-8")
