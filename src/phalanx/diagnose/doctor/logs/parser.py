"""Reads a log into attempts, and each attempt into the events that may explain it."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache

from phalanx.diagnose.doctor.advice import ADVICE
from phalanx.diagnose.doctor.dumps.table import CUE as TABLE_CUE
from phalanx.diagnose.doctor.dumps.table import Table
from phalanx.diagnose.doctor.findings import Evidence
from phalanx.diagnose.doctor.formatting import ranks_in, shorten
from phalanx.diagnose.doctor.inputs import Source
from phalanx.diagnose.doctor.logs import losses, tracebacks, watchdog
from phalanx.diagnose.doctor.logs.lines import Line, Who, owner_of, parse
from phalanx.diagnose.doctor.logs.prefilter import Sieve
from phalanx.diagnose.doctor.logs.tracebacks import Raised
from phalanx.diagnose.doctor.signatures import Role, Signature, table

EXCEPTION = Signature("rank_exception", Role.CAUSE, (), "", ADVICE["rank_exception"], "CPython")

_LAUNCHES = ("Setting OMP_NUM_THREADS environment", "Starting elastic_operator", "dist_world_size=", "BytePS launching")
_STARTS = (*_LAUNCHES, "will restart worker group", "using world size: ", "with resolved config", "* Running training")
_RESTARTS = ("DeepSpeed info: version", "Loaded checkpoint", "Resuming from", "Restarting worker group")
_ENDS = (
    *("train_runtime", "Training completed", "Training complete", "Training finished", "Finished training"),
    *("after training is done", "exiting program at iteration", "`Trainer.fit` stopped", "final epoch checkpoint"),
    *("worker group successfully finished", " minutes] datetime: "),
)
_SPAWNED, _EXITED = "spawned with command", "exits successfully"  # DeepSpeed's launcher, of each process
_SAVES = ("Model weights saved in", "is bigger than the maximum size per", "Saving the full checkpoint instead")
_ROOT_CAUSE = "Root Cause (first observed failure)"
_SUMMARY = ("(local_rank: ", "terminated with the following error", "closing signal SIG", _ROOT_CAUSE)
_SIGNS = {*_STARTS, *_RESTARTS, *_ENDS, _SPAWNED, _EXITED, *_SAVES, *_SUMMARY, *tracebacks.CHAINED}
_OF_LOSSES = set(losses.CUES)
_CODE = re.compile(r"""\++ |\s*(?:#|(?:raise|if|elif|except|assert|echo|grep|print)\b.*["'(])""")
_OF_A_PART = re.compile(r"(?:training|completed?|finished)(?: for)? (?i:epoch|fold|stage) \d")
_SIGNAL = re.compile(r"(?:exitcode *: |code = |code )-(\d+)")
_ENDED = re.compile(r"exitcode  : (?P<sign>-?)\d+ \(pid: (?P<pid>\d+)\)")
_RETOLD = 150  # lines in which a launcher retells a rank's traceback
_MOST_EVENTS, _MOST_ATTEMPTS = 2000, 100  # events of one signature in an attempt
_SURVIVED = 3  # steps
STALE = 10  # steps after which an error explains nothing; fewer may be output that was held back


@dataclass
class Event:
    signature: Signature
    role: Role
    line: Line
    summary: str
    evidence: tuple[Evidence, ...]
    culprits: list[Who]
    step: int | None
    advances: int
    is_fatal: bool
    is_survived: bool = False
    steps_after: int = 0


@dataclass
class Attempt:
    events: list[Event] = field(default_factory=list)
    series: losses.Losses = field(default_factory=losses.Losses)
    watchdogs: watchdog.Watchdogs = field(default_factory=watchdog.Watchdogs)
    counts: Counter[Signature] = field(default_factory=Counter)
    ranks: dict[int, int] = field(default_factory=dict)  # global by local, from the launcher's summary
    has_launcher: bool = False  # so a task of Slurm is a host
    failed_at: int | None = None  # in advances
    has_saved: bool = False  # by another route than the one that declined
    running: int = 0  # processes
    end: Line | None = None
    losses_at_end: int = 0

    @property
    def is_finished(self) -> bool:
        has_gone_on = self.series.count >= self.losses_at_end + STALE  # to another stage
        return (self.end is not None and not has_gone_on) or self.series.is_at_end

    def settle(self) -> None:
        """Marks the errors that the job went on from."""
        for event in self.events:
            event.steps_after = self.series.advances - event.advances
            event.is_fatal &= event.signature.fatal or event.steps_after < STALE
            went_on = event.steps_after >= _SURVIVED
            has_ended = self.end is not None and self.end.number > event.line.number
            event.is_survived = (went_on or has_ended) and not event.is_fatal and event.role is not Role.ASIDE


@dataclass
class Log:
    name: str
    attempts: list[Attempt] = field(default_factory=lambda: [Attempt()])
    table: Table = field(default_factory=Table)
    remarks: list[str] = field(default_factory=list)


def read_log(source: Source, sound_before: int = 0) -> Log:
    """The job's guard has cleared the rises in loss that began before that step."""
    log = Log(source.name, [Attempt(series=losses.Losses(sound_before))])
    reader, owner = _Reader(log), owner_of(source.name)
    cues = (*_signatures(), *sorted(_SIGNS), *tracebacks.CUES, *losses.CUES, *watchdog.CUES, TABLE_CUE)
    sieve = Sieve(dict.fromkeys(cues), reader.tracebacks.wants)
    for number, text, found in sieve.lines(source):
        if found or reader.tracebacks.wants(number):
            reader.read(parse(source.name, number, text, owner), found)
    log.attempts[-1].settle()
    if source.is_cut:
        log.remarks.append(f"{log.name} is cut short or damaged; what could be unpacked was read")
    if sieve.is_sampled:
        log.remarks.append(f"{log.name} repeats some lines so often that the later ones were sampled")
    return log


@cache
def _signatures() -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for index, signature in enumerate(table()):
        for cue in signature.cues:
            rows.setdefault(cue, []).append(index)
    return rows


class _Reader:
    def __init__(self, log: Log) -> None:
        self.log, self.tracebacks = log, tracebacks.Tracebacks()
        self._raised: dict[Who | None, Event] = {}  # each rank's last exception
        self._wrapping: set[Who | None] = set()  # the ranks whose next exception only passes on one that is known
        self._handled: dict[Who | None, Event] = {}  # the exception that a rank was handling when it raised its next
        self._reported: tuple[Who, int] | None = None  # the rank whose end a launcher is telling, and from which line
        self._closed: set[str] = set()  # the processes that the launcher itself ended
        self._is_at_root = False  # whether the launcher's summary has come to the rank that failed first

    def read(self, line: Line, cues: list[str]) -> None:
        if _OF_LOSSES.issuperset(cues) and not self.tracebacks.wants(line.number):
            return self.log.attempts[-1].series.read(line)
        raised = self.tracebacks.read(line)
        if raised is True or (not raised and _CODE.match(line.body)):
            return
        if not _SIGNS.isdisjoint(cues) and not raised:
            self._mark(line, set(cues))
        attempt = self.log.attempts[-1]
        if TABLE_CUE in cues:
            self.log.table.read(Evidence(line.file, line.number, line.body))
        if any(cue in cues for cue in watchdog.CUES):
            attempt.watchdogs.read(line)
        rows = sorted({index for cue in cues for index in _signatures().get(cue, ())})
        for signature in (table()[index] for index in rows):
            if match := signature.find(line.body, raised.innermost if raised else ""):
                return self._note(signature, line, match, raised or None)
        if raised:
            self._note(EXCEPTION, line, None, raised)
        elif not _OF_LOSSES.isdisjoint(cues):
            attempt.series.read(line)

    def _start_again(self, series: losses.Losses) -> Attempt:
        attempts = self.log.attempts
        attempts[-1].settle()
        attempts.append(Attempt(series=series, has_launcher=attempts[-1].has_launcher))
        del attempts[1:-_MOST_ATTEMPTS]
        self._raised, self._wrapping, self._reported, self._closed = {}, set(), None, set()
        self._handled = {}
        return attempts[-1]

    def _mark(self, line: Line, cues: set[str]) -> None:
        attempt = self.log.attempts[-1]
        starts, restarts = not cues.isdisjoint(_STARTS), not cues.isdisjoint(_RESTARTS)
        if (starts and attempt.series.advances) or ((starts or restarts) and attempt.failed_at is not None):
            attempt = self._start_again(losses.Losses())
        attempt.has_launcher |= not cues.isdisjoint(_LAUNCHES)
        attempt.running += (_SPAWNED in cues) - (_EXITED in cues)
        is_end = not cues.isdisjoint(_ENDS) and not _OF_A_PART.search(line.body)
        if is_end or (_EXITED in cues and attempt.running <= 0):
            attempt.end, attempt.losses_at_end = line, attempt.series.count
        attempt.has_saved |= not cues.isdisjoint(_SAVES)
        self._is_at_root |= _ROOT_CAUSE in cues
        if summary := re.search(r"rank +: (\d{1,7}) \(local_rank: (\d{1,7})\)", line.body):
            attempt.ranks.setdefault(int(summary[2]), int(summary[1]))
            self._reported = Who("rank", int(summary[1])), line.number
        if closed := re.search(r"Sending process (\d+) closing", line.body):
            self._closed.add(closed[1])
        if spawned := re.search(r"-- Process (\d{1,7}) terminated with the following error", line.body):
            self._reported = Who("local", int(spawned[1])), line.number
        if not cues.isdisjoint(tracebacks.CHAINED) and (earlier := self._raised.pop(line.who, None)):
            if earlier.signature is EXCEPTION:
                earlier.role, earlier.is_fatal = Role.HINT, False
                if tracebacks.HANDLING in cues:
                    self._handled[line.who] = earlier
            else:
                self._wrapping.add(line.who)

    def _note(self, signature: Signature, line: Line, match: re.Match[str] | None, raised: Raised | None) -> None:
        attempt = self.log.attempts[-1]
        if attempt.failed_at is not None and attempt.series.advances >= attempt.failed_at + STALE:
            attempt = self._start_again(attempt.series)  # with no banner
        if ended := _ENDED.search(line.body):
            is_root, self._is_at_root = self._is_at_root, False
            if ended["pid"] in self._closed or not (ended["sign"] or is_root):
                return
        role, summary, evidence = signature.role, signature.says, [line.around(match.start() if match else 0)]
        is_fatal = signature.fatal
        if raised:
            where = f" at {tracebacks.place_of(raised.frame)}" if raised.frame else ""
            summary = summary or f"Raised{where}: {shorten(raised.text, 200)}"
            evidence += [raised.frame.evidence] if raised.frame and not signature.victim else []
            is_fatal |= tracebacks.is_uncaught(line) and not raised.is_caught
            if signature is EXCEPTION and line.who in self._wrapping:
                role = Role.ECHO
            self._wrapping.discard(line.who)
            if (handled := self._handled.pop(line.who, None)) and signature.kind in ("timeout", "missing_rank"):
                handled.role = Role.CAUSE  # it then waited in vain for the others
        is_doubtful = raised.is_caught and signature is EXCEPTION if raised else tracebacks.is_notice(line.body)
        if is_doubtful and not is_fatal and role < Role.HINT:
            role = Role.HINT
        if signature.early and attempt.series.advances:
            if role is Role.HINT:
                return
            role, signature = Role.ECHO, _after_the_start(signature)
            summary = signature.says
        if (signal := signature.kind == "rank_killed" and _SIGNAL.search(line.body)) and signal[1] != "9":
            summary += f" The signal was number {signal[1]}."
        attempt.failed_at = attempt.series.advances if is_fatal else attempt.failed_at
        attempt.has_launcher |= "local_rank" in line.body
        attempt.counts[signature] += 1
        if attempt.counts[signature] > _MOST_EVENTS:
            if not is_fatal and attempt.counts[signature] % (_MOST_EVENTS // 2) == 1:  # room for those after them
                attempt.settle()
                attempt.events = [event for event in attempt.events if not event.is_survived]
                attempt.counts = Counter(event.signature for event in attempt.events)
            return
        culprits = _named(match) or self._blamed(signature, line, raised)
        series = attempt.series
        event = Event(signature, role, line, summary, tuple(evidence), culprits, series.step, series.advances, is_fatal)
        attempt.events.append(event)
        if raised:
            self._raised[line.who] = event

    def _blamed(self, signature: Signature, line: Line, raised: Raised | None) -> list[Who]:
        who, start = self._reported or (None, 0)
        if who and _ENDED.search(line.body):
            return [who]
        is_retold = raised and line.number < start + _RETOLD and (not line.who or line.who.scope == "task")
        speaker = who if who and is_retold else line.who
        speaker = Who("rank", raised.rank) if raised and raised.rank is not None else speaker
        return [speaker] if speaker and not signature.victim else []


def _named(match: re.Match[str] | None) -> list[Who]:
    for name, text in match.groupdict().items() if match else ():
        if text:
            return [
                Who("local" if name.startswith("local") else "task" if name == "task" else "rank", number)
                for number in ranks_in(text)
            ]
    return []


@cache
def _after_the_start(signature: Signature) -> Signature:
    says = "A rank could not reach another after training had begun. The log does not say what became of that one."
    return replace(signature, kind="missing_rank", says=says, advice=ADVICE["missing_rank"])
