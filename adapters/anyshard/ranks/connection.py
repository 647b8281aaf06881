"""All that the ranks of one process group share, from their first call until the group and its models are gone."""

from __future__ import annotations

import gc
import os
import time
import weakref
from collections.abc import Hashable
from typing import Any, Callable, TypeVar

from anyshard.ranks import bootstrap, ending, tree
from anyshard.ranks.channel import TICK, Channel
from anyshard.ranks.claims import Claims
from anyshard.ranks.rendezvous import Rendezvous
from anyshard.ranks.signals import SIGNALS
from anyshard.ranks.watchdog import Watchdog
from anyshard.versions import groups

_SECONDS_TO_FOLLOW, _SECONDS_TO_END = 1.0, 5.0
_Shared = TypeVar("_Shared")
_BY_GROUP: dict[Any, Connection] = {}


class Connection:
    """Models hold it, and its threads do not. So when it is collected, this rank needs the others no more."""

    def __init__(self, group: Any, ranks: tuple[int, ...], rank: int, call: str, timeout: float) -> None:
        self.ranks, self.rank = ranks, rank
        self._shared: dict[Hashable, Any] = {}
        #: These are None for a single rank.
        self.channel: Channel | None = None
        self.rendezvous: Rendezvous | None = None
        self.in_background: Rendezvous | None = None
        self.claims: Claims | None = None
        groups_timeout = groups.timeout_of(group).total_seconds()
        #: For waits within a step. After the group's timeout NCCL ends the job, and says little.
        self.patience = max(0.9 * groups_timeout, groups_timeout - 10)
        if len(ranks) > 1:
            node = tree.node_of(rank, len(ranks))
            self.channel = Channel(bootstrap.connect(call, ranks, node, timeout), ranks, node)
        self.watchdog = Watchdog(group, ranks, self.channel, self.patience)
        if self.channel is not None:
            self.rendezvous = Rendezvous(self.channel, self.watchdog, "main", is_main=True)
            self.in_background = Rendezvous(self.channel, self.watchdog, "background", is_main=False)
            self.claims = Claims(self.channel)
            self.channel.start()
            self.watchdog.start()
            ending.watch_exit_status()
            departure = _Departure(self.channel, self.rendezvous, self.watchdog, groups_timeout)
            self.channel.on_close.append(ending.at_end(departure.at_end_of_script))
            weakref.finalize(self, departure.with_last_model).atexit = False

    def meeting_place(self) -> tuple[Channel, Rendezvous]:
        """A single rank that asks gets a channel to itself."""
        if self.channel is not None and self.rendezvous is not None:
            return self.channel, self.rendezvous
        channel = Channel({}, self.ranks, tree.node_of(0, 1))
        rendezvous = Rendezvous(channel, self.watchdog, "main", is_main=True)
        channel.start()
        weakref.finalize(self, _close_own, channel, os.getpid()).atexit = False
        return channel, rendezvous

    def shared(self, key: Hashable, make: Callable[[], _Shared]) -> _Shared:
        """One for all models on the group."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[no-any-return]


def _close_own(channel: Channel, process: int) -> None:
    if os.getpid() == process:
        channel.close()


class _Departure:
    """The others may still need the parts that this rank holds, so it stays until all are done."""

    def __init__(self, channel: Channel, rendezvous: Rendezvous, watchdog: Watchdog, timeout: float) -> None:
        self._channel, self._rendezvous, self._watchdog, self._timeout = channel, rendezvous, watchdog, timeout
        self._process = os.getpid()

    def with_last_model(self) -> None:
        if os.getpid() != self._process:
            return
        if self._channel.problem is None:
            self._rendezvous.leave()
        else:
            self._channel.close()
        self._channel.join(_SECONDS_TO_FOLLOW)  # so that the next model finds the memory free

    def at_end_of_script(self) -> None:
        channel = self._channel
        # The launcher must hear of a failure at once. But after a signal, another rank may be saving.
        may_be_preempted = SIGNALS.is_recent or (SIGNALS.has_warned and not ending.has_raised())
        if not channel.is_closed and channel.problem is None and (may_be_preempted or not ending.has_failed()):
            groups.hang_up(self._watchdog.gloo_groups)
            self._rendezvous.leave()
            deadline, pause = time.monotonic() + self._timeout, 1e-3
            while not channel.is_closed and channel.problem is None and time.monotonic() < deadline:
                time.sleep(pause := min(2 * pause, TICK))
        if not channel.is_closed:
            channel.fail(self._watchdog.last_words())
            channel.close()
        channel.join(_SECONDS_TO_END)
        self._watchdog.join()


def connection_of(group: Any, ranks: tuple[int, ...], rank: int, call: str, timeout: float) -> Connection:
    """On all ranks of the group."""
    if _forget_destroyed not in gc.callbacks:
        gc.callbacks.append(_forget_destroyed)
    if group not in _BY_GROUP:
        _forget_destroyed("start", {"generation": 2})
        _BY_GROUP[group] = Connection(group, ranks, rank, call, timeout)
    return _BY_GROUP[group]


def _forget_destroyed(phase: str, collection: dict[str, int]) -> None:
    """torch tells nobody when a group is destroyed. Models have cycles, so none goes before a full collection."""
    if phase == "start" and collection["generation"] == 2:
        for group in [group for group in list(_BY_GROUP) if not groups.is_alive(group)]:
            _BY_GROUP.pop(group, None)
