"""Has Linux hold each system call that could change a file until we have answered it. See seccomp_unotify(2).

The kernel does that for all code alike, and children inherit it. Once nobody answers, those calls fail.
"""

from __future__ import annotations

import ctypes
import enum
import errno
import functools
import os
import platform
import re
import struct
import sys
from typing import NamedTuple


class Effect(enum.Enum):
    OPEN, TRUNCATE, CREATE, BIND, LINK, RENAME, REMOVE, ATTRIBUTES = range(8)
    #: It would go around the others. Callers are told that this kernel lacks it, and libraries then use those.
    ABSENT = 8


class SystemCall(NamedTuple):
    #: On each of `_MACHINES`, or None where there is no such call.
    numbers: tuple[int | None, int | None]
    kind: Effect
    #: For each file, the argument that is a descriptor and the one that is a path from there. Either may be None.
    files: tuple[tuple[int | None, int | None], ...] = ()
    #: The argument that has the flags of `open`.
    flags: int | None = None


_PATH, _AT, _DESCRIPTOR = ((None, 0),), ((0, 1),), ((0, None),)
_TWO_PATHS, _TWO_AT = ((None, 0), (None, 1)), ((0, 1), (2, 3))
_CALLS = {
    "open": SystemCall((2, None), Effect.OPEN, _PATH, 1),
    "openat": SystemCall((257, 56), Effect.OPEN, _AT, 2),
    "creat": SystemCall((85, None), Effect.TRUNCATE, _PATH),
    "truncate": SystemCall((76, 45), Effect.TRUNCATE, _PATH),
    "mkdir": SystemCall((83, None), Effect.CREATE, _PATH),
    "mkdirat": SystemCall((258, 34), Effect.CREATE, _AT),
    "mknod": SystemCall((133, None), Effect.CREATE, _PATH),
    "mknodat": SystemCall((259, 33), Effect.CREATE, _AT),
    "symlink": SystemCall((88, None), Effect.CREATE, ((None, 1),)),
    "symlinkat": SystemCall((266, 36), Effect.CREATE, ((1, 2),)),
    "bind": SystemCall((49, 200), Effect.BIND),
    "link": SystemCall((86, None), Effect.LINK, _TWO_PATHS),
    "linkat": SystemCall((265, 37), Effect.LINK, _TWO_AT),
    "rename": SystemCall((82, None), Effect.RENAME, _TWO_PATHS),
    "renameat": SystemCall((264, 38), Effect.RENAME, _TWO_AT),
    "renameat2": SystemCall((316, 276), Effect.RENAME, _TWO_AT),
    "unlink": SystemCall((87, None), Effect.REMOVE, _PATH),
    "rmdir": SystemCall((84, None), Effect.REMOVE, _PATH),
    "unlinkat": SystemCall((263, 35), Effect.REMOVE, _AT),
    "chmod": SystemCall((90, None), Effect.ATTRIBUTES, _PATH),
    "fchmod": SystemCall((91, 52), Effect.ATTRIBUTES, _DESCRIPTOR),
    "fchmodat": SystemCall((268, 53), Effect.ATTRIBUTES, _AT),
    "fchmodat2": SystemCall((452, 452), Effect.ATTRIBUTES, _AT),
    "chown": SystemCall((92, None), Effect.ATTRIBUTES, _PATH),
    "fchown": SystemCall((93, 55), Effect.ATTRIBUTES, _DESCRIPTOR),
    "lchown": SystemCall((94, None), Effect.ATTRIBUTES, _PATH),
    "fchownat": SystemCall((260, 54), Effect.ATTRIBUTES, _AT),
    "utime": SystemCall((132, None), Effect.ATTRIBUTES, _PATH),
    "utimes": SystemCall((235, None), Effect.ATTRIBUTES, _PATH),
    "futimesat": SystemCall((261, None), Effect.ATTRIBUTES, _AT),
    "utimensat": SystemCall((280, 88), Effect.ATTRIBUTES, _AT),
    "setxattr": SystemCall((188, 5), Effect.ATTRIBUTES, _PATH),
    "lsetxattr": SystemCall((189, 6), Effect.ATTRIBUTES, _PATH),
    "fsetxattr": SystemCall((190, 7), Effect.ATTRIBUTES, _DESCRIPTOR),
    "setxattrat": SystemCall((463, 463), Effect.ATTRIBUTES, _AT),
    "removexattr": SystemCall((197, 14), Effect.ATTRIBUTES, _PATH),
    "lremovexattr": SystemCall((198, 15), Effect.ATTRIBUTES, _PATH),
    "fremovexattr": SystemCall((199, 16), Effect.ATTRIBUTES, _DESCRIPTOR),
    "removexattrat": SystemCall((466, 466), Effect.ATTRIBUTES, _AT),
    "file_setattr": SystemCall((469, 469), Effect.ATTRIBUTES, _AT),
    "openat2": SystemCall((437, 437), Effect.ABSENT),
    "open_by_handle_at": SystemCall((304, 265), Effect.ABSENT),
    "io_uring_setup": SystemCall((425, 425), Effect.ABSENT),
    # After these, a path would lead to another file there than here.
    "chroot": SystemCall((161, 51), Effect.ABSENT),
    "pivot_root": SystemCall((155, 41), Effect.ABSENT),
    "mount": SystemCall((165, 40), Effect.ABSENT),
    "umount2": SystemCall((166, 39), Effect.ABSENT),
    "move_mount": SystemCall((429, 429), Effect.ABSENT),
    "setns": SystemCall((308, 268), Effect.ABSENT),
}
#: By name: its place in `SystemCall.numbers`, its AUDIT_ARCH, and the number of `seccomp`.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
CHANGING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# From linux/filter.h, linux/seccomp.h and linux/prctl.h.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _ASK, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT, _FIRST_X32_NUMBER = 0, 4, 16, 0x40000000
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLY, _CONTINUE = 1, 8, 32, 1
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_NO_NEW_PRIVILEGES, _ADOPT_ORPHANS = 38, 36
_NOTIFICATION = struct.Struct("QIIiIQ6Q")


class HeldCall(NamedTuple):
    id: int
    thread: int
    call: SystemCall
    arguments: list[int]


def is_supported() -> bool:
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return sys.platform == "linux" and platform.machine() in _MACHINES and release >= (5, 9)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _c(name: str, *arguments: int | ctypes.Array[ctypes.c_char]) -> int:
    widened = [ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_library(), name)(*widened)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def adopt_orphans() -> None:
    """A descendant of this process then stays one, also when it makes itself a daemon."""
    _c("prctl", _ADOPT_ORPHANS, 1, 0, 0, 0)


def _program(calls: dict[int, SystemCall], machine: int) -> bytes:
    """An instruction has a code, how many to skip if it holds and if it does not, and an operand."""
    refuse = (_RETURN, 0, 0, _NO_SUCH_CALL)
    lines = [(_LOAD, 0, 0, _MACHINE_AT), (_IF_EQUAL, 1, 0, machine), refuse]
    lines += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _FIRST_X32_NUMBER), refuse]
    for number, call in calls.items():
        body = [refuse if call.kind is Effect.ABSENT else (_RETURN, 0, 0, _ASK)]
        if call.flags is not None:  # reading stays as fast as it is
            test = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * call.flags), (_IF_ANY_BIT, 1, 0, CHANGING_FLAGS)]
            body = [*test, (_RETURN, 0, 0, _ALLOW), *body]
        lines += [(_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *line) for line in [*lines, (_RETURN, 0, 0, _ALLOW)])


class CallListener:
    """Holds the calls of the thread that makes it, and of all that this thread starts. Another thread must answer."""

    def __init__(self) -> None:
        place, machine, seccomp = _MACHINES[platform.machine()]
        self._calls = {number: call for call in _CALLS.values() if (number := call.numbers[place]) is not None}
        code = _program(self._calls, machine)
        lines = ctypes.create_string_buffer(code)
        program = ctypes.create_string_buffer(struct.pack("HP", len(code) // 8, ctypes.addressof(lines)))
        _c("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        try:  # from Linux 5.19, a signal does not interrupt a call that we are answering
            self._descriptor = _c("syscall", seccomp, _SET_FILTER, _NEW_LISTENER | _WAIT_KILLABLY, program)
        except OSError:
            self._descriptor = _c("syscall", seccomp, _SET_FILTER, _NEW_LISTENER, program)

    def fileno(self) -> int:
        return self._descriptor

    def receive(self) -> HeldCall:
        """This and the answers raise `FileNotFoundError` if the caller has gone meanwhile."""
        buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
        _c("ioctl", self._descriptor, _RECEIVE, buffer)
        identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer.raw)
        return HeldCall(identity, thread, self._calls[number], arguments)

    def let_through(self, request: HeldCall) -> None:
        self._tell(_SEND, struct.pack("QqiI", request.id, 0, 0, _CONTINUE))

    def answer(self, request: HeldCall, error: int = 0, value: int = 0) -> None:
        """In place of the kernel, which does nothing."""
        self._tell(_SEND, struct.pack("QqiI", request.id, value, -error, 0))

    def answer_with_file(self, request: HeldCall, descriptor: int, flags: int) -> None:
        theirs = self._tell(_ADD_DESCRIPTOR, struct.pack("QIIII", request.id, 0, descriptor, 0, flags & os.O_CLOEXEC))
        self.answer(request, value=theirs)

    def _tell(self, command: int, message: bytes) -> int:
        return _c("ioctl", self._descriptor, command, ctypes.create_string_buffer(message))
