"""Builds the model without memory for its weights, shards it, and lets each rank read its own ranges."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
import warnings
from collections.abc import Container, Mapping
from typing import Any, Callable

import torch
import transformers
from torch import nn

from anyshard.config import ShardConfig
from anyshard.dropin.hollow import hollow
from anyshard.dropin.transformers import diffusion, quantising
from anyshard.dropin.transformers.hooks import refuse_overrides, run_post_hooks, with_post_hooks
from anyshard.dropin.transformers.preparing import ReadingOnUse
from anyshard.dropin.transformers.stored import by_model_name, open_weights
from anyshard.errors import ShardingError, did_you_mean, some_of
from anyshard.formats.contents import StoredTensor
from anyshard.formats.equality import same_bits
from anyshard.model import ShardedModel
from anyshard.plan.meta import parameters_on_meta
from anyshard.plan.packed import stored_tensor
from anyshard.ranks import topology
from anyshard.ranks.launch import find_device
from anyshard.state import param_behind, param_of, sharded_state_of

_CALL = "from_pretrained()"
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "subfolder", "force_download")
_SHARD_OPTIONS = [field.name for field in dataclasses.fields(ShardConfig)]

_Sources = dict[nn.Parameter, StoredTensor]


def from_pretrained(
    name: str | os.PathLike[str],
    model_class: Any = None,
    *,
    dtype: torch.dtype | str = torch.float32,
    prepare: Callable[[Any], nn.Module] | None = None,
    quantization_config: Any = None,
    **options: Any,
) -> ShardedModel:
    """Load a model of transformers or diffusers, in evaluation mode, with no rank holding all of it.

    Call it on all ranks.
    `model_class` defaults to the class that was saved. `dtype` is that of the stored weights. `prepare` gets the
    model before it is sharded, and returns it, as to add adapters. `quantization_config` is transformers', for
    bitsandbytes or torchao. `options` are those of `ShardConfig`, of the hub, and of the model's configuration.
    """
    config = ShardConfig(**{key: options.pop(key) for key in _SHARD_OPTIONS if key in options})
    team = topology.find_team(config)
    roll_call = topology.roll_call_of(team, config)
    checksums: dict[str, str | None] | None = None
    with roll_call.sharing_errors(_CALL):
        if config.init is not None:
            raise ShardingError("from_pretrained() fills the model itself. Drop init.")
        name, hub = os.path.expanduser(name), {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
        if (dtype := options.pop("torch_dtype", dtype)) == "auto":  # transformers' older name for it
            raise ShardingError("dtype='auto' is not supported. Name the dtype to hold and train the weights in.")
        stored_as: Any = ShardConfig(param_dtype=dtype).param_dtype
        if (saved := diffusion.saved_config(name, hub)) is None:
            module = _build(name, model_class, stored_as, hub, options)
            refuse_overrides(module, "transformers")
            device = find_device(config, team.group, module)
            quantiser = quantising.find_quantiser(module.config, quantization_config, device)
            if quantiser is None:
                stored = by_model_name(module, open_weights(name, hub))
                sources, hooked = _match(name, module, stored), with_post_hooks(module, stored)
            else:
                work = quantising.Quantising(quantiser, module, open_weights(name, hub), stored_as, device)
                sources, hooked = _match(name, module, work.rest, later=work.recipes), []
                sources, checksums = sources | work.quantise_all(), work.checksums
        elif quantization_config is not None or "quantization_config" in saved:
            raise ShardingError(
                "from_pretrained() does not quantise models of diffusers. Load it with its own from_pretrained, and "
                "pass the result to ShardedModel."
            )
        else:
            module = diffusion.build(name, saved, model_class, stored_as, options)
            refuse_overrides(module, "diffusers")
            sources, hooked = _match(name, module, diffusion.open_by_model_name(name, module, hub)), []
        if prepare is not None:
            module, sources = _prepared(prepare, module, sources)
    if checksums is not None:
        quantising.require_same_payloads(roll_call, _CALL, checksums)
    model = ShardedModel(module, config)
    with roll_call.sharing_errors(_CALL), torch.no_grad():
        for parameter, source in sources.items():
            param = param_behind(stored_tensor(parameter)) or param_of(parameter)
            param.shard.copy_(param.split.read(source.read))
    run_post_hooks(sharded_state_of(model), hooked, _CALL)
    return model.train(False)


def _build(name: str, model_class: Any, dtype: Any, hub: Mapping[str, Any], settings: dict[str, Any]) -> Any:
    if settings.pop("trust_remote_code", False):
        raise ShardingError("from_pretrained() runs no remote code. Load the model yourself, and wrap it.")
    building = {key: settings.pop(key) for key in ("attn_implementation",) if key in settings}
    config, unused = transformers.AutoConfig.from_pretrained(
        name, return_unused_kwargs=True, trust_remote_code=False, **hub, **settings
    )
    for key in settings.keys() & unused.keys():
        hint = did_you_mean(key, [*_SHARD_OPTIONS, *_HUB_OPTIONS, "dtype", *vars(config)])
        raise ShardingError(f"{key!r} is no option of anyshard, of the hub or of {type(config).__name__}.{hint}")
    saved_class = (config.architectures or ["AutoModel"])[0]
    model_class = model_class or getattr(transformers, saved_class, None)
    if model_class is None:
        raise ShardingError(f"{name!r} was saved as {saved_class}, which transformers lacks. Pass model_class.")
    building["dtype" if "dtype" in vars(config) else "torch_dtype"] = dtype  # renamed in transformers 4.56
    with parameters_on_meta():  # buffers stay real: rotary tables and the like are computed, and in no checkpoint
        model = (getattr(model_class, "from_config", None) or model_class._from_config)(config, **building)
    if model.can_generate():
        with contextlib.suppress(OSError):  # a model need not have the file
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    return model


@torch.no_grad()
def _match(name: str, model: Any, stored: Mapping[str, StoredTensor], later: Container[str] = ()) -> _Sources:
    """Loads the buffers, makes stored parameters hollow, and initialises the others but for those that come `later`."""
    state = model.state_dict(keep_vars=True)
    found: dict[torch.Tensor, StoredTensor] = {}
    for key in (key for key in state if key in stored):
        owner, _, last = key.rpartition(".")
        if last == "_extra_state":
            model.get_submodule(owner).set_extra_state(stored[key].whole())
            continue
        if stored[key].shape != tuple(state[key].shape):
            raise ShardingError(
                f"{key!r} has shape {stored[key].shape} in {name!r}, and {tuple(state[key].shape)} in the model. Drop "
                "the option that changes it, and replace that layer in `prepare`."
            )
        first = found.setdefault(state[key], stored[key])
        if first is not stored[key] and not same_bits(first, stored[key]):
            raise ShardingError(f"The model ties {key!r}, which {name!r} has apart. Pass tie_word_embeddings=False.")
    new = [key for key, parameter in model.named_parameters() if parameter not in found and key not in later]
    _report(name, model, new, [key for key in stored if key not in state])
    twins = {p: nn.Parameter(hollow(p.shape, p.dtype, "cpu"), p.requires_grad) for p in found if p.is_meta}
    twins |= {p: nn.Parameter(torch.full_like(p, math.nan, device="cpu"), p.requires_grad) for p in map(state.get, new)}
    for is_stored in (False, True):  # new ones first: initialisers must find the stored ones still on the meta device
        for module in model.modules():
            own = module._parameters
            own.update({key: twins[p] for key, p in own.items() if p in twins and (p in found) == is_stored})
        if new and not is_stored:
            _initialise(model, name, new)
    for tensor, source in found.items():
        if not tensor.is_meta:
            tensor.copy_(source.whole())
    return {twins[tensor]: source for tensor, source in found.items() if tensor.is_meta}


def _initialise(model: Any, name: str, new: list[str]) -> None:
    def visit(module: nn.Module, owner: Any) -> None:
        owner = module if isinstance(module, transformers.PreTrainedModel) else owner
        for child in module.children():
            visit(child, owner)
        if any(not parameter.is_meta for parameter in module.parameters()):
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]
            getattr(owner, "_init_weights", repr)(module)

    visit(model, model)
    if unset := [key for key in new if model.get_parameter(key).isnan().any()]:
        raise ShardingError(f"{name!r} lacks {some_of(unset)}, and the model has no initialiser for them.")


def _report(name: str, model: Any, new: list[str], unused: list[str]) -> None:
    base = {id(parameter) for parameter in getattr(model, "base_model", model).parameters()}
    lost = [key for key in new if id(model.get_parameter(key)) in base and "pooler" not in key.split(".")]
    for pattern in getattr(model, "_keys_to_ignore_on_load_missing", None) or ():
        lost = [key for key in lost if not re.search(pattern, key)]
    if lost and unused:
        raise ShardingError(
            f"{name!r} lacks {some_of(lost)}, and has {some_of(unused)}, which {type(model).__name__} lacks. Pass the "
            "model_class that fits it."
        )
    if new:
        warnings.warn(f"anyshard: {name!r} lacks {some_of(new)}, so these are newly initialised.", stacklevel=5)


def _prepared(prepare: Callable[[Any], Any], module: Any, sources: _Sources) -> tuple[nn.Module, _Sources]:
    """With the sources of the parameters that are still hollow."""
    with (reading := ReadingOnUse(sources)):
        module = prepare(module)
    if not isinstance(module, nn.Module):
        raise ShardingError(f"prepare returned {module!r}. Make it return the model.")
    found = {parameter: reading.source_of(parameter) for parameter in module.parameters()}
    for key, parameter in module.named_parameters():
        if found[parameter] is None and type(parameter) is nn.Parameter and parameter.isnan().any():
            raise ShardingError(
                f"prepare made {key!r} from a stored weight's memory, which has no values yet. Use torch's functions, "
                "or load the model with its own from_pretrained, and pass the result to ShardedModel."
            )
    return module, {parameter: source for parameter, source in found.items() if source is not None}
