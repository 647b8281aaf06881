"""Where gathers and reductions run: on side streams of a GPU. On the CPU, gloo's thread completes them."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Callable

import torch

from anyshard.runtime.handle import Handle
from anyshard.state.param import ShardedParam
from anyshard.versions import gloo

_FREES_IN_FLIGHT = 2


class CpuStreams:
    def __init__(self, communicating: Callable[[str, Handle], AbstractContextManager[None]]) -> None:
        self._communicating = communicating
        self._spare: torch.Tensor | None = None
        #: The one reduction that is under way: its transfers, and what is then delivered.
        self._reduction: tuple[list[Any], Handle, torch.Tensor, Sequence[ShardedParam]] | None = None

    def unshard(self, handle: Handle) -> None:
        if handle.holder.gathers_in_place:
            _, handle.ready = gloo.start(handle.unshard)
        else:
            handle.unshard()

    def wait_for(self, handle: Handle) -> None:
        """Wait for the gather that left `handle.ready`."""
        gloo.finish(handle.ready)

    def reshard(self, handle: Handle) -> None:
        handle.reshard()

    def free_held(self, handle: Handle) -> None:
        handle.buffer.release()

    def gradient_buffer(self, handle: Handle) -> torch.Tensor | None:
        """Memory for a whole gradient that is about to be reduced. Fresh pages would cost more than filling them."""
        self._finish_reduction()  # which reads the buffer
        length, dtype = handle.layout.length, handle.gradient_dtype
        if handle.layout.shard_size == 1:  # the result lies in it
            return None
        if self._spare is None or (len(self._spare), self._spare.dtype) != (length, dtype):
            self._spare = torch.empty(length, dtype=dtype, device="cpu")
        return self._spare.data

    def release_buffer(self) -> None:
        self._spare = None

    def reduce(self, handle: Handle, gradients: list[torch.Tensor], receivers: Sequence[ShardedParam]) -> None:
        if handle.holder.reduces_in_place:
            reduced, transfers = gloo.start(functools.partial(handle.reduce, gradients))
            self._reduction = transfers, handle, reduced, receivers
        else:
            handle.deliver(handle.reduce(gradients), receivers)

    def _finish_reduction(self) -> None:
        if self._reduction is not None:
            (transfers, handle, reduced, receivers), self._reduction = self._reduction, None
            with self._communicating("reduce", handle):
                gloo.finish(transfers)
                handle.deliver(reduced, receivers)

    def wait_for_reductions(self) -> None:
        """Call before anything reads the gradients' shards."""
        self._finish_reduction()
        self.release_buffer()

    def wait_for_uploads(self) -> None:
        """Call before anything writes to the shards."""


def _join(computation: torch.cuda.Stream, side: torch.cuda.Stream) -> None:
    if torch.cuda.is_initialized():  # it is not in a forked data loader
        computation.wait_stream(side)


class CudaStreams(CpuStreams):
    """CUDA's allocator has a pool per stream. Each side stream frees only memory of its own pool, and waits for the
    computation before it takes more. So memory is safe to reuse at once, and the host need never wait.
    """

    def __init__(self, device: torch.device, limits_gathers: bool) -> None:
        self._device, self._limits_gathers = device, limits_gathers
        self._gathers, self._reductions = torch.cuda.Stream(device, -1), torch.cuda.Stream(device, -1)
        # A model may be dropped with a gather under way, which still reads its shard.
        weakref.finalize(self, _join, self._computation(), self._gathers).atexit = False
        self._lazy_frees: collections.deque[Any] = collections.deque()
        #: With `offload`: the last copy of a shard to the device, and the gradients on their way to the host.
        self._upload: Any = None
        self._downloads: collections.deque[tuple[Any, Handle, torch.Tensor, Sequence[ShardedParam]]] = (
            collections.deque()
        )

    def _computation(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def _after_computation(self, stream: torch.cuda.Stream) -> Any:
        stream.wait_stream(self._computation())
        return torch.cuda.stream(stream)

    def unshard(self, handle: Handle) -> None:
        while len(self._lazy_frees) >= _FREES_IN_FLIGHT:
            self._lazy_frees.popleft().synchronize()
        with self._after_computation(self._gathers):
            handle.unshard()
        handle.ready = self._gathers.record_event()
        if not handle.shard.is_cuda:
            self._upload = handle.ready

    def wait_for(self, handle: Handle) -> None:
        self._computation().wait_event(handle.ready)

    def reshard(self, handle: Handle) -> None:
        with self._after_computation(self._gathers):
            handle.reshard()
        self._note_free(handle, self._gathers)

    def free_held(self, handle: Handle) -> None:
        with self._after_computation(self._gathers):
            handle.buffer.release()

    def _note_free(self, handle: Handle, stream: torch.cuda.Stream) -> None:
        if self._limits_gathers and handle.holder.frees_lazily:
            self._lazy_frees.append(stream.record_event())

    def gradient_buffer(self, handle: Handle) -> torch.Tensor:
        # The computation fills it, and it may be the memory that the last reduction still reads.
        self._computation().wait_stream(self._reductions)
        with torch.cuda.stream(self._reductions):
            return torch.empty(handle.layout.length, dtype=handle.gradient_dtype, device=self._device)

    def reduce(self, handle: Handle, gradients: list[torch.Tensor], receivers: Sequence[ShardedParam]) -> None:
        self._gathers.wait_stream(self._computation())  # the backend frees the weights there
        with self._after_computation(self._reductions):
            reduced = handle.reduce(gradients)
            if reduced.is_cuda:
                handle.deliver(reduced, receivers)
            else:
                self._downloads.append((self._reductions.record_event(), handle, reduced, receivers))
        self._note_free(handle, self._reductions)
        while self._downloads and self._downloads[0][0].query():
            self._deliver_download()

    def _deliver_download(self) -> None:
        _, handle, reduced, receivers = self._downloads.popleft()
        handle.deliver(reduced, receivers)

    def wait_for_reductions(self) -> None:
        self._computation().wait_stream(self._reductions)
        if self._downloads:
            self._downloads[-1][0].synchronize()
        while self._downloads:
            self._deliver_download()

    def wait_for_uploads(self) -> None:
        upload, self._upload = self._upload, None
        if upload is not None and not upload.query():
            upload.synchronize()
