"""Optimizers on pieces."""

import copy

import pytest
import torch
from torch import nn

from anyshard import ShardingError
from parity import (
    WIDTH,
    Block,
    assert_same_weights,
    backward_both,
    local_pair,
    sgd,
    token_loss,
    train_both,
    vector_loss,
)
from ranks import from_all, on_ranks, rank


def stack():
    return nn.Sequential(Block(), Block(), Block())


class Custom(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.data = parameter.data - group["lr"] * self.direction(parameter.data, parameter.grad)

    def direction(self, weight, gradient):
        return gradient.tanh()


class TrustRatio(Custom):
    def direction(self, weight, gradient):
        return gradient * weight.norm() / gradient.norm()


class FusedLAMB(Custom):
    """It is elementwise, whatever its name says."""


@on_ranks(2)
def test_optimizers_that_need_whole_tensors_are_refused_for_what_they_do(sharding_backend):
    model, plain = local_pair(backend=sharding_backend)
    train_both(model, plain, optimizers=(FusedLAMB(model.parameters()), FusedLAMB(plain.parameters())))
    token_loss(model, 0, rank()).backward()
    in_torch = [getattr(torch.optim, name) for name in ("Adafactor", "Muon") if hasattr(torch.optim, name)]
    for cls in (TrustRatio, torch.optim.LBFGS, *in_torch):
        matrices = [piece for piece in model.parameters() if piece.ndim == 2]
        with pytest.raises(ShardingError, match=f"{cls.__name__} needs whole tensors"):
            model.optimizer(cls, matrices)
        with pytest.raises(ShardingError, match=f"{cls.__name__} needs whole tensors"):
            cls(matrices).step(*[print] * (cls is torch.optim.LBFGS))
    assert_same_weights(model, plain)


@on_ranks(2)
def test_they_give_the_plain_result_on_whole_parameters(backend):
    model, plain = local_pair(backend=backend, strategy="none")
    train_both(model, plain, optimizers=(model.optimizer(TrustRatio), TrustRatio(plain.parameters())))


class Sharpness(torch.optim.Optimizer):
    """SAM, which scales its first move by the norm of all gradients."""

    def __init__(self, params, inner, over_ranks=False, **options):
        super().__init__(params, {"over_ranks": over_ranks, **options})
        self.inner = inner(self.param_groups, **options)

    @torch.no_grad()
    def step(self, closure):
        members = self.param_groups[0]["params"]
        squares = sum(each.grad.square().sum() for each in members)
        if self.defaults["over_ranks"]:
            torch.distributed.all_reduce(squares)
        moves = [0.5 * each.grad / squares.sqrt() for each in members]
        torch._foreach_add_(members, moves)
        torch.enable_grad()(closure)()
        torch._foreach_sub_(members, moves)
        self.inner.step()


@on_ranks(2)
def test_an_optimizer_that_takes_a_norm_of_pieces_is_refused_unless_it_sums_over_the_ranks():
    model, _ = local_pair(stack)
    model.optimizer(Sharpness, inner=torch.optim.SGD, over_ranks=True, lr=0.1)
    with pytest.raises(ShardingError, match="Sharpness needs whole tensors"):
        model.optimizer(Sharpness, inner=torch.optim.SGD, lr=0.1)


@on_ranks(2)
def test_an_optimizers_own_state_dict_loads_only_on_its_rank():
    model, plain = local_pair(lambda: nn.Linear(WIDTH, 4, bias=False))
    optimizers = [sgd(model), sgd(plain)]
    train_both(model, plain, vector_loss, optimizers=optimizers)
    states = from_all(optimizers[0].state_dict())
    optimizers[0] = sgd(model)
    optimizers[0].load_state_dict(states[1 - rank()])
    with pytest.raises(ShardingError, match="the state of another rank's pieces"):
        optimizers[0].step()
    optimizers[0].load_state_dict(states[rank()])
    train_both(model, plain, vector_loss, optimizers=optimizers)
    optimizers[0].load_state_dict(copy.deepcopy(optimizers[1].state_dict()))  # whole, and so it is cut
    train_both(model, plain, vector_loss, optimizers=optimizers)
    optimizers[0] = sgd(model)
    optimizers[0].state[model.weight] = copy.deepcopy(optimizers[1].state[plain.weight])
    with pytest.raises(ShardingError, match=r"whole state for 'weight'.*adopt"):
        optimizers[0].step()
    train_both(model, plain, vector_loss, optimizers=(model.adopt(optimizers[0]), optimizers[1]))


@on_ranks(3)
def test_an_optimizer_may_hold_only_the_pieces_that_are_not_empty(sharding_backend):
    model, plain = local_pair(backend=sharding_backend)
    optimizers = (
        torch.optim.SGD([each for each in model.parameters() if each.numel()], 0.1),
        torch.optim.SGD(plain.parameters(), 0.1),
    )
    for step in range(3):
        backward_both(model, plain, step)
        for optimizer in optimizers:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    assert_same_weights(model, plain)
