"""Messages between processes that agree on no order, over Gloo's sends and receives.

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
_FOR_EVER = timedelta(days=3650)  # a link may be idle; the watchdog times whoever waits for it


class MessageHandler(Protocol):
    """Called on the links' threads."""

    def on_message(self, peer: int, header: Any, payload: Tensor | None) -> None: ...

    def on_goodbye(self, peer: int) -> None: ...

    def on_loss(self, peer: int, cause: str) -> None: ...


class MessageChannel:
    """Only one thread may send."""

    def __init__(self, meeting: StoreScope | None, rank: int, size: int, peers: Iterable[int]) -> None:
        """Collective. A process that is alone has no `meeting`."""
        stores = [meeting.corner(way).store for way in ("up", "down")] if meeting else []
        self._groups = [dist.ProcessGroupGloo(store, rank, size, _FOR_EVER) for store in stores]
        self._links = {peer: _Link(peer, *self._groups[:: 1 if peer > rank else -1]) for peer in peers}

    def listen(self, listener: MessageHandler) -> None:
        for link in self._links.values():
            link.start(listener)

    def send(self, peer: int, header: Any, payload: Tensor | None) -> None:
        """Never blocks. A message to a peer that has gone is dropped."""
        self._links[peer].send(header, payload)

    def tell_all(self, header: Any, payload: Tensor | None) -> None:
        for peer in self._links:
            self.send(peer, header, payload)

    def say_goodbye(self, peer: int | None = None) -> None:
        """To all, unless given one. A peer must answer with its own."""
        for link in self._links.values() if peer is None else [self._links[peer]]:
            link.say_goodbye()

    def close(self, seconds: float) -> None:
        """Waits that long for the goodbyes."""
        deadline = time.monotonic() + seconds
        for thread in (thread for link in self._links.values() for thread in link.threads):
            thread.join(max(deadline - time.monotonic(), 0))
        self._groups, self._links = [], {}


class _Link:
    def __init__(self, peer: int, outward: Any, inward: Any) -> None:
        """The groups are named for the way that payloads go. Headers go against it."""
        self._peer, self._outward, self._inward, self._is_open = peer, outward, inward, True
        self._leaving: SimpleQueue[Any] = SimpleQueue()  # each ends with None
        self._arriving: SimpleQueue[Any] = SimpleQueue()
        jobs = self._read_headers, self._read_payloads, self._watch_sends
        self.threads = [threading.Thread(target=job, name=f"phalanx-link-{peer}", daemon=True) for job in jobs]

    def start(self, listener: MessageHandler) -> None:
        self._listener = listener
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
        except RuntimeError:  # the reader hears of it too, after all that came before
            pass
        self._leaving.put(works)

    def say_goodbye(self) -> None:
        self.send(None, None)
        self._is_open = False
        self._leaving.put(None)

    def _watch_sends(self) -> None:
        while (works := self._leaving.get()) is not None:
            with suppress(RuntimeError):
                while works:
                    works.pop().wait()

    def _expect(self, nbytes: int, tag: int) -> tuple[Tensor, Any]:
        buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        group = self._outward if tag == _HEADERS else self._inward
        return buffer, group.recv([buffer], self._peer, tag) if nbytes else None

    def _read_headers(self) -> None:
        try:
            frames = deque(self._expect(FRAME, _HEADERS) for _ in range(_FRAMES_AHEAD))
            while True:
                frame, work = frames.popleft()
                work.wait()
                header, nbytes = json.loads(frame.numpy().tobytes())
                if header is None:
                    self._arriving.put(None)
                    return
                self._arriving.put((header, *((None, None) if nbytes is None else self._expect(nbytes, _PAYLOADS))))
                frames.append(self._expect(FRAME, _HEADERS))
        except Exception as error:
            self._arriving.put(error)

    def _read_payloads(self) -> None:
        try:
            while item := self._arriving.get():
                if isinstance(item, Exception):
                    raise item
                header, payload, work = item
                if work:
                    work.wait()
                self._listener.on_message(self._peer, header, payload)
        except Exception as error:
            self._listener.on_loss(self._peer, cause_of(error))
        else:
            self._listener.on_goodbye(self._peer)
