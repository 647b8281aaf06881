"""The names that tie code to a backend, and what anyshard has for each."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

DROP_IN = "anyshard.dropin.fairscale"
DROP_IN_NAMES = {
    *("FullyShardedDataParallel", "TrainingState", "ShardedGradScaler", "checkpoint_wrapper"),
    *("enable_wrap", "wrap", "auto_wrap", "auto_wrap_bn", "default_auto_wrap_policy", "config_auto_wrap_policy"),
}
#: By backend, the module that `--fix` points names at, and those names. The rest of torch's serve its drop-ins too.
MOVES = {
    "fairscale": (DROP_IN, DROP_IN_NAMES),
    "fsdp1": ("anyshard.dropin.fsdp1", {"FullyShardedDataParallel"}),
    "fsdp2": ("anyshard.dropin.fsdp2", {"fully_shard", "register_fsdp_forward_method"}),
}
#: Code bases with a module of their own that a drop-in replaces.
CLIENTS = ("dinov2", "corenet")
#: Code also uses these without FullyShardedDataParallel, and then they tie it to no backend.
COMPANIONS = {"ShardedGradScaler", "checkpoint_wrapper", "is_checkpointing", "is_recomputing", "disable_checkpointing"}
#: Paths into these are never looked up in the code base.
LIBRARIES = {"torch", "fairscale", "mmcv", "mmengine", "anyshard"}
TITLES = {"fairscale": "fairscale", "fsdp1": "FSDP1", "fsdp2": "FSDP2", "ddp": "DDP"}

_NOT_SERVED = ("fully_shard", "FlatParameter", "_reshard", "DataParallelMeshDims")
_SHARDING = {"FullyShardedDataParallel", "MMFullyShardedDataParallel", "enable_wrap", "auto_wrap", "wrap"}
_SHARDING |= {"fully_shard", "FSDPModule"}
#: Code that shards with anyshard itself counts as one of these two backends, by its kind of parameters.
OURS_GLOBAL, OURS_LOCAL = "anyshard", "anyshard with local parameters"
#: Our own names that shard, by the kind that they give unless told otherwise.
_OURS = {
    **dict.fromkeys(("ShardedModel", "shard", "from_pretrained", "MMShardedModel", "FSDP2Wrapper"), OURS_GLOBAL),
    **dict.fromkeys(("FullyShardedDataParallel", "enable_wrap"), OURS_LOCAL),
    **dict.fromkeys(("get_fsdp_wrapper", "FullyShardedDataParallelWrapper"), OURS_LOCAL),
}


def _each(equivalents: dict[str, str]) -> dict[str, str]:
    return {name: equivalent for names, equivalent in equivalents.items() for name in names.split()}


_SAVE = "model.save(path, optimizer=optimizer)"
_LOAD = "model.load(path, optimizer=optimizer)"
_INSTALL = f"served under `anyshard run` or {DROP_IN}.install()"
STAYS = "the same with the drop-in; "
_OTHER_DEVICES = "none: anyshard is for CUDA and the CPU"
_OPENMMLAB = "anyshard.dropin.{}.MMShardedModel, or the unedited script under `anyshard run`"

#: Methods and attributes of a wrapped model, whose names are unusual enough to be recognised on any object.
MEMBERS = {
    "fairscale": _each(
        {
            "summon_full_params": "the same on the drop-in; model.gathered(writeback=True)",
            "local_state_dict local_metadata_dict gather_full_optim_state_dict": f"the same on the drop-in; {_SAVE}",
            "load_local_state_dict get_shard_from_optim_state_dict": f"the same on the drop-in; {_LOAD}",
            "consolidate_shard_weights": "the same on the drop-in; `anyshard convert`",
        }
    ),
    "fsdp1": _each(
        {
            "summon_full_params": "model.gathered(writeback=True)",
            "state_dict_type set_state_dict_type": f"model.state_dict(rank0_only=...), or {_SAVE}",
            "optim_state_dict full_optim_state_dict sharded_optim_state_dict": _SAVE,
            "optim_state_dict_to_load scatter_full_optim_state_dict shard_full_optim_state_dict": _LOAD,
            "flatten_sharded_optim_state_dict rekey_optim_state_dict": _LOAD,
            "fsdp_modules": "model.plan.units",
        }
    ),
    "fsdp2": _each(
        {
            "set_requires_gradient_sync": "model.no_sync()",
            "unshard": "model.gathered()",
            "reshard": "model.reshard()",
            "set_reduce_scatter_unused_params": "the option find_unused_parameters",
            "set_modules_to_backward_prefetch set_modules_to_forward_prefetch": "the option prefetch",
            "set_reshard_after_forward": "the options strategy and reshard_root",
        }
    ),
}
_EQUIVALENTS = {
    "fairscale": {
        **{name: f"{DROP_IN}.{name}" for name in DROP_IN_NAMES},
        **_each({"get_fsdp_instances ProcessGroupName": _INSTALL}),
        **_each({"FlattenParamsWrapper FlatParameter": f"for isinstance only, {_INSTALL}"}),
        **_each({"is_checkpointing is_recomputing": "torch.is_grad_enabled(), which is false in the first run"}),
        **_each({"no_pre_load_state_dict_hook disable_checkpointing": "none"}),
    },
    "fsdp1": _each(
        {
            "FullyShardedDataParallel": "anyshard.dropin.fsdp1.FullyShardedDataParallel",
            "fully_shard": "anyshard.ShardedModel(module, units=...)",
            "ShardingStrategy": 'the option strategy: "full", "grad_op", "hybrid" or "none"',
            "MixedPrecision": "the options param_dtype, reduce_dtype, buffer_dtype and cast_inputs",
            "CPUOffload": "the option offload",
            "BackwardPrefetch": 'the option prefetch: "pre" or "post"',
            "transformer_auto_wrap_policy lambda_auto_wrap_policy always_wrap_policy": "the option units",
            "ModuleWrapPolicy CustomPolicy ParamExecOrderWrapPolicy enable_wrap wrap": "the option units",
            "size_based_auto_wrap_policy": "the option min_params",
            "ShardedGradScaler": "model.grad_scaler()",
            "StateDictType StateDictConfig StateDictSettings": MEMBERS["fsdp1"]["state_dict_type"],
            "FullStateDictConfig": "model.state_dict(rank0_only=...)",
            "ShardedStateDictConfig LocalStateDictConfig OptimStateDictConfig OptimStateKeyType": _SAVE,
            "FullOptimStateDictConfig ShardedOptimStateDictConfig LocalOptimStateDictConfig": _SAVE,
            "FlatParameter": "none is needed: model.parameters() keeps the plain model's names",
            "_reshard": "model.reshard()",
        }
    ),
    "fsdp2": _each(
        {
            "fully_shard": "anyshard.dropin.fsdp2.fully_shard",
            "FSDPModule": "anyshard.ShardedModel",
            "MixedPrecisionPolicy": "the options param_dtype, reduce_dtype and cast_inputs",
            "OffloadPolicy CPUOffloadPolicy": "the option offload",
            "register_fsdp_forward_method": "anyshard.dropin.fsdp2.register_fsdp_forward_method",
            "DataParallelMeshDims": 'the option mesh, with one axis such as mesh["dp"]',
            "UnshardHandle": "model.gathered()",
        }
    ),
    "ddp": {"DistributedDataParallel": "anyshard.dropin.ddp.DistributedDataParallel, which shards"},
    "dinov2": {
        name: f"anyshard.dropin.dinov2.{name}"
        for name in (
            *("FSDPCheckpointer", "ShardedGradScaler", "free_if_fsdp", "get_fsdp_modules", "get_fsdp_wrapper"),
            *("is_fsdp", "is_sharded_fsdp", "rankstr", "reshard_fsdp_model"),
        )
    },
    "corenet": {
        name: f"anyshard.dropin.corenet.{name}"
        for name in ("FullyShardedDataParallelWrapper", "get_fsdp_model_optimizer_state_dict_on_rank0")
    },
    "mmcv": _each(
        {
            "MMDistributedDataParallel": _OPENMMLAB.format("mmcv"),
            "MMDataParallel": "it can stay for one process; anyshard.dropin.mmcv.MMShardedModel on several",
            "MLUDataParallel MPSDataParallel NPUDataParallel MLUDistributedDataParallel": _OTHER_DEVICES,
            "NPUDistributedDataParallel": _OTHER_DEVICES,
        }
    ),
    "mmengine": _each(
        {
            "MMDistributedDataParallel MMSeparateDistributedDataParallel": _OPENMMLAB.format("mmengine"),
            "MMFullyShardedDataParallel": "anyshard.dropin.mmengine.MMShardedModel",
        }
    ),
    "anyshard": dict.fromkeys(_OURS, ""),
}

_FSDP2_MODULES = r"(_composable\.fsdp|fsdp\._fully_shard)(\._fsdp_\w+|\._?fully_shard(?=\.(?!state\b)))?"
_FSDP1_MODULES = r"fully_sharded_data_parallel|wrap|api|sharded_grad_scaler|_?flat_param|flatten_params_wrapper"
_FSDP1_MODULES += r"|utils|_\w*(utils|extensions|trace)|_fully_shard"
_FAIRSCALE_MODULES = r"data_parallel\.fully_sharded_data_parallel|wrap\.auto_wrap|misc\.flatten_params_wrapper"
_FAIRSCALE_MODULES += r"|(checkpoint|misc)\.checkpoint_activations"
#: The first that fits decides. Each has a backend, a pattern of modules, and whether all names in those count.
_HOMES = [
    (backend, re.compile(rf"(?:{modules})\.(?P<name>\w+)\.?(?P<member>\w*)"), takes_any_name)
    for backend, modules, takes_any_name in (
        ("fairscale", rf"fairscale\.nn\.({_FAIRSCALE_MODULES})", True),
        ("fairscale", r"fairscale\.nn(\.data_parallel|\.wrap|\.checkpoint|\.misc)?", False),
        ("fairscale", r"fairscale\.(optim\.grad_scaler|(internal|utils)\.parallel)", False),
        ("fsdp2", rf"torch\.distributed\.{_FSDP2_MODULES}", True),
        ("fsdp2", r"torch\.distributed\.fsdp", False),
        ("fsdp1", rf"torch\.distributed\.fsdp\.({_FSDP1_MODULES})", True),
        ("fsdp1", r"torch\.distributed\.(fsdp|_composable)", False),
        ("fsdp2", rf"torch\.distributed\.fsdp(?!\.({_FSDP1_MODULES})\b)", True),  # FSDP1 gets no new names
        ("mmcv", r"mmcv\.(parallel|device\.\w+)(\.distributed(_deprecated)?|\.data_parallel)?", False),
        ("mmengine", r"mmengine\.model(\.wrappers(\.\w*distributed)?)?", False),
        ("ddp", r"torch\.nn\.parallel(\.distributed)?", False),
        ("dinov2", r"dinov2\.fsdp", False),
        ("corenet", r"corenet\.modeling\.models\.fsdp_wrapper", False),
        ("anyshard", r"anyshard(\.dropin\.(fairscale|fsdp1|dinov2|corenet|transformers|mmcv|mmengine))?", False),
    )
]

#: Arguments that the drop-ins refuse, with the repair.
REFUSED_ARGUMENTS = {
    "fairscale": {
        "no_broadcast_optim_state": "keep parameters that differ between ranks outside the model",
        "force_input_to_fp32": "call .float() on the inputs in that module's forward",
        "single_rank_pg": "drop it",
    },
    "ddp": {"mixed_precision": "use autocast, or the option param_dtype"},
    "fsdp1": _each({"keep_low_precision_grads _module_classes_to_ignore": "drop it"}),
    "fsdp2": _each(
        {
            "dp_mesh_dims": "pass the data-parallel axis as mesh",
            "param_dtype_override_fn": "cast in the module's forward",
        }
    ),
}


class Symbol(NamedTuple):
    backend: str
    name: str
    #: What is read from it, as in `StateDictType.FULL_STATE_DICT`.
    member: str
    #: How many parts of the dotted path come after the name.
    tail: int

    @property
    def shards(self) -> str | None:
        """The backend that code which mentions this shards with."""
        if self.backend == "anyshard":
            return _OURS[self.name]
        return self.backend.replace("mmengine", "fsdp1") if self.name in _SHARDING else None

    @property
    def is_listed(self) -> bool:
        return self.name in _EQUIVALENTS[self.backend]

    @property
    def moves(self) -> bool:
        return self.backend in MOVES and self.name in MOVES[self.backend][1]

    @property
    def stays(self) -> bool:
        """Whether it is one of torch's names that work with its drop-ins as they are."""
        is_agreed = self.is_listed and self.name not in _NOT_SERVED
        return self.backend in ("fsdp1", "fsdp2") and is_agreed and not self.moves

    @property
    def equivalent(self) -> str:
        return member_equivalent(self.backend, self.member) or (
            STAYS * self.stays + _EQUIVALENTS[self.backend].get(self.name, "none")
        )


def member_equivalent(backend: str, member: str) -> str | None:
    equivalent = MEMBERS.get(backend, {}).get(member)
    return equivalent and STAYS * (backend != "fairscale") + equivalent


@functools.cache
def symbol_at(path: str) -> Symbol | None:
    for backend, pattern, takes_any_name in _HOMES:
        if (found := pattern.match(path)) and (takes_any_name or found["name"] in _EQUIVALENTS[backend]):
            return Symbol(backend, found["name"], found["member"], path.count(".", found.end("name")))
    return None


def may_matter(text: str) -> bool:
    """False only for a file that cannot import any of these names from its library."""
    if any(word in text for word in ("fairscale", "ShardedModel", "anyshard", "dinov2.fsdp", ".fsdp_wrapper")):
        return True
    if ("fsdp" in text or "_composable" in text) and _reaches_into_torch(text):
        return True
    return "DataParallel" in text and bool(re.search(r"(MM|MLU|MPS|NPU)\w*DataParallel|DistributedDataParallel", text))


def _reaches_into_torch(text: str) -> bool:
    """Many files have an option or a module of their own that is called fsdp."""
    aliases = re.findall(r"distributed +as +(\w+)", text) + re.findall(r"\b(\w+) *= *\w+\.distributed\b", text)
    chain = rf"(\w\.distributed|(?<![\w.])({'|'.join(['distributed', *aliases])}))\."
    imported = r"torch\.distributed +import *(\([^)]*|(.|\\\r?\n)*)\b"
    return any(re.search(rf"{start}(fsdp|_composable)\b", text) for start in (chain, imported))
