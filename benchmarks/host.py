"""The host's time for a step of 32 tiny Llama blocks, against plain PyTorch and FSDP2.

Usage: python benchmarks/host.py [--rounds N]

The arithmetic is so small that the time is that of Python and of torch's dispatcher, as for a small model on a fast
GPU. The process is rank 0 of 8 on torch's fake process group, so nothing is sent or waited for. Each block is sharded
by itself, and all-gathered again for backward. The contenders take turns, and the time is the processor's.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import LlamaConfig, LlamaForCausalLM

import phalanx
from phalanx.parallel.zero import units

RANKS, BLOCKS, WARMUP = 8, 32, 3
TARGETS = {"ZeRO-0": 1.15, "ZeRO-3": 1.6}
# Runs a step, and returns the processor's clock at the moment when backward had ended.
Step = Callable[[dict[str, torch.Tensor]], float]


def build() -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=BLOCKS, vocab_size=256, use_cache=False, **sizes))


def torch_loop(model: nn.Module) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(batch: dict[str, torch.Tensor]) -> float:
        loss = model(**batch).loss
        loss.backward()
        end_of_backward = time.process_time()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return end_of_backward

    return step


def fsdp2() -> Step:
    model, mesh = build(), dist.init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return torch_loop(model)


def phalanx_loop(stage: int, undo: ExitStack, **settings: Any) -> Step:
    model, clocks = build(), []
    config = {"zero": {"stage": stage, "reshard": True}, "device": "cpu", "precision": "fp32", "clip_grad_norm": 1.0}
    config |= settings
    with mock.patch.object(units, "UNIT_ELEMENTS", sum(p.numel() for p in model.model.layers[0].parameters())):
        engine = undo.enter_context(phalanx.Engine(model, torch.optim.AdamW(model.parameters(), lr=1e-5), config))
    ending = engine._open_parts().optimizer_step
    reduce = ending.reduce

    def timed_reduce(*arguments: Any) -> Any:
        clocks.append(time.process_time())
        return reduce(*arguments)

    def step(batch: dict[str, torch.Tensor]) -> float:
        if engine.train_step(batch).skipped:
            raise RuntimeError("a skipped step would save the time of its update")
        return clocks.pop()

    undo.enter_context(mock.patch.object(ending, "reduce", timed_reduce))
    return step


def contenders(undo: ExitStack) -> dict[str, Step]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    undo.callback(dist.destroy_process_group)
    ours = {f"ZeRO-{stage}": phalanx_loop(stage, undo) for stage in (0, 3)}
    return {"plain PyTorch": torch_loop(build()), **ours, "FSDP2": fsdp2()}


def measure(steps: dict[str, Step], rounds: int) -> dict[str, list[tuple[float, float]]]:
    """Returns each round's seconds for forward and backward, and for the whole step."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in steps}
    for _ in range(WARMUP + rounds):
        tokens = torch.randint(256, (1, 16))
        for name, step in steps.items():
            gc.collect(1)
            start = time.process_time()
            end_of_backward = step({"input_ids": tokens, "labels": tokens})
            times[name].append((end_of_backward - start, time.process_time() - start))
    return {name: seconds[WARMUP:] for name, seconds in times.items()}


def report(times: dict[str, list[tuple[float, float]]]) -> None:
    for part, title in enumerate(("forward and backward", "a whole step, with clipping and AdamW")):
        print(f"{title}, of {BLOCKS} tiny blocks:")
        for name, rounds in times.items():
            ratios = [ours[part] / plain[part] for ours, plain in zip(rounds, times["plain PyTorch"], strict=True)]
            low, ratio, high = statistics.quantiles(ratios)
            target = f"; target {TARGETS[name]}x" if name in TARGETS else ""
            milliseconds = 1e3 * statistics.median(each[part] for each in rounds)
            print(f"    {name}: {milliseconds:.0f} ms, {ratio:.2f}x (quartiles {low:.2f} to {high:.2f}){target}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    torch.set_num_threads(1)
    with ExitStack() as undo:
        report(measure(contenders(undo), parser.parse_args().rounds))
