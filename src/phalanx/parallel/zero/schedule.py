"""A collective schedule is the order in which all data-parallel ranks issue their ops, in rounds.

A trace is what one rank needed in one pass, in order. These pure functions guess a trace from the order of the modules,
and merge traces into a schedule that serves each of them in a single round.
"""

from collections.abc import Collection, Iterable, Sequence
from difflib import SequenceMatcher

Op = tuple[str, int]  # a kind, and the unit or module that it serves

GATHER, REDUCE = "gather", "reduce"
NORM, NORM_GRAD = "norm", "norm_grad"  # a synchronised BatchNorm's statistics, and their gradient
EXPERTS = "experts"  # a layer's experts serve whoever asks: in forward, in a recomputation or in backward
MASTER = "master"  # in no schedule: a rank asks for one parameter's master weights
TRAIN, EVAL = "train", "eval"  # the two modes: forward with backward, and forward alone

RESIDENT_UNITS = 2  # under ZeRO-3, the most recently used units stay gathered


def guess_trace(forward: Sequence[Op], trainable: Collection[int] | None, *, gathers: bool) -> list[Op]:
    """Returns the trace of a pass that reads units in the order of `forward`, and then, if any train, in reverse."""
    uses = list(forward)
    for kind, index in reversed(forward) if trainable else ():
        uses.append((NORM_GRAD if kind == NORM else kind, index))
        if kind == EXPERTS:  # it may be recomputed first
            uses.append((kind, index))
        if kind == GATHER and index in (trainable or ()):
            uses.append((REDUCE, index))
    trace: list[Op] = []
    resident: list[int] = []
    for kind, index in uses:
        if kind != GATHER or (gathers and index not in resident):
            trace.append((kind, index))
        if kind == GATHER:
            resident = [*(unit for unit in resident if unit != index), index][-RESIDENT_UNITS:]
    return _last_reductions(trace)


def merge(old: Sequence[Op], traces: Iterable[Sequence[Op]], *, keep_old: bool) -> list[Op]:
    """Returns one order that holds each trace, and every op of `old` somewhere.

    With `keep_old` it serves what the old order served too, unless a model that keeps changing its order
    would make it grow without end.
    """
    orders = [_last_reductions(trace) for trace in traces]
    limit = 2 * max(len(set(old)), *map(len, orders))
    merged = orders[0]
    for order in [*orders[1:], *([list(old)] if keep_old else [])]:
        if len(longer := _interleave(merged, order)) <= limit:
            merged = longer
    present = set(merged)
    return merged + [slot for slot in dict.fromkeys(old) if slot not in present]


def is_slack(order: Sequence[Op], trace: Sequence[Op]) -> bool:
    """Whether `order` is longer than any that `merge` would make for this trace."""
    slots = len(set(order))
    return len(order) > 3 * slots and len(order) > 2 * len(_last_reductions(trace)) + slots


def with_prefetch(order: Sequence[Op]) -> list[Op]:
    """Moves each all-gather ahead of the other ops since the previous all-gather."""
    schedule: list[Op] = []
    played = 0  # how much of the schedule is behind a rank that starts to use the latest gather
    for slot in order:
        if slot[0] == GATHER:
            schedule.insert(played, slot)
            played = len(schedule)
        else:
            schedule.append(slot)
    return schedule


def _last_reductions(trace: Sequence[Op]) -> list[Op]:
    """Keeps each unit's last reduction, since a trace notes one for every gradient."""
    last = {slot: position for position, slot in enumerate(trace)}
    return [slot for position, slot in enumerate(trace) if slot[0] != REDUCE or last[slot] == position]


def _interleave(first: list[Op], second: list[Op]) -> list[Op]:
    """Returns a short sequence of which both are subsequences."""
    for long, short in ((first, second), (second, first)):
        remaining = iter(long)
        if all(slot in remaining for slot in short):
            return long
    merged: list[Op] = []
    for verdict, a, a_end, b, b_end in SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        merged += first[a:a_end] if verdict == "equal" else first[a:a_end] + second[b:b_end]
    return merged
