"""A QLoRA step on SmolLM2-135M in one process, against transformers with bitsandbytes and peft.

Usage: python benchmarks/qlora.py [--activation-checkpointing] [--bytes]

Both run in bf16 where the CPU has instructions for it, and else in fp32, which is then by far the faster for both.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from jobs import STEPS, write_data
from steps import race, set_up

BYTES_TARGET = 0.55


def print_bytes(name: str, config: Any) -> None:
    """Measures what the engine has allocated for a model's frozen matrices."""
    import torch
    from transformers import AutoModelForCausalLM

    import phalanx

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with phalanx.Engine(model, config={"quantize": "nf4", "device": "cpu"}, init=model._init_weights) as engine:
        places = engine._open_parts().zero.quantized.places
        stored = sum(bucket.full.nbytes for bucket in {bucket for bucket, _ in places.values()})
        weights, in_blocks = (sum(p.numel() for p in each) for each in (places, model.model.layers.parameters()))
    verdict = "met" if stored / weights <= BYTES_TARGET else "MISSED"
    share = f"{weights / in_blocks:.1%} of a block's weights"
    print(f"{name}: {stored / weights:.3f} bytes a frozen weight, for {share}  target {BYTES_TARGET} {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--activation-checkpointing", action="store_true", help="for both")
    parser.add_argument("--bytes", action="store_true", help="measure the bytes of a frozen weight instead")
    options = parser.parse_args()
    set_up(in_bf16=False)
    from job_contenders import FOLDER, write_batches
    from qlora_contenders import WORKLOADS
    from transformers import LlamaConfig, Qwen3MoeConfig

    from phalanx.runtime.device import HOST, has_fast_bf16

    if options.bytes:
        one_block = {"num_hidden_layers": 1, "vocab_size": 1024}
        print_bytes("Llama", LlamaConfig(hidden_size=2048, intermediate_size=8192, num_key_value_heads=8, **one_block))
        print_bytes("Qwen3-MoE", Qwen3MoeConfig(num_experts=16, **one_block))
        return
    workload, precision = WORKLOADS["qlora"], "bf16" if has_fast_bf16(HOST) else "fp32"
    with tempfile.TemporaryDirectory() as scratch:
        os.environ[FOLDER], rows = scratch, Path(scratch, "data")
        rows.mkdir()
        write_data("chat", rows)
        engine = {"quantize": "nf4", "precision": precision, "clip_grad_norm": None, "device": "cpu"}
        job = {
            "model": workload.pretrained,
            "data": {"path": str(rows), "max_length": workload.length},
            "batch_size": workload.rows,
            "lora": {"rank": 16, "alpha": 32},
            "optimizer": workload.adamw,
            "schedule": {"warmup_steps": 0},
            "engine": engine | {"activation_checkpointing": options.activation_checkpointing},
        }
        Path(scratch, "job.yaml").write_text(json.dumps(job))
        print(write_batches(Path(scratch), STEPS, ranks=1))
        race("QLoRA", f"bitsandbytes and peft in {precision}", "qlora", {"as a job": 1.5, "in a script": 1.5})


if __name__ == "__main__":
    main()
