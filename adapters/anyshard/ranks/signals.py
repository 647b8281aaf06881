"""Keeps Ctrl-C and signal handlers out of the stretches in which the ranks work together.

A rank that left such a stretch half way would strand the others in a collective, or leave shards from two steps. So
the handler runs when the stretch is over, or while the rank still waits for the others to begin it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each handler, which is slow
import os
import signal
import threading
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any, Callable

from anyshard.patching import Patches
from anyshard.ranks import ending
from anyshard.versions.autograd import hiding_backward

#: Those by which a job is warned or ended.
_ENDING = tuple(getattr(signal, f"SIG{name}").value for name in ("INT", "TERM", "HUP", "USR1", "USR2", "XCPU"))
_WATCHED = (*_ENDING, signal.SIGALRM.value)
#: Sent again after this long, a signal is not held. A launcher and a terminal may both send the first.
_SECONDS_TO_REPEAT = 2.0
Handler = Callable[[int, "FrameType | None"], object]


class Signals:
    """`with SIGNALS:` is such a stretch. Python runs handlers on the main thread only, so others are not counted."""

    def __init__(self) -> None:
        #: One has been handled since the ranks last began a backward pass together.
        self.is_recent = False
        #: A handler is running, or has raised, since then. Otherwise it has at most set a flag.
        self.is_interrupting = False
        #: One is running. Afterwards the rank goes on from wherever it was.
        self.is_handling = False
        #: Some rank has had one that warns or ends a job.
        self.has_warned = False
        #: Of those that would end the process, the ones for which the script has a handler.
        self.handled: tuple[int, ...] = ()
        self._thread = threading.main_thread().ident
        self._depth, self._is_joint = 0, False
        self._held: dict[int, tuple[Handler, FrameType | None, float]] = {}
        self._handlers: tuple[Any, ...] = ()

    def __enter__(self) -> None:
        if threading.get_ident() == self._thread:
            self._depth += 1

    def __exit__(self, *error: object) -> None:
        if threading.get_ident() == self._thread:
            self._depth -= 1
            if not self._depth:
                self._is_joint = False
                if self._held:
                    self.deliver()

    def note_joint(self) -> None:
        """All ranks have begun this stretch, so it must be finished."""
        if threading.get_ident() == self._thread:
            self._is_joint = self._depth > 0

    def are_due(self) -> bool:
        """Whether a rank that waits for the others should stop, and call `deliver`."""
        return bool(self._held) and not self._is_joint and threading.get_ident() == self._thread

    def deliver(self) -> None:
        depth, self._depth = self._depth, 0
        try:
            with hiding_backward():
                while self._held:
                    number = next(iter(self._held))
                    handler, frame, _ = self._held.pop(number)
                    self._run(handler, number, frame)
        finally:
            self._depth = depth

    def receive(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if self._depth:
            since = self._held.setdefault(number, (handler, frame, time.monotonic()))[2]
            if time.monotonic() - since < _SECONDS_TO_REPEAT:
                return
            del self._held[number]
        self._run(handler, number, frame)

    def _run(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        was_interrupting, self.is_recent, self.is_interrupting = self.is_interrupting, True, True
        was_handling, self.is_handling = self.is_handling, True
        self.has_warned |= number in _ENDING
        try:
            with Patches() as patches:
                patches.wrap(signal, "signal", _set_handler_within_one)
                handler(number, frame)
        finally:
            self.is_handling = was_handling
            for each in _ENDING:
                if _signal.getsignal(each) is _die:
                    _signal.signal(each, _signal.SIG_DFL)
        self.is_interrupting = was_interrupting

    def forget(self) -> None:
        """The ranks train on."""
        self.is_recent = self.is_interrupting = False

    def watch(self) -> None:
        """Stands in front of the handlers that the script has now."""
        if tuple(map(_signal.getsignal, _WATCHED)) == self._handlers or threading.get_ident() != self._thread:
            return
        for number in _WATCHED:
            handler = _signal.getsignal(number)
            if callable(handler) and not isinstance(handler, _Held) and handler is not _die:
                _signal.signal(number, _Held(handler))
        self._handlers = tuple(map(_signal.getsignal, _WATCHED))
        self.handled = tuple(number for number in _ENDING if callable(_signal.getsignal(number)))

    def delay_death(self, numbers: Iterable[int]) -> None:
        """Another rank handles those, perhaps to save. They would end this one at once, with its shards."""
        for number in numbers if threading.get_ident() == self._thread else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                _signal.signal(number, _Held(_die))

    def _start_afresh(self) -> None:
        self._thread, self._depth, self._is_joint, self._held = threading.get_ident(), 0, False, {}


def _die(number: int, frame: FrameType | None) -> None:
    _signal.signal(number, _signal.SIG_DFL)
    try:
        ending.end_now()
    finally:
        signal.raise_signal(number)


def _set_handler_within_one(stock: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    """A handler often ends by putting the default back, and sending its signal again."""
    return stock(signalnum, _die if handler == signal.SIG_DFL and signalnum in _ENDING else handler)


class _Held:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        SIGNALS.receive(self._handler, number, frame)


SIGNALS = Signals()
os.register_at_fork(after_in_child=SIGNALS._start_afresh)
