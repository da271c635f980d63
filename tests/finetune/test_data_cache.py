"""Tokenizing in several processes, and once: the cache is never stale, and survives kills and damage."""

import multiprocessing
import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest
from finetune import tiny
from finetune.jobs import Running, before_call, results, run
from finetune.test_data_files import new_store, write
from finetune.test_data_reasoning import DROPS, chat

from phalanx import DataError
from phalanx.finetune.data import cache, examples, workers
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.corpus import open_corpus, write_corpus
from phalanx.finetune.data.examples import ExampleReader
from phalanx.finetune.data.sources import open_sources
from support.ranks import run_ranks

ROWS = [{"messages": tiny.conversation(*pair)} for pair in tiny.exchanges(20)]


def treat_data_as_large():
    cache.SMALLEST, workers._SERIAL_SIZE, examples._BATCH_SAMPLES = 0, 1, 3


class Cached:
    """Reads data through a cache, and notes whether it had to tokenize."""

    def __init__(self, folder):
        self.folder, self.path, self.said = folder / "tokens", write(folder / "a.jsonl", ROWS), []

    def __call__(self, tokenizer=None, seed=0, kind=ExampleReader, during=lambda: None, **keys):
        data, store, self.tokenized = DataConfig(path=str(self.path), **keys), new_store(), False
        [source], reader = open_sources(data, None), kind(data, tokenizer or tiny.tokenizer(), 512)

        def tokenize(store):
            self.tokenized, contents = True, write_corpus(store, source.splits, data, reader, seed)
            during()
            return contents

        copy = cache.TokenCache(self.folder, self.said.append, may_write=True, is_own=True)
        corpus = open_corpus(store, copy.fill(store, tokenize, [source], reader, seed))
        return corpus.contents.fingerprint, [(each.ids.tolist(), each.trained.tolist()) for each in corpus.train]


@pytest.fixture
def cached(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SMALLEST", 0)
    return Cached(tmp_path)


def edit_in_place(path):
    """Keeps the file's size and its time of modification."""
    status = path.stat()
    path.write_text(path.read_text().replace("red", "der"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_second_start_reads_the_same_tokens_even_from_a_new_copy_of_the_data(cached):
    first = cached()
    cached.path.unlink()
    write(cached.path, ROWS)
    assert cached(num_proc=1, packed=False) == first and not cached.tokenized and not cached.said


@pytest.mark.parametrize("split", ["train", "train[:15]"])
def test_nothing_that_changes_the_tokens_finds_the_old_ones(cached, split):
    with_token = tiny.tokenizer()
    with_token.add_tokens(["ed"])
    changes = [
        {"seed": 1},
        {"system": "a"},
        {"train_on_prompt": True},
        {"validation": 2},
        {"tokenizer": tiny.tokenizer(tiny.CHATML.replace("\n", ":\n"))},
        {"tokenizer": with_token},
    ]
    first = cached(split=split)
    for change in changes:
        assert cached(split=split, **change) != first and cached(split=split) == first
    edit_in_place(cached.path)
    assert cached(split=split) != first and len(list(cached.folder.iterdir())) == 1


def test_data_that_changes_while_it_is_read_is_not_kept(cached):
    cached(during=partial(edit_in_place, cached.path))
    assert not cached.folder.exists()


def test_a_reader_may_refuse_the_cache_or_what_it_holds(cached):
    class Uncached(ExampleReader):
        def cache_key(self):
            return None

    class Outdated(ExampleReader):
        def is_current(self, examples):
            return False

    for kind in (Uncached, Outdated):
        assert cached(kind=kind) == cached(kind=kind) and cached.tokenized


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-9], lambda data: data[:900] + b"?" + data[901:], bytes.upper]
)
def test_a_damaged_copy_is_reported_and_made_again(cached, damage):
    first, [path] = cached(), cached.folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cached() == first and cached.tokenized and "it is damaged" in cached.said[0]
    assert cached() == first and not cached.tokenized


def test_a_folder_that_cannot_be_written_only_warns(cached):
    cached.folder.touch()
    assert cached()[1] and "a resumed job will tokenize again" in cached.said[0]


def encode_with(count, rows):
    treat_data_as_large()

    class Reader(ExampleReader):
        def draft(self, cells):
            if cells["system"] == "die":
                signal.raise_signal(signal.SIGKILL)
            return super().draft(cells)._replace(unused=frozenset([f"pid {os.getpid()}"]))

    reader = Reader(DataConfig(path="a", max_length=90), tiny.tokenizer(DROPS), 90)
    try:
        samples = list(reader.fit(iter((f"line {n}", row) for n, row in enumerate(rows, 1)), count))
    except DataError as error:
        return str(error), multiprocessing.active_children()
    summary, *remarks = reader.remarks("")
    pieces = [
        (sample.place, piece.ids.tolist(), piece.trained.tolist()) for sample in samples for piece in sample.pieces
    ]
    return (pieces, remarks), summary.count("pid")


def encode_each(*cases):
    return [encode_with(*case) for case in cases]


def test_workers_give_what_one_process_gives_and_the_first_fault():
    rows = [*ROWS, {"messages": chat(4)}, {"messages": chat(1), "weight": 0}] * 3
    faulty = [*rows[:30], {"messages": [{"role": "nobody", "content": "a"}]}, {"messages": chat(1), "weight": 0.5}]
    killing = [*rows, {"messages": chat(1), "system": "die"}]
    [[alone, shared, fault, killed]] = run_ranks(1, encode_each, (1, rows), (3, rows), (3, faulty), (3, killing))
    assert shared[0] == alone[0] and alone[1] == 1 and shared[1] > 1
    assert fault[0].startswith("line 31: message 1: the role") and "lower data.num_proc" in killed[0]
    assert fault[1] == killed[1] == []


def hang_in_workers(folder):
    rank, usual = os.getpid(), ExampleReader.draft

    def draft(self, cells):
        if os.getpid() != rank:
            (folder / f"worker-{os.getpid()}").touch()
            time.sleep(60)
        return usual(self, cells)

    ExampleReader.draft = draft


@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="needs Linux's /proc")
def test_workers_end_with_a_killed_rank(tmp_path):
    def is_running(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    path = tiny.write_job(tmp_path, data={"num_proc": 2})
    with Running(path, ranks=1, first=[treat_data_as_large, partial(hang_in_workers, tmp_path)]) as running:
        assert running.wait_for(lambda: len(list(tmp_path.glob("worker-*"))) == 2)
    deadline = time.monotonic() + 30
    while any(is_running(file.name.removeprefix("worker-")) for file in tmp_path.glob("worker-*")):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def die_while_saving():
    cache.sync = lambda _: signal.raise_signal(signal.SIGKILL)


def refuse_to_tokenize():
    ExampleReader.fit = None


def test_a_job_tokenizes_once_whatever_stops_it(tmp_path):
    path = tiny.write_job(tmp_path, rows=30, max_steps=4, batch_size=2, data={"validation": 4, "num_proc": 2})
    run(path, ranks=1, first=[treat_data_as_large, die_while_saving], code=-signal.SIGKILL)
    stopped = run(path, first=[treat_data_as_large, partial(before_call, "train_step", 2, signal.SIGTERM)], code=75)
    assert [file.suffix for file in (tmp_path / "out/tokens").iterdir()] == [".tokens"]
    resumed = run(path, first=[refuse_to_tokenize])
    assert "the tokens are read from" in resumed.out and "the tokens are read" not in stopped.out
    assert "30 samples of messages data, 4 for validation" in resumed.out and resumed.err == ""
    run(path, f"output_dir={tmp_path}/whole", "data.cache=false")
    assert results(tmp_path / "out") == results(tmp_path / "whole")
