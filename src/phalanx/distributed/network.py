"""Finds which of a node's addresses and interfaces a job uses. Nothing here sends a packet."""

import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil

LOOPBACK = "127.0.0.1"
_OFF_LINK = ("192.0.2.1", "2001:db8::1")  # reserved for documentation, so only a default route leads there
_FAMILIES = (socket.AF_INET, socket.AF_INET6)


def resolve(name: str) -> list[str]:
    try:
        return [str(entry[4][0]) for entry in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_ours(address: str) -> bool:
    try:
        with socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


def listen(name: str, port: int) -> socket.socket:
    """Listens on one address, and never on every interface."""
    address = address_to_serve(name)
    return socket.create_server((address, port), family=_family(address), backlog=socket.SOMAXCONN)


def address_to_serve(name: str) -> str:
    """Returns the address of this node at which others arrive when they connect to `name`."""
    ours = _best_first(filter(is_ours, resolve(name)))
    if ours and not _is_own_name_for_loopback(name):
        return ours[0]
    # Others resolve the name to a real address, or a gateway forwards it to one.
    outward = _outward_address()
    return ours[0] if ours and is_loopback(outward) else outward


def candidate_addresses(name: str) -> list[str]:
    """Returns where a server that was opened for `name` may listen, as seen from this node."""
    return [name, *_own_addresses(psutil.net_if_addrs())] if _is_own_name_for_loopback(name) else [name]


def has_public_name() -> bool:
    """Returns whether other nodes can reach Gloo's default address, the first usable one of this hostname."""
    return not is_loopback(next(filter(is_ours, resolve(socket.gethostname())), LOOPBACK))


def interface_towards(addresses: Iterable[str]) -> str | None:
    """Returns the interface that leads to, or has, the first of `addresses` that has a route and is not loopback."""
    for address in addresses:
        if not is_loopback(address):
            with suppress(OSError), socket.socket(_family(address), socket.SOCK_DGRAM) as probe:
                probe.connect((address, 1))  # on a datagram socket, this only looks up the route
                return interface_of(probe.getsockname()[0])
    return None


def interface_of(address: str) -> str | None:
    """Returns the interface that has this IPv6 address, or this as its first IPv4 address."""
    family, packed = _family(address), ipaddress.ip_address(address).packed
    for name, entries in psutil.net_if_addrs().items():
        held = [ipaddress.ip_address(entry.address).packed for entry in entries if entry.family == family]
        if packed in (held[:1] if family == socket.AF_INET else held):
            return name
    return None


def _is_own_name_for_loopback(name: str) -> bool:
    """Returns whether `name` is this hostname and resolves only to loopback, as to 127.0.1.1 on Debian."""
    label = name.lower().partition(".")[0]
    is_own = label == socket.gethostname().lower().partition(".")[0] and label != "localhost"
    return is_own and name not in (addresses := resolve(name)) and all(map(is_loopback, addresses))


def _outward_address() -> str:
    """Returns the address of Gloo's interface if one is set, else that of the default route, else any but loopback."""
    chosen = os.environ.get("GLOO_SOCKET_IFNAME") or os.environ.get("DMLC_INTERFACE") or interface_towards(_OFF_LINK)
    running = [name for name, state in psutil.net_if_stats().items() if state.isup]
    return next(iter(_own_addresses((chosen or "").split(",")[:1]) or _own_addresses(running)), LOOPBACK)


def _own_addresses(interfaces: Iterable[str]) -> list[str]:
    held = psutil.net_if_addrs()
    entries = (entry for name in interfaces for entry in held.get(name, ()))
    return _best_first(filter(is_ours, (each.address for each in entries if each.family in _FAMILIES)))


def _best_first(addresses: Iterable[str]) -> list[str]:
    """Puts loopback last, and IPv4 before IPv6, since fewer nodes lack it."""
    return sorted(addresses, key=lambda address: (is_loopback(address), ":" in address))


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
