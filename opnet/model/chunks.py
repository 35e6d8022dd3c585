"""Asking an operator a question of any size in pieces of bounded size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from opnet.fields import Field, Fields, Points, shrunk
from opnet.model.operator import Operator

MOST_CASES = 512
#: A batch of inputs has at most so many values and cases, to stay in the processor's cache.
BATCH_VALUES, BATCH_CASES = 2**18, 2048


def count_cases(inputs: Mapping[str, Tensor]) -> int:
    """A problem without inputs is a single case."""
    return next((len(values) for values in inputs.values()), 1)


def batches(inputs: Mapping[str, Tensor]) -> list[Mapping[str, Tensor]]:
    """A few cases each, for work that copies the inputs' values."""
    cases = count_cases(inputs)
    step = max(1, min(BATCH_CASES, BATCH_VALUES * cases // (1 + sum(map(torch.numel, inputs.values())))))
    if cases <= step:
        return [inputs]
    return [{name: own[low : low + step] for name, own in inputs.items()} for low in range(0, cases, step)]


def case_slices(operator: Operator, cases: int, points: Points) -> Iterator[slice]:
    most_points, most_pairs = _limits(operator, points)
    size = min(MOST_CASES, most_pairs // min(max(points.count, 1), most_points))
    return (slice(start, min(start + size, cases)) for start in range(0, cases, size))


def chunked(operator: Operator, inputs: Mapping[str, Tensor]) -> Fields:
    """Fields as (cases, *points.shape), on the operator's device. Gradients pass through.

    While the cases fit in one piece, the branch runs only for the first question.
    """
    like, cases = operator.like, count_cases(inputs)

    @lru_cache(maxsize=1)
    def of_cases(start: int, stop: int) -> Fields:
        return operator({name: values[start:stop].to(like) for name, values in inputs.items()})

    def fields(points: Points, wanted: Sequence[Field]) -> dict[Field, Tensor]:
        points = points.to(like)
        answers = {field: like.new_empty(cases, *points.shape) for field in wanted}
        for rows in case_slices(operator, cases, points):
            for where, block in _blocks(points.take(rows), _limits(operator, points)[0]):
                found = of_cases(rows.start, rows.stop)(block, list(answers))
                for field, values in answers.items():
                    values[(rows, *where)] = found[field]
        return answers

    return fields


def in_chunks(
    operator: Operator, inputs: Mapping[str, Tensor], points: Points, fields: Mapping[str, Field]
) -> dict[str, Tensor]:
    """The same for one question, by name."""
    found = chunked(operator, inputs)(points, list(fields.values()))
    return {name: found[field] for name, field in fields.items()}


def coefficients_of(operator: Operator, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each output's coefficients and a last one of 1, as (cases, size + 1), to multiply `basis_of`."""
    sensors = sum(values[0].numel() for values in inputs.values())
    size = max(MOST_CASES, min(8 * MOST_CASES, 2**18 // max(sensors, 1)))
    pieces = [
        operator.coefficients({name: v[start : start + size].to(operator.like) for name, v in inputs.items()})
        for start in range(0, count_cases(inputs), size)
    ]
    return {name: pad(torch.cat([piece[name] for piece in pieces]), (0, 1), value=1) for name in pieces[0]}


def basis_of(operator: Operator, field: Field, points: Points) -> Tensor:
    """A fixed trunk in physical units, with the offset as a last row: (size + 1, shared points)."""
    trunk, points = operator.trunk_of[field.name], points.to(operator.like)
    identity = torch.eye(trunk.size).to(operator.like)
    basis = identity.new_empty(trunk.size + 1, *points.shape)
    for where, block in _blocks(points, _limits(operator, points)[0]):
        basis[(slice(-1), *where)] = trunk(identity, block, [field.orders])[0] * operator.scales[field.name]
    basis[-1] = 0 if any(field.orders) else operator.offsets[field.name]
    return basis.view(trunk.size + 1, -1)


def _limits(operator: Operator, points: Points) -> tuple[int, int]:
    """The most points, and the most (case, point) pairs, that keep one piece to some tens of megabytes."""
    if not points.shared or not all(trunk.fixed_basis for trunk in operator.trunk_of.values()):
        return 2**13, 2**13
    return (2**15, 2**21) if points.grid else (2**12, 2**18)


def _blocks(points: Points, most: int) -> Iterator[tuple[tuple[slice, ...], Points]]:
    """Pieces of at most `most` points, each with its place in the whole. A grid is cut into grids."""
    sizes = shrunk(points.shape, most)
    cuts = [
        [slice(start, start + size) for start in range(0, length, size)]
        for length, size in zip(points.shape, sizes, strict=True)
    ]
    for where in itertools.product(*cuts):
        if points.grid:
            coords = tuple(axis[cut] for axis, cut in zip(points.coords, where, strict=True))
        else:
            coords = tuple(coordinate[:, where[0]] for coordinate in points.coords)
        yield where, Points(coords, points.grid)
