"""Writes a file at a URL so that it appears whole or not at all: by the store's commit, or else by a rename."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
from collections.abc import Iterator
from typing import Any, Callable

from anyshard.formats.drafts import draft_of, drop, rename
from anyshard.formats.storage import REQUEST_BYTES, Url, as_os_error

Write = Callable[[Any], None]

# S3 takes 10,000 parts. The rest is for headers, which a file's expected size leaves out.
_MAX_PARTS = 9_000
_MIB = 1 << 20
_SMALLEST_PART = 5 * _MIB


def upload(url: Url, size: int) -> contextlib.AbstractContextManager[Write]:
    """Gives the function that writes about `size` bytes. The file appears only if the block ends well."""
    if url.store.shows_unfinished is None:
        url.store.shows_unfinished = _shows_unfinished(draft_of(url))
    return _renamed(url) if url.store.shows_unfinished else _committed(url, size)


def _shows_unfinished(trial: Url) -> bool:
    """fsspec lets a store ignore `autocommit=False`, as Arrow's file systems and Google's zonal buckets do."""
    with as_os_error():
        file = trial.system.open(trial.path, "wb", autocommit=False)
    is_shown = not hasattr(file, "commit")
    try:
        with as_os_error():
            file.write(b"?")
            file.flush()
        is_shown = is_shown or trial.exists()
    finally:
        if is_shown:
            _remove(file, trial)
        else:
            _discard(file)
    return is_shown


@contextlib.contextmanager
def _committed(url: Url, size: int) -> Iterator[Write]:
    part = math.ceil(size / _MAX_PARTS / _MIB) * _MIB
    is_usual_enough = part <= getattr(url.system, "default_block_size", _SMALLEST_PART)
    with as_os_error():
        file = url.system.open(url.path, "wb", block_size=None if is_usual_enough else part, autocommit=False)
    try:
        if part > getattr(file, "part_max", part):  # as s3fs calls it
            largest = file.part_max * _MAX_PARTS
            raise OSError(errno.EFBIG, f"one file would have {size:,} bytes, and this store takes about {largest:,}")
        yield functools.partial(_write, file)
        with as_os_error():
            file.close()
            file.commit()
    except BaseException:
        _discard(file)
        raise


@contextlib.contextmanager
def _renamed(url: Url) -> Iterator[Write]:
    draft, replaces = draft_of(url), url.exists()
    with as_os_error():
        file = url.system.open(draft.path, "wb", finalize_on_close=True)  # or gcsfs leaves it open for appends
    try:
        yield functools.partial(_write, file)
        with as_os_error():
            file.close()
    except BaseException:
        _remove(file, draft)
        raise
    try:
        rename(draft, url)
    except OSError:
        if not replaces or url.exists():  # on HDFS, Arrow deletes the old file first, and the draft may be all there is
            drop(draft)
        raise


def _write(file: Any, data: bytes | memoryview) -> None:
    with as_os_error():
        for start in range(0, len(data), REQUEST_BYTES):
            file.write(data[start : start + REQUEST_BYTES])


def _discard(file: Any) -> None:
    with contextlib.suppress(Exception):
        file.discard()
    with contextlib.suppress(AttributeError):
        file.closed = True  # or the garbage collector would upload the rest


def _remove(file: Any, url: Url) -> None:
    with contextlib.suppress(Exception):
        file.close()
    drop(url)
