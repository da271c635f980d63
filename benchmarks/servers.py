"""The parameter server against Gloo's all-reduce and DDP, on nodes that are network namespaces behind slow links.

Usage: python benchmarks/servers.py [--rate MBIT] [--only {sum,step}] [--rounds N] [SPARE_NODES...]

It needs Linux's user namespaces, `ip` and `tc`. All of its network exists only inside them.
"""

import argparse
import ctypes
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist
from race import print_ratio, take_turns
from torch import nn

import phalanx.ps as bps
from phalanx.ps.server import schedule, serve

WORKERS, NUMEL = 4, 1 << 22
SWITCH = "10.0.0.254"
SLOW_MBIT = 50  # the targets hold up to this rate; beyond it, the processes compete for the cores
TARGETS = {4: (1.35, 1.3), 0: (1 / 1.1, None)}  # by spare nodes: of an exchange, and of a step


def shell(script: str, *prefix: str) -> None:
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


def add_node(stack: ExitStack, number: int, rate: int) -> int:
    """A namespace on the switch, limited in both directions. Returns the id of the process that holds it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read line"], **pipes))
    holder.stdout.readline()
    enter, limit = ["nsenter", f"--target={holder.pid}", "--net"], f"root tbf rate {rate}mbit burst 64kb latency 100ms"
    shell(f"ip link add name port{number} type veth peer name wire netns {holder.pid}")
    shell(f"ip link set port{number} master switch up; tc qdisc add dev port{number} {limit}")
    shell(f"ip link set lo up; ip address add 10.0.0.{number + 1}/24 dev wire; ip link set wire up", *enter)
    shell(f"tc qdisc add dev wire {limit}", *enter)
    return holder.pid


def on_node(holder: int | None, variables: Mapping[str, str], run: Callable[[], object]) -> None:
    if holder and ctypes.CDLL(None).setns(os.open(f"/proc/{holder}/ns/net", os.O_RDONLY), 0):
        sys.exit("a process could not enter its node")
    os.environ |= variables
    run()


def run_job(spare: int, rate: int, work: Callable[[], object]) -> None:
    """Forks the job's processes, so that they share the imports."""
    shell(f"ip link set lo up; ip link add name switch type bridge; ip address add {SWITCH}/24 dev switch")
    shell("ip link set switch up")
    with ExitStack() as stack:
        nodes = [add_node(stack, number, rate) for number in range(WORKERS + spare)]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ |= {"DMLC_NUM_WORKER": str(WORKERS), "DMLC_NUM_SERVER": str(spare), "PHALANX_RUN_DIR": folder}
        os.environ |= {"DMLC_PS_ROOT_URI": SWITCH, "DMLC_PS_ROOT_PORT": "29400", "GLOO_SOCKET_IFNAME": "wire"}
        roles, processes = {"worker": work, "server": serve, "scheduler": schedule}, []
        for number, holder in enumerate([*nodes, None]):
            role = "worker" if number < WORKERS else "server" if holder else "scheduler"
            arguments = holder, {"DMLC_ROLE": role, "DMLC_WORKER_ID": str(number)}, roles[role]
            processes.append(process := multiprocessing.get_context("fork").Process(target=on_node, args=arguments))
            process.start()
            stack.callback(process.kill)
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            sys.exit("the job failed")


def race(title: str, contenders: Mapping[str, Callable[[], object]], target: float | None, rounds: int) -> None:
    """A turn lasts until every worker has finished. The peer is judged at its best."""
    turns = {name: lambda work=work: (work(), dist.barrier()) for name, work in contenders.items()}
    times = take_turns(turns, rounds, warmup=2, before_turn=dist.barrier)
    if dist.get_rank() == 0:
        best = min(times.keys() - {"Phalanx"}, key=lambda name: statistics.median(times[name]))
        print_ratio(title, times, "Phalanx", best, target and round(target, 2))


def race_sums(title: str, mine: torch.Tensor, target: float | None, rounds: int) -> None:
    sums = {}

    def all_reduce(pieces: int) -> None:
        sums["Gloo"] = mine.clone()
        for pending in [dist.all_reduce(piece, async_op=True) for piece in sums["Gloo"].chunk(pieces)]:
            pending.wait()

    contenders = {"Gloo": partial(all_reduce, 1), "Gloo in 4 pieces": partial(all_reduce, 4)}
    contenders["Phalanx"] = lambda: sums.update(Phalanx=bps.push_pull(mine, average=False, name="x"))
    race(f"sum of 16 MiB, {title}", contenders, target, rounds)
    torch.testing.assert_close(sums["Phalanx"], sums["Gloo"])


def trainer(wrap: Callable[[nn.Module], nn.Module], mine: torch.Tensor) -> "partial[None]":
    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(mine[:4096].view(8, 512)), mine[-4096:].view(8, 512)).backward()
        optimizer.step()

    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(512, 512), nn.LayerNorm(512)))))
    return partial(step, model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))


def race_steps(title: str, mine: torch.Tensor, target: float | None, rounds: int) -> None:
    ddp = partial(nn.parallel.DistributedDataParallel, init_sync=False)  # one seed gives all the same weights
    steps = {"DDP": trainer(ddp, mine), "DDP with 2 MB buckets": trainer(partial(ddp, bucket_cap_mb=2), mine)}
    steps["Phalanx"] = trainer(bps.DistributedDataParallel, mine)
    race(f"training step, {title}", steps, target, rounds)
    torch.testing.assert_close(*(steps[name].args[0].state_dict() for name in ("Phalanx", "DDP")))


def work(options: argparse.Namespace) -> None:
    bps.init()
    store = dist.FileStore(f"{os.environ['PHALANX_RUN_DIR']}/store", WORKERS)
    dist.init_process_group("gloo", store=store, rank=bps.rank(), world_size=WORKERS)
    spare = int(os.environ["DMLC_NUM_SERVER"])
    targets = TARGETS.get(spare if options.rate <= SLOW_MBIT else None, (None, None))
    mine = torch.randn(NUMEL, generator=torch.Generator().manual_seed(bps.rank()))
    for (name, run), target in zip({"sum": race_sums, "step": race_steps}.items(), targets, strict=True):
        if options.only in (None, name):
            run(f"{WORKERS} + {spare} nodes", mine, target, options.rounds)
    dist.destroy_process_group()
    bps.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("spare_nodes", type=int, nargs="*", default=[4, 0])
    parser.add_argument("--rate", type=int, default=25, metavar="MBIT")
    parser.add_argument("--only", choices=["sum", "step"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job is not None:
        run_job(options.job, options.rate, partial(work, options))
    else:
        env = os.environ | {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        for count in options.spare_nodes:
            command = [sys.executable, *sys.argv, f"--job={count}"]
            subprocess.run(["unshare", "--map-root-user", "--net", *command], check=True, env=env)
