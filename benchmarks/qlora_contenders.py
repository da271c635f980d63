"""A QLoRA step in one process: `phalanx train`, the engine in a script, and transformers with bitsandbytes and peft."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from contenders import Step, Workload, token_loss, torch_loop
from job_contenders import FOLDER, JobWorkload
from job_contenders import ours as job_step
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

import phalanx
from phalanx.finetune.config import read_job
from phalanx.model.precision import DTYPES


@dataclass(frozen=True)
class QloraWorkload(JobWorkload):
    def model(self) -> nn.Module:
        """Each contender loads its own model."""
        return nn.Module()


WORKLOADS = {
    "qlora": QloraWorkload(
        "HuggingFaceTB/SmolLM2-135M-Instruct", length=512, rows=1, rounds=6, lr=1e-5, heat=2, ranks=1
    )
}


def the_job() -> Any:
    return read_job(str(Path(os.environ[FOLDER], "job.yaml")), [])


def with_adapter(model: Any) -> Any:
    torch.manual_seed(0)
    lora = the_job().lora
    model = get_peft_model(model, LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear"))
    return model.train()


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def peer(_: Any, workload: Workload, *, precision: str) -> Step:
    dtype = DTYPES[precision]
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = AutoModelForCausalLM.from_pretrained(
        workload.pretrained, dtype=dtype, quantization_config=four_bits, device_map={"": "cpu"}, use_cache=False
    )
    if the_job().engine.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = with_adapter(model)
    optimizer = torch.optim.AdamW(trainable(model), fused=True, **workload.adamw)
    model.register_forward_pre_hook(lambda _, args, __: ((), args[0]), with_kwargs=True)
    return torch_loop(model, optimizer, autocast=precision == "bf16")


def script(_: Any, workload: Workload) -> Step:
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(workload.pretrained, use_cache=False)
        model = with_adapter(AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    optimizer = torch.optim.AdamW(trainable(model), **workload.adamw)

    def loss_fn(output: Any, target: Any) -> tuple[torch.Tensor, float]:
        return token_loss(output, target) * target[1], target[1]

    engine = phalanx.Engine(model, optimizer, the_job().engine, loss_fn=loss_fn, weights=workload.pretrained)
    return lambda inputs, target: engine.train_step(inputs, target).loss


CONTENDERS: dict[str, dict[str, Callable[[nn.Module, Workload], Step]]] = {
    "QLoRA": {"as a job": partial(job_step, transport="auto"), "in a script": script},
    **{
        f"bitsandbytes and peft in {precision}": {"": partial(peer, precision=precision)}
        for precision in ("fp32", "bf16")
    },
}
