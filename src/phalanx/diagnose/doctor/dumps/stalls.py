"""Turns the wait graph of a job's dumps into findings."""

from collections import Counter
from collections.abc import Iterable

from phalanx.diagnose.doctor.advice import ADVICE
from phalanx.diagnose.doctor.dumps.job import JobDumps
from phalanx.diagnose.doctor.dumps.waits import DumpWaits
from phalanx.diagnose.doctor.findings import Evidence, Finding
from phalanx.diagnose.doctor.majority import find_minority
from phalanx.diagnose.doctor.wait_graph import OpId, Stall
from phalanx.errors import name_ranks


class DumpStalls:
    """Explains a stall by its missing ranks and its deadlocks, or else by an operation that all ranks are in."""

    def __init__(self, job: JobDumps) -> None:
        waits = DumpWaits(job)
        self._job, self._graph, self._entries, self._blocked = job, waits.graph, waits.entries, waits.blocked

    def findings(self) -> list[Finding]:
        graph = self._graph
        found = [self._missing(graph.culprits)] if graph.culprits else []
        found += [self._deadlock(stall) for stall in graph.stalls if stall.is_deadlock][:2]
        if found or not graph.stalls:
            return found
        return [self._hung([op for stall in graph.stalls for op in stall.ops])]

    def _describe(self, op: OpId) -> str:
        inside = self._entries[op]
        rank, entry = next(iter(inside.items()))
        verb = "waits" if len(inside) == 1 else "wait"
        group = self._job.dumps[rank].title(op.group)
        if op.pair is None:
            return f"{name_ranks(inside)} {verb} in {entry.name} number {entry.sequence} of {group}"
        sender, receiver = ("an unknown rank" if each is None else f"rank {each}" for each in op.pair)
        return f"{name_ranks(inside)} {verb} in a transfer from {sender} to {receiver} in {group}"

    def _quote(self, ops: Iterable[OpId]) -> tuple[Evidence, ...]:
        firsts = (next(iter(self._entries[op].items())) for op in ops)
        return tuple(self._job.dumps[rank].quote(entry) for rank, entry in firsts)

    def _missing(self, ranks: list[int]) -> Finding:
        job = self._job
        with_dump = [rank for rank in ranks if rank in job.dumps]
        culprits = ranks if len(ranks) - len(with_dump) <= (len(with_dump) or job.most_blamed) else with_dump
        blamed = set(culprits or ranks)
        ops = [op for op in self._entries if not blamed.isdisjoint(self._graph.absent(op))]
        op = max(ops, key=lambda each: (each.pair is None, len(self._entries[each])))
        waiting, evidence = _sentence(self._describe(op)), self._quote([op])
        if not culprits:
            summary = f"{waiting}, and too few ranks' dumps are here to say for whom."
            return Finding("timeout", (), None, summary, "Give the doctor every rank's dump.", evidence)
        summary = f"{waiting}, which {name_ranks(blamed.intersection(self._graph.absent(op)))} did not reach."
        if others := len(self._blocked) - len(self._entries[op]):
            summary += f" The waiting of {others:,} more also ends at {name_ranks(culprits)}."
        if without_dump := [rank for rank in culprits if rank not in job.dumps]:
            summary += f" There is no readable dump of {name_ranks(without_dump)}."
        evidence += job.last_entries(culprits[:2])
        kind = "p2p_stall" if op.pair and not without_dump else "missing_rank"
        return Finding(kind, tuple(culprits), None, summary, ADVICE[kind], evidence)

    def _deadlock(self, stall: Stall) -> Finding:
        if any(op.pair for op in stall.ops):
            kind, culprits = "p2p_stall", tuple(stall.ranks)
        else:
            kind = "collective_mismatch"
            culprits, _ = find_minority({rank: self._blocked[rank][-1] for rank in stall.ranks})
        shown = sorted(stall.ops, key=lambda op: len(self._entries[op]))[:3]
        summary = f"Ranks wait for each other: {'; '.join(map(self._describe, shown))}."
        return Finding(kind, culprits, None, summary, ADVICE[kind], self._quote(shown))

    def _hung(self, ops: list[OpId]) -> Finding:
        """Explains operations that every rank is in, so that the fault is below the program."""
        suspects = {op: self._suspects(op) for op in ops}
        op = max(ops, key=lambda each: (bool(suspects[each]), len(self._entries[each])))
        summary, evidence = f"{_sentence(self._describe(op))}.", self._quote([op])
        if culprits := tuple(sorted({rank for ranks in suspects.values() for rank in ranks})):
            summary += f" All issued it, but {name_ranks(culprits)} did not start it, or stopped before the others."
            return Finding("missing_rank", culprits, None, summary, ADVICE["missing_rank"], evidence)
        if op.pair:
            sizes = {each.data for each in self._entries[op].values()}
            if len(sizes) > 1:
                summary += f" The two sides differ: {' and '.join(sorted(sizes))}."
            return Finding("p2p_stall", tuple(self._entries[op]), None, summary, ADVICE["p2p_stall"], evidence)
        summary += " No rank is known to be missing from it, and none has finished it."
        advice = "If the job was running when it was dumped, this is normal. If not, check the network and the GPUs."
        return Finding("timeout", (), None, summary, advice, evidence)

    def _suspects(self, op: OpId) -> list[int]:
        """Returns the ranks that did not start a collective, or that issued fewer after it than most others."""
        if op.pair:
            return []
        inside = self._entries[op]
        unstarted = [rank for rank, each in inside.items() if each.state != "started"]
        if 0 < len(unstarted) < len(inside):
            return unstarted
        issued = {rank: self._job.dumps[rank].issued[op.group] for rank in inside}
        usual, count = Counter(issued.values()).most_common(1)[0]
        return [rank for rank, number in issued.items() if number < usual] if count > len(inside) / 2 else []


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
