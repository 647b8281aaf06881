"""No public name or argument of an original is taken and dropped, on whichever release runs."""

import enum
import importlib
from operator import attrgetter, methodcaller

import pytest
import torch
from torch import nn
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

from anyshard import ShardingError
from anyshard.dropin import ddp, fairscale, fsdp1
from anyshard.dropin.fairscale import wrapper as fairscale_wrapper
from anyshard.state import sharded_states_in
from anyshard.translate.fairscale import DEFAULTS
from parity import TORCH, Block, seeded, sgd, vector_loss
from ranks import device, on_ranks, rank
from signatures import (
    DDP_ARGUMENTS,
    DDP_MEMBERS,
    REQUIRED,
    assert_refuses_arguments,
    assert_same_arguments,
    defaults_of,
    honoured,
    listed_arguments,
    listed_members,
    members_of,
    refused,
    tuned,
    tuning,
    use_members,
)
from under_ddp import assert_same, plain

pytestmark = pytest.mark.core
FSDP = fsdp.FullyShardedDataParallel


def block():
    return seeded(Block).to(device())


def after_a_step(model):
    assert sharded_states_in(model)
    vector_loss(model, 0, rank()).backward()
    sgd(model).step()
    return plain(vector_loss(model, 1, rank()))


def check(build, arguments, members):
    """`build` takes the original's keywords, and wraps a block."""
    assert_refuses_arguments(arguments, build)
    expected, model = after_a_step(build()), build(**tuned(arguments))
    use_members(members, model)
    assert_same(after_a_step(model), expected, 1e-6, "with all that is listed as tuning")


@on_ranks(2)
def test_ddp():
    arguments = listed_arguments(DistributedDataParallel, DDP_ARGUMENTS)
    members = listed_members(DistributedDataParallel, DDP_MEMBERS)
    ddp.install()
    check(lambda **given: DistributedDataParallel(block(), **given), arguments, members)


@pytest.mark.skipif(TORCH < (2, 4), reason="replicate() has methods from torch 2.4")
@on_ranks(2)
def test_replicate():
    api = importlib.import_module("torch.distributed._composable.replicate")
    listed_arguments(api.replicate, {"module": honoured(REQUIRED), "ignored_modules": honoured(None)})
    members = {"set_requires_gradient_sync": honoured("requires_gradient_sync"), "register_comm_hook": honoured()}
    ddp.install()

    def build(**given):
        vector_loss(model := api.replicate(block(), **given), 0, 0).backward()  # which makes its DDP
        model.zero_grad()
        return model

    check(build, listed_arguments(DistributedDataParallel, DDP_ARGUMENTS), listed_members(api.DDP, members))


FSDP1_ARGUMENTS = {
    "module": honoured(REQUIRED),
    **dict.fromkeys(("process_group", "device_mesh", "device_id", "sharding_strategy", "cpu_offload"), honoured(None)),
    **dict.fromkeys(("auto_wrap_policy", "mixed_precision", "param_init_fn"), honoured(None)),
    **dict.fromkeys(("ignored_modules", "ignored_states", "ignored_parameters"), honoured(None)),
    "sync_module_states": honoured(False),
    "backward_prefetch": tuning(None, "BACKWARD_PRE", tried=fsdp.BackwardPrefetch.BACKWARD_POST),
    "limit_all_gathers": tuning(False, True, tried=TORCH < (2, 1)),
    **dict.fromkeys(("forward_prefetch", "use_orig_params"), tuning(False, tried=True)),
}
_TYPE = "module state_dict_type state_dict_config=None optim_state_dict_config=None"
_OPTIMIZER = "model optim optim=None optim_input=None group=None"


def _rekey(model):
    optimizer, kinds = torch.optim.SGD(model.parameters(), lr=0, momentum=0.5), fsdp.OptimStateKeyType
    vector_loss(model, 0, rank()).backward()
    optimizer.step()
    optimizer.zero_grad()
    named = FSDP.full_optim_state_dict(model, optimizer, rank0_only=False)
    numbered = FSDP.rekey_optim_state_dict(named, kinds.PARAM_ID, model, optim=optimizer)
    assert numbered["param_groups"][0]["params"] == list(range(6))
    again = FSDP.rekey_optim_state_dict(numbered, kinds.PARAM_NAME, model, optim=optimizer)
    assert_same(plain(again["state"]), plain(named["state"]), 0, "by name again")


FSDP1_MEMBERS = {
    "module": honoured(tried=attrgetter("module")),
    "no_sync": honoured(),
    "check_is_root": honoured(tried=methodcaller("check_is_root")),
    "clip_grad_norm_": honoured("max_norm norm_type=2.0"),
    "fsdp_modules": honoured("module root_only=False", tried=lambda model: FSDP.fsdp_modules(model, root_only=True)),
    "params_with_grad": honoured(tried=attrgetter("params_with_grad")),
    "summon_full_params": honoured(
        "module recurse=True writeback=True rank0_only=False offload_to_cpu=False with_grads=False"
    ),
    **dict.fromkeys(("state_dict_type", "set_state_dict_type"), honoured(_TYPE)),
    "get_state_dict_type": honoured("module", tried=lambda model: FSDP.get_state_dict_type(model)),
    "optim_state_dict": honoured(_OPTIMIZER, "optim_state_dict=None"),
    "full_optim_state_dict": honoured(_OPTIMIZER, "rank0_only=True"),
    "sharded_optim_state_dict": honoured(_OPTIMIZER),
    "optim_state_dict_to_load": honoured(_OPTIMIZER, "optim_state_dict is_named_optimizer=False load_directly=False"),
    "optim_state_dict_post_hook": honoured(_OPTIMIZER, "optim_state_dict"),
    "load_optim_state_dict_pre_hook": honoured(_OPTIMIZER, "optim_state_dict"),
    "shard_full_optim_state_dict": honoured(_OPTIMIZER, "full_optim_state_dict"),
    "scatter_full_optim_state_dict": honoured(_OPTIMIZER, "full_optim_state_dict"),
    "flatten_sharded_optim_state_dict": honoured(_OPTIMIZER, "sharded_optim_state_dict"),
    "rekey_optim_state_dict": honoured(_OPTIMIZER, "optim_state_dict optim_state_key_type", tried=_rekey),
    "register_comm_hook": refused("state hook", tried=methodcaller("register_comm_hook", None, print)),
}
FSDP1_PRECISION = {
    **dict.fromkeys(("param_dtype", "reduce_dtype", "buffer_dtype"), honoured(None)),
    "cast_forward_inputs": honoured(False),
    "cast_root_forward_inputs": honoured(True),
    "keep_low_precision_grads": refused(False, tried=True),
    "_module_classes_to_ignore": refused((nn.modules.batchnorm._BatchNorm,), tried=[nn.LayerNorm]),
}
#: The fields of `CPUOffload`, and of the settings of state dicts.
FSDP1_FIELDS = {
    **dict.fromkeys(("offload_params", "rank0_only", "_use_dtensor", "use_dtensor"), honoured(False)),
    "offload_to_cpu": honoured(False, True),
    **dict.fromkeys(("state_dict_type", "state_dict_config", "optim_state_dict_config"), honoured(REQUIRED)),
}
FSDP1_CHOICES = {
    "BackwardPrefetch": "BACKWARD_PRE BACKWARD_POST",
    "OptimStateKeyType": "PARAM_NAME PARAM_ID",
    "ShardingStrategy": "FULL_SHARD SHARD_GRAD_OP NO_SHARD HYBRID_SHARD _HYBRID_SHARD_ZERO2",
    "StateDictType": "FULL_STATE_DICT LOCAL_STATE_DICT SHARDED_STATE_DICT",
}
#: Those of `torch.distributed.fsdp` that have a list of their own, or that no call which we honour takes or returns.
OTHER_NAMES = """
    FullyShardedDataParallel MixedPrecision FlatParameter ParamExecOrderWrapPolicy fully_shard FSDPModule
    MixedPrecisionPolicy OffloadPolicy CPUOffloadPolicy DataParallelMeshDims UnshardHandle GradientReductionHandle
    register_fsdp_forward_method share_comm_ctx"""


def test_the_names_and_settings_of_torchs_package():
    for name in getattr(fsdp, "__all__", [name for name in dir(fsdp) if name[0].isupper()]):
        original = getattr(fsdp, name)
        if isinstance(original, enum.EnumMeta):
            assert set(original.__members__) <= set(FSDP1_CHOICES.get(name, "").split()), name
        elif name.endswith(("StateDictConfig", "StateDictSettings")) or name == "CPUOffload":
            listed_arguments(original, FSDP1_FIELDS)
        else:
            assert name in OTHER_NAMES.split(), f"torch.distributed.fsdp has {name!r}, which no list covers"


@on_ranks(2)
def test_fsdp1():
    arguments, members = listed_arguments(FSDP, FSDP1_ARGUMENTS), listed_members(FSDP, FSDP1_MEMBERS)
    fsdp1.install()
    check(lambda **given: FSDP(block(), **given), arguments, members)
    precision = listed_arguments(fsdp.MixedPrecision, FSDP1_PRECISION)
    assert_refuses_arguments(precision, lambda **given: FSDP(block(), mixed_precision=fsdp.MixedPrecision(**given)))


def _hint(name, known, *args):
    return {name: tuning(known, tried=methodcaller(name, *args))}


def _refusal(name, known):
    return {name: refused(known, tried=methodcaller(name, print))}


FSDP2_ARGUMENTS = {
    "module": honoured(REQUIRED),
    **dict.fromkeys(("mesh", "ignored_params", "shard_placement_fn"), honoured(None)),
    "reshard_after_forward": tuning(True, None, tried=2),
    "mp_policy": honoured("MixedPrecisionPolicy"),
    "offload_policy": honoured("OffloadPolicy"),
    "dp_mesh_dims": refused(None, tried=print),
}
FSDP2_PRECISION = {
    **dict.fromkeys(("param_dtype", "reduce_dtype", "output_dtype"), honoured(None)),
    "cast_forward_inputs": honoured(True),
    "param_dtype_override_fn": refused(None, tried=print),
}
FSDP2_MEMBERS = {
    "unshard": honoured("async_op=False", tried=lambda model: model.unshard(async_op=True).wait()),
    "reshard": honoured(),
    "reset_iter_state": honoured(tried=methodcaller("reset_iter_state")),
    "finalize_backward": honoured("async_op=False", tried=lambda model: model.finalize_backward(async_op=True).wait()),
    "set_requires_gradient_sync": honoured("requires_gradient_sync recurse=True"),
    "set_reshard_after_forward": honoured("reshard_after_forward recurse=True"),
    "set_reduce_scatter_unused_params": honoured("reduce_scatter_unused_params recurse=True"),
    **dict.fromkeys(("set_gradient_divide_factor", "set_reduce_scatter_divide_factor"), honoured("factor")),
    **_hint("get_all_gather_copy_in_stream", ""),
    **_hint("set_allocate_memory_from_process_group_for_comm", "enable", True),
    **_hint("set_force_sum_reduction_for_comms", "enable", True),
    **_hint("set_is_last_backward", "is_last_backward", False),
    **_hint("set_keep_unsharded_storage", "keep recurse=True", True),
    **_hint("set_manual_backward_finalization", "enabled", True),
    **_hint("set_modules_to_backward_prefetch", "modules", []),
    **_hint("set_modules_to_forward_prefetch", "modules", []),
    **_hint("set_post_optim_event", "event", None),
    **_hint("set_reduce_scatter_max_input_buffers", "max_input_buffers recurse=True", 2),
    **_hint("set_requires_all_reduce", "requires_all_reduce recurse=True", False),
    **_hint("set_reshard_after_backward", "reshard_after_backward recurse=True", False),
    **_hint("set_separate_reduce_scatter_group", "enable=True recurse=True"),
    **_hint("set_symm_mem_for_comm", "backend=NCCL"),
    **_hint("set_unshard_in_backward", "unshard_in_backward", False),
    **_hint("set_unshard_in_current_stream", "unshard_in_current_stream recurse=True", True),
    **_refusal("set_all_reduce_hook", "hook stream=None"),
    **_refusal("set_custom_all_gather", "comm"),
    **_refusal("set_custom_all_reduce", "comm"),
    **_refusal("set_custom_reduce_scatter", "comm"),
    **_refusal("set_reduce_scatter_input_fn", "fn recurse=True"),
}


@pytest.mark.skipif(TORCH < (2, 4), reason="FSDP2 came with torch 2.4")
@on_ranks(2)
def test_fsdp2():
    api = importlib.import_module("torch.distributed.fsdp" if TORCH >= (2, 6) else "torch.distributed._composable.fsdp")
    arguments, members = (
        listed_arguments(api.fully_shard, FSDP2_ARGUMENTS),
        listed_members(api.FSDPModule, FSDP2_MEMBERS),
    )
    precision = listed_arguments(api.MixedPrecisionPolicy, FSDP2_PRECISION)
    listed_arguments(api.OffloadPolicy, {})
    listed_arguments(api.CPUOffloadPolicy, {"pin_memory": tuning(True, tried=False)})
    for name in {"UnshardHandle", "GradientReductionHandle"}.intersection(dir(api)):
        listed_members(getattr(api, name), {"wait": honoured()})
    ours = importlib.import_module("anyshard.dropin.fsdp2")
    assert_same_arguments(ours.register_fsdp_forward_method, api.register_fsdp_forward_method)
    fully_shard = api.fully_shard  # taken before `install`
    before = defaults_of(fully_shard)
    ours.install()
    assert defaults_of(fully_shard) == before  # libraries look there for what a release takes
    check(lambda **given: fully_shard(block(), **given), arguments, members)
    assert_refuses_arguments(
        precision, lambda **given: fully_shard(block(), mp_policy=api.MixedPrecisionPolicy(**given))
    )
    model = fully_shard(block())
    for name, original in members_of(api.FSDPModule).items():
        if members[name].verdict == "honoured":
            assert_same_arguments(getattr(type(model), name), original)
    if hasattr(api, "share_comm_ctx"):
        assert_same_arguments(ours.share_comm_ctx, api.share_comm_ctx)
        api.share_comm_ctx([model, fully_shard(block())])


@pytest.mark.skipif(TORCH < (2, 4), reason="its arguments settled with torch 2.4")
def test_the_state_dict_functions():
    api = importlib.import_module("torch.distributed.checkpoint.state_dict")
    switches = "full_state_dict cpu_offload ignore_frozen_params broadcast_from_rank0 flatten_optimizer_state_dict"
    fields = dict.fromkeys(switches.split(), honoured(False))
    fields.update(keep_submodule_prefixes=honoured(True), strict=honoured(True))
    listed_arguments(api.StateDictOptions, {**fields, "dsd_fqn_modifiers": honoured("_fqn_modifiers")})
    arguments = dict.fromkeys(("model", "optimizers", "model_state_dict", "optim_state_dict"), honoured(REQUIRED))
    functions = [name for name in api.__all__ if name.startswith(("get_", "set_"))]
    assert len(functions) == 6
    for name in functions:
        listed_arguments(getattr(api, name), {**arguments, "submodules": honoured(None), "options": honoured(None)})


FAIRSCALE_ARGUMENTS = {
    "module": honoured(REQUIRED),
    **dict.fromkeys(("process_group", "compute_dtype", "buffer_dtype", "move_grads_to_cpu"), honoured(None)),
    **dict.fromkeys(("compute_device", "state_dict_device"), honoured(None)),
    **dict.fromkeys(("mixed_precision", "fp32_reduce_scatter", "move_params_to_cpu", "cpu_offload"), honoured(False)),
    **dict.fromkeys(("clear_autocast_cache", "verbose", "state_dict_on_rank_0_only"), honoured(False)),
    "allow_reset_parameters": honoured(False),
    "gradient_predivide_factor": honoured(None),
    "process_group_reduce_scatter": tuning("reduce_scatter", tried="default"),
    **dict.fromkeys(("reshard_after_forward", "disable_reshard_on_root"), tuning(True, tried=False)),
    "flatten_parameters": tuning(True, tried=False),
    "bucket_cap_mb": tuning(25, tried=0),
    **dict.fromkeys(("no_broadcast_optim_state", "force_input_to_fp32"), refused(False, tried=True)),
}
FAIRSCALE_FUNCTIONS = """
    auto_wrap wrap enable_wrap default_auto_wrap_policy config_auto_wrap_policy checkpoint_wrapper
    data_parallel.auto_wrap_bn data_parallel.get_fsdp_instances"""


@on_ranks(2)
def test_fairscale():
    package = importlib.import_module("fairscale.nn")
    original, ours = package.FullyShardedDataParallel, fairscale.FullyShardedDataParallel
    arguments = listed_arguments(original, FAIRSCALE_ARGUMENTS)
    given = {**defaults_of(original), "process_group_reduce_scatter": None}
    assert list(given.items())[1:] == list(DEFAULTS.items())
    assert set(package.data_parallel.TrainingState.__members__) == set(fairscale_wrapper.TrainingState.__members__)
    check(lambda **given: ours(block(), **given), arguments, {})
    model = ours(block())
    for name, member in members_of(original).items():
        assert hasattr(model, name), f"the drop-in lacks {name!r}"
        if not isinstance(member, property):
            assert_same_arguments(getattr(ours, name), member)
    with pytest.raises(ShardingError, match="allow_reset_parameters"):
        model.reset_parameters()
    layer = ours(nn.Linear(3, 5), allow_reset_parameters=True)
    seeded(layer.reset_parameters, 1)
    assert_same(
        plain(layer.state_dict()), plain(seeded(lambda: nn.Linear(3, 5, device=device()), 1).state_dict()), 0, "reset"
    )
    functions = attrgetter(*FAIRSCALE_FUNCTIONS.split())
    originals = functions(package)
    fairscale.install()
    for drop_in, function in zip(functions(package), originals):
        assert drop_in is not function
        assert_same_arguments(drop_in, function)
