"""The DDP drop-in. The yardstick is the same script on torch's own class, on the same ranks."""

import contextlib
import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from anyshard import ShardedModel, ShardingError, shard
from anyshard.dropin import ddp
from anyshard.ranks import rendezvous
from anyshard.state import sharded_states_in
from parity import TORCH, WIDTH, Block, Net, seeded, sgd, token_loss
from ranks import device, on_gpu, on_ranks, rank
from under_ddp import assert_same, plain


class NormedBlock(Block):
    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return self.statistics(super().forward(x).flatten(0, 1)).view_as(x)


class Subclass(DistributedDataParallel):
    def __init__(self, module, label, **kwargs):
        super().__init__(module, **kwargs)
        self.label = label

    def forward(self, tokens):
        return super().forward(tokens) * 2


def build(make=Net):
    return seeded(make, rank()).to(device())


def train(model, optimizer, steps=range(2)):
    for step in steps:
        optimizer.zero_grad()
        token_loss(model, step, rank()).backward()
        optimizer.step()


def usual_script(cls, saved=None):
    module = build(lambda: Net(NormedBlock))
    optimizer = sgd(module)  # before wrapping
    model = cls(module, device_ids=[device()] if on_gpu() else None)
    assert isinstance(model, DistributedDataParallel) and type(model) is cls and model.module is module
    average = copy.deepcopy(model).eval().requires_grad_(False)
    if saved is not None:
        state = torch.load(io.BytesIO(saved), map_location=device())
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
    seen = []
    for step in range(2):
        with model.no_sync():
            loss = token_loss(model, 10 + step, rank())
        loss.backward()  # forward has decided
        seen.append(plain(module.head.bias.grad))
        model.require_backward_grad_sync = False
        token_loss(model, 20 + step, rank()).backward()
        model.require_backward_grad_sync = True
        token_loss(model, step, rank()).backward()
        seen.append(plain(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        for kept, new in zip(average.parameters(), model.parameters()):
            kept.lerp_(new.detach(), 0.5)
    file = [None]
    if rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, buffer := io.BytesIO())
        file = [buffer.getvalue()]
        with torch.no_grad():
            seen.append(plain(token_loss(module.eval(), 5, 0)))
    dist.broadcast_object_list(file)
    seen += [plain(token_loss(average, 5, rank())), plain(model.state_dict())]
    return seen, file[0], bool(sharded_states_in(model))


@on_ranks(3)
def test_a_usual_script_gives_its_stock_result_and_each_resumes_the_other(backend):
    rendezvous.PATIENCE = 0.05  # for company, before rank 0 saves alone
    expected, stock_file, is_sharded = usual_script(DistributedDataParallel)
    resumed = usual_script(DistributedDataParallel, stock_file)[0]
    assert not is_sharded
    ddp.install(backend)
    actual, our_file, is_sharded = usual_script(DistributedDataParallel)
    assert is_sharded
    assert_same(actual, expected, 1e-5, "installed")
    assert_same(usual_script(ddp.DistributedDataParallel, stock_file)[0], resumed, 1e-5, "from the stock file")
    ddp.uninstall()
    assert_same(usual_script(DistributedDataParallel, our_file)[0], resumed, 1e-5, "from our file")


class AroundSharded(DistributedDataParallel):
    def __init__(self, module, **kwargs):
        shard(module)
        super().__init__(module, **kwargs)


@on_ranks(2)
def test_torchs_own_class_serves_a_model_that_is_sharded_already():
    rendezvous.PATIENCE = 0.05
    expected, _, _ = usual_script(DistributedDataParallel)
    with_unused = trained(with_unused_parameters)[0]
    for _ in "torch's", "with the drop-in installed":
        actual, _, is_sharded = usual_script(AroundSharded)
        assert is_sharded
        assert_same(actual, expected, 1e-5, "sharded first")
        model = DistributedDataParallel(shard(with_spare()), find_unused_parameters=True)
        train(model, sgd(model))
        assert_same(plain(model.state_dict()), with_unused, 1e-5, "with unused parameters")
        assert model.module.spare.weight.grad is None
        ddp.install()


def with_spare():
    module = build()
    module.spare = nn.Linear(2, 2).to(device())
    return module


def subclassed():
    model = Subclass(build(), "label")
    assert type(model) is Subclass and model.label == "label"
    return model


def with_unused_parameters():
    return DistributedDataParallel(with_spare(), find_unused_parameters=True)


def with_a_static_graph_set_later():
    model = DistributedDataParallel(with_spare())
    model._set_static_graph()
    return model


def with_own_buffers():
    return DistributedDataParallel(module=build(), broadcast_buffers=False, gradient_as_bucket_view=True)


def with_ignored_parameters():
    module = build()
    names = ["blocks.0.up.weight", "blocks.1.norm.weight", "blocks.1.norm.bias", "shift"]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)
    return DistributedDataParallel(module)


def with_a_hook():
    module = build()
    module.head.bias.register_hook(lambda gradient: 3 * gradient)
    model = DistributedDataParallel(module)
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    return model


def wrapped_twice():
    model = DistributedDataParallel(build())
    train(model, sgd(model))
    return DistributedDataParallel(model.module)


def with_trained_blocks_in_a_new_model():
    model = DistributedDataParallel(build())
    train(model, sgd(model))
    module = build()
    module.blocks = model.module.blocks
    del model
    return DistributedDataParallel(module)


def copied():
    return copy.deepcopy(DistributedDataParallel(build()))


def trained(make):
    model = make()
    with model.join() if make is subclassed else contextlib.nullcontext():
        train(model, sgd(model))
    return plain(model.state_dict()), bool(sharded_states_in(model))


def stepped_as_lightning_does_by_hand():
    model = DistributedDataParallel(build())
    model.require_backward_grad_sync = False
    loss = token_loss(model, 0, rank())
    model.reducer._rebuild_buckets()
    model.reducer.prepare_for_backward([])
    loss.backward()
    return plain([parameter.grad for parameter in model.parameters()])


@on_ranks(2)
def test_arguments_and_methods():
    makers = [subclassed, with_unused_parameters, with_a_static_graph_set_later, with_own_buffers]
    makers += [with_ignored_parameters, with_a_hook, wrapped_twice, with_trained_blocks_in_a_new_model, copied]
    expected, gradients = [trained(make)[0] for make in makers], stepped_as_lightning_does_by_hand()
    ddp.install()
    for make, state in zip(makers, expected):
        assert_same(list(trained(make)), [state, True], 1e-5, make.__name__)
    assert_same(stepped_as_lightning_does_by_hand(), gradients, 1e-5, "gradients")
    model = DistributedDataParallel(build())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(model, sgd(model))
    assert sharded_states_in(model)[0].config.reduce_dtype == torch.float16


@on_ranks(2)
def test_refusals():
    for module in (
        ShardedModel(build(), parameters="local"),
        nn.Sequential(shard(build()), nn.Linear(2, 2).to(device())),
    ):
        with pytest.raises(ShardingError, match="Drop DistributedDataParallel"):
            DistributedDataParallel(module)
    with pytest.raises(ShardingError, match=r"shard with reduce_dtype=torch\.float16"):
        DistributedDataParallel(shard(build())).register_comm_hook(None, default_hooks.fp16_compress_hook)
    with pytest.raises(ShardingError, match="Pass 'backend' where it is sharded"):
        ddp.DistributedDataParallel(shard(build()), backend="fsdp1")
    with pytest.raises(ShardingError, match="same process_group"):
        DistributedDataParallel(shard(build()), process_group=[dist.new_group([each]) for each in range(2)][rank()])
    with pytest.raises(ShardingError, match="already wrapped"):
        ddp.DistributedDataParallel(ShardedModel(build(), parameters="local"))
    with pytest.raises(TypeError, match="bucket_size"):
        ddp.DistributedDataParallel(build(), bucket_size=3)
    model = ddp.DistributedDataParallel(build(), backend="fsdp1", units=[Block])
    assert sharded_states_in(model)[0].plan.backend == "fsdp1"
    with pytest.raises(ShardingError, match="register_comm_hook got 'print'"):
        model.register_comm_hook(None, print)
    with pytest.raises(ShardingError, match="run out of inputs"), model.join():
        train(model, sgd(model), range(1 + rank()))


@pytest.mark.skipif(TORCH < (2, 4), reason="before that, replicate() has no set_requires_gradient_sync")
@on_ranks(2)
def test_replicate_gives_its_stock_result_and_has_the_units_of_a_wrapper(backend):
    from torch.distributed._composable.replicate import replicate

    def script():
        module = seeded(lambda: Net(NormedBlock), rank())
        model, optimizer = replicate(module, [module.blocks[1].up]).to(device()), sgd(module)
        model.set_requires_gradient_sync(False)
        token_loss(model, 9, rank()).backward()
        model.set_requires_gradient_sync(True)
        token_loss(model, 8, rank()).backward()
        optimizer.step()
        train(model, optimizer)
        return model

    expected = plain(script().state_dict())
    ddp.install(backend)
    model = script()
    assert_same(plain(model.state_dict()), expected, 1e-5, "with each rank's own buffers and ignored layer")
    wrapped = DistributedDataParallel(build(lambda: Net(NormedBlock)))
    units = [[unit.name for unit in sharded_states_in(each)[0].plan.units] for each in (model, wrapped.module)]
    assert units[0] == units[1]
