"""Where gathers and reductions run: on side streams of a GPU. On the CPU only gathers run beside the computation."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from anyshard.runtime.bucket import Bucket
from anyshard.runtime.pieces import Weight
from anyshard.versions import gloo

_FREES_IN_FLIGHT = 2


class Lanes:
    _spare: torch.Tensor | None = None

    def gather(self, bucket: Bucket) -> None:
        if bucket.holder.gathers_in_place:
            bucket.ready = gloo.start_gathers(bucket.gather)
        else:
            bucket.gather()

    def wait_for(self, bucket: Bucket) -> None:
        """Wait for the gather that left `bucket.ready`."""
        gloo.finish(bucket.ready)

    def free(self, bucket: Bucket) -> None:
        bucket.free()

    def gradient_buffer(self, bucket: Bucket) -> torch.Tensor | None:
        """Memory for a whole gradient that is about to be reduced. Fresh pages would cost more than filling them."""
        length, dtype = bucket.plan.length, bucket.gradient_dtype
        if bucket.plan.shard_size == 1:  # the result lies in it
            return None
        if self._spare is None or (len(self._spare), self._spare.dtype) != (length, dtype):
            self._spare = torch.empty(length, dtype=dtype, device="cpu")
        return self._spare.data

    def release_buffer(self) -> None:
        self._spare = None

    def reduce(self, bucket: Bucket, gradients: list[torch.Tensor], receivers: Sequence[Weight]) -> None:
        bucket.deliver(bucket.holder.reduce(gradients), receivers)

    def wait_for_reductions(self) -> None:
        """Call before anything reads the pieces' gradients."""
        self.release_buffer()

    def wait_for_uploads(self) -> None:
        """Call before anything writes to the pieces."""


def _join(computation: torch.cuda.Stream, side: torch.cuda.Stream) -> None:
    if torch.cuda.is_initialized():  # it is not in a forked data loader
        computation.wait_stream(side)


class CudaLanes(Lanes):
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
        self._downloads: collections.deque[tuple[Any, Bucket, torch.Tensor, Sequence[Weight]]] = collections.deque()

    def _computation(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def _after_computation(self, stream: torch.cuda.Stream) -> Any:
        stream.wait_stream(self._computation())
        return torch.cuda.stream(stream)

    def gather(self, bucket: Bucket) -> None:
        while len(self._lazy_frees) >= _FREES_IN_FLIGHT:
            self._lazy_frees.popleft().synchronize()
        with self._after_computation(self._gathers):
            bucket.gather()
        bucket.ready = self._gathers.record_event()
        if not bucket.shard.is_cuda:
            self._upload = bucket.ready

    def wait_for(self, bucket: Bucket) -> None:
        self._computation().wait_event(bucket.ready)

    def free(self, bucket: Bucket) -> None:
        with self._after_computation(self._gathers):
            bucket.free()
        self._note_free(bucket, self._gathers)

    def _note_free(self, bucket: Bucket, stream: torch.cuda.Stream) -> None:
        if self._limits_gathers and bucket.holder.frees_lazily:
            self._lazy_frees.append(stream.record_event())

    def gradient_buffer(self, bucket: Bucket) -> torch.Tensor:
        # The computation fills it, and it may be the memory that the last reduction still reads.
        self._computation().wait_stream(self._reductions)
        with torch.cuda.stream(self._reductions):
            return torch.empty(bucket.plan.length, dtype=bucket.gradient_dtype, device=self._device)

    def reduce(self, bucket: Bucket, gradients: list[torch.Tensor], receivers: Sequence[Weight]) -> None:
        self._gathers.wait_stream(self._computation())  # the backend frees the weights there
        with self._after_computation(self._reductions):
            reduced = bucket.holder.reduce(gradients)
            if reduced.is_cuda:
                bucket.deliver(reduced, receivers)
            else:
                self._downloads.append((self._reductions.record_event(), bucket, reduced, receivers))
        self._note_free(bucket, self._reductions)
        while self._downloads and self._downloads[0][0].query():
            self._deliver_download()

    def _deliver_download(self) -> None:
        _, bucket, reduced, receivers = self._downloads.popleft()
        bucket.deliver(reduced, receivers)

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
