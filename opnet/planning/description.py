"""What `opnet check` prints: how the problem and the data were read, and each decision with its reason."""

from __future__ import annotations

from collections.abc import Sequence

from opnet.planning import boundaries
from opnet.planning.facts import Facts
from opnet.planning.model import Model
from opnet.planning.testing import TEST_SETTINGS
from opnet.problem.equations import Equation
from opnet.report.wording import aligned


def _where(equation: Equation) -> str:
    if equation.boundary:
        return f"on {', '.join(equation.boundary)}"
    if equation.part:
        return f"in {equation.part}"
    spans = equation.spans.items()
    return ", ".join(f"{equation.coordinates[axis]} in [{low:g}, {high:g}]" for axis, (low, high) in spans)


def description(facts: Facts, models: Sequence[Model]) -> str:
    signature, choices = facts.signature, models[0].choices
    box = ", ".join(f"{name} in [{low:g}, {high:g}]" for name, (low, high) in signature.domain.items())
    rows = [("domain", box or "none")]
    for name, sensors in signature.sensors.items():
        counts = " x ".join(str(len(positions)) for positions in sensors.values())
        kind = f"over {', '.join(sensors)}, at {counts} sensors" if sensors else "a number"
        rows.append((f"input {name}", kind))
    rows.append(("outputs", ", ".join(signature.outputs)))
    sections = {"Problem": aligned(rows)}
    if problem := facts.problem:
        stated = {equation.name: equation for equation in reversed(problem.equations)}
        in_order = sorted(stated.values(), key=problem.equations.index)
        sections["Equations"] = aligned([(e.name, e.text, e.kind, _where(e)) for e in in_order])
        sections["Boundary"] = aligned(boundaries.listed(facts.solver))
        constants = {name: f"{value:g}" for name, value in problem.constants.items()}
        for name, own in problem.fitted.items():
            kind = f"an unknown function of {', '.join(own.over)}" if own.over else "unknown"
            constants[name] = f"{kind}, guessed at {own.guess:g}; the decisions may change once it is fitted"
        sections["Constants"] = aligned(list(constants.items()))
    lines = list(facts.stored.notes if facts.stored else facts.calibration.get("read", []))
    sections["Cases"] = lines
    if facts.solver:
        lines.append(f"Solved by {facts.solver.title}, whose own error is about {facts.solver.error:.1e}.")
        choices.read |= TEST_SETTINGS
    elif facts.unsolved:
        lines.append(f"No test case can be solved, so the error is estimated at best: {facts.unsolved}.")
    if facts.recording and facts.recording.fixed:
        lines.append(f"The record lies on a grid of {' x '.join(map(str, facts.recording.points.shape))}.")
    if facts.record_end is not None:
        lines.append(f"The record ends at t = {facts.record_end:g}.")

    decisions = [(topic, str(value), why) for topic, (value, why) in choices.decisions.items()]
    sections["Decisions"] = aligned(decisions)
    later = [(model.name, model.choices.decisions["model"][1]) for model in models[1:]]
    sections["Tried next, if the validation error is not small enough"] = aligned(later)
    choices.given("tolerance")
    idle = [f"The setting {key} does nothing in this run." for key in choices.idle()]
    guesses = facts.stored.guesses if facts.stored else facts.calibration.get("notes", [])
    sections["Notes"] = [*guesses, *idle]
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)
