"""One line of a log, parted into who printed it and what it says."""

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


class Who(NamedTuple):
    """A local rank or a task of Slurm is the global rank only in some jobs."""

    scope: Literal["rank", "local", "task"]
    number: int


class Line(NamedTuple):
    file: str
    number: int
    text: str
    prefix: str
    body: str
    who: Who | None
    voice: tuple[str | None, ...]  # equal on the lines of one process

    @property
    def evidence(self) -> Evidence:
        return self.around(0)

    def around(self, place: int) -> Evidence:
        """A long line is quoted from near this place in its body."""
        is_far = len(self.prefix) + place > 160
        return Evidence(
            self.file, self.number, shorten("..." + self.body[max(0, place - 60) :] if is_far else self.text)
        )


def parse(file: str, number: int, text: str, owner: Who | None) -> Line:
    """`owner` is whose file it is, if its name says."""
    match = _PREFIX.match(text)
    assert match
    who = owner
    if rank := match["rank"] or match["mpi"]:
        who = Who("rank", int(rank))
    elif match["local"]:
        who = Who("local", int(match["local"]))
    elif inline := ("ank" in text or "ANK" in text) and _INLINE.search(text):
        who = Who("rank", int(inline[1] or inline[2]))
    elif match["task"]:
        who = Who("task", int(match["task"]))
    return Line(file, number, text, match[0], text[match.end() :], who, match.groups())


def prefix_of(text: str) -> str:
    match = _PREFIX.match(text)
    return match[0] if match else ""


def owner_of(file: str) -> Who | None:
    if match := re.search(r"attempt_\d+/(\d{1,7})/[^/]*$", file):
        return Who("local", int(match[1]))
    match = re.search(r"(?<![a-z])(?<!node.)(?<!node)rank[-_.]?(\d{1,7})\b[^/]*(?:/std\w+(?:\.\w+)*)?$", file)
    return Who("rank", int(match[1])) if match else None
