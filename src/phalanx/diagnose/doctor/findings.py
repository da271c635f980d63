"""Defines the doctor's conclusions. Their JSON form is public."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["healthy", "problem", "unknown"]


@dataclass(frozen=True)
class Evidence:
    file: str
    line: int | None  # from 1; in a record or a dump, the entry's number
    text: str


@dataclass(frozen=True)
class Finding:
    kind: str
    ranks: tuple[int, ...]  # the culprits, never their victims; empty if the input does not say
    step: int | None
    summary: str
    advice: str
    evidence: tuple[Evidence, ...] = ()


@dataclass(frozen=True)
class Verdict:
    status: Status
    findings: tuple[Finding, ...] = ()  # first cause first
    remarks: tuple[str, ...] = ()  # what was read, what was not, and why the status is unknown
