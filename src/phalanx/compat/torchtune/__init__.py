"""Translates torchtune's full, LoRA, QLoRA and DPO files to a job. What `_component_` names is never imported."""

import json
import re
from collections.abc import Mapping
from typing import Any

from phalanx.compat.keys import KeyReader, nested, without_nulls
from phalanx.compat.torchtune.data import data_keys
from phalanx.compat.torchtune.model import COMPONENT, model_keys
from phalanx.compat.torchtune.optimizer import optimizer_keys
from phalanx.compat.torchtune.overrides import Overrides
from phalanx.config.sections import parse_settings
from phalanx.errors import ConfigError, counted

_UNNEEDED = """
optimizer_in_bwd optimizer.fused optimizer.foreach optimizer.offload_gradients optimizer.is_paged loss.num_output_chunks
optimizer.bf16_stochastic_round optimizer.min_8bit_size optimizer.block_size
loss.mask_ignored_tokens metric_logger log_every_n_steps log_peak_memory_stats log_level profiler custom_sharded_layers
tensor_parallel_plan memory_efficient_fsdp_wrap low_cpu_ram ac_option enable_async_checkpointing batch_size_val
activation_offloading_use_streams cudnn_deterministic_mode enable_loss_parallel disable_loss_parallel compile
fsdp_reshard_after_forward context_parallel_rotate_method save_last_epoch_only epochs_to_save fp8_recipe_name
""".split()  # noqa: SIM905
_HARMLESS: dict[str, list[Any]] = {
    **{f"optimizer.{key}": [0] for key in ("amsgrad", "nesterov", "dampening", "maximize")},
    "optimizer.percentile_clipping": [100],
    "loss.ignore_index": [-100],
    "loss.label_smoothing": [0],
    "lr_scheduler.num_cycles": [0.5],
    "enable_fp8_training": [False],
    "collate_fn": ["torchtune.data.padded_collate_sft", "torchtune.data.padded_collate_packed"],
}
_LOSSES = ["torch.nn.CrossEntropyLoss"] + [
    f"torchtune.modules.loss.{name}" for name in ("CEWithChunkedOutputLoss", "LinearCrossEntropyLoss")
]
_DPO_LOSSES = [f"torchtune.{at}.DPOLoss" for at in ("rlhf.loss", "modules.rlhf.loss", "modules.loss")]
_SCHEDULES = {
    f"torchtune.{at}.get_cosine_schedule_with_warmup": "cosine"
    for at in ("training.lr_schedulers", "training", "modules")
}
_LOGGERS = {"WandBLogger": ["wandb"], "TensorBoardLogger": ["tensorboard"]}


def is_config(values: Mapping[str, Any]) -> bool:
    return any(isinstance(section, Mapping) and COMPONENT in section for section in values.values())


def translate(
    values: Mapping[str, Any], path: str, overrides: Overrides, ranks: int | None
) -> tuple[dict[str, Any], list[str]]:
    """Returns the job's keys, and remarks for the user. `values` still have their `${...}`.

    Without `ranks`, the batch size is that of the fewest ranks that the file allows.
    """
    text = json.dumps(overrides.without_removed(values), default=str, ensure_ascii=False)
    values = parse_settings(text, path, overrides.theirs)
    if missing := [section for section in ("model", "dataset", "optimizer") if not values.get(section)]:
        raise ConfigError(
            f"{path}: this is not torchtune's full or LoRA fine-tuning: it has no {', no '.join(missing)}"
        )
    for name in ("dataset", "dataset_val"):
        if isinstance(values.get(name), list) and len(values[name]) == 1:
            [values[name]] = values[name]
    count = len(values["dataset"]) if isinstance(values["dataset"], list) else 0
    if count:
        values["dataset"] = dict(enumerate(values["dataset"]))
    keys = KeyReader(values)
    job = model_keys(keys, overrides.named) | data_keys(keys, overrides.named, count) | optimizer_keys(keys)
    job |= _training(keys) | _layout(keys, ranks, job["engine.optimizer_state"])
    job |= _task(keys, {job.get("data.format"), *(each.get("format") for each in job.get("data.sources", ()))})
    job = without_nulls(job) | {"engine.clip_grad_norm": _clipping(keys)}
    used = re.findall(r"\$\{((\w+)[\w.]*)}", " ".join([text, *overrides.theirs]))  # they count where they are used
    variables = [name for name, section in used if name in keys.given and f"{section}.{COMPONENT}" not in keys.given]
    try:
        keys.finish([*_UNNEEDED, *variables], _HARMLESS)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return nested(job), keys.remarks


def _task(keys: KeyReader, formats: set[str | None]) -> dict[str, Any]:
    losses = dict.fromkeys(_LOSSES, False) | dict.fromkeys(_DPO_LOSSES, True)
    is_dpo = keys.choose(f"loss.{COMPONENT}", losses, False, "a job's loss is next-token cross-entropy, or DPO's")
    if any((format == "preference") != is_dpo for format in formats if format):
        keys.complain("loss and dataset do not agree: preference pairs go with DPOLoss, and no other data does")
    if not is_dpo:
        return {}
    for path, value in keys.take_section("ref_checkpointer").items():
        if path.startswith("checkpoint_") and value != keys.given.get(f"checkpointer.{path}"):
            keys.refuse(f"ref_checkpointer.{path}", "the reference is the model that the job starts from")
    return {"task": "dpo", "dpo.beta": keys.take("loss.beta", float, 0.1)}


def _training(keys: KeyReader) -> dict[str, Any]:
    epochs, max_steps = keys.take("epochs", int, 1), keys.take("max_steps_per_epoch", int)
    if max_steps is not None and epochs > 1:
        keys.refuse("max_steps_per_epoch", "with several epochs; set it to null, and use max_steps=N for the whole job")
    if (seed := keys.take("seed", int)) is None:
        keys.remarks.append("seed is 0, where torchtune would draw one")
    schedule = keys.choose(f"lr_scheduler.{COMPONENT}", _SCHEDULES, advice="only its cosine schedule is")
    logger = f"metric_logger.{COMPONENT}"
    loggers = _LOGGERS.get(str(keys.given.get(logger)).rpartition(".")[2])
    if loggers:
        keys.take(logger, str)
    return {
        "epochs": epochs,
        "max_steps": max_steps,
        "seed": seed,
        "schedule.name": schedule or "constant",
        "schedule.warmup_steps": keys.take("lr_scheduler.num_warmup_steps", int, 0) if schedule else 0,
        "schedule.warmup_type": schedule and "from_zero",
        "checkpoint.every": keys.take("save_every_n_steps", int),
        "log.to": loggers,
    }


def _layout(keys: KeyReader, ranks: int | None, optimizer_state: str | None) -> dict[str, Any]:
    kinds = "tensor_parallel", "context_parallel", "data_parallel_replicate"
    tensor_size, context_size, replicas = (keys.take(f"{name}_dim", int, 1) or 1 for name in kinds)
    ranks_a_share = tensor_size * context_size
    shards_key = "data_parallel_shard_dim"
    if keys.given.get(shards_key) == -1:
        keys.given[shards_key] = None
    shards = keys.take(shards_key, int)
    data_ranks = max(ranks // ranks_a_share, 1) if ranks else replicas * (shards or 1)
    if shards and shards * replicas != data_ranks:
        keys.complain(
            f"{shards_key} {shards} needs {shards * replicas * ranks_a_share} ranks, not {ranks}; -1 takes any number"
        )
    micro, steps = keys.take("batch_size", int), keys.take("gradient_accumulation_steps", int, 1)
    if not (micro and steps):
        keys.complain("batch_size is needed, and it and gradient_accumulation_steps start from 1")
    total = (micro or 0) * steps * data_ranks
    keys.remarks.append(
        f"an update has {counted(total, 'sequence')}: batch_size {micro} x "
        f"gradient_accumulation_steps {steps} x {counted(data_ranks, 'data rank')}"
    )
    if (precision := keys.choose("dtype", {"bf16": "bf16", "fp32": "fp32"}, "fp32")) == "bf16":
        wide = "master weights" if optimizer_state else "master weights and the optimizer's state"
        keys.remarks.append(
            f"dtype bf16 is for the computation only: {wide} are fp32, where torchtune's are bf16, so small updates "
            "are not rounded away, and they take more memory"
            + ("" if optimizer_state else "; engine.optimizer_state=bf16 halves Adam's state")
        )
    if re.fullmatch(r"cuda:\d+", str(keys.given.get("device"))):
        device = keys.take("device", str)
    elif (device := keys.choose("device", {"cuda": "auto", "cpu": "cpu"})) == "auto":
        keys.remarks.append("device cuda is engine.device auto: a GPU for each rank, or the CPU if there is none")
    offload = {f"engine.zero.offload_{part}": "cpu" for part in ("optimizer", "params")}
    is_offloaded = [keys.take(path, bool) for path in ("fsdp_cpu_offload", "fsdp.cpu_offload")]
    recomputes = [keys.take("enable_activation_checkpointing", bool), keys.take("ac_mode", str)]
    return {
        "batch_size": total,
        "engine.zero.stage": 3,
        "engine.zero.replicas": replicas if replicas > 1 else None,
        **(offload if any(is_offloaded) else {}),
        "engine.tensor.size": tensor_size if tensor_size > 1 else None,
        "engine.context.size": context_size if context_size > 1 else None,
        "engine.precision": precision,
        "engine.micro_batch_size": micro,
        "engine.activation_checkpointing": any(recomputes),
        "engine.activation_offload": keys.take("enable_activation_offloading", bool),
        "engine.compile": keys.take("compile.model" if "compile.model" in keys.given else "compile", bool),
        "engine.device": device,
    }


def _clipping(keys: KeyReader) -> float | None:
    """Returns the clipping norm. An infinite one is torchtune's way to log the norm, which a job always does."""
    if str(keys.given.get("clip_grad_norm")) == "inf":
        keys.ignore("clip_grad_norm")
        return None
    return keys.take("clip_grad_norm", float)
