"""Dates as Unix time and durations as seconds. A date without a zone is taken as UTC."""

from __future__ import annotations

import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from opnet.errors import UserError

CLOCK = r"\d+:\d\d(:\d\d([.,]\d+)?)?"
DATE = r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d\d(\d\d)?|\d\d?[ -][a-z]{3,9}[ -]\d{4})"
TIMESTAMP = re.compile(rf"{DATE}([T ]{CLOCK}( ?[ap]m)?( ?(Z|UTC|[-+]\d\d(:?\d\d)?))?)?", re.IGNORECASE)
DURATION = re.compile(r"(\d+ days?,? )?\d+:\d\d:\d\d(\.\d+)?")


def seconds(values: np.ndarray) -> np.ndarray:
    """Of NumPy's dates or durations. Any other array stays as it is."""
    if values.dtype.kind == "M":
        values = values - np.datetime64(0, "s")
    if values.dtype.kind == "m":
        coarse = np.datetime_data(values.dtype)[0] in "YM"
        return (values.astype("m8[s]") if coarse else values) / np.timedelta64(1, "s")
    return values


def with_unix_times(text: str) -> str:
    """A command's text, with numbers in place of dates such as 2024-03-31 or 2024-03-31T12:00."""
    dates = r"\d{4}-\d\d-\d\d(T\d\d:\d\d(:\d\d(?!\d)(\.\d+)?)?)?"
    return re.sub(dates, lambda date: str(seconds(np.array(date[0], "M8[us]"))), text)


def is_time(cell: str) -> bool:
    return bool(TIMESTAMP.fullmatch(cell) or DURATION.fullmatch(cell))


def parse_times(cells: Any, what: str) -> np.ndarray:
    """Texts of one form as seconds, with NaN for each that does not fit the form."""
    import pandas as pd

    cells = pd.Series(cells)
    first = cells.iloc[0]
    if DURATION.fullmatch(first):
        timed = cells.where(cells.str.fullmatch(DURATION))
        return seconds(pd.to_timedelta(timed, errors="coerce").to_numpy())
    # The year may come first; with points between them, nobody writes the month before the day.
    orders = [False] if re.match(r"\d{4}", first) else [True] if re.match(r"\d+\.", first) else [True, False]
    readings = []
    for day_first in orders:
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):
            form = "ISO8601" if re.match(r"\d{4}", first) else None
            dates = pd.to_datetime(cells, errors="coerce", dayfirst=day_first, utc=True, format=form)
            readings.append(seconds(dates.dt.tz_localize(None).to_numpy()))
    whole = [own for own in readings if not np.isnan(own).any()]
    if len(whole) > 1 and not np.array_equal(whole[0], whole[1]):
        raise UserError(
            f"{what} has '{cells.iloc[(whole[0] != whole[1]).argmax()]}', where the day or the month may "
            "come first. Write dates as 2024-03-31."
        )
    return min(readings, key=lambda own: np.isnan(own).sum(), default=np.full(len(cells), np.nan))
