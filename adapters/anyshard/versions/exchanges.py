"""Shows what other code sends to other ranks, in any thread, and whether or not it is compiled. From torch 2.4.

All of torch's interfaces end in the operators of `c10d`. While anyone listens, those have a kernel of ours in front. A
dispatch mode would also see every other operator, and keep the compiler from running.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from anyshard import nested
from anyshard.patching import Patches
from anyshard.versions import dtensors, gloo, groups
from anyshard.versions.transforms import outside_compiler

#: A rank's data goes to one other, to all others, or into a sum. In a broadcast, only one rank's does.
MOVE, COPY, SUM, BROADCAST = "move", "copy", "sum", "broadcast"
#: Each operator's kind, and the place of what it sends among its arguments.
_OPERATORS = {
    **dict.fromkeys(("alltoall_", "alltoall_base_", "scatter_"), (MOVE, 1)),
    "send": (MOVE, 0),
    **dict.fromkeys(("allgather_", "_allgather_base_", "gather_"), (COPY, 1)),
    **dict.fromkeys(("allgather_coalesced_", "allgather_into_tensor_coalesced_"), (COPY, 1)),
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_", "reduce_"), (SUM, 0)),
    **dict.fromkeys(("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"), (SUM, 1)),
    "broadcast_": (BROADCAST, 0),
}


class Exchange(NamedTuple):
    kind: str
    ranks: frozenset[int]
    #: Empty on a rank that only receives a scatter.
    sent: list[torch.Tensor]
    #: False if a `DTensor` changes its placements.
    is_by_hand: bool


class ExchangeListener(Protocol):
    def note_exchange(self, exchange: Exchange) -> None: ...


_LISTENERS: weakref.WeakSet[ExchangeListener] = weakref.WeakSet()
_INSTALLED: list[contextlib.ExitStack] = []
#: A kernel cannot be removed while it runs.
_RUNNING: list[object] = []
_is_by_hand = contextvars.ContextVar("is_by_hand", default=True)
_is_heard = contextvars.ContextVar("is_heard", default=True)


def listen(listener: ExchangeListener) -> None:
    """Until `stop_listening`, or until it is dropped."""
    if listener not in _LISTENERS:
        _LISTENERS.add(listener)
        weakref.finalize(listener, _remove_if_unused).atexit = False
    if not _INSTALLED:
        _install()


def stop_listening(listener: ExchangeListener) -> None:
    _LISTENERS.discard(listener)
    _remove_if_unused()


def is_ours() -> bool:
    """Whether a collective that this thread starts now is one of anyshard's."""
    return bool(gloo.purpose.get()) or not _is_heard.get()


def unheard() -> contextlib.AbstractContextManager[None]:
    """For a collective of ours that is no unit's gather or reduction."""
    return _switched_off(_is_heard)


@contextlib.contextmanager
def _switched_off(switch: contextvars.ContextVar[bool]) -> Iterator[None]:
    token = switch.set(False)
    try:
        yield
    finally:
        switch.reset(token)


def _install() -> None:
    stack, library = contextlib.ExitStack(), torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    _INSTALLED.append(stack)
    stack.callback(library._destroy)
    for name in filter(functools.partial(hasattr, torch.ops.c10d), _OPERATORS):
        kernel = functools.partial(_kernel, getattr(torch.ops.c10d, name).default, *_OPERATORS[name])
        library.impl(name, outside_compiler(kernel), "BackendSelect", with_keyset=True)  # type: ignore[no-untyped-call]
    stack.enter_context(Patches()).wrap(dtensors.redistribution(), "redistribute_local_tensor", _redistribute)


def _remove_if_unused() -> None:
    if _INSTALLED and not _RUNNING and not list(_LISTENERS):
        _INSTALLED.pop().close()


def _redistribute(stock: Any, *args: Any, **kwargs: Any) -> Any:
    with _switched_off(_is_by_hand):
        return stock(*args, **kwargs)


def _kernel(operator: Any, kind: str, place: int, keys: Any, *args: Any, **kwargs: Any) -> Any:
    _RUNNING.append(operator)
    try:
        sent = list(nested.tensors_in(args[place]))
        is_traced = any(each.is_meta or type(each) not in (torch.Tensor, torch.nn.Parameter) for each in sent)
        if not is_ours() and not is_traced:
            group = dist.ProcessGroup.unbox(args[place + 1])
            exchange = Exchange(kind, frozenset(groups.global_ranks(group)), sent, _is_by_hand.get())
            for listener in list(_LISTENERS):
                listener.note_exchange(exchange)
        return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)
    finally:
        _RUNNING.pop()
