"""CSV files as people and spreadsheets save them: any usual separator, decimal commas, titles, blank rows."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from opnet.data.arrays import Stored
from opnet.data.dialect import (
    COMMENT,
    DECIMAL_COMMA,
    NUMBER,
    Dialect,
    MarksOfThousands,
    cells_of,
    decimal_mark,
    dialect_of,
    separator_of,
)
from opnet.errors import UserError
from opnet.memory import require_memory

#: A quoted cell, and its closing quote if the text has it.
QUOTED = re.compile(r'(?:^|[,;\t|]) *"(?:[^"]|"")*("|\Z)')
MOST_LINES_IN_CELL = 200
#: The parsed table, and the columns taken from it, are in memory together. The text is read in pieces.
MEMORY_PER_BYTE, PIECE, TOP_LINES = 4, 2**22, 200


def read_table(file: Path, prefix: str) -> Iterator[Stored]:
    """Each named column, and the table as a whole under the file's name, less its `case` column."""
    require_memory(file.stat().st_size * MEMORY_PER_BYTE, f"Reading {file}")
    try:
        with file.open(encoding="utf-8-sig") as stream:
            dialect, frame = _parse(stream, file)
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    names = [(key, name) for row in dialect.headers for key, name in enumerate(row) if _is_name(name)]
    header = dict(reversed(names))
    frame = frame[[key for key in frame if key in header or frame[key].notna().any()]]
    rows = frame.index.to_numpy()
    case = _case_column(dialect)
    labels, spellings = (None, {}) if case is None else _labels(frame[case], file)

    def fetch(keys: list[int]) -> np.ndarray:
        columns = [_numbers(frame[key], header.get(key, f"{key + 1}"), dialect, file) for key in keys]
        return np.stack(columns, axis=1) if len(keys) > 1 else columns[0]

    def stored(name: str, keys: list[int], shape: tuple[int, ...], **header: Any) -> Stored:
        return Stored(name, file, shape, 8, partial(fetch, keys), rows, labels, spellings, **header)

    for key, name in dict.fromkeys(names):
        if not NUMBER.fullmatch(name):
            yield stored(f"{prefix}.{name}" if prefix else name, [key], (len(frame),))
    # A first column without a name numbers the rows.
    whole = [key for key in frame if key != case and (key or key in header or not names)]
    first_line = dialect.positions
    if not names and len(whole) > 2:
        first_line = pd.to_numeric(frame[whole].iloc[0], errors="coerce").to_numpy(dtype=float)
    if first_line is not None:
        yield Stored(f"{file.stem}.header", file, first_line.shape, 8, first_line.copy)
    titles = [header.get(key, "") for key in whole]
    if len(set(titles)) < len(titles) or any(not title or NUMBER.fullmatch(title) for title in titles):
        titles = []
    if prefix or file.stem.lower() not in (name.lower() for _, name in names):
        yield stored(file.stem, whole, (len(frame), len(whole)), columns=titles, positions=dialect.positions)


def _case_column(dialect: Dialect) -> int | None:
    return next(
        (key for row in dialect.headers for key, name in enumerate(row) if name.lower() == "case"), None
    )


def _is_name(cell: str) -> bool:
    return any(map(str.isalnum, cell))


def _parse(stream: TextIO, file: Path) -> tuple[Dialect, pd.DataFrame]:
    """The cells, indexed by their line in the file."""
    lines = _next_lines(stream, 0, file)
    dialect = dialect_of([line.rstrip("\n") for line in lines[:TOP_LINES]], separator_of(lines), file)
    frames, done, lines = [], dialect.start, lines[dialect.start :]
    marks = MarksOfThousands(dialect)
    while lines:
        numbered = dict(enumerate(lines, done + 1))
        marks.watch(numbered)
        frames.append(_cells(numbered, dialect, file))
        done += len(lines)
        lines = _next_lines(stream, done, file)
    if not frames:
        raise UserError(f"{file} has no rows of numbers below its header.")
    marks.refuse_doubt(file)
    return dialect, pd.concat(frames)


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


def _cells(lines: dict[int, str], dialect: Dialect, file: Path) -> pd.DataFrame:
    """Parse those of some numbered lines that are neither blank nor comments."""
    separator, width = dialect.separator, dialect.width
    # In a single column, quotes are all that tells an empty cell from a blank line.
    blank = f'{separator} \t\n"' if width > 1 else f"{separator} \t\n"
    lines = {number: line for number, line in lines.items() if line.strip(blank) and not COMMENT.match(line)}
    for number, line in lines.items():
        spaced = separator == " "
        if (len(line.split()) if spaced else line.count(separator) + 1) == width:
            continue
        cells = len(cells_of(line.rstrip("\n"), separator))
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
        decimal=dialect.decimal,
        header=0,
        names=range(width),
        usecols=range(width),
        dtype=None if (case := _case_column(dialect)) is None else {case: object},
        index_col=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
    )
    return frame.set_axis(np.fromiter(lines, int))


def _labels(column: pd.Series, file: Path) -> tuple[np.ndarray, dict[object, str]]:
    """Each row's case, as a number if all are numbers, and how each case is spelled."""
    if column.isna().any():
        raise UserError(f"Line {column.isna().idxmax()} of {file} has no case. Give every row its case.")
    codes, cells = pd.factorize(column)
    text = pd.Series(cells).astype(str).str.strip()
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    # 1.1 and 1.10 are two labels, but 1 and 1.0 are one.
    fractions = numbers % 1 != 0
    is_text = numbers.isna().any() or numbers[fractions].nunique() < text[fractions].nunique()
    labels = text.to_numpy(dtype=str) if is_text else numbers.to_numpy()
    return labels[codes], dict(zip(labels.tolist(), text, strict=True))


def _numbers(column: pd.Series, name: str, dialect: Dialect, file: Path) -> np.ndarray:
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
    if dialect.decimal == "." and decimal_mark([list(cells[commas])]) == ".":
        refuse(
            commas, "where the comma may mark decimals or thousands. Save numbers with a decimal point only."
        )
    if dialect.decimal == "," or commas.any():
        cause = "among decimal commas. Use one decimal mark, and none for thousands."
        refuse(cells.str.contains(".", regex=False), cause)
    plain = cells.str.lower().str.replace(",", ".").replace({"true": "1", "false": "0", "": "nan"})
    unreadable = pd.to_numeric(plain, errors="coerce").isna() & (plain != "nan")
    refuse(unreadable, "which is not a number. Mend it; a missing output is an empty cell.")
    return pd.concat([column[~text].astype(float), plain.astype(float)]).sort_index().to_numpy(copy=True)
