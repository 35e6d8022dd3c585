"""A table's cells as numbers, however they were typed, and its columns as named arrays."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from opnet.data.arrays import Stored
from opnet.data.dialect import COMPLEX, DECIMAL_COMMA, NUMBER, decimal_mark
from opnet.data.times import HOURS_MINUTES, is_time, parse_times, seconds
from opnet.errors import UserError

#: Other ways to write a number, each with the plain one: signs, then Fortran's exponents, then thousands.
REWRITES = {
    "[\N{MINUS SIGN}\N{EN DASH}]": "-",
    r"^(?:\(([\d.,]+)\)|([\d.,]+)-)$": r"-\1\2",
    r"[dq](?=[-+]?\d+$)": "e",
    r"(\.\d+)(?=[-+]\d{3}$)": r"\1e",
    r"[ '\N{RIGHT SINGLE QUOTATION MARK}](?<=\d.)(?=\d{3}(\D|$))": "",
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
    columns = {key: own for key, own in frame.items() if key in header or pd.notna(own.array).any()}
    lines, case = frame.index.to_numpy(), case_column(headers)
    labels, spellings = (None, {}) if case is None else _labels(columns[case], file)
    complex_keys = {key for key, column in columns.items() if _is_complex(column)}

    def numbers(key: int) -> np.ndarray:
        return _numbers(columns[key], header.get(key, str(key + 1)), decimal, key in complex_keys, file)

    def table(keys: list[int]) -> np.ndarray:
        return np.stack(list(map(numbers, keys)), axis=1)

    stored = partial(Stored, file=file, itemsize=8, lines=lines, labels=labels, spellings=spellings)
    for key, name in dict.fromkeys(names):
        if not NUMBER.fullmatch(name):
            yield stored(
                name.lstrip("."),
                shape=lines.shape,
                fetch=partial(numbers, key),
                is_complex=key in complex_keys,
                as_typed=columns[key].tolist,
                guess=_guess(columns[key], name),
            )
    whole = [key for key in columns if key != case]
    if names and 0 not in header and 0 in whole:
        whole.remove(0)  # A first column without a name numbers the rows.
    if not names and len(whole) > 2:
        first_line = pd.to_numeric(frame.iloc[0][whole], errors="coerce").to_numpy(dtype=float)
        yield Stored.of(".header", file, first_line)
    elif positions is not None:
        yield Stored.of(".header", file, positions)
    titles = [header.get(key, "") for key in whole]
    is_titled = len(set(titles)) == len(titles) and all(own and not NUMBER.fullmatch(own) for own in titles)
    yield stored(
        "",
        shape=(len(lines), len(whole)),
        fetch=partial(table, whole),
        is_complex=bool(complex_keys.intersection(whole)),
        columns=titles if is_titled else [],
        positions=positions,
    )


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
    if is_text:
        _refuse_lookalikes(text, file)
    labels = text.to_numpy(dtype=str) if is_text else numbers.to_numpy()
    return labels[codes], dict(zip(labels.tolist(), text, strict=True))


def _refuse_lookalikes(labels: pd.Series, file: Path) -> None:
    """A label of a letter or two may well differ from another by its capitals alone."""
    first_spelling: dict[str, str] = {}
    for label in labels[labels.str.len() > 2]:
        other = first_spelling.setdefault(label.lower().rstrip("."), label)
        if other != label:
            raise UserError(
                f"{file} has the cases '{other}' and '{label}', which may be one. "
                "Spell them alike, or tell them apart by more than a capital or a full stop."
            )


def _guess(column: pd.Series, name: str) -> str:
    if column.dtype.kind != "O" or column.empty or not HOURS_MINUTES.fullmatch(first := str(column.iloc[0])):
        return ""
    return f"In {name}, '{first}' is read as hours and minutes. For minutes and seconds, write 00:{first}."


def _is_complex(column: pd.Series) -> bool:
    if column.dtype.kind != "O":
        return False
    texts = (cell.strip() for cell in column.unique() if isinstance(cell, str))
    return any(text.endswith(("i", "j", ")")) and COMPLEX.fullmatch(text) for text in texts)


def _numbers(column: pd.Series, name: str, decimal: str, is_complex: bool, file: Path) -> np.ndarray:
    """The cells that pandas left as text are mended, or refused by their line."""
    if column.dtype.kind in "mM":
        return seconds((column.dt.tz_convert(None) if hasattr(column.dtype, "tz") else column).to_numpy())
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(dtype=np.float32 if column.dtype == np.float32 else float, copy=True)
    is_text = np.array([isinstance(cell, str) for cell in column.to_numpy()])
    values = np.full(len(column), np.nan, complex if is_complex else float)
    values[~is_text] = column[~is_text].astype(float)
    # Each distinct text is read once. `cells` is indexed by its place among them.
    codes, texts = pd.factorize(column[is_text].to_numpy())
    cells = pd.Series([unicodedata.normalize("NFKC", text).strip(" \t\0") for text in texts], dtype=object)
    cells = cells[~cells.str.lower().isin(["", "nan", "na", "n/a"])]
    if cells.empty:
        return values

    def refuse(wrong: pd.Series, cause: str) -> None:
        if wrong.any():
            code = wrong.idxmax()
            line = column.index[is_text][np.argmax(codes == code)]
            raise UserError(f"Line {line} of {file} has '{texts[code][:40]}' in column {name}, {cause}")

    if is_time(cells.iloc[0]):
        found = pd.Series(parse_times(cells, f"Column {name} of {file}"), cells.index)
        refuse(found.isna(), "which is not a time like the others.")
    else:
        if np.isnan(values).all():
            cells = _without_unit(cells)
        found = _plain(cells, decimal, refuse).map(partial(_number, is_complex=is_complex))
        refuse(found.isna(), "which is not a number. Mend it; a missing output is an empty cell.")
    values[is_text] = found.reindex(range(len(texts))).to_numpy()[codes]
    return values


def _without_unit(cells: pd.Series) -> pd.Series:
    """Less a unit that every cell has beside its number."""
    first = cells.iloc[0]
    if not re.match(WITH_UNIT, first) or NUMBER.fullmatch(first) or COMPLEX.fullmatch(first):
        return cells
    parts = cells.str.extract(WITH_UNIT)
    return parts[0] if parts[1].nunique(dropna=False) == 1 else cells


def _plain(cells: pd.Series, decimal: str, refuse: Callable[[pd.Series, str], None]) -> pd.Series:
    """Cells as Python writes numbers."""
    cells = cells.str.lower().replace({"true": "1", "false": "0"})
    for pattern, plain in REWRITES.items():
        cells = cells.str.replace(pattern, plain, regex=True)
    if decimal == ".":
        decimal = decimal_mark([list(cells)])
    # 1,250 alone is in doubt; 1,250.5 or 1,250,000 in the same column settles it.
    for mark, other in (".,", ",."):
        grouped = cells.str.fullmatch(THOUSANDS[mark])
        if (cells[grouped].str.count("[.,]") > 1).any():
            cells, decimal = cells.mask(grouped, cells.str.replace(other, "")), mark
            break
    if decimal == ".":
        commas = cells.str.fullmatch(DECIMAL_COMMA.pattern)
        refuse(commas, "where the comma may mark decimals or thousands. Use decimal points only.")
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
