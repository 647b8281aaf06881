"""Which file another process means by the arguments of a system call."""

from __future__ import annotations

import ctypes
import errno
import os
import socket
import stat
import sys

from anyshard.verification.sandbox.seccomp import HeldCall

_CURRENT_FOLDER, _LONGEST_PATH, _MOST_LINKS = -100, 4096, 40


def status_of(path: str) -> os.stat_result | None:
    """None only if there is surely no such file."""
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _memory(thread: int, address: int, length: int) -> bytes:
    """Less, where the mapped memory ends."""
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), length, address)


def file_of(request: HeldCall, index: int, follows: bool) -> str:
    """An absolute path with no link in it. Unless it `follows`, its last part may be one."""
    base_at, path_at = request.call.files[index]
    address = 0 if path_at is None else request.arguments[path_at]
    path = _memory(request.thread, address, _LONGEST_PATH).partition(b"\0")[0] if address else b""
    base = _CURRENT_FOLDER if base_at is None else ctypes.c_int(request.arguments[base_at]).value
    start = "/proc/self/cwd" if base == _CURRENT_FOLDER else f"/proc/self/fd/{base}"
    return _resolve(request.thread, os.path.join(start, os.fsdecode(path)), follows or not path)


def socket_file_of(request: HeldCall) -> str | None:
    """The file that a `bind` makes, if any."""
    address = _memory(request.thread, request.arguments[1], min(request.arguments[2], _LONGEST_PATH))
    path = address[2:].partition(b"\0")[0]
    if int.from_bytes(address[:2], sys.byteorder) != socket.AF_UNIX or not path:
        return None
    return _resolve(request.thread, os.path.join("/proc/self/cwd", os.fsdecode(path)), follows=False)


def _resolve(thread: int, path: str, follows: bool) -> str:
    """As `realpath` would in that thread. Here /proc/self, where /dev/fd leads too, is another process."""
    done, waiting, links = "/", [part for part in reversed(path.split("/")) if part], 0
    while waiting:
        here = os.path.normpath(os.path.join(done, waiting.pop()))
        if here in ("/proc/self", "/proc/thread-self"):
            here = f"/proc/{thread}"
        status = status_of(here) if waiting or follows else None
        if status is None or not stat.S_ISLNK(status.st_mode):
            done = here
            continue
        links += 1
        if links > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        target = os.readlink(here)
        done = "/" if target.startswith("/") else done
        waiting += [part for part in reversed(target.split("/")) if part]
    return done
