"""Process groups and device meshes."""

from __future__ import annotations

import contextlib
import datetime
import importlib.util
import inspect
import os
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from anyshard.errors import ShardingError
from anyshard.patching import Patches
from anyshard.versions import nccl
from anyshard.versions.release import TORCH, private

# gloo's connections, then ncclRemoteError, and what torch says of a collective that its watchdog has ended.
_LOST_PEER = re.compile(
    r"gloo.transport|pair closure|ncclRemoteError|remote process exited|communicator was aborted|before timing out"
)
_GPU = torch.device("cuda")
#: For each job, the groups that `of_ranks` has made.
_MADE: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


def default_store() -> Any:
    return private("torch.distributed.distributed_c10d", "_get_default_store")()


def global_ranks(group: Any) -> tuple[int, ...]:
    if group is dist.group.WORLD:
        return tuple(range(dist.get_world_size()))
    return tuple(dist.distributed_c10d.get_global_rank(group, rank) for rank in range(group.size()))


def group_of_mesh(mesh: Any, axis: int = 0) -> Any:
    group = private(mesh, "get_group", "get_dim_groups")(axis)
    return group[0] if isinstance(group, list) else group


def backend_names(group: Any) -> dict[str, str]:
    """By the type of device, for those that the group takes."""
    name = str(dist.get_backend(group))
    if name == "nccl":  # torch 2.0 lists it for the CPU too
        return {"cuda": name}
    if TORCH < (2, 0):
        return {"cpu": name, "cuda": name}
    pairs = (each.split(":") for each in dist.distributed_c10d._world.pg_backend_config[group].split(","))
    return dict(pairs)


def timeout_of(group: Any, device: torch.device | None = None) -> datetime.timedelta:
    """How long the group's collectives wait: on `device`, or else on the least patient one."""
    backends = [_unwrapped(group)]
    if TORCH >= (2, 0):
        kinds = getattr(group, "_device_types", None) or [torch.device("cpu"), torch.device("cuda")]
        backends = [_backend_of(group, kind) for kind in kinds if device is None or kind.type == device.type]
    found = [getattr(getattr(backend, "options", None), "_timeout", None) for backend in backends]
    return min(filter(None, found), default=dist.default_pg_timeout)  # type: ignore[attr-defined, no-any-return]


def _backend_of(group: Any, device: torch.device) -> Any:
    try:
        return _unwrapped(group._get_backend(device))
    except RuntimeError:
        return None


def _unwrapped(backend: Any) -> Any:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around it, which passes on little but the collectives."""
    return getattr(backend, "wrapped_pg", backend)


def _all_groups() -> Any:
    c10d: Any = dist.distributed_c10d
    return c10d._world.pg_map if hasattr(c10d, "_world") else c10d._pg_map


def is_alive(group: Any) -> bool:
    """False after `destroy_process_group()`."""
    return group in _all_groups()


def is_gloo(group: Any) -> bool:
    return is_alive(group) and backend_names(group).get("cpu") == "gloo" and group.size() > 1


def hang_up(others: Iterable[Any]) -> None:
    """Close gloo's connections as an exit would, so that ranks that wait in a collective get an error."""
    for group in {*filter(is_gloo, list(_all_groups())), *others}:
        close_connections(group)


def close_connections(group: Any) -> None:
    with contextlib.suppress(RuntimeError):  # a receive that times out does that
        nothing = torch.empty(1, device="cpu")
        group.recv([nothing], (group.rank() + 1) % group.size(), 0x7FFFFFFF).wait(datetime.timedelta(milliseconds=1))


def interrupt(groups: Sequence[Any]) -> None:
    """End every wait on these groups, for good. NCCL's can be ended from torch 2.6 on."""
    on_gpu: list[Any] = []
    for group in groups:
        if not is_alive(group):
            continue
        names = backend_names(group)
        if names.get("cpu") == "gloo":
            close_connections(group)
        if "nccl" in names.get("cuda", "") and nccl.CAN_ABORT:
            on_gpu.append(_backend_of(group, _GPU))
    if on_gpu:
        nccl.abort(on_gpu)


def counts_collectives(group: Any) -> bool:
    """Before torch 2.4, NCCL's count includes sends, which differ between ranks."""
    name = str(dist.get_backend(group))
    return name == "gloo" or ("nccl" in name and TORCH >= (2, 4))


def collectives_started(group: Any) -> int:
    # On torch 2.4, a group with a backend for each device does not pass the question on.
    counter = group._get_backend(_GPU) if TORCH >= (2, 4) else group
    return counter._get_sequence_number_for_group()  # type: ignore[no-any-return]


def all_collectives_started() -> int | None:
    """On all of this rank's process groups, if they count them."""
    known = dist.distributed_c10d._world.pg_map if TORCH >= (2, 0) else dist.distributed_c10d._pg_map
    return sum(map(collectives_started, known)) if all(map(counts_collectives, known)) else None


def means_lost_peer(error: RuntimeError) -> bool:
    """Whether a collective failed because another rank left or never came, and not for a reason of this rank's own."""
    return bool(_LOST_PEER.search(str(error)))


def nccl_records_streams() -> bool:
    """Whether a collective keeps its tensors' memory from reuse until the GPU has run it, however soon it is freed."""
    avoids = os.environ.get("TORCH_NCCL_AVOID_RECORD_STREAMS") == "1" and TORCH >= (2, 2)
    return TORCH < (2, 8) and not avoids


def split(group: Any, parts: Sequence[Sequence[int]], device: torch.device, name: str) -> Any:
    """Make a group of each part's ranks, and return the one that this rank is in. `name` is new, and alike on all."""
    mine = next(index for index, part in enumerate(parts) if dist.get_rank() in part)
    if group.size() == dist.get_world_size():
        made = [dist.new_group(list(part), **_options_of(group, device)) for part in parts]
        return made[mine]
    return _among(parts[mine], group, device, f"{name}-{mine}")


def _options_of(group: Any, device: torch.device) -> dict[str, Any]:
    return {"backend": dist.get_backend(group), "timeout": timeout_of(group, device)}


def of_ranks(ranks: tuple[int, ...], like: Any, device: torch.device) -> Any:
    """All of them must ask for it, and no others need to. They are in ascending order."""
    if len(ranks) == dist.get_world_size():
        return dist.group.WORLD
    made = _MADE.setdefault(dist.group.WORLD, {})
    if ranks not in made:
        made[ranks] = _among(ranks, like, device, f"anyshard-{hash(ranks)}")
    return made[ranks]


def _among(ranks: Sequence[int], like: Any, device: torch.device, name: str) -> Any:
    """A group that only its own ranks make."""
    if "use_local_synchronization" not in inspect.signature(dist.new_group).parameters:
        raise ShardingError(
            f"strategy='hybrid' within a given process group needs torch 2.1, and this is {torch.__version__}, "
            "where only all ranks together can make a group. Use strategy='full', or all ranks."
        )
    with Patches() as patches:
        # torch's names come from a count of groups, which may differ between the members, and must not move on.
        patches.set(dist.distributed_c10d, "_process_group_name", lambda *args, **kwargs: name)
        if TORCH >= (2, 3):  # with a bound device it would split the world's communicator, which needs all ranks
            patches.set(dist.distributed_c10d, "_get_split_source", lambda *args, **kwargs: None)
        return dist.new_group(list(ranks), use_local_synchronization=True, **_options_of(like, device))


def needs_wider_reduction(dtype: torch.dtype, device: torch.device) -> bool:
    """Old gloo has no bfloat16."""
    return dtype == torch.bfloat16 and device.type == "cpu" and TORCH < (2, 4)


def all_reduce(tensor: torch.Tensor, op: Any, group: Any) -> None:
    sent = tensor.float() if needs_wider_reduction(tensor.dtype, tensor.device) else tensor
    dist.all_reduce(sent, op, group)
    if sent is not tensor:
        tensor.copy_(sent)


def has_device_mesh() -> bool:
    return importlib.util.find_spec("torch.distributed.device_mesh") is not None
