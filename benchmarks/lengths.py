"""Peak memory of `phalanx train` on one packed sequence of 4k to 128k tokens, and the planner's estimate of it.

    python benchmarks/lengths.py [--device cuda] [MODEL ...] [savings]

Memory is `peak_memory_bytes` of metrics.jsonl: resident on CPU, allocated on CUDA. It is linear in the length if a
further token costs the same at every length. Documents have 1,024 tokens, and each run is a process of its own.
`savings` gives the bytes of a further token with each way to save them, for a small model shaped like Llama-8B.
"""

import argparse
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

from plans import Case, decoder, this_machine, train, write_data, write_job

from phalanx.cli.jobs import open_job
from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.planner.estimate import Estimator
from phalanx.finetune.planner.hardware import in_units
from phalanx.finetune.planner.meta_model import MetaModel, open_config

LENGTHS, DOCUMENT = (4096, 32768, 131072), 1024
SIZES = {"width": 128, "layers": 2, "inner": 256, "heads": 4, "keys": 2, "words": 1000}
MODELS = {
    "llama": decoder("llama", **SIZES),
    "mistral": decoder("mistral", **SIZES, sliding_window=512),
    "gemma2": decoder("gemma2", **SIZES, sliding_window=512),  # with a soft cap
}
SHAPED = decoder("llama", width=128, layers=4, inner=448, heads=4, keys=1, words=64)
RECOMPUTED, TILED = "activation_checkpointing=true", "mlp_tile_size=1024"  # a small part of a sequence, as at 500K
SAVINGS = [
    "activation_checkpointing=false",
    "activation_checkpointing=keep_matmuls",
    f"activation_checkpointing=keep_attention {TILED}",
    f"{RECOMPUTED} mlp_tile_size=null",
    f"{RECOMPUTED} {TILED}",
    f"{RECOMPUTED} {TILED} activation_offload=true",
]


def measure(config: dict[str, Any], length: int, device: str, keys: str = "", steps: int = 2) -> tuple[float, int]:
    """Returns the real peak and the estimated one."""
    cluster, config = this_machine(device, cpu_ranks=1), config | {"max_position_embeddings": max(LENGTHS)}
    with tempfile.TemporaryDirectory() as scratch:
        path = write_job(Path(scratch), config, batch_size=1, max_steps=steps, engine={"zero": {"stage": 0}})
        write_data(Path(scratch), Case(config, length, 1, []), documents=length // DOCUMENT)
        overrides = [f"data.max_length={length}", f"engine.device={device}", f"engine.zero.offload_dir={scratch}"]
        overrides += [f"engine.{key}" for key in keys.split()]
        job = open_job(path, overrides).job
        meta_model = MetaModel(job, open_config(job), has_bf16=cluster.device.has_bf16)
        estimate = Estimator(meta_model, cluster.device).estimate(Layout.of(job.engine), cluster, length)
        return train(path, overrides, 1)["memory"], estimate.total


def savings(device: str, lengths: list[int]) -> None:
    hidden, tokens = 4 * SHAPED["hidden_size"], lengths[1] - lengths[0]
    for keys in SAVINGS:
        short, long = (measure(SHAPED, length, device, f"precision=fp32 {keys}", steps=1) for length in lengths)
        real, planned = ((after - before) / tokens for before, after in zip(short, long, strict=True))
        print(
            f"{keys}: a further token takes {real:,.0f} bytes, or {real / hidden:.1f} hidden states (planned "
            f"{planned / hidden:.1f}); {in_units(long[0])} at {lengths[1]:,} tokens (planned {long[1] / long[0]:.2f}x)",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)} and savings; by default all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--lengths", type=int, nargs=2, default=[16384, 32768], help="the two of `savings`")
    options = parser.parse_args()
    for name in options.models or [*MODELS, "savings"]:
        if name == "savings":
            savings(options.device, options.lengths)
            continue
        peaks = {}
        for length in LENGTHS:
            peaks[length], planned = measure(MODELS[name], length, options.device)
            sizes = f"{in_units(peaks[length])}, planned {in_units(planned)} ({planned / peaks[length]:.2f}x)"
            print(f"{name}, {length:,} tokens: {sizes}", flush=True)
        costs = (f"{(peaks[b] - peaks[a]) / (b - a) / 1000:.1f} kB up to {b:,}" for a, b in pairwise(LENGTHS))
        print(f"  a further token takes {', '.join(costs)}", flush=True)


if __name__ == "__main__":
    main()
