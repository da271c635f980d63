"""Reads the table that torch's early analysis script printed, which lists the ranks in each state of each operation."""

import re

from phalanx.diagnose.doctor.advice import ADVICE
from phalanx.diagnose.doctor.findings import Evidence, Finding
from phalanx.diagnose.doctor.formatting import ranks_in, shorten
from phalanx.errors import name_ranks

CUE = "NotIssued"

_FIELD = re.compile(r"""["'](\w+)["']: (?:["']([^"']*)["']|(\d+))""")


class OperationTable:
    """Finds the first operation in the table that did not finish."""

    def __init__(self) -> None:
        self.rows = 0
        self._seen: dict[str, set[int]] = {}  # by group, the ranks that are known to be in it
        self._finding: Finding | None = None

    def read(self, line: Evidence) -> None:
        row = {name: text or number for name, text, number in _FIELD.findall(line.text)}
        if self._finding or not {"profiling_name", "Retired", "Active", CUE} <= row.keys():
            return
        self.rows += 1
        active, retired = set(ranks_in(row["Active"])), set(ranks_in(row["Retired"]))
        members = self._seen.setdefault(row.get("pg_id", ""), set())
        name = f"{row['profiling_name']} (number {row.get('seq_id', '?')})"
        if stuck := active - retired:
            is_transfer = re.search("send|recv", name)
            absent = set() if is_transfer else set(ranks_in(row[CUE]))
            absent = absent & members if members else absent
            kind = "p2p_stall" if is_transfer else "missing_rank" if absent else "timeout"
            summary = f"{name} is the first operation that did not finish on {name_ranks(stuck)}"
            if retired:
                summary += f", though it did on {name_ranks(retired)}"
            summary += f", and {name_ranks(absent)} never issued it." if absent else "."
            quoted = f"{name}: retired {row['Retired']}, active {row['Active']}, not issued {row[CUE]}"
            evidence = (Evidence(line.file, line.line, shorten(quoted)),)
            culprits = tuple(sorted(stuck if is_transfer else absent))
            self._finding = Finding(kind, culprits, None, summary, ADVICE[kind], evidence)
        if not re.search("send|recv", name):
            members |= active | retired

    def findings(self) -> list[Finding]:
        return [self._finding] if self._finding else []
