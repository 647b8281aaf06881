import argparse
import functools

import pytest
import torch
from torch.distributed import fsdp

from anyshard import ShardConfig, ShardedModel, ShardingError
from parity import TORCH, Block, Net, assert_close, seeded, train_both, vectors
from ranks import device, on_ranks

BF16 = torch.bfloat16
needs_fsdp2 = pytest.mark.skipif(TORCH < (2, 4), reason="FSDP2 came with torch 2.4")
own_buffers = functools.partial(ShardConfig, broadcast_buffers=False)  # none of these libraries broadcasts them


def test_fairscale_defaults_and_precision():
    assert ShardConfig.from_fairscale() == own_buffers(units=[], cast_inputs="none")
    half = dict.fromkeys(("param_dtype", "reduce_dtype", "buffer_dtype"), "fp16")
    assert ShardConfig.from_fairscale(mixed_precision=True) == own_buffers(units=[], **half)
    config = ShardConfig.from_fairscale(
        mixed_precision=True,
        compute_dtype=BF16,
        fp32_reduce_scatter=True,
        cpu_offload=True,
        reshard_after_forward=False,
    )
    assert config == own_buffers(units=[], param_dtype=BF16, buffer_dtype=BF16, offload=True, strategy="grad_op")
    config = ShardConfig.from_fairscale(disable_reshard_on_root=False, backend="fsdp1", units=[Block])
    assert (config.reshard_root, config.backend, config.units) == (True, "fsdp1", (Block,))


def test_fsdp1_defaults_and_precision():
    assert ShardConfig.from_fsdp1(use_orig_params=True) == own_buffers(units=[])
    config = ShardConfig.from_fsdp1(
        sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP,
        mixed_precision=fsdp.MixedPrecision(param_dtype=BF16),
        cpu_offload=fsdp.CPUOffload(offload_params=True),
        backward_prefetch=fsdp.BackwardPrefetch.BACKWARD_POST,
        device_id=1,
    )
    low = {"param_dtype": BF16, "reduce_dtype": BF16}
    assert config == own_buffers(units=[], strategy="grad_op", offload=True, prefetch="post", device="cuda:1", **low)
    assert ShardConfig.from_fsdp1(cpu_offload=fsdp.CPUOffload(), backward_prefetch=None) == own_buffers(
        units=[], prefetch=None
    )


@needs_fsdp2
def test_fsdp2_defaults_and_precision():
    from torch.distributed._composable.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

    same = {"cast_inputs": "all"}
    assert ShardConfig.from_fsdp2(offload_policy=OffloadPolicy()) == own_buffers(**same)
    config = ShardConfig.from_fsdp2(
        mp_policy=MixedPrecisionPolicy(BF16), offload_policy=CPUOffloadPolicy(), reshard_after_forward=True
    )
    reduce_dtype = BF16 if TORCH < (2, 15) else None
    assert config == own_buffers(param_dtype=BF16, reduce_dtype=reduce_dtype, offload=True, reshard_root=True, **same)
    with pytest.raises(ShardingError, match="output_dtype"):
        ShardConfig.from_fsdp2(mp_policy=MixedPrecisionPolicy(output_dtype=BF16))


@needs_fsdp2
@on_ranks(2)
def test_a_mesh_with_two_axes_means_hybrid():
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(device().type, (2, 1))
    config = ShardConfig.from_fsdp2(mesh=mesh)
    assert (config.strategy, config.shard_size) == ("hybrid", 1)
    assert (
        ShardConfig.from_fsdp1(device_mesh=mesh, sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD).shard_size == 1
    )
    train_both(ShardedModel(seeded(Net), config), seeded(Net).to(device()))


@on_ranks(2)
def test_translated_mixed_precision_computes_what_fsdp1_does():
    from anyshard.versions import cpu

    arguments = {"mixed_precision": fsdp.MixedPrecision(param_dtype=BF16), "device_id": device()}
    ours = ShardedModel(seeded(Block), ShardConfig.from_fsdp1(**arguments))(vectors())
    with cpu.for_fsdp1(False) if device().type == "cpu" else torch.enable_grad():
        placement = {"device_id": None} if TORCH < (2, 1) else {}
        theirs = fsdp.FullyShardedDataParallel(seeded(Block).to(device()), **arguments | placement)(vectors())
    assert_close(ours, theirs, 0)


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ("fairscale", {"fp32_reduce_scatter": True}),
        ("fairscale", {"state_dict_on_rank_0_only": True}),
        ("fairscale", {"mixed_precison": True}),
        ("fsdp1", {"ignored_modules": [Block()]}),
        ("fsdp1", {"param_init_fn": print}),
        ("fsdp1", {"sharding_strategy": "_HYBRID_SHARD_ZERO2"}),
        ("fsdp1", {"mixed_precision": True}),
        ("fsdp2", {"reshard_after_forward": 2}),
        ("fsdp2", {"shard_placement_fn": print}),
    ],
)
def test_an_argument_that_would_change_meaning_is_refused_by_name(source, arguments):
    with pytest.raises(ShardingError, match=next(iter(arguments))):
        getattr(ShardConfig, f"from_{source}")(**arguments)


def test_corenets_flags():
    parser = ShardConfig.add_arguments(argparse.ArgumentParser())
    low = dict.fromkeys(("param_dtype", "reduce_dtype", "buffer_dtype"), BF16)
    config = ShardConfig.from_args(parser.parse_args(["--fsdp.sharding-strategy", "FULL_SHARD"]))
    assert config == own_buffers(limit_all_gathers=False, **low)
    flags = "sharding-strategy=grad_op_shard backward-prefetching=post parameter-datatype=float16 backend=fsdp1"
    flags += " gradient-reduction-datatype=float32 buffer-datatype=float32 limit-all-gathers cpu-offload"
    assert ShardConfig.from_args(parser.parse_args([f"--fsdp.{flag}" for flag in flags.split()])) == own_buffers(
        backend="fsdp1", strategy="grad_op", prefetch="post", param_dtype="fp16", buffer_dtype="fp32", offload=True
    )
    with pytest.raises(ShardingError, match=r"--fsdp\.sharding-strategy is not set"):
        ShardConfig.from_args(parser.parse_args([]))
