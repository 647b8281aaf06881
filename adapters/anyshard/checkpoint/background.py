"""Runs one save at a time behind the training loop, and sees to it that a failure is heard of."""

from __future__ import annotations

import concurrent.futures
import concurrent.futures.thread
import ctypes
import multiprocessing
import os
import sys
import threading
from typing import Callable

from anyshard.errors import ShardingError
from anyshard.ranks import ending
from anyshard.ranks.rollcall import RollCall


class SaveFuture(concurrent.futures.Future[None]):
    #: Whether the script has asked for the outcome, and got it.
    is_heard = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_heard = True
        return error


class Background:
    def __init__(self) -> None:
        self._future = SaveFuture()
        self._thread: threading.Thread | None = None
        #: What the last save would have to report. Until it is done, that is that it is not.
        self._failure: str | None = None
        self._watched_process: int | None = None

    def start(self, write: Callable[[], None], path: str) -> SaveFuture:
        future = self._future = SaveFuture()
        future.set_running_or_notify_cancel()  # the other ranks count on this one

        def run() -> None:
            try:
                write()
            except BaseException as error:
                self._failure = f"The background save to {path!r} failed. {error}"
                future.set_exception(error)
            else:
                self._failure = None
                future.set_result(None)

        if not threading.main_thread().is_alive():  # an exit handler, after which nobody waits
            write()
            future.set_result(None)
            return future
        self._watch_the_end()
        self._failure = f"The background save to {path!r} was interrupted."
        self._thread = threading.Thread(target=run, name="anyshard-save", daemon=False)
        self._thread.start()
        return future

    def finish(self, roll_call: RollCall, call: str) -> None:
        """Waits for the last save. If it failed and no rank has heard of that, all raise."""
        self.join()
        outcomes = roll_call.exchange(call, (self._failure, self._future.is_heard))
        self._failure = None
        failed = [(failure, is_heard) for failure, is_heard in outcomes if failure]
        if failed and not any(is_heard for _, is_heard in failed):
            roll_call.barrier(call, ShardingError(f"{failed[0][0]} This {call} has done nothing, and may be repeated."))

    def join(self) -> None:
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()  # type: ignore[union-attr]

    def _watch_the_end(self) -> None:
        if self._watched_process != os.getpid():
            self._watched_process = os.getpid()
            # Writers and storage clients use thread pools, which this same hook closes, the latest first.
            threading._register_atexit(self.join)  # type: ignore[attr-defined]
            ending.at_end(self._report)

    def _report(self) -> None:
        self.join()
        if self._failure and not self._future.is_heard:
            print(f"anyshard: {self._failure}", file=sys.stderr, flush=True)
            _exit_with_failure()


def _exit_with_failure() -> None:
    """Python lets no exit handler set the status."""
    if multiprocessing.parent_process() is None:
        libc = ctypes.CDLL(None)  # its handlers run after Python's, and after the script's files are flushed
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    else:  # a forked process runs none of them
        sys.stdout.flush()
        os._exit(1)


BACKGROUND = Background()
