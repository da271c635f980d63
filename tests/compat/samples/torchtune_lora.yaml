# A LoRA recipe on support tickets, with the sections that torchtune's distributed recipe reads.
output_dir: runs/support
base: models/qwen

model:
  _component_: torchtune.models.qwen2.lora_qwen2_1_5b
  lora_rank: 12
  lora_alpha: 24
  lora_attn_modules: ['q_proj', 'v_proj']
  apply_lora_to_mlp: True
save_adapter_weights_only: True

checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  model_type: QWEN2
  checkpoint_dir: ${base}
  checkpoint_files: {filename_format: "model-{}-of-{}.safetensors", max_filename: "00002"}
  output_dir: ${output_dir}
resume_from_checkpoint: False

tokenizer:
  _component_: torchtune.models.qwen2.qwen2_tokenizer
  max_seq_len: 1536
  path: ${base}/vocab.json
  merges_file: ${base}/merges.txt

dataset:
  _component_: torchtune.datasets.chat_dataset
  source: json
  data_files: data/tickets.json
  conversation_style: sharegpt
  conversation_column: turns
  packed: True

epochs: 2
batch_size: 3
gradient_accumulation_steps: 5
seed: null
optimizer: {_component_: torch.optim.AdamW, lr: 2.5e-4, fused: True}
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 40
loss: {_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}

device: cuda
dtype: bf16
enable_activation_checkpointing: True

log_every_n_steps: 5
metric_logger: {_component_: torchtune.training.metric_logging.DiskLogger, log_dir: "${output_dir}/logs"}
profiler: {_component_: torchtune.training.setup_torch_profiler, enabled: False, active_steps: 4}
