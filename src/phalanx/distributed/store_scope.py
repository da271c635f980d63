"""How ranks agree before any group exists: through the default process group's key-value store.

The store works whatever that group's backend is, and shows exactly which ranks have not come.
"""

import json
import os
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch.distributed as dist

from phalanx.errors import ClusterError, name_ranks


@lru_cache(1)  # which also keeps it: a file store that closes on a full disk aborts the process
def _second_connection(store: dist.Store) -> dist.Store:
    return store.clone()  # type: ignore[attr-defined]


class StoreScope:
    """A prefix of the store's keys. Ranks are numbered within the world."""

    def __init__(self, name: str, timeout: float, store: dist.Store | None = None, rank: int | None = None) -> None:
        """`store` and `rank` are for a scope that is needed before there is a default process group."""
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # the agent's store outlives a restart
        self._whole = dist.distributed_c10d._get_default_store() if store is None else store
        self.store = dist.PrefixStore(f"phalanx/{attempt}/{name}", self._whole)
        self.timeout = timeout
        self.name = name
        self._rank = dist.get_rank() if rank is None else rank

    def child(self, name: object) -> "StoreScope":
        return StoreScope(f"{self.name}/{name}", self.timeout, self._whole, self._rank)

    def apart(self) -> "StoreScope":
        """Returns the same scope for a background thread, since a connection serves one call at a time."""
        return StoreScope(self.name, self.timeout, _second_connection(self._whole), self._rank)

    def next(self) -> "StoreScope":
        """Returns a fresh scope, the same on all ranks that have asked equally often."""
        return self.child(self.store.add(f"count/{self._rank}", 1))

    def share(self, topic: str, value: Any, ranks: Sequence[int]) -> list[Any]:
        """Returns the JSON value that each of `ranks` gives for `topic`."""
        self.store.set(f"{topic}/{self._rank}", json.dumps(value))
        keys = [f"{topic}/{rank}" for rank in ranks]
        start = time.monotonic()
        while not self.store.check(keys):  # the store's own wait is deaf to Ctrl-C
            waited = time.monotonic() - start
            if waited > self.timeout and (late := [r for r in ranks if not self.store.check([f"{topic}/{r}"])]):
                raise ClusterError(f"{name_ranks(late)} did not come within {self.timeout:g} s").blaming(late)
            time.sleep(min(0.001 + waited / 10, 0.2))
        return [json.loads(raw) for raw in self.store.multi_get(keys)]
