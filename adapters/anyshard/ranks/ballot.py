"""Small votes between ranks, which the host can read without waiting for a GPU."""

from __future__ import annotations

import datetime
import uuid
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from anyshard.ranks.rollcall import RollCall
from anyshard.tracing import LOG
from anyshard.versions import groups

_CALL = "ShardedModel()"
_TIME_TO_CONNECT = datetime.timedelta(seconds=60)
_BY_GROUP: weakref.WeakKeyDictionary[Any, Ballot] = weakref.WeakKeyDictionary()


class Ballot:
    def __init__(self, group: Any, device: torch.device, timeout: datetime.timedelta) -> None:
        # Weak, or this would keep the group alive past destroy_process_group().
        self._group: Any = weakref.proxy(group)
        self._device = device
        self._options = dist.AllreduceOptions()  # type: ignore[attr-defined]
        self._options.reduceOp, self._options.timeout = dist.ReduceOp.MAX, timeout  # type: ignore[assignment]

    def move_to_host(self, roll_call: RollCall) -> None:
        """A job that runs on NCCL may have no network that gloo finds. It then votes on the GPU."""
        name, group, problem = roll_call.from_first(_CALL, f"anyshard/{uuid.uuid4().hex}"), None, None
        try:
            group = groups.on_host(name, roll_call.rank, len(roll_call.ranks), _TIME_TO_CONNECT)
        except RuntimeError as error:
            problem = str(error)
        if any(roll_call.exchange(_CALL, problem is not None)):
            warnings.warn(
                "anyshard: gloo cannot connect the ranks, so evaluation and find_unused_parameters wait for the GPU at "
                f"each unit. Set GLOO_SOCKET_IFNAME to a network interface that all hosts share. {problem or ''}",
                stacklevel=2,
            )
        else:
            self._group, self._device = group, torch.device("cpu")

    def maxima(self, values: Sequence[int]) -> list[int]:
        """The highest value that any rank has in each position."""
        if self._group.size() == 1:
            return list(values)
        LOG.debug("vote: %s", values)
        votes = torch.tensor(values, dtype=torch.int64, device=self._device)
        self._group.allreduce([votes], self._options).wait()
        return votes.tolist()


def ballot_of(group: Any, device: torch.device, roll_call: RollCall) -> Ballot:
    """Call it on all ranks of the group."""
    if device.type == "cpu" or group.size() == 1:
        return Ballot(group, device, groups.timeout_of(group, device))
    if group not in _BY_GROUP:
        ballot = Ballot(group, device, groups.timeout_of(group, device))
        ballot.move_to_host(roll_call)
        _BY_GROUP[group] = ballot
    return _BY_GROUP[group]
