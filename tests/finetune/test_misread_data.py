"""Files that could be taken for something else: each gives the right rows, a warning, or a refusal."""

import gzip
import json
import os
import tempfile

import datasets
import numpy as np
import pytest
from finetune import tiny
from finetune.test_data_files import answers, corpus, new_store, texts, write
from finetune.test_saved_data import ROWS, numbered, numbers
from finetune.test_tool_calls import TEMPLATE, WRITTEN, openai, runs

from phalanx import DataError
from phalanx.finetune.data import store
from phalanx.finetune.data.tokens import Example


def saved(tmp_path, content):
    (path := tmp_path / "a.csv").write_bytes(content.encode())
    return path


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Text,\nprompt,completion\nred,blue\n", ["blue<|close|>"]),
        ("Conversations\n\nprompt,completion\nred,blue\n", ["blue<|close|>"]),
        ("Text,\n,\nid,text\n1,red blue\n", [" blue</s>"]),
        ("Saved,today\n\nid,text\n1,red blue\n", [" blue</s>"]),
        ("Saved,today\nprompt,completion\nred,blue\n", ["blue<|close|>"]),
        (",text\n0,red blue\n1,text\n", [" blue</s>", "ext</s>"]),
        ("text,\nred blue,\n", [" blue</s>"]),
        ("text,kind\nred blue,a\nprompt,completion\n", [" blue</s>", "rompt</s>"]),
    ],
)
def test_the_header_is_told_from_titles_and_rows(tmp_path, content, expected):
    assert answers(corpus(saved(tmp_path, content)).train) == expected


@pytest.mark.parametrize(
    "content",
    [
        "ask,reply,kind\nred,blue,text\nthe,runs,text\n",
        "ask,reply,kind\nred,,code\nred,blue,text\nthe,runs,code\n",
        "Text,,\nask,reply,kind\nred,blue,a\n",
        "Our answers\nask,reply,kind\nred,blue,a\n",
    ],
)
def test_an_unknown_header_is_named_and_can_be_mapped(tmp_path, content):
    with pytest.raises(DataError, match="the columns are 'ask', 'reply', 'kind', but should include"):
        corpus(path := saved(tmp_path, content))
    found = corpus(path, columns={"prompt": "ask", "completion": "reply"})
    assert texts(found.train)[0] == ["user\nred", "assistant\nblue"]


@pytest.mark.parametrize("again", ["prompt,completion", "\ufeffPrompt,Completion", '\ufeff"prompt","completion"'])
def test_the_header_of_a_joined_file_is_left_out_and_reported(tmp_path, again):
    found = corpus(saved(tmp_path, f"prompt,completion\na,1\n{again}\na,2\n"))
    assert numbers(found.train) == [1, 2]
    assert found.remarks[1:] == ["warning: 1 row left out for repeating the header (first: row 3)"]


def test_a_comma_after_a_lists_last_row_is_named(tmp_path):
    (path := tmp_path / "a.json").write_text('[\n{"text": "red blue"},\n]')
    with pytest.raises(DataError, match=r"line 3: .*remove the comma after the last row"):
        corpus(path)


def test_a_validation_split_of_any_name_is_not_trained_and_unread_files_are_reported(tmp_path):
    for name, values in {"a.jsonl": [1, 2], "holdout.jsonl": [3], "dev-notes.jsonl": [4]}.items():
        numbered(tmp_path / name, values)
    found = corpus(tmp_path, validation="holdout")
    assert (numbers(found.train), numbers(found.validation)) == ([1, 2], [3])
    [warning] = found.remarks[1:]
    assert warning.startswith("warning: 1 file left out") and warning.endswith("dev-notes.jsonl)")
    assert corpus(tmp_path, split="train[:2]", validation="train[2:]").remarks[1:] == [warning]


def test_slices_that_overlap_are_reported(tmp_path):
    found = corpus(numbered(tmp_path / "a.jsonl", range(20)), split="train[:90%]", validation="train[-5:]")
    assert found.remarks[1].endswith("has samples that data.split train[:90%] trains on (3 of 5)")


def test_no_file_is_read_twice(tmp_path):
    path = numbered(tmp_path / "a.jsonl", [1])
    (copy := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    for source in (tmp_path, tmp_path / "a*"):
        with pytest.raises(DataError, match=r"a\.jsonl and .*a\.jsonl\.gz would give the same rows twice"):
            corpus(source)
    copy.unlink()
    (tmp_path / "newest.jsonl").symlink_to(path)
    with pytest.raises(DataError, match=r"newest\.jsonl would give the same rows twice"):
        corpus(tmp_path)


def test_what_datasets_caches_in_a_saved_folder_is_not_data(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"prompt": "changed"})
    assert list(tmp_path.glob("cache-*")) and len(corpus(tmp_path).train) == len(ROWS)


def test_messages_in_a_cell_are_never_trained_as_their_notation(tmp_path):
    ask, call = openai()["messages"][:2]
    del call["content"]
    path = write(tmp_path / "a.csv", [{"prompt": [{"Role": "user", "Content": "red"}], "completion": [call]}])
    assert runs(path) == [f"{WRITTEN}<|close|>"]
    with pytest.raises(DataError, match=r"row 2: .* holds messages as Python prints them"):
        corpus(write(path, [{"prompt": repr([ask]), "completion": "blue"}]), template=TEMPLATE)


def test_arguments_that_are_encoded_twice_and_parts_that_have_content(tmp_path):
    row = openai(lambda given: json.dumps(json.dumps(given)), content=[{"type": "text", "content": "the"}])
    assert runs(write(tmp_path / "a.jsonl", [row]))[0] == f"the{WRITTEN}<|close|>"


@pytest.mark.parametrize("day", ["strftime_now('%d %b %Y')", 'strftime_now("%d %b %Y") if strftime_now is defined'])
def test_the_tokens_do_not_depend_on_the_day(tmp_path, day):
    template = "<|open|>{{ " + day + " }}<|close|>" + tiny.CHATML
    [[written, *_]] = texts(corpus(write(tmp_path / "a.jsonl", ROWS[:1]), template=template).train)
    assert written == "26 Jul 2024"


@pytest.mark.parametrize("folder", ["/dev/shm", "/var/tmp"])
def test_many_tokens_in_a_tmpfs_get_one_warning(monkeypatch, folder):
    if not os.access(folder, os.W_OK):
        pytest.skip(f"{folder} cannot be written")
    with os.popen(f"stat --file-system --format=%T {folder}") as kind:
        is_memory = kind.read().strip() == "tmpfs"
    monkeypatch.setattr(tempfile, "tempdir", folder)
    monkeypatch.setattr(store, "_LARGE", 1000)
    said = []
    kept = new_store(said.append)
    for count in range(1, 5):
        kept.add(Example(np.zeros(100, np.int32), np.ones(100, bool)))
        assert len(said) == (is_memory and count >= 2)
    assert all(f"{folder} is a tmpfs; set TMPDIR" in line for line in said)


@pytest.mark.parametrize("table", ["text\nred blue", "prompt,completion\nred,blue"])
@pytest.mark.parametrize(("opening", "closing"), [("```csv", "```"), ("```", "``` \nAnything else?"), ("~~~", "~~~")])
def test_a_table_in_a_markdown_fence_is_refused(tmp_path, table, opening, closing):
    with pytest.raises(DataError, match="row 4: this closes a Markdown code block"):
        corpus(saved(tmp_path, f"{opening}\n{table}\n{closing}\n"))


def test_the_rows_of_a_table_may_be_lines_of_markdown(tmp_path):
    assert len(corpus(saved(tmp_path, "text\n```sh\nred blue\n```\n")).train) == 3
