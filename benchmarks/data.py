"""Peak memory and rows a second of `phalanx train` on generated data of two sizes, ten times apart.

Usage: python benchmarks/data.py [--rows 20000] [--types jsonl json csv parquet] [--text]
       python benchmarks/data.py --limit 1000
       python benchmarks/data.py --tokenizing [--rows 20000]

Each job tokenizes, shuffles and packs all rows, takes three steps of a tiny model, and exports. The time of a job of
100 rows is taken off the rate. --limit gives the job that many MB of memory (RLIMIT_DATA), and one JSON list of texts
that is a quarter larger; it needs three times the limit in the temporary folder.

--tokenizing times only the way from a file of chats to shuffled tokens: in one process, on all cores and from the
cache. The peer is `datasets.map` over `apply_chat_template` on all cores, with the masks of a template's markers.
"""

import argparse
import csv
import itertools
import json
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
# A child's peak memory starts from its parent's, so a small process stands between.
MEASURE = """
import resource, subprocess, sys
if limit := int(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
subprocess.run([sys.executable, "-m", "phalanx", "train", *sys.argv[2:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
chance = random.Random(0)
WORDS = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 8))) for _ in range(1000)]
PHRASES = [" ".join(chance.choices(WORDS, k=10)) for _ in range(10_000)]


def save_model(folder: Path) -> None:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": alphabet, "show_progress": False}
    core.train_from_iterator(PHRASES, trainers.BpeTrainer(vocab_size=4096, **options))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaConfig(vocab_size=4096, **sizes).save_pretrained(folder)


def made_rows(as_text: bool) -> Iterator[dict[str, str]]:
    """About 1 KB each, or 2 KB as text."""

    def prose(most: int) -> str:
        return " ".join(chance.choices(PHRASES, k=chance.randint(1, most)))

    while True:
        yield {"text": prose(66)} if as_text else {"prompt": prose(8), "completion": prose(24)}


def write(path: Path, rows: Iterator[dict[str, str]]) -> Path:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return path
    with path.open("w", newline="") as file:
        for number, row in enumerate(rows):
            if path.suffix == ".csv":
                csv.writer(file).writerows([row, row.values()][bool(number) :])
            else:
                file.write(json.dumps(row) + "\n" if path.suffix == ".jsonl" else "[,"[bool(number)] + json.dumps(row))
        file.write("]" * (path.suffix == ".json"))
    return path


def train(data: Path, *options: str, limit: int = 0) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MB."""
    with tempfile.TemporaryDirectory() as output:
        job: dict[str, Any] = {"model": str(data.parent / "model"), "from_scratch": True}
        job["data"] = {"path": str(data), "max_length": 512}
        job |= {"max_steps": 3, "batch_size": 2, "output_dir": output, "engine": {"device": "cpu"}}
        (path := data.parent / "job.yaml").write_text(json.dumps(job))
        start = time.perf_counter()
        command = [sys.executable, "-c", MEASURE, str(limit), str(path), *options]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - start, int(printed.split()[-1]) / 1e6


def compare_tokenizing(folder: Path, rows: int) -> None:
    import datasets

    from phalanx.finetune.config import JobConfig
    from phalanx.finetune.data.examples import ExampleReader
    from phalanx.finetune.data.loading import fetch_sources, load_corpus
    from phalanx.finetune.data.workers import default_workers
    from phalanx.finetune.job_group import JobGroup

    path = write(folder / "rows.jsonl", itertools.islice(made_rows(False), rows))
    tokenizer, group, cores = (
        transformers.AutoTokenizer.from_pretrained(folder / "model"),
        JobGroup(),
        default_workers(),
    )
    marked = TEMPLATE.replace(
        "{{ m.content }}</s>",
        "{% if m.role == 'user' %}{{ m.content }}</s>{% else %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
        "{% endif %}",
    )

    def ours(**keys: Any) -> int:
        job = JobConfig(model=str(folder / "model"), data={"path": str(path), **keys}, output_dir=str(folder / "out"))
        build = partial(ExampleReader, tokenizer=tokenizer, max_length=8192)
        return len(load_corpus(job, fetch_sources(job.data, group), build, group, owns_output=True).train)

    def encode(batch: dict[str, list[str]]) -> dict[str, Any]:
        chats = [
            [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
            for prompt, completion in zip(batch["prompt"], batch["completion"], strict=True)
        ]
        options = {"return_assistant_tokens_mask": True, "tokenizer_kwargs": {"return_attention_mask": False}}
        return dict(tokenizer.apply_chat_template(chats, chat_template=marked, **options))

    def peer() -> int:
        data = datasets.Dataset.from_json(str(path), cache_dir=str(folder / "datasets"))
        return len(data.map(encode, batched=True, num_proc=cores, remove_columns=data.column_names).shuffle(0))

    datasets.disable_progress_bars()
    contenders = {
        f"datasets.map, {cores} processes": peer,
        "Phalanx, 1 process": partial(ours, num_proc=1, cache=False),
        f"Phalanx, {cores} processes": ours,
        "Phalanx, from its cache": ours,
    }
    for name, contender in contenders.items():
        start = time.perf_counter()
        count = contender()
        print(f"{name:<28} {count / (time.perf_counter() - start):9,.0f} rows/s", flush=True)
    group.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--types", nargs="+", default=["jsonl", "json", "csv", "parquet"])
    parser.add_argument("--text", action="store_true")
    parser.add_argument("--limit", type=int, metavar="MB")
    parser.add_argument("--tokenizing", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        save_model((folder := Path(name)) / "model")
        if given.tokenizing:
            compare_tokenizing(folder, given.rows)
            return
        if given.limit:
            data = write(folder / "rows.json", itertools.islice(made_rows(True), rows := given.limit * 615))
            for label, options in [("preview", ["--preview"]), ("job", [])]:
                seconds, peak = train(data, *options, limit=given.limit * 10**6)
                print(
                    f"{label}: {rows:,} rows, {data.stat().st_size / 1e6:,.0f} MB, limit {given.limit:,} MB: "
                    f"{seconds:.1f} s, peak {peak:.0f} MB resident",
                    flush=True,
                )
            return
        start_up, peak = train(write(folder / "few.jsonl", itertools.islice(made_rows(given.text), 100)))
        print(f"100 rows: {start_up:.1f} s, peak {peak:.0f} MB", flush=True)
        for kind, rows in itertools.product(given.types, [given.rows, 10 * given.rows]):
            data = write(folder / f"rows.{kind}", itertools.islice(made_rows(given.text), rows))
            seconds, peak = train(data)
            print(
                f"{kind:<8} {rows:>10,} rows {data.stat().st_size / 1e6:7,.0f} MB on disk {seconds:7.1f} s "
                f"{rows / (seconds - start_up):7,.0f} rows/s  peak {peak:.0f} MB",
                flush=True,
            )
            data.unlink()


if __name__ == "__main__":
    main()
