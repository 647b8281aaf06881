"""Keeps a rank's GPU readable for the others while it waits in one of the script's collectives.

The rank that it waits for may first read a sharded tensor alone, which a thread of this one answers. But NCCL lets the
host run on, and some of CUDA's calls, such as a kernel's first launch, wait for the GPU with a lock that all threads
need. So the host waits for such a collective at once, in a way that holds no lock.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist

from anyshard.patching import Function, Patches
from anyshard.runtime.order import CollectiveOrder
from anyshard.versions import exchanges
from anyshard.versions.collective_calls import COLLECTIVES

_ORDERS: weakref.WeakKeyDictionary[object, CollectiveOrder] = weakref.WeakKeyDictionary()


def keep_readable(model: object, order: CollectiveOrder) -> None:
    """For as long as that model lives."""
    _ORDERS[model] = order
    _patch()


@functools.cache
def _patch() -> None:
    patches = Patches()
    for name in filter(functools.partial(hasattr, dist.ProcessGroup), COLLECTIVES):
        patches.wrap(dist.ProcessGroup, name, _start)
    patches.wrap(torch._C._distributed_c10d.Work, "wait", _wait)


def _start(stock: Function, *args: Any, **kwargs: Any) -> Any:
    work = stock(*args, **kwargs)
    if work is None and _may_await_a_reader():  # from torch 2.8, a blocking call runs on the current stream
        torch.cuda.current_stream().synchronize()
    return work


def _wait(stock: Function, work: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(work, *args, **kwargs)
    if _may_await_a_reader() and not work.is_completed():
        torch.cuda.current_stream().synchronize()
    return result


def _may_await_a_reader() -> bool:
    """The ranks have met before each collective of ours, and at the start of a forward or backward."""
    if exchanges.is_ours() or not _ORDERS or any(order.is_open for order in _ORDERS.values()):
        return False
    return torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
