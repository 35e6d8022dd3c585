"""Refusing the questions that training did not cover, and saying how far out they are."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor

from opnet.errors import UserError
from opnet.fields import Field, Points
from opnet.runs.folder import StoredRun

SHOWN = 5


class Outside(UserError):
    """A question that training did not cover. `cases` lists every refused case, if inputs are the cause."""

    def __init__(self, reason: str, cases: tuple[int, ...] = ()) -> None:
        super().__init__(f"{reason}\nTo answer anyway, use --allow-outside (allow_outside=True in Python).")
        self.reason, self.cases = reason, cases

    def __reduce__(self) -> tuple[type, tuple[str, tuple[int, ...]]]:
        return Outside, (self.reason, self.cases)


def refuse_unfinished(run: StoredRun) -> None:
    if run.status != "finished":
        raise Outside(f"The status of {run.path} is '{run.status}', so its answers cannot be relied on.")


def refuse_uncovered(
    run: StoredRun, inputs: Mapping[str, Tensor], points: Points, fields: Mapping[str, Field]
) -> None:
    refuse_unfinished(run)
    if points is not run.layout and (reason := points_outside(run, points)):
        raise Outside(reason)
    refuse_unlike_cases(run, inputs)


@lru_cache(maxsize=4)
def points_outside(run: StoredRun, points: Points) -> str | None:
    """What is wrong with asking at these points, if anything is."""
    for (name, (low, high)), values in zip(run.signature.domain.items(), points.coords, strict=True):
        rounding = 1e-6 * (high - low) + 2e-7 * max(abs(low), abs(high))
        beyond = torch.maximum(low - values, values - high)
        if beyond.max() > rounding:
            return f"{_farthest(name, values, beyond, rounding)} outside the domain, {low:g} to {high:g}."
        end = run.plan["record_end"]
        if name == "t" and end is not None and not run.plan["physics"] and values.max() > end + rounding:
            return (
                f"{_farthest(name, values, values - end, rounding)} beyond the record, which ends at {end:g}."
                "\nNo equations had weight in this run, so nothing has taught it about later times."
            )
    return None


def _farthest(name: str, values: Tensor, beyond: Tensor, rounding: float) -> str:
    count, worst = int((beyond > rounding).sum()), values.flatten()[beyond.argmax()]
    return (
        f"Training did not cover {count} of the {values.numel()} values of {name}: "
        f"{name} = {worst:g} is {beyond.max():g}"
    )


def cases_outside(run: StoredRun, inputs: Mapping[str, Tensor]) -> Tensor:
    """For each case, whether it is unlike those of training."""
    excess = run.coverage.excess(inputs)
    return torch.stack(list(excess.values())).amax(0) > 1 if excess else torch.zeros(1, dtype=torch.bool)


def refuse_unlike_cases(run: StoredRun, inputs: Mapping[str, Tensor]) -> None:
    outside = cases_outside(run, inputs)
    if not outside.any():
        return
    cases = outside.nonzero()[:, 0].tolist()
    lines = [f"{len(cases)} of {len(outside)} cases lie outside what this operator was trained on:"]
    for case in cases[:SHOWN]:
        excess = run.coverage.excess({name: values[case : case + 1] for name, values in inputs.items()})
        name = max(excess, key=lambda name: excess[name].item())
        lines.append(f"  case {case}: {run.coverage.explain(name, inputs[name][case])}")
    if rest := cases[SHOWN:]:
        lines.append(f"  also cases {', '.join(map(str, rest[:20]))}{', ...' if rest[20:] else ''}")
    raise Outside("\n".join(lines), tuple(cases))
