"""How a table was written: its separator, its decimal mark, and which lines are its header."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mode

import numpy as np

from opnet.data.times import is_time
from opnet.errors import UserError

NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?((\d[\d.,]*|[.,]\d+)([ed][-+]?\d+|[-+]\d{3})?|nan|inf)", re.I)
#: As accountants write numbers, or with spaces between thousands. In a row of units, (1) is no number.
TYPED = re.compile(r"\(\d[\d.,]+\)|\d[\d.,]*-|[-+\N{MINUS SIGN}]?\d{1,3}([\s']\d{3})+([.,]\d+)?")
REAL = r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
COMPLEX = re.compile(rf"\(?([-+]?{REAL} ?[-+]-? ?|[-+]?){REAL}(?-i:[ij])\)?", re.IGNORECASE)
#: Between spaces, a name keeps its unit and COMSOL's settings: T (K) @ t=0.1, a=2.
SPACED_NAME = re.compile(r'"[^"]*"|\S+(?: \((?:[^()]|\([^()]*\))*\)| \[[^]]*\])?(?: @ (?:\S+[,;] )*\S+)?')
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
#: A spreadsheet's #DIV/0! or #N/A is a value, and no comment.
COMMENT = re.compile(r" *(#(?![A-Z/0]+[!?]|N/A|##+[,;\t])|%(?![,;\t])|!|//|```)[#% ]*")
#: In place of a number: a missing value, or a spreadsheet's error.
NO_NUMBER = re.compile(r"n/a|#N/A|#[A-Z/0]+[!?]", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """`headers` are the rows that may name the columns (one may hold units). Values follow `start` lines.

    A header of numbers gives the columns' `positions`.
    """

    separator: str
    headers: list[list[str]]
    start: int
    width: int
    decimal: str
    positions: np.ndarray | None = None


def is_value(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or TYPED.fullmatch(cell) or COMPLEX.fullmatch(cell) or is_time(cell))


def separator_of(lines: list[str]) -> str:
    if lines and (stated := re.fullmatch(r'"?sep=([,;\t|])"?\s*', lines[0])):  # as Excel is told
        return stated[1]
    last = list(islice((line for line in reversed(lines) if line.strip() and not COMMENT.match(line)), 20))
    for separator in ";\t|,":
        if 2 * sum(separator in line for line in last) >= len(last):
            return separator
    return " " if all(len(line.split()) > 1 for line in last[:3]) else ","


def dialect_of(lines: list[str], separator: str, file: Path, certain: bool = False) -> Dialect:
    """From a file's first lines, among which may be titles, names, units and comments.

    Unless the separator is `certain`, a comma may turn out to be the decimal mark of a single column.
    """
    rows = [[] if line.startswith(("sep=", "```")) else cells_of(line, separator) for line in lines]
    filled = [sum(map(bool, row)) for row in rows]
    numbers = [
        0 if COMMENT.match(line) else sum(map(is_value, row)) for line, row in zip(lines, rows, strict=True)
    ]
    if not any(numbers):
        raise UserError(f"{file} has no rows of numbers.")
    width = mode(len(row) for row, count in zip(rows, numbers, strict=True) if count)
    used = max(count for row, count in zip(rows, filled, strict=True) if len(row) == width)

    def is_values(at: int) -> bool:
        """A title may hold a number too."""
        signs = [len(rows[at]) == width, numbers[at] == filled[at], 2 * filled[at] > used]
        return numbers[at] > 0 and sum(signs) >= 2

    first = next(filter(is_values, range(len(rows))))
    decimal = decimal_mark(rows[first:])
    if _counts_columns(rows[first]) and max(filled[:first], default=0) < used:
        return Dialect(separator, [rows[first]], first + 1, width, decimal)
    if (positions := _positions_after_label(rows[first:])) is not None:
        return Dialect(separator, [rows[first]], first + 1, width, decimal, positions)
    while first and _spoilt_values(lines[first - 1], rows[first - 1], used == 1 and any(filled[: first - 1])):
        first -= 1
        numbers[first] = 1
    above = [at for at in range(first) if filled[at] and not numbers[at]]
    may_be_one_column = not certain and separator == "," and used == 2
    if may_be_one_column and all(DECIMAL_COMMA.fullmatch(line) for line in lines[first:] if "," in line):
        if above and filled[above[-1]] == 1:
            used = width = 1  # One name over "1,5": a single column with decimal commas.
        elif not any(2 <= filled[at] <= width for at in above):
            raise UserError(
                f"Line {first + 1} of {file}, '{lines[first]}', may be two numbers or one with a decimal "
                "comma. Name the columns in a first line."
            )
    for at in above:
        rows[at] = _names_of(lines[at], rows[at], separator, width)
    if above and len(rows[above[-1]]) == width - 1 and _has_row_names(lines[first:], separator):
        rows[above[-1]].insert(0, "")  # as R writes a table
    headers = _headers(above, rows, lines, used, width, file)
    if headers:
        first = next(at for at in range(headers[-1] + 1, first + 1) if numbers[at])
        width = max(width, *(len(rows[at]) for at in headers))
    if width == 1 and separator == ",":
        separator = ";"  # Any comma is within a number.
    return Dialect(separator, [rows[at] for at in headers], first, width, decimal)


def _counts_columns(row: list[str]) -> bool:
    """Whether a row is 0, 1, 2 and so on, as pandas heads an array."""
    cells = [cell for cell in row if cell and cell.lower() != "case"]
    return len(cells) > 2 and cells == [str(index) for index in range(len(cells))]


def _names_of(line: str, cells: list[str], separator: str, width: int) -> list[str]:
    """A line of text as a name for each column, if it can be. A comment may have another separator."""
    comment = COMMENT.match(line)
    if (len(cells) == width and not cells[0].endswith(",")) or not (comment or separator == " "):
        return cells
    line = line[comment.end() if comment else 0 :].strip()
    listed = [] if "@" in line else re.split(r"\s*[,;]\s*", line)
    options = [listed, SPACED_NAME.findall(line), re.split(r"\s{2,}|\t", line)]
    for names in options:
        if len(names) == width:
            return [name.strip('"') for name in names]
    return cells


def _headers(
    above: list[int], rows: list[list[str]], lines: list[str], used: int, width: int, file: Path
) -> list[int]:
    """Of the lines of text `above` the values, the last two that have a cell for each column in use."""
    # The column that numbers the rows may have an empty cell for a name.
    fewest = max(used - 1, min(used, 2))
    named = [
        at for at in above if fewest <= sum(map(bool, rows[at])) + (not rows[at][0] and used == 2) <= width
    ]
    # A line such as "% Length unit: m" may have as many words as there are columns.
    named = [at for at in named if not any(cell.endswith(":") for cell in rows[at])] or named[-1:]
    headers = [at for at in named if len(rows[at]) >= used]
    short = [at for at in named if at not in headers and not COMMENT.match(lines[at])]
    if short and not headers:
        raise UserError(
            f"Line {short[-1] + 1} of {file} has {used - 1} names for {used} columns, so the first or the "
            "last column may be the one without. Name every column."
        )
    is_comsol = len(above) > 2 and all(lines[at].startswith("%") for at in above)
    return headers[-1:] if is_comsol else headers[-2:]


def _has_row_names(lines: list[str], separator: str) -> bool:
    """Whether each row starts with a quoted cell, and goes on with some that are not."""
    rows = [line for line in lines if line.strip()]
    return all(row.startswith('"') and row.count('"') < 2 * len(cells_of(row, separator)) for row in rows)


def _positions_after_label(rows: list[list[str]]) -> np.ndarray | None:
    """The numbers in the first row, if its first cell heads a column of case labels or of row numbers."""
    corner, *cells = rows[0]
    below = [row[0] for row in rows[1:] if any(row)]
    counts = [[str(start + row) for row in range(len(below))] for start in (0, 1)]
    heads_labels = corner.lower() == "case" or (not corner and below and below in counts)
    if len(cells) < 2 or not heads_labels:
        return None
    try:
        return np.array([cell.replace(",", ".") for cell in cells if cell], dtype=float)
    except ValueError:
        return None


def cells_of(line: str, separator: str) -> list[str]:
    """A line's cells. NumPy writes its header as a comment, so a comment's are read too."""
    comment = COMMENT.match(line)
    line = line[comment.end() if comment else 0 :].strip(" ")
    line = line.replace("\t", " ") if separator == " " else line
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def decimal_mark(rows: list[list[str]]) -> str:
    """A comma, if some cell shows it beyond doubt. It then holds for every column."""
    commas = (cell for row in rows for cell in row if "," in cell and DECIMAL_COMMA.fullmatch(cell))
    return "," if any(not GROUPED.fullmatch(cell) for cell in commas) else "."


def _spoilt_values(line: str, row: list[str], under_one_name: bool) -> bool:
    """Whether a row without numbers, just above the values, is values too, and so must not pass for units."""
    if under_one_name and not COMMENT.match(line):
        return bool(NO_NUMBER.fullmatch(line) or re.search(r'^""$|(^|\s)[-+(]?\d', line))
    return bool(row) and all(map(NO_NUMBER.fullmatch, row))


class MarksOfThousands:
    """Watches a table's text for numbers such as 1.250, whose mark may stand for decimals or for thousands.

    Any other number with a mark, such as 0.5, settles it for the whole table.
    """

    def __init__(self, dialect: Dialect) -> None:
        # Spreadsheets that group digits by points separate cells by neither commas nor spaces.
        self.watching, self.single = dialect.separator not in ", ", dialect.width == 1
        self.doubtful: tuple[int, str] | None = None
        self.has_integers = False

    def watch(self, lines: dict[int, str]) -> None:
        if not self.watching:
            return
        for number, line in lines.items():
            if COMMENT.match(line):
                continue
            for cell in (cell.strip(' "\n') for cell in re.split("[;\t|]", line)):
                self.has_integers |= cell.isdigit()
                if GROUPED.fullmatch(cell):
                    # Alone in a column, a point is in doubt only in 1.250, which has a zero to spare.
                    if not self.single or "," in cell or cell.endswith("0"):
                        self.doubtful = self.doubtful or (number, cell)
                elif FRACTION.fullmatch(cell):
                    self.watching, self.doubtful = False, None
                    return

    def refuse_doubt(self, file: Path) -> None:
        if self.doubtful is None:
            return
        line, cell = self.doubtful
        if self.has_integers or not self.single or "," in cell:
            raise UserError(
                f"Line {line} of {file} has '{cell}', where the mark may stand for decimals or thousands. "
                "Save the numbers without a mark for thousands, or with other than three decimals."
            )
