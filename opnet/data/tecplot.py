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
    frame = pd.concat([_zone(zone, number, names, file) for number, zone in enumerate(zones, 1)])
    rows = np.arange(1, len(frame) + 1)
    return frame.set_axis(rows).set_axis(range(frame.shape[1]), axis=1), list(frame.columns)


def _zone(text: str, number: int, names: list[str], file: Path) -> pd.DataFrame:
    start = VALUES.search(text)
    head, body = (text[: start.start()], text[start.start() :]) if start else (text, "")
    head = re.sub(r'"[^"]*"', "title", head).upper()
    if found := re.search("CELLCENTERED|VARSHARELIST|PASSIVEVARLIST", head):
        raise UserError(f"Zone {number} of {file} has {found[0]}. Export every variable at every node.")
    given = dict(re.findall(r"(\w+)\s*=\s*([^\s,]+)", head))
    body = body.upper().replace("D", "E").replace(",", " ")
    body = re.sub(r"(\d+)\*(\S+)", lambda run: f"{run[2]} " * int(run[1]), body) if "*" in body else body
    values, width = np.array(body.split(), dtype=float), len(names)
    nodes = given.get("N") or given.get("NODES")
    count = int(nodes) if nodes else math.prod(int(given.get(axis, 1)) for axis in "IJK")
    if not (nodes or given.keys() & {*"IJK"}):
        count = len(values) // width
    # The cells follow the nodes of a finite-element zone.
    if len(values) < count * width or (len(values) > count * width and not nodes):
        raise UserError(
            f"Zone {number} of {file} has {len(values):,} values; expected {count:,} for each of its "
            f"{width} variables. The file may be truncated."
        )
    packing = given.get("DATAPACKING") or given.get("F")
    by_point = "POINT" in packing if packing else len(body.partition("\n")[0].split()) == width
    table = values[: count * width].reshape((count, width), order="C" if by_point else "F")
    extra = {"zone": number} | ({"t": float(given["SOLUTIONTIME"])} if "SOLUTIONTIME" in given else {})
    return pd.DataFrame(table, columns=names).assign(**{k: v for k, v in extra.items() if k not in names})
