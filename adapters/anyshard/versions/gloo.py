"""All-gather and reduce-scatter for CPU tensors, as direct sends between ranks.

gloo's own are missing up to torch 2.1, lack bfloat16 on old releases, and up to 2.8 silently
sum when asked to average. These behave the same on every release, and copy less.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import zlib
from typing import Any, Callable, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from anyshard.versions.threads import threads_named

_Result = TypeVar("_Result")
# Keeps our messages apart from the user's own sends on the same group.
_FIRST_TAG = 1 << 30
#: Transfers pair up only if they have one purpose. gloo ends the process over two of different sizes.
purpose: contextvars.ContextVar[str] = contextvars.ContextVar("purpose", default="")
_postponed: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("postponed", default=None)
# A transfer that is collected before its end blocks the connection, so these outlive a model that is dropped.
_under_way: dict[int, list[Any]] = {}


class _Finished:
    def wait(self, timeout: object = None) -> bool:
        return True


class _Addition(NamedTuple):
    """It is waited for after the transfers that bring its terms."""

    total: torch.Tensor
    others: list[torch.Tensor]
    divisor: int

    def wait(self) -> None:
        for other in self.others:
            self.total.add_(other)
        if self.divisor != 1:
            self.total.div_(self.divisor)


def _start_exchange(outgoing: Any, incoming: Any, group: Any, subject: str = "") -> list[Any]:
    """Send row `peer` of `outgoing` to each peer, and fill row `peer` of `incoming` from it."""
    rank, size = group.rank(), group.size()
    tag = _FIRST_TAG + zlib.crc32((subject or purpose.get()).encode()) % (_FIRST_TAG - 1)
    peers = [(rank + step) % size for step in range(1, size)]
    transfers = [group.recv([incoming[peer].view(torch.uint8)], peer, tag) for peer in peers]
    return transfers + [group.send([outgoing[peer].view(torch.uint8)], peer, tag) for peer in peers]


def finish(transfers: list[Any]) -> None:
    _under_way.pop(id(transfers), None)
    for transfer in transfers:
        transfer.wait()


def exchange(tensor: torch.Tensor, group: Any, subject: str) -> torch.Tensor:
    """A row of each rank's flat tensor."""
    rows = tensor.repeat(group.size(), 1)
    finish(_start_exchange([tensor] * group.size(), rows, group, subject))
    return rows


def start(action: Callable[[], _Result]) -> tuple[_Result, list[Any]]:
    """Run `action`, in which these collectives return before their outputs are full. `finish` the transfers."""
    transfers: list[Any] = []
    _under_way[id(transfers)] = transfers
    token = _postponed.set(transfers)
    try:
        result = action()
    except BaseException:
        finish(transfers)
        raise
    finally:
        _postponed.reset(token)
    return result, transfers


def catch_up() -> None:
    """Within `start`, before reading an output."""
    postponed = _postponed.get()
    while postponed:
        postponed.pop(0).wait()


def _finish_or_postpone(transfers: list[Any]) -> None:
    if (postponed := _postponed.get()) is None:
        finish(transfers)
    else:
        postponed += transfers


def try_starting_sum(tensor: torch.Tensor, group: Any) -> bool:
    """An all-reduce, if this is within `start`."""
    postponed = _postponed.get()
    if postponed is None or tensor.dtype != torch.float32:
        return False
    postponed.append(dist.all_reduce(tensor, group=group, async_op=True))
    return True


def all_gather(output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False) -> Any:
    return all_gather_list(output_tensor.data.view(group.size(), -1).unbind(), input_tensor, group, async_op)


def all_gather_list(tensor_list: Any, tensor: torch.Tensor, group: Any, async_op: bool = False) -> Any:
    rows = [row.data.view(-1) for row in tensor_list]
    mine = rows[group.rank()]
    if mine.data_ptr() != tensor.data_ptr():
        mine.copy_(tensor.data.view(-1))
    # Sent from the output, since a backend frees a cast shard at once.
    _finish_or_postpone(_start_exchange([mine] * group.size(), rows, group))
    return _Finished() if async_op else None


def reduce_scatter(
    output: torch.Tensor, input: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Any:
    return reduce_scatter_list(output, input.data.view(group.size(), -1).unbind(), op, group, async_op)


def reduce_scatter_list(
    output: torch.Tensor, rows: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> Any:
    rank, size, total = group.rank(), group.size(), output.data.view(-1)
    peers = [peer for peer in range(size) if peer != rank]
    received = {peer: total if peer == peers[0] else torch.empty_like(total) for peer in peers}
    if op not in (dist.ReduceOp.AVG, dist.ReduceOp.SUM):
        raise NotImplementedError(f"reduce-scatter with {op} on the CPU")
    others = [rows[rank].data, *(received[peer] for peer in peers[1:])]
    last = _Addition(total, others, size if op == dist.ReduceOp.AVG else 1)
    _finish_or_postpone([*_start_exchange(rows, received, group), last])
    return _Finished() if async_op else None


def stop_spinning() -> None:
    """Keep gloo's socket threads from taking the core of a thread that runs. Linux only.

    Such a thread spins on a connection's lock. If it has just displaced the lock's holder, a whole time slice is lost.
    """
    for thread in threads_named("gloo_tcp_loop"):
        with contextlib.suppress(OSError):  # it has ended, or a sandbox forbids this
            if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
