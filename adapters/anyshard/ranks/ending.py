"""Runs a function when this rank's script has ended, however it was started, and tells whether that failed."""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import os
import sys
import threading
from typing import Callable, NoReturn

from anyshard.patching import Patches
from anyshard.ranks.channel import THREAD_PREFIX

_statuses: list[object] = []
_endings: dict[object, Callable[[], None]] = {}
os.register_at_fork(after_in_child=_endings.clear)


@functools.cache
def watch_exit_status() -> None:
    """Python tells no exit handler the status. torch's `spawn` ends a rank that has raised with `sys.exit(1)`."""
    stock = sys.exit

    def exit(status: object = None, /) -> NoReturn:
        _statuses[:] = [status]
        stock(status)  # type: ignore[arg-type]

    Patches().set(sys, "exit", exit)


def has_raised() -> bool:
    return hasattr(sys, "last_value")


def has_failed() -> bool:
    return has_raised() or any(_statuses)


def at_end(leave: Callable[[], None]) -> Callable[[], object]:
    """The latest runs first. Returns the function that cancels it."""
    key = object()
    _endings[key] = leave
    _watch_the_end(os.getpid())
    return functools.partial(_endings.pop, key, None)


def end_now() -> None:
    """Also for a signal that is about to end the process, with no exit handlers."""
    while _endings:
        _endings.popitem()[1]()


@functools.cache
def _watch_the_end(process: int) -> None:
    if multiprocessing.parent_process() is None:
        atexit.register(end_now)
    else:  # a forked process runs no exit handlers, but it waits for its threads
        threading.Thread(target=_end_after_other_threads, name=f"{THREAD_PREFIX}-end", daemon=False).start()


def _end_after_other_threads() -> None:
    threading.main_thread().join()
    for thread in threading.enumerate():
        if not thread.daemon and not thread.name.startswith(THREAD_PREFIX):
            thread.join()
    end_now()
