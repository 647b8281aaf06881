"""Mistakes get a ShardingError with the cause and the repair, and leave the model as it was."""

import dataclasses
import json
import sys

import pytest
import torch
from torch import nn

from anyshard import ShardConfig, ShardedModel, ShardingError
from parity import Block, Net, assert_same_weights, pair, seeded, train_both, vectors
from ranks import device, on_ranks, rank

REFUSED = [
    ({"backend": "fsdp"}, "Unknown backend 'fsdp'. Did you mean 'fsdp"),
    ({"parm_dtype": "bf16"}, "Unknown option 'parm_dtype'. Did you mean 'param_dtype'"),
    ({"param_dtype": "bflot16"}, "Did you mean 'bfloat16'"),
    ({"strategy": "ful"}, "Did you mean 'full'"),
    ({"units": ["Blok"]}, "matches no class or module name.*Did you mean 'Block'"),
    ({"units": [nn.Conv2d]}, "Conv2d', which matches no class"),
    ({"exclude": ["head.bais"]}, "Did you mean 'head.bias'"),
    ({"methods": ["blocks.0.forwrd"]}, "Block has no such method. Did you mean 'forward'"),
    ({"roots": ["blocks"]}, r"a container without a forward. Try 'blocks.\*'"),
    ({"strategy": "hybrid", "shard_size": 3}, r"does not divide 2 ranks. Use one of \[1, 2\]"),
    ({"backend": "ddp", "offload": True}, "refuses 'offload'.*Use one of"),
    ({"backend_options": {"shard_placement_fn": len}}, "shard_placement_fn"),
    ({"backend": "fairscale", "backend_options": {"bucket_cap": 1}}, "Did you mean 'bucket_cap_mb'"),
    ({"init": "init_weigths"}, "neither a checkpoint's path nor a method"),
]


@on_ranks(2)
def test_refused_options_leave_the_model_as_it_was():
    module, plain = seeded(Net), seeded(Net).to(device())
    for options, message in REFUSED:
        with pytest.raises(ShardingError, match=message):
            ShardedModel(module, **options)
        assert {type(parameter) for parameter in module.parameters()} == {nn.Parameter}
        assert_same_weights(module, plain, tolerance=0)
    train_both(ShardedModel(module), plain)


@on_ranks(1)
def test_a_missing_extra_is_named():
    sys.modules["fairscale"] = None
    with pytest.raises(ShardingError, match=r"fairscale is not installed.*pip install fairscale.*Backends that can"):
        ShardedModel(Net(), backend="fairscale")


@on_ranks(2)
def test_a_model_is_wrapped_only_once():
    model, plain = pair()
    for again in (model, model.module, model.blocks[0], nn.Sequential(model)):
        with pytest.raises(ShardingError, match="already wrapped by ShardedModel"):
            ShardedModel(again)
    train_both(model, plain)


@on_ranks(2)
def test_a_checkpoint_of_another_model(tmp_path):
    ShardedModel(Net(lambda: Block(hidden=6), depth=2)).save(tmp_path / "other")
    model, plain = pair()
    with pytest.raises(ShardingError, match=r"another model. It lacks 'blocks.2.norm.weight'.*has shape \(6, 7\)"):
        model.load(tmp_path / "other")
    with pytest.raises(ShardingError, match="does not exist"):
        model.load(tmp_path / "nothing")
    with pytest.raises(ShardingError, match=r"size mismatch for blocks.0.up.weight"):
        model.load_state_dict(Net(lambda: Block(hidden=6)).state_dict())
    with pytest.raises(ShardingError, match="Missing key"):
        model.load_state_dict(seeded(lambda: Net(depth=2)).state_dict())
    with pytest.raises(ShardingError, match="some weights on rank 0 and others on rank 1"):
        model.load_state_dict(Net(depth=3 - rank()).state_dict())
    model.load_state_dict(plain.state_dict())  # as on a plain model, the failed ones have loaded what fits
    train_both(model, plain)


@on_ranks(2)
def test_converting_the_module_behind_our_back_is_caught(kind):
    model = ShardedModel(Block(), units=[], parameters=kind)
    with pytest.raises(ShardingError, match=r"param_dtype and device options"):
        model.module.double()
    assert model(vectors()).dtype == torch.float32


@on_ranks(1)
def test_modules_that_cannot_be_sharded():
    for module, message in [
        (nn.LazyLinear(3), "is lazy"),
        (nn.Embedding(3, 3, max_norm=1), "has max_norm"),
        (Net, "wraps an nn.Module"),
    ]:
        with pytest.raises(ShardingError, match=message):
            ShardedModel(module)


def test_a_config_is_frozen_and_round_trips_through_json():
    config = ShardConfig(backend="FSDP1", units=[Block, "head"], param_dtype="BFloat16", prefetch=None, device="cpu")
    assert ShardConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config
    assert (config.backend, config.param_dtype) == ("fsdp1", torch.bfloat16)
    assert dataclasses.replace(config, strategy="grad_op").units == config.units
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.backend = "ddp"
