"""A program's plain models behave as if we were not there, beside a sharded one that has made all its patches."""

import copy
import importlib

import pytest
import torch
from torch import nn

import anyshard
from anyshard.versions.transforms import can_compile
from parity import TORCH, Net, seeded, token_loss
from ranks import device, rank, run_on_ranks

needs_compiler = pytest.mark.skipif(TORCH < (2, 4) or not can_compile(), reason="the compiler is too old")


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.outer(self.inner(x).tanh()) * self.outer.bias.data.sum() + torch.tensor(0.5)


def gradients(model, run, x):
    run(x).square().sum().backward()
    return [p.grad for p in model.parameters()]


def compiled(model, x):
    torch.compiler.reset()
    return gradients(model, torch.compile(model, fullgraph=True, backend="aot_eager"), x)


def compiled_edit_of_data(model, x):
    def edit(x):
        model.inner.weight.data.mul_(0.5)
        return model(x)

    torch.compiler.reset()
    return gradients(model, torch.compile(edit, fullgraph=True, backend="eager"), x)


def compiled_assignment_to_data(model, x):
    def assign(x, value):
        x.data = value
        return model(x)

    torch.compiler.reset()
    return [torch.compile(assign, fullgraph=True, backend="eager")(x.clone(), x * 2)]


def compiled_step(model, x):
    torch.compiler.reset()
    return torch.compile(gradients, backend="eager")(model, model, x)


def scripted(model, x):
    return gradients(model, torch.jit.script(model), x)


def transformed(model, x):
    def loss(weights, row):
        return torch.func.functional_call(model.inner, weights, row).square().sum()

    per_row = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))
    return list(per_row(dict(model.inner.named_parameters()), x).values())


def compiled_transform(model, x):
    torch.compiler.reset()
    return [torch.compile(torch.func.grad(lambda x: x.sin().sum()), fullgraph=True, backend="eager")(x)]


def exported(model, x):
    layers = nn.Sequential(model.inner, nn.Tanh(), model.outer)  # torch's own export does not take `.data`
    return [torch.export.export(layers, (x,), strict=strict).module()(x) for strict in (False, True)]


def under_ddp(model, x):
    wrapper = nn.parallel.DistributedDataParallel(model)
    assert type(wrapper.reducer) is torch.distributed.Reducer
    return gradients(model, wrapper, x)


def with_inputs(model, x):
    model(x).sum().backward(inputs=[model.inner.weight])
    assert model.outer.weight.grad is None
    return [model.inner.weight.grad, *torch.autograd.grad(model(x).sum(), [model.outer.weight])]


def assigned(model, x):
    state = copy.deepcopy(model).double().state_dict()
    model.load_state_dict(state, assign=True)
    assert model.inner.weight.data_ptr() == state["inner.weight"].data_ptr()
    return [model(x.double())]


def alone(use):
    x = torch.arange(6.0, device=device()).view(2, 3) / (rank() + 3)
    return [each.detach() for each in use(seeded(Plain).to(device()), x)]


def beside_a_sharded_model(use):
    importlib.import_module("torch.distributed.fsdp")
    awaiting = token_loss(anyshard.shard(seeded(Net)), 0, rank())
    results = alone(use)
    awaiting.backward()
    return results


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(scripted, marks=pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="it is gone")),
        under_ddp,
        with_inputs,
        pytest.param(transformed, marks=pytest.mark.skipif(TORCH < (2, 0), reason="torch.func came with 2.0")),
        pytest.param(assigned, marks=pytest.mark.skipif(TORCH < (2, 1), reason="assign came with 2.1")),
        pytest.param(compiled, marks=needs_compiler),
        pytest.param(compiled_edit_of_data, marks=needs_compiler),
        pytest.param(compiled_assignment_to_data, marks=needs_compiler),
        pytest.param(compiled_step, marks=needs_compiler),
        pytest.param(compiled_transform, marks=needs_compiler),
        pytest.param(exported, marks=needs_compiler),
    ],
)
def test_a_plain_model_gives_the_same_beside_a_sharded_one(use):
    torch.testing.assert_close(
        run_on_ranks(2, beside_a_sharded_model, use), run_on_ranks(2, alone, use), rtol=0, atol=0
    )
