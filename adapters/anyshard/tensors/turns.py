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

from anyshard.versions.autograd import is_backward_running

_SECONDS_TO_RETRY = 2e-3


class Turns:
    def __init__(self) -> None:
        #: The one thread whose reads may meet the other ranks.
        self.trainer = threading.get_ident()
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._is_meeting = False

    @property
    def is_trainer(self) -> bool:
        return threading.get_ident() == self.trainer or is_backward_running()

    def begin_meeting(self) -> None:
        if not self._is_meeting and self._holder != threading.get_ident():
            self._lock.acquire()
            self._holder, self._is_meeting = threading.get_ident(), True

    def end_meeting(self) -> None:
        if self._is_meeting:
            self._holder, self._is_meeting = None, False
            self._lock.release()

    @contextlib.contextmanager
    def taking_turn(self, is_too_early: Callable[[], object] = bool) -> Iterator[None]:
        if self._holder == threading.get_ident() or (self._is_meeting and self.is_trainer):
            yield
            return
        while True:
            with self._lock:
                if not is_too_early():
                    self._holder = threading.get_ident()
                    try:
                        yield
                    finally:
                        self._holder = None
                    break
            time.sleep(_SECONDS_TO_RETRY)
        time.sleep(0)  # locks are not fair, and a busy reader would keep this one
