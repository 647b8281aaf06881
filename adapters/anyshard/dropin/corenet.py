"""CoreNet's FSDP wrapper, on any backend."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import BackwardPrefetch, ShardingStrategy

from anyshard.checkpoint.live import by_key, whole_named_state
from anyshard.config import ShardConfig
from anyshard.dropin.interop.torch_api.fsdp1 import form_for, patch_optimizer_methods
from anyshard.dropin.interop.torch_api.optimizers import groups_in, state_to_load
from anyshard.dropin.pytorch.fully_sharded import fsdp1_attributes
from anyshard.errors import ShardingError
from anyshard.model import ShardedModel
from anyshard.plan.ignored import FOLLOWS_FSDP
from anyshard.state import Form, in_form, sharded_state_of
from anyshard.translate.fsdp1 import STRATEGY_NAMES

__all__ = [
    "FSDP_BACKWARD_PREFETCH",
    "FSDP_DATATYPE_CONVERSION",
    "FSDP_SHARDING_STRATEGY_MAP",
    "FullyShardedDataParallelWrapper",
    "get_fsdp_model_optimizer_state_dict_on_rank0",
    "load_fsdp_model_optimizer_state_dict",
]

FSDP_SHARDING_STRATEGY_MAP = {
    flag: ShardingStrategy[name]
    for flag, name in (("full_shard", "FULL_SHARD"), ("no_shard", "NO_SHARD"), ("grad_op_shard", "SHARD_GRAD_OP"))
}
FSDP_DATATYPE_CONVERSION = {name: getattr(torch, name) for name in ("float16", "float32", "bfloat16")}
FSDP_BACKWARD_PREFETCH = {flag: BackwardPrefetch[f"BACKWARD_{flag.upper()}"] for flag in ("pre", "post")}


class _Unbuilt(fsdp.FullyShardedDataParallel):
    """Gives FSDP1's class and static methods, which work on any sharded model. Its constructor never runs."""

    named_parameters, named_buffers = nn.Module.named_parameters, nn.Module.named_buffers  # no prefix to remove

    def __init__(self) -> None:
        nn.Module.__init__(self)

    def register_comm_hook(self, state: object, hook: object) -> NoReturn:
        raise ShardingError("register_comm_hook has no equivalent here. Narrow --fsdp.gradient-reduction-datatype.")


class FullyShardedDataParallelWrapper(ShardedModel, _Unbuilt):  # type: ignore[misc]
    """Reads the `--fsdp.*` flags from `opts`. The units come from the model's `get_fsdp_wrap_policy()`."""

    def __init__(self, opts: argparse.Namespace, model: nn.Module, **options: Any) -> None:
        vars(model)[FOLLOWS_FSDP] = True
        super().__init__(model, ShardConfig.from_args(opts, **{"parameters": "local", **options}))
        patch_optimizer_methods()
        config, topology = self._sharded.config, self._sharded.topology
        arguments = {
            "sharding_strategy": ShardingStrategy[STRATEGY_NAMES[self.plan.strategy]],
            "backward_prefetch": FSDP_BACKWARD_PREFETCH.get(config.prefetch or ""),
            "forward_prefetch": False,
            "limit_all_gathers": config.limit_all_gathers,
            "mixed_precision": fsdp.MixedPrecision(config.param_dtype, config.reduce_dtype, config.buffer_dtype),
            "cpu_offload": fsdp.CPUOffload(config.offload),
            "use_orig_params": True,
        }
        attributes = fsdp1_attributes(arguments, topology.everyone.group, topology.device, list(model.parameters()))
        vars(self).update(attributes, _is_root=True, _fsdp_wrapped_module=self.module)

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        # CoreNet asks every registered class, and a subclass must not add the flags again.
        return ShardConfig.add_arguments(parser) if cls is FullyShardedDataParallelWrapper else parser

    def state_dict(self, *args: Any, rank0_only: bool = False, **kwargs: Any) -> Any:
        """Whole, unless `state_dict_type` has chosen otherwise. Call it on all ranks."""
        form = Form.FIRST_RANK if rank0_only else form_for(self._state_dict_type, self._state_dict_config)
        with in_form([self._sharded], form):
            return super().state_dict(*args, rank0_only=form is Form.FIRST_RANK, **kwargs)


def get_fsdp_model_optimizer_state_dict_on_rank0(
    model: ShardedModel, optimizer: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both states, whole and by name, on rank 0's CPU. Call it on all ranks; the others get empty dicts."""
    optimizer_state = whole_named_state(
        sharded_state_of(model), optimizer, "get_fsdp_model_optimizer_state_dict_on_rank0()"
    )
    return model.state_dict(rank0_only=True), optimizer_state or {}


def load_fsdp_model_optimizer_state_dict(
    model: ShardedModel, optimizer: Any, model_state: Mapping[str, Any], optimizer_state: Mapping[str, Any]
) -> None:
    """Loads what the function above gave. Call it on all ranks; only rank 0 needs the states."""
    with sharded_state_of(model).topology.roll_call.sharing_errors("load_fsdp_model_optimizer_state_dict()"):
        by_key(optimizer)
    own = state_to_load(model, groups_in(optimizer), optimizer_state, is_on_first_only=True)
    model.load_state_dict(model_state)
    optimizer.load_state_dict(own)
