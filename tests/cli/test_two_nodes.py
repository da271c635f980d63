"""Real launches on two nodes, which are network namespaces."""

import signal

import pytest
from finetune import tiny
from finetune.jobs import finish, saved_steps

from support.nodes import ADDRESSES, NAMES, two_nodes
from support.slurm import task_variables

FULL = pytest.mark.full
pytestmark = pytest.mark.timeout(600)
SUMS = """
import os, torch
from phalanx import distributed
world = distributed.join_world(120)
cpu = torch.device("cpu")
group = distributed.connect(world, range(world.size), name="x", device=cpu, transport="auto", timeout=120)
group.all_reduce(total := torch.full((5000,), 1.0 + world.rank), what="x").wait()
os.write(1, f"{world.rank} {world.local_rank} {group.transport_name} {total.unique().item():g}\\n".encode())
group.exchange(None, what="x")
"""
SHOWS = """
import os
os.write(1, "{} {} {}\\n".format(*map(os.getenv, ["RANK", "WORLD_SIZE", "GLOO_SOCKET_IFNAME"])).encode())
"""
LISTENS = """
import os, psutil, torch
from phalanx import distributed
world = distributed.join_world(120)
sockets = psutil.Process(os.getppid() if "PHALANX_ATTEMPT" in os.environ else None).net_connections()
ours = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
os.write(1, f"{world.rank} {' '.join(sorted(ours))}\\n".encode())
torch.distributed.barrier()
"""
BY_ANOTHER_ADDRESS = (
    "The store listens on 10.0.0.1, since node08 does not resolve to a public address of this node; if the others "
    "reach it by another address, give that one in place of the name"
)
FAILS = """
import os, sys, time
sys.exit(7) if os.environ["RANK"] == "1" else time.sleep(int(sys.argv[1]))
"""


@pytest.fixture
def nodes():
    with two_nodes() as made:
        yield made


@pytest.fixture
def script(tmp_path):
    def write(text):
        (path := tmp_path / "script.py").write_text(text)
        return path

    return write


def lines_of(commands):
    ends = [command.end() for command in commands]
    assert {code for code, _ in ends} == {0}, ends
    return sorted(line for _, said in ends for line in said.splitlines() if "waiting up to" not in line)


def steps_in(folder):
    return (path := folder / "metrics.jsonl").exists() and path.read_text().count("\n")


def start_training(nodes, job, *overrides, ranks=2):
    return [nodes.phalanx(node, "train", "--nproc", ranks, job, *overrides) for node in range(2)]


@pytest.mark.parametrize("way", ["flags", *(pytest.param(way, marks=FULL) for way in ("srun", "srun --nproc"))])
def test_ranks_share_memory_inside_a_node_and_find_the_link_between_nodes(way, nodes, script):
    path, node_list = script(SUMS), "node[08-09]"
    if way == "srun":
        started = [nodes.python(rank // 2, path, **task_variables(rank, [2, 2], node_list)) for rank in range(4)]
    elif way == "flags":
        started = [nodes.phalanx(node, "run", "--nproc-per-node", 2, path) for node in range(2)]
    else:
        command = ["-m", "phalanx", "run", "--nproc", 2, path]
        started = [nodes.python(node, *command, **task_variables(node, [1, 1], node_list)) for node in range(2)]
    assert lines_of(started) == [f"{rank} {rank % 2} shm+torch 10" for rank in range(4)]


@pytest.mark.parametrize("way", ["variables", pytest.param("flags", marks=FULL)])
def test_the_store_of_a_node_that_knows_itself_as_loopback_listens_on_its_link_alone(way, nodes, script):
    path = script(LISTENS)
    if way == "flags":
        started = [nodes.phalanx(node, "run", path) for node in range(2)]
    else:
        common = {"WORLD_SIZE": "2", "MASTER_ADDR": NAMES[0], "MASTER_PORT": "5000"}
        started = [nodes.python(node, path, RANK=str(node), **common) for node in range(2)]
    assert lines_of(started)[0] == f"0 {ADDRESSES[0]}"


@FULL
def test_under_c10d_the_endpoints_node_is_first_and_nodes_may_differ_in_size(nodes, script):
    flags = ["-m", "phalanx", "run", "--nnodes=2", "--rdzv_backend=c10d", f"--rdzv_endpoint={ADDRESSES[1]}:5000"]
    first = nodes.python(1, *flags, "--nproc=2", path := script(SHOWS))
    second = nodes.python(0, *flags, f"--local-addr={ADDRESSES[0]}", path)
    assert lines_of([second]) == ["2 3 wire"]
    assert lines_of([first]) == ["0 3 None", "1 3 None"]


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (0, f"node 1 did not come within 1 s. {BY_ANOTHER_ADDRESS}"),
        pytest.param(1, "nothing answered at node08:29500 within 1 s (Connection refused)", marks=FULL),
    ],
)
def test_a_node_that_never_comes_ends_the_job_with_a_message(node, cause, nodes, script):
    launcher = nodes.phalanx(node, "run", "--rdzv-conf", "join_timeout=1", script(SHOWS))
    assert launcher.end() == (1, f"phalanx: the 2 nodes could not meet: {cause}\n")


@FULL
def test_a_stranger_is_turned_away_and_a_signal_ends_the_wait(nodes, script):
    first = nodes.phalanx(0, "run", "--rdzv-id", "ours", path := script(SHOWS))
    code, said = nodes.phalanx(1, "run", "--rdzv-id", "theirs", path).end()
    assert code == 1 and "belongs to job 'ours' of 2 nodes, and this is job 'theirs' of 2 nodes" in said
    code, said = nodes.phalanx(0, "run", path).end()
    assert code == 2 and "cannot listen on port 29500: Address already in use" in said
    first.process.send_signal(signal.SIGINT)
    code, said = first.end()
    assert code == 130 and said.endswith("phalanx: stopped by SIGINT while waiting for other nodes\n")


@FULL
def test_a_node_that_gives_up_waiting_ends_the_others_wait(nodes, script):
    first = nodes.phalanx(0, "run", "--nnodes=3", path := script(SHOWS))
    first.wait_for(lambda: "waiting up to 600 s for 3 nodes to meet at node08:29500" in first.said)
    code, said = nodes.phalanx(1, "run", "--nnodes=3", "--rdzv-conf=timeout=1", path).end()
    assert code == 1 and "node 2 did not come within 1 s" in said
    code, said = first.end()
    assert code == 1 and f"node 1 ({NAMES[1]}) ended with exit code 1" in said


@FULL
@pytest.mark.parametrize("seconds", [0, 600])
def test_a_failure_on_another_node_fails_the_first_too(seconds, nodes, script):
    path = script(FAILS)
    (first, heard), (second, said) = (each.end() for each in [nodes.phalanx(h, "run", path, seconds) for h in (0, 1)])
    assert first == second == 7 and said.endswith("phalanx: rank 1 failed with exit code 7\n")
    assert heard.endswith(f"phalanx: node 1 ({NAMES[1]}) ended with exit code 7; see its output\n")


@FULL
def test_a_job_trains_saves_and_resumes_with_the_numbers_of_one_process(nodes, tmp_path):
    settings = {
        "optimizer": {"name": "sgd", "lr": 0.01},
        "schedule": {"warmup_steps": 0},
        "engine": {"precision": "fp32"},
    }
    job, out = tiny.write_job(tmp_path, rows=40, max_steps=10**5, **settings), tmp_path / "out"
    first, second = start_training(nodes, job)
    first.wait_for(lambda: steps_in(out) >= 2)
    second.process.send_signal(signal.SIGTERM)
    assert (first.end()[0], second.end()[0]) == (75, 75), first.said + second.said
    assert "4 ranks on cpu, ZeRO-3, fp32, shm+torch transport" in first.said
    [stopped] = saved_steps(out)

    end = f"max_steps={stopped + 3}"
    assert f"resuming after step {stopped} of {stopped + 3}" in lines_of(start_training(nodes, job, end))
    finish(1, [job, end, f"output_dir={tmp_path}/alone"])
    for key in ("loss", "grad_norm"):
        ours, alone = ([line[key] for line in tiny.read_metrics(folder)] for folder in (out, tmp_path / "alone"))
        assert ours == pytest.approx(alone, rel=1e-4)
    assert (out / "model" / "model.safetensors").exists()


@FULL
def test_a_link_cut_in_mid_step_ends_the_job_on_both_nodes_with_a_message(nodes, tmp_path):
    job, out = tiny.write_job(tmp_path, max_steps=10**5, checkpoint={"every": 2}), tmp_path / "out"
    launchers = start_training(nodes, job, "engine.timeout=10")
    launchers[0].wait_for(lambda: steps_in(out) >= 3)
    nodes.shell(1, "ip link set wire down")
    for launcher in launchers:
        code, said = launcher.end()
        assert code == 1 and "phalanx: the job failed\nproblem: " in said and "Traceback" not in said, said
    assert saved_steps(out) and not (out / "model").exists()


@FULL
def test_an_output_dir_that_a_node_does_not_share_is_refused_at_the_start(nodes, tmp_path):
    job = tiny.write_job(tmp_path, output_dir=f"{tmp_path}/disk/out")
    (tmp_path / "disk").mkdir()
    nodes.shell(1, f"mount -t tmpfs tmpfs {tmp_path}/disk")
    (first, reason), (second, pointer) = (each.end() for each in start_training(nodes, job, ranks=1))
    assert first == second == 2 and "put it on a file system that every node mounts" in reason
    assert pointer.endswith(f"phalanx: the job was refused; see the output of the first node, {NAMES[0]}\n")
