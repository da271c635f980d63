"""What a job meets on a cluster: a time limit, and ranks that were not given the same job."""

import os
import time

import pytest
import torch.distributed as dist
from finetune import tiny
from finetune.jobs import before_call, finish, rank_runs, results, saved_steps

from phalanx.distributed import connection
from phalanx.finetune import stopping
from phalanx.finetune.stopping import Deadline
from support.ranks import run_ranks


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now


def test_room_is_left_for_the_measured_step_and_save(monkeypatch):
    monkeypatch.setattr(stopping, "time", clock := Clock())
    limit, unlimited = Deadline(3600, checkpoint_bytes=10**12), Deadline(None, checkpoint_bytes=10**12)
    assert limit.is_near() and not unlimited.is_near()
    with limit.saving():
        clock.now += 336
    while not limit.is_near():
        clock.now += 50
        limit.note_step()
    assert 3600 - clock.now == pytest.approx(2 * (50 + 336) + 30 - 25, abs=25)


def with_time_for_three_steps(job):
    """By the deadline's clock a step takes 100 s, and the guess at a save is so long that step 1 is saved."""
    stopping.time, stopping._SLOW_DISK = (clock := Clock()), 1
    os.environ["SLURM_JOB_END_TIME"] = str(int(time.time()) + (500 if dist.get_rank() == 0 else 10**9))
    for step in range(1, 7):
        before_call("train_step", step, lambda: setattr(clock, "now", clock.now + 100))
    return rank_runs([job])[0][0]


def test_a_job_saves_ahead_of_its_time_limit_and_goes_on_later(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=6)
    assert run_ranks(2, with_time_for_three_steps, job) == [75, 75]
    assert saved_steps(tmp_path / "out") == [1, 3]
    finish(2, [job], [job, f"output_dir={tmp_path}/unbroken"])
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


def with_hours_and_a_gloomy_guess(job):
    stopping._SLOW_DISK = 1
    os.environ["SLURM_JOB_END_TIME"] = str(int(time.time()) + 4 * 3600)
    return rank_runs([job])[0][0]


def test_a_guess_at_the_time_of_a_save_does_not_stop_a_validation(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=3, data={"validation": 2}, eval={"every": 1})
    assert run_ranks(2, with_hours_and_a_gloomy_guess, job) == [0, 0]
    assert [line["step"] for line in tiny.read_metrics(tmp_path / "out") if "validation_loss" in line] == [1, 2, 3]


def with_own_settings(job, folder):
    odd = dist.get_rank()
    os.chdir(folder / str(odd))
    return rank_runs([job, f"seed={odd}", f"optimizer.lr={1 + odd}.0"], [job, "output_dir=out"], [job, "model=base"])


def test_ranks_with_other_jobs_folders_or_models_are_told_before_any_step(tmp_path):
    job = tiny.write_job(tmp_path)
    for rank in range(2):
        tiny.save(tmp_path / str(rank) / "base", rms_norm_eps=1e-5 * (rank + 1))
    first, second = run_ranks(2, with_own_settings, job, tmp_path)
    assert second == [(2, "", "")] * 3 and [(code, out) for code, out, _ in first] == [(2, "")] * 3
    settings, folder, model = (err for _, _, err in first)
    assert "seed is 0 on rank 0 and 1 on rank 1; optimizer.lr is 1.0 on rank 0 and 2.0 on rank 1" in settings
    assert "rank 1: output_dir: out is not the folder that rank 0 has" in folder
    assert "the config.json of base is" in model
    assert {out: os.listdir(out) for out in tmp_path.rglob("out")} == {tmp_path / "out": ["records"]}


def on_two_hosts(*jobs):
    connection.node_identity = lambda: str(dist.get_rank() // 2)
    return rank_runs(*jobs)


@pytest.mark.full
def test_layouts_that_span_nodes_give_the_numbers_of_one_process(tmp_path):
    model = tiny.save(tmp_path / "base", num_hidden_layers=4)
    sgd, engine = {"name": "sgd", "lr": 0.1}, {"precision": "fp32"}
    job = tiny.write_job(tmp_path, rows=40, model=model, max_steps=3, optimizer=sgd, engine=engine)
    layouts = ["zero.stage=1", "zero.stage=3", "pipeline.size=4"]
    first, *_ = run_ranks(4, on_two_hosts, *([job, f"engine.{key}", f"output_dir={tmp_path}/{key}"] for key in layouts))
    assert all(code == 0 and "shm+torch transport" in out for code, out, _ in first), first
    finish(1, [job])
    alone, *spread = (tiny.read_metrics(tmp_path / folder) for folder in ["out", *layouts])
    for metrics in spread:
        for key in ("loss", "grad_norm"):
            assert [line[key] for line in metrics] == pytest.approx([line[key] for line in alone], rel=1e-4)
