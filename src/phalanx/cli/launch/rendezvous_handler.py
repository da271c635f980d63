"""Runs one round of torch's dynamic rendezvous on its c10d backend, with the changes that our rules need.

Torch decides when enough nodes have joined and the last call is over. The stock classes would unpickle whatever is in
the store, open a second store on every interface, and wait without saying for whom.
"""

import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousClosedError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
    _NodeDesc,
    _RendezvousState,
)

from phalanx.distributed import serialization
from phalanx.errors import ClusterError

_NEVER = timedelta(days=1000)


@dataclass(frozen=True)
class RoundSpec:
    name: str
    min_nodes: int
    max_nodes: int
    last_call: float  # the seconds for which `min_nodes` wait for the rest


def join_round(
    store: dist.TCPStore, spec: RoundSpec, node_rank: int, on_wait: Callable[[list[int]], None]
) -> list[int]:
    """Returns the node ranks that take part, or raises `RendezvousClosedError` if the round ended without this one.

    There is no timeout: `on_wait` gets the nodes that have joined, at least once a second, and raises to give up.
    """
    backend = _CheckedBackend(store, spec.name, node_rank, on_wait)
    backend.get_state()
    while node_rank != 0 and 0 not in backend.joined:  # node 0 holds the store, so no round may end without it
        time.sleep(0.05)
        backend.get_state()
    handler = _SingleStoreHandler.from_backend(
        spec.name,
        store,
        backend,
        spec.min_nodes,
        spec.max_nodes,
        local_addr=f"{node_rank:09}",  # torch only sorts the nodes by it
        timeout=RendezvousTimeout(join=_NEVER, last_call=timedelta(seconds=spec.last_call)),
        keep_alive_interval=int(_NEVER.total_seconds()),  # heartbeats would drop a node whose clock is behind
    )
    handler.next_rendezvous()
    return backend.joined


class _SingleStoreHandler(DynamicRendezvousHandler):
    def _create_tcp_store_server(self, master_addr: str, master_port: int) -> Any:
        return self._store


class _CheckedBackend(C10dRendezvousBackend):
    """Hands torch a pickled state only after it has been loaded with a list of allowed classes."""

    def __init__(self, store: dist.Store, name: str, node_rank: int, on_wait: Callable[[list[int]], None]) -> None:
        super().__init__(store, name)
        torch.serialization.add_safe_globals([_RendezvousState, _NodeDesc])
        self._node_rank, self._on_wait = node_rank, on_wait
        self._is_complete = False
        self.joined: list[int] = []

    def get_state(self) -> tuple[bytes, Any] | None:
        if answer := super().get_state():
            self._check(answer[0])
        if not self._is_complete:
            self._on_wait(self.joined)
        return answer

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        if answer := super().set_state(state, token):  # another node's state, if that node wrote first
            self._check(answer[0])
        return answer

    def _check(self, data: bytes) -> None:
        try:
            state = serialization.loads(data, _refuse_tensor)
            self.joined = sorted(int(node.addr) for node in state.participants)
            self._is_complete = state.complete
        except Exception as error:  # a damaged pickle can raise anything
            cause = str(error).partition(";")[0]  # the advice that follows is for a script's own classes
            raise ClusterError(f"the rendezvous state in the store is refused: {cause}") from error
        if self._is_complete and self._node_rank not in self.joined:
            raise RendezvousClosedError


def _refuse_tensor(description: Any) -> NoReturn:
    raise pickle.UnpicklingError("it holds a tensor")
