"""The two ways in which opnet stops, and the wording that their messages share."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake in what the user gave. The message names the cause and the fix; the exit status is 2."""


class RunFailed(RuntimeError):
    """Work that started and could not finish; the exit status is 1."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to follow "unknown name": the nearest match, or else everything that there is."""
    by_lower_case = {option.lower(): option for option in known}
    if nearest := get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {', '.join(by_lower_case.values())}." if by_lower_case else "There are none."
