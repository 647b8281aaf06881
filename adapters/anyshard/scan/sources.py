"""Finds the Python files of a code base, and parses one within limits."""

from __future__ import annotations

import dataclasses
import io
import keyword
import os
import tokenize
from collections.abc import Iterator
from pathlib import Path

import libcst as cst

MAX_BYTES = 1 << 20
#: libcst's parser recurses without a check, and would take the process down.
MAX_NESTING = 200

SUFFIXES = (".py", ".pyi", ".pyw")
_FOREIGN_FOLDERS = {".git", ".hg", ".svn", ".tox", ".nox", ".ipynb_checkpoints", "node_modules", "site-packages"}
_MARKS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


@dataclasses.dataclass(eq=False)
class Source:
    path: Path
    data: bytes = b""
    text: str = ""
    encoding: str = "utf-8"
    #: Why it was skipped.
    problem: str | None = None

    def parse(self) -> cst.Module | None:
        """None if that fails, and then `problem` says why."""
        if self.problem:
            return None
        try:
            if len(self.data) > MAX_BYTES:
                self.problem = f"it is over {MAX_BYTES:,} bytes"
            elif line := _line_nested_too_deeply(self.text):
                self.problem = f"line {line} nests or chains more than {MAX_NESTING} levels"
            else:
                return cst.parse_module(self.text)
        except cst.ParserSyntaxError as error:
            self.problem = f"it is not valid Python 3, near line {error.raw_line}"
        except Exception as error:  # the tokenizer has errors of its own, and libcst's differ by release
            self.problem = f"it is not valid Python 3: {error.args[0] if error.args else type(error).__name__}"
        return None


def read(path: Path) -> Source:
    source = Source(path)
    try:
        source.data = path.read_bytes()
        source.encoding, _ = tokenize.detect_encoding(iter(source.data.splitlines(keepends=True)).__next__)
        source.text = source.data.decode(source.encoding)
    except OSError as error:
        source.problem = f"it cannot be read: {error.strerror}"
    except (SyntaxError, UnicodeError, LookupError) as error:
        source.problem = f"it is not UTF-8, or not in the encoding that it declares ({error})"
    return source


def find(root: Path) -> Iterator[Source]:
    """Links to folders are not followed. A folder that cannot be listed comes as a source with a problem."""
    if not root.is_dir():
        yield read(root)
        return
    errors: list[OSError] = []
    for folder, folders, names in os.walk(root, onerror=errors.append):
        if Path(folder) != root and _MARKS_OF_AN_ENVIRONMENT.intersection(folders + names):
            folders.clear()
            continue
        folders[:] = sorted(set(folders) - _FOREIGN_FOLDERS)
        paths = (Path(folder, name) for name in sorted(names) if name.endswith(SUFFIXES))
        yield from (read(path) for path in paths if os.path.isfile(path))
    yield from (Source(Path(error.filename), problem=f"it cannot be listed: {error.strerror}") for error in errors)


def _line_nested_too_deeply(text: str) -> int | None:
    """Each block, `elif`, bracket, operator and adjacent string makes the syntax tree one level deeper."""
    branches, operators, starts_line = [0], [0], True
    for token in tokenize.generate_tokens(io.StringIO(text, newline=None).readline):
        if token.type in (tokenize.NL, tokenize.COMMENT):
            continue
        if token.type == tokenize.INDENT:
            branches.append(0)
        elif token.type == tokenize.DEDENT:
            branches.pop()
        elif token.type == tokenize.NEWLINE:
            operators, starts_line = [0], True
        else:
            if starts_line:
                branches[-1] = branches[-1] + 1 if token.string in ("elif", "else") else 0
            starts_line = False
            _count(token, operators)
            if len(branches) + sum(branches) + sum(operators) > MAX_NESTING:
                return token.start[0]
    return None


def _count(token: tokenize.TokenInfo, operators: list[int]) -> None:
    """`operators` has, for each open bracket, how many came since its last comma."""
    word = token.string
    if word in (",", ";"):
        operators[-1] = 0
    elif word in (")", "]", "}"):
        del operators[max(1, len(operators) - 1) :]
    elif token.type in (tokenize.OP, tokenize.STRING) or keyword.iskeyword(word):
        operators[-1] += 1
        if word in ("(", "[", "{"):
            operators.append(0)
