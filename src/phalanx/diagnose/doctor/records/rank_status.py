"""Describes one rank from its own record: where it was, and how it ended."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import phalanx
from phalanx.diagnose.doctor.findings import Evidence, Finding
from phalanx.diagnose.doctor.formatting import name_signal, shorten
from phalanx.diagnose.doctor.records.loading import Frame, JobRecords, RankRecord
from phalanx.diagnose.doctor.signatures import classify
from phalanx.errors import name_ranks
from phalanx.record.folders import stack_path

# What torch raises in a script's own collectives when a peer has gone.
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|remote process exited|Broken pipe|recvValue|sendBytes")
_BACKEND = re.compile(r"gloo|nccl", re.IGNORECASE)
_LIBRARY = re.compile(rf"/(site|dist)-packages/|/lib/python3|^<|^{re.escape(str(Path(phalanx.__file__).parent))}/")
_SHOWN_FRAMES = 3
_ADVICE = {
    "rank_exception": "Fix what the error names; the other ranks failed only because of it.",
    "cuda_oom": "Lower micro_batch_size, set activation_checkpointing, raise zero.stage, or offload the optimizer.",
    "disk_full": "Free space or quota there, or write elsewhere, and run the job again. Whole checkpoints are intact.",
}
_GUARD_ADVICE = "Resume as the message says."


def place_of(rank: RankRecord) -> str:
    """Says where a rank was, as in "in forward of micro-batch 0"."""
    waits = [operation for operation, state in rank.unfinished.values() if state in ("wait", "failed")]
    return f"in {waits[-1] if waits else rank.doing[1]}"


def memory_of(rank: RankRecord) -> str:
    device = f" and {rank.heartbeat.device_memory / 2**20:,.0f} MiB on its GPU" if rank.heartbeat.device_memory else ""
    return (
        f"; its last memory reading was {rank.heartbeat.memory / 2**20:,.0f} MiB{device}"
        if rank.heartbeat.memory
        else ""
    )


def is_held_up_in_issue(rank: RankRecord) -> bool:
    """Returns whether a rank has announced an operation, but runs other code than the transport's, such as a hook's."""
    frames = rank.stack()
    is_issuing = any(name == "_issue" and path.endswith("distributed/group.py") for path, _, name in frames)
    return is_issuing and not _LIBRARY.search(frames[-1][0])


def stack_of(rank: RankRecord) -> tuple[Evidence, ...]:
    frames = rank.stack()
    return (Evidence(str(stack_path(rank.path.parent, rank.identity.rank)), None, _brief(frames)),) if frames else ()


def position_of(rank: RankRecord) -> tuple[Evidence, ...]:
    """Quotes a rank's stack, or else the last thing that it began."""
    return stack_of(rank) or (rank.cite(*rank.doing),)


def frames_of(rank: RankRecord, failure: dict[str, Any]) -> tuple[Evidence, ...]:
    return (rank.cite(None, _brief(failure["frames"])),) if failure["frames"] else ()


def is_secondary(failure: dict[str, Any]) -> bool:
    """Returns whether a recorded error only follows from another rank's failure."""
    if failure.get("ours"):
        return bool(failure["echo"])
    is_from_backend = failure["type"].startswith("Dist") or _BACKEND.search(failure["message"])
    return bool(is_from_backend and _LOST_PEER.search(failure["message"]))


def raised(job: JobRecords) -> list[tuple[float, Finding]]:
    """Returns the time and the finding of each error that is not secondary. Ranks with the same error share one."""
    failed = [(rank, failure) for rank in job.ranks.values() if (failure := rank.failure)]
    own = {rank.identity.rank for rank, failure in failed if not is_secondary(failure)}
    alike: dict[tuple[str, str], list[tuple[RankRecord, dict[str, Any]]]] = {}
    for rank, failure in sorted(failed, key=lambda pair: pair[1]["time"]):
        # A secondary error stands in for a culprit that was ended before it could record its own.
        blamed = set(failure.get("culprits", ()))
        if not is_secondary(failure) or (blamed and not blamed & own and blamed <= job.ranks.keys()):
            alike.setdefault((failure["type"], re.sub(r"\d+", "", failure["message"])), []).append((rank, failure))
    return [(group[0][1]["time"], _of_failure(job, group)) for group in alike.values()]


def _of_failure(job: JobRecords, group: Sequence[tuple[RankRecord, dict[str, Any]]]) -> Finding:
    rank, failure = group[0]
    culprits = sorted({culprit for each, its in group for culprit in its.get("culprits") or [each.identity.rank]})
    if failure.get("ours") and not failure["culprits"] and len(culprits) == job.size > 1:
        culprits = []  # the job's fault, and no rank's
    error = f"{failure['type']}: {failure['message']}".removesuffix(": ")
    if kind := failure.get("kind"):
        evidence = rank.cite(None, shorten(error, 100))
        return Finding(kind, (), failure["step"], failure["message"], _GUARD_ADVICE, (evidence,))
    signature = classify(error)
    kind = signature.kind if signature else "rank_exception"
    summary = f"{name_ranks(culprits) if culprits else 'every rank'} raised {shorten(error, 500)}"
    advice = _ADVICE.get(kind) or (signature.advice if signature else "")
    return Finding(kind, tuple(culprits), failure["step"] or None, summary, advice, frames_of(rank, failure))


def ended(job: JobRecords, number: int, code: int | None) -> Finding:
    """Explains a process that ended without recording why. `code` is its exit code, if a launcher saw it."""
    rank = job.ranks.get(number)
    where = f" {place_of(rank)}{memory_of(rank)}" if rank else ""
    evidence = (rank.cite(*rank.doing), *stack_of(rank)) if rank else ()
    if code is not None:
        evidence += (Evidence(str(job.exits[number][1]), None, f"rank {number} has exit code {code}"),)
    step, node = rank.step if rank else None, rank.identity.host if rank else "its node"
    if code is not None and code > 0:
        summary = f"rank {number} failed with exit code {code}{where}"
        return Finding("rank_exception", (number,), step, summary, "Read that rank's own output.", evidence)
    name = "" if code is None else name_signal(-code)
    if name in ("", "SIGKILL"):
        advice = (
            f"SIGKILL most often comes from the kernel or a scheduler for lack of memory: see `dmesg -T` on {node}, or "
            "`sacct -j JOB`. If so, use fewer loader workers, a higher zero.stage, or offload to disk."
        )
    elif name in ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE"):
        advice = "A native library crashed; its own message, if any, is in that rank's output."
    else:
        advice = f"Find who sent the signal on {node}, and run the job again."
    how = f"was killed by {name}" if name else "vanished without a word, as after SIGKILL or the loss of its node,"
    return Finding("rank_killed", (number,), step, f"rank {number} {how}{where}", advice, evidence)


def _brief(frames: Sequence[Frame]) -> str:
    """Formats the innermost frames, and the innermost one in the user's own code."""
    own = [index for index, (path, _, _) in enumerate(frames) if not _LIBRARY.search(path)][-1:]
    shown = sorted({*own, *range(len(frames))[-_SHOWN_FRAMES:]})
    return "\n".join(["innermost last:", *('File "{}", line {}, in {}'.format(*frames[index]) for index in shown)])
