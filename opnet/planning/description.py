"""What `opnet check` prints: how the problem and the data were read, and each decision with its reason."""

from __future__ import annotations

from opnet.planning.resolve import Experiment
from opnet.problem.equations import Equation
from opnet.report.wording import aligned


def _where(equation: Equation) -> str:
    return ", ".join(
        f"{equation.coordinates[axis]} in [{low:g}, {high:g}]" for axis, (low, high) in equation.spans.items()
    )


def description(experiment: Experiment) -> str:
    situation, plan = experiment.situation, experiment.plan
    signature, train = situation.signature, situation.cases.train
    rows = [
        (
            "domain",
            ", ".join(f"{name} in [{low:g}, {high:g}]" for name, (low, high) in signature.domain.items())
            or "none",
        )
    ]
    for name, sensors in signature.sensors.items():
        counts = " x ".join(str(len(positions)) for positions in sensors.values())
        rows.append(
            (f"input {name}", f"over {', '.join(sensors)}, at {counts} sensors" if sensors else "a number")
        )
    rows.append(("outputs", ", ".join(signature.outputs)))
    sections = {"Problem": aligned(rows)}
    if known := situation.known:
        problem = known.problem
        stated = {equation.name: equation for equation in reversed(problem.equations)}
        sections["Equations"] = aligned(
            [
                (e.name, e.text, e.kind, _where(e))
                for e in sorted(stated.values(), key=problem.equations.index)
            ]
        )
        constants = [(name, f"{value:g}") for name, value in problem.constants.items()]
        sections["Constants"] = aligned(
            constants + [(name, f"unknown, guessed at {value:g}") for name, value in problem.unknowns.items()]
        )
    sections["Cases"] = list(situation.cases.notes)
    if generator := situation.generator:
        if train:
            sections["Cases"].append(
                f"{len(train)} for training, on a grid of {' x '.join(map(str, train.points.shape))}."
            )
        if reference := generator.known.reference:
            sections["Cases"].append(f"Solved by {reference.name}.")
        elif generator.solvable:
            sections["Cases"].append(
                f"Solved by collocation; two resolutions differ by {generator.known.solver.uncertainty:.1e}."
            )
        else:
            sections["Cases"].append(f"No error can be measured, only residuals: {generator.why_unsolved}.")
    if plan.record_end is not None:
        sections["Cases"].append(f"The record ends at t = {plan.record_end:g}.")
    sections["Decisions"] = aligned(
        [(topic, str(value), why) for topic, (value, why) in plan.decisions.items()]
    )
    sections["Notes"] = plan.notes
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)
