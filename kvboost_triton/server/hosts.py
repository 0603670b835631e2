"""Checks a request's `Host` header against the names that the server answers to.

A web page can point its own name at the visitor's machine (DNS rebinding), and then read a server there as if it were
its own. The browser still sends that name as the `Host`, which gives it away.
"""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Collection

from kvboost_triton.server.errors import ApiError

ANY = "*"
_HOST = re.compile(r"(?:\[(?P<address>[^\]]*)\]|(?P<name>[^:]*))(?::[0-9]*)?")


def name_of(host: str) -> str:
    """Return a host without its port, its brackets and any last dot, in lower case."""
    found = _HOST.fullmatch(host)
    name = (found["address"] or found["name"] or host) if found else host
    return name.lower().removesuffix(".")


def own_names(listening_on: str) -> list[str]:
    """Return the names that need no flag: the one that the server listens on, and the machine's own."""
    machine = socket.gethostname()
    short = machine.partition(".")[0]
    return [listening_on, machine, short, f"{short}.local", socket.getfqdn()]


def check(host: str | None, allowed: Collection[str]) -> None:
    """Refuse a `Host` unless it is an IP address, localhost or in `allowed`. A browser always sends the header."""
    if not host or ANY in allowed:
        return
    name = name_of(host)
    if name not in allowed and name.rpartition(".")[2] != "localhost" and not _is_address(name):
        message = (
            f"this server does not answer to the name {name!r:.200}, which a web page could have pointed at it. "
            f"If the name is yours, start the server with --allowed-hosts {name:.200}"
        )
        raise ApiError(403, message, code="host_not_allowed")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
