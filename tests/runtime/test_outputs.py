"""Whatever a unit returns, and whatever its caller then does with it."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from parity import (
    WIDTH,
    Block,
    Net,
    assert_close,
    assert_same_gradients,
    backward_both,
    count_calls,
    gathered_bytes,
    pair,
    sgd,
    token_loss,
    tokens,
    train_both,
    vector_loss,
    vectors,
)
from ranks import on_ranks, rank

Pair = collections.namedtuple("Pair", "value note")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def keep(block, value):
    block.kept = value


# How a unit hands out its result, and how the caller takes it.
WAYS = {
    "dataclass": (lambda block, y, box: Record(y), lambda block, out, box: out.value if type(out) is Record else None),
    "object": (lambda block, y, box: [Slotted({"y": y})], lambda block, out, box: out[0].value["y"]),
    "namedtuple": (lambda block, y, box: Pair(y, "text"), lambda block, out, box: out.value),
    "view edited in place": (lambda block, y, box: y[:, :], lambda block, out, box: out.mul_(2).add_(1)),
    "own weight": (lambda block, y, box: (y, block.down.bias), lambda block, out, box: out[0] * out[1]),
    "view of a weight": (lambda block, y, box: (y, block.up.weight[1]), lambda block, out, box: out[0] * out[1]),
    "attribute": (lambda block, y, box: keep(block, y), lambda block, out, box: block.kept),
    "argument": (lambda block, y, box: box.append(y), lambda block, out, box: box.pop()),
    "distribution": (lambda block, y, box: torch.distributions.Normal(y, 1), lambda block, out, box: out.mean),
}


class Handing(Block):
    def forward(self, x, way, box):
        return WAYS[way][0](self, super().forward(x), box)


class Taking(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.first, self.blocks = way, nn.Linear(WIDTH, WIDTH), nn.ModuleList([Handing(), Handing()])

    def forward(self, x):
        x, box = self.first(x), []
        for block in self.blocks:
            x = WAYS[self.way][1](block, block(x, self.way, box), box)
        return x


@on_ranks(2)
def test_any_way_to_hand_out_a_result(sharding_backend):
    for way in WAYS:
        # Without prefetching, only the result itself can tell backward to gather.
        model, plain = pair(lambda way=way: Taking(way), backend=sharding_backend, prefetch=None)
        backward_both(model, plain, loss=vector_loss)
        assert_same_gradients(model, plain)
        with torch.no_grad():
            assert_close(model(vectors()), plain(vectors()), name=way)


@on_ranks(2)
def test_a_loss_on_what_a_hook_took_from_the_middle_of_a_unit(sharding_backend):
    def loss(each, step, index):
        taken = []
        hook = each.blocks[1].down.register_forward_hook(lambda layer, args, output: taken.append(output))
        each(tokens(step, index))
        hook.remove()
        return taken[0].square().mean()

    train_both(*pair(backend=sharding_backend, find_unused_parameters=True), loss)


class Wiring(Net):
    def __init__(self, wire):
        super().__init__()
        self.wire = wire

    def forward(self, batch):
        return self.head(self.wire(self.blocks, self.embed(batch)))


def again(function, x, reentrant):
    return checkpoint(function, x, use_reentrant=reentrant)


WIRINGS = {
    "twice": lambda b, x: b[2](b[0](b[1](b[0](x)))),
    "never": lambda b, x: b[2](b[0](x)),
    "result dropped": lambda b, x: (b[1](x), b[2](b[0](x)))[1],
    "side by side": lambda b, x: b[0](x) * b[2](x) + b[1](x.detach()),
    "under no_grad": lambda b, x: b[1](b[0](x)) * torch.no_grad()(lambda: b[1](b[2](x)))(),
    "past the unit's forward": lambda b, x: b[2](b[1].forward(b[0].down(b[0].up(b[0].norm(x))))),
    "checkpointed": lambda b, x: again(b[2], again(lambda y: b[1](b[0](y)), x, False), False),
    "checkpointed, reentrant": lambda b, x: again(b[0], again(lambda y: b[2](b[1](b[0](y))), x, True), True),
}


@pytest.mark.core
@on_ranks(2)
def test_units_called_in_any_order(sharding_backend):
    for wire in WIRINGS.values():
        model, plain = pair(lambda wire=wire: Wiring(wire), backend=sharding_backend)
        train_both(model, plain)
        assert gathered_bytes(model) == 0


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_checkpointing_inside_a_unit(sharding_backend, reentrant):
    class Inside(Block):
        def forward(self, x):
            hidden = again(lambda y: self.norm(y) @ self.up.weight.T + self.up.bias, x, reentrant)
            return x + again(self.down, hidden, reentrant)

    model, plain = pair(lambda: Net(Inside), backend=sharding_backend)
    reductions = count_calls(model, "reduce")
    train_both(model, plain)
    assert len(reductions) == 2 * 4


@on_ranks(2)
def test_several_forwards_and_backwards(sharding_backend):
    model, plain = pair(backend=sharding_backend)
    train_both(
        model, plain, lambda each, step, index: token_loss(each, step, index) * token_loss(each, step + 5, index)
    )

    def retained(each, step, index):
        first, second = token_loss(each, step, index), token_loss(each, step + 5, index)
        scale = 1 if each is model else 0.5
        (second * scale).backward(retain_graph=True)
        (first * scale).backward()
        return second

    train_both(model, plain, retained)


@on_ranks(2)
def test_a_gradient_penalty(backend):
    def loss(each, step, index):
        x = vectors(step, index).requires_grad_()
        (slope,) = torch.autograd.grad(each(x).sum(), x)
        score = each(x + slope).square().mean()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return score + 10 * slope.square().sum()

    model, plain = pair(lambda: nn.Sequential(Block(), Block(), nn.Linear(WIDTH, 2)), backend=backend)
    train_both(model, plain, loss, steps=range(3))
    model.reshard()
    assert gathered_bytes(model) == 0


@on_ranks(2)
def test_training_goes_on_after_a_failed_backward(sharding_backend):
    def fail(gradient):
        raise MemoryError

    model, plain = pair(backend=sharding_backend)
    train_both(model, plain, steps=[0])
    hook = model.blocks[1].up.register_forward_hook(lambda layer, args, output: output.register_hook(fail) and None)
    with pytest.raises(MemoryError):
        token_loss(model, 1, rank()).backward()
    hook.remove()
    model.zero_grad(set_to_none=True)
    train_both(model, plain)


@on_ranks(2)
def test_a_failed_backward_does_not_hold_up_other_models(sharding_backend):
    failing, _ = pair(backend=sharding_backend)
    failing.blocks[0].up.weight.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        token_loss(failing, 0, rank()).backward()
    del failing
    model, plain = pair(backend=sharding_backend)
    backward_both(model, plain, 0)
    for each in model, plain:
        each.head.weight.grad.mul_(2)
    assert_same_gradients(model, plain)


@on_ranks(2)
def test_a_step_between_forward_and_backward_fails_as_it_does_unsharded(sharding_backend):
    model, _ = pair(
        lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))), backend=sharding_backend
    )
    loss = vector_loss(model, 0, rank())
    loss.backward(retain_graph=True)
    sgd(model).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
