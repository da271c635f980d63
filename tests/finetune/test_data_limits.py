"""Input at the edge of what is sane is read in bounded memory, or refused at a limit that the message states."""

import gzip
import itertools
import json
import tracemalloc

import pytest
from finetune import tiny
from finetune.test_data_files import answers, corpus, write
from finetune.test_tool_calls import TEMPLATE, openai

from phalanx import DataError
from phalanx.finetune.data import limits
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.rows import read_rows


def endless(path, start, unit):
    """About 10 GB, once it is decompressed."""
    path.write_bytes(gzip.compress(start) + gzip.compress(unit * (10**6 // len(unit))) * 10**4)
    return path


def refusal(path):
    tracemalloc.start()
    try:
        with pytest.raises(DataError) as caught:
            list(itertools.islice(read_rows(DataConfig(path=str(path)), "train"), 10))
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
    return str(caught.value)


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 10**6)
    monkeypatch.setattr(limits, "MAX_BLANKS", 1000)


@pytest.mark.parametrize(
    ("suffix", "start", "unit"),
    [
        (".jsonl", b'{"text": "', b"a"),
        (".json", b'[{"text": "', b"a"),
        (".json", b'{"data": [', b'{"text": "a"},\n'),
        (".txt", b"", b"a"),
        (".txt", b"", b"the red stone sits under the river, and\nthen it runs. It is blue, and green, so\n"),
        (".csv", b"text\n", b"a"),
        (".csv", b'text\n"', b"a red stone sits under the river\n"),
    ],
)
def test_an_endless_sample_is_refused(tmp_path, low_limits, suffix, start, unit):
    said = refusal(path := endless(tmp_path / f"a{suffix}.gz", start, unit))
    assert said.startswith(f"{path}, ") and "the limit of 32,000,000 characters" in said


@pytest.mark.parametrize(
    ("suffix", "unit"),
    [*((suffix, b"\n") for suffix in (".jsonl", ".json", ".txt", ".csv")), (".csv", b",,\n"), (".jsonl", b"{}\n")],
)
def test_endless_blank_lines_are_refused(tmp_path, low_limits, suffix, unit):
    assert "are blank; remove them" in refusal(endless(tmp_path / f"a{suffix}.gz", b"", unit))


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".parquet"])
def test_a_sample_just_within_the_limit_is_read(tmp_path, low_limits, suffix):
    path = write(tmp_path / f"a{suffix}", [{"text": "a" * (10**6 - 50)}] * 3)
    assert len(list(read_rows(DataConfig(path=str(path)), "train"))) == 3
    for size in (10**6 + 50, 5 * 10**6):
        assert "the limit of" in refusal(write(path, [{"text": "a" * size}]))


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
@pytest.mark.parametrize("is_text", [False, True])
def test_deep_arguments_are_trained_or_refused_at_the_stated_depth(tmp_path, suffix, is_text):
    def read(depth):
        nested = '{"a": ' * depth + "1" + "}" * depth
        row = json.dumps(openai(lambda _: "HERE")).replace('"HERE"', json.dumps(nested) if is_text else nested)
        (path := tmp_path / f"a{suffix}").write_text(row)
        return nested, corpus(path, 10**5, TEMPLATE)

    nested, found = read(120)
    assert nested in answers(found.train)[0]
    for depth in (130, 900, 10**5):
        with pytest.raises(DataError, match=r"line 1: .*the limit of 128 levels"):
            read(depth)


def test_a_prompt_of_brackets_is_text(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "[" * 200 + "]" * 200, "completion": "blue"}])
    assert answers(corpus(path).train) == ["blue<|close|>"]


def test_the_messages_of_a_sample_and_the_calls_of_an_answer_are_limited(tmp_path):
    with pytest.raises(DataError, match=r"line 1: .*the limit of 100,000"):
        corpus(write(tmp_path / "a.jsonl", [{"messages": tiny.conversation("a", "b") * 50_001}]))
    row = openai()
    row["messages"][1]["tool_calls"] *= 501
    with pytest.raises(DataError, match="message 2 has more tool calls than the limit of 1,000"):
        corpus(write(tmp_path / "a.jsonl", [row]))


def test_a_long_run_of_spaces_takes_linear_time(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": tiny.conversation("a" + " " * 200_000 + "a", "blue")}])
    assert answers(corpus(path, 10**6, train_on_prompt=True).train)[0].endswith("blue<|close|>")
