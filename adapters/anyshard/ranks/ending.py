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


@functools.cache
def watch_exit_status() -> None:
    """Python tells no exit handler the status. torch's `spawn` ends a rank that has raised with `sys.exit(1)`."""
    stock = sys.exit

    def exit(status: object = None, /) -> NoReturn:
        _statuses[:] = [status]
        stock(status)  # type: ignore[arg-type]

    Patches().set(sys, "exit", exit)


def has_failed() -> bool:
    return hasattr(sys, "last_value") or any(_statuses)


def at_end(leave: Callable[[], None]) -> None:
    process = os.getpid()

    def end() -> None:
        if os.getpid() == process:
            leave()

    def end_after_other_threads() -> None:
        threading.main_thread().join()
        for thread in threading.enumerate():
            if not thread.daemon and not thread.name.startswith(THREAD_PREFIX):
                thread.join()
        end()

    if multiprocessing.parent_process() is None:
        atexit.register(end)
    else:  # a forked process runs no exit handlers, but it waits for its threads
        threading.Thread(target=end_after_other_threads, name=f"{THREAD_PREFIX}-end", daemon=False).start()
