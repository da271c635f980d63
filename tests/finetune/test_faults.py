"""A rank that stalls, dies or is signalled alone, and a log that cannot be written."""

import json
import os
import signal
import time
from contextlib import nullcontext
from functools import partial

import pytest
import torch.distributed as dist
from finetune import tiny
from finetune.jobs import Running, before_call, run

from phalanx.diagnose.doctor import examine
from phalanx.engine import Engine
from phalanx.finetune import job_group
from phalanx.finetune.data import hub_data, sources
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.model.pretrained import ModelSource
from phalanx.finetune.output import folder


@pytest.fixture
def job(tmp_path):
    return tiny.write_job(tmp_path, max_steps=3)


def stall_after_a_step():
    usual = Engine.train_step

    def train_step(*arguments):
        result = usual(*arguments)
        time.sleep(600 * dist.get_rank())
        return result

    Engine.train_step = train_step


def test_a_rank_that_stalls_between_steps_meets_the_engines_timeout(job, tmp_path):
    err = run(job, "engine.timeout=2", first=[stall_after_a_step], code=1).err
    assert err.startswith("problem: missing_rank on rank 1") and "rank 0 waits in a step's metrics" in err, err
    assert examine([str(tmp_path / "out")]).findings[0].ranks == (1,)


def hurry():
    job_group.STARTUP_SECONDS = 0


def delay(owner, name, seconds, rank=0):
    usual = getattr(owner, name)
    setattr(owner, name, lambda *args, **keys: time.sleep(seconds * (dist.get_rank() == rank)) or usual(*args, **keys))


def stall_while_building():
    delay(ModelSource, "empty_model", 600, rank=1)


def stall_while_reading_back():
    delay(folder, "read_back", 600)


@pytest.mark.parametrize(
    ("stall", "rank"), [(stall_while_building, 1), pytest.param(stall_while_reading_back, 0, marks=pytest.mark.full)]
)
def test_so_does_one_that_stalls_before_or_after_the_steps(job, stall, rank):
    err = run(job, "engine.timeout=5", first=[hurry, stall], code=1).err
    assert err.startswith(f"problem: missing_rank on rank {rank}") and "in <lambda>" in err, err


def fetch_data_slowly(path):
    """Only the download has the short timeout. The rest of the start may take any time on a busy machine."""
    import datasets

    usual = JobGroup.download_once

    def download_once(group, what, load):
        with group.timeout(5) if what == "fetching the data" else nullcontext():
            return usual(group, what, load)

    JobGroup.download_once = download_once
    sources.names_hub_data = lambda _: True
    hub_data.hub_answers = lambda *_: False
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    datasets.load_dataset = lambda *_, **__: datasets.Dataset.from_list(rows)
    delay(datasets, "load_dataset", 8)


def test_a_download_may_outlast_the_timeout(job, tmp_path):
    [path] = tmp_path.glob("*.jsonl")
    run(job, "data.subset=default", first=[partial(fetch_data_slowly, path)])


@pytest.mark.parametrize("call", ["save", "export"])
def test_a_rank_that_dies_at_the_end_is_no_fault_of_output_dir(job, call):
    codes, out, err = run(job, first=[partial(before_call, call, 1, signal.SIGKILL, rank=1)], code=None)
    assert (codes, "warning" in out, "output_dir" in err) == ([1, -signal.SIGKILL], False, False)


def signal_and_wait():
    signal.raise_signal(signal.SIGTERM)
    time.sleep(600)


def test_the_one_rank_that_is_signalled_while_starting_says_so(job):
    codes, _, err = run(job, first=[partial(before_call, "predict", 1, signal_and_wait, rank=1)], code=None)
    assert (codes[1], err.startswith("phalanx: stopped by SIGTERM on rank 1 while starting")) == (75, True)


def as_under_torchrun():
    os.environ["TORCHELASTIC_RUN_ID"] = "none"


def test_another_launchers_sigterm_at_the_start_may_follow_from_a_failure(job):
    err = run(job, ranks=1, first=[as_under_torchrun, partial(before_call, "predict", 1, signal_and_wait)], code=75).err
    assert err.startswith("phalanx: received SIGTERM while starting; a launcher also sends it when another rank has")


def never_connect():
    delay(job_group, "join_world", 600, rank=1)


def test_hazard_44_the_timeout_holds_while_ranks_connect(job):
    with Running(job, "engine.timeout=2", first=[never_connect]) as running:
        running.wait_for(lambda: running.codes[0] is not None)
        running.kill()
        codes, _, err = running.wait()
    assert (codes[0], err) == (1, "phalanx: rank 0 could not join the job: rank 1 did not come within 2 s\n")


def log_to_a_full_disk(*descriptors):
    for descriptor in descriptors:
        os.dup2(os.open("/dev/full", os.O_WRONLY), descriptor)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_log_that_cannot_be_written_changes_no_outcome(job):
    err = run(job, ranks=1, first=[partial(log_to_a_full_disk, 1)]).err
    assert err == "phalanx: cannot write to standard output: No space left on device; the job goes on without it\n"
    run(job, "seed=1", ranks=1, first=[partial(log_to_a_full_disk, 1, 2)], code=2)
