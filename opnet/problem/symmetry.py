"""Whether a problem looks the same from every point of a periodic axis."""

from __future__ import annotations

from dataclasses import replace

import torch

from opnet.model.aligned import Alignment, Phase
from opnet.problem import structure
from opnet.problem.expression import Reading, Symbol
from opnet.problem.inputs import Functions, Sample
from opnet.problem.problem import Problem

#: The series may miss by this share of the inputs' spread, which is below an operator's usual error.
SERIES_TOLERANCE = 1e-4
#: An input without any spread is missed by rounding alone.
ROUNDING = 1e-12


def find_alignment(problem: Problem, sample: Sample) -> Alignment | None:
    """The way to move inputs like these along such an axis, if there is one."""
    for axis, (name, ends) in enumerate(problem.domain.items()):
        wrapped = {e: face for e in problem.equations if (face := structure.wrapped_face(e, problem.domain))}
        periodic = {face.output for face in wrapped.values() if face.axis == axis and not face.order}
        if periodic != set(problem.outputs):
            continue
        others = [e for e in problem.equations if e not in wrapped or wrapped[e].axis != axis]
        placed = any(
            leaf == Symbol(name) or (isinstance(leaf, Reading) and leaf.pins[axis] is not None)
            for equation in others
            for leaf in equation.leaves
        )
        if placed or any(list(equation.spans.get(axis, ends)) != ends for equation in others):
            continue
        moving = {key: item for key, item in problem.inputs.items() if axis in item.axes}
        if not moving or any(len(item.axes) > 1 or len(item.sensors[name]) < 8 for item in moving.values()):
            continue
        alignment = Alignment(
            axis, {key: Phase(ends, len(item.sensors[name])) for key, item in moving.items()}
        )
        if all(_is_its_series(sample.functions[key], phase, ends) for key, phase in alignment.phases.items()):
            return alignment
    return None


def _is_its_series(functions: Functions, phase: Phase, ends: list[float]) -> bool:
    """The sensors are even, and the Fourier series through them is the function between them too."""
    item = functions.input
    between = torch.linspace(ends[0], ends[1], 257, dtype=torch.float64)
    stations = item.stations(between)
    points = replace(
        stations, coords=tuple(between if a in item.axes else x for a, x in enumerate(stations.coords))
    )
    true = functions.at(points, (0,) * len(points.coords)).expand(functions.count, *points.shape).flatten(1)
    series = functions.at_sensors() @ phase.analysis @ phase.waves(between, 0).T
    allowed = SERIES_TOLERANCE * (true - true.mean()).norm() + ROUNDING * true.norm()
    return bool((series - true).norm() <= allowed)


def aligned(sample: Sample, alignment: Alignment) -> Sample:
    functions = dict(sample.functions)
    for name, series in alignment.series(sample.sensors).items():
        functions[name] = Functions(
            functions[name].input.on((alignment.phases[name].waves,)), len(series), series, {}, series
        )
    return Sample(functions)
