"""GPT-2 under ZeRO-3 in fp16, with the optimizer and the parameters offloaded. It saves, resumes and exports.

Run it with `phalanx run --nproc 2 examples/gpt2_offload.py runs/gpt2`. Stop it at any moment and run it again.
"""

import argparse
import sys
from itertools import chain, islice, repeat
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import phalanx

CONFIG = {
    "zero": {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"},
    "precision": "fp16",
    "loss_scale": {"initial": 256},
    "clip_grad_norm": 1.0,
    "activation_checkpointing": True,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--steps", type=int, default=8)
arguments = parser.parse_args()
checkpoints, exported = arguments.folder / "checkpoints", arguments.folder / "model"

text = topics["specialnames"]  # a chapter of Python's own manual
tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False).input_ids[0]
sequences = tokens.unfold(0, 32, 32)

torch.manual_seed(0)  # for dropout
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(arguments.model, use_cache=False))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

with phalanx.Engine(model, optimizer, CONFIG, weights=arguments.model) as engine:
    loader = engine.loader(sequences, batch_size=2, shuffle=True)
    engine.load(checkpoints, missing_ok=True)
    for batch in islice(chain.from_iterable(repeat(loader)), max(arguments.steps - engine.steps, 0)):
        result = engine.train_step({"input_ids": batch, "labels": batch})
        if engine.is_main:
            print(f"step {engine.steps}: loss {result.loss:.3f}, loss scale {engine.loss_scale:g}")
        if engine.should_stop:
            engine.save(checkpoints, keep=1)
            sys.exit(75)
        if engine.steps % 4 == 0:
            engine.save(checkpoints, keep=1, wait=False)
    trained = engine.eval_step({"input_ids": sequences[:4], "labels": sequences[:4]}).loss
    engine.export(exported)

if engine.is_main:
    reloaded = AutoModelForCausalLM.from_pretrained(exported)(sequences[:4], labels=sequences[:4]).loss.item()
    print(f"loss on four sequences: {trained:.3f} in the engine, and {reloaded:.3f} after reloading {exported}")
