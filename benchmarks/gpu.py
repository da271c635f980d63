"""A whole training step on CUDA against plain PyTorch and FSDP2, in bf16 with fp32 master weights.

Usage: python benchmarks/gpu.py [--layers N] [--rows N] [--length N]

One rank runs on each visible card. With several, the ranks use NCCL and the plain loop is DDP's.
"""

import argparse
import gc
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from contenders import Step, Workload, token_loss
from race import print_ratio, take_turns
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import phalanx
from phalanx import native
from phalanx.finetune.model.head import Squash
from phalanx.finetune.model.objective import Objective

SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
PEAK_FLOPS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}  # dense bf16, from NVIDIA's data sheets
LOSS_TOLERANCE = 0.01  # relative; the engines round to bf16 in different places
Build = Callable[[Any, Workload], Step]


def torch_loop(model: Any, workload: Workload, *, autocast: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **workload.adamw)

    def step(tokens: torch.Tensor, target: torch.Tensor) -> float:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = token_loss(model(tokens.cuda(non_blocking=True)), target.cuda(non_blocking=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def plain(model: Any, workload: Workload) -> Step:
    if dist.get_world_size() > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    return torch_loop(model, workload, autocast=True)


def fsdp(
    model: Any, workload: Workload, *, offload: bool = False, reshard: bool = True, compiles: bool = False
) -> Step:
    options: Any = {
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16),
        "offload_policy": CPUOffloadPolicy() if offload else OffloadPolicy(),
    }
    for block in model.model.layers:
        if compiles:
            block.compile()
        fully_shard(block, reshard_after_forward=reshard, **options)
    fully_shard(model, reshard_after_forward=False, **options)  # backward needs the head at once
    return torch_loop(model, workload, autocast=False)


def ours(model: Any, workload: Workload, loss_fn: Any = token_loss, **zero: Any) -> Step:
    config = {"zero": zero, "precision": "bf16", "device": "cuda"}
    engine = phalanx.Engine(model, torch.optim.AdamW(model.parameters(), **workload.adamw), config, loss_fn=loss_fn)
    return lambda tokens, target: engine.train_step(tokens, target).loss


def job(model: Any, workload: Workload) -> Step:
    """With the head and the loss of `phalanx train`."""
    objective = Objective(model, Squash())
    objective.fuses = objective.on_card = True
    step = ours(model, workload, objective, stage=3)

    def installed(tokens: torch.Tensor, target: torch.Tensor) -> float:
        with objective.installed():
            return step(tokens, {"labels": target})

    return installed


def packed(model: Any, workload: Workload, *, build: Build) -> Step:
    """Each row is documents of 256 tokens."""
    positions = torch.arange(workload.length, device="cuda").repeat(workload.rows, 1) % 256
    model.register_forward_pre_hook(lambda _, args, more: (args, more | {"position_ids": positions}), with_kwargs=True)
    return build(model, workload)


RACES: dict[str, tuple[Build, dict[str, Build]]] = {
    "ZeRO-0": (partial(ours, stage=0), {"plain PyTorch": plain}),
    "ZeRO-3": (partial(ours, stage=3), {"FSDP2": fsdp, "FSDP2, blocks compiled": partial(fsdp, compiles=True)}),
    "A job's packed step": (
        partial(packed, build=job),
        {
            "FSDP2": partial(packed, build=fsdp),
            "FSDP2, blocks compiled": partial(packed, build=partial(fsdp, compiles=True)),
        },
    ),
    "ZeRO-3 with CPU offload": (
        partial(ours, stage=3, offload_optimizer="cpu", offload_params="cpu"),
        {
            "FSDP2 with CPU offload": partial(fsdp, offload=True),
            "the same, not resharding": partial(fsdp, offload=True, reshard=False),
        },
    ),
}


class Contender:
    """It shares the process with its rival, and so counts only the memory that comes and goes in its own turns."""

    def __init__(self, build: Build, config: LlamaConfig, workload: Workload) -> None:
        before = torch.cuda.memory_allocated()
        torch.manual_seed(0)
        with torch.device("cuda"):
            model = LlamaForCausalLM(config)
        weights = sum(p.numel() for p in model.parameters()) - model.get_input_embeddings().weight.numel()
        attention = config.num_hidden_layers * config.hidden_size * workload.length  # its causal half
        self.flops = 6 * (weights + attention) * workload.rows * workload.length
        self._step, self._workload, self.losses = build(model, workload), workload, []
        self._held, self.peak = torch.cuda.memory_allocated() - before, 0

    def __call__(self) -> None:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self.losses.append(self._step(*self._workload.batch(len(self.losses), dist.get_rank())))
        torch.cuda.synchronize()
        self.peak = max(self.peak, self._held + torch.cuda.max_memory_allocated() - before)
        self._held += torch.cuda.memory_allocated() - before

    def mean_losses(self) -> torch.Tensor:
        dist.all_reduce(losses := torch.tensor(self.losses))
        return losses / dist.get_world_size()


def duel(title: str, both: dict[str, Contender], rounds: int) -> None:
    times = take_turns(both, rounds, warmup=2, before_turn=dist.barrier)
    (_, one), (peer, other) = both.items()
    gap = float((other.mean_losses() / one.mean_losses()[: len(other.losses)] - 1).abs().max())
    if not gap < LOSS_TOLERANCE:
        sys.exit(f"the losses of {peer} disagree with ours:\n{other.losses}\n{one.losses}")
    print_ratio(f"{title} against {peer}", times, "Phalanx", peer, None)
    peak = next((flops for card, flops in PEAK_FLOPS.items() if card in torch.cuda.get_device_name()), None)
    for name, contender in both.items():
        rate = contender.flops / statistics.median(times[name])
        used = f", {rate / peak:.1%} of the card's peak" if peak else ""
        print(f"      {name}: {contender.peak / 2**30:.2f} GiB, {rate / 1e12:.0f} model TFLOP/s a card{used}")
    print(f"      losses agree within {gap:.2%}", flush=True)


def run_rank(rank: int, size: int, folder: str, race: str, options: argparse.Namespace) -> None:
    torch.cuda.set_device(rank)
    torch.set_num_threads(max(torch.get_num_threads() // size, 1))
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=rank, world_size=size)
    sys.stdout = open(os.devnull, "w") if rank else sys.stdout  # noqa: SIM115
    config = LlamaConfig(num_hidden_layers=options.layers, use_cache=False, **SIZES)
    workload = Workload(None, options.length, options.rows, rounds=options.rounds, lr=1e-5)
    print(f"{size} x {torch.cuda.get_device_name()}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    build, peers = RACES[race]
    mine = Contender(build, config, workload)
    for peer, theirs in peers.items():
        duel(race, {"Phalanx": mine, peer: Contender(theirs, config, workload)}, workload.rounds)
        gc.collect()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"layers": 22, "rows": 4, "length": 2048, "rounds": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if not (cards := torch.cuda.device_count()):
        parser.error("torch sees no CUDA device")
    if native.extension is None:
        parser.error("the offload race needs the extension: pip install --no-deps --no-build-isolation -e .")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "contenders", "phalanx.engine"])
    for race in RACES:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(
                run_rank, (cards, folder, race, options), cards, start_method="forkserver"
            )


if __name__ == "__main__":
    main()
