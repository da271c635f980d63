"""Signals to the command as it is typed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import pytest
from finetune import tiny
from finetune.jobs import saved_steps

FULL = pytest.mark.full
# Python imports it in every process. A slow disk, as the ranks see it.
SLOW_DISK = """
import os, time
usual, pauses = os.fsync, [35] * ("RANK" in os.environ)
os.fsync = lambda file: time.sleep(pauses.pop() if pauses else 0) or usual(file)
"""
SCRIPT = """
import sys, torch, phalanx
model = torch.nn.Linear(2, 1)
engine = phalanx.Engine(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn=torch.nn.functional.mse_loss)
rows = [(torch.ones(2), torch.ones(1))] * 40
for batch in engine.loader(rows, 2, num_workers=1):
    engine.train_step(*batch)
    if engine.steps == 2:
        print("evaluating", flush=True)
        while not engine.should_stop:
            engine.eval_step(*batch)
    if engine.steps == 9:  # so the workers have outlived the signal
        engine.save(sys.argv[1])
        sys.exit(75)
"""


@contextmanager
def phalanx(*arguments, **env):
    command = [sys.executable, "-m", "phalanx", *map(str, arguments)]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    without_nohup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
    with subprocess.Popen(command, text=True, env=os.environ | env, preexec_fn=without_nohup, **pipes) as job:
        try:
            yield job
        finally:
            job.kill()


def stop_after(start, job, number):
    assert any(line.startswith(start) for line in job.stdout), job.stderr.read()
    job.send_signal(number)
    return job.communicate()[1].splitlines()


@pytest.mark.parametrize(
    ("number", "options", "slow"),
    [
        (signal.SIGINT, ["--nproc", 2], False),
        (signal.SIGHUP, ["--nproc", 2], False),
        pytest.param(signal.SIGHUP, [], False, marks=FULL),
        pytest.param(signal.SIGUSR1, ["--nproc", 2], False, marks=FULL),
        pytest.param(signal.SIGTERM, ["--nproc", 2], True, marks=FULL),
        pytest.param(signal.SIGINT, [], False, marks=FULL),
    ],
)
def test_hazard_21_a_signal_saves_and_the_exit_code_says_unfinished(tmp_path, number, options, slow):
    (tmp_path / "sitecustomize.py").write_text(SLOW_DISK * slow)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    started = time.monotonic()
    with phalanx("train", tiny.write_job(tmp_path, max_steps=10**5), *options, PYTHONPATH=path) as job:
        *notice, last = stop_after("step 1/", job, number)
    step = tiny.read_metrics(tmp_path / "out")[-1]["step"]
    assert last == f"phalanx: stopped by {number.name}, and saved step {step} of 100000; run the same command to go on"
    assert (job.returncode, saved_steps(tmp_path / "out"), len(notice)) == (75, [step], number == signal.SIGINT)
    assert time.monotonic() - started > 35 * slow
    assert not (tmp_path / "out/.lock").exists()


@FULL
@pytest.mark.parametrize("seconds", [1.5, 6])
def test_a_signal_while_the_job_starts_says_unfinished(tmp_path, seconds):
    with phalanx("train", tiny.write_job(tmp_path, max_steps=10**5), "--nproc", 2) as job:
        time.sleep(seconds)
        job.terminate()
        [line] = job.communicate()[1].splitlines()
    assert (job.returncode, line.startswith("phalanx: stopped by SIGTERM")) == (75, True)


@FULL
def test_a_script_on_the_engine_saves_after_a_signal_during_evaluation(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with phalanx("run", "--nproc", 2, tmp_path / "script.py", tmp_path / "checkpoints") as job:
        errors = stop_after("evaluating", job, signal.SIGTERM)
    assert (job.returncode, errors, saved_steps(tmp_path)) == (75, [], [9])
