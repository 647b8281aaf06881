"""Operations on the CPU within a GPU model. Autograd would run them on a second thread, in an order left to timing."""

import threading
import time

import pytest
import torch
from torch import nn

from anyshard.versions import one_thread
from parity import WIDTH, Block, Net, assert_same_gradients, backward_both, pair, train_both, vector_loss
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


@on_ranks(1)
def test_autograd_otherwise_works_as_before(way):
    pair()
    x = torch.tensor(3.0, device=device(), requires_grad=True)
    (first,) = torch.autograd.grad(by_way_of_the_cpu(x) ** 3, x, create_graph=True)
    assert (first.item(), torch.autograd.grad(first, x)[0].item()) == (27, 18)
    x.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        x.square().backward()
