"""Parses one line of a log into the process that printed it and its message."""

import re
from typing import Literal, NamedTuple

from phalanx.diagnose.doctor.findings import Evidence
from phalanx.diagnose.doctor.formatting import shorten

_PREFIX = re.compile(
    r"""(?:
        \[\d{4}-\d\d-\d\d[ T][\d:.,]+Z?\]\ ?(?=\[rank)   # a collector's time
      | \d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)\ ?
      | \[[Rr]ank\ ?(?P<rank>\d{1,7})\]:\ ?              # torch
      | \[\d+,(?P<mpi>\d{1,7})\]<std(?:out|err)>:        # mpirun --tag-output
      | \[(?:default)?(?P<local>\d{1,7})\](?:<std...>)?: # torchrun --tee, horovodrun
      | \ *(?P<task>\d{1,7}):\                           # srun --label
      | (?P<host>[a-z0-9][a-z0-9.-]*\d):\                # pdsh
      | \(\w+\ pid=(?P<pid>\d+)[^)]*\)\                  # Ray
    )*""",
    re.VERBOSE,
)
_INLINE = re.compile(r"\[rank(\d{1,7})\]:|(?:\[|Error: )R(?:ank|ANK) (\d{1,7})(?:\]|[:,] )")


class ProcessId(NamedTuple):
    """Names a process. A local rank or a Slurm task equals the global rank only in some jobs."""

    scope: Literal["rank", "local", "task"]
    number: int


class LogLine(NamedTuple):
    file: str
    number: int
    text: str
    prefix: str
    body: str
    who: ProcessId | None
    process_key: tuple[str | None, ...]  # equal on the lines of one process

    @property
    def evidence(self) -> Evidence:
        return self.around(0)

    def around(self, offset: int) -> Evidence:
        """Quotes the line. A long one is quoted from near this offset in its body."""
        is_far = len(self.prefix) + offset > 160
        return Evidence(
            self.file, self.number, shorten("..." + self.body[max(0, offset - 60) :] if is_far else self.text)
        )


def parse(file: str, number: int, text: str, owner: ProcessId | None) -> LogLine:
    """Parses a line. `owner` is the process that the file belongs to, if its name tells."""
    match = _PREFIX.match(text)
    assert match
    who = owner
    if rank := match["rank"] or match["mpi"]:
        who = ProcessId("rank", int(rank))
    elif match["local"]:
        who = ProcessId("local", int(match["local"]))
    elif inline := ("ank" in text or "ANK" in text) and _INLINE.search(text):
        who = ProcessId("rank", int(inline[1] or inline[2]))
    elif match["task"]:
        who = ProcessId("task", int(match["task"]))
    return LogLine(file, number, text, match[0], text[match.end() :], who, match.groups())


def prefix_of(text: str) -> str:
    match = _PREFIX.match(text)
    return match[0] if match else ""


def owner_of(file: str) -> ProcessId | None:
    """Returns the process that a log file belongs to, if its path tells."""
    if match := re.search(r"attempt_\d+/(\d{1,7})/[^/]*$", file):
        return ProcessId("local", int(match[1]))
    match = re.search(r"(?<![a-z])(?<!node.)(?<!node)rank[-_.]?(\d{1,7})\b[^/]*(?:/std\w+(?:\.\w+)*)?$", file)
    return ProcessId("rank", int(match[1])) if match else None
