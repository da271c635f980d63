"""Joins an engine config, or DeepSpeed's, with a trainer's `TrainingArguments`. A conflict is refused by name."""

import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from phalanx.compat.deepspeed_config import ScriptSettings, translate
from phalanx.compat.keys import leaves, nested
from phalanx.config import Config
from phalanx.errors import ConfigError
from phalanx.integrations.config_source import TrainerConfig
from phalanx.model.precision import DTYPES
from phalanx.record.folders import RUN_DIR, TRAINER_FOLDER

ConfigSource = Config | Mapping[str, Any] | str | PathLike[str] | None

_REFUSED = {
    "deepspeed": "give that file to with_engine, in the place of its config",
    "fsdp": "set zero.stage in the engine's config",
    "parallelism_config": "set tensor.size or context.size in the engine's config",
    "auto_find_batch_size": "one rank cannot start again alone; set per_device_train_batch_size",
    "save_on_each_node": "each rank writes its own shards, so output_dir must be shared by the nodes",
}
# DeepSpeed's keys that must agree with an argument, and those of them that mean "auto" when they are left out.
_ALWAYS_FILLED = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}
_MATCHED = _ALWAYS_FILLED | {
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.betas": "adam_betas",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}


class TrainerSettings(TrainerConfig):
    def deepspeed(self, args: Any, steps: int | None = None) -> ScriptSettings | None:
        """Returns what DeepSpeed's JSON means for a run of so many `steps`, or None for a config of the engine's."""
        if self.deepspeed_keys is None:
            return None
        arguments = {name: getattr(args, name, None) for name in _MATCHED.values()}
        arguments |= {"adam_betas": [args.adam_beta1, args.adam_beta2], "fp16": args.fp16, "bf16": args.bf16}
        arguments |= {"max_steps": steps or 1, "warmup_steps": args.get_warmup_steps(steps or 1)}
        values = dict.fromkeys([*_ALWAYS_FILLED, "fp16.enabled", "bf16.enabled"], "auto")
        values |= {_current_name(key): value for key, value in leaves(self.deepspeed_keys) if value is not None}
        conflicts = [
            f"{key} is {values[key]} in DeepSpeed's config, but {name} is {arguments[name]}"
            for key, name in _MATCHED.items()
            if str(values.get(key, "auto")).lower() != "auto"
            and (steps or name not in ("max_steps", "warmup_steps"))
            and (list(values[key]) if isinstance(values[key], tuple) else values[key]) != arguments[name]
        ]
        if conflicts:
            raise ConfigError(f'{"; ".join(conflicts)}; make them equal, or write "auto" in the config')
        return translate(nested(values), args.world_size, arguments)

    def check(self, args: Any) -> None:
        """Refuses the arguments that cannot keep their meaning."""
        for name, advice in _REFUSED.items():
            if getattr(args, name, None):
                raise ConfigError(f"the training argument {name} cannot be used with the engine; {advice}")
        if args.train_sampling_strategy == "batch_rebalance":
            raise ConfigError("train_sampling_strategy: batch_rebalance divides batches by itself; use group_by_length")
        if args.n_gpu > 1:
            raise ConfigError(
                f"this process sees {args.n_gpu} GPUs, and the engine needs a process for each; start the script with "
                "`phalanx run`, or set CUDA_VISIBLE_DEVICES"
            )
        if getattr(args, "sync_ref_model", False) and self.given.zero.stage == 3:
            raise ConfigError("sync_ref_model changes the reference model in place, which needs zero.stage 2 or lower")
        if getattr(args, "use_vllm", False) and self.shards_weights:
            raise ConfigError("use_vllm reads and merges whole weights; use zero.stage 2 or lower, with no offload")
        self.engine_config(args, nn.Module())

    def engine_config(self, args: Any, model: nn.Module, *, reads_head: bool = False) -> Config:
        """Returns the config for one of the trainer's models. With `reads_head`, the loss may read the head itself."""
        translated = self.deepspeed(args)
        config = translated.engine if translated else self.given
        clip = args.max_grad_norm if args.max_grad_norm and args.max_grad_norm > 0 else None
        if "clip_grad_norm" in config.model_fields_set and config.clip_grad_norm != clip:
            raise _conflict("max_grad_norm", args.max_grad_norm, "clip_grad_norm", config.clip_grad_norm)
        size = args.per_device_train_batch_size
        if config.pipeline.size == 1 and config.micro_batch_size not in (None, size):
            raise _conflict("per_device_train_batch_size", size, "micro_batch_size", config.micro_batch_size)
        if args.torch_compile and "compile" in config.model_fields_set and not config.compile:
            raise _conflict("torch_compile", True, "compile", False)
        changes = {
            "precision": self._precision(config, args, model),
            "clip_grad_norm": clip,
            "compile": config.compile or bool(args.torch_compile),
            "device": "cpu" if args.device.type == "cpu" else str(args.device),
            "run_dir": str(self.run_dir(args)),
        }
        if reads_head and config.tensor.size > 1:
            changes["tensor"] = _with_whole_vocabulary(config)
        if args.activation_checkpointing and not config.activation_checkpointing:
            # The model recomputes by itself, where the layout lets it.
            changes["activation_checkpointing"] = needs_own_recomputation(config)
        return config.model_copy(update=changes)

    def run_dir(self, args: Any) -> Path:
        return Path(self.given.run_dir or os.environ.get(RUN_DIR) or Path(args.output_dir, TRAINER_FOLDER)).expanduser()

    def _precision(self, config: Config, args: Any, model: nn.Module) -> str:
        asked = next((name for name in ("bf16", "fp16") if getattr(args, name) or args.mixed_precision == name), None)
        is_given = "precision" in config.model_fields_set
        if asked and is_given and config.precision not in (asked, "auto"):
            raise _conflict(asked, True, "precision", config.precision)
        if asked or is_given:
            return asked or config.precision
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        return next((name for name, known in DTYPES.items() if known == dtype), "fp32")


def _current_name(key: str) -> str:
    return key.replace("bfloat16.", "bf16.") if key.startswith("bfloat16.") else key


def needs_own_recomputation(config: Config) -> bool:
    """Whether the engine must do the gradient checkpointing that a trainer would leave to the model."""
    return config.pipeline.size > 1 or config.tensor.sequence_parallel or config.compile


def _with_whole_vocabulary(config: Config) -> Any:
    tensor = config.tensor
    is_asked = "split_vocabulary" in tensor.model_fields_set and tensor.split_vocabulary
    if is_asked or (not isinstance(tensor.plan, str) and "head" in tensor.plan.values()):
        raise ConfigError(
            "tensor: this trainer computes its own loss, perhaps from the head's weight, so the head must stay whole; "
            "remove split_vocabulary, and the style head from the plan"
        )
    return tensor.model_copy(update={"split_vocabulary": False})


def _conflict(argument: str, value: object, key: str, configured: object) -> ConfigError:
    return ConfigError(
        f"the training argument {argument} is {value}, but the engine's config has {key} {configured}; make them "
        f"agree, or leave {key} out"
    )
