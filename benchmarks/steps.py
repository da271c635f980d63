"""A whole training step against DDP, FSDP2 and DeepSpeed, on two CPU ranks in bf16.

Usage: python benchmarks/steps.py [llama] [smol]

Each contender has two processes of its own, so that its memory is its own, and sleeps while another steps.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from race import print_ratio, take_turns

# Each race: our engine, and the speed that it must reach against each peer in no more memory.
RACES = {"ZeRO-3": {"FSDP2": 1.3, "DeepSpeed": 1.3}, "ZeRO-1": {"DDP": 1.0}}
WARMUP = 2
LOSS_TOLERANCE = 0.01  # relative; the engines round to bf16 in different places
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DS_ACCELERATOR": "cpu",
    "MALLOC_MMAP_MAX_": "0",  # every engine is faster when freed memory is kept
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed needs ninja
}


def resident_mib(field: str) -> float:
    lines = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) / 1024


def serve(engine: str, setting: str, workload_name: str, rank: int, folder: str, pipe: Connection) -> None:
    """Takes a step whenever asked, and answers with its loss and the peak memory since set-up, less the imports'."""
    for stream in (1, 2):
        os.dup2(os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    import torch._dynamo
    import torch.distributed.fsdp
    from contenders import CONTENDERS, RANKS, WORKLOADS

    if engine == "DeepSpeed":
        import deepspeed  # noqa: F401

    store = torch.distributed.FileStore(f"{folder}/store", RANKS)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    imports, workload = resident_mib("VmRSS"), WORKLOADS[workload_name]
    step = CONTENDERS[engine][setting](workload.model(), workload)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    pipe.send(None)
    while True:
        pipe.send((step(*workload.batch(pipe.recv(), rank)), resident_mib("VmHWM") - imports))


class Job:
    """A contender's two ranks."""

    def __init__(self, engine: str, setting: str, workload: str, stack: ExitStack) -> None:
        self.losses: list[float] = []
        self.peak_mib = 0.0
        self._folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._pipes = []
        for rank in range(2):
            ours, theirs = multiprocessing.Pipe()
            arguments = engine, setting, workload, rank, self._folder, theirs
            process = multiprocessing.get_context("spawn").Process(target=serve, args=arguments)
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            self._pipes.append(ours)
        self._answers()

    def __call__(self) -> None:
        for pipe in self._pipes:
            pipe.send(len(self.losses))
        losses, peaks = zip(*self._answers(), strict=True)
        self.losses.append(statistics.mean(losses))
        self.peak_mib = max(peaks)

    def _answers(self) -> list[tuple[float, float]]:
        try:
            return [pipe.recv() for pipe in self._pipes]
        except EOFError:
            sys.exit("\n".join(log.read_text() for log in Path(self._folder).glob("*.log")))


@contextmanager
def started(entries: dict[str, tuple[str, str]], workload: str) -> Iterator[dict[str, Job]]:
    with ExitStack() as stack:
        yield {name: Job(engine, setting, workload, stack) for name, (engine, setting) in entries.items()}


def heat(peer: str, settings: list[str], workload: str) -> tuple[str, float]:
    """The peer's fastest setting, and the least memory that any of its settings took."""
    best, least = settings[0], float("inf")
    for challenger in settings[1:]:  # in pairs, since all at once may not fit in memory
        with started({setting: (peer, setting) for setting in (best, challenger)}, workload) as jobs:
            times = take_turns(jobs, rounds=5, warmup=WARMUP)
        print_ratio(f"  {peer} heat", times, challenger, best, None)
        least = min(least, *(job.peak_mib for job in jobs.values()))
        best = min(times, key=lambda setting: statistics.median(times[setting]))
    return best, least


def race(ours: str, targets: dict[str, float], workload: str) -> None:
    from contenders import CONTENDERS, WORKLOADS

    heats = {peer: heat(peer, list(CONTENDERS[peer]), workload) for peer in targets}
    on_gloo = f"{ours} on Gloo"
    entries = {name: (name, "") for name in ("floor", ours, on_gloo)} | {
        peer: (peer, heats[peer][0]) for peer in targets
    }
    with started(entries, workload) as jobs:
        times = take_turns(jobs, WORKLOADS[workload].rounds, warmup=WARMUP)
    for name in (on_gloo, *targets):
        gap = max(abs(theirs / mine - 1) for mine, theirs in zip(jobs[ours].losses, jobs[name].losses, strict=True))
        if not gap < LOSS_TOLERANCE:
            sys.exit(f"the losses of {ours} and {name} disagree:\n{jobs[ours].losses}\n{jobs[name].losses}")
        print(
            f"  losses of {name} agree within {gap:.2%}, from {jobs[name].losses[0]:.3f} to {jobs[name].losses[-1]:.3f}"
        )
    for peer, target in targets.items():
        print_ratio(f"{ours} against {peer}", times, ours, peer, target)
        print_ratio("  on the torch transport", times, on_gloo, peer, None)
        mine, (setting, least) = jobs[ours].peak_mib, heats[peer]
        least = min(least, jobs[peer].peak_mib)
        print(
            f"  memory {mine / least:.2f}x of its leanest setting's, target 1x {'met' if mine < least else 'MISSED'}  "
            f"[{ours} {mine:.0f} MiB, {jobs[on_gloo].peak_mib:.0f} on Gloo; {peer} {least:.0f} MiB, "
            f"{jobs[peer].peak_mib:.0f} with its fastest: {setting}]"
        )
    print_ratio(f"{ours} against the floor", times, ours, "floor", None)


def main() -> None:
    os.environ.update(ENVIRONMENT)
    from contenders import WORKLOADS

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    chosen = parser.parse_args().workloads or list(WORKLOADS)
    if unknown := set(chosen) - set(WORKLOADS):
        parser.error(f"there is no workload called {', '.join(unknown)}")
    for workload in chosen:
        print(f"\n{workload}: {WORKLOADS[workload]}", flush=True)
        for ours, targets in RACES.items():
            race(ours, targets, workload)


if __name__ == "__main__":
    main()
