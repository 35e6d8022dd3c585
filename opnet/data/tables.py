"""CSV files as people and spreadsheets save them: any usual separator, decimal commas, titles, blank rows."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from opnet.data.arrays import Stored
from opnet.errors import UserError
from opnet.memory import require_memory

NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
#: A spreadsheet's #DIV/0! or #N/A is a value, and no comment.
COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")
#: In place of a number: a missing value, or a spreadsheet's error.
NO_NUMBER = re.compile(r"n/a|#N/A|#[A-Z/0]+[!?]", re.IGNORECASE)
#: A quoted cell, and its closing quote if the text has it.
QUOTED = re.compile(r'(?:^|[,;\t|]) *"(?:[^"]|"")*("|\Z)')
MOST_LINES_IN_CELL = 200
#: The parsed table, and the columns taken from it, are in memory together. The text is read in pieces.
MEMORY_PER_BYTE, PIECE, TOP_LINES = 4, 2**22, 200


@dataclass(frozen=True)
class Layout:
    """`headers` are the rows that may name the columns (one may hold units). Values follow `start` lines."""

    separator: str
    headers: list[list[str]]
    start: int
    width: int
    decimal: str


def read_table(file: Path, prefix: str) -> Iterator[Stored]:
    """Each named column, and the table as a whole under the file's name, less its `case` column."""
    require_memory(file.stat().st_size * MEMORY_PER_BYTE, f"Reading {file}")
    try:
        with file.open(encoding="utf-8-sig") as stream:
            layout, frame = _parse(stream, file)
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    names = [(key, name) for row in layout.headers for key, name in enumerate(row) if _is_name(name)]
    header = dict(reversed(names))
    frame = frame[[key for key in frame if key in header or frame[key].notna().any()]]
    rows = frame.index.to_numpy()
    case = next((key for key, name in names if name.lower() == "case"), None)
    labels = None if case is None else _labels(frame[case], file)

    def fetch(keys: list[int]) -> np.ndarray:
        columns = [_numbers(frame[key], header.get(key, f"{key + 1}"), layout, file) for key in keys]
        return np.stack(columns, axis=1) if len(keys) > 1 else columns[0]

    for key, name in dict.fromkeys(names):
        if not name.isdigit():
            full = f"{prefix}.{name}" if prefix else name
            yield Stored(full, file, (len(frame),), 8, partial(fetch, [key]), rows, labels)
    # A first column without a name numbers the rows.
    whole = [key for key in frame if key != case and (key or key in header or not names)]
    if prefix or file.stem.lower() not in (name.lower() for _, name in names):
        yield Stored(file.stem, file, (len(frame), len(whole)), 8, partial(fetch, whole), rows, labels)


def _is_name(cell: str) -> bool:
    return any(map(str.isalnum, cell))


def _parse(stream: TextIO, file: Path) -> tuple[Layout, pd.DataFrame]:
    """The cells, indexed by their line in the file."""
    lines = _next_lines(stream, 0, file)
    layout = _layout([line.rstrip("\n") for line in lines[:TOP_LINES]], _separator(lines), file)
    frames, done, lines = [], layout.start, lines[layout.start :]
    while lines:
        frames.append(_cells(dict(enumerate(lines, done + 1)), layout, file))
        done += len(lines)
        lines = _next_lines(stream, done, file)
    return layout, pd.concat(frames)


def _next_lines(stream: TextIO, done: int, file: Path) -> list[str]:
    """A line break within quotes becomes a space. Blank lines after its row keep the lines' numbers."""
    lines = stream.readlines(PIECE)
    for at, line in enumerate(lines):
        end = at
        while '"' in line and not COMMENT.match(line) and "" in QUOTED.findall(lines[at]):
            end += 1
            if end == len(lines):
                lines.append(stream.readline())
            if not lines[end] or end - at > MOST_LINES_IN_CELL:
                raise UserError(
                    f"Line {done + at + 1} of {file} opens a quote that is not closed. Remove it."
                )
            lines[at], lines[end] = f"{lines[at].rstrip()} {lines[end]}", "\n"
    return lines


def _separator(lines: list[str]) -> str:
    last = list(islice((line for line in reversed(lines) if line.strip() and not COMMENT.match(line)), 20))
    for separator in ";\t|,":
        if 2 * sum(separator in line for line in last) >= len(last):
            return separator
    return " " if all(len(line.split()) > 1 for line in last[:3]) else ","


def _layout(lines: list[str], separator: str, file: Path) -> Layout:
    """From a file's first lines, among which may be titles, names, units and comments."""
    rows = [_split(line, separator) for line in lines]
    filled = [sum(map(bool, row)) for row in rows]
    numbers = [
        0 if COMMENT.match(line) else sum(bool(NUMBER.fullmatch(cell)) for cell in row)
        for line, row in zip(lines, rows, strict=True)
    ]
    if not any(numbers):
        raise UserError(f"{file} has no rows of numbers.")
    width = Counter(len(row) for row, count in zip(rows, numbers, strict=True) if count).most_common(1)[0][0]
    used = max(count for row, count in zip(rows, filled, strict=True) if len(row) == width)
    # A title may hold a number too. A row of values is two of: full width, all numbers, mostly filled.
    first = next(
        at
        for at, count in enumerate(numbers)
        if count and (len(rows[at]) == width) + (count == filled[at]) + (2 * filled[at] > used) >= 2
    )
    decimal = _decimal_mark(rows[first:], separator)
    numbered = [cell for cell in rows[first] if cell and cell.lower() != "case"]
    if len(numbered) > 2 and numbered == [str(index) for index in range(len(numbered))]:
        return Layout(separator, [rows[first]], first + 1, width, decimal)  # as pandas heads an array
    while first and _spoilt_values(lines[first - 1], rows[first - 1], used == 1 and any(filled[: first - 1])):
        first -= 1
        numbers[first] = 1
    above = [at for at in range(first) if filled[at] and not numbers[at]]
    if (
        separator == ","
        and used == 2
        and all(DECIMAL_COMMA.fullmatch(x) or "," not in x for x in lines[first:])
    ):
        if above and filled[above[-1]] == 1:
            used = width = 1  # One name over "1,5": a single column with decimal commas.
        elif not any(2 <= filled[at] <= width for at in above):
            raise UserError(
                f"Line {first + 1} of {file}, '{lines[first]}', may be two numbers or one with a decimal "
                "comma. Name the columns in a first line."
            )
    # The column that numbers the rows may go without a name.
    headers = [at for at in above if max(used - 1, min(used, 2)) <= filled[at] <= width][-2:]
    if headers:
        first = next(at for at in range(headers[-1] + 1, first + 1) if numbers[at])
        width = max(width, *(len(rows[at]) for at in headers))
    separator = ";" if (width, separator) == (1, ",") else separator
    return Layout(separator, [rows[at] for at in headers], first, width, decimal)


def _split(line: str, separator: str) -> list[str]:
    """A line's cells. NumPy writes its header as a comment, so a comment's are read too."""
    line = line.lstrip("# ") if COMMENT.match(line) else line.strip(" ")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _decimal_mark(rows: list[list[str]], separator: str) -> str:
    """A comma, if some cell shows it beyond doubt. It then holds for every column."""
    commas = (cell for row in rows for cell in row if "," in cell and DECIMAL_COMMA.fullmatch(cell))
    return "," if any(separator == ";" or not THOUSANDS.fullmatch(cell) for cell in commas) else "."


def _spoilt_values(line: str, row: list[str], under_one_name: bool) -> bool:
    """Whether a row without numbers, just above the values, is values too, and so must not pass for units."""
    if under_one_name and not COMMENT.match(line):
        return bool(NO_NUMBER.fullmatch(line) or re.search(r'^""$|(^|\s)[-+(]?\d', line))
    return bool(row) and all(map(NO_NUMBER.fullmatch, row))


def _cells(lines: dict[int, str], layout: Layout, file: Path) -> pd.DataFrame:
    """Parse those of some numbered lines that are neither blank nor comments."""
    separator, width = layout.separator, layout.width
    # In a single column, quotes are all that tells an empty cell from a blank line.
    blank = f"{separator} \t\n" + '"' * (width > 1)
    lines = {number: line for number, line in lines.items() if line.strip(blank) and not COMMENT.match(line)}
    for number, line in lines.items():
        spaced = separator == " "
        if (len(line.split()) if spaced else line.count(separator) + 1) == width:
            continue
        cells = len(_split(line.rstrip("\n"), separator))
        cut_off = cells < width and not line.endswith("\n")
        # Between spaces, nothing shows which cell a short row lacks.
        if cut_off or cells > width or (spaced and cells < width):
            cause = (
                "Is there a separator within a value?" if cells > width else "Write nan for a missing value."
            )
            cause = "The file looks truncated." if cut_off else cause
            raise UserError(
                f"Line {number} of {file} has {cells} cells, where the table has {width}. {cause}"
            )
    frame = pd.read_csv(
        # The first line fixes the width, so that rows with empty cells at their end may stop short.
        io.BytesIO("".join([separator.join("0" * width), "\n", *lines.values()]).encode()),
        sep=r"\s+" if separator == " " else separator,
        decimal=layout.decimal,
        header=0,
        names=range(width),
        usecols=range(width),
        index_col=False,
        skipinitialspace=True,
        skip_blank_lines=False,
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


def _numbers(column: pd.Series, name: str, layout: Layout, file: Path) -> np.ndarray:
    """A column as floats. The cells that pandas left as text are mended, or refused by their line."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=float, copy=True)
    text = column.map(lambda cell: isinstance(cell, str))
    cells = column[text].astype(str).str.strip().str.replace("\N{MINUS SIGN}", "-")

    def refuse(wrong: pd.Series, cause: str) -> None:
        if wrong.any():
            line = wrong.idxmax()
            raise UserError(f"Line {line} of {file} has '{cells[line][:40]}' in column {name}, {cause}")

    commas = cells.str.fullmatch(DECIMAL_COMMA.pattern)
    if layout.decimal == "." and _decimal_mark([list(cells[commas])], layout.separator) == ".":
        refuse(
            commas, "where the comma may mark decimals or thousands. Save numbers with a decimal point only."
        )
    if layout.decimal == "," or commas.any():
        cause = "among decimal commas. Use one decimal mark, and none for thousands."
        refuse(cells.str.contains(".", regex=False), cause)
    plain = cells.str.lower().str.replace(",", ".").replace({"true": "1", "false": "0", "": "nan"})
    unreadable = pd.to_numeric(plain, errors="coerce").isna() & (plain != "nan")
    refuse(unreadable, "which is not a number. Mend it; a missing output is an empty cell.")
    return pd.concat([column[~text].astype(float), plain.astype(float)]).sort_index().to_numpy(copy=True)
