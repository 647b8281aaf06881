"""Small votes between ranks, which the host can read without waiting for a GPU."""

from __future__ import annotations

import datetime
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from anyshard.ranks import tree
from anyshard.ranks.rollcall import RollCall
from anyshard.ranks.watchdog import Watchdog
from anyshard.tracing import LOG
from anyshard.versions import gloo, groups

NO_NETWORK = "gloo cannot connect the ranks. Set GLOO_SOCKET_IFNAME to an interface that all hosts share."
_CALL = "ShardedModel()"
_BY_GROUP: weakref.WeakKeyDictionary[Any, Ballot] = weakref.WeakKeyDictionary()


class Ballot:
    """CPU ranks vote on the model's group. GPU ranks vote on the hosts' links, or else on the GPU."""

    def __init__(self, group: Any, device: torch.device, timeout: datetime.timedelta) -> None:
        # Weak, or this would keep the group alive past destroy_process_group().
        self._group: Any = weakref.proxy(group)
        self._device, self._is_on_cpu_ranks = device, device.type == "cpu"
        self._links: list[tree.Link] = []
        self._options = dist.AllreduceOptions()  # type: ignore[attr-defined]
        self._options.reduceOp, self._options.timeout = dist.ReduceOp.MAX, timeout  # type: ignore[assignment]

    def move_to_host(self, links: list[tree.Link]) -> None:
        self._links, self._device = links, torch.device("cpu")

    def maxima(self, values: Sequence[int]) -> list[int]:
        """The highest value that any rank has in each position."""
        if not self._links and self._group.size() == 1:
            return list(values)
        LOG.debug("vote: %s", values)
        votes = torch.tensor(values, dtype=torch.int64, device=self._device)
        if self._is_on_cpu_ranks:  # the group is the user's too
            return gloo.exchange(votes, self._group, f"vote on {len(values)}").amax(0).tolist()
        if not self._links:
            self._group.allreduce([votes], self._options).wait()
        for link in reversed(self._links):  # up the tree
            link.group.allreduce([votes], self._options).wait()
        for link in self._links:  # and down
            if link.members[0] != 0:  # the top has the result already
                link.group.allreduce([votes], self._options).wait()
        return votes.tolist()


def connect_hosts(roll_call: RollCall) -> list[tree.Link]:
    """New gloo groups of these ranks, or a `ConnectionError` on all of them."""
    name = roll_call.from_first(_CALL, f"anyshard/{uuid.uuid4().hex}")
    links, problem = [], None
    try:
        links = tree.connect(name, roll_call.rank, len(roll_call.ranks))
    except RuntimeError as error:
        problem = str(error)
    for each in roll_call.exchange(_CALL, problem):
        if each:
            raise ConnectionError(f"{NO_NETWORK} {each}")
    return links


def ballot_of(group: Any, device: torch.device, roll_call: RollCall, watchdog: Watchdog) -> Ballot:
    """Call it on all ranks of the group. GPU ranks that gloo cannot connect vote on the GPU."""
    if device.type == "cpu" or watchdog.channel is None:
        return Ballot(group, device, groups.timeout_of(group, device))
    if group not in _BY_GROUP:
        ballot = Ballot(group, device, groups.timeout_of(group, device))
        hosts = connect_hosts(roll_call)
        ballot.move_to_host(hosts)
        for link in hosts:
            watchdog.cover(link.group)
        _BY_GROUP[group] = ballot
    return _BY_GROUP[group]
