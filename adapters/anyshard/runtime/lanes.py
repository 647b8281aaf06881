"""Where gathers and reductions run: on side streams of a GPU. On the CPU only gathers run beside the computation."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from anyshard.plan.layout import BucketPlan
from anyshard.runtime.bucket import Bucket
from anyshard.versions import gloo
from anyshard.versions.autograd import storage_of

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

    def gradient_buffer(self, plan: BucketPlan) -> torch.Tensor | None:
        """Memory for a whole gradient that is about to be scattered. Fresh pages would cost more than filling them."""
        if self._spare is None or (len(self._spare), self._spare.dtype) != (plan.length, plan.compute_dtype):
            self._spare = torch.empty(plan.length, dtype=plan.compute_dtype, device="cpu")
        return self._spare.data

    def release_buffer(self) -> None:
        self._spare = None

    def reducing(self, gradients: list[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def wait_for_reductions(self) -> None:
        """Call before anything reads the pieces' gradients."""
        self.release_buffer()


class CudaLanes(Lanes):
    """Each side stream first waits for the computation, so it never reuses memory that a kernel still reads."""

    def __init__(self, device: torch.device, limits_gathers: bool) -> None:
        self._device, self._limits_gathers = device, limits_gathers
        self._gathers, self._reductions = torch.cuda.Stream(device, -1), torch.cuda.Stream(device, -1)
        self._frees: collections.deque[Any] = collections.deque()
        self._in_flight: Any = None

    def _computation(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    def gather(self, bucket: Bucket) -> None:
        while len(self._frees) >= _FREES_IN_FLIGHT:
            self._frees.popleft().synchronize()
        self._gathers.wait_stream(self._computation())
        with torch.cuda.stream(self._gathers):
            bucket.gather()
        bucket.ready = self._gathers.record_event()

    def wait_for(self, bucket: Bucket) -> None:
        self._computation().wait_event(bucket.ready)

    def free(self, bucket: Bucket) -> None:
        bucket.free()
        if self._limits_gathers and bucket.holder.frees_lazily:
            self._frees.append(self._computation().record_event())

    def gradient_buffer(self, plan: BucketPlan) -> None:
        """CUDA's allocator keeps freed memory itself."""

    @contextlib.contextmanager
    def reducing(self, gradients: list[torch.Tensor]) -> Iterator[None]:  # type: ignore[override]
        # One whole gradient is in flight at a time. Its memory may be reused once the computation has waited for it.
        self.wait_for_reductions()
        self._in_flight = storage_of(gradients[0])
        self._reductions.wait_stream(self._computation())
        with torch.cuda.stream(self._reductions):
            yield

    def wait_for_reductions(self) -> None:
        self._computation().wait_stream(self._reductions)
        self._in_flight = None
