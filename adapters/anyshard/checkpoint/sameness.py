"""Checks that all ranks load the same save. Each takes only its own part, so two saves would be mixed."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from anyshard.errors import ShardingError, name_ranks
from anyshard.formats.contents import Contents, HeldTensor, StoredTensor, as_stored
from anyshard.formats.foreign.opening import counters_in
from anyshard.formats.manifest import reading
from anyshard.formats.memory import is_tensor
from anyshard.formats.storage import Location, stamp_of
from anyshard.ranks.rollcall import RollCall


def _identity_of(contents: Contents) -> str:
    """Equal on two ranks only if they have the same save. Copies of another tool's files have different ones."""
    if contents.digest:
        return contents.digest
    stamps = []
    for path in contents.files:
        with reading(path):
            stamps.append(stamp_of(path))
    return hashlib.sha256(repr(sorted(stamps)).encode()).hexdigest()


def require_same_save(roll_call: RollCall, call: str, contents: Contents, path: Location) -> str:
    """Returns what `require_unchanged` takes."""
    with roll_call.sharing_errors(call):
        mine = _identity_of(contents)
    identities = roll_call.exchange(call, mine)
    if len(set(identities)) == 1:
        return mine
    # The ranks that see one copy share the work of reading it.
    team = [rank for rank, identity in enumerate(identities) if identity == mine]
    with roll_call.sharing_errors(call):
        leaves = list(_leaves(_state_of(contents), ""))
        share = _checksum(leaves[team.index(roll_call.rank) :: len(team)])
    sums = dict.fromkeys(identities, 0)
    for identity, each in zip(identities, roll_call.exchange(call, share)):
        sums[identity] += each
    if others := _unlike_first(roll_call, [sums[identity] for identity in identities]):
        problem = (
            f"{str(path)!r} holds one save on rank {roll_call.ranks[0]} and another on {others}. Load from a folder "
            "that all ranks share, or give each host a copy of the same save, and write nothing there meanwhile."
        )
        roll_call.barrier(call, ShardingError(problem))
    return mine


def require_unchanged(contents: Contents, identity: str) -> None:
    if _identity_of(contents) != identity:
        raise ShardingError(f"{str(contents.folder)!r} was written to while it was read. Load it again.")


def require_same_weights(roll_call: RollCall, call: str, weights: Mapping[str, Any]) -> None:
    if len(roll_call.ranks) == 1:
        return
    with roll_call.sharing_errors(call):
        checksum = checksum_of(weights)
    if others := _unlike_first(roll_call, roll_call.exchange(call, checksum)):
        problem = (
            f"{call} got some weights on rank {roll_call.ranks[0]} and others on {others}. Pass the same whole state "
            "dict on every rank, or on rank 0 alone."
        )
        roll_call.barrier(call, ShardingError(problem))


def checksum_of(value: Any) -> int:
    """Of nested containers of tensors, numbers and strings."""
    return _checksum(list(_leaves(value, "")))


def _unlike_first(roll_call: RollCall, values: list[int]) -> str:
    others = [rank for rank, value in zip(roll_call.ranks, values) if value != values[0]]
    return name_ranks(others) if others else ""


def _state_of(contents: Contents) -> dict[str, Any]:
    """In other formats a host may have only its own ranks' extras, so just their counters are compared."""
    first = contents.extras[0]
    return {
        "weights": contents.tensors,
        "modules": contents.module_state,
        "optimizers": {key: (record.groups, record.state) for key, record in contents.optimizers.items()},
        "extras": list(contents.extras) if contents.digest else counters_in(first) if isinstance(first, dict) else {},
    }


def _leaves(value: Any, where: str) -> Iterator[tuple[str, StoredTensor | None]]:
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{where}/{key}")
    elif isinstance(value, StoredTensor) or is_tensor(value):
        tensor = as_stored(value)
        yield f"{where} {tensor.dtype_name} {tensor.shape}", tensor
    elif isinstance(value, (str, bytes, int, float)):
        yield f"{where} {value!r}", None


def _checksum(leaves: list[tuple[str, StoredTensor | None]]) -> int:
    """A sum, so that it does not matter who reads which, or in what order."""
    total = 0
    for label, tensor in leaves:
        crc = 0
        for part in [tensor.memory()] if isinstance(tensor, HeldTensor) else tensor.parts() if tensor else ():
            crc = zlib.crc32(part, crc)
        total += int.from_bytes(hashlib.sha256(ascii((label, crc)).encode()).digest()[:8], "little")
    return total
