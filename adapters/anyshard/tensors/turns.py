"""Lets other threads read global tensors while one trains.

Such a thread reads alone, which is right for as long as its rank does not meet the others. So it takes turns with the
training thread: one operation of its own, or one meeting and the writes that follow it.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Callable

from anyshard.errors import ShardingError
from anyshard.tracing import HELD_RECORDS
from anyshard.versions.autograd import is_backward_running

_SECONDS_TO_RETRY = 2e-3
LONGEST_STANDSTILL = 15.0


class Turns:
    def __init__(self, progress: Callable[[], object]) -> None:
        """`progress` changes as the training thread goes from unit to unit."""
        #: The one thread whose reads may meet the other ranks.
        self.trainer = threading.get_ident()
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._is_meeting = False
        self._progress = progress

    @property
    def is_trainer(self) -> bool:
        return threading.get_ident() == self.trainer or is_backward_running()

    @property
    def is_taken_here(self) -> bool:
        return self._holder == threading.get_ident()

    def begin_meeting(self) -> None:
        if not self._is_meeting and self._holder != threading.get_ident():
            self._lock.acquire()
            self._holder, self._is_meeting = threading.get_ident(), True
            HELD_RECORDS.hold()  # a thread that logs a tensor waits for its turn with a handler's lock

    def end_meeting(self) -> None:
        if self._is_meeting:
            self._holder, self._is_meeting = None, False
            self._lock.release()
            HELD_RECORDS.release()

    @contextlib.contextmanager
    def taking_turn(self, is_too_early: Callable[[], object] = bool) -> Iterator[None]:
        if self._holder == threading.get_ident() or (self._is_meeting and self.is_trainer):
            yield
            return
        progress, since = self._progress(), time.monotonic()
        while True:
            with self._lock:
                if not is_too_early():
                    self._holder = threading.get_ident()
                    try:
                        yield
                    finally:
                        self._holder = None
                    break
            if progress != self._progress():
                progress, since = self._progress(), time.monotonic()
            elif time.monotonic() - since > LONGEST_STANDSTILL:
                raise ShardingError(
                    "This thread reads a gradient that backward is averaging, and backward stands still, perhaps for "
                    "a lock that this thread holds, such as a log handler's. Take the value first, and then log it."
                )
            time.sleep(_SECONDS_TO_RETRY)
        time.sleep(0)  # locks are not fair, and a busy reader would keep this one
