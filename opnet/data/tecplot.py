"""Tecplot's text format: named variables, and zones that list them point by point or in blocks."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd

from opnet.errors import UserError

VARIABLES = re.compile(r"^\s*VARIABLES\s*=", re.IGNORECASE | re.MULTILINE)
ZONE = re.compile(r"^[ \t]*ZONE\b", re.IGNORECASE | re.MULTILINE)
VALUES = re.compile(r"^[ \t]*[-+.\d]", re.MULTILINE)


def tecplot_table(text: str, file: Path) -> tuple[pd.DataFrame, list[str]]:
    """The zones' points under one another, with the number of each `zone`, and its time as `t`."""
    text = re.sub(r"(?im)^[ \t]*(#|TITLE|FILETYPE|\w*AUXDATA|TEXT\b).*", "", text)
    declared, *zones = ZONE.split(VARIABLES.split(text, maxsplit=1)[1])
    if not zones and (start := VALUES.search(declared)):
        declared, zones = declared[: start.start()], [declared[start.start() :]]
    names = ["".join(name) for name in re.findall(r"\"([^\"]*)\"|'([^']*)'|([^\s,]+)", declared)]
    tables, times = zip(
        *(_zone(zone, len(names), f"Zone {n} of {file}") for n, zone in enumerate(zones, 1)), strict=True
    )
    columns = dict(zip(names, np.concatenate(tables).T, strict=True))
    lengths = [len(table) for table in tables]
    columns.setdefault("zone", np.arange(1, len(zones) + 1).repeat(lengths))
    if not np.isnan(times).all():
        columns.setdefault("t", np.repeat(times, lengths))
    return pd.DataFrame(dict(enumerate(columns.values())), range(1, sum(lengths) + 1)), list(columns)


def _zone(text: str, width: int, place: str) -> tuple[np.ndarray, float]:
    """Its values as (points, variables), and its time or NaN."""
    start = VALUES.search(text)
    head, body = (text[: start.start()], text[start.start() :]) if start else (text, "")
    head = re.sub(r'"[^"]*"', "title", head).upper()
    if found := re.search("CELLCENTERED|VARSHARELIST|PASSIVEVARLIST", head):
        raise UserError(f"{place} has {found[0]}. Export every variable at every node.")
    given = dict(re.findall(r"(\w+)\s*=\s*([^\s,]+)", head))
    body = body.upper().replace("D", "E").replace(",", " ")
    body = re.sub(r"(\d+)\*(\S+)", lambda run: f"{run[2]} " * int(run[1]), body) if "*" in body else body
    values = np.array(body.split(), dtype=float)
    nodes = given.get("N") or given.get("NODES")
    if nodes:
        count = int(nodes)
    elif given.keys() & {"I", "J", "K"}:
        count = math.prod(int(given.get(axis, 1)) for axis in "IJK")
    else:
        count = len(values) // width
    # The cells follow the nodes of a finite-element zone.
    if len(values) < count * width or (len(values) > count * width and not nodes):
        raise UserError(
            f"{place} has {len(values):,} values; expected {count:,} for each of its "
            f"{width} variables. The file may be truncated."
        )
    packing = given.get("DATAPACKING") or given.get("F")
    by_point = "POINT" in packing if packing else len(body.partition("\n")[0].split()) == width
    table = values[: count * width].reshape((count, width), order="C" if by_point else "F")
    return table, float(given.get("SOLUTIONTIME", "nan"))
