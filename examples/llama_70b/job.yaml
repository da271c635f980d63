# Llama-3.3-70B on two nodes of eight 80 GB GPUs, with tensor parallelism inside each node and ZeRO-3 between them.
# Submit it with examples/slurm/train.sbatch. `phalanx train --check` compares its layout with plain PyTorch, and
# `python benchmarks/capacity.py seventy` prints the size of each rank's model state.
model: meta-llama/Llama-3.3-70B-Instruct
data: {path: tatsu-lab/alpaca, max_length: 1024, packed: true}
batch_size: 8
optimizer: {name: adamw, lr: 2.0e-5}
output_dir: runs/llama-70b
engine:
  tensor: {size: 8, sequence_parallel: true}
  # For longer sequences or smaller GPUs, add offload_optimizer: cpu, which keeps only the parameters on the GPU.
  zero: {stage: 3}
  precision: bf16
  activation_checkpointing: true
  compile: true
  clip_grad_norm: 1.0
