"""Tables as people, spreadsheets and solvers save them: text, workbooks and Parquet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd

from opnet.data import tecplot
from opnet.data.arrays import Stored, library, refused
from opnet.data.columns import arrays_of, case_column
from opnet.data.dialect import (
    COMMENT,
    Dialect,
    MarksOfThousands,
    cells_of,
    dialect_of,
    is_value,
    separator_of,
)
from opnet.errors import UserError
from opnet.files import open_text
from opnet.memory import require_memory

#: A quoted cell, and its closing quote if the text has it.
QUOTED = re.compile(r'(?:^|[,;\t|]) *"(?:[^"]|"")*("|\Z)')
#: Between spaces: a comment after the values, and a minus sign that fills Fortran's field to its edge.
NO_SPACE = re.compile(r"(?<=\d)(?: +#(?![A-Z/0]+[!?]|N/A).*|(?=-\d*\.\d+(?:[EeDd][-+]\d+)?(?:[\s-]|$)))")
TOTALS = re.compile(r"\W*(grand )?(totals?|sum|mean|average)\W*", re.IGNORECASE)
MOST_LINES_IN_CELL = 200
#: The parsed table, and the columns taken from it, are in memory together. The text is read in pieces.
MEMORY_PER_BYTE, PIECE, TOP_LINES = 4, 2**22, 200
#: About so many bytes of text come of each byte of a compressed table.
UNPACKED = 3


def read_text(file: Path) -> Iterator[Stored]:
    packed = file.suffix.lower() == ".gz"
    require_memory(file.stat().st_size * MEMORY_PER_BYTE * (UNPACKED if packed else 1), f"Reading {file}")
    with open_text(file) as stream:
        is_tecplot = tecplot.VARIABLES.search(stream.read(2**12))
        stream.seek(0)
        if not is_tecplot:
            return _table(stream, file)
        frame, names = tecplot.tecplot_table(stream.read(), file)
        return arrays_of(frame, [names], file)


def read_workbook(file: Path) -> Iterator[Stored]:
    """Several sheets of numbers are like the files of a folder."""
    import python_calamine as calamine

    require_memory(file.stat().st_size * MEMORY_PER_BYTE * UNPACKED**2, f"Reading {file}")
    sheets = {}
    with calamine.load_workbook(file) as book:
        for name in (own.name for own in book.sheets_metadata if own.typ == calamine.SheetTypeEnum.WorkSheet):
            sheet = book.get_sheet_by_name(name, load_merged_cells=True)
            cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            rows = [list(map(_as_text, row)) for row in cells]
            for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
                if top < len(rows) and left < len(rows[top]):  # A merged cell is in each of its rows.
                    for row in rows[top + 1 : bottom + 1]:
                        row[left] = rows[top][left]
            if any(is_value(cell) for row in rows[:TOP_LINES] for cell in row):
                used = [any(column) for column in zip(*rows, strict=True)].index(True)
                sheets[name] = io.StringIO()
                csv.writer(sheets[name], lineterminator="\n").writerows(row[used:] for row in rows)
    if not sheets:
        raise UserError(f"{file} has no rows of numbers. If they are formulas, save it from a spreadsheet.")
    for name, text in sheets.items():
        text.seek(0)
        if len(sheets) == 1:
            yield from _table(text, file, ",")
        else:
            for array in _table(text, file / name, ","):
                yield replace(array, name=f"{name}.{array.name.lstrip('.')}".rstrip("."))


def _as_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    return str(getattr(cell, "value", cell))  # An error such as #DIV/0! has a value.


def read_parquet(file: Path) -> Iterator[Stored]:
    """A column of lists is an array with a row for each of the table's."""
    parquet = library("pyarrow.parquet", "parquet", file)
    import pyarrow as pa
    import pyarrow.compute

    with parquet.ParquetFile(file) as source:
        layout = source.metadata
        groups = map(layout.row_group, range(layout.num_row_groups))
        count = sum(group.column(at).num_values for group in groups for at in range(layout.num_columns))
        require_memory(3 * 8 * count, f"Reading {file}")
        table = source.read().flatten()
    plain, nested = {}, {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_nested(column.type):
            nested[name] = column
        elif not name.startswith("__index_level_"):
            is_date = pa.types.is_date(column.type)
            plain[name] = (column.cast(pa.timestamp("s")) if is_date else column).to_pandas()
    frame = pd.DataFrame(dict(enumerate(plain.values())), index=range(len(table)))
    columns = list(arrays_of(frame.set_axis(frame.index + 1), [list(plain)], file))
    for name, column in nested.items():
        shape = [len(column)]
        while pa.types.is_nested(column.type):
            lengths = pa.compute.list_value_length(column).unique().to_pylist()
            shape, column = [*shape, *lengths], pa.compute.list_flatten(column)
            if len(lengths) > 1:
                error = UserError(
                    f"The lists in column {name} of {file} differ in length. Give each value a row."
                )
                yield refused(name, file, error)
                break
        else:
            labels, spellings = columns[-1].labels, columns[-1].spellings
            yield Stored.of(name, file, column.to_numpy().reshape(shape), labels=labels, spellings=spellings)
    yield from columns[:-1] if nested else columns


def _table(stream: TextIO, file: Path, separator: str | None = None) -> Iterator[Stored]:
    lines = _next_lines(stream, 0, file)
    top = [line.rstrip("\n") for line in lines[:TOP_LINES]]
    dialect = dialect_of(top, separator or separator_of(lines), file, certain=bool(separator))
    # Files that were joined end to end repeat their header.
    heading = {
        line for line in lines[: dialect.start] if not any(map(is_value, cells_of(line, dialect.separator)))
    }
    frames, done, lines = [], dialect.start, lines[dialect.start :]
    marks = MarksOfThousands(dialect)
    while lines:
        numbered = {number: line for number, line in enumerate(lines, done + 1) if line not in heading}
        marks.watch(numbered)
        frames.append(_cells(numbered, dialect, file))
        done += len(lines)
        lines = _next_lines(stream, done, file)
    if not any(map(len, frames)):
        raise UserError(f"{file} has no rows of numbers below its header.")
    marks.refuse_doubt(file)
    return arrays_of(
        _without_totals(pd.concat(frames)), dialect.headers, file, dialect.decimal, dialect.positions
    )


def _without_totals(frame: pd.DataFrame) -> pd.DataFrame:
    """Less a last row that is headed Total or Mean, unless that is a label which other rows have too."""
    key = frame.iloc[-1].first_valid_index()
    last = frame[key].iloc[-1] if key is not None else None
    if isinstance(last, str) and TOTALS.fullmatch(last) and len(frame) > 1 == (frame[key] == last).sum():
        return frame.iloc[:-1]
    return frame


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
    if lines and not re.search("[,;|\t]", lines[-1]) and NO_SPACE.search("".join(lines)):
        return [line if COMMENT.match(line) else NO_SPACE.sub(" ", line) for line in lines]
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
        dtype=None if (case := case_column(dialect.headers)) is None else {case: object},
        index_col=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
    )
    return frame.set_axis(np.fromiter(lines, int))
