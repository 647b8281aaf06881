"""Gathers, frees and reduces buckets, in step with the other ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from anyshard.ballot import ballot_of
from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.runtime.bucket import Bucket
from anyshard.runtime.lanes import CudaLanes, Lanes
from anyshard.runtime.lockstep import lockstep_of
from anyshard.runtime.pieces import Weight
from anyshard.topology import Topology
from anyshard.versions import groups


def outside_autograd() -> contextlib.AbstractContextManager[None]:
    """Buffers that are made under `inference_mode` could never be used for training."""
    if torch.is_inference_mode_enabled():
        return _outside_inference()
    return torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext()


@contextlib.contextmanager
def _outside_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


class Traffic:
    def __init__(self, buckets: Sequence[Bucket], topology: Topology, config: ShardConfig) -> None:
        self._buckets, self.topology, self._finds_unused = buckets, topology, config.find_unused_parameters
        on_gpu = topology.device.type == "cuda"
        self.lanes = CudaLanes(topology.device, config.limit_all_gathers) if on_gpu else Lanes()
        self.ballot = ballot_of(topology.everyone.group, topology.device, topology.roll_call)
        self.lockstep = lockstep_of(topology)
        self.number = self.lockstep.enrol(self, always_votes=config.find_unused_parameters)
        #: Counts the moments at which shards may have changed.
        self.epoch = 0
        #: In this backward pass, the weights that got a zero gradient, and those that got a real one.
        self.zeroed: set[Weight] = set()
        self.reached: set[Weight] = set()

    def gather(self, bucket: Bucket, in_backward: bool = False) -> None:
        """Forward needs the newest weights. Backward takes those that it finds."""
        if bucket.is_gathered and (in_backward or bucket.epoch == self.epoch):
            return
        if bucket.plan.shard_size == 1 or self.lockstep.take_turn(self._wish(bucket, in_backward, reduces=False), self):
            self._gather(bucket)

    def wait_for(self, bucket: Bucket) -> None:
        """Call before computing with a gathered bucket, and before freeing it."""
        if bucket.ready is not None:
            try:
                with self._communicating("gather", bucket):
                    self.lanes.wait_for(bucket)
            finally:
                bucket.ready = None

    def free_if_idle(self, bucket: Bucket) -> None:
        if bucket.is_gathered and not bucket.users:
            self.wait_for(bucket)
            with outside_autograd():
                self.lanes.free(bucket)

    def reduce(self, bucket: Bucket) -> None:
        self.gather(bucket, in_backward=True)
        if self.lockstep.take_turn(self._wish(bucket, in_backward=True, reduces=True), self):
            self._reduce(bucket, is_mine=True)
        if bucket.users:
            self.gather(bucket, in_backward=True)
            self.wait_for(bucket)
        self.free_if_idle(bucket)

    def _gather(self, bucket: Bucket) -> None:
        with self._communicating("gather", bucket):
            if bucket.is_gathered:
                self._keep_edits(bucket)
                self.lanes.free(bucket)
            self.lanes.gather(bucket)
        bucket.epoch = self.epoch

    def _reduce(self, bucket: Bucket, is_mine: bool) -> None:
        with self._communicating("reduce", bucket):
            self._keep_edits(bucket)
            gradients, used = bucket.take_gradients(self.lanes.gradient_buffer(bucket), is_mine)
            receivers = self._receivers(bucket, used)
            bucket.is_gathered = False
            self.lanes.reduce(bucket, gradients, receivers)

    def _keep_edits(self, bucket: Bucket) -> None:
        self.wait_for(bucket)
        if bucket.users:  # a call that is still running
            bucket.keep_edits()

    def _receivers(self, bucket: Bucket, used: set[Weight]) -> list[Weight]:
        if self._finds_unused:
            flags = self.ballot.maxima([weight in used for weight in bucket.weights])
            return [weight for weight, is_used in zip(bucket.weights, flags) if is_used]
        if self.topology.everyone.size == 1:
            return [weight for weight in bucket.weights if weight in used]
        receivers = [weight for weight in bucket.weights if weight.piece.requires_grad or weight in used]
        self.reached |= used
        if len(receivers) > len(used):
            self.zeroed.update(receivers)
        return receivers

    def serve(self, wish: int, is_mine: bool) -> None:
        """Join in a collective that some ranks need. Backends skip a gather that they have, so all start afresh."""
        bucket, reduces = self._meaning(wish)
        stays = bucket.is_gathered or is_mine
        self._gather(bucket)
        if reduces:
            self._reduce(bucket, is_mine)
            self._gather(bucket)
        self.wait_for(bucket)
        if not stays:
            self.free_if_idle(bucket)

    # Wishes rise along a step, so that ranks that are behind go first and catch up.
    def _wish(self, bucket: Bucket, in_backward: bool, reduces: bool) -> int:
        return 2 * (2 * len(self._buckets) - 1 - bucket.index if in_backward else bucket.index) + reduces

    def _meaning(self, wish: int) -> tuple[Bucket, bool]:
        position, reduces = divmod(wish, 2)
        return self._buckets[min(position, 2 * len(self._buckets) - 1 - position)], bool(reduces)

    def describe(self, wish: int) -> str:
        bucket, reduces = self._meaning(wish)
        return f"{'reduce' if reduces else 'gather'} {bucket.label}"

    @contextlib.contextmanager
    def _communicating(self, action: str, bucket: Bucket) -> Iterator[None]:
        try:
            with outside_autograd():
                yield
        except RuntimeError as error:
            if not groups.means_lost_peer(error):
                raise
            raise ShardingError(
                f"Another rank did not {action} {bucket.label} with this one: see that rank's output. If ranks run "
                f"different units, pass find_unused_parameters=True. The transport said: {error}"
            ) from error
