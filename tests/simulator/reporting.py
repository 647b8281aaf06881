"""Where faults go. Each is printed when it is first seen, since its process may not live to say more."""

import atexit
import contextlib
import os
import sys

LOG = "ANYSHARD_SIMULATOR_LOG"
STATUS = 70

_seen = []
_expected = []

os.register_at_fork(after_in_child=_seen.clear)


def faults():
    """The distinct faults that this process has seen, except under `expecting_faults`."""
    return list(_seen)


@contextlib.contextmanager
def expecting_faults():
    """Gives a list that takes the faults seen meanwhile. They fail nothing."""
    _expected.append([])
    try:
        yield _expected[-1]
    finally:
        _expected.pop()


def report(fault):
    found = _expected[-1] if _expected else _seen
    if fault in found:
        return
    found.append(fault)
    if found is _seen:
        print(f"simulated GPU, process {os.getpid()}: {fault}", file=sys.stderr, flush=True)
        if LOG in os.environ:
            with open(os.environ[LOG], "a") as log:
                print(repr(fault), file=log)


def fail_at_exit():
    @atexit.register
    def fail():
        if _seen:
            sys.stdout.flush()
            os._exit(STATUS)  # an exit handler has no other way to set the status
