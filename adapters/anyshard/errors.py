"""Our error type, and the phrases that its messages share."""

from __future__ import annotations

import difflib
import reprlib
import sys
from collections.abc import Callable, Iterable
from types import FrameType

_NOT_THE_USERS = ("anyshard", "torch", "copy", "contextlib", "threading")


class ShardingError(RuntimeError):
    """A request that cannot give the plain model's result. The message has the cause and the repair."""


class MovedNameError(ShardingError):
    """A name that we rely on is not where the known releases of its package keep it."""


class MissingMemberError(ShardingError, AttributeError):
    """A drop-in lacks a private member that its original may have. `hasattr` still answers."""

    def __init__(self, owner: str, member: str) -> None:
        super().__init__(f"{owner} has no {member!r} here, since anyshard keeps the weights. Use public members only.")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ShardingError, self.args


class _BriefRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 200, 200

    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < 4096 else "a huge number"  # which repr() refuses


def brief(value: object) -> str:
    """Its repr, cut short at little cost, however large the value."""
    return _BriefRepr().repr(value)


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A sentence with the closest known words, or nothing. It starts with a space."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches((word if isinstance(word, str) else brief(word)).lower(), by_lower_case, n=3)
    return f" Did you mean {' or '.join(repr(by_lower_case[name]) for name in close)}?" if close else ""


def some_of(items: Iterable[object], limit: int = 5, show: Callable[[object], str] = repr) -> str:
    """The first few items, and how many more there are."""
    listed = list(items)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(map(show, listed[:limit])) + more


def name_ranks(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    return f"rank{'s' if len(listed) > 1 else ''} {some_of(listed, limit=16)}"


def users_line(frame: FrameType | None = None) -> tuple[str, int]:
    """For a message: the innermost line that is neither ours nor torch's."""
    frame = frame or sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
