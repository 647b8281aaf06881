"""Operations on the CPU within a GPU model. Autograd would run them on a second thread, in an order left to timing."""

import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from anyshard.versions import one_thread
from parity import TORCH, WIDTH, Block, Net, assert_same_gradients, backward_both, pair, train_both, vector_loss
from ranks import device, on_ranks, rank

pytestmark = pytest.mark.gpu


class Slow(torch.autograd.Function):
    seconds = 0.05

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(Slow.seconds)
        return gradient


def by_way_of_the_cpu(x):
    return Slow.apply(x.cpu()).to(x.device)


class Detour(Block):
    def __init__(self):
        super().__init__()
        self.table, self.gain = nn.Parameter(torch.randn(WIDTH)), nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return super().forward(x) + by_way_of_the_cpu(self.table * self.gain)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Sequential(Block(), Block()), nn.Sequential(Block(), Block())

    def forward(self, x):
        return self.left(x) * self.right[1](by_way_of_the_cpu(self.right[0](x)))


@pytest.fixture(params=["this torch's way", "the way of torch 1.13"])
def way(request, monkeypatch):
    if "1.13" in request.param:
        monkeypatch.setattr(one_thread, "_HAS_SWITCH", False)


@on_ranks(2)
def test_a_unit_may_compute_with_its_weights_on_the_cpu(sharding_backend, way):
    train_both(*pair(lambda: Net(Detour), backend=sharding_backend, units=[Detour]))


@on_ranks(2)
def test_timing_does_not_reorder_two_towers(sharding_backend, way):
    model, plain = pair(Towers, backend=sharding_backend, units=[Block], timeout=20)
    train_both(model, plain, vector_loss)
    Slow.seconds = 0.3 * rank()
    train_both(model, plain, vector_loss, range(1))


@on_ranks(2)
def test_the_loss_may_take_one_tower_through_the_cpu(sharding_backend):
    def loss(model, step, index):
        return vector_loss(model.left, step, index) + by_way_of_the_cpu(vector_loss(model.right, step, index))

    model, plain = pair(Towers, backend=sharding_backend, units=[Block], timeout=20)
    train_both(model, plain, loss)
    Slow.seconds = 0.3 * rank()
    train_both(model, plain, loss, range(1))


@on_ranks(2)
def test_backward_may_start_on_any_thread(sharding_backend):
    model, plain = pair(lambda: Net(Detour), backend=sharding_backend, units=[Detour])
    mine = device()
    thread = threading.Thread(target=lambda: (torch.cuda.set_device(mine), backward_both(model, plain)))
    thread.start()
    thread.join()
    assert_same_gradients(model, plain)


def plain_backward_is_on_this_thread():
    threads, x = [], torch.ones(1, device=device(), requires_grad=True)
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    return threads == [threading.get_ident()]


@pytest.mark.skipif(TORCH < (2, 0), reason="torch 1.13 uses the GPU's thread either way")
@on_ranks(2)
def test_other_passes_stay_on_one_thread_only_while_a_backward_is_awaited(sharding_backend):
    assert not plain_backward_is_on_this_thread()
    model, _ = pair(Towers, backend=sharding_backend, units=[Block], parameters="global")
    with torch.no_grad():
        vector_loss(model, 0, rank())
    assert not plain_backward_is_on_this_thread()
    first, second = vector_loss(model, 0, rank()), vector_loss(model, 1, rank())
    for loss, retains in (first, False), (second, True), (second, False):
        assert plain_backward_is_on_this_thread()
        loss.backward(retain_graph=retains)
    assert not plain_backward_is_on_this_thread()
    dropped = vector_loss(model, 2, rank()), sum(p.square().sum() for p in model.parameters())
    assert plain_backward_is_on_this_thread()
    del dropped
    assert not plain_backward_is_on_this_thread()


@on_ranks(2)
def test_timing_does_not_reorder_towers_in_reentrant_checkpoints(sharding_backend):
    def loss(model, step, index):
        x = torch.full((2, WIDTH), step + index + 1.0, device=device(), requires_grad=True)
        left, right = (checkpoint(tower, x, use_reentrant=True) for tower in (model.left, model.right))
        return left.square().mean() + by_way_of_the_cpu(right.square().mean())

    model, plain = pair(Towers, backend=sharding_backend, units=[Block], timeout=20)
    Slow.seconds = 0.3 * rank()
    train_both(model, plain, loss, range(2))


@on_ranks(1)
def test_autograd_otherwise_works_as_before(way):
    pair()
    x = torch.tensor(3.0, device=device(), requires_grad=True)
    (first,) = torch.autograd.grad(by_way_of_the_cpu(x) ** 3, x, create_graph=True)
    assert (first.item(), torch.autograd.grad(first, x)[0].item()) == (27, 18)
    x.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.square().backward()
