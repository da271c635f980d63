"""A rank's child process that opens an engine of its own."""

import multiprocessing
import os

import torch
from failures.unwatched import unwatched
from torch import nn

import phalanx
from phalanx.diagnose.doctor import examine
from phalanx.record import folders
from phalanx.record.decoding import read_record

BATCH = torch.ones(2, 4)


def train(folder, steps):
    model = nn.Linear(4, 4)
    config = {"run_dir": folder, "device": "cpu"}
    engine = phalanx.Engine(model, torch.optim.SGD(model.parameters(), lr=0.1), config, loss_fn=nn.MSELoss())
    for _ in range(steps):
        engine.train_step(BATCH, BATCH)
    return engine


def child_trains(folder, turn):
    turn.wait()
    train(folder, 1).close()


def crash_after_a_child(folder):
    context = multiprocessing.get_context("fork")
    (child := context.Process(target=child_trains, args=(folder, turn := context.Event()))).start()
    engine = train(folder, 3)
    turn.set()
    child.join()
    with engine:
        raise ValueError(f"the parent's own error, after exit code {child.exitcode}")


def test_hazard_41_a_childs_engine_leaves_its_parents_record_alone(tmp_path):
    (launcher := tmp_path / "launcher").mkdir()
    env = {folders.LAUNCHER: str(launcher), folders.ATTEMPT: (attempt := folders.new_attempt())}
    with unwatched(1, tmp_path, crash_after_a_child, tmp_path / "run", env=env) as job:
        assert job.wait() == [1]
    parents, childs = (
        read_record(folders.ring_path(each, 0)) for each in folders.attempts_in(tmp_path / "run/records")
    )
    assert ([step.number for step in parents.steps], len(childs.steps)) == ([1, 2, 3], 1)
    assert parents.identity.pid == job.processes[0].pid != childs.identity.pid
    assert os.path.basename(os.readlink(launcher / folders.LINK)) == attempt
    [finding] = examine([str(tmp_path / "run")]).findings
    assert "the parent's own error, after exit code 0" in finding.summary
