"""One script under each launcher."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from ps.cluster import variables

from phalanx.cli.launch.roles import ProcessCounts, assign_roles
from phalanx.errors import ConfigError
from support.nodes import two_nodes
from support.ports import free_port

FULL = pytest.mark.full
pytestmark = pytest.mark.timeout(400)
PHALANX = [sys.executable, "-m", "phalanx"]
SCRIPT = """
import os, sys, torch
import phalanx.ps as bps
bps.init()
if sys.argv[1:] == [str(bps.rank())] and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
    raise KeyError("planted")
total = bps.push_pull(torch.full((100_000,), bps.rank() + 1), average=False, name="x")
os.write(1, f"{bps.rank()}/{bps.size()} {bps.local_rank()}/{bps.local_size()} {total.unique().item()}\\n".encode())
"""


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    return path


def together(*launches):
    """Each (command, variables)'s exit code and sorted lines. A pipe closes only when no process is left on it."""
    with ExitStack() as stack:
        pipes, processes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}, []
        for command, env in launches:
            processes.append(stack.enter_context(subprocess.Popen(map(str, command), env=os.environ | env, **pipes)))
            stack.callback(processes[-1].kill)
        said = [sorted(process.communicate()[0].splitlines()) for process in processes]
        return [(process.returncode, lines) for process, lines in zip(processes, said, strict=True)]


def alone(*command, **env):
    return together((command, env))[0]


TWO = (0, ["0/2 0/2 3", "1/2 1/2 3"])


def test_run_with_servers_explains_a_failure_and_restarts(script):
    code, said = alone(*PHALANX, "run", "--nproc=2", "--servers=1", "--max-restarts=1", script, 1)
    assert code == 0 and {*TWO[1], "problem: rank_exception on rank 1", "phalanx: restart 1 of 1"} <= set(said), said


def test_servers_end_with_a_script_that_never_joins_them(script):
    script.write_text("import os; print(os.environ['WORLD_SIZE'])")
    assert alone(*PHALANX, "run", "--servers=1", script) == (0, ["1"])


@FULL
def test_torchrun_and_plain_python(script):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    assert alone(*torchrun, "--nproc-per-node=2", script, OMP_NUM_THREADS="1") == TWO
    assert alone(sys.executable, script) == (0, ["0/1 0/1 1"])


def test_a_spare_node(script):
    with two_nodes() as nodes:
        spare = nodes.phalanx(0, "run", "--nproc=0", "--servers=1", "--run-dir", script.parent, script)
        code, said = nodes.phalanx(1, "run", "--nproc=2", "--servers=1", "--run-dir", script.parent, script).end()
        assert (code, sorted(said.splitlines())) == TWO
        assert spare.end() == (0, "")


def roles(nodes, servers, *command, **more):
    env = variables(nodes, servers) | more
    workers = [
        ([*PHALANX, "bpslaunch", *command], env | {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": str(node)})
        for node in range(nodes)
    ]
    others = [([*PHALANX, "bpslaunch"], env | {"DMLC_ROLE": role}) for role in ["server"] * servers + ["scheduler"]]
    return together(*workers, *others)


def test_bpslaunch(script):
    first, second, *others = roles(2, 1, "A=1", sys.executable, "-u", script, NVIDIA_VISIBLE_DEVICES="0")
    assert (first, second, others) == ((0, ["0/2 0/1 3"]), (0, ["1/2 0/1 3"]), [(0, [])] * 2)


@FULL
def test_bpslaunch_with_a_failing_worker(script):
    results = roles(2, 1, sys.executable, script, 3, NVIDIA_VISIBLE_DEVICES="0,1")
    for code, said in results:
        assert code == 1 and any("rank 3" in line and "planted" in line for line in said), said


@FULL
def test_bpslaunch_on_one_node_needs_no_scheduler(script):
    one = {"DMLC_NUM_WORKER": "1", "DMLC_NUM_SERVER": "1", "NVIDIA_VISIBLE_DEVICES": "0,1"}
    assert alone(*PHALANX, "bpslaunch", f"{sys.executable} {script}", DMLC_ROLE="worker", **one) == TWO
    assert alone(*PHALANX, "bpslaunch", DMLC_ROLE="server", **one) == (0, [])


SPAWNER = """
import os, time, torch
import phalanx.ps as bps

def work(number):
    os.environ |= {"BYTEPS_LOCAL_RANK": str(number), "BYTEPS_LOCAL_SIZE": "2"}
    bps.init()
    handle = bps.push_pull_async(torch.full((100_000,), bps.rank() + 1), average=False, name="x")
    if number == 0:  # the other ends without a word, while it still has its share to sum
        time.sleep(1)
        os.write(1, f"{bps.size()} {bps.synchronize(handle).unique().item()}".encode())

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def test_workers_that_a_launched_script_starts_are_one_job(script):
    script.write_text(SPAWNER)
    env = {"DMLC_ROLE": "worker", "DMLC_PS_ROOT_PORT": str(free_port()), "NVIDIA_VISIBLE_DEVICES": "0"}
    assert alone(*PHALANX, "bpslaunch", sys.executable, script, **env) == (0, ["2 3"])


def test_workers_that_a_script_starts_under_run_with_servers_are_refused(script):
    script.write_text(SPAWNER)
    code, said = alone(*PHALANX, "run", "--nproc=1", "--servers=1", script)
    assert code and any("the script must not" in line for line in said), said


def test_servers_and_the_scheduler_end_with_a_worker_that_fails_before_it_joins():
    worker, *others = roles(1, 1, "sleep 4; exit 3", NVIDIA_VISIBLE_DEVICES="0")
    assert worker[0] == 3
    for code, said in others:
        assert code == 1 and "DMLC_WORKER_ID=0 ended with code 3" in said[0], said


def test_bpslaunch_refuses_one_rank_for_two_workers():
    env = {"DMLC_ROLE": "worker", "BYTEPS_GLOBAL_RANK": "0", "NVIDIA_VISIBLE_DEVICES": "0,1"}
    code, [line] = alone(*PHALANX, "bpslaunch", "true", **env)
    assert code == 2 and "2 workers one rank" in line


@pytest.mark.parametrize(("role", "message"), [("", "DMLC_ROLE should be"), ("worker", "needs a command")])
def test_bpslaunch_refuses(role, message):
    code, [line] = alone(*PHALANX, "bpslaunch", DMLC_ROLE=role)
    assert code == 2 and message in line


@pytest.mark.parametrize(
    ("counts", "servers", "ranks"),
    [([2], 2, [[0, 1, 2, 3]]), ([2, 1], 3, [[0, 1, 3, 5], [2, 4]]), ([0, 2, 0, 2], 3, [[4, 6], [0, 1], [5], [2, 3]])],
)
def test_servers_go_to_spare_nodes_or_else_beside_workers(counts, servers, ranks):
    asked = [ProcessCounts(count, servers) for count in counts]
    assert [[role.rank for role in assign_roles([], asked, node).roles] for node in range(len(counts))] == ranks


@pytest.mark.parametrize(
    ("counts", "message"),
    [([(1, 1), (1, 0)], "must give one number"), ([(0, 1)], "no worker"), ([(1, 1), (0, 1), (0, 1)], "2 or more")],
)
def test_nodes_that_do_not_make_a_job(counts, message):
    with pytest.raises(ConfigError, match=message):
        assign_roles([], [ProcessCounts(*node) for node in counts], 0)
