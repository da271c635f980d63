"""A Llama's step on the simulated CUDA device, against eager FSDP2: launches, bytes copied, peak memory and host waits.

Usage: PYTHONPATH=tests python -m simulated_cuda python benchmarks/gpu_counts.py [--kernels] [--tiny]

The contenders are those of `gpu.py` on two ranks, with nothing compiled. The counts are rank 0's, for the third step.
"""

import argparse
import os
import tempfile
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from gpu import PRELOADED, join_group
from gpu_contenders import phalanx_job
from gpu_measuring import Build, require_agreement
from gpu_peers import fsdp2
from gpu_workloads import Workload

from simulated_cuda.counting import counting

RANKS, STEPS = 2, 3
WORKLOAD = Workload("12M", length=512)
COMPARISONS: dict[str, tuple[Build, Build]] = {
    "resharding": (partial(phalanx_job, zero={"reshard": True}), partial(fsdp2, reshards=True, compiles=False)),
    "keeping the weights": (partial(phalanx_job, zero={"reshard": False}), partial(fsdp2, compiles=False)),
}


class Run(NamedTuple):
    losses: tuple[float, ...]
    norms: tuple[float, ...]
    counts: Any
    peak: int

    def figures(self) -> dict[str, float]:
        return {
            "kernel launches": self.counts.launches.total(),
            "MiB copied": self.counts.copied.total() / 2**20,
            "peak MiB": self.peak / 2**20,
        }


def run(build: Build, workload: Workload) -> Run:
    before = torch.cuda.memory_allocated()
    contender = build(workload)
    *first, last = (contender.collate(workload.rows(step, dist.get_rank())) for step in range(STEPS))
    results = [contender.step(*batch) for batch in first]
    torch.cuda.reset_peak_memory_stats()
    with counting() as counts:
        results.append(contender.step(*last))
    losses, norms = zip(*results, strict=True)
    return Run(losses, norms, counts, torch.cuda.max_memory_allocated() - before)


def _rank(rank: int, folder: str, title: str, options: argparse.Namespace) -> None:
    join_group(rank, RANKS, folder)
    ours, peer = (run(build, WORKLOAD.tiny() if options.tiny else WORKLOAD) for build in COMPARISONS[title])
    print(f"{title}: Phalanx against eager FSDP2; {require_agreement(ours, peer)}")
    for (name, mine), theirs in zip(ours.figures().items(), peer.figures().values(), strict=True):
        verdict = "met" if mine < theirs else "MISSED"
        print(f"    {name}: {mine:,.0f} against {theirs:,.0f}, {mine / theirs:.2f}x; target below 1x {verdict}")
    verdict = "met" if ours.counts.host_waits == 1 else "MISSED"
    print(f"    host waits: {ours.counts.host_waits} against {peer.counts.host_waits}; target 1 {verdict}", flush=True)
    for name, each in (("Phalanx", ours), ("FSDP2", peer)) if options.kernels else ():
        print(f"    {name}'s launches: {dict(each.counts.launches.most_common())}")
        print(f"    {name}'s copied bytes: {dict(each.counts.copied.most_common())}", flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kernels", action="store_true", help="also prints the counts of each kernel")
    parser.add_argument("--tiny", action="store_true", help="only checks that the benchmark runs")
    options = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.multiprocessing.set_forkserver_preload(PRELOADED)
    print((WORKLOAD.tiny() if options.tiny else WORKLOAD).describe(), flush=True)
    for title in COMPARISONS:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(_rank, (folder, title, options), RANKS, start_method="forkserver")


if __name__ == "__main__":
    main()
