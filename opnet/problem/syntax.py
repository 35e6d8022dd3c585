"""The structure of a text. Python's parser finds it; nothing is ever executed."""

from __future__ import annotations

import ast
import re
import unicodedata
from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

from opnet.errors import UserError
from opnet.problem.expression import MAX_DEPTH

MAX_CHARACTERS = 4000
MAX_BRACKETS = 32

NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
WORD = re.compile(rf"{NUMBER}|[^\W\d]\w*")
# The caret, and the signs that come along when an equation is copied from a document.
TYPESET = str.maketrans({"^": "**", "\u00f7": "/"} | dict.fromkeys("\u2212\u2013", "-"))
TYPESET |= str.maketrans(dict.fromkeys("\u00b7\u00d7\u22c5\u2217", "*"))
SUPERSCRIPT = re.compile("\u207b?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
GRAMMAR = "Expressions have numbers, names, + - * / ** and brackets; write every product with *."
Tree = TypeVar("Tree")


class Syntax:
    def __init__(self, text: str) -> None:
        self.text = text
        self.words: list[str] = []

    def tree(self, read: Callable[[ast.expr], Tree], signs: str = "") -> Tree:
        """What `read` makes of the text's structure, which may have these `signs` besides arithmetic."""
        if len(self.text) > MAX_CHARACTERS:
            raise UserError(f"It has {len(self.text)} characters; the limit is {MAX_CHARACTERS}.")
        if max(accumulate((c == "(") - (c == ")") for c in self.text), default=0) > MAX_BRACKETS:
            raise UserError(f"Its brackets are nested more than {MAX_BRACKETS} deep.")
        if self.text.count("(") != self.text.count(")"):
            raise UserError("Its brackets do not match.")
        text = SUPERSCRIPT.sub(lambda power: f"**({unicodedata.normalize('NFKC', power[0])})", self.text)
        # Every word becomes a placeholder, so that `lambda` is a name and Python sees no keyword or literal.
        code = " ".join(WORD.sub(self.placeholder, text.translate(TYPESET)).split())
        if stray := re.search(rf"[^w0-9 +\-*/(),{signs}]", code):
            name = unicodedata.name(stray[0], "a control character").lower()
            name = "" if stray[0].isascii() else f" ({name})"
            raise UserError(f"'{stray[0]}'{name} is not arithmetic. {GRAMMAR}")
        try:
            return read(ast.parse(code, mode="eval").body)
        except SyntaxError:
            raise UserError(f"It is not arithmetic. {GRAMMAR}") from None
        except (RecursionError, MemoryError):
            raise UserError(f"It has more than {MAX_DEPTH} operations inside one another.") from None

    def placeholder(self, word: re.Match[str]) -> str:
        self.words.append(word[0])
        return f" w{len(self.words) - 1} "

    def word(self, placeholder: str) -> str:
        return self.words[int(placeholder[1:])]
