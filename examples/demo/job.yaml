# Teaches a small chat model a few facts about Phalanx. Paths are relative to the repository's root.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/demo/questions.jsonl
  max_length: 160
  validation: 4
batch_size: 2
epochs: 3
optimizer: {name: adamw, lr: 2.0e-4}
schedule: {name: cosine}
checkpoint: {keep: 1}
output_dir: runs/demo
engine:
  zero: {stage: 3}
  precision: auto   # bf16 where the hardware has it, else fp32
