"""Failures and restarts under real launchers."""

import json
import subprocess
import sys

import pytest
from failures import faults
from finetune import tiny
from finetune.jobs import finish

from support.nodes import two_nodes
from support.slurm import task_variables

FULL = pytest.mark.full
pytestmark = pytest.mark.timeout(400)
PHALANX = [sys.executable, "-m", "phalanx"]
COUNTS = """
import os, sys
os.write(1, "{} {} {}\\n".format(*map(os.getenv, ["TORCHELASTIC_RESTART_COUNT", "RANK", "WORLD_SIZE"])).encode())
"""
DIES_ONCE = """
import os, pathlib, signal, threading, time
def die():
    while not any(pathlib.Path(__file__).parent.glob("out/checkpoints/000002-*")):
        time.sleep(0.01)
    signal.raise_signal(signal.SIGKILL)
if (os.getenv("RANK"), os.getenv("TORCHELASTIC_RESTART_COUNT")) == ("1", "0"):
    threading.Thread(target=die, daemon=True).start()
"""
DIES_AT_THE_START = """
import os, pathlib, signal, time
ready = pathlib.Path(__file__).with_name("ready")
if os.getenv("RANK") == "0":
    usual = signal.set_wakeup_fd
    signal.set_wakeup_fd = lambda fd: ready.touch() or usual(fd)
if os.getenv("RANK") == "1":
    while not ready.exists():
        time.sleep(0.01)
    signal.raise_signal(signal.SIGKILL)
"""


def run(*command):
    """Its exit code and all that it said. The pipe closes only when no process that it started is left."""
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


def verdict_on(folder):
    first = json.loads(run(*PHALANX, "doctor", folder, "--json")[1])["findings"][0]
    return first["kind"], first["ranks"]


def script(folder, text):
    (path := folder / "script.py").write_text(text)
    return path


def test_hazard_17_a_killed_rank_is_named_and_the_restart_gives_the_numbers_of_one_process(tmp_path):
    code, said = run(*PHALANX, "run", "--nproc=2", "--max-restarts=1", faults.__file__, "pair", "sigkill", 1, tmp_path)
    assert code == 0 and "Traceback" not in said, said
    assert "problem: rank_killed on rank 1 at step 4\n  rank 1 was killed by SIGKILL in backward" in said
    assert "its last memory reading was" in said and "phalanx: restart 1 of 1\n" in said
    assert float(said.split()[-1]) == pytest.approx(faults.plain_loss(), abs=2e-6)
    assert verdict_on(min((tmp_path / "records").iterdir())) == ("rank_killed", [1])
    assert run(*PHALANX, "doctor", tmp_path)[0] == 0


@pytest.mark.parametrize("fault", ["sigstop", *(pytest.param(f, marks=FULL) for f in ("gil", "exit", "exception"))])
def test_the_launcher_ends_with_the_diagnosis_and_leaves_no_process(fault, tmp_path):
    code, said = run(*PHALANX, "run", "--nproc=2", faults.__file__, "pair", fault, 0, tmp_path)
    kind = "rank_exception" if fault == "exception" else "missing_rank"
    assert code != 0 and said.count("problem: ") == 1, said
    assert said.partition("phalanx: the job failed\n")[2].startswith(f"problem: {kind} on rank 0 at step 4\n")
    assert verdict_on(tmp_path) == (kind, [0])


@FULL
@pytest.mark.parametrize(("fault", "kind"), [("gil", "missing_rank"), ("sigkill", "rank_killed")])
def test_under_torchrun(fault, kind, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with two_nodes() as nodes:  # torchrun's store listens on every interface
        code, said = nodes.python(0, *torchrun, faults.__file__, "pair", fault, 1, tmp_path).end()
    assert code == 1 and said.count(f"problem: {kind} on rank 1 at step 4\n") == 1, said
    assert verdict_on(tmp_path) == (kind, [1])


@FULL
def test_under_srun_on_two_nodes(tmp_path):
    with two_nodes() as nodes:
        arguments = [faults.__file__, "pair", "loop", 0, tmp_path]
        tasks = [nodes.python(rank, *arguments, **task_variables(rank, [1, 1], "node[08-09]")) for rank in range(2)]
        codes, said = zip(*(task.end() for task in tasks), strict=True)
    assert codes == (1, 1) and "".join(said).count("problem: missing_rank on rank 0 at step 4\n") == 1, said


def test_a_rank_that_is_killed_at_the_start_is_not_taken_for_a_stop(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(DIES_AT_THE_START)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    code, said = run(*PHALANX, "train", job := tiny.write_job(tmp_path), "--nproc=2")
    assert (code, said) == (137, f"starting {job}\nphalanx: rank 1 was killed by SIGKILL (often for lack of memory)\n")


def test_restarts_are_bounded_and_counted(tmp_path):
    path = script(tmp_path, COUNTS + "sys.exit(7)")
    code, said = run(*PHALANX, "run", "--max-restarts=2", f"--run-dir={tmp_path}/run", path)
    assert code == 7 and [line for line in said.splitlines() if "phalanx" not in line] == ["0 0 1", "1 0 1", "2 0 1"]
    assert verdict_on(tmp_path / "run") == ("rank_exception", [0])


@pytest.mark.parametrize(
    "line", ["phalanx.Config.from_mapping({'zeor': 1})", pytest.param("import absent", marks=FULL)]
)
def test_a_failure_that_would_only_repeat_is_not_retried(line, tmp_path):
    code, said = run(*PHALANX, "run", "--max-restarts=2", script(tmp_path, f"{COUNTS}import phalanx\n{line}"))
    assert (code, said.count("Traceback")) == (1, 1)
    assert said.endswith("phalanx: this failure would only repeat, so the job is not restarted\n")


@FULL
def test_a_job_that_loses_a_node_goes_on_with_the_other(tmp_path):
    flags = ["--nnodes=1:2", "--max-restarts=1", "--rdzv-conf=last_call_timeout=20"]
    with two_nodes() as nodes:
        first, second = (nodes.phalanx(h, "run", *flags, faults.__file__, "pair", "loop", 1, tmp_path) for h in (0, 1))
        first.wait_for((tmp_path / "struck").exists)
        nodes.shell(1, "ip link set wire down")
        second.process.kill()
        code, said = first.end()
    assert code == 0 and "phalanx: going on without node 1\nfinished on 1 ranks" in said, said
    assert float(said.split()[-1]) == pytest.approx(faults.plain_loss(), abs=2e-6)


@FULL
@pytest.mark.parametrize("culprit", [0, 1])
def test_two_nodes_restart_together(culprit, tmp_path):
    with two_nodes() as nodes:
        arguments = ["--max-restarts=1", faults.__file__, "pair", "exception", culprit, tmp_path]
        codes, said = zip(*(each.end() for each in [nodes.phalanx(h, "run", *arguments) for h in (0, 1)]), strict=True)
    assert codes == (0, 0) and "finished on 2 ranks" in said[0], said
    assert all(f"problem: rank_exception on rank {culprit} at step 4" in each for each in said)


@FULL
def test_a_failure_that_would_repeat_on_one_node_ends_both(tmp_path):
    text = "import os, phalanx\nraise phalanx.ConfigError('no') if os.environ['RANK'] == '1' else SystemExit(3)"
    with two_nodes() as nodes:
        launchers = [nodes.phalanx(node, "run", "--max-restarts=3", script(tmp_path, text)) for node in (0, 1)]
        codes, said = zip(*(each.end() for each in launchers), strict=True)
    assert codes == (1, 1) and "restart 2" not in said[0] and "node 1 (node09) ended with exit code 1" in said[0]


@FULL
def test_phalanx_train_restarts_from_its_last_checkpoint(tmp_path):
    settings = {"optimizer": {"name": "sgd", "lr": 0.01}, "checkpoint": {"every": 2}, "engine": {"precision": "fp32"}}
    job, out = tiny.write_job(tmp_path, max_steps=40, **settings), tmp_path / "out"
    (tmp_path / "sitecustomize.py").write_text(DIES_ONCE)
    code, said = run("env", f"PYTHONPATH={tmp_path}", *PHALANX, "train", job, "--nproc=2", "--max-restarts=1")
    assert code == 0 and "problem: rank_killed on rank 1" in said and "resuming after step" in said, said
    finish(1, [job, f"output_dir={tmp_path}/alone"])
    ours, alone = ([line["loss"] for line in tiny.read_metrics(folder)] for folder in (out, tmp_path / "alone"))
    assert ours == pytest.approx(alone, rel=1e-4)
