"""A step of `phalanx train` on CUDA against FSDP2 and plain PyTorch at their best (see docs/reference/gpu.md).

Usage: python benchmarks/gpu.py [BENCHMARK ...] [--rounds N] [--ranks N] [--tiny]

One rank runs on each visible GPU. Each comparison has processes of its own, so the others survive its failure.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from gpu_contenders import phalanx_job
from gpu_measuring import Build, measure
from gpu_peers import fsdp2, plain
from gpu_workloads import Workload

from phalanx.runtime import native

PRELOADED = ["phalanx.engine", "torch._dynamo", "torch.distributed.fsdp", "transformers.models.llama.modeling_llama"]
_OFFLOAD = {"offload_optimizer": "cpu", "offload_params": "cpu"}
CONTENDERS: dict[str, Build] = {
    "Phalanx": phalanx_job,
    "Phalanx compiled": partial(phalanx_job, compile=True),
    "ZeRO-0": partial(phalanx_job, zero={"stage": 0}),
    "ZeRO-0 compiled": partial(phalanx_job, zero={"stage": 0}, compile=True),
    "Phalanx offloading": partial(phalanx_job, zero=_OFFLOAD),
    "FSDP2": fsdp2,
    "FSDP2 resharding": partial(fsdp2, reshards=True),
    "FSDP2 offloading": partial(fsdp2, offloads=True),
    "FSDP2 offloading and resharding": partial(fsdp2, offloads=True, reshards=True),
    "plain PyTorch": plain,
}


@dataclass(frozen=True)
class Benchmark:
    workload: Workload
    comparisons: tuple[tuple[str, ...], ...] = (("Phalanx", "FSDP2"), ("Phalanx compiled", "FSDP2"))
    target: str = ""
    published: str = ""  # a benchmark with a published figure needs most of an 80 GB GPU, and runs only by name


BENCHMARKS = {
    "packed": Benchmark(Workload(), target="the target is 1.1x"),
    "accumulation": Benchmark(Workload(micro_batches=4), (*Benchmark.comparisons, ("Phalanx", "FSDP2 resharding"))),
    "widths": Benchmark(Workload(changing_widths=True)),
    "lora": Benchmark(Workload(lora=True)),
    "zero0": Benchmark(Workload(), (("ZeRO-0", "plain PyTorch"), ("ZeRO-0 compiled", "plain PyTorch"))),
    "offload": Benchmark(
        Workload(),
        (("Phalanx offloading", "FSDP2 offloading"), ("Phalanx offloading", "FSDP2 offloading and resharding")),
    ),
    "llama3-8b-lora": Benchmark(
        Workload("8B", micro_batches=4, packed=False, lora=True),
        # Beside a second model, FSDP2 has no room for its unsharded copy of the weights.
        (("Phalanx",), ("Phalanx compiled",), ("Phalanx compiled", "FSDP2 resharding")),
        target="the target is 13,000 tokens/s",
        published="NeMo Automodel reports 12,473 tokens/s on one H100",
    ),
}


def _is_simulated() -> bool:
    return torch.version.cuda is None and torch.version.hip is None


def join_group(rank: int, ranks: int, folder: str) -> None:
    sys.stdout = open(os.devnull if rank else os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)  # Gloo and NCCL print to standard output, which is for results
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    torch.cuda.set_device(rank)
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=rank, world_size=ranks)


def _rank(rank: int, folder: str, name: str, contenders: tuple[str, ...], options: argparse.Namespace) -> None:
    join_group(rank, options.ranks, folder)
    builds = {contender: CONTENDERS[contender] for contender in contenders}
    measure(_title(name, contenders), builds, _workload(name, options), options.rounds)
    dist.destroy_process_group()


def _title(name: str, contenders: tuple[str, ...]) -> str:
    return f"{name}: {' against '.join(contenders)}"


def _workload(name: str, options: argparse.Namespace) -> Workload:
    return BENCHMARKS[name].workload.tiny() if options.tiny else BENCHMARKS[name].workload


def _compare(name: str, contenders: tuple[str, ...], options: argparse.Namespace) -> bool:
    """Returns whether it finished with losses that agree."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            arguments = (folder, name, contenders, options)
            torch.multiprocessing.start_processes(_rank, arguments, options.ranks, start_method="forkserver")
        except (torch.multiprocessing.ProcessRaisedException, torch.multiprocessing.ProcessExitedException) as error:
            print(error, file=sys.stderr)
            print(f"{_title(name, contenders)} FAILED: {str(error).strip().splitlines()[-1]}", flush=True)
            return False
    return True


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    usual = [name for name, benchmark in BENCHMARKS.items() if not benchmark.published]
    parser.add_argument("benchmarks", nargs="*", default=usual, help=f"any of {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, help="the timed steps of each contender: 10, or 2 with --tiny")
    parser.add_argument("--ranks", type=int, help="by default one for each GPU, but at most 2 simulated ones")
    parser.add_argument("--tiny", action="store_true", help="only checks that the benchmarks run")
    options = parser.parse_args()
    options.tiny |= _is_simulated()
    if options.ranks is None:
        options.ranks = min(torch.cuda.device_count(), 2) if _is_simulated() else torch.cuda.device_count()
    if options.rounds is None:
        options.rounds = 2 if options.tiny else 10
    if unknown := [name for name in options.benchmarks if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}; the benchmarks are {', '.join(BENCHMARKS)}")
    if options.rounds < 2:
        parser.error("quartiles need at least 2 rounds")
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU; `make bench-gpu` then uses the simulated device")
    if not 1 <= options.ranks <= torch.cuda.device_count():
        parser.error(f"--ranks must be between 1 and the number of GPUs, which is {torch.cuda.device_count()}")
    if "offload" in options.benchmarks and native.extension is None:
        parser.error("the offload benchmark needs the extension, which `make gpu-check` builds")
    return options


def main() -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    options, finished = _parse(), []
    torch.multiprocessing.set_forkserver_preload(PRELOADED)
    print(f"{options.ranks} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    if options.tiny:
        print(f"These times mean nothing: {'the device is simulated' if _is_simulated() else 'the model is tiny'}.")
    for name in options.benchmarks:
        benchmark = BENCHMARKS[name]
        notes = [_workload(name, options).describe(), benchmark.published, benchmark.target]
        print("; ".join(filter(None, notes)), flush=True)
        finished += [_compare(name, contenders, options) for contenders in benchmark.comparisons]
    sys.exit(not all(finished))


if __name__ == "__main__":
    main()
