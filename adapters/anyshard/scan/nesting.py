"""How deep and large a file's syntax tree would be, told from its tokens before it is parsed."""

from __future__ import annotations

import dataclasses
import io
import keyword
import re
import tokenize

#: libcst's parser recurses without a check, and would take the process down.
MAX_NESTING = 200
#: It needs some kilobytes for each token.
MAX_TOKENS = 250_000

_CLOSERS = {"(": ")", "[": "]", "{": "}", "lambda": ":", "for": "in"}
_FORMATTED = re.compile(r"[rR]?[fFtT]")
_IN_STRING = re.compile(r"\{\{|\w+|\S")
_SKIPPED = (tokenize.NL, tokenize.COMMENT)
_STRING_STARTS = ("STRING", "FSTRING_START", "TSTRING_START")


@dataclasses.dataclass
class _Bracket:
    """A statement, an open bracket, or the names of a `lambda` or a `for`, whose commas end nothing outside."""

    closer: str = ""
    #: Since the last comma: the operators, and the depth of the deepest closed bracket.
    operators: int = 0
    inner: int = 0
    #: The depth of what came before that comma.
    deepest: int = 0


class _Gauge:
    """Each block, `elif`, bracket, operator and adjacent string makes the syntax tree one level deeper."""

    def __init__(self) -> None:
        self.tokens = 0
        self._branches, self._levels, self._starts_line = [0], [_Bracket()], True
        self._blocks = self._operators = 0

    @property
    def depth(self) -> int:
        return self._blocks + self._operators + self._levels[-1].inner

    def add(self, token: tokenize.TokenInfo) -> None:
        kind = tokenize.tok_name[token.type]
        if kind == "INDENT":
            self._branches.append(0)
        elif kind == "DEDENT":
            self._branches.pop()
        elif kind == "NEWLINE":
            self._levels, self._operators, self._starts_line = [_Bracket()], 0, True
        else:
            if self._starts_line:
                self._branches[-1] = self._branches[-1] + 1 if token.string in ("elif", "else") else 0
                self._blocks, self._starts_line = len(self._branches) + sum(self._branches), False
            word = token.string if kind in ("OP", "NAME") else ""
            self._add_word(word, kind == "OP" or kind in _STRING_STARTS or keyword.iskeyword(word))
            if kind == "STRING" and _FORMATTED.match(token.string):
                self._add_fields(token.string)

    def _add_fields(self, text: str) -> None:
        """Before Python 3.12 an f-string is one token. Each of its fields is taken for one chain."""
        level, braces, length, quote = self._levels[-1], 0, 0, ""
        for word in _IN_STRING.findall(text):
            if not braces:
                braces, length = int(word == "{"), 0
                continue
            if word in "'\"":
                quote = "" if word == quote else quote or word
            elif not quote:
                braces += word.count("{") - (word == "}")
            length += keyword.iskeyword(word) or not (word[0].isalnum() or word[0] in "_,'\"")
            level.inner = max(level.inner, length)
            self.tokens += 1

    def _add_word(self, word: str, is_operator: bool) -> None:
        level = self._levels[-1]
        if word in (",", ";") or (word and word == level.closer):
            self._operators -= level.operators
            level.deepest = max(level.deepest, level.operators + level.inner)
            level.operators = level.inner = 0
            if word == level.closer:
                self._levels.pop()
                self._levels[-1].inner = max(self._levels[-1].inner, level.deepest)
        elif is_operator:
            level.operators += 1
            self._operators += 1
            if word in _CLOSERS:
                self._levels.append(_Bracket(_CLOSERS[word]))


def nesting_problem(text: str) -> str | None:
    gauge = _Gauge()
    for token in tokenize.generate_tokens(io.StringIO(text, newline=None).readline):
        gauge.tokens += 1
        if token.type not in _SKIPPED:
            gauge.add(token)
        if gauge.depth > MAX_NESTING:
            return f"line {token.start[0]} nests or chains more than {MAX_NESTING} levels"
        if gauge.tokens > MAX_TOKENS:
            return f"it has over {MAX_TOKENS:,} tokens"
    return None
