"""The CUDA context: which device is current, which have a context, and that none survives a fork."""

import os
import threading

import torch

from .activation import GPUS
from .native import shim

COUNT = int(os.environ[GPUS])
_owner = None  # the process that first used the device
CONTEXTS = {}  # for each GPU that has one, the name of the thread that made it


def initialize():
    global _owner
    _owner = _owner or os.getpid()
    if is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess: its parent has used the simulated GPU.")


def is_initialized():
    return _owner == os.getpid()


def is_in_bad_fork():
    return _owner not in (None, os.getpid())


def index_of(device=None):
    initialize()
    index = torch.device(device).index if isinstance(device, (str, torch.device)) else device
    return shim.get_device() if index is None else index


def _switch(index):
    if index >= COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    if index >= 0:
        shim.set_device(index)


def note_use(index):
    CONTEXTS.setdefault(index, threading.current_thread().name)


def set_device(device):
    """From CUDA 12 on, this alone makes a context."""
    index = index_of(device)
    _switch(index)
    if index >= 0:
        note_use(index)


def exchange_device(index):
    old = index_of()
    if index != old:
        set_device(index)
    return old


def maybe_exchange_device(index):
    """torch goes back to a device with this, which makes no context."""
    old = index_of()
    _switch(index)
    return old
