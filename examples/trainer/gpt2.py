"""A plain Trainer script for GPT-2. It knows nothing of Phalanx, and resumes from its last checkpoint.

Run it under ZeRO-3 with offload, kill it at any moment, and run it again:

    phalanx run --nproc 2 --engine examples/trainer/zero3_offload.json examples/trainer/gpt2.py runs/gpt2
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, default_data_collator
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--steps", type=int, default=8)
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
text = topics["specialnames"]  # a chapter of Python's own manual
tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]

trainer = Trainer(
    model=AutoModelForCausalLM.from_pretrained(arguments.model),
    args=TrainingArguments(
        output_dir=str(arguments.folder),
        per_device_train_batch_size=1,
        max_steps=arguments.steps,
        warmup_steps=2,
        gradient_checkpointing=True,
        logging_steps=1,
        save_steps=2,
        save_total_limit=2,
        disable_tqdm=True,
    ),
    train_dataset=[{"input_ids": sequence, "labels": sequence} for sequence in tokens.unfold(0, 32, 32)],
    data_collator=default_data_collator,
    processing_class=tokenizer,
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.folder))
trainer.save_model(str(arguments.folder / "model"))
