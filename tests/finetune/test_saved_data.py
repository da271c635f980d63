"""Titles, compression, several files, splits, and the keys that reshape a row."""

import bz2
import gzip
import lzma

import datasets
import pyarrow
import pytest
from finetune import tiny
from finetune.jobs import finish
from finetune.test_data_files import FORMATS, PAIRS, answers, corpus, texts, write

from phalanx import DataError

ROWS = [FORMATS["prompt_completion"](*pair) for pair in PAIRS]
COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def numbered(path, numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write(path, [{"prompt": "a", "completion": str(number)} for number in numbers])


def numbers(examples):
    return [int(answer.removesuffix("<|close|>")) for answer in answers(examples)]


@pytest.mark.parametrize(
    ("title", "count"),
    [("Our answers\n", 1), ("\ufeffAnswers; by Ann, 2024,\r\n,\r\n", 1), ('sep=,\n\n"a\nb",\n', 3), ('5" disks\n', 1)],
)
def test_a_title_above_the_header_is_left_out_and_reported(tmp_path, title, count):
    clean = write(tmp_path / "clean.csv", ROWS)
    (path := tmp_path / "a.csv").write_bytes(title.encode() + clean.read_bytes().replace(b"prompt", b"Ask"))
    found = corpus(path, columns={"prompt": "ask"})
    assert found.fingerprint == corpus(clean).fingerprint
    assert found.remarks[1:] == [f"warning: {count} line{'s' * (count > 1)} above the header left out (first: line 1)"]
    path.write_bytes(title.encode() + b"prompt,completion\na,b,c\n")
    with pytest.raises(DataError, match=f"a.csv, row {title.count(chr(10)) + 2}: 3 cells"):
        corpus(path)


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".tsv"])
@pytest.mark.parametrize("compression", COMPRESS)
def test_compressed_files(tmp_path, suffix, compression):
    clean, path = write(tmp_path / f"a{suffix}", ROWS), tmp_path / f"a{suffix}{compression}"
    path.write_bytes(whole := COMPRESS[compression](clean.read_bytes().replace(b"\r", b"").replace(b"\n", b"\r\n")))
    assert corpus(path).fingerprint == corpus(clean).fingerprint
    for damaged in (whole[:-9], clean.read_bytes()):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match=f"^{path}: "):
            corpus(path)


def test_a_text_file_has_a_sample_a_line(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b'\xef\xbb\xbfa "red", stone\r\n\r\n blue')
    assert [tiny.tokenizer().decode(each.ids) for each in corpus(path).train] == ['a "red", stone</s>', " blue</s>"]
    path.write_bytes(b"red\n" * 9000 + "é".encode("latin-1"))
    with pytest.raises(DataError, match=r"a\.txt, line 9001: this is not UTF-8"):
        corpus(path)


@pytest.mark.parametrize("role", ["GPT", "bot", " Model", "ai"])
def test_other_role_names(tmp_path, role):
    row = {"Messages": [{"From": "Human", "Value": "red"}, {"role": role, "content": "blue"}]}
    assert texts(corpus(write(tmp_path / "a.jsonl", [row])).train) == [["user\nred", "assistant\nblue"]]


def test_folders_and_patterns(tmp_path):
    for name, values in {"b.jsonl": [3], "a/latest.jsonl": [1, 2], "test-0.jsonl": [4], ".old/c.jsonl": [5]}.items():
        numbered(tmp_path / name, values)
    (tmp_path / "README.md").write_text("About")
    found = corpus(tmp_path)
    assert numbers(found.train) == [1, 2, 3]
    assert found.remarks[1].startswith("warning: 1 file left out for being named as another split")
    assert numbers(corpus(tmp_path, validation="test").validation) == [4]
    assert numbers(corpus(tmp_path / "*.jsonl").train) == [3, 4]
    assert numbers(corpus(tmp_path / "**/[a-l]*.jsonl").train) == [1, 2, 3]
    (tmp_path / "c.jsonl").write_text("\n{")
    with pytest.raises(DataError, match=f"^{tmp_path}/c.jsonl, line 2: not valid JSON"):
        corpus(tmp_path)
    numbered(tmp_path / "b.csv", [3])
    with pytest.raises(DataError, match=r"b\.csv are of different types"):
        corpus(tmp_path)
    with pytest.raises(DataError, match=r"\*\.tsv: no such file"):
        corpus(tmp_path / "*.tsv")


def test_a_folder_that_datasets_has_saved(tmp_path):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert corpus(tmp_path / "saved").fingerprint == corpus(write(tmp_path / "a.jsonl", ROWS)).fingerprint


def test_slices_are_those_of_datasets(tmp_path):
    path = numbered(tmp_path / "a.jsonl", range(30))
    for split in ["train[:95%]", "train[95%:]", "train[5%:15%]", "train[-10%:]", "train[3:-20]", "train[:99]"]:
        expected = datasets.load_dataset("json", data_files=str(path), split=split, cache_dir=tmp_path / "cache")
        assert numbers(corpus(path, split=split).train) == list(map(int, expected["completion"])), split
    found = corpus(path, split="train[:90%]", validation="train[90%:]")
    assert (numbers(found.train), numbers(found.validation), found.remarks[1:]) == ([*range(27)], [27, 28, 29], [])
    assert "has samples that data.split train trains on" in corpus(path, validation="train[90%:]").remarks[1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"split": "test"}, "there is no split 'test': a file's only split is train"),
        ({"split": "train[50:]"}, r"train\[50:\] holds no rows"),
        ({"validation": "train[50:]"}, "holds no sample to evaluate"),
        ({"subset": "main"}, "data.subset chooses a part of a hub data set"),
        ({"system": "red"}, "data.system is for prompts and conversations"),
        ({"alpaca_prompt": True}, "data.alpaca_prompt is for alpaca data"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(tmp_path, keys, message):
    with pytest.raises(DataError, match=message):
        corpus(write(tmp_path / "a.jsonl", [{"text": "red blue"}]), **keys)


def test_system_replaces_a_samples_own(tmp_path):
    chat = tiny.conversation("red", "blue")
    path = write(tmp_path / "a.jsonl", [{"messages": chat}, {"messages": [{"role": "system", "content": "a"}, *chat]}])
    assert texts(corpus(path, system="the").train) == [["system\nthe", "user\nred", "assistant\nblue"]] * 2


def test_alpacas_own_prompt(tmp_path):
    rows = [{"instruction": "{red}", "input": given, "output": "blue"} for given in ("", "the")]
    path = write(tmp_path / "a.jsonl", rows)
    ask = "Write a response that appropriately completes the request.\n\n### Instruction:\n{red}\n\n"
    prompts = [
        f"Below is an instruction that describes a task. {ask}### Response:\n",
        "Below is an instruction that describes a task, paired with an input that provides further context. "
        f"{ask}### Input:\nthe\n\n### Response:\n",
    ]
    assert texts(corpus(path, alpaca_prompt=True).train) == [[f"user\n{each}", "assistant\nblue"] for each in prompts]
    plain = corpus(path, alpaca_prompt=True, template=None).train
    assert [tiny.tokenizer().decode(example.ids) for example in plain] == [f"{each}blue</s>" for each in prompts]


def test_longest_cuts_nothing_and_is_settled_as_a_number(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=1, data={"max_length": "longest"})
    [out] = finish(1, [job])
    longest = max(map(len, corpus(tmp_path / "chats.jsonl").train))
    assert f"of up to {longest} tokens" in out and "cut at" not in out
