"""A whole training step against DDP, FSDP2 and DeepSpeed, on two CPU ranks in bf16.

Usage: python benchmarks/steps.py [RACE...] [--ours SETTING...] [--peer SETTING...] [--rounds N]

Each contender has processes of its own, so that its memory is its own, and sleeps while another steps.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from operator import truediv
from pathlib import Path
from typing import Any, NamedTuple

from race import print_ratio, take_turns
from ranks import resident_mib, restart_peak

# Each race: our engine, the peer, the workload, the speed that our settings must reach, and the share of its memory.
RACES: dict[str, tuple[Any, ...]] = {
    "compiled": ("ZeRO-3", "compiled FSDP2", "llama", {"on shm": 1.8, "on Gloo": 1.5}),
    "fsdp": ("ZeRO-3", "FSDP2", "llama", {"on shm": 1.5, "on Gloo": 1.1}),
    "deepspeed": ("ZeRO-3", "DeepSpeed", "llama", {"on shm": 1.3}),
    "offload": ("ZeRO-3 with CPU offload", "DeepSpeed with CPU offload", "llama", {"on shm": 1.3}),
    "ddp": ("ZeRO-1", "DDP", "llama", {"on shm": 1.0}),
    "floor": ("ZeRO-3", "floor", "llama", {}, None),
    **{
        kind: (
            f"alone in {kind}",
            f"plain PyTorch in {kind}",
            "alone",
            {"fused": 1.0, "without fused layers": 1.0},
            None,
        )
        for kind in ("bf16", "fp32")
    },
}
WARMUP = 2
IN_BF16 = "PHALANX_BENCHMARK_BF16"  # the variable that tells the contenders' processes so
LOSS_TOLERANCE = 0.01  # relative; the engines round to bf16 in different places
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DS_ACCELERATOR": "cpu",
    "MALLOC_MMAP_MAX_": "0",  # every engine is faster when freed memory is kept
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",  # and leaner when it is kept in few pieces
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # DeepSpeed needs ninja
}


class Result(NamedTuple):
    times: dict[str, list[float]]
    peaks: dict[str, float]  # MiB


def contenders() -> tuple[dict[str, Any], dict[str, Any]]:
    """Each engine's settings, and the workloads."""
    import contenders
    import job_contenders
    import pipeline_contenders
    import qlora_contenders
    import tensor_contenders

    others = job_contenders.CONTENDERS | pipeline_contenders.CONTENDERS | tensor_contenders.CONTENDERS
    workloads = contenders.WORKLOADS | job_contenders.WORKLOADS | qlora_contenders.WORKLOADS
    return contenders.CONTENDERS | others | qlora_contenders.CONTENDERS, workloads


def serve(engine: str, setting: str, workload_name: str, rank: int, folder: str, pipe: Connection) -> None:
    """Takes a step whenever asked, and answers with its loss and the peak memory since set-up, less the imports'."""
    for stream in (1, 2):
        os.dup2(os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    import torch._dynamo
    import torch.distributed.fsdp
    import torch.distributed.pipelining
    import torch.distributed.tensor.parallel

    if engine.startswith("DeepSpeed"):
        import deepspeed  # noqa: F401
    if workload_name == "qlora":
        import bitsandbytes  # noqa: F401
    compiles = "compiled" in f"{engine} {setting}"
    if compiles:
        import torch._inductor.compile_fx
    if os.environ.get(IN_BF16) and "fp32" not in engine:
        from contenders import widen_bf16

        widen_bf16()

    engines, workloads = contenders()
    build, workload = engines[engine][setting], workloads[workload_name]
    os.environ["WORLD_SIZE"] = str(workload.ranks)
    torch.set_num_threads(2 // workload.ranks)
    store = torch.distributed.FileStore(f"{folder}/store", workload.ranks)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=workload.ranks)
    imports = resident_mib()
    step = build(None if engine == "phalanx train" else workload.model(), workload)  # a job loads its own
    restart_peak()
    pipe.send(None)
    while True:
        number = pipe.recv()
        if number == 1 and compiles:  # compiling has a peak of its own
            restart_peak()
        pipe.send((step(*workload.batch(number, rank)), resident_mib("VmHWM") - imports))


def start_rank(stack: ExitStack, main: Callable[..., None], *arguments: Any) -> Connection:
    """Runs `main(*arguments, pipe)` in a new process until `stack` closes, and returns our end of the pipe."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=main, args=(*arguments, theirs))
    process.start()
    theirs.close()
    stack.callback(process.join)
    stack.callback(process.kill)
    return ours


class Job:
    """A contender's ranks."""

    def __init__(self, engine: str, setting: str, workload: str, stack: ExitStack) -> None:
        self.losses: list[float] = []
        self.peak_mib = 0.0
        self._folder = stack.enter_context(tempfile.TemporaryDirectory())
        ranks = range(contenders()[1][workload].ranks)
        self._pipes = [start_rank(stack, serve, engine, setting, workload, rank, self._folder) for rank in ranks]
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


def duel(name: str, ours: Sequence[str], peer: str, setting: str, workload: str, rounds: int) -> Result:
    """Some of our settings against one of the peer's, since all contenders would not fit in memory."""
    with ExitStack() as stack:
        jobs = {each: Job(name, each, workload, stack) for each in ours} | {peer: Job(peer, setting, workload, stack)}
        times = take_turns(jobs, rounds, warmup=WARMUP)
    losses = {each: job.losses for each, job in jobs.items()}
    gap = max(max(at_step) / min(at_step) - 1 for at_step in zip(*losses.values(), strict=True))
    if peer != "floor" and not gap < LOSS_TOLERANCE:
        sys.exit(f"the losses of {peer} ({setting}) disagree with ours: {losses}")
    print_ratio(f"  {peer} {setting}", times, ours[0], peer, None)
    agreement = "" if peer == "floor" else f"; losses agree within {gap:.2%}"
    print(f"      memory {jobs[ours[0]].peak_mib:.0f} MiB against {jobs[peer].peak_mib:.0f} MiB{agreement}", flush=True)
    return Result(times, {each: job.peak_mib for each, job in jobs.items()})


def race(
    name: str,
    peer: str,
    workload: str,
    targets: Mapping[str, float],
    memory: float | None = 1,
    only: Sequence[str] = (),
    *,
    ours: Sequence[str] = (),
    rounds: int | None = None,
) -> str:
    """Finds the peer's fastest setting, and races all of ours against it afresh: the best of many was partly lucky."""
    engines, workloads = contenders()
    ours, settings, work = list(ours or engines[name]), list(only or engines[peer]), workloads[workload]
    print(f"\n{workload}: the speed of Phalanx {name} against", flush=True)
    heats = {each: duel(name, ours[:1], peer, each, workload, work.heat) for each in settings if len(settings) > 1}
    leads = {each: statistics.median(map(truediv, times[peer], times[ours[0]])) for each, (times, _) in heats.items()}
    fastest = min(leads, key=leads.__getitem__, default=settings[0])
    final = duel(name, ours, peer, fastest, workload, rounds or work.rounds)
    leanest = min(result.peaks[peer] for result in (final, *heats.values()))
    for each in ours:
        print_ratio(f"{each}, against its fastest", final.times, each, peer, targets.get(each))
        peak, is_judged = final.peaks[each], memory and each == ours[0]
        verdict = f"  target {memory:g}x {'met' if peak <= memory * leanest else 'MISSED'}" if is_judged else ""
        print(f"      {peak / final.peaks[peer]:.2f}x its memory, and {peak / leanest:.2f}x its leanest's{verdict}")
    return fastest


def set_up(*, in_bf16: bool = True) -> None:
    os.environ.update(ENVIRONMENT | {IN_BF16: "1" if in_bf16 else ""})
    from phalanx.runtime.device import HOST, has_fast_bf16

    if in_bf16 and not has_fast_bf16(HOST):
        print("This CPU has no bf16 instructions, so all contenders run their matmuls and attention through fp32.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("races", nargs="*", help=f"any of {', '.join(RACES)}; all by default")
    parser.add_argument("--ours", nargs="+", default=(), help="only these of our settings")
    parser.add_argument("--peer", nargs="+", default=(), help="only these of the peer's settings")
    parser.add_argument("--rounds", type=int)
    given = parser.parse_args()
    if unknown := set(given.races) - set(RACES):
        parser.error(f"there is no race called {', '.join(unknown)}")
    set_up()
    for each in given.races or RACES:
        race(*RACES[each], only=given.peer, ours=given.ours, rounds=given.rounds)


if __name__ == "__main__":
    main()
