"""The parameter server against Gloo's all-reduce and DDP, on nodes that are network namespaces behind slow links.

Usage: python benchmarks/servers.py [--rate MBIT] [SPARE_NODES...]

It needs Linux's user namespaces, `ip` and `tc`. All of its network exists only inside them.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from race import print_ratio, take_turns

WORKERS, NUMEL, ROUNDS = 4, 1 << 22, 5
SWITCH = "10.0.0.254"
TARGETS = {4: (1.35, 1.3), 0: (1 / 1.1, None)}  # by spare nodes: of an exchange, and of a step


def shell(script: str, *prefix: str) -> None:
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


def add_node(stack: ExitStack, number: int, rate: int) -> list[str]:
    """A namespace on the switch, limited in both directions. Returns the prefix of a command that runs in it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read line"], **pipes))
    holder.stdout.readline()
    enter, limit = ["nsenter", f"--target={holder.pid}", "--net"], f"root tbf rate {rate}mbit burst 64kb latency 100ms"
    shell(f"ip link add name port{number} type veth peer name wire netns {holder.pid}")
    shell(f"ip link set port{number} master switch up; tc qdisc add dev port{number} {limit}")
    shell(f"ip link set lo up; ip address add 10.0.0.{number + 1}/24 dev wire; ip link set wire up", *enter)
    shell(f"tc qdisc add dev wire {limit}", *enter)
    return enter


def run_job(spare: int, rate: int) -> None:
    shell(f"ip link set lo up; ip link add name switch type bridge; ip address add {SWITCH}/24 dev switch")
    shell("ip link set switch up")
    with ExitStack() as stack:
        nodes = [add_node(stack, number, rate) for number in range(WORKERS + spare)]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ |= {"DMLC_NUM_WORKER": str(WORKERS), "DMLC_NUM_SERVER": str(spare), "PHALANX_RUN_DIR": folder}
        os.environ |= {"DMLC_PS_ROOT_URI": SWITCH, "DMLC_PS_ROOT_PORT": "29400", "GLOO_SOCKET_IFNAME": "wire"}
        os.environ |= {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        launcher, processes = [sys.executable, "-m", "phalanx", "bpslaunch"], []
        for number, prefix in enumerate([*nodes, []]):
            role = "worker" if number < WORKERS else "server" if prefix else "scheduler"
            command = [sys.executable, __file__, "--part=worker"] if role == "worker" else launcher
            env = os.environ | {"DMLC_ROLE": role, "DMLC_WORKER_ID": str(number)}
            processes.append(stack.enter_context(subprocess.Popen([*prefix, *command], env=env)))
            stack.callback(processes[-1].kill)
        if any([process.wait() for process in processes]):
            sys.exit("the job failed")


def race(title: str, contenders: Mapping[str, Callable[[], object]], target: float | None) -> None:
    """A turn lasts until every worker has finished. The peer is judged at its best."""
    import torch.distributed as dist

    turns = {name: lambda work=work: (work(), dist.barrier()) for name, work in contenders.items()}
    times = take_turns(turns, ROUNDS, warmup=2, before_turn=dist.barrier)
    if dist.get_rank() == 0:
        best = min(times.keys() - {"Phalanx"}, key=lambda name: statistics.median(times[name]))
        print_ratio(title, times, "Phalanx", best, target and round(target, 2))


def work() -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    import phalanx.ps as bps

    bps.init()
    store = dist.FileStore(f"{os.environ['PHALANX_RUN_DIR']}/store", WORKERS)
    dist.init_process_group("gloo", store=store, rank=bps.rank(), world_size=WORKERS)
    spare = int(os.environ["DMLC_NUM_SERVER"])
    targets = TARGETS.get(spare, (None, None))
    mine, sums = torch.randn(NUMEL, generator=torch.Generator().manual_seed(bps.rank())), {}

    def all_reduce(pieces: int) -> None:
        sums["Gloo"] = mine.clone()
        for pending in [dist.all_reduce(piece, async_op=True) for piece in sums["Gloo"].chunk(pieces)]:
            pending.wait()

    contenders = {"Gloo": partial(all_reduce, 1), "Gloo in 4 pieces": partial(all_reduce, 4)}
    contenders["Phalanx"] = lambda: sums.update(Phalanx=bps.push_pull(mine, average=False, name="x"))
    race(f"sum of 16 MiB, {WORKERS} + {spare} nodes", contenders, targets[0])
    torch.testing.assert_close(sums["Phalanx"], sums["Gloo"])

    def trainer(wrap: Callable[[nn.Module], nn.Module]) -> "partial[None]":
        torch.manual_seed(0)
        model = wrap(nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(512, 512), nn.LayerNorm(512)))))
        return partial(step, model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))

    def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(mine[:4096].view(8, 512)), mine[-4096:].view(8, 512)).backward()
        optimizer.step()

    ddp = nn.parallel.DistributedDataParallel
    steps = {"DDP": trainer(ddp), "DDP with 2 MB buckets": trainer(partial(ddp, bucket_cap_mb=2))}
    steps["Phalanx"] = trainer(bps.DistributedDataParallel)
    race(f"training step, {WORKERS} + {spare} nodes", steps, targets[1])
    torch.testing.assert_close(*(steps[name].args[0].state_dict() for name in ("Phalanx", "DDP")))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("spare_nodes", type=int, nargs="*", default=[4, 0])
    parser.add_argument("--rate", type=int, default=25, metavar="MBIT")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part == "worker":
        work()
    elif options.part == "job":
        run_job(options.spare_nodes[0], options.rate)
    else:
        for count in options.spare_nodes:
            command = [sys.executable, __file__, str(count), f"--rate={options.rate}", "--part=job"]
            subprocess.run(["unshare", "--map-root-user", "--net", *command], check=True)
