"""Extracts the few entries that can explain a stall from one rank's dump, of any schema version."""

import math
import re
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

from phalanx.diagnose.doctor.findings import Evidence

_TRANSFER = re.compile(r"(send|recv)(?: (\d+)(?:->|<-)(\d+))?")
# The ranks of other collectives may pass different shapes.
_SAME_INPUT = re.compile(
    r"all_?reduce$|broadcast$|reduce$|_?all_?gather_(?:base|into_tensor|single)$|_reduce_scatter_base$"
)
_LIBRARY = re.compile(r"/torch/|/lib/python[\d.]+/(?!\w+-packages/)|^<|^\?|\.(?:so|c|cpp|h)\b")


class DumpEntry(NamedTuple):
    """One operation in a rank's dump."""

    entry: int  # from 1
    group: str
    sequence: int
    name: str  # without the backend and the ranks
    data: str  # what must be equal on all ranks that take part
    is_done: bool  # also after an error
    state: str  # "scheduled" for ever on Gloo
    peer: int | None  # of a send or receive, counted in the group
    created: int  # nanoseconds
    call_site: str

    @property
    def is_transfer(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def call(self) -> str:
        return f"{self.name} of {self.data}" if self.data else self.name


@dataclass
class Dump:
    """The summary of one rank's dump."""

    file: str
    damage: str = ""  # why it could not be read
    operations: list[DumpEntry] = field(default_factory=list)
    members: dict[str, str] = field(default_factory=dict)  # by group, as printed
    titles: dict[str, str] = field(default_factory=dict)
    ids: dict[str, str] = field(default_factory=dict)  # by group, this rank's own number for it
    issued: dict[str, int] = field(default_factory=dict)  # by group, the last collective's sequence number
    counters: dict[str, tuple[int, int]] = field(default_factory=dict)  # by number: enqueued and completed
    gloo: set[str] = field(default_factory=set)
    is_whole: bool = False  # it has every operation since the start

    def title(self, group: str) -> str:
        title = self.titles.get(group, "")
        return f"group {group}" + (f" ({title})" if title not in ("", "undefined") else "")

    def quote(self, operation: DumpEntry) -> Evidence:
        state = "retired" if operation.is_done else "not finished"
        where = f", from {operation.call_site}" if operation.call_site else ""
        text = f"{operation.call}, number {operation.sequence} in {self.title(operation.group)}, {state}{where}"
        return Evidence(self.file, operation.entry, text)


def summarize(file: str, raw: Any, window: int) -> Dump:
    """Keeps the last `window` entries, as many of the first unfinished ones, and each group's last."""
    raw = {"entries": raw} if isinstance(raw, list) and raw else raw
    if not isinstance(raw, dict) or not {"entries", "pg_config", "pg_status"} & raw.keys():
        raise KeyError("entries")
    dump, entries = Dump(file), raw.get("entries") or []
    for name, config in (raw.get("pg_config") or {}).items():
        config = config if isinstance(config, dict) else {"ranks": config}
        dump.members[str(name)], dump.titles[str(name)] = str(config.get("ranks", "")), str(config.get("desc", ""))
    for number, status in (raw.get("pg_status") or {}).items():
        dump.counters[str(number)] = int(status["last_enqueued_collective"]), int(status["last_completed_collective"])
    dump.is_whole = not entries or entries[0].get("record_id", -1) == 0
    ids = list(map(itemgetter("pg_id"), entries))
    last = dict(zip(ids, range(len(ids)), strict=True))
    unretired = [index for index, entry in enumerate(entries) if not entry.get("retired")]
    chosen = {*last.values(), *range(max(0, len(ids) - window), len(ids))}
    if unretired and unretired[0] < len(ids) - window:
        done = {entry["pg_id"]: index for index, entry in enumerate(entries) if _is_done(entry)}
        chosen.update([index for index in unretired if index > done.get(ids[index], -1)][:window])
    dump.operations = _with_completion(
        dump, [_operation(dump, index, entries[index]) for index in sorted(chosen)], entries
    )
    return dump


def _is_done(entry: dict[str, Any]) -> bool:
    return bool(entry.get("retired")) or entry.get("state") == "completed"


def _operation(dump: Dump, index: int, entry: dict[str, Any]) -> DumpEntry:
    group, title = entry.get("process_group") or (entry["pg_id"], "")
    group = str(group)
    backend, _, name = str(entry.get("profiling_name") or "collective").rpartition(":")
    dump.ids[group] = str(entry["pg_id"])
    dump.titles[group] = str(title) or dump.titles.get(group, "")
    if backend == "gloo":
        dump.gloo.add(group)
    sequence = dump.issued[group] = int(entry["collective_seq_id" if "collective_seq_id" in entry else "seq_id"])
    peer, data = None, ""
    if transfer := _TRANSFER.match(name):
        name, peer = transfer[1], int(transfer[3]) if transfer[3] else None
        sequence = int(entry.get("p2p_seq_id", sequence))
    if (transfer or _SAME_INPUT.match(name)) and (sizes := entry.get("input_sizes")):
        data = f"{'/'.join(entry.get('input_dtypes') or ())} {_elements(sizes)}".strip()
    state, created = str(entry.get("state"))[:20], int(entry.get("time_created_ns") or 0)
    return DumpEntry(index + 1, group, sequence, name, data[:200], _is_done(entry), state, peer, created, "")


def _elements(sizes: list[list[int]]) -> str:
    """Formats the total number of elements, which must match across ranks even where the shapes differ."""
    return f"[{sum(map(math.prod, sizes)):d}]"


def _with_completion(dump: Dump, operations: list[DumpEntry], entries: list[Any]) -> list[DumpEntry]:
    """Marks as done what the recorder leaves unmarked, and says where the program issued the rest.

    The transfers of a batch are never retired: a `coalesced` entry after them is, and stands for nothing else.
    """
    marked: list[DumpEntry] = []
    batches: dict[str, bool] = {}
    later: dict[str, int] = {}
    finished: set[str] = set()
    for index in reversed(range(len(operations))):
        each = operations[index]
        group = each.group
        if each.name == "coalesced" and (entries[each.entry - 1].get("is_p2p") or _follows_transfer(each, entries)):
            batches[group] = each.is_done
            continue
        if not each.is_transfer:
            # Numbers start again when a program makes its groups anew under the same names.
            later[group] = each.sequence if each.sequence <= later.get(group, each.sequence) else -1
        if later.get(group, 0) < 0:
            continue
        enqueued, completed = dump.counters.get(dump.ids[group], (1, 0))
        is_done = each.is_done or (0 < enqueued == completed and group not in dump.gloo)
        is_done = is_done or (batches.get(group, False) if each.is_transfer else group in finished)
        if is_done and not each.is_transfer and group not in dump.gloo:
            finished.add(group)
        call_site = _call_site(entries[each.entry - 1]) if not is_done or len(marked) < 8 else ""
        if call_site or is_done != each.is_done:
            each = each._replace(is_done=is_done, call_site=call_site)
        marked.append(each)
    return marked[::-1]


def _follows_transfer(operation: DumpEntry, entries: list[Any]) -> bool:
    return operation.entry > 1 and _TRANSFER.search(str(entries[operation.entry - 2].get("profiling_name"))) is not None


def _call_site(entry: dict[str, Any]) -> str:
    """Returns the innermost frame of an entry that is in the user's code."""
    for frame in entry.get("frames") or ():
        if isinstance(frame, dict) and not _LIBRARY.search(file := str(frame.get("filename", "?"))):
            return f"{file.rpartition('/')[2]}:{frame.get('line')} in {frame.get('name')}"[:200]
    return ""
