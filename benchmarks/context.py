"""Context parallelism: a rank's activations, and the time of a step on one long document.

    python benchmarks/context.py [--length TOKENS] [memory] [recomputation] [speed]

Activations are how far a rank's resident memory rises during a step, with the model's own loss. For speed, two ranks
with a core each take turns with one rank. With four heads the ranks share the heads, and with three they form a ring.
"""

import argparse
import os
import sys
import warnings
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from race import print_ratio, take_turns
from ranks import on_ranks, resident_mib, restart_peak

import phalanx

MEMORY_EXCESS, SPEEDUP = 1.15, 1.7
DOCUMENT = 1024  # for memory, which does not depend on it
WARM_UP = 4096  # tokens of a first step, which checks the model and allocates the gradients and the moments
SIZES = (1, 2, 4)


def open_engine(size: int, *, heads: int, kv_heads: int, layers: int, words: int, **config: Any) -> phalanx.Engine:
    from transformers import LlamaConfig, LlamaForCausalLM

    warnings.filterwarnings("ignore", "data_size is 1")  # the other ranks are idle on purpose
    width = 32 * heads
    sizes = {"hidden_size": width, "intermediate_size": 7 * width // 2, "num_hidden_layers": layers}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=words, num_attention_heads=heads, num_key_value_heads=kv_heads, use_cache=False, **sizes)
    )
    config |= {"context": {"size": size}, "data_size": 1, "precision": "fp32", "device": "cpu"}
    return phalanx.Engine(model, torch.optim.AdamW(model.parameters()), config)


def batch(length: int, document: int, words: int) -> dict[str, Any]:
    ids = torch.randint(words, (1, length), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids, "position_ids": torch.arange(length)[None] % document}


def rise(engine: phalanx.Engine, inputs: dict[str, Any]) -> float:
    restart_peak()
    before = resident_mib()
    engine.train_step(inputs)
    return resident_mib("VmHWM") - before


def activations(length: int, recomputes: bool) -> dict[int, list[float]]:
    """Returns each size's MiB at half the length and at all of it. The smaller sizes leave some ranks idle."""
    shape, peaks = {"heads": 8, "kv_heads": 4, "layers": 4, "words": 1000}, {}
    for size in SIZES:
        with open_engine(size, **shape, activation_checkpointing=recomputes) as engine:
            engine.train_step(batch(WARM_UP, DOCUMENT, shape["words"]))
            peaks[size] = [rise(engine, batch(tokens, DOCUMENT, shape["words"])) for tokens in (length // 2, length)]
    return peaks


def memory(length: int, *, recomputes: bool) -> bool:
    """The target is for a step that keeps its activations. With recomputation, the figures are only printed."""
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):  # so that freed tensors are no longer resident
        by_rank = on_ranks(max(SIZES), activations, length, recomputes)
    peaks = {size: max((each[str(size)] for each in by_rank), key=max) for size in SIZES}
    met, (shorter_whole, whole) = True, peaks[1]
    for size in SIZES[1:]:
        shorter, cut = peaks[size]
        excess, growth = cut * size / whole, (cut - shorter) * size / (whole - shorter_whole)
        met &= recomputes or excess <= MEMORY_EXCESS
        verdict = "" if recomputes else f"  target {MEMORY_EXCESS}x {'met' if excess <= MEMORY_EXCESS else 'MISSED'}"
        print(
            f"activations{' with recomputation' if recomputes else ''}, context.size {size}: {cut:.0f} MiB against "
            f"{whole:.0f}, {excess:.2f}x of 1/{size}, and {growth:.2f}x for a further token{verdict}",
            flush=True,
        )
    return met


def race(length: int, heads: int, kv_heads: int, rounds: int) -> dict[str, list[float]]:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[dist.get_rank()]])
    shape = {"heads": heads, "kv_heads": kv_heads, "layers": 2, "words": 8000}
    with open_engine(1, **shape) as one, open_engine(2, **shape) as two:
        for engine in (one, two):
            engine.train_step(batch(WARM_UP, DOCUMENT, shape["words"]))
        inputs = batch(length, length, shape["words"])
        contenders = {"one rank": partial(one.train_step, inputs), "two ranks": partial(two.train_step, inputs)}
        return take_turns(contenders, rounds, warmup=0, before_turn=dist.barrier)


def speed(length: int, rounds: int) -> bool:
    met = True
    for name, heads in (("all-to-all", (4, 2)), ("ring", (3, 1))):
        times = on_ranks(2, race, length, *heads, rounds)[0]
        met &= print_ratio(f"one document of {length:,} tokens, {name}", times, "two ranks", "one rank", SPEEDUP)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="of memory, recomputation, speed; by default all")
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    parts = {
        "memory": partial(memory, options.length, recomputes=False),
        "recomputation": partial(memory, options.length, recomputes=True),
        "speed": partial(speed, options.length, options.rounds),
    }
    results = [parts[name]() for name in options.parts or parts]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
