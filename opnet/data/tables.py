"""CSV files as people and spreadsheets save them: any usual separator, decimal commas, titles, blank rows."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from opnet.data.arrays import Stored, require_memory
from opnet.errors import UserError

NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
#: A spreadsheet's #DIV/0! or #N/A is a value, and no comment.
COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")
#: The parsed table, and the columns taken from it, are in memory together. The text is read in pieces.
MEMORY_PER_BYTE, PIECE = 4, 2**22


def read_table(file: Path, prefix: str) -> Iterator[Stored]:
    """Each named column, and the table as a whole under the file's name, less its `case` column."""
    require_memory(file.stat().st_size * MEMORY_PER_BYTE, f"Reading {file}")
    try:
        with file.open(encoding="utf-8-sig") as stream:
            headers, separator, frame = _parse(stream, file)
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    names = [(key, name) for row in headers for key, name in enumerate(row) if any(map(str.isalnum, name))]
    header = dict(reversed(names))
    frame = frame[[key for key in frame if key in header or frame[key].notna().any()]]
    rows = frame.index.to_numpy()
    case = next((key for key, name in names if name.lower() == "case"), None)
    labels = None if case is None else _labels(frame[case], file)

    def fetch(keys: list[int]) -> np.ndarray:
        columns = [_numbers(frame[key], header.get(key, f"{key + 1}"), separator, file) for key in keys]
        return np.stack(columns, axis=1) if len(keys) > 1 else columns[0]

    for key, name in dict.fromkeys(names):
        if not name.isdigit():
            full = f"{prefix}.{name}" if prefix else name
            yield Stored(full, file, (len(frame),), 8, partial(fetch, [key]), rows, labels)
    # A first column without a name numbers the rows.
    whole = [key for key in frame if key != case and (key or key in header or not headers)]
    if prefix or file.stem.lower() not in (name.lower() for _, name in names):
        yield Stored(file.stem, file, (len(frame), len(whole)), 8, partial(fetch, whole), rows, labels)


def _parse(stream: TextIO, file: Path) -> tuple[list[list[str]], str, pd.DataFrame]:
    """The rows that name the columns, the separator, and the cells, indexed by their line in the file."""
    lines = stream.readlines(PIECE)
    separator = _separator(lines)
    headers, start, width = _header([line.rstrip("\n") for line in lines[:200]], separator, file)
    if width == 1 and separator == ",":
        separator = ";"
    frames, lines = [], lines[start:]
    while lines:
        frames.append(_cells(dict(enumerate(lines, start + 1)), separator, width, file))
        start, lines = start + len(lines), stream.readlines(PIECE)
    return headers, separator, pd.concat(frames)


def _holds_values(line: str, separator: str) -> bool:
    return bool(line.strip(f'{separator} \t\n"')) and not COMMENT.match(line)


def _separator(lines: list[str]) -> str:
    last = list(islice((line for line in reversed(lines) if _holds_values(line, "")), 20))
    for separator in ";\t|,":
        if 2 * sum(separator in line for line in last) >= len(last):
            return separator
    return " " if all(len(line.split()) > 1 for line in last[:3]) else ","


def _header(lines: list[str], separator: str, file: Path) -> tuple[list[list[str]], int, int]:
    """The rows that may name the columns (one may hold units), the first line of values, and the width."""
    rows = [next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True)) for line in lines]
    rows = [[cell.strip() for cell in row] for row in rows]
    numbers = [sum(bool(NUMBER.fullmatch(cell)) for cell in row) for row in rows]
    for at, line in enumerate(lines):
        if COMMENT.match(line):  # NumPy writes its header as a comment.
            opening = rows[at][0].lstrip("# ")
            rows[at][:1], numbers[at] = [opening] if opening or separator != " " else [], 0
    if not any(numbers):
        raise UserError(f"{file} has no rows of numbers.")
    filled = [sum(map(bool, row)) for row in rows]
    width = Counter(len(row) for row, count in zip(rows, numbers, strict=True) if count).most_common(1)[0][0]
    used = max(count for row, count in zip(rows, filled, strict=True) if len(row) == width)
    # A title may hold a number too. A row of values is two of: full width, all numbers, mostly filled.
    first = next(
        at
        for at, count in enumerate(numbers)
        if count and (len(rows[at]) == width) + (count == filled[at]) + (2 * filled[at] > used) >= 2
    )
    numbered = [cell for cell in rows[first] if cell and cell.lower() != "case"]
    if len(numbered) > 2 and numbered == [str(index) for index in range(len(numbered))]:
        return [rows[first]], first + 1, width  # The header that pandas gives to an array.
    above = [at for at in range(first) if filled[at] and not numbers[at]]
    decimals = all(DECIMAL_COMMA.fullmatch(line) or "," not in line for line in lines[first:])
    if above and (filled[above[-1]], used, separator) == (1, 2, ",") and decimals:
        used = width = 1  # One name over "1,5": a single column with decimal commas.
    headers = [at for at in above if max(used - 1, min(used, 2)) <= filled[at] <= width][-min(used, 2) :]
    if not headers and (used, separator) == (2, ",") and decimals:
        raise UserError(
            f"Line {first + 1} of {file}, '{lines[first]}', may be two numbers or one with a decimal comma. "
            "Name the columns in a first line."
        )
    if not headers:
        return [], first, width
    start = next(at for at in range(headers[0] + 1, first + 1) if numbers[at] and at > headers[-1])
    return [rows[at] for at in headers], start, max(width, *(len(rows[at]) for at in headers))


def _cells(lines: dict[int, str], separator: str, width: int, file: Path) -> pd.DataFrame:
    """Parse those of some numbered lines that are neither blank nor comments."""
    lines = {number: line for number, line in lines.items() if _holds_values(line, separator)}
    for number, line in lines.items():
        if separator == " " or line.count(separator) == width - 1:
            continue
        cells = len(next(csv.reader([line], delimiter=separator)))
        cut_off = cells < width and not line.endswith("\n")
        if cut_off or cells > width:
            cause = "The file looks truncated." if cut_off else "Is there a separator within a value?"
            raise UserError(
                f"Line {number} of {file} has {cells} cells, where the table has {width}. {cause}"
            )
    frame = pd.read_csv(
        # The first line fixes the width, so that rows with empty cells at their end may stop short.
        io.BytesIO("".join([separator.join("0" * width), "\n", *lines.values()]).encode()),
        sep=r"\s+" if separator == " " else separator,
        header=0,
        names=range(width),
        usecols=range(width),
        index_col=False,
        skipinitialspace=True,
        low_memory=False,
    )
    return frame.set_axis(np.fromiter(lines, int))


def _labels(column: pd.Series, file: Path) -> np.ndarray:
    if column.isna().any():
        raise UserError(f"Line {column.isna().idxmax()} of {file} has no case. Give every row its case.")
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy()
    text = column.astype(str).str.strip()
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    return text.to_numpy(dtype=str) if numbers.isna().any() else numbers.to_numpy()


def _numbers(column: pd.Series, name: str, separator: str, file: Path) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=float, copy=True)
    # In a long file, some pieces of the column may have been parsed as numbers already.
    cells = column.dropna().map(lambda cell: cell.strip() if isinstance(cell, str) else f"{cell:.17g}")
    cells = cells.astype(str).str.replace("\N{MINUS SIGN}", "-")
    cells = cells[cells != ""]

    def refuse(line: int, cause: str) -> UserError:
        return UserError(f"Line {line} of {file} has '{cells[line][:40]}' in column {name}, {cause}")

    commas = cells[cells.str.fullmatch(DECIMAL_COMMA.pattern)]
    if len(commas):
        if separator != ";" and commas.str.fullmatch(THOUSANDS.pattern).all():
            cause = "where the comma may mark decimals or thousands. Save numbers with a decimal point only."
            raise refuse(commas.index[0], cause)
        if (points := cells.str.contains(".", regex=False)).any():
            raise refuse(
                points.idxmax(), "among decimal commas. Use one decimal mark, and none for thousands."
            )
    plain = cells.str.lower().str.replace(",", ".").replace({"true": "1", "false": "0"})
    if (text := pd.to_numeric(plain, errors="coerce").isna() & (plain != "nan")).any():
        raise refuse(text.idxmax(), "which is not a number. Mend it; a missing output is an empty cell.")
    return plain.astype(float).reindex(column.index).to_numpy(copy=True)
