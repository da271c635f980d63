"""Tokens on disk: the order that checkpoints rely on, bounded memory, one tokenization a node, and a full disk."""

import json
import os
import random
import signal
import tempfile
import tracemalloc
import zlib
from functools import partial

import numpy as np
import pytest
import torch.distributed as dist
from finetune import tiny
from finetune.jobs import SmallDisk, finish, results, run, use_temporary
from finetune.test_data_files import corpus, new_store, write
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx.finetune.data import examples, json_values, sharing
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.corpus import open_corpus, write_corpus
from phalanx.finetune.data.packing import leave_unpacked, pack
from phalanx.finetune.data.rows import read_rows
from phalanx.finetune.data.store import TokenStore
from phalanx.finetune.data.tokens import Example


@pytest.mark.parametrize(
    ("kind", "length", "seed", "keys", "expected"),
    [
        ("chat", 64, 0, {}, (258455330, 495, 28731260)),
        ("chat", 40, 7, {"validation": 0.1, "train_on_prompt": True}, (4050892753, 555, 3931746103)),
        ("chat", 128, 1, {"shuffle": False, "validation": 9}, (3504621965, 358, 3474617244)),
        ("text", 32, 3, {"validation": 0.3}, (1563554247, 454, 2852461013)),
    ],
)
def test_the_order_packing_and_fingerprint_are_those_in_existing_checkpoints(
    tmp_path, kind, length, seed, keys, expected
):
    """The values are from commit e86f471, which held its tokens in lists. A job resumes only while they stand."""
    rows = [
        {"text": " ".join([a, b] * (n % 7))}
        if kind == "text"
        else {"messages": tiny.conversation(*[a * (n % 5), b] * (1 + n % 3))}
        for n, (a, b) in enumerate(tiny.exchanges(700))
    ]
    data, store = DataConfig(path=tiny.write_lines(tmp_path / "a.jsonl", rows), max_length=length, **keys), new_store()
    reader = examples.ExampleReader(data, tiny.tokenizer(), length)
    found = open_corpus(store, write_corpus(store, [read_rows(data, "train")], data, reader, seed))
    packed = [
        [[example.ids.tolist() for example in row] for row in pack(part, length, not data.shuffle)]
        for part in (found.train, found.validation)
    ]
    assert (found.contents.fingerprint, len(packed[0]), zlib.crc32(json.dumps(packed).encode())) == expected


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(2, 12), max_size=60), st.booleans())
def test_packing_takes_the_fullest_sequence_and_then_the_oldest(lengths, keep_order):
    expected = []
    for number, size in enumerate(lengths):
        used = {sum(lengths[n] for n in row): row for row in reversed(expected[-1:] if keep_order else expected)}
        if fitting := [total for total in used if total + size <= 12]:
            used[max(fitting)].append(number)
        else:
            expected.append([number])
    examples = [Example(np.full(size, number), np.ones(size, bool)) for number, size in enumerate(lengths)]
    for rows, wanted in [
        (pack(tiny.Examples(examples), 12, keep_order), expected),
        (leave_unpacked(examples), [[number] for number in range(len(lengths))]),
    ]:
        for part in (slice(None), slice(2, 5), slice(-1, None)):
            assert [[example.ids[0] for example in row] for row in rows[part]] == wanted[part]


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text('a"\\\n]},é😀', max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(VALUES, max_size=5), st.integers(1, 20), st.sampled_from([None, 1]), st.booleans())
def test_a_json_list_is_read_alike_wherever_its_chunks_end(values, chunk, indent, ascii_only):
    text = json.dumps([{"text": "a", "more": value} for value in values], indent=indent, ensure_ascii=ascii_only)
    with (
        tempfile.NamedTemporaryFile("w", suffix=".json", encoding="utf-8") as file,
        pytest.MonkeyPatch.context() as patch,
    ):
        print(text, file=file, flush=True)
        patch.setattr(json_values, "CHUNK", chunk)
        found = list(read_rows(DataConfig(path=file.name), "train"))
    assert [row for _, row in found] == json_values.parse_json(text)
    lines = [n for n, line in enumerate(text.split("\n"), 1) if line == " {"] if indent else [1] * len(values)
    assert [place.split(", ")[-1] for place, _ in found] == [f"row {n} (line {at})" for n, at in enumerate(lines, 1)]


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv", ".parquet"])
def test_no_reader_holds_the_text(tmp_path, suffix):
    path = write(tmp_path / f"a{suffix}", [{"text": f"{n} {'red ' * 500}"} for n in range(10_000)])
    tracemalloc.start()
    try:
        characters = sum(len(row["text"]) for _, row in read_rows(DataConfig(path=str(path)), "train"))
        assert characters > 20e6 and tracemalloc.get_traced_memory()[1] < 6e6
    finally:
        tracemalloc.stop()


def test_tokens_take_no_memory_once_they_are_stored(tmp_path):
    data = DataConfig(path=str(write(tmp_path / "a.jsonl", [{"text": "0123456789" * 50}] * 1000)))
    store, tokenizer = new_store(), tiny.tokenizer()
    corpus(write(tmp_path / "imports.jsonl", [{"text": "ab"}]))
    tracemalloc.start()
    try:
        reader = examples.ExampleReader(data, tokenizer, 512)
        found = open_corpus(store, write_corpus(store, [read_rows(data, "train")], data, reader, 0))
        rows = pack(found.train, 512, keep_order=False)
        tokens = sum(len(example) for row in rows for example in row)
        assert tokens == 501_000 and tracemalloc.get_traced_memory()[0] < tokens
    finally:
        tracemalloc.stop()


def note_writers(folder, ranks_per_node):
    usual = examples.ExampleReader.fit
    examples.ExampleReader.fit = lambda *arguments: (folder / f"read-{dist.get_rank()}").touch() or usual(*arguments)
    sharing.node_identity = lambda: str(dist.get_rank() // ranks_per_node)


def test_one_rank_of_each_node_tokenizes(tmp_path):
    job = tiny.write_job(tmp_path, rows=30, max_steps=3, data={"validation": 4})
    run(job, ranks=3, first=[partial(note_writers, tmp_path, 2)])
    assert sorted(path.name for path in tmp_path.glob("read-*")) == ["read-0", "read-2"]
    finish(3, [job, f"output_dir={tmp_path}/one-node"])
    assert results(tmp_path / "out") == results(tmp_path / "one-node")


def die_after_storing():
    usual = TokenStore.add_index
    TokenStore.add_index = lambda *arguments: usual(*arguments) and signal.raise_signal(signal.SIGKILL)


def test_a_kill_leaves_no_tokens_behind(tmp_path):
    (folder := tmp_path / "tmp").mkdir()
    first = [partial(use_temporary, folder), die_after_storing]
    run(tiny.write_job(tmp_path), ranks=1, first=first, code=-signal.SIGKILL)
    assert list(folder.glob("phalanx-tokens*")) == []


def test_a_temporary_folder_that_is_full_or_cannot_be_written_is_named(tmp_path):
    words = random.Random(0)
    rows = [{"text": " ".join(words.choices(tiny.WORDS, k=200))} for _ in range(300)]
    job = tiny.write_job(tmp_path, data={"path": tiny.write_lines(tmp_path / "texts.jsonl", rows)})
    err = run(job, first=[partial(use_temporary, tmp_path / "job.yaml")], code=2).err
    assert f"phalanx: the data's tokens cannot be kept in {tmp_path}/job.yaml: Not a directory" in err
    with SmallDisk(tmp_path / "disk", "128k") as disk:
        if not disk.is_mounted:
            pytest.skip("mounting a tmpfs in a namespace is not permitted here")
        err = run(job, first=[disk.enter, partial(use_temporary, tmp_path / "disk")], code=2).err
        assert f"cannot be kept in {tmp_path}/disk: No space left on device; set TMPDIR" in err
        assert err.count("phalanx: ") == 1 and not any(
            name.startswith("phalanx-tokens") for name in os.listdir(disk.outside)
        )
