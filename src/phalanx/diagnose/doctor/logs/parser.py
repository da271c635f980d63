"""Splits a log into attempts, and finds in each attempt the events that may explain it."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache

from phalanx.diagnose.doctor.advice import ADVICE
from phalanx.diagnose.doctor.dumps.table import CUE as TABLE_CUE
from phalanx.diagnose.doctor.dumps.table import OperationTable
from phalanx.diagnose.doctor.findings import Evidence
from phalanx.diagnose.doctor.formatting import ranks_in, shorten
from phalanx.diagnose.doctor.inputs import InputStream
from phalanx.diagnose.doctor.logs import losses, tracebacks, watchdog
from phalanx.diagnose.doctor.logs.lines import LogLine, ProcessId, owner_of, parse
from phalanx.diagnose.doctor.logs.prefilter import Prefilter
from phalanx.diagnose.doctor.logs.tracebacks import LoggedException
from phalanx.diagnose.doctor.signatures import Signature, SignatureRole, table

EXCEPTION = Signature("rank_exception", SignatureRole.CAUSE, (), "", ADVICE["rank_exception"], "CPython")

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
_MARKERS = {*_STARTS, *_RESTARTS, *_ENDS, _SPAWNED, _EXITED, *_SAVES, *_SUMMARY, *tracebacks.CHAINED}
_OF_LOSSES = set(losses.CUES)
_CODE = re.compile(r"""\++ |\s*(?:#|(?:raise|if|elif|except|assert|echo|grep|print)\b.*["'(])""")
_OF_A_PART = re.compile(r"(?:training|completed?|finished)(?: for)? (?i:epoch|fold|stage) \d")
_SIGNAL = re.compile(r"(?:exitcode *: |code = |code )-(\d+)")
_ENDED = re.compile(r"exitcode  : (?P<sign>-?)\d+ \(pid: (?P<pid>\d+)\)")
_REPRINT_LINES = 150  # lines in which a launcher reprints a rank's traceback
_MOST_EVENTS, _MOST_ATTEMPTS = 2000, 100  # events of one signature in an attempt
_SURVIVED = 3  # steps
STALE = 10  # steps after which an error explains nothing; fewer may be output that was held back


@dataclass
class LogEvent:
    """A line that matches a signature, or an exception."""

    signature: Signature
    role: SignatureRole
    line: LogLine
    summary: str
    evidence: tuple[Evidence, ...]
    culprits: list[ProcessId]
    step: int | None
    advances: int
    is_fatal: bool
    is_survived: bool = False
    steps_after: int = 0


@dataclass
class LoggedAttempt:
    """What a log shows of one start of the job."""

    events: list[LogEvent] = field(default_factory=list)
    series: losses.LossSeries = field(default_factory=losses.LossSeries)
    watchdogs: watchdog.NcclWatchdogLines = field(default_factory=watchdog.NcclWatchdogLines)
    counts: Counter[Signature] = field(default_factory=Counter)
    ranks: dict[int, int] = field(default_factory=dict)  # global by local, from the launcher's summary
    has_launcher: bool = False  # so a task of Slurm is a node
    failed_at: int | None = None  # in advances
    has_saved: bool = False  # by another route than the one that declined
    running: int = 0  # processes
    end: LogLine | None = None
    losses_at_end: int = 0

    @property
    def is_finished(self) -> bool:
        has_gone_on = self.series.count >= self.losses_at_end + STALE  # to another stage
        return (self.end is not None and not has_gone_on) or self.series.is_at_end

    def mark_survived(self) -> None:
        """Marks the errors that the job went on from."""
        for event in self.events:
            event.steps_after = self.series.advances - event.advances
            event.is_fatal &= event.signature.fatal or event.steps_after < STALE
            went_on = event.steps_after >= _SURVIVED
            has_ended = self.end is not None and self.end.number > event.line.number
            event.is_survived = (
                (went_on or has_ended) and not event.is_fatal and event.role is not SignatureRole.NONFATAL
            )


@dataclass
class Log:
    name: str
    attempts: list[LoggedAttempt] = field(default_factory=lambda: [LoggedAttempt()])
    table: OperationTable = field(default_factory=OperationTable)
    remarks: list[str] = field(default_factory=list)


def read_log(source: InputStream, sound_before: int = 0) -> Log:
    """Parses a log. The job's guard has cleared the rises in loss that began before step `sound_before`."""
    log = Log(source.name, [LoggedAttempt(series=losses.LossSeries(sound_before))])
    reader, owner = _LogParser(log), owner_of(source.name)
    cues = (*_signatures(), *sorted(_MARKERS), *tracebacks.CUES, *losses.CUES, *watchdog.CUES, TABLE_CUE)
    prefilter = Prefilter(dict.fromkeys(cues), reader.tracebacks.wants)
    for number, text, found in prefilter.lines(source):
        if found or reader.tracebacks.wants(number):
            reader.read(parse(source.name, number, text, owner), found)
    log.attempts[-1].mark_survived()
    if source.is_cut:
        log.remarks.append(f"{log.name} is cut short or damaged; what could be unpacked was read")
    if prefilter.is_sampled:
        log.remarks.append(f"{log.name} repeats some lines so often that the later ones were sampled")
    return log


@cache
def _signatures() -> dict[str, list[int]]:
    """Returns the indices of the signatures that have each cue."""
    rows: dict[str, list[int]] = {}
    for index, signature in enumerate(table()):
        for cue in signature.cues:
            rows.setdefault(cue, []).append(index)
    return rows


class _LogParser:
    def __init__(self, log: Log) -> None:
        self.log, self.tracebacks = log, tracebacks.TracebackParser()
        self._raised: dict[ProcessId | None, LogEvent] = {}  # each rank's last exception
        self._wrapping: set[ProcessId | None] = set()  # the ranks whose next exception only passes on one that is known
        self._handled: dict[
            ProcessId | None, LogEvent
        ] = {}  # the exception that a rank was handling when it raised its next
        self._reported: tuple[ProcessId, int] | None = (
            None  # the rank whose end a launcher is reporting, and from which line
        )
        self._closed: set[str] = set()  # the processes that the launcher itself ended
        self._is_at_root = False  # whether the launcher's summary has come to the rank that failed first

    def read(self, line: LogLine, cues: list[str]) -> None:
        if _OF_LOSSES.issuperset(cues) and not self.tracebacks.wants(line.number):
            return self.log.attempts[-1].series.read(line)
        raised = self.tracebacks.read(line)
        if raised is True or (not raised and _CODE.match(line.body)):
            return
        if not _MARKERS.isdisjoint(cues) and not raised:
            self._read_marker(line, set(cues))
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

    def _start_again(self, series: losses.LossSeries) -> LoggedAttempt:
        attempts = self.log.attempts
        attempts[-1].mark_survived()
        attempts.append(LoggedAttempt(series=series, has_launcher=attempts[-1].has_launcher))
        del attempts[1:-_MOST_ATTEMPTS]
        self._raised, self._wrapping, self._reported, self._closed = {}, set(), None, set()
        self._handled = {}
        return attempts[-1]

    def _read_marker(self, line: LogLine, cues: set[str]) -> None:
        """Handles a line that marks a start, an end or a save, or that belongs to a launcher's summary."""
        attempt = self.log.attempts[-1]
        starts, restarts = not cues.isdisjoint(_STARTS), not cues.isdisjoint(_RESTARTS)
        if (starts and attempt.series.advances) or ((starts or restarts) and attempt.failed_at is not None):
            attempt = self._start_again(losses.LossSeries())
        attempt.has_launcher |= not cues.isdisjoint(_LAUNCHES)
        attempt.running += (_SPAWNED in cues) - (_EXITED in cues)
        is_end = not cues.isdisjoint(_ENDS) and not _OF_A_PART.search(line.body)
        if is_end or (_EXITED in cues and attempt.running <= 0):
            attempt.end, attempt.losses_at_end = line, attempt.series.count
        attempt.has_saved |= not cues.isdisjoint(_SAVES)
        self._is_at_root |= _ROOT_CAUSE in cues
        if summary := re.search(r"rank +: (\d{1,7}) \(local_rank: (\d{1,7})\)", line.body):
            attempt.ranks.setdefault(int(summary[2]), int(summary[1]))
            self._reported = ProcessId("rank", int(summary[1])), line.number
        if closed := re.search(r"Sending process (\d+) closing", line.body):
            self._closed.add(closed[1])
        if spawned := re.search(r"-- Process (\d{1,7}) terminated with the following error", line.body):
            self._reported = ProcessId("local", int(spawned[1])), line.number
        if not cues.isdisjoint(tracebacks.CHAINED) and (earlier := self._raised.pop(line.who, None)):
            if earlier.signature is EXCEPTION:
                earlier.role, earlier.is_fatal = SignatureRole.HINT, False
                if tracebacks.HANDLING in cues:
                    self._handled[line.who] = earlier
            else:
                self._wrapping.add(line.who)

    def _note(
        self, signature: Signature, line: LogLine, match: re.Match[str] | None, raised: LoggedException | None
    ) -> None:
        """Adds the event of a line that matches a signature, or that ends a traceback."""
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
            if raised.frame and not signature.victim:
                evidence.append(raised.frame.evidence)
            is_fatal |= tracebacks.is_uncaught(line) and not raised.is_caught
            if signature is EXCEPTION and line.who in self._wrapping:
                role = SignatureRole.SECONDARY
            self._wrapping.discard(line.who)
            if (handled := self._handled.pop(line.who, None)) and signature.kind in ("timeout", "missing_rank"):
                handled.role = SignatureRole.CAUSE  # it then waited in vain for the others
        is_doubtful = raised.is_caught and signature is EXCEPTION if raised else tracebacks.is_notice(line.body)
        if is_doubtful and not is_fatal and role < SignatureRole.HINT:
            role = SignatureRole.HINT
        if signature.early and attempt.series.advances:
            if role is SignatureRole.HINT:
                return
            role, signature = SignatureRole.SECONDARY, _after_the_start(signature)
            summary = signature.says
        signal = _SIGNAL.search(line.body) if signature.kind == "rank_killed" else None
        if signal and signal[1] != "9":
            summary += f" The signal was number {signal[1]}."
        if is_fatal:
            attempt.failed_at = attempt.series.advances
        attempt.has_launcher |= "local_rank" in line.body
        attempt.counts[signature] += 1
        if attempt.counts[signature] > _MOST_EVENTS:
            if not is_fatal and attempt.counts[signature] % (_MOST_EVENTS // 2) == 1:  # room for those after them
                attempt.mark_survived()
                attempt.events = [event for event in attempt.events if not event.is_survived]
                attempt.counts = Counter(event.signature for event in attempt.events)
            return
        culprits = _named(match) or self._blamed(signature, line, raised)
        series = attempt.series
        event = LogEvent(
            signature, role, line, summary, tuple(evidence), culprits, series.step, series.advances, is_fatal
        )
        attempt.events.append(event)
        if raised:
            self._raised[line.who] = event

    def _blamed(self, signature: Signature, line: LogLine, raised: LoggedException | None) -> list[ProcessId]:
        """Returns the process at fault for a line whose text names none."""
        who, start = self._reported or (None, 0)
        if who and _ENDED.search(line.body):
            return [who]
        is_reprinted = raised and line.number < start + _REPRINT_LINES and (not line.who or line.who.scope == "task")
        printer = who if who and is_reprinted else line.who
        printer = ProcessId("rank", raised.rank) if raised and raised.rank is not None else printer
        return [printer] if printer and not signature.victim else []


def _named(match: re.Match[str] | None) -> list[ProcessId]:
    """Returns the culprits that a signature's named groups captured."""
    for name, text in match.groupdict().items() if match else ():
        if text:
            return [
                ProcessId("local" if name.startswith("local") else "task" if name == "task" else "rank", number)
                for number in ranks_in(text)
            ]
    return []


@cache
def _after_the_start(signature: Signature) -> Signature:
    """Returns what a connection error means once training has begun: a peer has gone."""
    says = "A rank could not reach another after training had begun. The log does not say what became of that one."
    return replace(signature, kind="missing_rank", says=says, advice=ADVICE["missing_rank"])
