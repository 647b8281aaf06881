import collections
import inspect
import sys

import mmcv.runner
import pytest
import torch
from mmcv.parallel import MODULE_WRAPPERS, DataContainer, MMDistributedDataParallel, collate, scatter_kwargs
from mmcv_jobs import Regressor, installed
from torch import nn

from anyshard import ShardedModel, ShardingError
from anyshard.dropin import mmcv as dropin
from anyshard.dropin.mmcv import FSDP2Wrapper, MMShardedModel
from anyshard.state import param_of
from parity import TORCH, WIDTH, Block, assert_close, assert_same_gradients, backward_both, seeded, vector_loss, vectors
from ranks import device, on_ranks, rank
from test_docs import blocks_of

Pair = collections.namedtuple("Pair", "left right")


class Echo(nn.Linear):
    def forward(self, *args, **kwargs):
        return args, kwargs

    train_step = val_step = forward


@on_ranks(1)
def test_batches_arrive_as_mmcvs_scatter_gives_them():
    samples = [
        {
            "img": DataContainer(torch.ones(1, 2, size), stack=True),
            "boxes": DataContainer(torch.ones(size, 4)),
            "metas": DataContainer({"size": size, "mask": torch.ones(1)}, cpu_only=True),
            "views": [torch.ones(2) * size, DataContainer(torch.ones(size))],
        }
        for size in (1, 3)
    ]
    batch, model = collate(samples, 2), MMShardedModel(Echo(2, 2))
    (args,), (kwargs,) = scatter_kwargs((batch, 3), {"more": batch, "none": []}, [-1])
    for call in (model, model.train_step, model.val_step):
        ours = call(batch, 3, more=batch, none=[])
        assert_close(ours, (args, kwargs), 0)
        assert (ours[0][0]["img"].device, ours[0][0]["metas"][0]["mask"].device.type) == (device(), "cpu")
        assert call() == ((), {})
    assert model(Pair(batch["img"], None))[0][0].left.shape == (2, 1, 2, 3)
    assert model.scatter((), {}, [-1]) == (((),), ({},))
    assert mmcv.parallel.is_module_wrapper(model) and model.output_device == device().index
    with pytest.raises(ShardingError, match="dist=True"):
        model(collate(samples, 1))


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.trained, self.frozen, self.excluded = (nn.Sequential(nn.Linear(WIDTH, WIDTH), Block()) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.trained[1].up.requires_grad_(False)
        self.activation, self.shift = nn.Tanh(), nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.excluded(self.activation(self.trained(self.frozen(x) + self.shift)))


def whole_in(model):
    return {name for name, parameter in model.named_parameters() if not param_of(parameter).is_split}


@on_ranks(3)
def test_lakonlabs_wrapper_averages_every_gradient(backend):
    options = {"exclude_keys": ["excluded"], "param_dtype": "float32", "backend": backend}
    for units in (None, ["parity.Block"]):
        model, plain = FSDP2Wrapper(seeded(Parts, rank()), fsdp_modules=units, **options), seeded(Parts).to(device())
        backward_both(model, plain, loss=vector_loss)
        assert_same_gradients(model, plain)
    assert [unit.name for unit in model.plan.units] == ["", "trained", "trained.1"]


@on_ranks(2)
def test_lakonlabs_arguments():
    def wrap(**arguments):
        return MODULE_WRAPPERS.build({"type": "FSDP2Wrapper", "module": Parts(), **arguments})

    assert "frozen.0.weight" in whole_in(wrap()) and "trained.1.up.weight" not in whole_in(wrap())
    assert "frozen.0.weight" not in whole_in(wrap(wrap_frozen_modules=True))
    assert "trained.1.up.weight" in whole_in(wrap(ignore_frozen_parameters=True))
    assert (wrap().plan.strategy, wrap(hybrid_sharding=False).plan.strategy) == ("hybrid", "full")
    assert wrap(hybrid_sharding=False, reshard_after_forward=False).plan.strategy == "grad_op"
    assert wrap(reshard_after_forward=False).plan.strategy == "hybrid"
    assert (wrap().param_dtype, wrap().reduce_dtype) == (torch.bfloat16, torch.float32)
    if TORCH >= (2, 2):
        mesh = torch.distributed.device_mesh.init_device_mesh(device().type, (2, 1))
        assert wrap(hybrid_sharding=False, mesh=mesh).plan.shard_size == 1
    with pytest.warns(UserWarning, match="Did you mean 'frozen'"):
        wrap(exclude_keys=["frozn"])
    for arguments, message in [
        ({"fsdp_modules": ["parity.Blok"]}, "cannot be imported"),
        ({"shard_placement_fn": len}, "one range"),
        ({"reshard_after_forward": 2}, "not supported"),
    ]:
        with pytest.raises(ShardingError, match=message):
            wrap(**arguments)


@on_ranks(2)
def test_a_subclass_of_lakonlabs_wrapper_chooses_in_to_fsdp():
    class Own(FSDP2Wrapper):
        def to_fsdp(self, wrap_frozen_modules, *args, **kwargs):
            super().to_fsdp(hasattr(self.module, "frozen"), *args, **kwargs)

    model = Own(Parts())
    assert "frozen.0.weight" not in whole_in(model)
    with pytest.raises(ShardingError, match="sharded its model already"):
        model.to_fsdp(True)


class Probe(nn.Linear):
    def forward(self, x):
        self.seen = (x.dtype, self.weight.dtype)
        return super().forward(x.to(self.weight.dtype)).float()


@on_ranks(2)
def test_lakonlabs_precision():
    class Child(nn.Sequential):
        pass

    module = nn.Sequential(
        Probe(WIDTH, WIDTH), Child(Probe(WIDTH, WIDTH)), nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    )
    FSDP2Wrapper(module, fsdp_modules=[Probe])(vectors()).sum().backward()
    assert module[0].seen == (torch.float32, torch.bfloat16)  # a child's inputs are not cast
    assert module[1][0].seen == (torch.bfloat16, torch.bfloat16)


def stock_names():
    owners = [module for name, module in sys.modules.items() if name.startswith("mmcv.")]
    owners += [cls for module in owners for cls in vars(module).values() if isinstance(cls, type)]
    names = {
        (owner, name): value
        for owner in owners
        for name, value in vars(owner).items()
        if name[:2] != "__" or callable(value)
    }
    codes = {(*key, "code"): value.__code__ for key, value in names.items() if inspect.isfunction(value)}
    return names | codes | {"finders": tuple(sys.meta_path)}


@on_ranks(2)
def test_install_reaches_subclasses_and_is_undone():
    class Own(MMDistributedDataParallel):
        def __init__(self, module):
            super().__init__(module, None, None, 0, False, bucket_cap_mb=5)
            self.mark = 1

    ShardedModel(nn.Linear(1, 1), parameters="global")  # what any model patches in torch stays
    before = stock_names()
    with installed("fairscale"):
        dropin.install(backend="fsdp1", units=[])
        model = Own(Regressor())
        assert isinstance(model, Own) and isinstance(model, MMShardedModel)
        assert (model.backend, model.mark, model.broadcast_buffers, len(model.plan.units)) == ("fsdp1", 1, False, 1)
        with pytest.raises(ShardingError, match="'mixed_precision' has no equivalent"):
            MMDistributedDataParallel(Regressor(), mixed_precision=object())
        MODULE_WRAPPERS.register_module(module=type("FSDP2Wrapper", (nn.Module,), {}))
        with pytest.raises(ShardingError, match="Did you mean 'sharded'"):
            dropin.install(checkpoint_format="shard")
    after = stock_names()
    assert [key for key, value in before.items() if after[key] is not value and after[key] != value] == []
    assert not isinstance(MMDistributedDataParallel(Regressor().to(device())), ShardedModel)


@on_ranks(2)
def test_weights_can_be_initialised_after_wrapping():
    plain, model = seeded(Regressor), MMShardedModel(seeded(Regressor))
    for each in (plain, model):
        each.init_cfg = {"type": "Constant", "layer": "Linear", "val": 0.5}
        each.init_weights()
    assert_close(model.state_dict(), plain.state_dict(), 0)
    assert plain.head.weight.eq(0.5).all()


@on_ranks(2)
def test_the_example_of_the_page_runs():
    exec(blocks_of("mmcv")[0], names := {"module": Regressor().to(device())})
    assert isinstance(names["model"], ShardedModel) and names["model"].backend == "fsdp1"
