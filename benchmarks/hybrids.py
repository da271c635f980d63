"""`phalanx train` on a hybrid with packing against the same job without, on two CPU ranks in bf16.

Usage: python benchmarks/hybrids.py [--family NAME] [--width N] [--rounds N] [--precision fp32] [FILE]

The model has the family's proportions at a small width, and starts at random. The chats are generated, with the long
tail of lengths that instruction data has, or are read from a file. Unpacked, the job runs with the same `batch_size`,
and with as many chats as give the packed job's tokens in a step.
"""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jobs import WORDS
from ranks import on_ranks
from steps import set_up

TARGET = 2.0
BATCH_SIZE, LENGTH = 8, 512
FAMILIES = ("qwen3_5_text", "nemotron_h", "lfm2")


def sizes_of(family: str, width: int) -> dict[str, Any]:
    """Returns the settings of a model with three stateful layers and one of attention."""
    head = min(width, 128)
    sizes: dict[str, Any] = {"vocab_size": 8 * width, "hidden_size": width, "intermediate_size": 7 * width // 2}
    sizes |= {"num_attention_heads": width // head, "num_key_value_heads": 1, "head_dim": head}
    sizes |= {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    if family == "qwen3_5_text":
        sizes |= {"num_hidden_layers": 4, "linear_key_head_dim": head, "linear_value_head_dim": head}
        return sizes | {"linear_num_key_heads": width // head, "linear_num_value_heads": 2 * width // head}
    if family == "nemotron_h":
        sizes |= {"mamba_num_heads": width // 32, "n_groups": 1}
        return sizes | {"layers_block_type": ["linear_attention", "mlp"] * 3 + ["full_attention", "mlp"]}
    return sizes | {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "conv", "full_attention"]}


def write_chats(folder: Path, file: str | None) -> None:
    if file:
        for copy in range(40):
            shutil.copy(file, folder / f"{copy}{''.join(Path(file).suffixes)}")
        return
    draw = random.Random(0)

    def words(median: int) -> str:
        return " ".join(draw.choices(WORDS, k=1 + min(round(median * draw.lognormvariate(0, 0.9)), 8 * median)))

    rows = [{"prompt": words(15), "completion": words(45)} for _ in range(2000)]
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_model(folder: Path, family: str, width: int, text: str) -> None:
    import tokenizers
    import transformers

    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator([text], 8 * width, 1, show_progress=False, special_tokens=["<end>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<end>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant\n{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    transformers.AutoConfig.for_model(family, **sizes_of(family, width)).save_pretrained(folder)


def measure(path: str, rounds: int) -> dict[str, list[float]]:
    """Returns each job's tokens a second in each round, in which the jobs take turns on about as many tokens."""
    from phalanx.cli.library_logs import silence_libraries
    from phalanx.finetune.config import read_job
    from phalanx.finetune.data.batches import Batches
    from phalanx.finetune.job_group import JobGroup
    from phalanx.finetune.output.history import new_history
    from phalanx.finetune.preparation import prepare, read_inputs
    from phalanx.finetune.steps import take_steps

    silence_libraries()
    group, undo = JobGroup(), ExitStack()

    def start(*overrides: str) -> tuple[Any, Iterator[Any]]:
        run = prepare(read_inputs(read_job(path, overrides), group), group)
        undo.enter_context(run.loss_fn.installed())
        return run, take_steps(run, new_history(run, group.size), Batches(run), group, bool)

    run, packed = start()
    assert run.probes.packed
    chats = len(run.inputs.corpus.train) / len(run.train)
    group.log(f"{chats:.1f} chats a sequence, of {run.inputs.corpus.train.lengths.mean():.0f} tokens on average")
    many = round(BATCH_SIZE * chats / 2) * 2
    jobs = {
        "packed": (packed, 1),
        f"unpacked, batch size {BATCH_SIZE}": (start("data.packed=false")[1], round(chats)),
        f"unpacked, batch size {many}": (start("data.packed=false", f"batch_size={many}")[1], 1),
    }
    speeds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(1 + rounds):
        for name, (steps, count) in jobs.items():
            began = time.perf_counter()
            tokens = sum(next(steps)["tokens"] for _ in range(count))
            speeds[name].append(tokens / (time.perf_counter() - began))
    return {name: found[1:] for name, found in speeds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?")
    parser.add_argument("--family", choices=FAMILIES, default="qwen3_5_text")
    parser.add_argument("--width", type=int, default=256, help="64 suits a CPU without bf16 instructions")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    options = parser.parse_args()
    set_up(in_bf16=False)  # a narrow model is small enough for torch's emulation
    with tempfile.TemporaryDirectory() as scratch:
        data, model, path = (Path(scratch, name) for name in ("data", "model", "job.yaml"))
        data.mkdir()
        write_chats(data, options.file)
        write_model(model, options.family, options.width, min(data.iterdir()).read_text())
        job = {"model": str(model), "from_scratch": True, "data": {"path": str(data), "max_length": LENGTH}}
        job |= {"batch_size": BATCH_SIZE, "engine": {"precision": options.precision, "device": "cpu"}}
        path.write_text(json.dumps(job))
        speeds = on_ranks(2, measure, str(path), options.rounds)[0]
    packed = statistics.harmonic_mean(speeds.pop("packed"))
    print(f"{options.family}, packed: {packed:,.0f} tokens/s")
    for name, found in speeds.items():
        ratio = packed / statistics.harmonic_mean(found)
        verdict = "met" if ratio >= TARGET else "MISSED"
        print(f"  {ratio:.2f}x the job {name} ({packed / ratio:,.0f} tokens/s), target {TARGET:g}x {verdict}")


if __name__ == "__main__":
    main()
