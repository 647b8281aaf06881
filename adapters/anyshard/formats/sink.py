"""Writes a new file while the caller prepares the next part. At the end it is on the disk, or in the store."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

from anyshard.formats.drafts import draft_of, drop, flush_names, rename
from anyshard.formats.storage import Location
from anyshard.formats.uploading import upload

_WORTH_A_THREAD = 1 << 18
_WRITEBACK_BYTES = 1 << 24


@contextlib.contextmanager
def _create(path: Path, stays_cached: bool) -> Iterator[Callable[[bytes | memoryview], None]]:
    started = 0

    def _write(data: bytes | memoryview) -> None:
        nonlocal started
        file.write(data)
        if file.tell() - started >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # On Linux this sets the disk to work at once, so little is left for the last flush. It also frees the
            # pages that are written by now, and those are several times quicker to fill again than fresh ones.
            start = started if stays_cached else 0
            os.posix_fadvise(file.fileno(), start, file.tell() - start, os.POSIX_FADV_DONTNEED)
            started = file.tell()

    with path.open("xb") as file:
        yield _write
        file.flush()
        os.fsync(file.fileno())


class Sink:
    def __init__(self, path: Location, size: int, stays_cached: bool = False) -> None:
        """`size` may leave out headers."""
        self.position = 0
        self._stack = contextlib.ExitStack()
        self._write = self._stack.enter_context(
            _create(path, stays_cached) if isinstance(path, Path) else upload(path, size)
        )
        self._stack.callback(self._wait)
        self._pool = self._stack.enter_context(concurrent.futures.ThreadPoolExecutor(1, "anyshard-write"))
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

    def _wait(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.result()

    def __enter__(self) -> Sink:
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)


def write_file(path: Location, data: bytes) -> None:
    with Sink(path, len(data)) as sink:
        sink.write(data)


def publish(path: Location, data: bytes) -> None:
    """The file appears, or replaces another, in one step, and after all that its folder had before."""
    if not isinstance(path, Path):
        write_file(path, data)
        return
    draft = draft_of(path)
    try:
        write_file(draft, data)
        flush_names(path.parent)
        rename(draft, path)
    except BaseException:
        drop(draft)
        raise
    flush_names(path.parent)
