import json
import os
import pickle
import random
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from phalanx import DataError
from phalanx.diagnose.doctor import examine
from support.ranks import run_ranks

pytestmark = pytest.mark.timeout(120)

GROUPS = {"0": [0, 1, 2, 3, 4, 5], "1": [0, 1, 2], "2": [3, 4, 5], "3": [0, 3], "4": [1, 4], "5": [2, 5]}


class NcclJob:
    """Six ranks' rings, as NCCL's process group fills them."""

    def __init__(self, steps=3):
        self.rings = {rank: [] for rank in GROUPS["0"]}
        for _ in range(steps):
            for group in "123450":
                self.issue(group, done=True)

    def issue(self, group, name="all_reduce", *, on=None, done=False, size=8, dtype="Float", state=None, batch=False):
        for rank in GROUPS[group] if on is None else on:
            ring, is_p2p = self.rings[rank], name.startswith(("send", "recv", "coalesced"))
            last = next((each for each in reversed(ring) if each["process_group"][0] == group), {})
            entry = {
                "record_id": len(ring),
                "pg_id": [name for name in GROUPS if rank in GROUPS[name]].index(group),
                "process_group": (group, "default_pg" if group == "0" else "undefined"),
                "collective_seq_id": last.get("collective_seq_id", 0) + (not is_p2p),
                "p2p_seq_id": last.get("p2p_seq_id", 0) + (is_p2p and not batch),
                "profiling_name": f"nccl:{name}",
                "time_created_ns": (1 + len(ring)) * 10**6,
                "input_sizes": [[size]],
                "input_dtypes": [dtype],
                "state": state or "scheduled",
                "retired": done,
                "is_p2p": is_p2p,
                "frames": [{"name": "step", "filename": "/job/train.py", "line": 7}],
            }
            ring.append(entry)
        return self

    def write(self, folder, form="pickle", keep=2000, only_active=False):
        """With `only_active` a dump holds counters and unfinished entries, as when torch writes it on a timeout."""
        for rank, ring in self.rings.items():
            config = {name: {"name": name, "ranks": str(ranks)} for name, ranks in GROUPS.items() if rank in ranks}
            dump = {"version": "2.10", "pg_config": config, "entries": ring[-keep:]}
            if only_active:
                dump |= {"pg_status": counters(ring), "entries": [each for each in ring if not each["retired"]]}
            data = json.dumps(dump).encode() if form == "json" else pickle.dumps(dump, protocol=2)
            (folder / f"nccl_trace_rank_{rank}").write_bytes(data)
        return folder


def counters(ring):
    status = {}
    for entry in ring:
        group = status.setdefault(str(entry["pg_id"]), {"last_completed_collective": -1})
        group["last_enqueued_collective"] = entry["collective_seq_id"]
        if entry["retired"]:
            group["last_completed_collective"] = entry["collective_seq_id"]
    return status


def first(folder):
    finding = examine([folder]).findings[0]
    return finding.kind, list(finding.ranks)


def stalled(culprit, steps=3):
    """The others issue a whole step, and finish what needs no rank that waits."""
    job, stuck = NcclJob(steps), {culprit}
    for group in "123450":
        is_blocked = not stuck.isdisjoint(GROUPS[group])
        job.issue(group, on=[rank for rank in GROUPS[group] if rank != culprit], done=not is_blocked)
        stuck.update(GROUPS[group] if is_blocked else ())
    return job


@pytest.mark.parametrize("form", ["pickle", "json"])
@pytest.mark.parametrize("keep", [2000, 4])
def test_waiting_is_followed_across_groups(tmp_path, form, keep):
    for culprit in range(6):
        assert first(stalled(culprit).write(tmp_path, form, keep)) == ("missing_rank", [culprit])
    assert examine([NcclJob().write(tmp_path, form, keep)]).status == "healthy"


def test_dumps_of_only_the_unfinished_operations(tmp_path):
    assert examine([NcclJob().write(tmp_path, only_active=True)]).status == "healthy"
    for culprit in range(6):
        (finding,) = examine([stalled(culprit).write(tmp_path, only_active=True)]).findings
        assert (finding.kind, finding.ranks) == ("missing_rank", (culprit,))
        assert finding.evidence[-1].text == "no operation is open"


def test_two_ranks_whose_watchdogs_stopped_before_their_last_operations_finished(tmp_path):
    """Their peers finished those operations with them, so they wait for nobody."""
    job = NcclJob()
    for group, culprit in (("1", 1), ("2", 5)):
        for _ in range(2):
            job.issue(group, on=[culprit]).issue(group, on=set(GROUPS[group]) - {culprit}, done=True)
    job.issue("0", "all_to_all", on=[0, 2, 3, 4])
    for only_active in (False, True):
        assert first(job.write(tmp_path, only_active=only_active)) == ("missing_rank", [1, 5])


@pytest.mark.parametrize("left", [None, 0, 1, 0.5])
def test_a_rank_with_no_dump_or_part_of_one_is_named(tmp_path, left):
    path = stalled(5).write(tmp_path) / "nccl_trace_rank_5"
    data = path.read_bytes()
    path.unlink()
    if left is not None:
        path.write_bytes(data[: left if isinstance(left, int) else len(data) // 2])
    assert first(tmp_path) == ("missing_rank", [5])


def test_one_dump_of_many_blames_nobody(tmp_path):
    assert first(stalled(5).write(tmp_path) / "nccl_trace_rank_3") == ("timeout", [])


def test_a_lost_dump_of_a_job_that_is_not_stuck_is_no_problem(tmp_path):
    (NcclJob().write(tmp_path) / "nccl_trace_rank_2").unlink()
    assert examine([tmp_path]).status == "unknown"


@pytest.mark.parametrize("odd", [{"name": "broadcast"}, {"size": 9}, {"dtype": "Half"}])
def test_a_rank_that_issues_something_else(tmp_path, odd):
    job = NcclJob().issue("0", on=[0, 1, 2, 3, 5]).issue("0", on=[4], **odd)
    assert first(job.write(tmp_path)) == ("collective_mismatch", [4])


def test_shapes_may_differ_in_an_all_to_all(tmp_path):
    job = NcclJob().issue("3", "all_to_all", on=[0], done=True).issue("3", "all_to_all", on=[3], size=5, done=True)
    assert examine([job.write(tmp_path)]).status == "healthy"


def test_a_rank_that_takes_two_groups_in_the_other_order(tmp_path):
    job = NcclJob().issue("0", on=[1]).issue("1").issue("0", on=[0, 2, 3, 4, 5])
    assert first(job.write(tmp_path)) == ("collective_mismatch", [1])


def test_an_operation_that_all_are_in(tmp_path):
    assert first(NcclJob().issue("0").write(tmp_path)) == ("timeout", [])
    job = NcclJob().issue("0", on=[0, 1, 3, 4, 5], state="started").issue("0", on=[2])
    assert first(job.write(tmp_path)) == ("missing_rank", [2])


def test_a_retired_operation_that_a_rank_lacks_failed_unless_it_completed(tmp_path):
    assert first(NcclJob().issue("1", on=[0, 1], done=True).write(tmp_path)) == ("missing_rank", [2])
    assert examine([NcclJob().issue("1", on=[0, 1], done=True, state="completed").write(tmp_path)]).status == "healthy"


def test_groups_that_were_made_anew(tmp_path):
    job = NcclJob(5)
    for rank, ring in NcclJob(2).rings.items():
        job.rings[rank] += ring
    assert examine([job.write(tmp_path)]).status == "healthy"


def test_transfers(tmp_path):
    unposted = NcclJob().issue("4", "recv 0<-1", on=[1]).issue("1", on=[0, 2])
    assert first(unposted.write(tmp_path)) == ("p2p_stall", [4])
    crossed = NcclJob().issue("4", "send 0->1", on=[1]).issue("4", "send 1->0", on=[4])
    assert first(crossed.write(tmp_path)) == ("p2p_stall", [1, 4])


def test_a_matched_transfer_does_not_hide_a_deadlock_in_its_batch(tmp_path):
    job = NcclJob().issue("1", "send 0->1", on=[0]).issue("1", "recv 0<-2", on=[0], batch=True)
    job.issue("1", "recv 1<-0", on=[1]).issue("1", "recv 2<-0", on=[2])
    assert first(job.write(tmp_path)) == ("p2p_stall", [0, 2])


def test_a_batch_of_transfers_is_retired_as_a_whole(tmp_path):
    job = NcclJob().issue("4", "send 0->1", on=[1]).issue("4", "recv 1<-0", on=[4])
    assert examine([job.issue("4", "coalesced", done=True, batch=True).write(tmp_path)]).status == "healthy"


def test_a_stall_far_behind_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr("phalanx.diagnose.doctor.dumps.loading._ENTRIES", 0)
    job = stalled(4)
    for _ in range(200):
        job.issue("0", on=[0, 1, 2, 3, 5])
    assert first(job.write(tmp_path)) == ("missing_rank", [4])


def test_the_oldest_schema(tmp_path):
    for rank, count in enumerate([5, 4, 5]):
        entries = [
            {"pg_id": 0, "seq_id": n, "profiling_name": "nccl:all_reduce", "state": "completed" if n < 5 else "started"}
            for n in range(1, count + 1)
        ]
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(entries))
    assert first(tmp_path) == ("missing_rank", [1])


@pytest.mark.parametrize(("late", "found"), [(0.9, [("straggler", (4,))]), (0.01, []), (60, [])])
def test_a_rank_that_is_always_late_unless_its_clock_is_off(tmp_path, late, found):
    job = NcclJob(0)
    for step in range(10):
        job.issue("0", done=True)
        for rank, ring in job.rings.items():
            ring[-1]["time_created_ns"] = int((1 + step + late * (rank == 4)) * 1e9)
    assert [(each.kind, each.ranks) for each in examine([job.write(tmp_path)]).findings] == found


def test_a_log_says_why_the_missing_rank_is_missing(tmp_path):
    (stalled(2).write(tmp_path) / "job.out").write_text("[rank2]: OSError: [Errno 28] No space left on device\n")
    assert [(each.kind, each.ranks) for each in examine([tmp_path]).findings] == [
        ("disk_full", (2,)),
        ("missing_rank", (2,)),
    ]


def test_the_printed_table(tmp_path):
    row = {"pg_id": 0, "seq_id": 1, "profiling_name": "nccl:all_reduce", "Retired": "[0-7]", "Active": "[0-7]"}
    rows = [{**row, "NotIssued": "[]"}, {**row, "Retired": "[]", "Active": "[0-2,4-7]", "NotIssued": "[3]"}]
    (path := tmp_path / "table.txt").write_text(f"{rows[0]}\n")
    assert examine([path]).status == "healthy"
    path.write_text("\n".join(map(str, rows)))
    assert first(path) == ("missing_rank", [3])


def test_a_send_that_finished_on_one_side_in_the_printed_table(tmp_path):
    row = {"pg_id": 2, "profiling_name": "nccl:send 5->6", "Active": "[5-6]", "NotIssued": "[0-4,7-63]"}
    rows = [{**row, "seq_id": number, "Retired": retired} for number, retired in enumerate(["[5-6]", "[6]", "[]"])]
    (path := tmp_path / "table.txt").write_text("\n".join(map(str, rows)))
    (finding,) = examine([path]).findings
    assert (finding.kind, finding.ranks, finding.evidence[0].line) == ("p2p_stall", (5,), 2)


class Command:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_runs_no_code(tmp_path):
    (path := tmp_path / "trace_0").write_bytes(pickle.dumps({"entries": [Command(tmp_path / "ran")]}))
    with pytest.raises(DataError, match="asks to run"):
        examine([path])
    assert not (tmp_path / "ran").exists()


BOMBS = {
    "a huge memo": b"\x80\x02Nr\xff\xff\xff\x7f.",
    "huge bytes": b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b".",
    "a key that takes for ever to hash": b"\x80\x02})" + b"2\x86" * 80 + b"Ns.",
    "a key too deep for the stack": b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.",
    "deep JSON": b'{"entries": ' + b"[" * 100_000,
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_costs_only_its_own_file(tmp_path, name):
    (stalled(1).write(tmp_path) / "nccl_trace_rank_1").write_bytes(BOMBS[name])
    assert first(tmp_path) == ("missing_rank", [1])


def test_a_worker_that_crashes_leaves_only_the_message(tmp_path):
    (path := tmp_path / "trace_0").write_bytes(BOMBS["a key too deep for the stack"])
    program = (
        "import faulthandler, os, runpy; faulthandler.enable(os.dup(2)); runpy.run_module('phalanx', {}, '__main__')"
    )
    result = subprocess.run([sys.executable, "-c", program, "doctor", path], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr == f"phalanx: {path} cannot be read: it needs more time or memory than any dump of its size\n"


@pytest.mark.parametrize("form", ["pickle", "json"])
def test_damage_to_dumps_never_raises_anything_else(tmp_path, form):
    rng = random.Random(0)
    for _ in range(25):
        for path in sorted(stalled(rng.randrange(6), 1).write(tmp_path, form).iterdir())[1:]:
            data = bytearray(path.read_bytes())
            data[rng.randrange(len(data))] = rng.choice(b"0129-[]{}\x00\x88N")
            path.write_bytes(data)
        verdict = examine([tmp_path])
        assert verdict.status == "problem" or verdict.remarks


def on_gloo(folder, fault):
    rank, limit = dist.get_rank(), timedelta(seconds=2)
    groups = [dist.new_group(ranks) for ranks in ([0, 1, 2], [0, 1], [1, 2])]
    mine = [group for group in groups if group is not dist.GroupMember.NON_GROUP_MEMBER]
    for group in mine * 2:
        dist.all_reduce(torch.ones(4), group=group)
    dist.barrier()
    for group in mine:
        group.set_timeout(limit)
    try:
        if fault == "mismatch" and rank == 2:
            dist.broadcast(torch.ones(4), 0, group=mine[0])
        elif fault == "absence" and rank == 2:
            time.sleep(2.5)
        else:
            for group in mine if fault == "mismatch" else mine[::-1]:
                dist.all_reduce(torch.ones(4), group=group)
    except RuntimeError:
        assert fault
    c10d = torch._C._distributed_c10d
    (folder / "pickle" / f"trace_{rank}").write_bytes(c10d._dump_fr_trace())
    (folder / "json" / f"trace_{rank}.json").write_bytes(c10d._dump_fr_trace_json())


@pytest.mark.parametrize(
    ("fault", "kind"), [(None, None), ("absence", "missing_rank"), ("mismatch", "collective_mismatch")]
)
def test_real_dumps_of_gloo(tmp_path, fault, kind):
    for form in ("pickle", "json"):
        (tmp_path / form).mkdir()
    run_ranks(3, on_gloo, tmp_path, fault, env={"TORCH_FR_BUFFER_SIZE": "100"})
    for form in ("pickle", "json"):
        verdict = examine([tmp_path / form])
        assert verdict.status == ("problem" if fault else "healthy")
        assert [(each.kind, each.ranks) for each in verdict.findings] == [(kind, (2,))] * bool(fault)
