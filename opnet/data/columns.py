"""A table's cells as numbers, however they were typed, and its columns as named arrays."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from opnet.data.arrays import Stored
from opnet.data.dialect import COMPLEX, DECIMAL_COMMA, NUMBER, decimal_mark
from opnet.data.times import is_time, parse_times, seconds
from opnet.errors import UserError

#: Other ways to write a number, each with the plain one: signs, then Fortran's exponents, then thousands.
REWRITES = {
    "[\N{MINUS SIGN}\N{EN DASH}]": "-",
    r"^\(([\d.,]+)\)$|^([\d.,]+)-$": r"-\1\2",
    r"(?<=[\d.])[dq](?=[-+]?\d+$)|(?<=\.\d)(\d*)(?=[-+]\d{3}$)": r"\1e",
    r"(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}([ '\N{RIGHT SINGLE QUOTATION MARK}.,]|$))": "",
}
#: By the decimal mark: a number with the other mark between its thousands.
THOUSANDS = {".": r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(\.\d*)?", ",": r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+(,\d*)?"}
WITH_UNIT = r"^([-+]?[\d.,]+(?:[eE][-+]?\d+)?) ?([^\W\d_]\S*|°\S*)$"
#: COMSOL writes a column for each time or parameter: T (K) @ t=0.1, a=2.
SETTING = re.compile(r"([^\s=,;@]+)\s*=\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)")


def arrays_of(
    frame: pd.DataFrame,
    headers: Sequence[Sequence[str]],
    file: Path,
    decimal: str = ".",
    positions: np.ndarray | None = None,
) -> Iterator[Stored]:
    """Each named column, and the table as a whole, less its `case` column.

    The columns of `frame` are numbered from 0, and its index has each row's line in the file.
    """
    if headers and any("@" in name for name in headers[-1]):
        frame, headers = _by_settings(frame, headers[-1])
    names = [(key, name) for row in headers for key, name in enumerate(row) if any(map(str.isalnum, name))]
    header = dict(reversed(names))
    frame = frame[[key for key in frame if key in header or frame[key].notna().any()]]
    rows, case = frame.index.to_numpy(), case_column(headers)
    labels, spellings = (None, {}) if case is None else _labels(frame[case], file)
    complex_columns = {key for key in frame if _is_complex(frame[key])}

    def fetch(keys: list[int]) -> np.ndarray:
        columns = [
            _numbers(frame[key], header.get(key, f"{key + 1}"), decimal, key in complex_columns, file)
            for key in keys
        ]
        return np.stack(columns, axis=1) if len(keys) > 1 else columns[0]

    def stored(name: str, keys: list[int], shape: tuple[int, ...], **others: Any) -> Stored:
        others |= {"lines": rows, "labels": labels, "spellings": spellings}
        return Stored(name, file, shape, 8, partial(fetch, keys), bool(complex_columns & {*keys}), **others)

    for key, name in dict.fromkeys(names):
        if not NUMBER.fullmatch(name):
            yield stored(name.lstrip("."), [key], (len(frame),), as_typed=frame[key].tolist)
    # A first column without a name numbers the rows.
    whole = [key for key in frame if key != case and (key or key in header or not names)]
    first_line = positions
    if not names and len(whole) > 2:
        first_line = pd.to_numeric(frame[whole].iloc[0], errors="coerce").to_numpy(dtype=float)
    if first_line is not None:
        yield Stored.of(".header", file, first_line)
    titles = [header.get(key, "") for key in whole]
    if len(set(titles)) < len(titles) or any(not title or NUMBER.fullmatch(title) for title in titles):
        titles = []
    yield stored("", whole, (len(frame), len(whole)), columns=titles, positions=positions)


def case_column(headers: Sequence[Sequence[str]]) -> int | None:
    return next((key for row in headers for key, name in enumerate(row) if name.lower() == "case"), None)


def _by_settings(frame: pd.DataFrame, names: Sequence[str]) -> tuple[pd.DataFrame, list[list[str]]]:
    """Columns such as 'u @ t=0.1' under one another, with a column for each of their settings."""
    common, groups = {}, dict[tuple, dict[str, pd.Series]]()
    for key, title in enumerate(names):
        name, _, rest = title.partition("@")
        if settings := tuple(SETTING.findall(rest)):
            groups.setdefault(settings, {})[name.strip()] = frame[key]
        else:
            common[title] = frame[key]
    if not groups or len(common) + sum(map(len, groups.values())) < len(names):
        return frame, [list(names)]
    long = pd.concat(
        pd.DataFrame(common | {name: float(value) for name, value in settings} | columns)
        for settings, columns in groups.items()
    )
    return long.set_axis(range(long.shape[1]), axis=1), [list(long.columns)]


def _labels(column: pd.Series, file: Path) -> tuple[np.ndarray, dict[object, str]]:
    """Each row's case, as a number if all are numbers, and how each case is spelled."""
    if column.isna().any():
        raise UserError(f"Line {column.isna().idxmax()} of {file} has no case. Give every row its case.")
    codes, cells = pd.factorize(column)
    text = pd.Series(cells).astype(str).str.normalize("NFKC").str.strip()
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    # 1.1 and 1.10 are two labels, but 1 and 1.0 are one.
    fractions = numbers % 1 != 0
    is_text = numbers.isna().any() or numbers[fractions].nunique() < text[fractions].nunique()
    words = text[text.str.len() > 2].drop_duplicates() if is_text else text[:0]
    alike = words[words.str.lower().str.rstrip(".").duplicated(keep=False)].sort_values(
        key=lambda own: own.str.lower()
    )
    if len(alike):
        raise UserError(
            f"{file} has the cases '{alike.iloc[0]}' and '{alike.iloc[1]}', which may be one. "
            "Spell them alike, or tell them apart by more than a capital or a full stop."
        )
    labels = text.to_numpy(dtype=str) if is_text else numbers.to_numpy()
    return labels[codes], dict(zip(labels.tolist(), text, strict=True))


def _is_complex(column: pd.Series) -> bool:
    return column.dtype.kind == "O" and any(COMPLEX.fullmatch(str(cell).strip()) for cell in column.unique())


def _numbers(column: pd.Series, name: str, decimal: str, is_complex: bool, file: Path) -> np.ndarray:
    """The cells that pandas left as text are mended, or refused by their line."""
    if column.dtype.kind in "mM":
        return seconds((column.dt.tz_convert(None) if hasattr(column.dtype, "tz") else column).to_numpy())
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=np.float32 if column.dtype == np.float32 else float, copy=True)
    is_text = np.array([isinstance(cell, str) for cell in column.to_numpy()])
    values = np.full(len(column), np.nan, complex if is_complex else float)
    values[~is_text] = column[~is_text].astype(float)
    # Each distinct text is read once, under the first line that has it.
    codes, texts = pd.factorize(column[is_text])
    lines = column.index[is_text][np.unique(codes, return_index=True)[1]]
    cells = pd.Series([unicodedata.normalize("NFKC", text).strip(" \t\0") for text in texts], dtype=object)

    def refuse(wrong: Any, cause: str) -> None:
        if wrong.any():
            at = int(np.argmax(wrong))
            raise UserError(f"Line {lines[at]} of {file} has '{texts[at][:40]}' in column {name}, {cause}")

    filled = ~cells.str.lower().isin(["", "nan", "na", "n/a"])
    found = np.full(len(cells), np.nan, values.dtype)
    if filled.any() and is_time(cells[filled].iloc[0]):
        found[filled] = parse_times(cells[filled], f"Column {name} of {file}")
        refuse(filled & np.isnan(found), "which is not a time like the others.")
    elif filled.any():
        plain = _plain(
            cells[filled], decimal, every_cell=np.isnan(values).all(), refuse=_among(refuse, filled)
        )
        found[filled] = [_number(cell, is_complex) for cell in plain]
        refuse(filled & np.isnan(found), "which is not a number. Mend it; a missing output is an empty cell.")
    values[is_text] = found[codes]
    return values


def _among(refuse: Any, chosen: pd.Series) -> Any:
    return lambda wrong, cause: refuse(wrong.reindex(chosen.index, fill_value=False), cause)


def _plain(cells: pd.Series, decimal: str, every_cell: bool, refuse: Any) -> pd.Series:
    """Cells as Python writes numbers. A unit is dropped if `every_cell` of the column has the same."""
    if every_cell and re.match(WITH_UNIT, cells.iloc[0]) and not NUMBER.fullmatch(cells.iloc[0]):
        number, unit = (own for _, own in cells.str.extract(WITH_UNIT).items())
        if not COMPLEX.fullmatch(cells.iloc[0]) and (unit == unit.iloc[0]).all():
            cells = number
    cells = cells.str.lower().replace({"true": "1", "false": "0"})
    for pattern, plain in REWRITES.items():
        cells = cells.str.replace(pattern, plain, regex=True)
    if decimal == ".":
        decimal = decimal_mark([list(cells)])
    for mark, pattern in THOUSANDS.items():
        # 1,250 alone is in doubt; 1,250.5 or 1,250,000 in the same column settles it.
        grouped, other = cells.str.fullmatch(pattern), "," if mark == "." else "."
        if (cells[grouped].str.count("[.,]") > 1).any():
            cells, decimal = cells.mask(grouped, cells.str.replace(other, "")), mark
            break
    if decimal == ".":
        commas = cells.str.fullmatch(DECIMAL_COMMA.pattern)
        refuse(
            commas, "where the comma may mark decimals or thousands. Save numbers with a decimal point only."
        )
        return cells
    points = cells.str.contains(".", regex=False)
    refuse(points, "among decimal commas. Use one decimal mark, and none for thousands.")
    return cells.str.replace(",", ".")


def _number(cell: str, is_complex: bool) -> complex:
    try:
        if is_complex:
            return complex(re.sub(r"i(?=\)?$)", "j", cell.replace(" ", "").replace("+-", "-")))
        return np.nan if "_" in cell else float(cell)
    except ValueError:
        return np.nan
