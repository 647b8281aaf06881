"""Makes one TCP connection between two ranks, by whichever of a host's addresses works."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
import selectors
import socket
import time
from collections.abc import Iterator

import psutil

_PASSWORD_BYTES = 32


@dataclasses.dataclass(frozen=True)
class Invitation:
    host: str
    addresses: list[str]
    port: int
    #: The listener says this first. Hosts may share an address, such as a container bridge's.
    greeting: str
    password: str


class Listener:
    """Listens on all interfaces until it is closed. It reads nothing but a password from a stranger."""

    def __init__(self) -> None:
        if socket.has_dualstack_ipv6():
            self._server = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            self._server = socket.create_server(("", 0))
        self._server.setblocking(False)
        self._greeting = secrets.token_hex(_PASSWORD_BYTES)
        self._guests: dict[bytes, int] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)

    def invite(self, rank: int) -> Invitation:
        password = secrets.token_hex(_PASSWORD_BYTES)
        self._guests[password.encode()] = rank
        return Invitation(socket.gethostname(), _addresses(), self._server.getsockname()[1], self._greeting, password)

    def accept(self, seconds: float) -> dict[int, socket.socket]:
        """The invited ranks that connect within that time."""
        accepted = {}
        for key, _ in self._selector.select(seconds):
            with contextlib.suppress(OSError):  # a rank drops all its attempts but one
                if key.data is None:
                    new = self._server.accept()[0]
                    self._selector.register(new, selectors.EVENT_READ, new)
                    new.sendall(self._greeting.encode())
                    continue
                self._selector.unregister(key.data)
                with key.data as connection:
                    rank = self._guests.pop(connection.recv(2 * _PASSWORD_BYTES), None)
                    if rank is not None:
                        accepted[rank] = connection.dup()
        return accepted

    def close(self) -> None:
        _close_all(self._selector)


def dial(invitation: Invitation, seconds: float) -> socket.socket | None:
    """Tries all addresses at once, since one that leads nowhere takes minutes to say so."""
    selector, deadline = selectors.DefaultSelector(), time.monotonic() + seconds
    try:
        for address in _with_scopes(invitation.addresses):
            with contextlib.suppress(OSError):  # this host may lack that protocol
                family, kind, _, _, target = socket.getaddrinfo(address, invitation.port, type=socket.SOCK_STREAM)[0]
                attempt = socket.socket(family, kind)
                selector.register(attempt, selectors.EVENT_READ, attempt)
                attempt.setblocking(False)
                attempt.connect_ex(target)
        while selector.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                selector.unregister(key.data)
                with key.data as connection, contextlib.suppress(OSError):
                    if connection.recv(2 * _PASSWORD_BYTES) == invitation.greeting.encode():
                        connection.sendall(invitation.password.encode())
                        return connection.dup()  # type: ignore[no-any-return]
        return None
    finally:
        _close_all(selector)


def _addresses() -> list[str]:
    found = [each for interface in psutil.net_if_addrs().values() for each in interface]
    usable = [each.address.partition("%")[0] for each in found if each.family in (socket.AF_INET, socket.AF_INET6)]
    return list(dict.fromkeys(usable))


def _with_scopes(addresses: list[str]) -> Iterator[str]:
    """A link-local address means something only together with an interface of this host."""
    for address in addresses:
        if address.startswith("fe80:"):
            yield from (f"{address}%{index}" for index, _ in socket.if_nameindex())
        else:
            yield address


def _close_all(selector: selectors.BaseSelector) -> None:
    for key in list(selector.get_map().values()):
        key.fileobj.close()  # type: ignore[union-attr]
    selector.close()
