"""The CUDA context: which device is current, and the rule that a context does not survive a fork."""

import os

import torch

from .activation import GPUS
from .native import shim

COUNT = int(os.environ[GPUS])
_owner = None  # the process that first used the device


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


def set_device(device):
    index = index_of(device)
    if index >= COUNT:
        raise RuntimeError("CUDA error: invalid device ordinal")
    if index >= 0:
        shim.set_device(index)


def exchange_device(index):
    old = index_of()
    set_device(index)
    return old
