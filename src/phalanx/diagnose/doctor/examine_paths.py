"""Sorts the given paths into records, dumps and logs, and merges the verdicts on them."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from phalanx.diagnose.doctor.findings import Finding, Status, Verdict
from phalanx.diagnose.doctor.guard_history import sound_before
from phalanx.diagnose.doctor.inputs import MOST_DUMP, UnreadableInputError, files_in, opened
from phalanx.diagnose.doctor.logs import Log, explain_logs, read_log
from phalanx.diagnose.doctor.signatures import SignatureRole, table
from phalanx.record import find_records

# What a rank or the scheduler says of itself comes before what others saw of it.
_SEEN_BY_OTHERS = ("missing_rank", "collective_mismatch", "p2p_stall", "timeout", "straggler", "model_not_saved")
_OF_THE_LOSS = ("divergence", "nan_loss", "loss_scale_collapse")
_WHY_NOT = {"empty": "is empty", "other": "is not a log, a Flight Recorder dump or a record of Phalanx"}


@dataclass
class _SortedInputs:
    """The doctor's inputs, by kind."""

    records: dict[Path, None] = field(default_factory=dict)
    dumps: list[tuple[str, bytes | None]] = field(default_factory=list)
    logs: list[Log] = field(default_factory=list)
    metrics: list[Log] = field(default_factory=list)  # of a job whose records say how it ended
    unread: dict[str, str] = field(default_factory=dict)  # why, by name
    listed: set[str] = field(default_factory=set)  # those that were only found in a folder

    def add(self, path: Path) -> None:
        try:
            records = find_records(path) if str(path) != "-" else None
            is_folder = path.is_dir()
        except OSError as error:
            raise UnreadableInputError(f"{path}: {error.strerror or error}") from error
        if records:
            self.records[records] = None
            if (path / "metrics.jsonl").is_file():
                self._read(path / "metrics.jsonl", self.metrics)
        elif is_folder:
            for file in files_in(path):
                self.listed.add(str(file))
                try:
                    self._read(file, self.logs)
                except UnreadableInputError as error:
                    self.unread[str(file)] = str(error)
        else:
            self._read(path, self.logs)

    def _read(self, path: Path, logs: list[Log]) -> None:
        with opened(path) as source:
            if (form := source.form) == "log":
                logs.append(read_log(source, sound_before(path.parent) if path.name == "metrics.jsonl" else 0))
            elif form == "dump":
                is_file = str(path) != "-" and path.is_file() and not str(path).startswith(("/dev/", "/proc/"))
                self.dumps.append((source.name, None if is_file else b"".join(source.blocks(MOST_DUMP))))
            elif logs is self.logs:
                self.unread[source.name] = f"{source.name} {_WHY_NOT[form]}"


def examine(paths: Iterable[str | os.PathLike[str]]) -> Verdict:
    """Explains one job. Raises `phalanx.DataError` if a path cannot be opened, or if nothing in them can be read."""
    inputs, given = _SortedInputs(), list(dict.fromkeys(map(Path, paths)))
    for path in given:
        inputs.add(path)
    verdicts: list[Verdict] = []
    if inputs.records:
        from phalanx.diagnose.doctor.records import explain_records

        verdicts += map(explain_records, inputs.records)
    if inputs.dumps:
        verdicts += _explain_dumps(inputs)
    if inputs.logs:
        verdicts.append(explain_logs(inputs.logs))
    if inputs.metrics and (of_metrics := explain_logs(inputs.metrics)).findings:
        verdicts.append(of_metrics)
    if not verdicts:
        reasons = list(inputs.unread.values())[:3]
        raise UnreadableInputError(
            "; ".join(reasons) or f"there is no log, dump or record in {', '.join(map(str, given))}"
        )
    # A folder is expected to hold other things.
    unread = [why for name, why in inputs.unread.items() if name not in inputs.listed or "limit" in why]
    cleared = [rise for log in (*inputs.logs, *inputs.metrics) for rise in log.attempts[0].series.cleared]
    return _merge_verdicts(verdicts, [*cleared, *unread[:5]])


def _explain_dumps(inputs: _SortedInputs) -> list[Verdict]:
    """Explains the dumps, and moves damaged ones out of the logs and the unread files."""
    from phalanx.diagnose.doctor.dumps.loading import load_dumps
    from phalanx.diagnose.doctor.dumps.verdict import explain_dumps

    # What is left of a dump may look like anything, so it is known by its name.
    families = {_family(name) for name, _ in inputs.dumps}
    remnants = [name for name in (*inputs.unread, *(log.name for log in inputs.logs)) if _family(name) in families]
    dumps = load_dumps([*inputs.dumps, *((name, None) for name in remnants if os.path.isfile(name))])
    families = {_family(dump.file) for dump in dumps if not dump.damage}
    kept = [dump for dump in dumps if _family(dump.file) in families]
    names = {dump.file for dump in kept}
    inputs.unread |= {dump.file: f"{dump.file} cannot be read: {dump.damage}" for dump in dumps}
    inputs.unread = {name: why for name, why in inputs.unread.items() if name not in names}
    inputs.logs = [log for log in inputs.logs if log.name not in names]
    return [explain_dumps(kept)] if kept else []


def _family(name: str) -> str:
    """Returns a file's name without its numbers, which all ranks' dumps share."""
    return re.sub(r"\d+", "0", Path(name).name.removesuffix(".gz"))


def _merge_verdicts(verdicts: list[Verdict], remarks: list[str]) -> Verdict:
    findings: dict[str, Finding] = {}
    if len(verdicts) == 1:
        return replace(verdicts[0], remarks=(*verdicts[0].remarks, *remarks))
    for finding in (finding for verdict in verdicts for finding in verdict.findings):
        findings.setdefault(finding.kind, finding)
    statuses = {verdict.status for verdict in verdicts}
    told = [each for verdict in verdicts if not findings or verdict.findings for each in verdict.remarks]
    status: Status = "problem" if findings else "healthy" if "healthy" in statuses else "unknown"
    return Verdict(status, tuple(sorted(findings.values(), key=_precedence)), (*told, *remarks))


def _precedence(finding: Finding) -> int:
    """Returns a sort key that puts the likeliest first cause first."""
    if finding.kind in _OF_THE_LOSS:
        return 0
    if finding.kind in _SEEN_BY_OTHERS:
        return 2 if finding.ranks else 4
    is_secondary = any(
        each.role is SignatureRole.SECONDARY and finding.summary.startswith(each.says) for each in table()
    )
    return 3 if is_secondary or finding.kind in ("time_limit", "preemption") else 1
