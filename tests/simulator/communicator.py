"""What every simulated NCCL call does: check its tensors and its peers, take its place on a stream, move bytes."""

import contextlib
import ctypes
import dataclasses
import os
import socket
import threading
import weakref
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from . import streams
from .boxing import unboxed
from .native import shim, synchronizer

_TEXT_BYTES = 256
_SECONDS_OF_HANGING = 10  # NCCL hangs until its timeout, and anyshard needs about 4 to abort it
ABORTED = threading.Event()
_thread = threading.local()
OWN_STREAMS = weakref.WeakKeyDictionary()
_connected = weakref.WeakSet()


@dataclasses.dataclass
class Call:
    """What Python asked for. A call from C++, such as DDP's, runs on the current stream."""

    is_async: bool = False
    reduction: Any = None  # an operator's own argument does not tell PREMUL_SUM's factor
    stream: Any = None
    end: Any = None  # the event after a call that ran on NCCL's own stream
    tensors: Any = None
    transfer: Any = None  # gloo's unfinished send or receive

    def __del__(self):
        for tensor in self.tensors or ():  # nobody waited, so NCCL keeps them until the call ends
            tensor.record_stream(self.stream)


@contextlib.contextmanager
def calling(is_async, reduction):
    outer = getattr(_thread, "call", None)  # a tensor subclass may make calls of its own within one
    call = _thread.call = Call(is_async, reduction)
    try:
        yield call
    except BaseException:
        if call.end is not None:  # a refused call is not in flight
            call.end.wait()
        raise
    finally:
        _thread.call = outer


def on_host(tensor):
    """A CPU tensor over the same bytes. The synchronizer does not see what is done through it."""
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    shim.alias_on_host(tensor._cdata, alias._cdata)
    return alias


def _span(tensor, writes):
    if not tensor.is_cuda or tensor.is_sparse:
        raise ValueError("Tensors must be CUDA and dense")
    if not tensor.is_contiguous() and not tensor.is_contiguous(memory_format=torch.channels_last):
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype == torch.int16:
        raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
    start = tensor.storage_offset() * tensor.element_size()
    end = start + tensor.numel() * tensor.element_size()
    if end > start and end > tensor.untyped_storage().nbytes():
        raise RuntimeError("CUDA error: an illegal memory access (freed storage)")
    return tensor.untyped_storage().data_ptr(), start, end, writes


class Communicator:
    def __init__(self, boxed_group):
        self._group = unboxed(boxed_group)
        self._is_nccl = "nccl" in c10d._world.pg_backend_config.get(self._group, "nccl")
        self.gloo = self._group._get_backend(torch.device("cuda"))
        self.rank, self.size = self._group.rank(), self._group.size()
        self.call = getattr(_thread, "call", None) or Call()

    def launch(self, name, inputs, outputs):
        """As from torch 2.8: a blocking call is a kernel on the current stream, and any other has NCCL's own."""
        spans = [_span(tensor, False) for tensor in inputs] + [_span(tensor, True) for tensor in outputs]
        call, current = self.call, streams.current_stream([*inputs, *outputs][0].device)
        call.stream = current
        if self._group not in OWN_STREAMS:  # from torch's pool, as it makes the communicator
            OWN_STREAMS[self._group] = streams.Stream(current.device)
        if call.is_async:
            call.stream, call.tensors = OWN_STREAMS[self._group], [*inputs, *outputs]
            current.record_event().wait(call.stream)
        with synchronizer() as books:
            books.launch(f"nccl:{name}", call.stream.stream_id, spans)
        if call.is_async:
            call.end = call.stream.record_event()
        if not self._is_nccl:  # gloo takes CUDA tensors by way of the host
            call.stream.synchronize()

    def agree(self, description):
        if self._is_nccl and self._group not in _connected:
            host = os.environ.get("NCCL_HOSTID", socket.gethostname())
            seats = self._gather_text(f"{self.call.stream.device} of {host}")
            if len(set(seats)) < len(seats):
                raise RuntimeError(f"NCCL error: invalid usage. Duplicate GPU detected: the ranks are on {seats}")
            _connected.add(self._group)
        calls = self._gather_text(description)
        if len(set(calls)) > 1:
            if ABORTED.wait(_SECONDS_OF_HANGING):
                raise RuntimeError("NCCL communicator was aborted")
            raise RuntimeError(f"NCCL would hang or corrupt data: the ranks called {calls}")

    def gather(self, flat):
        """A row of each rank's host tensor."""
        rows = torch.empty(self.size, len(flat), dtype=flat.dtype, device="cpu")
        if len(flat):  # as bytes, since gloo knows fewer types
            self.gloo.allgather([[row.view(torch.uint8) for row in rows]], [flat.view(torch.uint8)]).wait()
        return rows

    def _gather_text(self, text):
        padded = bytearray(text.encode().ljust(_TEXT_BYTES)[:_TEXT_BYTES])
        rows = self.gather(torch.frombuffer(padded, dtype=torch.uint8))
        return [ctypes.string_at(row.data_ptr(), _TEXT_BYTES).decode().strip() for row in rows]
