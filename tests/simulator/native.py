"""Loads the shim, and passes what it reports to the synchronizer. Import this before torch."""

import atexit
import contextlib
import ctypes
import threading
import traceback

from . import compiling
from .clocks import Synchronizer
from .reporting import report

shim = ctypes.PyDLL(str(compiling.shim()), ctypes.RTLD_GLOBAL)
shim.pop_freed.restype = shim.get_stream.restype = shim.deal_stream.restype = ctypes.c_int64
shim.set_stream.argtypes = [ctypes.c_int, ctypes.c_int64]
shim.is_pinned_address.restype, shim.is_pinned_address.argtypes = ctypes.c_bool, [ctypes.c_void_p]
shim.resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
shim.alias_on_host.argtypes = [ctypes.c_void_p, ctypes.c_void_p]

_synchronizer = Synchronizer()
_lock = threading.RLock()  # autograd has a thread for the device
_events = {}


@contextlib.contextmanager
def synchronizer():
    """The synchronizer, locked and told of every free so far."""
    with _lock:
        while address := shim.pop_freed():
            _synchronizer.free(address)
        yield _synchronizer


def _allocation(name, *block):
    _synchronizer.allocate(*block)


def _kernel(name, stream, *numbers):
    _synchronizer.launch(name, stream, [numbers[first : first + 4] for first in range(0, len(numbers), 4)])


def _record_event(name, event, stream):
    _events[event] = _synchronizer.now(stream)


def _wait_event(name, event, stream):
    _synchronizer.stream_waits(stream, _events[event])


def _host_wait(name, stream):
    _synchronizer.host_waits(_synchronizer.now(stream), name)


def _record_stream(name, address, stream):
    _synchronizer.record_stream(address, stream)


_HANDLERS = (_allocation, _kernel, _record_event, _wait_event, _host_wait, _record_stream)  # as in shim/reports.h


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_int)
def _listen(kind, name, numbers, count):
    try:
        with synchronizer():
            _HANDLERS[kind](name.decode(), *numbers[:count])
    except Exception:  # ctypes would print it and carry on
        report(f"error in the simulator: {traceback.format_exc()}")


def start():
    shim.start(_listen)
    atexit.register(shim.stop)
