"""Holds `phalanx plan` to real runs: peak memory within 10%, and a first choice within 10% of the fastest.

    python benchmarks/plans.py [runs] [seventy] [incident] [published] [--device cuda] [--out FILE]

Each run is a `phalanx train` of its own, with the launcher's environment. A job's layouts are the plan's first choice
and others that a user might try. Memory is `peak_memory_bytes` of metrics.jsonl: resident on CPU, allocated on CUDA.
"""

import argparse
import json
import math
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from phalanx.cli.jobs import open_job
from phalanx.finetune.planner.candidate import Layout, find_pins
from phalanx.finetune.planner.estimate import Estimate, Estimator
from phalanx.finetune.planner.formatting import describe_layout
from phalanx.finetune.planner.hardware import GPUS, Cluster, cpu, describe_cluster, find_gpu, in_units
from phalanx.finetune.planner.meta_model import MetaModel, open_config
from phalanx.finetune.planner.search import Search
from phalanx.runtime.device import has_fast_bf16

EXAMPLE = Path(__file__).parents[1] / "examples" / "llama_70b" / "job.yaml"
WORDS, STEPS = 1000, 5


class Case(NamedTuple):
    model: dict[str, Any]  # its config
    length: int
    batch_size: int
    others: list[str]  # layouts besides the first choice
    keys: str = ""
    held_out: bool = False  # not looked at while the planner was written


def decoder(kind: str, width: int, layers: int, inner: int, heads: int, keys: int, words: int, **more: Any) -> dict:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner, "vocab_size": words}
    heads_ = {"num_attention_heads": heads, "num_key_value_heads": keys, "head_dim": width // heads}
    return {"model_type": kind, **sizes, **heads_, "max_position_embeddings": 8192, **more}


def gpt2(width: int, layers: int, heads: int, words: int, length: int = 1024) -> dict[str, Any]:
    sizes = {"n_embd": width, "n_layer": layers, "n_head": heads, "vocab_size": words, "n_positions": length}
    return {"model_type": "gpt2", **sizes}


RECOMPUTED, TIED = "activation_checkpointing=true", {"tie_word_embeddings": True}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
CASES = {
    "cpu": {
        "llama": Case(
            decoder("llama", 512, 8, 1408, 8, 4, 8000),
            256,
            8,
            ["zero.stage=3", "tensor.size=2", "pipeline.size=2", f"zero.stage=2 micro_batch_size=1 {RECOMPUTED}"],
        ),
        "gpt2": Case(gpt2(384, 6, 6, 16000), 512, 4, [f"zero.stage=3 {RECOMPUTED}", "tensor.size=2"]),
        "qwen3": Case(
            decoder("qwen3", 512, 4, 1536, 8, 2, 32000, **TIED),
            1024,
            4,
            ["zero.stage=1 micro_batch_size=1", "pipeline.size=2 pipeline.schedule=1f1b"],
        ),
        "mixtral": Case(
            decoder("mixtral", 384, 4, 1024, 6, 2, 8000, **EXPERTS),
            128,
            8,
            ["zero.stage=3"],
            "engine.precision=fp32",
        ),
        "gemma2": Case(
            decoder("gemma2", 384, 6, 1536, 6, 2, 20000), 384, 4, [f"zero.stage=2 {RECOMPUTED}"], held_out=True
        ),
        "neox": Case(decoder("gpt_neox", 640, 5, 2560, 10, 10, 6000), 192, 6, ["pipeline.size=2"], held_out=True),
    },
    "cuda": {
        "llama": Case(
            decoder("llama", 1024, 12, 2816, 16, 4, 32000),
            2048,
            8,
            [
                f"zero.stage=3 {RECOMPUTED}",
                "zero.stage=1 micro_batch_size=2",
                "zero.offload_optimizer=cpu micro_batch_size=1",
            ],
        ),
        "gpt2": Case(gpt2(768, 12, 12, 50257), 1024, 16, [f"zero.stage=3 micro_batch_size=4 {RECOMPUTED}"]),
        "qwen3": Case(
            decoder("qwen3", 1024, 8, 3072, 16, 8, 151936, **TIED), 4096, 2, [RECOMPUTED], "data.packed=false", True
        ),
        "mixtral": Case(decoder("mixtral", 768, 4, 2048, 12, 4, 32000, **EXPERTS), 1024, 8, ["zero.stage=3"], "", True),
    },
}


def write_job(folder: Path, config: dict[str, Any], **keys: Any) -> str:
    transformers.AutoConfig.for_model(**config, bos_token_id=0, eos_token_id=0).save_pretrained(folder / "model")
    job = {
        "model": str(folder / "model"),
        "data": {"path": str(folder / "samples.jsonl")},
        "from_scratch": True,
        **keys,
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return str(folder / "job.yaml")


def write_data(folder: Path, case: Case, documents: int = 4) -> None:
    """Writes samples that fill each sequence: `documents` of them, or one where they are not packed."""
    words = min(WORDS, case.model.get("vocab_size", WORDS))
    core = Tokenizer(models.WordLevel({f"w{number}": number for number in range(words)}, "w1"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0").save_pretrained(folder / "model")
    rng, pieces = random.Random(0), 1 if "packed=false" in case.keys else documents
    texts = (
        " ".join(f"w{rng.randrange(2, words)}" for _ in range(case.length // pieces - 1))
        for _ in range(pieces * case.batch_size * STEPS)
    )
    (folder / "samples.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def train(job: str, overrides: list[str], ranks: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        launch = ["--nproc", str(ranks)] if ranks > 1 else []
        command = [sys.executable, "-m", "phalanx", "train", job, *launch, *overrides, f"output_dir={out}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        if done.returncode:
            print(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}", file=sys.stderr)
            return {"memory": 1, "seconds": math.inf}  # the other runs still count, and this one is a miss
        lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    return {
        "memory": lines[-1]["peak_memory_bytes"],
        "seconds": statistics.median(x["seconds"] for x in lines[1:] or lines),
    }


def plan_case(folder: Path, case: Case, cluster: Cluster, device: str) -> list[tuple[Estimate, str, list[str]]]:
    """Returns each layout's estimate, with its job and overrides. The first choice comes first."""
    path = write_job(folder, case.model, batch_size=case.batch_size, max_steps=STEPS, engine={"zero": {"stage": 0}})
    write_data(folder, case)
    common = [f"data.max_length={case.length}", f"engine.device={device}", *case.keys.split()]
    job = open_job(path, common).job
    estimator = Estimator(MetaModel(job, open_config(job), has_bf16=cluster.device.has_bf16), cluster.device)
    layouts = [Search(estimator, cluster, {}, case.length).ranked()[0].layout]
    layouts += [Layout.of(open_job(path, [f"engine.{key}" for key in keys.split()]).job.engine) for keys in case.others]
    return [
        (
            estimator.estimate(each, cluster, case.length),
            path,
            common + each.overrides(job.engine, every=False, kept=()),
        )
        for each in dict.fromkeys(layouts)
    ]


def this_machine(device: str, cpu_ranks: int = 2) -> Cluster:
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        return Cluster(find_gpu(gpu.name) or GPUS[0], 1, gpu.total_memory, 1, 64 * 10**9)
    return Cluster(cpu(has_bf16=has_fast_bf16(torch.device("cpu"))), cpu_ranks, 8 * 10**9, cpu_ranks, None)


def runs(device: str, at_once: int, only: list[str]) -> list[dict[str, Any]]:
    cluster, results = this_machine(device), []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(at_once) as pool:
        cases = {label: case for label, case in CASES[device].items() if label in (only or [label])}
        planned = {label: plan_case(Path(scratch, label), case, cluster, device) for label, case in cases.items()}
        started = {label: [pool.submit(train, *each[1:], cluster.ranks) for each in planned[label]] for label in cases}
        for label, case in cases.items():
            print(
                f"{label}, {case.batch_size} sequences of {case.length} tokens{' (held out)' if case.held_out else ''}"
            )
            measured = [run.result() for run in started[label]]
            for (estimate, *_), real in zip(planned[label], measured, strict=True):
                ratio = estimate.total / real["memory"]
                print(
                    f"  {in_units(estimate.total)} for {in_units(real['memory'])} ({ratio:.3f}x),",
                    f"{estimate.seconds:.3f} s for {real['seconds']:.3f} s: {describe_layout(estimate, cluster.ranks)}",
                    flush=True,
                )
                predicted = {**estimate.memory, "memory": estimate.total, "seconds": estimate.seconds}
                layout = estimate.layout._asdict()
                results.append({"case": label, "layout": layout, "predicted": predicted, "measured": real})
            if at_once == 1:
                ratio = measured[0]["seconds"] / min(real["seconds"] for real in measured)
                print(f"  the first choice takes {ratio:.3f}x the fastest's time (target 1.1x)")
    errors = [abs(each["predicted"]["memory"] / each["measured"]["memory"] - 1) for each in results]
    print(f"{sum(error <= 0.1 for error in errors)} of {len(errors)} within 10%; the worst is {max(errors):.1%} off")
    return results


def seventy() -> None:
    """Times `phalanx plan` for a 70B model, imports included."""
    with tempfile.TemporaryDirectory() as scratch:
        write_job(Path(scratch), decoder("llama", 8192, 80, 28672, 64, 8, 128256))
        for devices, keys in ((16, []), (1024, []), (1024, ["batch_size=2048", "data.max_length=8192"])):
            command = [
                "plan",
                str(EXAMPLE),
                f"model={scratch}/model",
                "--devices",
                str(devices),
                "--gpu",
                "h100",
                *keys,
            ]
            started = time.perf_counter()
            text = subprocess.check_output([sys.executable, "-m", "phalanx", *command], text=True)
            first = next(line for line in text.splitlines() if line.startswith("1. "))
            print(f"70B on {devices} {' '.join(keys)}: {time.perf_counter() - started:.1f} s (target 20 s); {first}")


def incident() -> None:
    """Plans BigScience's 52B GPT-2 on 16 nodes of four V100s, with ZeRO-3 offloaded to the CPU."""
    cluster = describe_cluster(64, "v100-32", "32GiB", 4, "187GiB")
    keys = "precision=fp16 zero.stage=3 zero.replicas=1 zero.offload_optimizer=cpu zero.offload_params=cpu "
    keys += f"tensor.size=1 pipeline.size=1 {RECOMPUTED} activation_offload=false"
    with tempfile.TemporaryDirectory() as scratch:
        path = write_job(Path(scratch), gpt2(8192, 64, 32, 50257))
        for size in (32, 16, 8):
            overrides = [f"engine.{key}" for key in (*keys.split(), f"micro_batch_size={size}")]
            opened = open_job(path, [*overrides, f"batch_size={64 * size}", "data.max_length=1024"])
            estimator = Estimator(MetaModel(opened.job, open_config(opened.job), has_bf16=False), cluster.device)
            found = Search(estimator, cluster, find_pins(opened.job.engine, opened.pinned), 1024).leanest()
            kinds = ", ".join(f"{kind} {in_units(part)}" for kind, part in found.memory.items() if part)
            verdict = "fits" if found.fits(cluster) else "does not fit"
            print(
                f"micro-batch {size} {verdict}: {in_units(found.total)} of {in_units(cluster.usable)} a GPU "
                f"({kinds}), {in_units(4 * found.host)} a node, {found.seconds:.0f} s a step"
            )


def published() -> None:
    """Plans Llama-8B at the lengths of DeepSpeed's tutorial, on nodes like its own, and Qwen3-30B-A3B."""
    llama = decoder("llama", 4096, 32, 14336, 32, 8, 128256, max_position_embeddings=2**22)
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "head_dim": 128}
    qwen = decoder("qwen3_moe", 2048, 48, 6144, 32, 4, 151936, **experts, max_position_embeddings=2**18)
    cases = [("Llama-8B", llama, 1, 1, 500_000), ("Llama-8B", llama, 8, 1, 3_700_000)]
    cases += [("Qwen3-30B-A3B", qwen, 8, 8, 4096), ("Qwen3-30B-A3B", qwen, 8, 1, 131072)]
    for name, config, devices, batch_size, length in cases:
        cluster, started = describe_cluster(devices, "h100", None, None, "1.9TB"), time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            job = open_job(write_job(Path(scratch), config, batch_size=batch_size), [f"data.max_length={length}"]).job
            estimator = Estimator(MetaModel(job, open_config(job), has_bf16=True), cluster.device)
            search = Search(estimator, cluster, {}, length)
            best = next(iter(search.ranked()), None) or search.leanest()
        print(
            f"{name}, {batch_size} x {length:,} tokens on {devices} H100: {describe_layout(best, devices)}\n"
            f"  by estimate it {'fits' if best.fits(cluster) else 'does not fit'}: {in_units(best.total)} a GPU "
            f"({in_units(best.memory['activations'])} of activations), {in_units(devices * best.host)} a node, "
            f"{best.seconds:.3g} s a step; planned in {time.perf_counter() - started:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="runs, seventy, incident, published; by default all, on CUDA runs")
    parser.add_argument("--device", choices=list(CASES), default="cpu")
    parser.add_argument("--case", action="append", default=[], help="only this job")
    parser.add_argument("--at-once", type=int, help="runs side by side, which spoils their times; 4 on CUDA, else 1")
    parser.add_argument("--out", type=Path, help="a JSON file for the predicted and measured figures")
    options = parser.parse_args()
    parts = options.parts or (["runs", "seventy", "incident", "published"] if options.device == "cpu" else ["runs"])
    transformers.logging.set_verbosity_error()
    if "runs" in parts:
        figures = runs(options.device, options.at_once or (4 if options.device == "cuda" else 1), options.case)
        if options.out:
            options.out.write_text(json.dumps(figures, indent=1))
    for part in (part for part in (seventy, incident, published) if part.__name__ in parts):
        part()
