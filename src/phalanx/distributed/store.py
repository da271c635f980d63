"""Opens and connects to torch's TCP store, where a job's processes first meet. It is named, so jobs never mix."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from phalanx.distributed import network
from phalanx.errors import ClusterError

_NAME = "phalanx/job"
_PROBE_SECONDS = 3.0
_NAMING_SECONDS = 5.0  # a store is named as soon as it is open


def serve_store(address: str, port: int, job: str, timeout: float) -> dist.TCPStore:
    """Opens a store on one address. Raises OSError if the port is taken; with port 0 it takes a free one."""
    # A store opens its own socket on every interface. Given one that is bound, it keeps it, so no other job can take
    # the port in between; an agent's store then shares this one's server.
    listener, limit = network.listen(address, port), timedelta(seconds=timeout)
    bound, port = listener.getsockname()[:2]
    if bound not in network.resolve(address):
        address = bound
    store = dist.TCPStore(
        address, port, is_master=True, timeout=limit, multi_tenant=True, master_listen_fd=listener.detach()
    )
    store.set(_NAME, job)
    return store


def bind_error_reason(error: OSError) -> str:
    """Returns why a bind failed, without the address that Python adds."""
    return os.strerror(error.errno) if error.errno else str(error)


def address_hint(name: str, host: str) -> str:
    """Returns a hint for nodes that never came, if the store's `host` is not what `name` resolves to."""
    if host == name:
        return ""
    return (
        f". The store listens on {host}, since {name} does not resolve to a public address of this node; if the "
        "others reach it by another address, give that one in place of the name"
    )


def probe(name: str, port: int) -> str:
    """Returns the name or address at which something listens, or raises OSError."""
    *first, last = network.candidate_addresses(name)
    for address in first:
        with suppress(OSError), socket.create_connection((address, port), timeout=_PROBE_SECONDS):
            return address
    with socket.create_connection((last, port), timeout=_PROBE_SECONDS):
        return last


def connect_store(
    address: str, port: int, job: str | None, timeout: float, pause: Callable[[float], object] = time.sleep
) -> dist.TCPStore:
    """Connects once the store is open. Torch's own wait ignores signals, and prints a stack trace at each attempt.

    Without a `job`, the store's name is not checked, since a launcher has done that.
    """
    deadline = time.monotonic() + timeout
    while True:
        try:
            host = probe(address, port)
            break
        except (OSError, UnicodeError) as error:
            if time.monotonic() > deadline:
                cause = getattr(error, "strerror", None) or error
                raise ClusterError(f"nothing answered at {address}:{port} within {timeout:g} s ({cause})") from None
        pause(0.1)
    store = dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
    if job is None:
        return store
    deadline = time.monotonic() + _NAMING_SECONDS
    while not store.check([_NAME]) and time.monotonic() < deadline:
        pause(0.01)
    found = store.get(_NAME).decode() if store.check([_NAME]) else "another program"
    if found != job:
        raise ClusterError(f"{address}:{port} belongs to {found}, and this is {job}")
    return store
