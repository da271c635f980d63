"""Finds a rank that makes the others wait, step after step."""

from collections import Counter, defaultdict
from statistics import median

from phalanx.diagnose.doctor.findings import Finding
from phalanx.diagnose.doctor.records.loading import JobRecords
from phalanx.record.decoding import RecordedStep

_FEWEST_STEPS, _SHARE_OF_STEPS = 3, 0.8
_AMONG_PEERS, _AMONG_STAGES, _LEAST_SECONDS = 1.5, 3.0, 0.1
_ADVICE = (
    "Compare that rank's node with the others: other processes, its data loading and disk, and the size of its "
    "batches. If it runs a pipeline stage of its own, move the split points with pipeline.split."
)
_OF_EXPERTS = " Its experts may also get the most tokens: see a job's expert_load_max, or raise router_aux_loss_coef."


def find_stragglers(job: JobRecords) -> list[Finding]:
    """Compares the ranks' step times less their waits. The first step is left out, since it traces and compiles."""
    steps: dict[int, dict[int, RecordedStep]] = defaultdict(dict)
    for number, rank in job.ranks.items():
        for step in rank.steps[1:]:
            if step.role is not None:
                steps[step.number][number] = step
    slow: dict[int, list[tuple[float, float]]] = defaultdict(list)
    taken = Counter[int]()
    for by_rank in (each for each in steps.values() if len(each) > 1):
        taken.update(by_rank.keys())
        for number, own, usual in _slow_in(by_rank):
            slow[number].append((own, usual))
    findings = []
    for number, times in sorted(slow.items()):
        if len(times) >= max(_FEWEST_STEPS, _SHARE_OF_STEPS * taken[number]):
            rank, (own, usual) = job.ranks[number], map(median, zip(*times, strict=True))
            summary = (
                f"rank {number} on {rank.identity.host} works for {own:.2f} s a step where the others take "
                f"{usual:.2f} s, and they wait for it"
            )
            evidence = (rank.cite(None, f"slow in {len(times)} of its last {taken[number]} steps"),)
            has_experts = any(operation.group_name == "expert" for operation in rank.operations)
            advice = _ADVICE + _OF_EXPERTS if has_experts else _ADVICE
            findings.append(Finding("straggler", (number,), None, summary, advice, evidence))
    return findings


def _slow_in(by_rank: dict[int, RecordedStep]) -> list[tuple[int, float, float]]:
    """Returns each slow rank of one step, with its own time and the usual time."""
    own = {number: step.seconds - step.waited for number, step in by_rank.items()}
    peers: dict[int | None, list[float]] = defaultdict(list)
    for number, step in by_rank.items():
        peers[step.role].append(own[number])
    medians = {role: sorted(times)[(len(times) - 1) // 2] for role, times in peers.items()}
    runner_up = sorted(own.values())[-2]
    found = []
    for number, step in by_rank.items():
        usual, factor = (medians[step.role], _AMONG_PEERS) if peers[step.role][1:] else (runner_up, _AMONG_STAGES)
        if own[number] > max(factor * usual, usual + _LEAST_SECONDS):
            found.append((number, own[number], usual))
    return found
