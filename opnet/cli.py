"""The commands. Each imports its work when it is called, so that `opnet --help` answers at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from opnet.launch.process import command

app = typer.Typer(
    help="Train DeepONets from equations, data or both, and use them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

FOR_HYDRA = {"ignore_unknown_options": True}
Overrides = Annotated[
    list[str] | None,
    Argument(help="Settings such as problem=heat or p=32, and Hydra's flags."),
]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
RunOrSweep = Annotated[Path, Argument(metavar="RUN_OR_SWEEP", help="A run's folder, or a sweep's.")]
Grid = Annotated[list[str] | None, Option(help="One axis: x=0:1:101 or t=0.3,0.4. Repeat it.")]
PointsFile = Annotated[Path | None, Option(help="A file of points, in place of a grid.")]
Field = Annotated[list[str] | None, Option(help="An output or a derivative, as u_xx. Repeat it.")]
AllowOutside = Annotated[bool, Option("--allow-outside", help="Answer beyond the training.")]
Trust = Annotated[bool, Option("--trust", help="Let the run import code from outside opnet.")]


@app.callback(invoke_without_command=True)
def complete(query: Annotated[str | None, Option("-sc", hidden=True)] = None) -> None:
    # The script that `opnet train -sc install=bash` prints asks the bare program for completions.
    if query:
        from opnet.launch import arguments

        arguments.complete(query)


@app.command(context_settings=FOR_HYDRA)
def train(overrides: Overrides = None) -> None:
    """Train an operator, or with -m sweep over settings.

    \b
    opnet train problem=wave loss=hybrid
    opnet train problem=rod.yaml
    opnet train problem=dataset data.train=runs.npz data.inputs=[F] data.outputs=[U]
    opnet train -m problem=wave p=16,32 w_phys=1,10

    `opnet list` shows the options, --cfg job every setting, and --hydra-help Hydra's flags.
    """
    with command():
        from opnet.launch import arguments

        arguments.train(overrides or [])


@app.command(context_settings=FOR_HYDRA)
def check(
    overrides: Overrides = None,
    picture: Annotated[Path | None, Option(help="A .png file for the conditions on the mesh.")] = None,
) -> None:
    """Show what a run would do, and train nothing."""
    with command():
        from opnet.launch import arguments

        arguments.check(overrides or [], picture)


@app.command("list")
def list_options() -> None:
    """Show the groups and their options."""
    with command():
        from opnet.config.options import listing

        print(listing())


@app.command()
def predict(
    run: RunFolder,
    output: Annotated[Path, Option("--output", "-o", help="The .npz, .csv or .vtu file to write.")],
    inputs: Annotated[
        Path | None,
        Argument(metavar="INPUTS", help="New inputs, in any data format. A run without inputs needs none."),
    ] = None,
    grid: Grid = None,
    points: PointsFile = None,
    field: Field = None,
    tolerance: Annotated[
        float | None, Option(help="Correct the answers with the equations, to this error.")
    ] = None,
    error: Annotated[bool, Option(help="Estimate each answer's error.")] = True,
    allow_outside: AllowOutside = False,
    trust: Trust = False,
) -> None:
    """Answer for new inputs."""
    with command():
        from opnet.runs import commands

        commands.predict(run, inputs, output, grid, points, field, allow_outside, trust, tolerance, error)


@app.command()
def solve(
    words: Annotated[
        list[str],
        Argument(metavar="problem=FILE [INPUTS]", help="Settings, and a file of inputs if there are any."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The .npz or .csv file to write.")],
    grid: Grid = None,
    points: PointsFile = None,
    field: Field = None,
) -> None:
    """Solve with the classical solver, and train nothing."""
    with command():
        from opnet.runs import commands

        commands.solve(words, output, grid, points, field)


@app.command()
def evaluate(
    run: RunFolder,
    data: Annotated[Path | None, Option(help="Solved cases to use in place of the run's own.")] = None,
    trust: Trust = False,
) -> None:
    """Show a run's errors and residuals."""
    with command():
        from opnet.runs import commands

        commands.evaluate(run, data, trust)


@app.command(context_settings=FOR_HYDRA)
def resume(
    folder: RunOrSweep,
    steps: Annotated[list[str] | None, Argument(metavar="steps=N", help="A new total of steps.")] = None,
    trust: Trust = False,
) -> None:
    """Carry on from the last checkpoint."""
    with command():
        from opnet.launch.resume import resume

        resume(folder, steps or [], trust)


@app.command()
def report(folder: RunOrSweep) -> None:
    """Print the results, and write report.html."""
    with command():
        from opnet.report.report import report

        report(folder)


@app.command()
def export(
    run: RunFolder,
    output: Annotated[Path, Option("--output", "-o", help="The .onnx or .pt2 file to write.")],
    allow_outside: AllowOutside = False,
    trust: Trust = False,
) -> None:
    """Write the operator for use without opnet."""
    with command():
        from opnet.runs.export import export

        export(run, output, allow_outside, trust)


def main() -> None:
    # On Windows, Typer expands wildcards and ~ as a shell would. In Hydra's overrides, ~key deletes a key.
    app(prog_name="opnet", windows_expand_args=sys.argv[1:2] not in (["train"], ["check"]))
