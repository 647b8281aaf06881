"""Connects each rank to its neighbours in the tree. Nothing else uses the process group's key-value store.

torchrun keeps that store when it restarts the ranks, and no count of restarts is the same on all hosts. So a rank
believes only the answer to a random key that it has just made up. It asks its parent in that way, and gets an
invitation and the first rank's name for this attempt. The outcome is one verdict under that name.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import socket
import time
import uuid

from anyshard.errors import ShardingError, name_ranks, some_of
from anyshard.ranks import sockets
from anyshard.ranks.tree import Node
from anyshard.versions import groups
from anyshard.versions.store import claim, forget, peek

_CONNECTED = "connected"
_SECONDS_TO_CONNECT, _SECONDS_TO_TELL = 10, 5
_SHORTEST_PAUSE, _LONGEST_PAUSE = 3e-4, 0.05


def connect(call: str, ranks: tuple[int, ...], node: Node, timeout: float) -> dict[int, socket.socket]:
    """By neighbour. If any rank is missing or cannot be reached, all raise."""
    bootstrap = _Bootstrap(call, ranks, node, timeout)
    try:
        bootstrap.run()
    except BaseException as error:
        for link in bootstrap.links.values():
            link.close()
        if isinstance(error, RuntimeError) and not isinstance(error, ShardingError):
            raise ShardingError("Lost contact with the other ranks. One of them has exited: see its output.") from error
        raise
    return bootstrap.links


class _Bootstrap:
    def __init__(self, call: str, ranks: tuple[int, ...], node: Node, timeout: float) -> None:
        self._call, self._ranks, self._node, self._timeout = call, ranks, node, timeout
        self._store = groups.default_store()
        self._team = f"anyshard/{hashlib.sha256(repr(ranks).encode()).hexdigest()[:12]}"
        self._deadline, self._pause = time.monotonic() + timeout, _SHORTEST_PAUSE
        self._attempt = _new_key()
        self._answered: set[str] = set()
        self.links: dict[int, socket.socket] = {}

    def run(self) -> None:
        if self._node.parent is not None:
            self._reach(self._node.parent)
        with contextlib.closing(sockets.Listener()) as listener:
            verdict = self._await_verdict(listener)
            if verdict != _CONNECTED:
                self._wait_until_all_know(listener)
                raise ShardingError(verdict)

    def _reach(self, parent: int) -> None:
        question = _new_key()
        self._store.set(f"{self._team}/{self._node.rank}", question)
        self._store.add(f"{self._team}/{self._node.rank}/asked", 1)  # `get` would wait for a key that is not there
        # Polled: on old torch a store's own wait breaks the connection when it times out.
        while (answer := peek(self._store, question)) is None:
            if time.monotonic() > self._deadline:
                doubt = "" if self._node.parent == 0 else " It may be waiting for another."
                raise ShardingError(self._name_missing([parent]) + doubt)
            time.sleep(self._next_pause())
        with contextlib.suppress(RuntimeError):  # not every store can delete
            forget(self._store, question)
        self._attempt, fields = json.loads(answer)
        if self._verdict() is not None:
            return
        invitation = sockets.Invitation(**fields)
        if link := sockets.dial(invitation, _SECONDS_TO_CONNECT):
            self.links[parent] = link
        else:
            self._decide(
                f"Rank {self._ranks[self._node.rank]} on {socket.gethostname()} cannot connect to rank "
                f"{self._ranks[parent]} on {invitation.host}, at port {invitation.port} of "
                f"{some_of(invitation.addresses, 8, str)}. The ranks need TCP connections on any port, as NCCL does."
            )

    def _await_verdict(self, listener: sockets.Listener) -> str:
        is_counted = False
        while (verdict := self._verdict()) is None:
            missing = self._missing_children()
            if not missing and not is_counted:
                is_counted = True
                if self._store.add(f"{self._attempt}/count", 1) == len(self._ranks):
                    self._decide(_CONNECTED)
            elif missing and time.monotonic() > self._deadline:
                self._decide(self._name_missing(missing))
            elif time.monotonic() > self._deadline + _SECONDS_TO_CONNECT:  # by now the missing rank's parent has
                self._decide(f"{self._call} has waited {self._timeout:g} seconds, and a rank has stopped answering.")
            else:
                self._serve_children(listener)
        return verdict

    def _missing_children(self) -> list[int]:
        return [child.start for child in self._node.children if child.start not in self.links]

    def _serve_children(self, listener: sockets.Listener) -> None:
        for child in self._missing_children():
            key = f"{self._team}/{child}"
            question = self._store.get(key).decode() if self._store.add(f"{key}/asked", 0) else None
            if question is not None and question not in self._answered:
                self._answered.add(question)
                claim(self._store, question, json.dumps([self._attempt, dataclasses.asdict(listener.invite(child))]))
                self._pause = _SHORTEST_PAUSE
        self.links.update(listener.accept(self._next_pause()))

    def _wait_until_all_know(self, listener: sockets.Listener) -> None:
        """A rank that raises may exit and take the store with it, so first let the others read why."""
        deadline, step = time.monotonic() + min(_SECONDS_TO_TELL, self._timeout), 1
        with contextlib.suppress(RuntimeError):
            while self._store.add(f"{self._attempt}/told", step) < len(self._ranks) and time.monotonic() < deadline:
                step = 0
                self._serve_children(listener)

    def _next_pause(self) -> float:
        self._pause = min(1.3 * self._pause, _LONGEST_PAUSE)
        return self._pause

    def _verdict(self) -> str | None:
        return peek(self._store, f"{self._attempt}/verdict")

    def _decide(self, verdict: str) -> None:
        claim(self._store, f"{self._attempt}/verdict", verdict)

    def _name_missing(self, missing: list[int]) -> str:
        return (
            f"{self._call} must be called on every rank, but {name_ranks(self._ranks[each] for each in missing)} did "
            f"not call it within {self._timeout:g} seconds. Move it out of any `if rank == 0`, or raise the timeout "
            "option."
        )


def _new_key() -> str:
    return f"anyshard/{uuid.uuid4().hex}"
