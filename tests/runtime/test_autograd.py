"""Autograd beyond a plain backward(), and edits in forward: the plain result or a ShardingError."""

import pytest
import torch
from torch import nn

from anyshard import ShardingError
from parity import (
    TORCH,
    WIDTH,
    Block,
    assert_close,
    assert_same_weights,
    pair,
    sgd,
    train_both,
    vector_loss,
    vectors,
)
from ranks import on_ranks, rank, world

both_kinds = pytest.mark.parametrize("parameters", ["local", "global"])
needs_func = pytest.mark.skipif(TORCH < (2, 0), reason="torch.func came with torch 2.0")


def stack():
    return nn.Sequential(Block(), Block(), Block())


def step_both(model, plain, backward):
    """`backward(model, index, scale)` leaves gradients. Weight decay shows a zero in place of None."""
    optimizers = sgd(model), sgd(plain)
    for _ in range(2):
        backward(model, rank(), 1)
        for index in range(world()):
            backward(plain, index, 1 / world())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    assert_same_weights(model, plain)


@pytest.mark.core
@both_kinds
@on_ranks(2)
def test_backward_with_inputs_trains_only_those(backend, parameters):
    def backward(each, index, scale):
        chosen = [parameter for name, parameter in each.named_parameters() if "up" in name and "0." not in name]
        (vector_loss(each, 0, index) * scale).backward(inputs=chosen)

    step_both(*pair(stack, backend=backend, parameters=parameters), backward)


@on_ranks(2)
def test_backward_with_inputs_averages_a_whole_parameter_that_the_loss_uses():
    def backward(each, index, scale):
        bias = each.get_parameter("1.up.bias")
        (vector_loss(each, 0, index) * bias.sum() * scale).backward(inputs=[bias])

    step_both(*pair(stack, exclude=["1.up.bias"]), backward)


@on_ranks(2)
def test_autograd_grad_of_whole_local_parameters_is_this_ranks_own():
    model, plain = pair(stack, strategy="none")
    ours, theirs = (torch.autograd.grad(vector_loss(m, 0, rank()), list(m.parameters())) for m in (model, plain))
    assert_close(ours, theirs)


@both_kinds
@pytest.mark.parametrize("is_restricted", [False, True])
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@on_ranks(2)
def test_a_penalty_on_grad_is_refused(backend, parameters, is_restricted):
    model, _ = pair(stack, backend=backend, parameters=parameters)
    with pytest.raises(ShardingError, match=r"\.grad has no graph.*autograd\.grad"):
        inputs = list(model.parameters()) if is_restricted else None
        vector_loss(model, 0, rank()).backward(create_graph=True, inputs=inputs)
        penalty = sum(parameter.grad.sum() for parameter in model.parameters())
        (vector_loss(model, 1, rank()) + penalty).backward()


TRANSFORMS = {
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
    "jacrev": lambda model, x: torch.func.jacrev(model)(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.flip(0),))[1],
    "vmap": lambda model, x: torch.func.vmap(model)(x),
    "hessian": lambda model, x: torch.func.vmap(torch.func.hessian(lambda x: model(x).sum()))(x),
    "child": lambda model, x: torch.func.jacrev(model.get_submodule("1.up"))(model(x)),
}


def smooth_stack():
    return nn.Sequential(*(Block() for _ in range(3))).apply(
        lambda each: setattr(each, "norm", nn.Tanh()) if isinstance(each, Block) else None
    )


@needs_func
@pytest.mark.core
@both_kinds
@on_ranks(2)
def test_torch_func_over_inputs_gives_the_plain_result_and_trains(backend, parameters):
    model, plain = pair(smooth_stack, backend=backend, parameters=parameters)
    for name, transform in TRANSFORMS.items():
        with torch.no_grad():
            assert_close(transform(model, vectors(0, rank())), transform(plain, vectors(0, rank())), name=name)

        def backward(each, index, scale, transform=transform):
            penalty = transform(each, vectors(1, index)).square().mean()
            ((vector_loss(each, 0, index) + penalty) * scale).backward()

        step_both(model, plain, backward)


class ForceField(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy, self.scale = smooth_stack(), nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return torch.func.grad(lambda x: (self.energy(x * self.scale).square() * self.energy[0].down.bias).sum())(x)


@needs_func
@both_kinds
@on_ranks(2)
def test_torch_func_inside_forward(sharding_backend, parameters):
    model, plain = pair(ForceField, backend=sharding_backend, parameters=parameters, units=[Block])
    step_both(model, plain, lambda each, index, scale: (vector_loss(each, 0, index) * scale).backward())


class Renormalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.table = stack(), nn.Parameter(torch.randn(11, WIDTH))

    def forward(self, rows):
        return self.body(nn.functional.embedding(rows.to(self.table.device), self.table, max_norm=1.0))


@pytest.mark.parametrize("finds", [False, True])
@on_ranks(2)
def test_an_edit_in_forward_that_differs_between_ranks_is_refused(sharding_backend, finds, kind):
    model, plain = pair(Renormalising, backend=sharding_backend, find_unused_parameters=finds, parameters=kind)
    train_both(model, plain, lambda each, step, index: each(torch.tensor([step])).square().mean(), range(1))
    with pytest.raises(ShardingError, match="different values of 'table'"):
        model(torch.tensor([5 + rank()])).sum().backward()


@both_kinds
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@on_ranks(2)
def test_removing_a_norm_after_wrapping_is_refused(parameters, norm):
    def make():
        getattr(nn.utils, norm)((module := stack())[1].up)
        return module

    model, plain = pair(make, parameters=parameters)
    with pytest.raises(ShardingError, match=r"1\.up\.weight.*before wrapping"):
        getattr(nn.utils, f"remove_{norm}")(model.get_submodule("1.up"))
    assert_close(model.eval()(vectors()), plain.eval()(vectors()))


@both_kinds
@on_ranks(2)
def test_hooks_on_the_wrapper_see_whole_weights(sharding_backend, parameters):
    model, plain = pair(stack, backend=sharding_backend, parameters=parameters, units=[Block])
    for each in model, plain:
        each.register_forward_pre_hook(lambda module, args: args[0] + module.get_submodule("1.norm").bias)
        each.register_forward_hook(lambda module, _, output: output * module.get_submodule("2.up").weight.norm())
    step_both(model, plain, lambda each, index, scale: (vector_loss(each, 0, index) * scale / 10).backward())
