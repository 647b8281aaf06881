"""Writes a new file while the caller prepares the next part, and flushes it to the disk."""

from __future__ import annotations

import concurrent.futures
import os
import threading
from pathlib import Path

_WORTH_A_THREAD = 1 << 18
_WRITEBACK_BYTES = 1 << 24


class Sink:
    def __init__(self, path: Path) -> None:
        self.position = self._started = 0
        self._file = path.open("xb")
        self._pool = concurrent.futures.ThreadPoolExecutor(1, "anyshard-write")
        self._running: concurrent.futures.Future[None] | None = None

    def write(self, data: bytes | memoryview) -> None:
        """`data` must not change until the next call."""
        self._wait()
        self.position += len(data)
        # A background save may outlast the main thread, and Python starts no new worker after that.
        if len(data) >= _WORTH_A_THREAD and threading.current_thread() is threading.main_thread():
            self._running = self._pool.submit(self._write, data)
        else:
            self._write(data)

    def _write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        waiting = self._file.tell() - self._started
        if waiting >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # On Linux this sets the disk to work at once, so little is left for the last flush.
            os.posix_fadvise(self._file.fileno(), self._started, waiting, os.POSIX_FADV_DONTNEED)
            self._started += waiting

    def _wait(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.result()

    def __enter__(self) -> Sink:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        with self._file, self._pool:
            if error is None:
                self._wait()
                self._file.flush()
                os.fsync(self._file.fileno())
