"""Lines up the ranks' dumps: which ranks are in each group, and how far each of them got."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from phalanx.diagnose.doctor.dumps.schema import Dump, DumpEntry
from phalanx.diagnose.doctor.findings import Evidence
from phalanx.diagnose.doctor.formatting import MOST_RANKS
from phalanx.errors import name_ranks


def rank_in(file: str) -> int | None:
    """Returns the rank in a dump's file name, where torch puts it last. The dump itself does not hold it."""
    path = Path(file)
    named = re.findall(r"rank[-_.]?(\d+)", path.name) or re.findall(r"\d+", path.name)
    named = named or re.findall(r"rank[-_.]?(\d+)$", path.parent.name)
    return int(named[-1]) if named and int(named[-1]) < MOST_RANKS else None


class JobDumps:
    """The dumps of one job, by rank."""

    def __init__(self, dumps: Sequence[Dump]) -> None:
        self.dumps: dict[int, Dump] = {}
        self.damaged: dict[int, Dump] = {}
        self.remarks: list[str] = []
        self._listed = cache(
            lambda text: [rank for rank in map(int, re.findall(r"\d{1,7}", text)) if rank < MOST_RANKS]
        )
        self._assign_ranks(dumps)
        self.members: dict[str, list[int]] = {}
        for group, text in {each for dump in self.dumps.values() for each in dump.members.items()}:
            self.members[group] = max(self.members.get(group, []), self._listed(text), key=len)
        known = [*self.dumps, *self.damaged, *(max(ranks) for ranks in self.members.values() if ranks)]
        self.size = max(known, default=-1) + 1
        self.absent = [rank for rank in range(self.size) if rank not in self.dumps]
        # Ranks are blamed for leaving no dump only if as many left one. Else the doctor was given part of them.
        is_alone = len(dumps) == 1 and not any(self.members.values())
        self.most_blamed = 0 if is_alone else len(self.dumps)
        self.collectives: dict[tuple[str, int], dict[int, DumpEntry]] = defaultdict(dict)
        self.users: dict[str, list[int]] = defaultdict(list)
        # The groups with transfers. Some versions count those too, so that finished collectives need not line up.
        self.mixed: set[str] = set()
        for rank, dump in sorted(self.dumps.items()):
            for group in dump.ids:
                self.users[group].append(rank)
            for operation in dump.operations:
                if operation.is_transfer:
                    self.mixed.add(operation.group)
                else:
                    self.collectives[operation.group, operation.sequence][rank] = operation
        self.guessed = {group for group in self.users if not self.members.get(group)}
        for group in list(self.guessed):  # Gloo's dumps, and old ones, do not list a group's ranks
            if group == "0" or self.dumps[self.users[group][0]].titles[group] == "default_pg":
                self.members[group] = list(range(self.size))
                self.guessed.remove(group)
            else:
                self.members[group] = self.users[group]

    def _assign_ranks(self, dumps: Sequence[Dump]) -> None:
        """Assigns each dump to its rank, keeping a rank's latest."""
        repeated = set()
        for dump in sorted(dumps, key=lambda dump: dump.operations[-1].created if dump.operations else 0):
            rank = rank_in(dump.file)
            if rank is None and not dump.damage:
                groups = [set(ranks) for text in dump.members.values() if (ranks := self._listed(text))]
                shared = set.intersection(*groups) if groups else set()
                rank = min(shared, default=0) if len(shared) == 1 or len(dumps) == 1 else None
                if len(shared) != 1:
                    outcome = "was left out" if rank is None else f"is taken as rank {rank}'s"
                    self.remarks.append(f"{dump.file} has no rank at the end of its name, and {outcome}")
            if rank is not None:
                if rank in self.dumps and not dump.damage:
                    repeated.add(rank)
                by_rank = self.damaged if dump.damage else self.dumps
                by_rank[rank] = dump
        if repeated:
            self.remarks.append(f"{name_ranks(repeated)} left several dumps, of which the latest was read")

    def issued(self, rank: int, group: str) -> int | None:
        """Returns the number of the last collective that a rank issued in a group, if its dump tells."""
        dump = self.dumps[rank]
        if group in dump.issued:
            return dump.issued[group]
        # A dump of unfinished operations alone has counters by the rank's own number for a group. A rank that has
        # the same numbers as another is taken to have made its groups in the same order.
        for other in map(self.dumps.__getitem__, self.users[group][:16]):
            number = other.ids[group]
            if group not in other.gloo and number in dump.counters and other.counters.keys() == dump.counters.keys():
                return None if number in dump.ids.values() else dump.counters[number][0]
        return 0 if dump.is_whole else None

    def last_entries(self, ranks: Iterable[int]) -> tuple[Evidence, ...]:
        """Quotes each rank's last entry, or the reason why its dump cannot be read."""
        evidence = []
        for rank in ranks:
            dump = self.dumps.get(rank) or self.damaged.get(rank)
            if dump and dump.operations:
                last = dump.quote(dump.operations[-1])
                evidence.append(Evidence(dump.file, last.line, f"its last: {last.text}"))
            elif dump:
                evidence.append(Evidence(dump.file, None, dump.damage or "no operation is open"))
        return tuple(evidence)

    def peer(self, rank: int, operation: DumpEntry) -> int | None:
        """Returns the global rank at the other end of a transfer, if it is known."""
        members = self.members[operation.group]
        if operation.peer is not None and (operation.group in self.guessed or operation.peer >= len(members)):
            return operation.peer if operation.peer < MOST_RANKS and operation.peer != rank else None
        if operation.peer is not None:
            return members[operation.peer]
        return members[members[0] == rank] if len(members) == 2 else None
