"""Loads `signatures.toml`, the table of messages that tools print when a job fails, and looks lines up in it."""

import functools
import re
import tomllib
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from phalanx.diagnose.doctor.advice import ADVICE


class SignatureRole(IntEnum):
    """How much a line explains. A fault with one role makes other ranks print lines with the later roles."""

    CAUSE = 0  # says why
    KILL = 1  # a process died of a signal
    NETWORK = 2  # a connection failed, as it also does when the other end has died
    WAIT = 3  # a rank gave up waiting
    HINT = 4  # healthy jobs print it too, so it only explains a failure that nothing else does
    SECONDARY = 5  # follows from some failure
    NONFATAL = 6  # a problem that does not end the job


@dataclass(frozen=True)
class Signature:
    kind: str
    role: SignatureRole
    cues: tuple[str, ...]  # a line has one of these, letter for letter
    says: str
    advice: str
    source: str
    pattern: str = ""  # and matches this; groups `ranks`, `local` and `task` hold the culprits
    raised_in: str = ""  # and is an exception whose innermost frame is in this file
    fatal: bool = False  # the job cannot have gone on after it
    victim: bool = False  # the rank that prints it need not be at fault
    early: bool = False  # once steps have been taken, it only shows that a peer has gone

    def find(self, text: str, frame: str = "") -> re.Match[str] | None:
        cue = next((cue for cue in self.cues if cue in text), None)
        return None if cue is None or self.raised_in not in frame else re.search(self.pattern or re.escape(cue), text)


@functools.cache
def table() -> tuple[Signature, ...]:
    """Returns the signatures in order of priority: the first that matches a line applies."""
    rows = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["signature"]
    return tuple(
        Signature(
            **{"advice": ADVICE[row["kind"]], **row, "role": SignatureRole[row["role"]], "cues": tuple(row["cues"])}
        )
        for row in rows
    )


def classify(text: str) -> Signature | None:
    """Returns the signature of the cause that an exception's text names. A timeout or a lost peer names none."""
    return next(
        (each for each in table() if each.role in (SignatureRole.CAUSE, SignatureRole.NETWORK) and each.find(text)),
        None,
    )
