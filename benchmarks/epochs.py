"""An epoch of `phalanx train` against TRL's SFTTrainer or DPOTrainer, on two CPU ranks in bf16.

Usage: python benchmarks/epochs.py sft|dpo [--alpaca FILE] [--samples N] [--rounds N] [--small] [--only SETTING...]

The time is that of all steps, and of DPO's reference log-probabilities, without loading, tokenizing and compiling.
Both keep fp32 master weights and use AdamW. Each run has new processes, so that its memory is its own. The data is
generated, unless `--alpaca` names a JSON file of instructions and outputs for SFT.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from jobs import WORDS
from ranks import resident_mib, restart_peak
from steps import set_up

MODEL, MAX_LENGTH, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 768, 1e-6
TARGETS = {"sft": 2.5, "dpo": 1.7}
SAMPLES_A_STEP = {"sft": 8, "dpo": 4}  # about as many as two packed sequences hold
OURS = "phalanx train"
_SINGLE = {"per_device_train_batch_size": 1, "gradient_checkpointing": False}  # one at a time has the least padding
_PRECOMPUTED, _PACKED = _SINGLE | {"precompute_ref_log_probs": True}, _SINGLE | {"packing": True}
TRL_SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "sft": {
        "packed": _PACKED,
        "single": _SINGLE,
        "batched": _SINGLE | {"per_device_train_batch_size": 4, "train_sampling_strategy": "group_by_length"},
        "compiled": _PACKED | {"num_train_epochs": 2},  # the first compiles the blocks, and is not timed
    },
    "dpo": {
        "precomputed": _PRECOMPUTED,
        "batched": _PRECOMPUTED | {"per_device_train_batch_size": 2},
        "second-model": _SINGLE,
        "checkpointing": _PRECOMPUTED | {"gradient_checkpointing": True},
    },
}


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    steps: int


def samples_for(task: str, count: int, alpaca: Path | None) -> list[dict[str, Any]]:
    """As in LLaMA-Factory's dpo_en_demo.json, a prompt is about 28% of its pair, and padding a pair adds about 11%."""
    draw = random.Random(0)

    def message(role: str, text: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text}]

    def words(role: str, least: int, most: int) -> list[dict[str, str]]:
        return message(role, " ".join(draw.choices(WORDS, k=draw.randint(least, most))))

    if task == "dpo":
        answers = [{side: words("assistant", 40, 260) for side in ("chosen", "rejected")} for _ in range(count)]
        return [{"prompt": words("user", 20, 300), **each} for each in answers]
    if alpaca is None:
        return [{"prompt": words("user", 10, 60), "completion": words("assistant", 20, 200)} for _ in range(count)]
    return [
        {
            "prompt": message("user", f"{row['instruction']}\n{row.get('input', '')}".strip()),
            "completion": message("assistant", row["output"]),
        }
        for row in json.loads(alpaca.read_bytes())[:count]
    ]


def write_small_model(folder: Path) -> str:
    """Saves a Llama of 4M weights, of which the head has about the share that SmolLM2's has."""
    import tokenizers
    import torch
    import transformers

    words = ["<end>", "user", "assistant", *WORDS]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<end>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    template += "{% if add_generation_prompt %}assistant {% endif %}"
    special = {"eos_token": "<end>", "pad_token": "<end>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=3072, num_hidden_layers=4, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def ours(model: str, data: Path, precision: str, folder: Path) -> tuple[float, int]:
    """The job's own preparation, scoring and loop. Only its checkpoints and its guard are left out."""
    from phalanx.finetune.config import JobConfig
    from phalanx.finetune.data.batches import Batches
    from phalanx.finetune.job_group import JobGroup
    from phalanx.finetune.output.folder import OutputFolder
    from phalanx.finetune.output.history import new_history
    from phalanx.finetune.preparation import prepare, read_inputs
    from phalanx.finetune.scoring import prepare_scores
    from phalanx.finetune.steps import take_steps

    job = JobConfig.from_mapping(
        {
            "model": model,
            "data": {"path": str(data), "max_length": MAX_LENGTH},
            "batch_size": 2,
            "optimizer": {"lr": LR},
            "output_dir": str(folder),
            "engine": {"precision": precision, "device": "cpu"},
        }
    )
    group = JobGroup()
    run = prepare(read_inputs(job, group), group)
    restart_peak()
    start = time.perf_counter()
    prepare_scores(run, OutputFolder(job.output_dir), group)
    with run.loss_fn.installed():
        steps = list(take_steps(run, new_history(run, group.size), Batches(run), group, bool))
    return time.perf_counter() - start, len(steps)


def theirs(task: str, setting: str, model: str, data: Path, precision: str, folder: Path) -> tuple[float, int]:
    import datasets
    import transformers
    import trl
    from contenders import widen_bf16

    widen_bf16()
    spans: list[float] = []

    class Timer(transformers.TrainerCallback):
        def on_epoch_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            if round(state.epoch or 0) == args.num_train_epochs - 1:
                restart_peak()
                spans.append(-time.perf_counter())

        def on_train_end(self, *_: Any, **__: Any) -> None:
            spans.append(time.perf_counter())

    class DPOTrainer(trl.DPOTrainer):
        def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
            start, dataset = time.perf_counter(), super()._precompute_ref_logps(*args, **kwargs)
            spans.append(time.perf_counter() - start)
            return dataset

    options = {"num_train_epochs": 1} | TRL_SETTINGS[task][setting]
    batches = 1 if options.get("packing") else SAMPLES_A_STEP[task] // 2 // options["per_device_train_batch_size"]
    arguments = (trl.DPOConfig if task == "dpo" else trl.SFTConfig)(
        output_dir=str(folder),
        use_cpu=True,
        bf16=precision == "bf16",
        max_length=MAX_LENGTH,
        learning_rate=LR,
        gradient_accumulation_steps=batches,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to=[],
        **options,
    )
    rows = datasets.Dataset.from_json(str(data), cache_dir=str(folder / "cache"))
    kind = DPOTrainer if task == "dpo" else trl.SFTTrainer
    trainer = kind(model, args=arguments, train_dataset=rows, callbacks=[Timer()])
    assert arguments.world_size == 2
    for block in trainer.model.model.layers if setting == "compiled" else ():
        block.compile(dynamic=True)
    trainer.train()
    return sum(spans), trainer.state.global_step // options["num_train_epochs"]


def serve(rank: int, contender: str, folder: Path, *workload: Any) -> None:
    import torch
    import torch.distributed as dist

    for stream in (1, 2):
        os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # accelerate asks for one, although the ranks meet in a file
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    imports = resident_mib()
    task, model, data, precision = workload
    if contender == OURS:
        seconds, steps = ours(model, data, precision, folder)
    else:
        seconds, steps = theirs(task, contender, model, data, precision, folder)
    (folder / f"{rank}.json").write_text(json.dumps([seconds, resident_mib("VmHWM") - imports, steps]))
    dist.barrier()


def measure(contender: str, *workload: Any) -> Run:
    """Returns the most that either rank took."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, context = Path(scratch), multiprocessing.get_context("forkserver")
        ranks = [context.Process(target=serve, args=(rank, contender, folder, *workload)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        if any(rank.exitcode for rank in ranks):
            sys.exit("\n".join(log.read_text() for log in folder.glob("*.log")))
        return Run(*map(max, *(json.loads(path.read_text()) for path in folder.glob("?.json"))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=TARGETS)
    parser.add_argument("--alpaca", type=Path)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--small", action="store_true", help="a model that is quick even where torch emulates bf16")
    parser.add_argument("--only", nargs="+", help="only these of TRL's settings")
    chosen = parser.parse_args()
    settings, target = chosen.only or list(TRL_SETTINGS[chosen.task]), TARGETS[chosen.task]
    set_up(in_bf16=chosen.precision == "bf16" and not chosen.small)
    os.environ |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "HF_HUB_DISABLE_TELEMETRY": "1"}
    multiprocessing.set_forkserver_preload([f"trl.trainer.{chosen.task}_trainer", "phalanx.finetune.training"])
    runs: dict[str, list[Run]] = {name: [] for name in (OURS, *settings)}
    with tempfile.TemporaryDirectory() as scratch:
        data, samples = Path(scratch, "samples.jsonl"), samples_for(chosen.task, chosen.samples, chosen.alpaca)
        data.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
        model = write_small_model(Path(scratch, "model")) if chosen.small else MODEL
        for _ in range(chosen.rounds):
            for name, done in runs.items():
                done.append(run := measure(name, chosen.task, model, data, chosen.precision))
                print(f"  {name:<16}{run.seconds:7.1f} s for {run.steps} steps, {run.peak_mib:.0f} MiB", flush=True)

    leads = {
        name: statistics.median(peer.seconds / own.seconds for own, peer in zip(runs[OURS], runs[name], strict=True))
        for name in settings
    }
    peaks = {name: max(run.peak_mib for run in done) for name, done in runs.items()}
    fastest, leanest = min(leads, key=leads.__getitem__), min(leads, key=peaks.__getitem__)
    speed, memory = leads[fastest], peaks[OURS] / peaks[fastest]
    print(f"{speed:.2f}x the speed of TRL's fastest ({fastest})  target {target}x {_verdict(speed >= target)}")
    print(f"{memory:.2f}x its memory  target 1x {_verdict(memory <= 1)}")
    print(f"{peaks[OURS] / peaks[leanest]:.2f}x the memory of its leanest ({leanest})")


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


if __name__ == "__main__":
    main()
