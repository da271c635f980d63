"""Formats a verdict as text or JSON. Neither lets a control character of the input through."""

import json
import re
import signal
from dataclasses import asdict

from phalanx.diagnose.doctor.findings import Evidence, Finding, Verdict
from phalanx.errors import name_ranks

MOST_RANKS = 1 << 20
_HEADLINES = {"healthy": "healthy: no problem found", "unknown": "unknown: no cause found"}


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " if each.isspace() else "?" for each in text)


def shorten(text: str, most: int = 300) -> str:
    text = text.strip()
    return text if len(text) <= most else text[: most - 3] + "..."


def name_signal(number: int) -> str:
    return {each.value: each.name for each in signal.Signals}.get(number, f"signal {number}")


def ranks_in(text: str) -> list[int]:
    """Parses ranks from "0-3,7", "[1, 2]", "rank 1 and rank 0" or "{StragglerId(rank=1, node='a2')}"."""
    spans = re.findall(r"rank=(\d{1,7})()", text) or re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", text)
    ranks: set[int] = set()
    for first, last in spans:
        ranks.update(range(int(first), min(int(last or first) + 1, MOST_RANKS)))
        if len(ranks) > MOST_RANKS // 2:
            break
    return sorted(ranks)


def render(verdict: Verdict) -> str:
    lines = [] if verdict.status == "problem" else [_HEADLINES[verdict.status]]
    for number, finding in enumerate(verdict.findings):
        lines += _describe(finding, "also" if number else "problem")
    lines += [f"note: {remark}" for remark in verdict.remarks]
    return "\n".join(map(printable, lines))


def to_json(verdict: Verdict) -> str:
    return json.dumps(asdict(verdict), indent=2)


def _describe(finding: Finding, label: str) -> list[str]:
    who = f" on {name_ranks(finding.ranks)}" if finding.ranks else ""
    when = "" if finding.step is None else f" at step {finding.step}"
    lines = [f"{label}: {finding.kind}{who}{when}", f"  {finding.summary}", f"  What to do: {finding.advice}"]
    return [*lines, *(line for evidence in finding.evidence for line in _quote(evidence))]


def _quote(evidence: Evidence) -> list[str]:
    first, *rest = evidence.text.split("\n")
    place = evidence.file if evidence.line is None else f"{evidence.file}:{evidence.line}"
    return [f"    {place}: {first}", *(f"      {line}" for line in rest)]
