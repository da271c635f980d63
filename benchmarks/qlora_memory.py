"""The GPU memory of QLoRA on a Llama of 8B, for two sequences of 2,048 tokens: planned, and measured with fewer blocks.

    python benchmarks/qlora_memory.py [--depths 1 3] [--layout NAME] [--skip-arithmetic]

A measurement is `peak_memory_bytes` of a `phalanx train` of two steps, from its start, with all other sizes unchanged.
It needs CUDA, real or simulated. On the simulated device, --skip-arithmetic saves hours: each large product and each
4-bit conversion allocates its result as usual, and fills it with a constant.
"""

import argparse
import importlib
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from plans import Case, decoder, write_data, write_job
from safetensors.torch import save_file

from phalanx.cli import main as phalanx_main
from phalanx.cli.jobs import open_job
from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.planner.estimate import Estimate, Estimator
from phalanx.finetune.planner.hardware import describe_cluster
from phalanx.finetune.planner.meta_model import MetaModel, open_config

FULL_DEPTH, LENGTH, TARGET = 32, 2048, 7
LAYOUTS = {
    "checkpointing": [],
    "activation-offload": ["engine.activation_offload=true"],
    "micro-batches": ["engine.micro_batch_size=1"],
}
_LARGE = 2**30  # multiplications


def write_model(folder: Path, depth: int) -> str:
    """Writes a job and a model without weights."""
    engine = {"zero": {"stage": 0}, "precision": "bf16", "quantize": "nf4", "activation_checkpointing": True}
    data = {"path": str(folder / "samples.jsonl"), "max_length": LENGTH}
    keys = {"from_scratch": False, "lora": {"rank": 8}, "batch_size": 2, "max_steps": 2, "data": data, "engine": engine}
    return write_job(folder, decoder("llama", 4096, depth, 14336, 32, 8, 128256), **keys)


def write_weights(folder: Path) -> None:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder / "model"))
    noise = (0.02 * torch.randn(2**20 + 7)).bfloat16()
    weights = {
        name: noise.repeat(math.ceil(p.numel() / len(noise)))[: p.numel()].view(p.shape) + (p.dim() == 1)
        for name, p in model.named_parameters()
    }
    save_file(weights, folder / "model" / "model.safetensors", {"format": "pt"})
    write_data(folder, Case({}, LENGTH, 2, []))


def planned(path: str, overrides: list[str]) -> Estimate:
    job, cluster = open_job(path, overrides).job, describe_cluster(1, "rtx4090", None, None, None)
    estimator = Estimator(MetaModel(job, open_config(job), has_bf16=True), cluster.device)
    return estimator.estimate(Layout.of(job.engine), cluster, LENGTH)


def measured(path: str, overrides: list[str], *, skips_arithmetic: bool) -> int:
    program = [__file__, "train"] if skips_arithmetic else ["-m", "phalanx", "train"]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, *program, path, *overrides, "engine.device=cuda", f"output_dir={out}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[-1])["peak_memory_bytes"]


def train_without_arithmetic() -> None:
    def mm_out(left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
        out.resize_(len(left), right.shape[1])
        if left.numel() * right.shape[1] >= _LARGE and left.dtype == torch.bfloat16:
            return out.fill_(2.0**-10)
        return torch.addmm(out, left, right, beta=0, out=out)

    def mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return mm_out(left, right, out=left.new_empty(0))

    kernels: Any = importlib.import_module("simulated_cuda.bitsandbytes_kernels")
    run_on_cpu = kernels.run_on_cpu

    def convert(name: str, tensors: Any, settings: Any, outputs: list[torch.Tensor]) -> Any:
        if "4bit" not in name:
            return run_on_cpu(name, tensors, settings, outputs)
        filled = tuple(out.fill_(2.0**-12 if out.is_floating_point() else 1) for out in outputs)
        return filled if len(filled) > 1 else filled[0]

    kernels.run_on_cpu = convert
    library: Any = torch.library.Library("aten", "IMPL")
    library.impl("mm", mm, "CUDA")
    library.impl("mm.out", mm_out, "CUDA")
    phalanx_main()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--depths", type=int, nargs="*", default=[1, 3], help="the numbers of blocks to measure")
    parser.add_argument("--layout", choices=list(LAYOUTS), default="activation-offload", help="the one to measure")
    parser.add_argument("--skip-arithmetic", action="store_true")
    options, peaks = parser.parse_args(), {}
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        path = write_model(Path(scratch), FULL_DEPTH)
        for name, overrides in LAYOUTS.items():
            estimate = planned(path, overrides)
            kinds = ", ".join(f"{kind} {size / 2**30:.2f}" for kind, size in estimate.memory.items() if size)
            print(f"planned, {name}: {estimate.total / 2**30:.2f} GiB (target {TARGET}): {kinds}", flush=True)
        for depth in options.depths:
            path, overrides = write_model(Path(scratch), depth), LAYOUTS[options.layout]
            write_weights(Path(scratch))
            peaks[depth] = measured(path, overrides, skips_arithmetic=options.skip_arithmetic) / 2**30
            plan = planned(path, overrides).total / 2**30
            print(f"depth {depth}, {options.layout}: {peaks[depth]:.3f} GiB measured, {plan:.3f} planned", flush=True)
    if len(peaks) > 1:
        low, high = min(peaks), max(peaks)
        slope = (peaks[high] - peaks[low]) / (high - low)
        print(f"extended to depth {FULL_DEPTH}: {peaks[high] + slope * (FULL_DEPTH - high):.2f} GiB (target {TARGET})")


if __name__ == "__main__":
    train_without_arithmetic() if sys.argv[1:2] == ["train"] else main()
