"""The spellings by which an array or a column can be asked for, and the parts that an array has."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

UNIT = re.compile(r"(?<=[\w)])\s*[(\[]((?:[^()]|\([^()]*\))*)[)\]]$")
#: The end of a name such as u.re or u.1: a part of a complex array, or a component on its last axis.
PARTS = re.compile(r"(\.(re|im|\d+))*$")


def _dotted(name: str) -> str:
    return unicodedata.normalize("NFKC", name).replace("/", ".").strip(". ")


def _bare(name: str) -> str:
    return UNIT.sub("", _dotted(name))


def _words(name: str) -> str:
    return re.sub(r"[\s_()[\]]+", "", name.lower())


def unit_of(name: str) -> str:
    found = UNIT.search(unicodedata.normalize("NFKC", name))
    return found[1].replace(" ", "") if found else ""


def last_part(name: str) -> str:
    """T, of the column 'T (K)' in the table 'run1'."""
    return _bare(name).rpartition(".")[2]


@lru_cache(maxsize=2**16)
def spellings(name: str, asked: bool = False) -> tuple[str, ...]:
    """From the strictest to the loosest. A unit that is `asked` for has to be the file's."""
    full = _dotted(name)
    short = full if asked else _bare(name)
    return full, short, _words(full), _words(short)


def split_parts(name: str) -> tuple[str, list[str]]:
    """u.re.1 as u, and the parts that lead there from it."""
    whole = PARTS.sub("", name, count=1)
    return whole, name[len(whole) :].split(".")[1:]


def in_parts(names: Sequence[str], known: Collection[str]) -> list[str]:
    """With u.re and u.im in place of a complex u."""
    parts = []
    for name in names:
        parts += [f"{name}.re", f"{name}.im"] if f"{name}.re" in known else [name]
    return parts


def with_complex(values: Mapping[str, Any]) -> dict[str, Any]:
    """With u beside each u.re and u.im."""
    found = dict(values)
    for name in values:
        whole, parts = split_parts(name)
        imaginary = ".".join([whole, *("im" if part == "re" else part for part in parts)])
        if "re" in parts and imaginary in values:
            joined = ".".join([whole, *(part for part in parts if part != "re")])
            found[joined] = values[name] + 1j * values[imaginary]
    return found


def part_of(values: Any, part: str) -> Any:
    """Of an array or a tensor."""
    if part == "re":
        return values.real
    if part == "im":
        return values.imag if "complex" in str(values.dtype) else 0 * values
    return values[..., int(part)]
