"""Tasks that have only the variables in Slurm's manual. tests/cli/real_slurm.sh runs the real thing."""

import os
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import phalanx
from phalanx import distributed
from phalanx.cli.launch.flags import Flags
from phalanx.cli.launch.launcher import plan_launch
from phalanx.cli.launch.nodes import Nodes
from phalanx.distributed.slurm import current_step, first_node, seconds_left
from phalanx.distributed.store import serve_store
from phalanx.errors import ClusterError, ConfigError
from phalanx.runtime.device import pick_device
from support.ports import free_port
from support.ranks import CONTEXT
from support.slurm import batch_variables, task_variables


@pytest.fixture
def export(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "MASTER_")) or name.endswith(("RANK", "WORLD_SIZE")):
            monkeypatch.delenv(name)

    def export(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return export


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu7", "gpu7"),
        ("gpu7,gpu[1-2]", "gpu7"),
        ("node[008-011,20],login", "node008"),
        ("node[9,11-12]", "node9"),
        ("rack[2-3]-gpu[07,09]-ib,other[1-2]", "rack2-gpu07-ib"),
    ],
)
def test_the_first_node_of_a_compressed_list(nodes, first):
    assert first_node(nodes) == first


def test_a_task_knows_its_place_and_steps_get_ports_of_their_own(export):
    export(task_variables(5, [2, 2, 2, 1], "n[1-4]"))
    step = current_step()
    assert (step.rank, step.size, step.node_rank, step.local_rank) == (5, 7, 2, 1)
    assert (step.tasks_per_node, step.address) == ((2, 2, 2, 1), "n1")
    ports = set()
    for job in range(67_000_000, 67_000_020):
        for number in range(20):
            export({"SLURM_JOB_ID": job, "SLURM_STEP_ID": number})
            ports.add(current_step().port)
    assert len(ports) == 400 and min(ports) > 1024 and max(ports) < 32768
    export({"MASTER_ADDR": "n1-ib", "MASTER_PORT": 1234})
    assert (current_step().address, current_step().port) == ("n1-ib", 1234)


def test_hazard_23_a_batch_script_and_sruns_shell_wait_for_no_one(export):
    export(batch_variables([4, 4], "n[1-2]"))
    assert distributed.join_world(1) == distributed.World(0, 1, 0, 1)
    assert plan_launch(Flags(nproc="4"), "--nproc", "remove it") == (4, Nodes())
    export(task_variables(0, [4]) | {"SLURM_PTY_PORT": 1, "SLURM_TASK_PID": os.getpgrp() + 1})
    assert distributed.join_world(1) == distributed.World(0, 1, 0, 1)
    export({"SLURM_TASK_PID": os.getpgrp()})
    assert current_step().size == 4


@pytest.mark.parametrize(("gpus", "chosen"), [(1, [0, 0, 0, 0]), (4, [0, 1, 2, 3])])
def test_hazard_23_a_task_takes_the_gpu_that_it_sees(gpus, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", (current := []).append)
    assert [pick_device("auto", local_rank).index for local_rank in range(4)] == current == chosen


def test_hazard_23_nproc_needs_one_task_a_node(export):
    export(task_variables(2, [2, 1], "n[1-2]"))  # the task that is alone on its node is refused too
    with pytest.raises(ConfigError, match=r"inside each of the 2 tasks .* --ntasks-per-node=1"):
        plan_launch(Flags(nproc="8"), "--nproc", "remove it")
    export(task_variables(2, [1, 1, 1], "n[1-3]"))
    nodes = Nodes(3, 2, "n1", current_step().port, "Slurm step 4711.0 of 3 nodes")
    assert plan_launch(Flags(nproc="8"), "--nproc", "remove it") == (8, nodes)
    assert plan_launch(Flags(standalone=True), "--nproc", "remove it") == (1, Nodes())


@pytest.mark.parametrize(
    ("answer", "seconds"), [("1:05", 65), ("2:00:01", 7201), ("1-01:00:00", 90_000), ("UNLIMITED", None), ("", None)]
)
def test_the_time_limit_comes_from_a_variable_or_else_from_squeue(answer, seconds, export, tmp_path):
    (squeue := tmp_path / "squeue").write_text(f'#!/bin/sh\n[ "$2" = --jobs=7 ] && echo 17 0:01 && echo 7 {answer}\n')
    squeue.chmod(0o755)
    export({"PATH": tmp_path})
    assert seconds_left() is None
    export({"SLURM_JOB_ID": 7})
    assert seconds_left() == seconds
    export({"SLURM_JOB_END_TIME": int(time.time()) + 1000})
    assert seconds_left() == pytest.approx(1000, abs=30)


def test_a_step_that_slurm_does_not_describe_is_launched_by_its_flags(export):
    flags = Flags(nproc="2", standalone=True)
    with (
        mock.patch("phalanx.cli.launch.launcher.is_slurm_task"),
        mock.patch("phalanx.distributed.slurm.current_step") as step,
    ):
        step.side_effect = ConfigError("give `phalanx run` its nodes")
        assert plan_launch(flags, "--nproc", "remove it") == (2, Nodes())
        with pytest.raises(ConfigError, match="its nodes"):
            plan_launch(Flags(nproc="2"), "--nproc", "remove it")


def as_task(variables, function, answers):
    os.environ.pop("GLOO_SOCKET_IFNAME")
    os.environ.update(variables)
    try:
        answers.send(function())
    except phalanx.Error as error:
        answers.send(str(error))
    answers.poll(60)


def srun(function, ranks, size, port):
    pipes = [CONTEXT.Pipe() for _ in ranks]
    variables = [task_variables(rank, [size]) | {"MASTER_PORT": str(port)} for rank in ranks]
    tasks = [CONTEXT.Process(target=as_task, args=(v, function, p)) for v, (_, p) in zip(variables, pipes, strict=True)]
    for task in tasks:
        task.start()
    try:
        return [pipe.recv() if pipe.poll(60) else "no answer" for pipe, _ in pipes]
    finally:
        for task in tasks:
            task.kill()
            task.join()


def take_a_step():
    torch.nn.init.zeros_((model := torch.nn.Linear(1, 1, bias=False)).weight)
    engine = phalanx.Engine(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn=torch.nn.functional.mse_loss)
    loss = engine.train_step(torch.ones(1, 1), torch.full((1, 1), 2.0 * engine.rank)).loss
    listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}
    return distributed.join_world(1), loss, listening


def test_the_tasks_of_one_node_train_together_on_loopback():
    expected = [(distributed.World(rank, 2, rank, 2), 2.0, {"127.0.0.1"}) for rank in range(2)]
    assert srun(take_a_step, [0, 1], 2, free_port()) == expected


def join_briefly():
    return distributed.join_world(0.5)


def test_a_task_that_never_comes_is_named():
    port = free_port()
    assert srun(join_briefly, [0], 3, port)[0].endswith("ranks 1, 2 did not come within 0.5 s")
    assert f"nothing answered at 127.0.0.1:{port} within 0.5 s" in srun(join_briefly, [1], 3, port)[0]


def test_tasks_never_join_another_job_that_has_their_port(export):
    store = serve_store("127.0.0.1", 0, "Slurm step 1.0", 10)
    for rank, complaint in enumerate(["export another MASTER_PORT", "belongs to Slurm step 1.0, and this is Slurm"]):
        export(task_variables(rank, [2]) | {"MASTER_PORT": store.port})
        with pytest.raises(ClusterError, match=complaint):
            distributed.join_world(5)
    assert not dist.is_initialized()
