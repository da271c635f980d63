"""Tasks that have only an MPI launcher's variables, and nodes that have only torchrun's."""

import os
import sys
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import phalanx
from phalanx import cli, distributed
from phalanx.cli.launch.flags import Flags
from phalanx.cli.launch.launcher import plan_launch
from phalanx.cli.launch.nodes import Nodes
from phalanx.errors import ConfigError
from phalanx.runtime.mpi import current_mpi_task
from support.ports import free_port
from support.ranks import CONTEXT
from support.slurm import task_variables

NAMES = {
    "Open MPI": [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    "MVAPICH": [f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    "MPICH": ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
    "Flux": ["FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"],
}
POD = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "4", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "n1"}
INPUTS = torch.arange(8.0).view(4, 2)


def variables(launcher, *numbers):
    return dict(zip(NAMES[launcher], map(str, numbers), strict=False))


@pytest.fixture
def export():
    ours = ("SLURM_", "MASTER_", "PET_", "OMPI_", "PMI", "RANK", "LOCAL_", "WORLD_SIZE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    with mock.patch.dict(os.environ, kept, clear=True):
        yield os.environ.update


def model_and_optimizer():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 2)
    return model, torch.optim.SGD(model.parameters(), 0.01)


def train_as_task(environment, answers):
    os.environ.update(environment)
    config = {"device": "cpu", "precision": "fp32"}
    with phalanx.Engine(*model_and_optimizer(), config, loss_fn=torch.nn.MSELoss()) as engine:
        share = INPUTS[engine.data_rank :: engine.data_size]
        engine.train_step(share, share)
        answers.send((distributed.join_world(30), engine.full_state_dict()["weight"].tolist()))
    answers.poll(60)


@pytest.mark.parametrize("launcher", ["Open MPI", "Flux", pytest.param("MPICH", marks=pytest.mark.full)])
def test_hazard_35_mpis_tasks_train_one_model(launcher):
    port = {"MASTER_PORT": str(free_port())}
    pipes = [CONTEXT.Pipe() for _ in range(2)]
    places = [variables(launcher, rank, 2, rank, 2) | port for rank in range(2)]
    tasks = [CONTEXT.Process(target=train_as_task, args=(places[rank], pipes[rank][1])) for rank in range(2)]
    for task in tasks:
        task.start()
    try:
        answers = [pipe.recv() for pipe, _ in pipes if pipe.poll(60)]
    finally:
        for task in tasks:
            task.kill()
            task.join()
    model, optimizer = model_and_optimizer()
    torch.nn.functional.mse_loss(model(INPUTS), INPUTS).backward()
    optimizer.step()
    assert [world for world, _ in answers] == [distributed.World(rank, 2, rank, 2) for rank in range(2)]
    for _, weight in answers:
        assert_close(torch.tensor(weight), model.weight.detach())


@pytest.mark.parametrize("launcher", NAMES)
def test_several_nodes_need_an_address(launcher, export):
    export(variables(launcher, 5, 8, 1, 4))
    with pytest.raises(ConfigError, match="8 ranks on several nodes, but there is no MASTER_ADDR"):
        distributed.join_world(1)
    export(MASTER_ADDR="n1")
    task = current_mpi_task()
    assert (task.rank, task.size, task.local_rank, task.address) == (5, 8, 1, "n1")


def test_jobs_with_an_id_get_ports_of_their_own(export):
    ports = set()
    for job in range(10):
        export(variables("Open MPI", 0, 2, 0, 2), PMIX_NAMESPACE=f"prterun-n1-{job}@1")
        ports.add(current_mpi_task().port)
    assert len(ports) == 10


def test_the_innermost_launcher_counts(export):
    export(task_variables(1, [1, 1], "n[1-2]"), PMI_RANK="1", PMI_SIZE="2")  # srun --mpi=pmi2
    assert current_mpi_task() is None
    export(variables("MPICH", 5, 8, 1, 4))  # mpirun in an allocation, whose step is that of its daemons
    assert current_mpi_task().rank == 5
    export(RANK="0", WORLD_SIZE="1")
    assert distributed.join_world(1).size == 1


def test_a_launcher_under_mpirun_needs_one_task_a_node(export):
    export(variables("Open MPI", 1, 2, 1, 2))
    with pytest.raises(ConfigError, match="inside each of the tasks that mpirun started on one node"):
        plan_launch(Flags(nproc="8"), "--nproc", "remove it")
    export(variables("Open MPI", 1, 2, 0, 1), MASTER_ADDR="n1")
    assert plan_launch(Flags(nproc="8"), "--nproc", "remove it") == (8, Nodes(2, 1, "n1", 29500, "a job of 2 nodes"))


def launched_by(*arguments):
    with (
        mock.patch.object(cli, "launch", return_value=0) as launch,
        mock.patch("phalanx.cli.jobs.open_job"),
        mock.patch("phalanx.cli.rank.run_job", return_value=0),
        mock.patch.object(sys, "argv", ["phalanx", *arguments]),
        pytest.raises(SystemExit, match="0"),
    ):
        cli.main()
    return launch.call_args and launch.call_args.args[1:3]


def test_hazard_35_torchruns_variables_stand_for_flags(export):
    export(POD)
    nodes = Nodes(2, 1, "n1", 29500, "a job of 2 nodes")
    assert launched_by("train", "job.yaml") == launched_by("run", __file__) == (4, nodes)
    assert launched_by("run", "--nproc=3", "--standalone", __file__) == (3, Nodes())
    with pytest.raises(ConfigError, match="PET_NNODES is 2, but no launcher started this process"):
        distributed.join_world(1)
    export(RANK="1", WORLD_SIZE="8")  # as a PyTorchJob's pod has them too
    assert launched_by("run", __file__) == (4, nodes)
    export(LOCAL_RANK="0")
    assert launched_by("train", "job.yaml") is None
