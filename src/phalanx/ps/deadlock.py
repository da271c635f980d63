"""Finds workers that wait for each other's tensors, long before the timeout would.

A worker that has waited a while posts its tensor, and those of the others' that it has not pushed. If each of some
workers waits for a tensor that one of them lacks, none can be the first to go on. That holds of old posts too.
"""

import json
import threading
from collections.abc import Callable
from contextlib import suppress

from phalanx.distributed.store_scope import StoreScope
from phalanx.ps.progress_thread import Ticket

PATIENCE_SECONDS = 2.0


class Noticeboard:
    def __init__(self, meeting: StoreScope, rank: int, workers: int) -> None:
        self._store, self._rank, self._keys = meeting.store, rank, [str(worker) for worker in range(workers)]
        self._store.set(str(rank), "null")

    def post(self, ticket: Ticket, has_pushed: Callable[[str], bool]) -> str | None:
        """Returns why the wait for `ticket` will never end, if that is certain."""
        threads = (thread for thread in threading.enumerate() if not thread.name.startswith("phalanx"))
        if any(not thread.daemon and thread is not threading.current_thread() for thread in threads):
            return None  # another thread of the script's may yet push
        with suppress(RuntimeError):  # the store's host is lost, which the links will tell
            found = enumerate(map(json.loads, self._store.multi_get(self._keys)))
            posts = {rank: post for rank, post in found if post}
            lacking = sorted({key for key, _, _ in posts.values() if not has_pushed(key)})
            posts[self._rank] = [ticket.key, ticket.label, lacking]
            self._store.set(str(self._rank), json.dumps(posts[self._rank]))
            while True:
                lackers = {key: rank for rank, (_, _, keys) in posts.items() for key in keys}
                if not (free := [rank for rank, (key, _, _) in posts.items() if key not in lackers]):
                    break
                for rank in free:
                    del posts[rank]
            if self._rank in posts:
                other = f"rank {lackers[ticket.key]} has not pushed: it waits for {posts[lackers[ticket.key]][1]}"
                return f"rank {self._rank} waits for {ticket.label}, which {other}"
        return None
