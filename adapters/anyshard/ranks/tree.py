"""Connects the hosts by small gloo groups. One group of all would need a connection for each pair of ranks."""

from __future__ import annotations

import datetime
from typing import Any, NamedTuple

from anyshard.versions import groups

#: A rank shares one group with this many children, and one with its parent and its siblings.
CHILDREN = 31
_TIME_TO_CONNECT = datetime.timedelta(seconds=60)


class Link(NamedTuple):
    group: Any
    #: Its ranks' places in the team, the parent first.
    members: tuple[int, ...]


def parent_of(rank: int) -> int:
    return (rank - 1) // CHILDREN


def connect(name: str, rank: int, size: int) -> list[Link]:
    """This rank's links, the one to its parent first."""
    links = []
    parents = [0] if rank == 0 else [parent_of(rank), rank]
    for parent in parents:
        members = (parent, *range(parent * CHILDREN + 1, min((parent + 1) * CHILDREN + 1, size)))
        if len(members) > 1:
            group = groups.on_host(f"{name}/{parent}", members.index(rank), len(members), _TIME_TO_CONNECT)
            links.append(Link(group, members))
    return links


def next_hop(links: list[Link], rank: int, target: int) -> tuple[Link, int]:
    """The link on which a message for `target` goes on, and the rank there that gets it."""
    while target:
        for link in links:
            if target != rank and target in link.members:
                return link, target
        target = parent_of(target)
    return links[0], links[0].members[0]
