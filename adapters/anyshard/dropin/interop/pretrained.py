"""`save_pretrained` and the merging of adapters, which expect one process with the plain model."""

from __future__ import annotations

import os
from typing import Any, Callable

from torch import nn

from anyshard.errors import ShardingError
from anyshard.plan.names import drop_wrappers
from anyshard.state import ShardedParam, ShardedState, skeleton_of, whole_copy

_CALL = "save_pretrained()"
#: peft's methods that add an adapter to the weights, or take it out again.
MERGING = ("merge_adapter", "unmerge_adapter", "merge_and_unload")


def save_pretrained(sharded: ShardedState, *args: Any, **kwargs: Any) -> None:
    """The first rank runs the model's own method on a plain copy. When this returns, the folder is complete."""
    topology = sharded.topology
    sharded.require_all(_CALL)
    topology.roll_call.barrier(_CALL)
    sharded.settle()
    twin: Any = skeleton_of(sharded.root)
    wholes: dict[Any, Any] = {}
    converts = kwargs.get("path_initial_model_for_weight_conversion")  # for which peft computes with the frozen weights
    saves_all = converts or not _has_adapters(sharded.root)
    for weight in sharded.packed_weights if saves_all else ():
        copy = whole_copy(weight, device="cpu")
        if topology.everyone.rank == 0:
            wholes[weight] = copy
    for param in sharded.params if saves_all else _saved_weights(sharded):
        whole = param.gather()
        if topology.everyone.rank == 0:
            wholes[twin.get_parameter(param.name)] = nn.Parameter(whole.cpu(), param.local.requires_grad)
    for prefix, module in twin.named_modules():
        module._parameters.update(
            {name: wholes[blank] for name, blank in module._parameters.items() if blank in wholes}
        )
        for name, buffer in module._buffers.items():
            if dtype := sharded.buffer_dtypes.get(f"{prefix}.{name}".lstrip(".")):
                module._buffers[name] = buffer.to(dtype)
    twin = drop_wrappers(twin)
    with topology.roll_call.sharing_errors(_CALL):
        if topology.everyone.ranks[0] != 0 and hasattr(twin, "should_save_on_this_rank"):
            vars(twin)["should_save_on_this_rank"] = bool  # transformers would leave it to the job's rank 0
        if topology.everyone.rank == 0:
            _refuse_file(*args, **kwargs)
            twin.save_pretrained(*args, **kwargs)


def merge(sharded: ShardedState, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In the dtype that the weights are stored in."""
    with sharded.view.editing(f"{method.__name__}()"):
        return method(*args, **kwargs)


def _refuse_file(save_directory: Any, *args: Any, **kwargs: Any) -> None:
    """transformers only logs this, and saves nothing."""
    if os.path.isfile(save_directory):
        raise ShardingError(f"{os.fspath(save_directory)!r} is a file. Pass a folder to save_pretrained().")


def _has_adapters(root: nn.Module) -> bool:
    return isinstance(getattr(root, "peft_config", None), dict) and hasattr(root, "get_base_model")


def _saved_weights(sharded: ShardedState) -> list[ShardedParam]:
    """peft saves the adapters, and at most the biases and embeddings of the frozen model, so its matrices can stay."""
    root: Any = sharded.root
    adapters = root.peft_config
    layers = [getattr(root, name, lambda: None)() for name in ("get_input_embeddings", "get_output_embeddings")]
    embeddings = {parameter for layer in layers if layer is not None for parameter in layer.parameters()}
    return [
        param
        for param in sharded.params
        if param.local.requires_grad
        or param.shown in embeddings
        or len(param.shape) < 2
        or not adapters.keys().isdisjoint(param.name.split("."))
    ]
