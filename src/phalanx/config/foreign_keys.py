"""The keys of transformers' Trainer, TRL, peft, Axolotl and LLaMA-Factory, and what takes their place in a job."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple


class Counterpart(NamedTuple):
    key: str | None = None  # a job's dotted key, or None if there is none
    note: str = ""  # how the meaning differs, or what to do without the key


_NO_KEY = """
do_train do_eval do_predict tf32 strict debug local_rank token run_name project trackio_* wandb_* mlflow_* comet_*
swanlab_* plot_loss disable_tqdm log_level* log_on_each_node skip_memory_metrics include_* push_to_hub* hub_*
save_only_model save_safetensors save_first_step save_on_each_node
early_stopping_* eval_delay eval_on_start eval_*_packing
eval_packing eval_batch_size per_device_eval_batch_size eval_accumulation_steps eval_do_concat_batches *_full_eval
eval_use_gather_object batch_eval_metrics prediction_loss_only predict_with_generate label_* *gradient_checkpointing_*
activation_checkpointing_kwargs torch_compile_* torch_empty_cache_steps auto_find_batch_size optim_* neftune_* use_cache
average_tokens_across_devices full_determinism ignore_data_skip restore_callback_states_from_checkpoint ddp_*
enable_jit_checkpoint accelerator_config parallelism_config dataloader_* remove_unused_columns group_by_length
length_column_name train_sampling_strategy pad_to_* padding_free packing_strategy streaming overwrite_cache cache_dir
dataset_kwargs preprocessing_* model_type tokenizer_*
model_init_kwargs is_*_derived_model low_cpu_mem_usage rope_scaling plugins
pad_token eos_token eot_tokens lora_fan_in_fan_out lora_task_type lora_bias use_rslora use_dora peft_use_*
loraplus_* freeze_* unfrozen_parameters *modules_to_save additional_target
"""
# Keys or patterns, separated by spaces. The first entry that matches counts.
_COUNTERPARTS = {
    "model_name_or_path base_model": Counterpart("model"),
    "train_from_scratch": Counterpart("from_scratch"),
    "dataset_name train_file data_path": Counterpart("data.path"),
    "dataset datasets dataset_dir": Counterpart(
        "data.path", "a file, folder, pattern or hub dataset, not a name from dataset_info.json; data.sources is a list"
    ),
    "dataset_mixer dataset_mixture interleave_probs": Counterpart("data.sources", "a weight is a share of the tokens"),
    "dataset_revision": Counterpart("data.revision"),
    "dataset_num_proc dataset_processes preprocessing_num_workers": Counterpart("data.num_proc"),
    "dataset_prepared_path tokenized_path": Counterpart("data.cache"),
    "dataset_config dataset_config_name": Counterpart("data.subset"),
    "dataset_train_split dataset_splits": Counterpart("data.split"),
    "max_samples max_train_samples": Counterpart("data.split", "write a slice, as in train[:1000]"),
    "data_type": Counterpart("data.format"),
    "dataset_text_field": Counterpart("data.columns", "write {text: NAME}"),
    "default_system default_system_message": Counterpart("data.system", "it also replaces a sample's own"),
    "sequence_len cutoff_len max_length max_seq_length max_seq_len block_size": Counterpart("data.max_length"),
    "packing sample_packing neat_packing": Counterpart("data.packed", "true by default"),
    "train_on_inputs": Counterpart("data.train_on_prompt"),
    "assistant_only_loss completion_only_loss": Counterpart("data.train_on_prompt", "it means the opposite"),
    "disable_shuffling": Counterpart("data.shuffle", "it means the opposite"),
    "dataloader_drop_last": Counterpart("data.drop_last"),
    "val_size val_set_size": Counterpart("data.validation"),
    "eval_dataset test_datasets dataset_test_split": Counterpart(
        "data.validation", "a count, a fraction or another split of data.path; data.validation_file names a file"
    ),
    "per_device_train_batch_size": Counterpart(
        "engine.micro_batch_size", "it limits one forward pass, and does not change the global batch size"
    ),
    "gradient_accumulation_steps": Counterpart(
        "batch_size",
        "the global batch size, which is per-device batch size x accumulation steps x data-parallel ranks; gradients "
        "accumulate when a rank's share exceeds engine.micro_batch_size. It counts packed sequences unless "
        "data.packed is false",
    ),
    "num_train_epochs num_epochs": Counterpart("epochs", "a whole number"),
    "data_seed": Counterpart("seed", "one seed serves the data and the model"),
    "optim optimizer_type": Counterpart("optimizer.name", "adamw, adam or sgd"),
    "learning_rate": Counterpart("optimizer.lr"),
    "weight_decay": Counterpart(
        "optimizer.weight_decay",
        "AdamW's default is 0.01, and optimizer.decay_norms_and_biases: false spares what Trainer does",
    ),
    "adam_beta1 adam_beta2": Counterpart("optimizer.betas", "a list of both"),
    "adam_epsilon": Counterpart("optimizer.eps"),
    "max_grad_norm": Counterpart("engine.clip_grad_norm", "null turns it off, not 0"),
    "lr_scheduler_type lr_scheduler": Counterpart("schedule.name", "constant, linear or cosine, each after a warm-up"),
    "warmup_ratio": Counterpart("schedule.warmup_steps", "a number of steps, not a ratio; the default is 3% of them"),
    "lr_scheduler_kwargs cosine_min_lr_ratio": Counterpart(
        "schedule.end_factor", "the last learning rate as a share of the peak"
    ),
    "use_peft adapter finetuning_type": Counterpart(
        "lora", "`lora: {}` trains an adapter, and without that section all weights train"
    ),
    "lora_r lora_rank": Counterpart("lora.rank"),
    "lora_alpha": Counterpart("lora.alpha"),
    "lora_dropout": Counterpart("lora.dropout"),
    "lora_target_modules lora_target lora_target_linear": Counterpart("lora.targets", "a list of names, or all-linear"),
    "save_steps save_strategy saves_per_epoch": Counterpart("checkpoint.every", "steps, or a duration such as 30min"),
    "save_total_limit": Counterpart("checkpoint.keep"),
    "eval_steps eval_strategy evaluation_strategy evals_per_epoch": Counterpart(
        "eval.every", "a number of steps; the default is once an epoch"
    ),
    "load_best_model_at_end metric_for_best_model greater_is_better": Counterpart(
        "export.step", "write best, which goes by the validation loss"
    ),
    "eval_table_size": Counterpart("eval.prompts"),
    "eval_max_new_tokens": Counterpart("eval.max_new_tokens"),
    "tokens add_tokens add_special_tokens new_special_tokens resize_vocab": Counterpart("special_tokens", "a list"),
    "report_to use_wandb use_tensorboard": Counterpart("log.to", "a list, as in [tensorboard, wandb]"),
    "loss_watchdog_*": Counterpart("guard.action", "the guard is always on, and needs no threshold"),
    "bf16 fp16 bfloat16 float16 pure_bf16 dtype torch_dtype": Counterpart(
        "engine.precision", "bf16, fp16, fp32 or auto; master weights stay in fp32"
    ),
    "gradient_checkpointing": Counterpart("engine.activation_checkpointing"),
    "activation_offloading": Counterpart("engine.activation_offload"),
    "torch_compile": Counterpart("engine.compile"),
    "use_liger_kernel enable_liger_kernel liger_* lora_*_kernel": Counterpart(
        "engine.fuse_layers", "true by default, with Phalanx's own kernels"
    ),
    "fsdp fsdp_*": Counterpart("engine.zero.stage", "3 shards everything, as FSDP's full_shard does"),
    "deepspeed": Counterpart("engine", "it takes the path of DeepSpeed's JSON"),
    "tensor_parallel_size": Counterpart("engine.tensor.size"),
    "use_cpu no_cuda": Counterpart("engine.device", "write cpu"),
    "ddp_timeout": Counterpart("engine.timeout", "the seconds in which no rank makes progress"),
    "stage rl": Counterpart(note="a job does supervised fine-tuning or pre-training, by the format of its data"),
    "chat_template_kwargs enable_thinking": Counterpart("data.chat_template_kwargs"),
    "template chat_template chat_template_*": Counterpart(
        "data.chat_template", "a Jinja template or its file, not a name; the default is the model's own"
    ),
    "resume_from_checkpoint auto_resume_from_checkpoints overwrite_output_dir": Counterpart(
        note="a job resumes from its output_dir by itself"
    ),
    "logging_*": Counterpart(note="a job writes every step to metrics.jsonl"),
    "attn_implementation attention flash_attn flash_attn_* *_attention": Counterpart(
        note="the engine chooses the attention kernel"
    ),
    "load_in_4bit load_in_8bit quantization_* bnb_* gptq": Counterpart("engine.quantize", "write nf4, for QLoRA"),
    "adapter_name_or_path lora_model_dir": Counterpart(note="merge that adapter into its base model first"),
    "trust_remote_code": Counterpart(note="a model's own code is never run"),
    _NO_KEY: Counterpart(),
}
_ALSO_DEEPSPEEDS = ("gradient_accumulation_steps", "dataloader_drop_last", "log_level")
PRECISION_KEYS = ("fp16", "bf16", "bfloat16")  # sections in DeepSpeed's files, and flags in the others


def find_counterpart(key: str) -> Counterpart | None:
    """Returns what a job has in place of another trainer's key, or None if the key is not known as one."""
    for patterns, counterpart in _COUNTERPARTS.items():
        if any(fnmatchcase(key.lower(), pattern) for pattern in patterns.split()):
            return counterpart
    return None


def has_trainer_keys(values: Mapping[Any, Any]) -> bool:
    """Whether a file has a key that these trainers know and DeepSpeed does not."""
    for key, value in values.items():
        if key in PRECISION_KEYS:
            if isinstance(value, bool | str):
                return True
        elif key not in _ALSO_DEEPSPEEDS and not str(key).startswith("_") and find_counterpart(str(key)):
            return True
    return False
