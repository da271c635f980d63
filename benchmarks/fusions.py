"""What the residual norm and the shared matmuls each save in a Llama's step, against the engine without them.

Usage: python benchmarks/fusions.py
       PYTHONPATH=tests python -m simulated_cuda python benchmarks/fusions.py

On the CPU it is the processor's time, on one thread. On the simulated device it is launches and written bytes.
"""

import statistics
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import phalanx
from phalanx.model.fusion import layers
from phalanx.model.fusion.projections import GATE_UP, QKV, find_projections
from phalanx.model.fusion.residual import as_pre_norm_block

BLOCKS, TOKENS, ROUNDS = 2, 256, 15
FUSIONS: dict[str, Collection[Any]] = {
    "none": (),
    "the residual norm": ["residual"],
    "Q/K/V": [QKV],
    "gate/up": [GATE_UP],
    "all three": ["residual", QKV, GATE_UP],
}


def build(chosen: Collection[Any], undo: ExitStack) -> Callable[[], object]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=BLOCKS, use_cache=False, **sizes))
    with mock.patch.multiple(
        layers,
        as_pre_norm_block=lambda forward: as_pre_norm_block(forward) if "residual" in chosen else None,
        find_projections=lambda module, names: find_projections(module, names) if names in chosen else None,
    ):
        engine = undo.enter_context(phalanx.Engine(model, torch.optim.AdamW(model.parameters()), {"precision": "bf16"}))
    tokens = torch.randint(256, (1, TOKENS))
    return lambda: engine.train_step({"input_ids": tokens, "labels": tokens})


def count(steps: dict[str, Callable[[], object]]) -> None:
    from simulated_cuda.extension import device

    totals = {}
    for name, step in steps.items():
        for _ in range(2):
            device.take_kernel_counts()
            step()
        totals[name] = [sum(column) for column in zip(*device.take_kernel_counts().values(), strict=True)]
        launches, written = ((before - now) / BLOCKS for before, now in zip(totals["none"], totals[name], strict=True))
        saved = f"a block saves {launches:g} launches and {written / 2**20:.2f} MiB"
        print(f"{name:<20}{totals[name][0]} launches, {totals[name][1] / 2**20:.1f} MiB written; {saved}")


def measure_time(steps: dict[str, Callable[[], object]]) -> None:
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(2 + ROUNDS):
        for name, step in steps.items():
            start = time.process_time()
            step()
            times[name].append(time.process_time() - start)
    for name, seconds in times.items():
        ratios = [plain / ours for plain, ours in zip(times["none"][2:], seconds[2:], strict=True)]
        low, median, high = statistics.quantiles(ratios)
        print(f"{name:<20}{median:.3f}x (quartiles {low:.3f} to {high:.3f}), {1e3 * statistics.median(seconds):.0f} ms")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with ExitStack() as undo:
        (count if torch.cuda.is_available() else measure_time)({n: build(each, undo) for n, each in FUSIONS.items()})
