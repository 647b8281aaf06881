"""Our own waits end before the process group's, and only a lost peer is blamed on a peer."""

import datetime

import pytest
import torch.distributed as dist

from anyshard import ShardedModel, ShardingError
from anyshard.versions import groups
from parity import Net, pair, tokens
from ranks import TIMEOUT, device, on_ranks


@pytest.mark.core
@on_ranks(2)
def test_a_call_on_one_rank_ends_before_the_groups_timeout():
    group = dist.new_group(timeout=datetime.timedelta(seconds=30))
    assert ShardedModel(Net(), process_group=group)._sharded.topology.roll_call.timeout == 27
    assert ShardedModel(Net(), process_group=group, timeout=100)._sharded.topology.roll_call.timeout == 100


@on_ranks(4)
def test_hybrid_groups_wait_as_long_as_the_group_that_they_split():
    topology = ShardedModel(Net(), strategy="hybrid", shard_size=2)._sharded.topology
    for team in (topology.shard, topology.replicas):
        assert groups.timeout_of(team.group, device()).total_seconds() == TIMEOUT


# As torch words them, in NCCLUtils.cpp and ProcessGroupNCCL.cpp.
OWN_FAULTS = (
    "NCCL error in: ProcessGroupNCCL.cpp, unhandled cuda error\nncclUnhandledCudaError: Cuda failure 'out of memory'",
    "NCCL error in: ProcessGroupNCCL.cpp, invalid usage\nncclInvalidUsage: This usually reflects invalid usage",
)
LOST_PEERS = (
    "NCCL error: remote process exited or there was a network error\nncclRemoteError: A call failed",
    "NCCL communicator was aborted on rank 1.",
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7) ran for 600000 milliseconds before timing out.",
)


@pytest.mark.parametrize("message", [*OWN_FAULTS, *LOST_PEERS], ids=range(5))
@on_ranks(2)
def test_only_a_lost_peer_is_blamed(message):
    def fail():
        raise RuntimeError(message)

    model, _ = pair()
    model._runtime.handles[0].holder.gather = fail
    with pytest.raises(RuntimeError) as caught:
        model(tokens())
    assert isinstance(caught.value, ShardingError) == (message in LOST_PEERS)
    assert message in str(caught.value)
