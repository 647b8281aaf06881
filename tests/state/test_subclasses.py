"""Weights that are subclasses, written here as quantisation libraries write them, so that each release runs them."""

import copy
import io
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from anyshard import ShardedModel, ShardingError
from parity import assert_close, gathered_bytes, seeded, vectors
from ranks import device, on_ranks, rank

WIDTH = 8


class Bytes(nn.Parameter):
    """Its own memory is int8 values, in any dtype. It has an alias of that, and an object with its scale."""

    def __new__(cls, data, requires_grad=False, state=None):
        self = torch.Tensor._make_subclass(cls, data, requires_grad)
        self.state, self.alias = state, data
        return self

    def __deepcopy__(self, memo):
        result = Bytes(self.data.clone(), state=copy.deepcopy(self.state))
        result.alias = self.alias.clone()
        return result


class Wrapped(torch.Tensor):
    """It has no memory, but inner tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=scale.dtype, device=values.device)
        self.values, self.scale = values, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.copy_.default:
            args[0].values.copy_(args[1].values), args[0].scale.copy_(args[1].scale)
            return args[0]
        place = {"device": kwargs["device"]} if kwargs and "device" in kwargs else {}
        return cls(*(func(each, **place) for each in (args[0].values, args[0].scale)))


class Listed(Wrapped):
    def __tensor_flatten__(self):
        return ["values", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Listed(inner["values"], inner["scale"])


class Product(torch.autograd.Function):
    """It keeps a view of the weight where autograd does not see it."""

    @staticmethod
    def forward(ctx, x, values, scale):
        ctx.kept = values.view(-1), scale
        return functional.linear(x, Product.decode(*ctx.kept).to(x.dtype))

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ Product.decode(*ctx.kept).to(gradient.dtype), None, None

    @staticmethod
    def decode(values, scale):
        return values.view(torch.int8).view(WIDTH, WIDTH) * scale


class Layer(nn.Module):
    def __init__(self, form):
        super().__init__()
        values = torch.randint(-127, 128, (WIDTH, WIDTH), dtype=torch.int8).to(device())
        scale = (torch.rand(WIDTH, 1) / 300).to(device())
        if form in (Wrapped, Listed):
            self.weight = nn.Parameter(form(values, scale), requires_grad=False)
        else:
            self.weight = Bytes(values.view(form), state=types.SimpleNamespace(scale=scale, kind="linear"))
        self.adapter = nn.Linear(WIDTH, WIDTH).to(device())

    def forward(self, x):
        weight = self.weight
        if isinstance(weight, Wrapped):
            return (Product.apply(x, weight.values, weight.scale) + self.adapter(x)).tanh()
        weight.data = weight.alias
        return (Product.apply(x, weight, weight.state.scale) + self.adapter(x)).tanh()


def net(form, seed=0):
    return seeded(lambda: nn.Sequential(*(Layer(form) for _ in range(3))), seed)


def train(model, after_forward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for step in range(2):
        optimizer.zero_grad()
        loss = model(vectors(step, rank(), (4, WIDTH))).square().mean()
        if after_forward:
            after_forward()
        loss.backward()
        if not isinstance(model, ShardedModel):
            for each in (each for each in model.parameters() if each.requires_grad):
                dist.all_reduce(each.grad.div_(dist.get_world_size()))
        optimizer.step()
    return optimizer


@torch.no_grad()
def output(model):
    return model(vectors(9, 0, (4, WIDTH)))


FORMS = (torch.int8, torch.float32, torch.bfloat16, Listed, Wrapped)


@pytest.mark.core
@on_ranks(3)
def test_adapters_train_on_the_first_ranks_packed_weights(backend, kind):
    for form in FORMS:
        plain, module = net(form), net(form, rank())
        weight = module[0].weight
        model = ShardedModel(module, backend=backend, parameters=kind, units=Layer)
        assert module[0].weight is weight and weight.__class__ is type(plain[0].weight)
        assert ("does not show one dense tensor" if form is Wrapped else "packed, ") in str(model.plan)

        def require_no_payload(model=model):
            assert not any(each.is_unsharded or each.buffer.is_held for each in model._runtime.handles[:-2])

        train(plain), train(model, require_no_payload if backend != "ddp" else None)
        assert_close(output(model), output(plain), name=str(form))
        assert backend == "ddp" or not gathered_bytes(model)


@on_ranks(2)
def test_param_dtype_casts_no_payload(sharding_backend):
    plain, model = net(torch.float32), ShardedModel(net(torch.float32), backend=sharding_backend, param_dtype="bf16")
    assert_close(output(model).float(), output(plain), 3e-2)


@on_ranks(2)
def test_ordinary_code_on_packed_weights(sharding_backend):
    for form in torch.int8, Listed:
        plain = net(form)
        for options in {}, {"frozen": "replicate"}, {"memory_budget": "1GiB"}, {"offload": True}:
            model = ShardedModel(net(form), backend=sharding_backend, activation_checkpointing="full", **options)
            assert_close(output(model), output(plain))
        model = ShardedModel(copy.deepcopy(plain), backend=sharding_backend)
        if rank() == 0:
            assert_close(output(model), output(plain))
            torch.save(model.state_dict(), io.BytesIO())
        dist.barrier()
        with model.gathered():
            assert_close(output(model), output(plain))
        assert_close(output(copy.deepcopy(model.module)), output(plain))
        model.module.to(device())
        for each in model, plain:
            each.load_state_dict(net(form, 5).state_dict())
        assert_close(output(model), output(plain))


@on_ranks(2)
def test_a_save_restores_payloads_and_scales(sharding_backend, tmp_path):
    for number, form in enumerate(FORMS):
        saved, model = (
            ShardedModel(net(form, seed), backend=name) for seed, name in enumerate((sharding_backend, "fsdp1"))
        )
        saved.save(tmp_path / f"all{number}", optimizer := train(saved))
        model.load(tmp_path / f"all{number}", torch.optim.SGD(model.parameters(), lr=0.5))
        assert torch.equal(output(model), output(saved))
        saved.save(tmp_path / f"trained{number}", optimizer, trained_only=True)
        model = ShardedModel(net(form), backend=sharding_backend)
        model.load(tmp_path / f"trained{number}")
        assert torch.equal(output(model), output(saved))
    module = net(torch.int8)
    module[1].weight.state.kind = "logarithmic"
    with pytest.raises(ShardingError, match=r"its 1\.weight\.state\.kind is linear, and the model's logarithmic"):
        ShardedModel(module).load(tmp_path / "all0")
    with pytest.raises(ShardingError, match=r"is a torch\.float32 of shape"):
        ShardedModel(net(torch.int8)).load(tmp_path / "all1")


@on_ranks(2)
def test_an_ignored_weight_is_saved_and_streamed_with_its_scales(tmp_path):
    def ignoring(form, seed):
        module = net(form, seed)
        module._ddp_params_and_buffers_to_ignore = ["1.weight"]
        return ShardedModel(module)

    for number, form in enumerate((torch.float32, Listed)):
        saved, model = ignoring(form, 0), ignoring(form, 1)
        saved.save(tmp_path / str(number))
        model.load(tmp_path / str(number))
        for name, each in model.stream_weights("bf16"):
            for tensor in (each.values, each.scale) if isinstance(each, Listed) else (each,):
                assert (tensor.dtype == torch.bfloat16) == ("adapter" in name)
                tensor.zero_()
        assert torch.equal(output(model), output(saved))
        (unlike := ignoring(form, rank())).save(tmp_path / "unlike")
        model.load(tmp_path / "unlike")
        assert torch.equal(output(model), output(unlike))


@on_ranks(2)
def test_what_cannot_be_right_is_refused():
    module = net(torch.float32)
    module[1].weight.requires_grad_()
    with pytest.raises(ShardingError, match=r"'1\.weight' is a Bytes that trains"):
        ShardedModel(module)
    module = net(torch.int8)
    module[0].weight.state.kind = f"kind {rank()}"
    with pytest.raises(ShardingError, match=r"Ranks differ.*kind 0"):
        ShardedModel(module)
    model = ShardedModel(net(torch.float32))
    with pytest.raises(ShardingError, match="cannot be assigned other"):
        model.module[0].weight.data = torch.zeros_like(net(torch.float32)[0].weight)
    model.requires_grad_()
    with pytest.raises(ShardingError, match="unfrozen after wrapping"):
        output(model)


@on_ranks(2)
def test_the_plan_counts_payloads_and_scales():
    plan = ShardedModel(net(Listed), units=Layer).plan
    assert [bucket.range_length for bucket in plan.buckets() if bucket.dtype == torch.int8] == [WIDTH * WIDTH // 2] * 3
    assert plan.scale_bytes == 3 * WIDTH * 4
