"""The simulated NCCL: its results, its streams and its refusals."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist

import simulator
from anyshard.versions.groups import default_store
from parity import TORCH
from ranks import device, on_ranks, rank

pytestmark = pytest.mark.simulated

MIXED = ["cpu:gloo,cuda:nccl"] if TORCH >= (2, 1) else []  # 2.0 has no such name


def mine(size=3):
    return torch.arange(size, device=device()) + 10.0 * rank()


def blanks(*shape):
    return torch.empty(shape, device=device())


@pytest.mark.skipif(TORCH < (2, 1), reason="a batch gives one work from torch 2.1")
@on_ranks(2)
def test_a_scaled_sum_and_a_batch_of_transfers():
    dist.reduce_scatter_tensor(part := blanks(1), mine(2), dist._make_nccl_premul_sum(0.5))
    assert part.item() == [5, 6][rank()]
    transfers = [dist.P2POp(dist.isend, mine(1), 1 - rank()), dist.P2POp(dist.irecv, part, 1 - rank())]
    (work,) = dist.batch_isend_irecv(transfers)
    work.wait()
    assert part.item() == [10, 0][rank()]


@on_ranks(3)
def test_collectives_give_the_right_values():
    for op, expected in [("SUM", [30, 33, 36]), ("AVG", [10, 11, 12]), ("MAX", [20, 21, 22]), ("MIN", [0, 1, 2])]:
        dist.all_reduce(values := mine(), getattr(dist.ReduceOp, op))
        assert values.tolist() == expected
        dist.reduce_scatter_tensor(part := blanks(1), mine(), getattr(dist.ReduceOp, op))
        assert part.item() == expected[rank()]
    dist.all_gather_into_tensor(whole := blanks(3), mine(1))
    assert whole.tolist() == [0, 10, 20]
    dist.broadcast(values := mine(), 1)
    assert values.tolist() == [10, 11, 12]
    dist.reduce(values := mine(1), 2)
    assert values.item() == [0, 10, 30][rank()]
    dist.all_to_all_single(whole, mine())
    assert whole.tolist() == [rank(), 10 + rank(), 20 + rank()]
    dist.scatter(part, list(mine().split(1)) if rank() == 1 else None, 1)
    dist.gather(part, list(whole.split(1)) if rank() == 0 else None, 0)
    assert rank() or whole.tolist() == [10, 11, 12]


@pytest.mark.skipif(TORCH < (2, 3), reason="from torch 2.3 on, these calls come from C++")
@on_ranks(3)
def test_functional_collectives_give_the_right_values():
    from torch.distributed import _functional_collectives as functional

    group = dist.group.WORLD
    for op, expected in [("sum", [30, 33, 36]), ("avg", [10, 11, 12]), ("max", [20, 21, 22]), ("min", [0, 1, 2])]:
        assert functional.all_reduce(mine(), op, group).tolist() == expected
        assert functional.all_reduce_coalesced([mine(), mine(1)], op, group)[0].tolist() == expected
        assert functional.reduce_scatter_tensor(mine(), op, 0, group).tolist() == [expected[rank()]]
    assert functional.all_gather_tensor(mine(1), 0, group).tolist() == [0, 10, 20]
    assert functional.all_to_all_single(mine(), None, None, group).tolist() == [rank(), 10 + rank(), 20 + rank()]


@on_ranks(3)
def test_sends_and_receives_go_round_a_ring():
    sent, received = mine(1), blanks(1)
    for work in [dist.isend(sent, (rank() + 1) % 3), dist.irecv(received, (rank() - 1) % 3)]:
        work.wait()
    assert received.item() == 10 * ((rank() - 1) % 3)


@on_ranks(2)
def test_an_asynchronous_call_runs_beside_the_computation_until_it_is_waited_for():
    values, matrix = mine(), torch.ones(2, 2, device=device())
    with simulator.recording() as record:
        dist.all_reduce(values)
        work = dist.all_reduce(values, async_op=True)
        matrix @ matrix
        with simulator.expecting_faults() as faults:
            values + 1
        work.wait()
        values + 1
    assert len(faults) == 1 and "nccl:all_reduce" in faults[0]
    assert record.overlapping() == record.collectives("all_reduce")[1:] and not record.host_waits


@on_ranks(2)
def test_it_refuses_host_tensors_and_unequal_calls():
    with pytest.raises(RuntimeError, match=r"device type cpu|must be CUDA"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="would hang"):
        dist.all_reduce(mine(1 + rank()))


@on_ranks(2)
def test_gloo_on_the_host_does_not_wait_for_the_device():
    for backend in ("gloo", *MIXED):
        group, votes = dist.new_group(backend=backend), torch.ones(1)
        with simulator.recording() as record:
            dist.all_reduce(votes, group=group)
        assert votes.item() == 2 and not record.host_waits and not record.kernels


@pytest.mark.parametrize("name", [None, "nccl", *MIXED])
@on_ranks(2)
def test_a_default_group_works_and_tells_its_timeout(name):
    index, store, timeout = rank(), dist.PrefixStore("again", default_store()), datetime.timedelta(seconds=77)
    dist.destroy_process_group()
    dist.init_process_group(name, store=store, rank=index, world_size=2, timeout=timeout)
    dist.all_reduce(values := mine(1))
    dist.barrier()
    assert values.item() == 10
    assert dist.group.WORLD._get_backend(device()).options._timeout == timeout


@on_ranks(2)
def test_two_ranks_share_a_gpu_only_if_they_name_different_hosts():
    torch.cuda.set_device(0)
    values = torch.ones(1, device="cuda")
    os.environ["NCCL_HOSTID"] = "the same"
    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        dist.all_reduce(values)
    os.environ["NCCL_HOSTID"] = f"host {rank()}"
    dist.all_reduce(values, group=dist.new_group())
    assert values.item() == 2
