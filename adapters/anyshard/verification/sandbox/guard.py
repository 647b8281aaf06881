"""Decides on each call that could change a file. A run may change only what it has made itself.

Opening an earlier file for writing stops the run even if it would only read. A change to such a file's mode, owner or
times is left undone. An empty one gets a stand-in, so a lock on it holds only within the run.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
import tempfile

from anyshard.verification.sandbox.paths import file_of, socket_file_of, status_of
from anyshard.verification.sandbox.seccomp import CallListener, Effect, HeldCall

#: Their files are the kernel's settings, such as a thread's name.
_NOT_STORED = ("/proc/", "/sys/")
#: OpenMP of Intel and LLVM makes one for each process ID, and rewrites it if a dead process with that ID has left one.
_OPENMP_MARKS = "/dev/shm/__KMP_REGISTERED_LIB_"


class ChangeRefusedError(Exception):
    """Its arguments are a verb and a path. The call stays unanswered, so the script cannot go on without it."""


class Guard:
    def __init__(self, listener: CallListener, private: str) -> None:
        """In the folder `private`, all may be changed."""
        self._listener, self._private = listener, private
        #: What the run has made, or may have, and what it has written in `private`. The earliest comes first.
        self._written: dict[str, None] = {}
        #: By the earlier file. One that the run has removed is an empty name.
        self._stand_ins: dict[str, str] = {}
        self._deciders = {
            Effect.OPEN: self._open,
            Effect.TRUNCATE: self._truncate,
            Effect.CREATE: self._create,
            Effect.BIND: self._bind,
            Effect.LINK: self._link,
            Effect.RENAME: self._rename,
            Effect.REMOVE: self._remove,
            Effect.ATTRIBUTES: self._set_attributes,
        }

    def serve_one(self) -> None:
        with contextlib.suppress(FileNotFoundError, InterruptedError):  # a signal has taken the caller away
            request = self._listener.receive()
            try:
                self._deciders[request.call.kind](request)
            except OSError as error:  # what cannot be looked at is not let through
                self._listener.answer(request, error.errno or errno.EPERM)

    def _is_own(self, path: str) -> bool:
        return path in self._written or path.startswith(self._private + os.sep)

    def _earlier(self, path: str) -> os.stat_result | None:
        """Its status, if it is there and is not the run's."""
        return None if self._is_own(path) else status_of(path)

    def _allow(self, request: HeldCall, path: str | None = None) -> None:
        if path is not None and not self._earlier(path):
            self._written[path] = None
        self._listener.let_through(request)

    def _open(self, request: HeldCall) -> None:
        assert request.call.flags is not None
        flags, path = request.arguments[request.call.flags], file_of(request, 0, follows=True)
        status = self._earlier(path)
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
        only_reads = not flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
        if status and path.startswith(_OPENMP_MARKS) and not (must_be_new and self._stand_ins.get(path)):
            self._open_stand_in(request, path, flags & ~os.O_EXCL)
        elif status is None or must_be_new or only_reads or not _holds_data(path, status):
            self._allow(request, path)
        elif not os.access(path, os.W_OK):
            self._listener.answer(request, errno.EACCES)
        elif stat.S_ISREG(status.st_mode) and not status.st_size:
            self._open_stand_in(request, path, flags)
        else:
            verb = "overwrite" if flags & os.O_TRUNC else "append to" if flags & os.O_APPEND else "write into"
            raise ChangeRefusedError(verb, path)

    def _open_stand_in(self, request: HeldCall, path: str, flags: int) -> None:
        """Locks are empty files that are opened for writing, as in each read of Hugging Face's caches."""
        if not self._stand_ins.get(path):
            descriptor, self._stand_ins[path] = tempfile.mkstemp(dir=self._private)
            os.close(descriptor)
        descriptor = os.open(self._stand_ins[path], flags)
        try:
            self._listener.answer_with_file(request, descriptor, flags)
        finally:
            os.close(descriptor)

    def _truncate(self, request: HeldCall) -> None:
        path = file_of(request, 0, follows=True)
        if (status := self._earlier(path)) and _holds_data(path, status):
            raise ChangeRefusedError("overwrite", path)
        self._allow(request, path)

    def _create(self, request: HeldCall) -> None:
        self._allow(request, file_of(request, 0, follows=False))  # it fails by itself if there is one

    def _bind(self, request: HeldCall) -> None:
        self._allow(request, socket_file_of(request))

    def _link(self, request: HeldCall) -> None:
        for path in (file_of(request, 0, follows) for follows in (False, True)):
            if self._earlier(path):  # a write to the new name would change it
                raise ChangeRefusedError("make a hard link to", path)
        self._allow(request, file_of(request, 1, follows=False))

    def _rename(self, request: HeldCall) -> None:
        source, target = (file_of(request, index, follows=False) for index in (0, 1))
        for verb, path in (("move", source), ("replace", target)):
            if self._earlier(path):
                raise ChangeRefusedError(verb, path)
        if os.path.isdir(source):
            moved = [target + path[len(source) :] for path in self._written if path.startswith(source + os.sep)]
            self._written.update(dict.fromkeys(path for path in moved if not self._earlier(path)))
        self._allow(request, target)

    def _remove(self, request: HeldCall) -> None:
        path = file_of(request, 0, follows=False)
        status = self._earlier(path)
        if status is None:
            self._allow(request)
        elif path in self._stand_ins:  # a lock is given back
            self._stand_ins[path] = ""
            self._listener.answer(request)
        elif stat.S_ISDIR(status.st_mode) and os.listdir(path):  # as `os.removedirs` finds out
            self._listener.answer(request, errno.ENOTEMPTY)
        else:
            raise ChangeRefusedError("remove", path)

    def _set_attributes(self, request: HeldCall) -> None:
        """Libraries touch their caches and folders in passing, so that is left undone and stops nothing."""
        if any(self._earlier(file_of(request, 0, follows)) for follows in (False, True)):
            self._listener.answer(request)
        else:
            self._allow(request)

    def dropped(self) -> list[str]:
        """The empty files whose stand-ins were written to."""
        filled = (path for path, stand_in in self._stand_ins.items() if stand_in and os.path.getsize(stand_in))
        return [path for path in filled if not path.startswith(_OPENMP_MARKS)]

    def written(self) -> list[str]:
        """Those that are still there. A link may have taken a folder's place, and lead to earlier files."""
        is_direct = functools.cache(lambda folder: os.path.realpath(folder) == folder)
        return [path for path in self._written if os.path.lexists(path) and is_direct(os.path.dirname(path))]

    def remove_written(self) -> None:
        """Outside the private folder. A folder in which another program has put a file stays."""
        paths = sorted(path for path in self.written() if not path.startswith(self._private + os.sep))
        folders = {path for path in paths if os.path.isdir(path) and not os.path.islink(path)}
        for folder in folders:
            with contextlib.suppress(OSError):
                os.chmod(folder, os.stat(folder).st_mode | stat.S_IRWXU)  # the script may have locked it
        for path in reversed(paths):
            with contextlib.suppress(OSError):
                (os.rmdir if path in folders else os.unlink)(path)


def _holds_data(path: str, status: os.stat_result) -> bool:
    return (stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode)) and not path.startswith(_NOT_STORED)
