"""A rank that dies or stalls in an all-to-all of expert or context parallelism is the one named."""

import random
from unittest import mock

import pytest
import torch
from failures import faults
from failures.unwatched import unwatched

import phalanx
from phalanx.diagnose.doctor import examine
from phalanx.diagnose.report.tracks import FORWARD, WAIT, read_tracks
from phalanx.distributed import Group
from support.mixtures import QWEN
from support.parity import share

EXPERT, CONTEXT, PIPELINE = ({axis: {"size": 2}} for axis in ("expert", "context", "pipeline"))
LAYOUTS = {
    "expert": (3, {"expert": {"size": 3}}),
    "context": (2, CONTEXT),
    "expert and context": (4, {**EXPERT, **CONTEXT, "zero": {"stage": 3}}),
    "expert and pipeline": (4, {**EXPERT, **PIPELINE}),
    "context and pipeline": (4, {**CONTEXT, **PIPELINE}),
}
KINDS = {"sigkill": "rank_killed", "exception": "rank_exception", "sigstop": "missing_rank", "loop": "missing_rank"}
QUICK = {
    ("sigkill", "inside", "expert", "shm"),
    ("loop", "inside", "context", "torch"),
    ("sigstop", "inside", "expert", "torch"),
    ("loop", "before", "expert and pipeline", "shm"),
}
CASES = [
    pytest.param(*case, marks=pytest.mark.slow if case in QUICK else pytest.mark.full)
    for number, layout in enumerate(LAYOUTS)
    for index, fault in enumerate(KINDS)
    for case in (
        (fault, moment, layout, transport)
        for place, moment in enumerate(("before", "inside"))
        for which, transport in enumerate(("shm", "torch"))
        if (number + index + place) % 2 == which or (fault, moment, layout, transport) in QUICK
    )
]


def plant(fault, moment):
    """Strikes at the third all-to-all from now: before the rank announces it, or once the transport has it."""
    usual, seen = Group.all_to_all, []

    def all_to_all(group, *arguments, **options):
        seen.append(group)
        if len(seen) != 3:
            return usual(group, *arguments, **options)
        if moment == "before":
            return faults.FAULTS[fault]()
        group._transport.all_to_all = lambda *_: faults.FAULTS[fault]()
        return usual(group, *arguments, **options)

    mock.patch.object(Group, "all_to_all", all_to_all).start()


def train(layout, transport, folder, fault="none", moment=None, culprit=None):
    model, timeout = QWEN.model(), 8 if fault in ("sigstop", "loop") else 600
    config = {**LAYOUTS[layout][1], "device": "cpu", "transport": transport, "timeout": timeout, "run_dir": folder}
    with phalanx.Engine(model, torch.optim.SGD(model.parameters(), lr=0.01), {**config, "precision": "fp32"}) as engine:
        for step, batch in enumerate(QWEN.batches([7, 1, 7]), 1):
            if step == 3 and engine.rank == culprit:
                plant(fault, moment)
            engine.train_step(*share(batch, engine))


@pytest.mark.parametrize(("fault", "moment", "layout", "transport"), CASES)
def test_the_rank_is_named_and_no_victim(fault, moment, layout, transport, tmp_path):
    size = LAYOUTS[layout][0]
    culprit = random.Random(fault + moment + layout).randrange(size)
    with unwatched(size, tmp_path, train, layout, transport, tmp_path, fault, moment, culprit) as job:
        codes = job.wait(but=[culprit] if fault == "sigstop" else [])
    assert 0 not in codes and f"problem: {KINDS[fault]} on rank {culprit} " in job.said, job.said
    [finding] = examine([str(tmp_path)]).findings
    assert (finding.kind, finding.ranks, finding.step) == (KINDS[fault], (culprit,), 3), finding
    if fault != "exception" and (moment == "inside" or fault != "sigkill"):
        assert "(all_to_all of " in repr(finding), finding


@pytest.mark.slow
def test_uneven_splits_are_healthy_and_stay_inside_their_instruction(tmp_path):
    with unwatched(4, tmp_path, train, "expert and pipeline", "shm", tmp_path) as job:
        assert set(job.wait()) == {0}, job.said
    verdict = examine([str(tmp_path)])
    assert (verdict.status, verdict.findings) == ("healthy", ())
    track = read_tracks(next(tmp_path.glob("records/*/rank-00000.record")).parent)[0]
    forwards = [span for span in track.work if span.kind == FORWARD and span.step == 3]
    waits = [span for span in track.waits if span.kind == WAIT and span.name.startswith("tokens of") and span.step == 3]
    assert waits and all(any(each.start <= wait.start <= each.end for each in forwards) for wait in waits)
