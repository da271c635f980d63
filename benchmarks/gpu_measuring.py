"""Measures contenders that take turns on the same batches, and checks that they compute the same thing."""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from gpu_contenders import Contender
from gpu_workloads import Workload
from race import print_ratio, take_turns

Build = Callable[[Workload], Contender]
WARMUP = 3  # steps: the first compiles, and a later one compiles again for dynamic shapes
# Relative. The engines round to bf16 in different places. Adam hides a gradient's scale from the loss, so the first
# step's gradient norm is compared too.
LOSS_TOLERANCE, NORM_TOLERANCE = 0.01, 0.02
_PEAK_FLOPS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}  # dense bf16, from NVIDIA's data sheets


class Trial:
    """A contender's steps. It shares the process with another, so it counts only the memory of its own turns."""

    def __init__(self, build: Build, workload: Workload, steps: int) -> None:
        before = torch.cuda.memory_allocated()
        self._contender = build(workload)
        self._batches = [self._contender.collate(workload.rows(step, dist.get_rank())) for step in range(steps)]
        self._held, self.peak = torch.cuda.memory_allocated() - before, 0
        self.losses: list[float] = []
        self.norms: list[float] = []

    def __call__(self) -> None:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        loss, norm = self._contender.step(*self._batches[len(self.losses)])
        torch.cuda.synchronize()
        self.losses.append(loss)
        self.norms.append(norm)
        if len(self.losses) > WARMUP:  # the compiler's autotuning allocates too
            self.peak = max(self.peak, self._held + torch.cuda.max_memory_allocated() - before)
        self._held += torch.cuda.memory_allocated() - before


def require_agreement(ours: Trial, peer: Trial) -> str:
    """Returns a sentence on how close they are."""
    loss_gap = float((torch.tensor(ours.losses) / torch.tensor(peer.losses) - 1).abs().max())
    norm_gap = abs(ours.norms[0] / peer.norms[0] - 1)
    if not (loss_gap < LOSS_TOLERANCE and norm_gap < NORM_TOLERANCE):
        raise ValueError(
            f"the contenders disagree: losses {ours.losses} and {peer.losses}, "
            f"first gradient norms {ours.norms[0]} and {peer.norms[0]}"
        )
    return f"losses agree within {loss_gap:.2%}, and the first gradient norms within {norm_gap:.2%}"


def measure(title: str, builds: Mapping[str, Build], workload: Workload, rounds: int) -> None:
    """Prints each contender's throughput and memory, after the ratio of the first to the second if there are two."""
    trials = {name: Trial(build, workload, WARMUP + rounds) for name, build in builds.items()}
    times = take_turns(trials, rounds, warmup=WARMUP, before_turn=lambda: dist.all_reduce(torch.zeros(1)))
    if len(trials) == 2:
        agreement = require_agreement(*trials.values())
        print_ratio(title, times, *trials, None)
        print(f"    {agreement}")
    else:
        print(title)
    rows = [row for step in range(WARMUP, WARMUP + rounds) for row in workload.rows(step, dist.get_rank())]
    tokens = sum(len(document) for row in rows for document in row)
    peak = next((flops for gpu, flops in _PEAK_FLOPS.items() if gpu in torch.cuda.get_device_name()), None)
    for name, trial in trials.items():
        seconds = sum(times[name])  # unlike the median ratio, a sum shows a rare stall, such as a recompilation
        flops = workload.flops(rows) / seconds
        speed = f"{tokens / seconds:,.0f} tokens/s and {flops / 1e12:.0f} model TFLOP/s a GPU"
        utilization = f" (MFU {flops / peak:.1%})" if peak else ""
        print(f"    {name}: {speed}{utilization}, peak {trial.peak / 2**30:.2f} GiB", flush=True)
