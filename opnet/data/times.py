"""Dates as Unix time and durations as seconds. A date without a zone is taken as UTC."""

from __future__ import annotations

import re
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from opnet.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

CLOCK = r"\d+:\d\d(:\d\d([.,]\d+)?)?"
DATE = r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d\d(\d\d)?|\d\d?[ -][a-z]{3,9}[ -]\d{4})"
TIMESTAMP = re.compile(rf"{DATE}([T ]{CLOCK}( ?[ap]m)?( ?(Z|UTC|[-+]\d\d(:?\d\d)?))?)?", re.IGNORECASE)
#: ISO 8601 and spreadsheets both take 12:30 so, and not for minutes and seconds.
HOURS_MINUTES = re.compile(r"([01]?\d|2[0-4]):\d\d")
DURATION = re.compile(rf"(\d+ days?,? )?\d+:\d\d:\d\d([.,]\d+)?|{HOURS_MINUTES.pattern}")
TIME_OF_DAY = re.compile(rf"{CLOCK} ?[ap]m", re.IGNORECASE)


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
    return any(form.fullmatch(cell) for form in (TIMESTAMP, DURATION, TIME_OF_DAY))


def parse_times(cells: pd.Series, what: str) -> np.ndarray:
    """Texts of one form as seconds, with NaN for each that does not fit the form."""
    import pandas as pd

    def dates(texts: pd.Series, **form: Any) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            found = pd.to_datetime(texts, errors="coerce", utc=True, **form)
        return seconds(found.dt.tz_localize(None).to_numpy())

    first = cells.iloc[0]
    if DURATION.fullmatch(first):
        timed = cells.mask(cells.str.fullmatch(HOURS_MINUTES), cells + ":00")
        timed = timed.str.replace(r",(?=\d+$)", ".", regex=True).where(cells.str.fullmatch(DURATION))
        return seconds(pd.to_timedelta(timed, errors="coerce").to_numpy())
    if TIME_OF_DAY.fullmatch(first):
        return dates("1970-01-01 " + cells.where(cells.str.fullmatch(TIME_OF_DAY)), format="mixed")
    if re.match(r"\d{4}", first):
        return dates(cells, format=None if first.lower().endswith("m") else "ISO8601")
    day_first = dates(cells, dayfirst=True)
    if re.match(r"\d+\.", first):  # With points between them, nobody writes the month before the day.
        return day_first
    month_first = dates(cells)
    if not np.isnan([day_first, month_first]).any() and (differ := day_first != month_first).any():
        raise UserError(
            f"{what} has '{cells.iloc[differ.argmax()]}', where the day or the month may come first. "
            "Write dates as 2024-03-31."
        )
    return min(day_first, month_first, key=lambda reading: np.isnan(reading).sum())
