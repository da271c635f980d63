"""Decides which parts a node's leader sends next, by priority and with credit-based flow control."""

import heapq
import itertools
from collections.abc import Callable

PARTS_PER_REDUCER = 3  # enough to keep its link busy; more only fill the network's queues


class CreditQueue:
    """Sends the most urgent part first, as long as the bytes in flight are within the credit.

    Credit returns when a part has arrived. Any sooner, and parts would wait in the kernel's buffers, out of order. If
    it waited for the sum, two nodes could each spend all theirs on a tensor that the other has yet to push.
    """

    def __init__(self, credit: Callable[[], float]) -> None:
        self._credit = credit
        self._waiting: list[tuple[float, int, int, Callable[[], object]]] = []
        self._order, self._in_flight = itertools.count(), 0

    def add(self, priority: float, nbytes: int, send: Callable[[], object]) -> None:
        heapq.heappush(self._waiting, (-priority, next(self._order), nbytes, send))
        self.refund(0)

    def refund(self, nbytes: int) -> None:
        self._in_flight -= nbytes
        while self._waiting and (not self._in_flight or self._in_flight + self._waiting[0][2] <= self._credit()):
            _, _, nbytes, send = heapq.heappop(self._waiting)
            self._in_flight += nbytes
            send()
