import argparse
import functools

import pytest
import torch
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, wrap

from anyshard import ShardingError
from anyshard.dropin.corenet import (
    FullyShardedDataParallelWrapper,
    get_fsdp_model_optimizer_state_dict_on_rank0,
    load_fsdp_model_optimizer_state_dict,
)
from dropin.support import LEGACY, assert_resumes, legacy, saved_optimizer
from parity import TORCH, Block, Net, assert_close, seeded, train_both
from ranks import device, from_all, on_ranks, rank

BLOCKS = ["", "blocks.0", "blocks.1", "blocks.2"]


def wrapped(model, policy=None, backend="auto"):
    flags = [f"--fsdp.{kind}-datatype=float32" for kind in ("parameter", "gradient-reduction", "buffer")]
    parser = FullyShardedDataParallelWrapper.add_arguments(argparse.ArgumentParser())
    opts = parser.parse_args([*flags, "--fsdp.sharding-strategy=full_shard", f"--fsdp.backend={backend}"])
    model.get_fsdp_wrap_policy = lambda: policy
    return FullyShardedDataParallelWrapper(opts, model)


def policies():
    yield functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block}), BLOCKS
    yield functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=90), BLOCKS
    yield functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=10**6), [""]
    if hasattr(wrap, "ModuleWrapPolicy"):
        yield wrap.ModuleWrapPolicy({Block}), BLOCKS
    if hasattr(wrap, "CustomPolicy"):
        yield wrap.CustomPolicy(lambda module: isinstance(module, Block)), BLOCKS


@on_ranks(2)
def test_wrap_policies(sharding_backend):
    for policy, units in policies():
        model = wrapped(seeded(Net), policy, sharding_backend)
        assert (model.backend, [unit.name for unit in model.plan.units]) == (sharding_backend, units)
    train_both(model, seeded(Net).to(device()))


def grouped(model):
    named = dict(model.named_parameters())
    kinds = [[p for p in named.values() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False)]
    return torch.optim.SGD([{"params": kinds[0], "weight_decay": 0.1}, {"params": kinds[1]}], 0.1, momentum=0.9)


@on_ranks(3)
def test_the_state_on_rank_0_is_whole_and_loads_back(tmp_path):
    model, plain = wrapped(seeded(Net)), seeded(Net).to(device())
    twin = grouped(plain)
    train_both(model, plain, optimizers=(optimizer := grouped(model), twin))
    weights, state = get_fsdp_model_optimizer_state_dict_on_rank0(model, optimizer)
    assert_close(dict(weights), {} if rank() else dict(plain.state_dict()))
    assert_close(state.get("state", {}), {} if rank() else {n: twin.state[p] for n, p in plain.named_parameters()})
    if rank() == 0:
        torch.save({"model_state_dict": weights, "optim_state_dict": state}, tmp_path / "last.pt")
    resumed, from_file = wrapped(seeded(Net, 1)), wrapped(seeded(Net, 2))
    optimizer, other = grouped(resumed), grouped(from_file)
    with pytest.raises(ShardingError, match="same groups"):
        load_fsdp_model_optimizer_state_dict(resumed, torch.optim.SGD(resumed.parameters(), 0.1), weights, state)
    load_fsdp_model_optimizer_state_dict(resumed, optimizer, weights, state)
    from_file.load(tmp_path / "last.pt", optimizer=other)
    assert_close(other.state_dict()["state"], optimizer.state_dict()["state"], 0)
    train_both(resumed, plain, steps=[2], optimizers=(optimizer, twin))


@pytest.mark.skipif(TORCH < (2, 0), reason="FSDP1 has had these members since torch 2.0")
@on_ranks(2)
def test_the_members_of_fsdp1():
    model, plain = wrapped(seeded(Net)), seeded(Net).to(device())
    train_both(model, plain, optimizers=(optimizer := grouped(model), twin := grouped(plain)))
    assert isinstance(model, FullyShardedDataParallel) and model.fsdp_modules(model) == [model]
    assert (model.sharding_strategy.name, model.rank, model.world_size) == ("FULL_SHARD", rank(), 2)
    assert model._fsdp_wrapped_module is model.module and model.check_is_root()
    with model.summon_full_params(model, writeback=False):
        assert_close(dict(model.named_parameters()), dict(plain.named_parameters()))
    configs = fsdp.FullStateDictConfig(True, True), fsdp.api.FullOptimStateDictConfig(True, True)
    with FullyShardedDataParallelWrapper.state_dict_type(model, StateDictType.FULL_STATE_DICT, *configs):
        weights, state = model.state_dict(), FullyShardedDataParallelWrapper.optim_state_dict(model, optimizer)
    assert (bool(weights), bool(state)) == (rank() == 0,) * 2
    with model.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        sharded = model.state_dict()
    assert type(sharded[next(name for name, _ in plain.named_parameters())]) is not torch.Tensor
    optimizer = grouped(resumed := wrapped(seeded(Net, 1)))
    resumed.load_state_dict(sharded)
    optimizer.load_state_dict(from_all(state)[0])  # as CoreNet resumes
    train_both(resumed, plain, steps=[2], optimizers=(optimizer, twin))


@on_ranks(3)
def test_an_old_corenet_file_resumes():
    fixture = "fsdp1_full_torch21_w2"
    file, model = torch.load(next((LEGACY / fixture / "checkpoint").iterdir())), wrapped(legacy.build())
    optimizer = saved_optimizer(fixture, model)
    load_fsdp_model_optimizer_state_dict(model, optimizer, file["model_state_dict"], file["optim_state_dict"])
    assert_resumes(fixture, model, optimizer)
