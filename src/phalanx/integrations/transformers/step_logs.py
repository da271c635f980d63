"""Makes a `self.log` inside a trainer's own step give the values of the global batch, and not those of rank 0's share.

The calls are held back until the step ends, since some ranks may not make them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from phalanx.integrations import scalars
from phalanx.integrations.loader import Share
from phalanx.integrations.ranks import DataLayout, LoopRanks
from phalanx.model.losses import Addend, Addends, Kind, LossTrace, guess
from phalanx.model.losses.interpretation import first_problem

_EXCHANGE = "the logs of a step"


class _Call(NamedTuple):
    log: Callable[[dict[str, Any]], None]
    logs: dict[str, Any]
    addends: dict[str, Addends]  # of the scalars among `logs`


class StepLogs:
    def __init__(self, ranks: LoopRanks, layout: DataLayout) -> None:
        self._ranks, self._layout = ranks, layout
        self._held: list[_Call] | None = None
        self._samples = 0

    def log(self, log: Callable[[dict[str, Any]], None], logs: dict[str, Any], trace: LossTrace | None) -> None:
        if self._held is None or trace is None:
            return log(logs)
        with trace.paused():
            addends = {name: self._addends(value, trace) for name, value in logs.items() if _is_scalar(value)}
        return self._held.append(_Call(log, dict(logs), addends))

    @contextmanager
    def holding(self, trainer: Any, share: Share) -> Iterator[None]:
        """Surrounds a step on every rank, and afterwards logs what any rank has logged in it."""
        calls: list[_Call] = []
        self._held, self._samples = calls, share.own
        try:
            yield
        finally:
            self._held = None
        seen: Counter[str] = Counter()
        keys: list[dict[str, str]] = []  # they tell apart the values that one step logs under one name
        own: dict[str, Any] = {}
        for call in calls:
            seen.update(call.addends.keys())
            keys.append({name: f"{seen[name]} {name}" for name in call.addends})
            parts = scalars.describe([*call.addends.values()], trainer.args.device) if call.addends else []
            own.update(zip(keys[-1].values(), parts, strict=True))
        values = self._combined(own, share)
        for call, named in zip(calls, keys, strict=True):
            call.log(call.logs | {name: _like(call.logs[name], values.pop(key)) for name, key in named.items()})
        if values:  # from a branch that only other ranks took
            trainer.log({key.partition(" ")[2]: value for key, value in values.items()})

    def _addends(self, value: Any, trace: LossTrace) -> Addends:
        traced = trace.as_traced(value)
        if isinstance(traced, Tensor) and not first_problem(trace.addends(traced)):
            return guess(traced, trace, self._samples).apply(traced, trace, self._samples)
        return [Addend(Kind.FIXED, value)]

    def _combined(self, own: Mapping[str, scalars.Part], share: Share) -> dict[str, float]:
        if share.own:
            by_rank = self._ranks.sync.synchronize(_EXCHANGE, [share.own, own])
        else:
            by_rank = self._ranks.stand_by(_EXCHANGE)
        reports, values = self._layout.of_shares(by_rank), {}
        for key in dict.fromkeys(key for _, parts in reports for key in parts):
            samples, parts = zip(*((size, parts[key]) for size, parts in reports if key in parts), strict=True)
            values[key] = scalars.combine(parts, samples)
        return values


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


def _like(own: Any, value: float) -> Any:
    """A value on which the ranks agree keeps its type."""
    if isinstance(own, Tensor) and own.is_floating_point():
        return own.new_full(own.shape, value)
    return own if own == value else value
