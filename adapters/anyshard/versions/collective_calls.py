"""Hears of the collectives that other code starts, whichever of torch's interfaces it uses."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, Callable

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from anyshard.patching import Patches
from anyshard.versions import groups
from anyshard.versions.subclasses import is_dtensor

#: It gets the ranks of the collective's group.
Listener = Callable[[tuple[int, ...]], None]
#: The methods of a process group that all of its ranks call.
COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "allgather", "_allgather_base", "gather", "scatter"),
    *("reduce_scatter", "_reduce_scatter_base", "alltoall", "alltoall_base"),
    *("all_gather_single", "reduce_scatter_single", "all_to_all_single", "gather_single"),  # their newer names
)
_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_BETWEEN_TWO = ("send", "recv_", "recv_any_source_", "isend", "irecv")


class _Listening(TorchDispatchMode):
    def __init__(self, listener: Listener) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_dtensor, args)) or (args and isinstance(args[0], list) and any(map(is_dtensor, args[0]))):
            return NotImplemented  # so that we see what it does with its local tensors
        if func.namespace in _NAMESPACES:
            for ranks in _ranks_of(func, args):
                self._listener(ranks)
        return func(*args, **kwargs or {})


def _ranks_of(operator: Any, args: Any) -> Iterator[tuple[int, ...]]:
    """Nothing for a transfer between two ranks, which may be begun in any order."""
    if operator._schema.name.partition("::")[2] not in _BETWEEN_TWO:
        for argument, value in zip(operator._schema.arguments, args):
            if argument.name == "process_group":
                yield groups.global_ranks(dist.ProcessGroup.unbox(value))
            elif argument.name == "group_name":
                is_name = isinstance(value, str)
                yield groups.global_ranks(dist.distributed_c10d._resolve_process_group(value) if is_name else value)  # type: ignore[arg-type, attr-defined]


@contextlib.contextmanager
def before_each_collective(listener: Listener) -> Iterator[None]:
    if hasattr(dist.ProcessGroup, "unbox"):
        with _Listening(listener):
            yield
        return
    thread = threading.get_ident()

    def announce(stock: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            listener(groups.global_ranks(group))
        return stock(group, *args, **kwargs)

    with Patches() as patches:  # on these releases, operators do not show their group
        for name in filter(functools.partial(hasattr, dist.ProcessGroup), COLLECTIVES):
            patches.wrap(dist.ProcessGroup, name, announce)
        yield
