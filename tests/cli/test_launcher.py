"""Real launches. Most of their scripts import no torch, so that each takes a few seconds."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from phalanx.cli.launch.launcher import rank_environment
from phalanx.runtime.signals import REPEAT_SECONDS

PHALANX = [sys.executable, "-m", "phalanx"]
WAITS = """
import os, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"]) if "child" in sys.argv else None
os.write(1, f"{os.getpid()} {child.pid if child else ''}\\n".encode())
if os.environ["RANK"] == "1" and "fail" in sys.argv:
    sys.stdin.readline()
    os.kill(os.getpid(), 9) if "killed" in sys.argv else sys.exit(7)
time.sleep(600)
"""
MEETS = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([int(sys.argv[1])])
dist.all_reduce(total)
os.write(1, f"{os.getpid()} {total.item()} {torch.get_num_threads()} {' '.join(sys.argv[2:])}\\n".encode())
sys.stdin.read()
dist.destroy_process_group()
"""
# Rank 1 is done at once, and rank 0 only when the test says so.
SAVES = """
import os, signal, subprocess, sys
signal.pthread_sigmask(signal.SIG_BLOCK, numbers := [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
worker = subprocess.Popen(["sleep", "600"], preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, []))
os.write(1, f"{os.getpid()} {worker.pid}\\n".encode())
os.write(1, f"{signal.sigwait(numbers).name}\\n".encode())
if os.environ["RANK"] == "0":
    sys.stdin.readline()
    os.write(1, f"saved, worker {worker.poll()}, told again {len(signal.sigpending())}\\n".encode())
sys.exit(75)
"""


@contextmanager
def started(tmp_path, script, *arguments, **env):
    (tmp_path / "script.py").write_text(script)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [*PHALANX, "run", "--nproc", "2", str(tmp_path / "script.py"), *arguments]
    with subprocess.Popen(command, text=True, env=os.environ | env, **pipes) as job:
        try:
            yield job
        finally:
            job.kill()


def announced(job):
    return [psutil.Process(int(pid)) for _ in range(2) for pid in job.stdout.readline().split()]


def wait_until_gone(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    while any(map(alive, processes)):  # the test's time limit ends it otherwise
        time.sleep(0.02)


def test_two_jobs_at_once_never_meet_and_listen_on_loopback_only(tmp_path):
    env = {"MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
    with (
        started(tmp_path, MEETS, "1", "--nproc", "$$x", **env) as one,
        started(tmp_path, MEETS, "10", "--help", "${local_rank}", **env) as other,
    ):
        for job, expected in [(one, ["2", "1", "--nproc", "$$x"]), (other, ["20", "1", "--help", "${local_rank}"])]:
            lines = [job.stdout.readline().split() for _ in range(2)]
            assert [line[1:] for line in lines] == [expected] * 2
            for pid in [job.pid, *(int(line[0]) for line in lines)]:
                sockets = psutil.Process(pid).net_connections()
                assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        for job in (one, other):
            assert job.communicate() == ("", "")
            assert job.returncode == 0


@pytest.mark.parametrize(
    ("how", "code", "message"),
    [
        ("exits", 7, "phalanx: rank 1 failed with exit code 7\n"),
        ("killed", 137, "phalanx: rank 1 was killed by SIGKILL (often for lack of memory)\n"),
    ],
)
def test_a_failed_rank_is_named_and_nothing_is_left(tmp_path, how, code, message):
    with started(tmp_path, WAITS, "child", "fail", how) as job:
        processes = announced(job)
        assert job.communicate("go\n")[1] == message
        assert job.returncode == code
        wait_until_gone(processes)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.full)])
def test_a_stopped_launcher_leaves_nothing(tmp_path, stop):
    if stop == signal.SIGKILL and sys.platform != "linux":
        pytest.skip("only Linux ties a process to its parent")
    with started(tmp_path, WAITS, "alone" if stop == signal.SIGKILL else "child") as job:
        processes = announced(job)
        job.send_signal(stop)
        errors = job.communicate()[1]
        wait_until_gone(processes)
        if stop != signal.SIGKILL:
            assert (job.returncode, errors.splitlines()[-1]) == (128 + stop, f"phalanx: stopped by {stop.name}")


@pytest.mark.parametrize(
    ("stop", "seconds"),
    [
        (signal.SIGUSR1, 0.3),
        pytest.param(signal.SIGINT, 0.3, marks=pytest.mark.full),
        pytest.param(signal.SIGTERM, 35, marks=pytest.mark.full),
    ],
)
def test_hazard_21_a_script_gets_the_signal_and_all_the_time_that_it_needs(tmp_path, stop, seconds):
    with started(tmp_path, SAVES) as job:
        processes = announced(job)
        job.send_signal(stop)
        assert [job.stdout.readline() for _ in range(2)] == [f"{stop.name}\n"] * 2
        time.sleep(seconds)
        assert job.communicate("go\n") == ("saved, worker None, told again 0\n", "")
        assert job.returncode == 75
        wait_until_gone(processes)


@pytest.mark.full
def test_a_second_ctrl_c_ends_a_script_that_is_saving(tmp_path):
    with started(tmp_path, SAVES) as job:
        processes = announced(job)
        job.send_signal(signal.SIGINT)
        job.stdout.readline()
        time.sleep(REPEAT_SECONDS + 0.2)
        job.send_signal(signal.SIGINT)
        assert (job.wait(), job.stderr.read()) == (130, "phalanx: stopped at once by a second Ctrl-C\n")
        wait_until_gone(processes)


def test_a_job_under_nohup_outlives_its_terminal(tmp_path):
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with started(tmp_path, WAITS, "fail") as job:
            announced(job)
            job.send_signal(signal.SIGHUP)
            assert job.communicate("go\n")[1] == "phalanx: rank 1 failed with exit code 7\n"
    finally:
        signal.signal(signal.SIGHUP, usual)


def test_ranks_share_the_cores_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [rank_environment(ranks)["OMP_NUM_THREADS"] for ranks in (1, 3, 16)] == ["8", "2", "1"]
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert "OMP_NUM_THREADS" not in rank_environment(2)
