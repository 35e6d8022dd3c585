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
    with calamine.load_workbook(file) as book:
        names = [own.name for own in book.sheets_metadata if own.typ == calamine.SheetTypeEnum.WorkSheet]
        texts = {name: _as_csv(book.get_sheet_by_name(name, load_merged_cells=True)) for name in names}
    sheets = {name: io.StringIO(text) for name, text in texts.items() if text}
    if not sheets:
        raise UserError(f"{file} has no rows of numbers. If they are formulas, save it from a spreadsheet.")
    for name, text in sheets.items():
        if len(sheets) == 1:
            yield from _table(text, file, ",")
        else:
            for array in _table(text, file / name, ","):
                yield replace(array, name=f"{name}.{array.name.lstrip('.')}".rstrip("."))


def _as_csv(sheet: Any) -> str:
    """A sheet from its first column in use, or nothing if it has no numbers."""
    rows = [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)]
    if not any(is_value(cell) for row in rows[:TOP_LINES] for cell in row):
        return ""
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        if top < len(rows) and left < len(rows[top]):  # A merged cell is in each of its rows.
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    first = [any(column) for column in zip(*rows, strict=True)].index(True)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(row[first:] for row in rows)
    return text.getvalue()


def _as_text(cell: Any) -> str:
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return str(int(cell))
    return str(getattr(cell, "value", cell))  # An error such as #DIV/0! has a value.


def read_parquet(file: Path) -> Iterator[Stored]:
    """A column of lists is an array with a row for each of the table's."""
    parquet = library("pyarrow.parquet", "parquet", file)
    import pyarrow as pa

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
    *columns, whole = arrays_of(frame.set_axis(frame.index + 1), [list(plain)], file)
    yield from (_of_lists(name, column, whole) for name, column in nested.items())
    yield from columns
    if not nested:
        yield whole


def _of_lists(name: str, column: Any, table: Stored) -> Stored:
    import pyarrow as pa
    from pyarrow import compute

    shape = [len(column)]
    while pa.types.is_nested(column.type):
        lengths = compute.list_value_length(column).unique().to_pylist()
        if len(lengths) > 1:
            cause = f"The lists in column {name} of {table.file} differ in length. Give each value a row."
            return refused(name, table.file, UserError(cause))
        shape, column = shape + lengths, compute.list_flatten(column)
    values = column.to_numpy().reshape(shape)
    return Stored.of(name, table.file, values, labels=table.labels, spellings=table.spellings)


def _table(stream: TextIO, file: Path, separator: str | None = None) -> Iterator[Stored]:
    lines = _next_lines(stream, 0, file)
    top = [line.rstrip("\n") for line in lines[:TOP_LINES]]
    dialect = dialect_of(top, separator or separator_of(lines), file, certain=bool(separator))
    # Files that were joined end to end repeat their header.
    above = lines[: dialect.start]
    heading = {line for line in above if not any(map(is_value, cells_of(line, dialect.separator)))}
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
    frame = _without_totals(pd.concat(frames))
    return arrays_of(frame, dialect.headers, file, dialect.decimal, dialect.positions)


def _without_totals(frame: pd.DataFrame) -> pd.DataFrame:
    """Less a last row that is headed Total or Mean, unless that is a label which other rows have too."""
    last = frame.iloc[-1].dropna()
    if len(frame) == 1 or last.empty or not TOTALS.fullmatch(str(last.iloc[0])):
        return frame
    return frame.iloc[:-1] if (frame[last.index[0]] == last.iloc[0]).sum() == 1 else frame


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
        if (len(line.split()) if separator == " " else line.count(separator) + 1) != width:
            _check_width(line, dialect, f"Line {number} of {file}")
    case = case_column(dialect.headers)
    frame = pd.read_csv(
        io.BytesIO("".join(lines.values()).encode()),
        sep=r"\s+" if separator == " " else separator,
        decimal=dialect.decimal,
        header=None,
        names=range(width),
        dtype=None if case is None else {case: object},
        index_col=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
    )
    return frame.set_axis(np.fromiter(lines, int))


def _check_width(line: str, dialect: Dialect, place: str) -> None:
    """A row may leave out empty cells at its end. Between spaces, nothing shows which cells it lacks."""
    cells = len(cells_of(line.rstrip("\n"), dialect.separator))
    if cells > dialect.width:
        cause = "Is there a separator within a value?"
    elif cells < dialect.width and not line.endswith("\n"):
        cause = "The file looks truncated."
    elif cells < dialect.width and dialect.separator == " ":
        cause = "Write nan for a missing value."
    else:
        return
    raise UserError(f"{place} has {cells} cells, where the table has {dialect.width}. {cause}")
