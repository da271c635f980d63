"""Translates DeepSpeed 0.20's JSON to an engine config, batch sizes, an optimizer and a scheduler, without torch."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import hjson

from phalanx.compat.keys import KeyReader, without_nulls
from phalanx.config import Config
from phalanx.config.foreign_keys import PRECISION_KEYS, has_trainer_keys
from phalanx.config.sections import read_text, unique_keys
from phalanx.errors import ConfigError

ZERO = "zero_optimization"
BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_OWN_KEYS = {ZERO, "train_micro_batch_size_per_gpu", "steps_per_print"}  # no other trainer has these
_COMMON_KEYS = {"train_batch_size", "gradient_accumulation_steps", "gradient_clipping", "scheduler"}
_OUR_KEYS = {*Config.model_fields, "model", "data", "engine"} - {"activation_checkpointing", "pipeline", "compile"}
_UNNEEDED_AT_TOP = """
_* *._* steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler comms_logger
tensorboard wandb comet csv_monitor aio activation_checkpointing prescale_gradients sparse_gradients
gradient_predivide_factor disable_allgather disable_python_gc zero_allow_untested_optimizer communication_data_type
zero_force_ds_cpu_optimizer optimizer.legacy_fusion fp16.auto_cast bf16.immediate_grad_update bf16.check_grad_overflow
checkpoint.tag_validation checkpoint.load_universal checkpoint.parallel_write checkpoint.writer
tensor_parallel.tp_overlap_comm tensor_parallel.keep_module_on_host tensor_parallel.vocab_parallel_* pipeline compile
seq_parallel_communication_data_type vocabulary_size graph_harvesting use_data_before_expert_parallel_ fp16.*opt_level
bf16.*loss_scale* bf16.initial_scale_power bf16.*hysteresis bf16.auto_cast allgather_size
"""
_UNNEEDED_IN_ZERO = """
*_bucket_size *_threshold *max_live_parameters *max_reuse_distance *gather_*_weights_on_model_save
*use_all_reduce_for_fetch_params *allgather_sequential contiguous_gradients reduce_scatter allgather_partitions
use_multi_rank_bucket_allreduce overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step sub_group_size
load_from_fp32_weights elastic_checkpoint cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1
round_robin_gradients parameter_alignment zero_hpz_partition_size memory_efficient_linear override_module_apply
pipeline_loading_checkpoint log_trace_cache_warnings enable_sanity_checks leaf_module offload_*.buffer_*
offload_*.max_in_cpu offload_*.pin_memory offload_*.pipeline* offload_*.fast_init offload_*.ratio
offload_*.super_offload offload_*.cpuadam_cores_perc save_muon_momentum_buffer_in_memory mics_* grad_hooks
"""
_UNNEEDED = [*_UNNEEDED_AT_TOP.split(), *(f"{ZERO}.{key}" for key in _UNNEEDED_IN_ZERO.split())]
_HARMLESS: dict[str, list[Any]] = {
    "gradient_allreduce_op": ["mean"],
    "managed_gradient_accumulation": [True],
    "sequence_parallel_size": [1],
    "deterministic_mode": [False],
    "checkpoint.use_node_local_storage": [False],
    **{f"fp16.{key}": [False] for key in ("consecutive_hysteresis", "fp16_master_weights_and_grads")},
    "bf16.bf16_master_weights_and_grads": [False],
    **{f"{ZERO}.zero_quantized_{key}": [False] for key in ("weights", "nontrainable_weights", "gradients")},
}
OPTIMIZER_LR = "the optimizer's"
# "auto" is the Hugging Face Trainer's word for one of its arguments. Each key has that argument, and its default.
_AUTO: dict[str, tuple[str, Any]] = {
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", 8),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", 1),
    "gradient_clipping": ("max_grad_norm", 1.0),
    "fp16.enabled": ("fp16", False),
    "bf16.enabled": ("bf16", False),
    "optimizer.params.lr": ("learning_rate", 5e-5),
    "optimizer.params.betas": ("adam_betas", (0.9, 0.999)),
    "optimizer.params.eps": ("adam_epsilon", 1e-8),
    "optimizer.params.weight_decay": ("weight_decay", 0.0),
    "scheduler.params.warmup_min_lr": ("", 0.0),
    "scheduler.params.warmup_max_lr": ("learning_rate", OPTIMIZER_LR),
    "scheduler.params.warmup_num_steps": ("warmup_steps", 0),
    "scheduler.params.total_num_steps": ("max_steps", None),
}
_NEVER = 2**62  # the window of a fixed loss scale
_LEAST_SCALE = 2.0**-24  # for a loss scale without a minimum


class TypeAndParams(NamedTuple):
    """The `type` and `params` of an optimizer or a scheduler."""

    name: str
    options: dict[str, Any]


class BatchSizes(NamedTuple):
    """The batch as DeepSpeed counts it: `total` counts every rank of a tensor group, though they see the same data."""

    total: int
    micro: int
    accumulation_steps: int


@dataclass(frozen=True)
class ScriptSettings:
    """What a DeepSpeed config means for a training script."""

    engine: Config
    batch: BatchSizes
    optimizer: TypeAndParams | None
    scheduler: TypeAndParams | None
    drop_last: bool
    steps_per_print: int | None  # for the script's own printing
    remarks: list[str]


def is_config(values: Any) -> bool:
    """Whether these are DeepSpeed's keys. Some count only if no key is plainly ours or another trainer's."""
    if not isinstance(values, Mapping):
        return False
    if values.keys() & _OWN_KEYS or any(isinstance(values.get(key), Mapping) for key in PRECISION_KEYS):
        return True
    optimizer = values.get("optimizer")
    has_common_keys = bool(values.keys() & _COMMON_KEYS) or (isinstance(optimizer, Mapping) and "type" in optimizer)
    return has_common_keys and not values.keys() & _OUR_KEYS and not has_trainer_keys(values)


def mentions_its_keys(text: str) -> bool:
    """Whether text that cannot be parsed was probably meant as DeepSpeed's config."""
    return bool({*_OWN_KEYS, "train_batch_size", "gradient_clipping"}.intersection(re.findall(r"\w+", text)))


def read_json(path: str | PathLike[str]) -> dict[str, Any]:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: str | PathLike[str]) -> dict[str, Any]:
    """Parses JSON with comments and trailing commas, as DeepSpeed allows."""
    try:
        values = hjson.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ConfigError(f"{path}: it is not a DeepSpeed config: {error}") from None
    if not (values and isinstance(values, dict)):
        raise ConfigError(f"{path}: it is not a DeepSpeed config: it holds no keys")
    return values


def translate(values: Mapping[str, Any], ranks: int, arguments: Mapping[str, Any]) -> ScriptSettings:
    """Translates a script's config. `arguments` fill in each "auto", under the Trainer's names."""
    keys, autos = open_keys(values)
    has_total = keys.given.get(BATCH_KEYS[0]) is not None
    for path in (path for path in autos if path in _AUTO):
        name, default = _AUTO[path]
        keys.given[path] = arguments.get(name, None if has_total and path in BATCH_KEYS else default)
    config, batch = keys.check_engine(engine_section(keys)), _batch(keys, ranks)
    choices = _choice(keys, "optimizer"), _choice(keys, "scheduler")
    drop_last = keys.take("dataloader_drop_last", bool, False)
    filled = keys.defaults | dict(zip(BATCH_KEYS, batch, strict=True)) | without_nulls(keys.given)
    if listed := [_stands_for(path, filled[path]) for path in autos if path in filled]:
        keys.remarks.insert(0, f'"auto" stands for: {", ".join(listed)}')
    return ScriptSettings(config, batch, *choices, drop_last, keys.given.get("steps_per_print"), finish(keys))


def _stands_for(path: str, value: Any) -> str:
    return f"{path} left out" if value is None else f"{path} = {json.dumps(value)}"


def open_keys(values: Mapping[str, Any]) -> tuple[KeyReader, list[str]]:
    """Returns a reader, and the keys that are "auto". Those count as absent until they are filled in."""
    values = {"bf16" if key == "bfloat16" and "bf16" not in values else key: value for key, value in values.items()}
    if isinstance(values.get(ZERO), bool):
        values[ZERO] = {"stage": int(values[ZERO])}
    keys = KeyReader(values)
    autos = [path for path, value in keys.given.items() if isinstance(value, str) and value.lower() == "auto"]
    keys.given |= {path: False if path == "amp.enabled" else None for path in autos}
    return keys, autos


def finish(keys: KeyReader) -> list[str]:
    keys.finish(_UNNEEDED, _HARMLESS)
    return keys.remarks


def engine_section(keys: KeyReader, *, may_be_fp16: bool = False) -> dict[str, Any]:
    """Takes the keys that configure the engine, and returns them under our names."""
    if keys.given.get("gradient_clipping") is None:
        keys.remarks.append("gradient_clipping is 1.0, as in DeepSpeed since 0.19.3; before, it was off, which 0 gives")
    chosen = [name for name in ("fp16", "bf16") if keys.take(f"{name}.enabled", bool)]
    if len(chosen) > 1:
        keys.complain("fp16.enabled and bf16.enabled cannot both be true")
    tensor_size = keys.take("tensor_parallel.autotp_size", int, 0)
    grad_dtype = keys.choose("data_types.grad_accum_dtype", {"fp32": "fp32", "bf16": "compute", "fp16": "compute"})
    if str(keys.given.get("communication_data_type")).lower() == "fp32":  # a narrower one only saves traffic
        grad_dtype = keys.take("communication_data_type", str).lower()
    engine = {
        "zero": _zero(keys),
        "tensor": {"size": tensor_size} if tensor_size > 1 else None,
        "precision": next(iter(chosen), "fp32"),
        "grad_dtype": grad_dtype,
        "optimizer_state": _optimizer_state(keys),
        "loss_scale": _loss_scale(keys) if may_be_fp16 or "fp16" in chosen else None,
    }
    if engine["loss_scale"] is None:
        keys.ignore("fp16.*")
    return without_nulls(engine) | {"clip_grad_norm": keys.take("gradient_clipping", float, 1.0) or None}


def batch_numbers(keys: KeyReader) -> list[Any]:
    """Returns the values of `BATCH_KEYS`, with None for each that is absent or invalid."""
    for key in BATCH_KEYS:
        if keys.take(key, int) == 0:
            keys.complain(f"{key} should be at least 1")
    return [keys.take(key, int) or None for key in BATCH_KEYS]


def check_batch(keys: KeyReader, total: int | None, micro: int, steps: int, ranks: int) -> BatchSizes:
    product = micro * steps * ranks
    if total not in (None, product):
        factors = f"{BATCH_KEYS[1]} {micro} x {BATCH_KEYS[2]} {steps} x {ranks} ranks"
        keys.complain(f"{BATCH_KEYS[0]} is {total}, but {factors} is {product}")
    return BatchSizes(product, micro, steps)


def _optimizer_state(keys: KeyReader) -> str | None:
    is_wide = keys.take("optimizer.params.fp32_optimizer_states", bool, True)
    is_narrow = keys.take("bf16.bf16_optimizer_states", bool)
    if is_narrow and keys.take("bf16.bf16_master_weights_and_grads", bool):  # DeepSpeed allows no other pair
        keys.remarks.append("the optimizer's states are bf16, but its master weights stay fp32")
    return "bf16" if is_narrow or not is_wide else None


def _zero(keys: KeyReader) -> dict[str, Any]:
    stage = keys.take(f"{ZERO}.stage", int, 0)
    zero = {"stage": stage}
    folders: list[str] = []
    for theirs, older, ours in [
        ("offload_optimizer", ["cpu_offload"], "offload_optimizer"),
        ("offload_param", ["cpu_offload_param", "cpu_offload_params"], "offload_params"),
    ]:
        section, older_says = f"{ZERO}.{theirs}", [keys.take(f"{ZERO}.{key}", bool) for key in older]
        places = {"none": None, "cpu": "cpu", "nvme": "disk"}
        place = keys.choose(f"{section}.device", places, "cpu" if any(older_says) else None)
        if place == "disk":
            folders.append(keys.take(f"{section}.nvme_path", str))
            if not folders[-1]:
                keys.complain(f"{section}.nvme_path is needed for offload to nvme")
                continue
        keys.ignore(f"{section}.nvme_path")
        if place and theirs == "offload_param" and stage != 3:
            keys.remarks.append(f"{section} has no effect below stage 3, as in DeepSpeed")
        elif place:
            zero[ours] = place
            if place == "disk":
                zero["offload_dir"] = folders[0] or folders[-1]
    if len(set(folders)) > 1:
        keys.remarks.append(f"all that is offloaded to disk goes to {folders[0]}, whatever the other nvme_path says")
    return zero


def _loss_scale(keys: KeyReader) -> dict[str, Any]:
    scale = {
        "initial": 2.0 ** min(keys.take("fp16.initial_scale_power", int, 16), 127),
        "minimum": keys.take("fp16.min_loss_scale", float, 1) or _LEAST_SCALE,
        "window": keys.take("fp16.loss_scale_window", int, 1000),
        "hysteresis": keys.take("fp16.hysteresis", int, 2) or 1,
    }
    if fixed := keys.take("fp16.loss_scale", float):
        keys.remarks.append("fp16.loss_scale is fixed, so the other keys of the loss scale have no effect")
        return {"initial": fixed, "minimum": fixed, "window": _NEVER}
    return scale


def _batch(keys: KeyReader, ranks: int) -> BatchSizes:
    """Derives the batch sizes that the file leaves out, by DeepSpeed's rules."""
    total, micro, steps = batch_numbers(keys)
    if not (total or micro):
        keys.complain(f"{BATCH_KEYS[0]} or {BATCH_KEYS[1]} is needed")
    steps = steps or (max(total // (micro * ranks), 1) if total and micro else 1)
    return check_batch(keys, total, micro or max((total or 1) // (steps * ranks), 1), steps, ranks)


def _choice(keys: KeyReader, section: str) -> TypeAndParams | None:
    name, options = keys.take(f"{section}.type", str), without_nulls(keys.take_section(f"{section}.params"))
    if options and not name:
        keys.complain(f"{section}.params needs {section}.type")
    return TypeAndParams(name, options) if name else None
