"""A low `ulimit -n`."""

import subprocess
import sys

import pytest
from finetune import tiny


def train(tmp_path, limit, ranks):
    command = [sys.executable, "-m", "phalanx", "train", tiny.write_job(tmp_path, max_steps=1), "--nproc", str(ranks)]
    return subprocess.run(["sh", "-c", f'{limit} && exec "$@"', "sh", *command], capture_output=True, text=True)


def test_a_hard_limit_that_is_too_low_is_refused_at_once(tmp_path):
    done = train(tmp_path, "ulimit -n 24", 2)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "only 24 open files, and a job of 2 ranks needs 96" in done.stderr


@pytest.mark.full
def test_a_soft_limit_is_raised_and_the_stated_need_is_enough(tmp_path):
    done = train(tmp_path, "ulimit -S -n 24 && ulimit -H -n 128", 4)
    assert (done.returncode, done.stderr) == (0, "")
