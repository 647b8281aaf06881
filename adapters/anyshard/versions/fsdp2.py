"""Where FSDP2 lives, and its private names."""

from __future__ import annotations

import functools
import importlib
import inspect
import types
import weakref
from typing import Any, Callable

import torch

from anyshard.versions import gloo
from anyshard.versions.release import NEWEST_KNOWN, TORCH, private
from anyshard.versions.storages import storage_of

PACKAGE = "torch.distributed.fsdp._fully_shard" if TORCH >= (2, 6) else "torch.distributed._composable.fsdp"
PUBLIC = "torch.distributed.fsdp" if TORCH >= (2, 6) else PACKAGE
DTENSORS = "torch.distributed.tensor" if TORCH >= (2, 5) else "torch.distributed._tensor"


def why_missing() -> str | None:
    return f"FSDP2 needs torch 2.4 or later, and this is {torch.__version__}" if TORCH < (2, 4) else None


def is_stable() -> bool:
    """Before it moved to a public module, torch called FSDP2 a prototype."""
    return TORCH >= (2, 6)


def api() -> Any:
    return importlib.import_module(PUBLIC)


@functools.cache
def keeps_root_gathered() -> bool:
    """Whatever `reshard_after_forward` it is given. Those releases have no default of None to tell apart from True."""
    return inspect.signature(api().fully_shard).parameters["reshard_after_forward"].default is True


def dtensors() -> Any:
    return importlib.import_module(DTENSORS)


def norm_partial(order: float) -> Any:
    """The placement of a norm of which each rank has that of its own part."""
    return private(dtensors(), "_ops._math_ops._NormPartial", "ops.math_ops._NormPartial")(norm_type=order)


def mesh_of(group: Any, device: torch.device) -> Any:
    return private("torch.distributed.device_mesh", "DeviceMesh.from_group")(group, device.type)


def mesh_info(mesh: Any) -> Any:
    """torch's own description of a mesh that `fully_shard` has been given."""
    common = f"{PACKAGE}._fsdp_common"
    if mesh.ndim == 1:
        return private(common, "FSDPMeshInfo")(mesh, shard_mesh_dim=0)
    return private(common, "HSDPMeshInfo")(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)


def state_module() -> Any:
    return importlib.import_module(f"{PACKAGE}._fsdp_state")


def finished_handle(name: str) -> Any:
    """One of that class if the release has it, with nothing to wait for."""
    cls = getattr(api(), name, None) if is_stable() else None
    return types.SimpleNamespace(wait=lambda: None) if cls is None else cls()


def communication_context(module: Any) -> Any:
    """The object that owns a root's streams."""
    return private(private(module, "_get_fsdp_state")(), "_comm_ctx")


def backward_hooks(module: Any) -> Callable[[], None] | None:
    """Runs what backward would run once the root's parameters have their gradients. New releases need a real one."""
    if TORCH >= (2, 15):
        return None
    state, group = private(module, "_get_fsdp_state")(), parameter_group(module)
    # Each call of these two would build a new guard against torch.compile, which is paused while we reduce.
    group.post_backward = functools.partial(inspect.unwrap(private(type(group), "post_backward")), weakref.proxy(group))
    return functools.partial(inspect.unwrap(private(type(state), "_root_post_backward_final_callback")), state)


def parameter_group(module: Any) -> Any:
    group = private(private(module, "_get_fsdp_state")(), "_fsdp_param_groups", "_fsdp_param_group")
    return group[0] if isinstance(group, list) else group


def skip_wait_for_offload(module: Any) -> None:
    """At the end of each backward the host would wait for the gradient's copy. We wait once, for all units."""
    for parameter in private(parameter_group(module), "fsdp_params"):
        parameter.__class__ = _without_offload_event(type(parameter))  # type: ignore[arg-type]


@functools.cache
def _without_offload_event(cls: type) -> type:
    return type(cls.__name__, (cls,), {"grad_offload_event": property(lambda _: None, lambda _, event: None)})


class _GatherInPlace:
    def __init__(self, whole: torch.Tensor) -> None:
        self._whole, self._storage = whole.data, storage_of(whole)

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if not self._storage.nbytes():  # or it would move
            self._storage.resize_(self._whole.nbytes)
        return self._whole

    __call__ = staticmethod(gloo.all_gather)


def gather_in_place(module: Any, whole: torch.Tensor) -> bool:
    """With one flat parameter, the all-gather can fill it directly. The CPU then skips FSDP2's copy onto itself."""
    # Only where that copy is known to be skipped: a real one could overwrite what arrives meanwhile.
    is_possible = hasattr(module, "set_custom_all_gather") and TORCH <= NEWEST_KNOWN
    if is_possible:
        module.set_custom_all_gather(_GatherInPlace(whole))
    return is_possible
