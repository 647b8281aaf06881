"""Streams that must stay apart, captures, aborts, and cuDNN's flat weights."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import simulator
from anyshard import ShardingError
from anyshard.versions import groups
from parity import TORCH, WIDTH, Block, assert_same_weights, pair, sgd, train_both, vector_loss
from ranks import device, on_ranks, rank

pytestmark = pytest.mark.gpu


@pytest.mark.core
@on_ranks(2)
def test_reads_are_served_on_a_stream_that_nobody_else_is_dealt():
    model, plain = pair()
    dealt = {torch.cuda.Stream(priority=-level) for level in range(4) for _ in range(32)}
    assert model._sharded.synchronizer._server._stream not in {torch.cuda.default_stream(), *dealt}
    if rank() == 0:
        torch.testing.assert_close(model.head.weight.cpu(), plain.head.weight.cpu())
    dist.barrier()


@pytest.mark.core
@on_ranks(2)
def test_reads_are_served_whatever_a_rank_does_after_a_collective():
    """Each call waits for the GPU, and some hold CUDA's lock meanwhile, as a kernel's first launch does."""
    model, plain = pair(timeout=20)
    expected, flag = plain.head.weight.cpu(), torch.ones(4, device=device())
    dist.all_reduce(flag)
    calls = [flag.cpu, flag.cumsum(0).erfinv, lambda: flag.flip(0), flag[0].item, torch.cuda.empty_cache]
    for place, call in enumerate(calls):
        if rank() == 0:
            torch.testing.assert_close(model.head.weight.cpu(), expected)
        if place % 2:
            dist.broadcast(flag, 0, async_op=True).wait()
        else:
            dist.broadcast(flag, 0)
        call()


@pytest.mark.simulated
@pytest.mark.skipif(TORCH < (2, 8), reason="there, the simulator's blocking calls have a handle of their own")
@on_ranks(2)
def test_the_host_waits_for_the_scripts_collectives_only_outside_the_model():
    model, _ = pair(Block)
    flag, x, optimizer = torch.ones(4, device=device()), torch.ones(WIDTH, device=device()), sgd(model)
    model.module.up.register_forward_hook(lambda *_: dist.all_reduce(flag))
    model.module.up.weight.register_hook(lambda _: dist.all_reduce(flag))
    for _ in range(2):
        with simulator.recording() as record:
            model(x).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            dist.all_reduce(flag)
    assert len(record.host_waits) == 1, record.host_waits


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@on_ranks(2)
def test_a_capture_is_refused_and_training_goes_on(kind):
    model, plain = pair(Block, parameters=kind)
    side, x, optimizer = torch.cuda.Stream(), torch.ones(WIDTH, device=device()), sgd(model)

    def refuse(call, name):
        refusal = pytest.raises(ShardingError, match=f"CUDA graph cannot capture {name}")
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side), refusal:
            call()

    refuse(lambda: model(x), "a call")
    with torch.cuda.stream(side):
        loss = model(x).sum()
    refuse(loss.backward, "the backward")
    refuse(optimizer.step, "the optimizer's step")
    torch.cuda.synchronize()
    train_both(model, plain, vector_loss, steps=[0])


@pytest.mark.simulated
@pytest.mark.skipif(TORCH < (2, 6), reason="NCCL's waits can be ended from torch 2.6 on")
@pytest.mark.parametrize("release", [(2, 14), (2, 15)], ids=str)
@on_ranks(1)
def test_every_group_is_aborted_though_one_fails(release):
    def abort(backend):
        if release >= (2, 15):  # with no batch, each end waits for the others' kernels
            all_started.wait(10)
        aborted.release()
        raise RuntimeError("NCCL Abort failed")

    all_started, aborted = threading.Barrier(3), threading.Semaphore(0)
    simulator.nccl.give_members_of(release)
    dist.ProcessGroupGloo.abort = abort
    groups.interrupt([dist.group.WORLD, dist.new_group(), dist.new_group()])
    assert all(aborted.acquire(timeout=10) for _ in range(3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.LSTM(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            layer.flatten_parameters()
            x = layer(x)[0]
        return x


@pytest.mark.core
@pytest.mark.filterwarnings("error:anyshard")
@on_ranks(2)
def test_recurrent_layers_may_flatten_their_weights(kind):
    model, plain = pair(lambda: Recurrent().to(device()), parameters=kind, units=[nn.LSTM])
    train_both(model, plain, vector_loss, range(2))
    with torch.no_grad():
        torch.testing.assert_close(vector_loss(model.eval(), 0, 0), vector_loss(plain, 0, 0))
    with model.gathered(writeback=True):
        for layer in model.layers:
            layer.flatten_parameters()
    assert_same_weights(model, plain)
