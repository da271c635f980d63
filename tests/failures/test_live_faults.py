"""Faults planted on a random rank. The ranks explain their own end, and the doctor says the same afterwards."""

import os
import random
import signal
import time

import pytest
from failures import faults
from failures.unwatched import unwatched

from phalanx.diagnose.doctor import examine
from support.strict import strict_transport

TRANSPORTS = ("shm", "strict")
# The kind, and words that the verdict must hold.
EXPECTED = {
    "exception": ("rank_exception", "ValueError: row 17 makes no sense", "in bad_input"),
    "sigkill": ("rank_killed", "backward of micro-batch", "last memory reading was"),
    "segfault": ("rank_killed", "in string_at"),
    "sigstop": ("missing_rank", "gives no sign of life"),
    "loop": ("missing_rank", "is stuck in backward of micro-batch", "in endless_loop"),
    "gil": ("missing_rank", "with the GIL held", "in hold_the_gil"),
    "skip": ("collective_mismatch", "left out"),
    "exit": ("missing_rank", "exited early"),
    "slow": ("straggler", "they wait for it"),
    "disk": ("disk_full", "No space left on device"),
}
QUICK = {
    *((fault, "data", "shm") for fault in EXPECTED),
    *(("exception", "3d", "shm"), ("loop", "3d", "strict"), ("skip", "3d", "shm"), ("sigkill", "3d", "strict")),
    *(("sigstop", "pipeline", "strict"), ("exception", "pipeline", "shm"), ("exit", "pipeline", "strict")),
    *(("slow", "pipeline", "shm"), ("skip", "data", "strict")),
}
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.full)
    for case in ((f, lay, t) for f in EXPECTED for lay in ("data", "pipeline", "3d") for t in TRANSPORTS)
]


def train(transport, *arguments):
    with strict_transport(transport == "strict"):
        faults.train(*arguments)


def started(layout, fault, culprit, folder, timeout=3, transport="shm"):
    size = faults.LAYOUTS[layout][0]
    return unwatched(size, folder, train, transport, layout, fault, culprit, folder, timeout)


@pytest.mark.parametrize(("fault", "layout", "transport"), CASES)
def test_a_fault_names_its_rank_and_no_victim(fault, layout, transport, tmp_path):
    culprit = random.Random(fault + layout + transport).randrange(faults.LAYOUTS[layout][0])
    kind, *words = EXPECTED[fault]
    hangs = fault in ("sigstop", "loop", "gil", "skip")
    with started(layout, fault, culprit, tmp_path, 3 if hangs else 600, transport) as job:
        codes = job.wait(but=[culprit] * (fault in ("sigstop", "gil")))
    others = {code for rank, code in enumerate(codes) if rank != culprit}
    if fault == "slow":
        assert (others, "problem" in job.said) == ({0}, False), job.said
    else:
        assert 0 not in others, job.said
        assert job.said.count("problem: ") == 1 and f"problem: {kind} on rank {culprit} " in job.said, job.said
    [finding] = examine([str(tmp_path)]).findings
    assert (finding.kind, finding.ranks) == (kind, (culprit,)), finding
    assert all(each in repr(finding) for each in words), finding
    assert finding.step == {"slow": None, "disk": faults.FAULTY_STEP + 1}.get(fault, faults.FAULTY_STEP)


@pytest.mark.parametrize("layout", ["data", "pipeline", "3d"])
def test_a_job_without_a_fault_is_healthy(layout, tmp_path):
    with started(layout, "none", 0, tmp_path, 60) as job:
        assert set(job.wait()) == {0}, job.said
    assert float(job.said.split()[-1]) == pytest.approx(faults.plain_loss(), abs=2e-6)
    verdict = examine([str(tmp_path)])
    assert (verdict.status, verdict.findings) == ("healthy", ())


def test_a_job_that_hangs_is_explained_while_it_runs_and_after_it_is_killed(tmp_path):
    with started("data", "loop", 2, tmp_path, 600) as job:
        job.wait_for((tmp_path / "struck").exists)
        assert "the job is still running, at step 4" in examine([str(tmp_path)]).remarks
        job.wait_for(lambda: time.sleep(0.3) or examine([str(tmp_path)]).findings)
        live = examine([str(tmp_path)])
    assert job.codes == [-signal.SIGKILL] * 3
    for verdict in (live, examine([str(tmp_path)])):
        assert [(finding.kind, finding.ranks) for finding in verdict.findings] == [("missing_rank", (2,))]


@pytest.mark.parametrize(("fault", "waking"), [("gil", signal.SIGTERM), ("sigstop", signal.SIGCONT)])
def test_a_rank_that_wakes_after_the_alarm_is_still_the_one_named(fault, waking, tmp_path):
    with started("pair", fault, 1, tmp_path) as job:
        job.wait(but=[1])
        os.kill(job.processes[1].pid, waking)
        job.wait()
    [finding] = examine([str(tmp_path)]).findings
    assert (finding.kind, finding.ranks) == ("missing_rank", (1,)) and "in backward of" in finding.summary
    assert fault == "sigstop" or "in hold_the_gil" in finding.evidence[0].text


@pytest.mark.parametrize("keep", [None, 0, 0.001, 0.5])
def test_hazard_19_a_rank_that_leaves_no_record_or_half_of_one_is_still_named(keep, tmp_path):
    with started("data", "sigkill", 1, tmp_path, 600) as job:
        job.wait()
    [record] = tmp_path.glob("records/*/rank-00001.record")
    data = record.read_bytes()
    record.unlink() if keep is None else record.write_bytes(data[: int(len(data) * keep)])
    assert [finding.ranks for finding in examine([str(tmp_path)]).findings] == [(1,)]


@pytest.mark.full
def test_a_rank_that_holds_the_gil_ends_even_without_a_launcher(tmp_path):
    with started("pair", "gil", 1, tmp_path) as job:
        assert job.wait() == [1, 1]
