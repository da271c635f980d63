"""Asks a model some questions, fine-tunes it with `phalanx train` on two processes, and asks again.

Arguments are overrides for the job, such as `engine.precision=fp32`.
"""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path("runs/demo")
QUESTIONS = ["Explain what Phalanx is.", "What is the command to fine-tune with Phalanx?"]  # neither is in the data


def answers(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for question in QUESTIONS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=36, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answer = tokenizer.decode(tokens, skip_special_tokens=True)
        yield answer if tokens[-1] == tokenizer.eos_token_id else f"{answer}..."


def show(label, text):
    print(textwrap.fill(text, 100, initial_indent=f"{label:>8}  ", subsequent_indent=" " * 10), flush=True)


def main():
    os.chdir(Path(__file__).parents[2])
    transformers.logging.disable_progress_bar()
    print(f"Asking {MODEL} (the first run downloads 270 MB).\n", flush=True)
    before = list(answers(MODEL))
    for question, answer in zip(QUESTIONS, before, strict=True):
        show("question", question)
        show("before", answer)

    shutil.rmtree(OUTPUT, ignore_errors=True)  # a finished job would not train again
    command = ["phalanx", "train", "examples/demo/job.yaml", "--nproc", "2", *sys.argv[1:]]
    print(f"\n$ {' '.join(command)}", flush=True)
    if code := subprocess.call([sys.executable, "-m", *command]):
        sys.exit(code)

    for question, old, new in zip(QUESTIONS, before, answers(OUTPUT / "model"), strict=True):
        print()
        show("question", question)
        show("before", old)
        show("after", new)


if __name__ == "__main__":
    main()
