"""Carries messages between processes that agree on no order, over Gloo's sends and receives.

A message is a JSON header in a frame of fixed size, then any number of bytes. Each link keeps their order. Gloo says
that an operation has ended only to a thread that waits for it, so a link has one thread for each kind of wait.

Gloo sends bytes only once the receiver has asked for them, and that request must not queue behind payloads going the
other way. So a link has two connections, and each direction of each carries either payloads or small messages.

Invariant: both ends of a link say goodbye before either lets go of it, which ends all its threads. One that returned
from Gloo while Python exits would abort the process.
"""

import json
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from phalanx.distributed.group import cause_of
from phalanx.distributed.store_scope import StoreScope
from phalanx.runtime.buffers import as_bytes

FRAME = 512
_HEADERS, _PAYLOADS = 0, 1  # tags
_FRAMES_AHEAD = 16  # Gloo sends only into a receive that has been posted
_NO_TIMEOUT = timedelta(days=3650)  # a link may be idle; the watchdog times whoever waits for it


class MessageHandler(Protocol):
    """Receives a channel's events, on the links' threads."""

    def on_message(self, peer: int, header: Any, payload: Tensor | None) -> None: ...

    def on_goodbye(self, peer: int) -> None: ...

    def on_disconnect(self, peer: int, cause: str) -> None: ...


class MessageChannel:
    """A process's links to its peers. Only one thread may send."""

    def __init__(self, scope: StoreScope | None, rank: int, size: int, peers: Iterable[int]) -> None:
        """Making one is collective. A process that is alone has no `scope`."""
        stores = [scope.child(way).store for way in ("up", "down")] if scope else []
        self._groups = [dist.ProcessGroupGloo(store, rank, size, _NO_TIMEOUT) for store in stores]
        self._links = {}
        for peer in peers:
            outward, inward = self._groups if peer > rank else reversed(self._groups)
            self._links[peer] = _Link(peer, outward, inward)

    def listen(self, handler: MessageHandler) -> None:
        for link in self._links.values():
            link.start(handler)

    def send(self, peer: int, header: Any, payload: Tensor | None) -> None:
        """Sends without blocking. A message to a peer that has gone is dropped."""
        self._links[peer].send(header, payload)

    def send_to_all(self, header: Any, payload: Tensor | None) -> None:
        for peer in self._links:
            self.send(peer, header, payload)

    def say_goodbye(self, peer: int | None = None) -> None:
        """Ends the messages to `peer`, or to all peers. Each must answer with its own goodbye."""
        for link in self._links.values() if peer is None else [self._links[peer]]:
            link.say_goodbye()

    def close(self, seconds: float) -> None:
        """Waits up to `seconds` for the peers' goodbyes, and drops the links."""
        deadline = time.monotonic() + seconds
        for thread in (thread for link in self._links.values() for thread in link.threads):
            thread.join(max(deadline - time.monotonic(), 0))
        self._groups, self._links = [], {}


class _Link:
    def __init__(self, peer: int, outward: Any, inward: Any) -> None:
        """The groups are named for the way that payloads go. Headers go against it."""
        self._peer, self._outward, self._inward, self._is_open = peer, outward, inward, True
        self._sends: SimpleQueue[Any] = SimpleQueue()  # each ends with None
        self._receives: SimpleQueue[Any] = SimpleQueue()
        loops = self._read_headers, self._read_payloads, self._watch_sends
        self.threads = [threading.Thread(target=loop, name=f"phalanx-link-{peer}", daemon=True) for loop in loops]

    def start(self, handler: MessageHandler) -> None:
        self._handler = handler
        for thread in self.threads:
            thread.start()

    def send(self, header: Any, payload: Tensor | None) -> None:
        if not self._is_open:
            return
        text = json.dumps([header, None if payload is None else payload.nbytes], separators=(",", ":")).encode()
        assert len(text) <= FRAME, text
        frame, works = torch.frombuffer(bytearray(text.ljust(FRAME)), dtype=torch.uint8), []
        try:
            works.append(self._inward.send([frame], self._peer, _HEADERS))
            if payload is not None and payload.nbytes:
                works.append(self._outward.send([as_bytes(payload)], self._peer, _PAYLOADS))
        except RuntimeError:  # the reader thread gets the error too, after all that came before
            pass
        self._sends.put(works)

    def say_goodbye(self) -> None:
        self.send(None, None)
        self._is_open = False
        self._sends.put(None)

    def _watch_sends(self) -> None:
        while (works := self._sends.get()) is not None:
            with suppress(RuntimeError):
                while works:
                    works.pop().wait()

    def _post_receive(self, nbytes: int, tag: int) -> tuple[Tensor, Any]:
        buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        group = self._outward if tag == _HEADERS else self._inward
        return buffer, group.recv([buffer], self._peer, tag) if nbytes else None

    def _read_headers(self) -> None:
        try:
            frames = deque(self._post_receive(FRAME, _HEADERS) for _ in range(_FRAMES_AHEAD))
            while True:
                frame, work = frames.popleft()
                work.wait()
                header, nbytes = json.loads(frame.numpy().tobytes())
                if header is None:
                    self._receives.put(None)
                    return
                payload, receive = (None, None) if nbytes is None else self._post_receive(nbytes, _PAYLOADS)
                self._receives.put((header, payload, receive))
                frames.append(self._post_receive(FRAME, _HEADERS))
        except Exception as error:
            self._receives.put(error)

    def _read_payloads(self) -> None:
        try:
            while item := self._receives.get():
                if isinstance(item, Exception):
                    raise item
                header, payload, work = item
                if work:
                    work.wait()
                self._handler.on_message(self._peer, header, payload)
        except Exception as error:
            self._handler.on_disconnect(self._peer, cause_of(error))
        else:
            self._handler.on_goodbye(self._peer)
