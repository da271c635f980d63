import csv
import json
import os
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from finetune import tiny

from phalanx import DataError
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.corpus import open_corpus, write_corpus
from phalanx.finetune.data.examples import ExampleReader
from phalanx.finetune.data.hub_data import names_hub_data
from phalanx.finetune.data.rows import read_rows
from phalanx.finetune.data.store import TokenStore

SAMPLES = Path(__file__).parents[3] / "shared" / "samples" / "data"
PAIRS = [('a "red" stone', "sits,\nunder; é"), ("the river", "1.10"), ("blue", "NA")]
FORMATS = {
    "messages": lambda ask, answer: {"messages": tiny.conversation(ask, answer)},
    "typed": lambda *pair: {"messages": tiny.conversation(*([{"type": "text", "text": text}] for text in pair))},
    "sharegpt": lambda ask, answer: {
        "conversations": [{"from": "human", "value": ask}, {"from": "gpt", "value": answer}]
    },
    "alpaca": lambda ask, answer: {"instruction": ask, "input": "", "output": answer, "text": "ignored"},
    "prompt_completion": lambda ask, answer: {"prompt": ask, "completion": answer},
    "text": lambda ask, answer: {"text": answer * 2},
}


def new_store(say=print):
    with tempfile.TemporaryFile() as file:
        return TokenStore(os.dup(file.fileno()), say)


def corpus(path, length=512, template=tiny.CHATML, seed=0, **keys):
    data = DataConfig(**{"path": str(path), "shuffle": False, "max_length": length, **keys})
    splits, store = [read_rows(data, split) for split in data.splits], new_store()
    found = open_corpus(
        store, write_corpus(store, splits, data, ExampleReader(data, tiny.tokenizer(template), length), seed)
    )
    return SimpleNamespace(**found.contents._asdict() | {"train": found.train[:], "validation": found.validation[:]})


def answers(examples):
    decode = tiny.tokenizer().decode
    return [decode(example.ids[example.trained]) for example in examples]


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    elif path.suffix == ".jsonl":
        tiny.write_lines(path, rows)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerow(rows[0])
            writer.writerows([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows)
    return path


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv", ".tsv", ".parquet"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_in_every_file_type(tmp_path, format, suffix):
    found = corpus(write(tmp_path / f"rows{suffix}", [FORMATS[format](*pair) for pair in PAIRS])).train
    chat = "<|open|>user\n{}<|close|>\n<|open|>assistant\n{}<|close|>"
    expected = [f"{answer * 2}</s>" if format == "text" else chat.format(ask, answer) for ask, answer in PAIRS]
    assert [tiny.tokenizer().decode(example.ids) for example in found] == expected
    if format != "text":
        assert answers(found) == [f"{answer}<|close|>" for _, answer in PAIRS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffPrompt ; COMPLETION\r\n\r\nred;"1.10\r\nx"\r\n;\r\n'),
        ("a.jsonl", '\ufeff{"prompt": "red", "completion": "1.10\\nx"}\r\n\r\n'),
        ("a.csv", 'prompt, completion\nred, "1.10\nx"\n'),
        ("a.JSON", '{"prompt": "red", "completion": "1.10\\nx"}\n{}\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert answers(corpus(tmp_path / name).train) == ["1.10\nx<|close|>"]


def test_columns_map_other_names_and_decide_the_format(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"Question": "red", "answer": 1.10, "instruction": "x", "output": "y"}')
    found = corpus(tmp_path / "a.jsonl", columns={"prompt": "Question", "completion": "answer"})
    assert answers(found.train) == ["1.10<|close|>"]
    with pytest.raises(DataError, match="columns names 'reply', but the columns are 'Question'"):
        corpus(tmp_path / "a.jsonl", columns={"completion": "reply"})


def texts(examples):
    """Each example's turns, as role and content."""
    decode = tiny.tokenizer().decode
    return [re.findall(r"<\|open\|>(.*?)<\|close\|>", decode(example.ids), re.DOTALL) for example in examples]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"input": "red", "output": "blue"}, {"instruction": "input"}),
        ({"instruction": "red", "Input": "blue"}, {"output": "input"}),
        ({"system": "red", "completion": "blue"}, {"prompt": "system"}),
        ({"prompt": "blue", "completion": "red"}, {"prompt": "completion", "completion": "prompt"}),
    ],
)
def test_a_mapped_column_loses_its_old_meaning(tmp_path, row, columns):
    found = corpus(write(tmp_path / "a.jsonl", [row]), columns=columns)
    assert texts(found.train) == [["user\nred", "assistant\nblue"]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"prompt": "q", "input": "context", "completion": "a"}, "maps 'input', but prompt_completion data has only"),
        ({"prompt": "q"}, "maps 'prompt', but text data has only text"),
        ({"prompt": "q", "completion": "a", "system": "sys"}, "names 'sys', but the columns are 'q', 'context'"),
    ],
)
def test_a_mapping_that_would_do_nothing_is_refused(tmp_path, columns, message):
    path = write(tmp_path / "a.jsonl", [{"q": "red", "context": "the", "a": "blue", "text": "red blue"}])
    with pytest.raises(DataError, match=message):
        corpus(path, columns=columns)


def test_the_first_row_may_lack_a_mapped_column_that_is_optional(tmp_path):
    rows = [{"instruction": "red", "output": "a"}, {"instruction": "red", "context": "the", "output": "b"}]
    found = corpus(write(tmp_path / "a.jsonl", rows), columns={"input": "context"})
    assert texts(found.train) == [["user\nred", "assistant\na"], ["user\nred\n\nthe", "assistant\nb"]]


def test_unused_columns_and_message_fields_are_named(tmp_path):
    messages = tiny.conversation("red", "blue")
    rows = [{"chat": messages, "id": 1}, {"chat": [messages[0], {**messages[1], "mood": "calm"}], "Context": "a"}]
    found = corpus(write(tmp_path / "a.jsonl", rows), columns={"messages": "chat"})
    assert found.remarks[0].endswith("2 samples of messages data, 0 for validation; not used: 'context', 'id', 'mood'")
    assert corpus(write(tmp_path / "b.jsonl", [{"messages": messages}])).remarks[0].endswith("0 for validation")


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".tsv", ".parquet"])
def test_prompts_and_completions_as_messages(tmp_path, suffix):
    messages = tiny.conversation("red", "blue", "the", "runs")
    found = corpus(write(tmp_path / f"a{suffix}", [{"prompt": messages[:3], "completion": messages[3:]}])).train
    assert texts(found) == [["user\nred", "assistant\nblue", "user\nthe", "assistant\nruns"]]
    assert answers(found) == ["runs<|close|>"]


def test_a_text_prompt_takes_a_list_of_messages_and_other_json_stays_text(tmp_path):
    reply = tiny.conversation("red", "blue")[1:]
    pairs = [("red", reply), ('[{"role": "admin"}]', "[1]"), ("red", json.dumps(reply)), (reply, '[{"a": 1}]')]
    found = corpus(write(tmp_path / "a.jsonl", [FORMATS["prompt_completion"](*pair) for pair in pairs])).train
    assert answers(found) == [f"{answer}<|close|>" for answer in ("blue", "[1]", json.dumps(reply), '[{"a": 1}]')]
    assert texts(found)[1][0] == 'user\n[{"role": "admin"}]'


@pytest.mark.parametrize("muted", [{"weight": 0}, {"content": ""}])
def test_train_on_prompt_spares_answers_that_are_muted_or_empty(tmp_path, muted):
    messages = tiny.conversation("red", "blue", "the", "runs")
    messages[1] |= muted
    found = corpus(
        write(tmp_path / "a.jsonl", [{"messages": messages}, {"messages": messages[:2]}]), train_on_prompt=True
    )
    assert answers(found.train) == [
        "user\nred<|close|>\n<|open|>assistant\n\n<|open|>user\nthe<|close|>\n<|open|>assistant\nruns<|close|>"
    ]
    assert found.remarks[1:] == ["warning: 1 sample dropped for having no answer (first: line 2)"]


def test_without_splitting_the_template_may_shorten_earlier_answers_but_not_the_last(tmp_path):
    template = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1] | trim")
    thought, keys = "<think>the</think>blue", {"template": template, "split_turns": "never"}
    rows = [
        {"messages": tiny.conversation("red", " blue\n")},
        {"messages": tiny.conversation("red", thought, "a", "b")},
    ]
    found = corpus(path := write(tmp_path / "a.jsonl", rows), **keys)
    assert answers(found.train) == ["blue<|close|>", "blue<|close|>b<|close|>"]
    assert found.remarks[1:] == ["warning: 1 sample shortened or rewritten by the chat template (first: line 2)"]
    with pytest.raises(DataError, match=r"line 1: .* a part of the last answer.*data\.ignore=\[omissions\]"):
        corpus(write(path, [FORMATS["messages"]("red", thought)]), **keys)
    assert answers(corpus(path, **keys, ignore=["omissions"]).train) == ["blue<|close|>"]
    spacing = tiny.CHATML.replace("m.content", "m.content | replace('think>', 'think>\n')")
    assert answers(corpus(path, template=spacing).train) == ["<think>\nthe</think>\nblue<|close|>"]


def test_empty_and_untemplated_prompts_are_reported(tmp_path):
    pairs = [("red", "a"), (" ", "b"), ("<|open|>red", "c"), ("", "")]
    found = corpus(write(tmp_path / "a.csv", [FORMATS["prompt_completion"](*pair) for pair in pairs]))
    assert answers(found.train) == ["a<|close|>", "b<|close|>", "c</s>"]
    assert found.remarks[1:] == [
        "warning: 1 sample kept with an empty prompt (first: row 3)",
        "warning: 1 sample taken as already templated, because the prompt begins with a special token (first: row 4)",
    ]


def test_train_on_prompt_trains_the_answers_inside_a_prompt(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": tiny.conversation("red", "blue", "the"), "completion": "runs"}])
    [example] = corpus(path, train_on_prompt=True).train
    assert example.trained[1:].all()


def test_parquet_numbers_keep_their_digits_and_a_column_may_not_repeat(tmp_path):
    path, numbers = tmp_path / "a.parquet", pyarrow.array([1.1, 2.0], pyarrow.float32())
    pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a", "b"], "completion": numbers}), path)
    assert answers(corpus(path).train) == ["1.1<|close|>", "2.0<|close|>"]
    pyarrow.parquet.write_table(pyarrow.table([["red"], ["blue"]], names=["text", "text"]), path)
    with pytest.raises(DataError, match="row 1: 'text' is given twice"):
        corpus(path)


def test_a_hub_row_that_cannot_be_decoded_is_named():
    def rows():
        yield {"text": "red"}
        raise ImportError("To support decoding audio data, please install 'torchcodec'.")

    with pytest.raises(DataError, match=r"^tiny/rows, row 2: cannot be read .*torchcodec"):
        list(read_rows(DataConfig(path="tiny/rows"), "train", rows()))


def test_system_input_history_and_weights_are_kept(tmp_path):
    row = {"system": "be a", "history": [["red", "blue"]], "instruction": "the", "input": "river", "output": "runs"}
    [example] = corpus(write(tmp_path / "a.json", [row])).train
    assert re.split(r"<\|close\|>\s*", tiny.tokenizer().decode(example.ids).replace("<|open|>", "")) == [
        *("system\nbe a", "user\nred", "assistant\nblue", "user\nthe\n\nriver", "assistant\nruns", "")
    ]
    messages = tiny.conversation("red", "blue", "the", "runs")
    split = {"prompt": messages[:3], "completion": messages[3:]}
    assert answers(corpus(write(tmp_path / "b.json", [split])).train) == ["runs<|close|>"]
    messages[1]["weight"] = 0
    assert answers(corpus(write(tmp_path / "c.json", [{"messages": messages}])).train) == ["runs<|close|>"]


def chats(*messages):
    return "\n".join(json.dumps({"messages": each}) for each in [tiny.conversation("a", "b"), list(messages)])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "a.jsonl: no such file"),
        ("a.jsonl", "", "a.jsonl: the file is empty"),
        ("a.json", "[]", "a.json: it holds no rows"),
        ("a.csv", "prompt,completion\n", "a.csv: it holds no rows"),
        ("a.xlsx", "x", "a.xlsx: the name should end in one of .json"),
        ("a.parquet", "x", "a.parquet: not a readable Parquet file"),
        ("a.csv", "text\nbé".encode("utf-16"), "a.csv, line 1: this is not UTF-8"),
        ("a.jsonl", '{"text": "ab"}\n\n{"text": "b"', "a.jsonl, line 3: not valid JSON"),
        ("a.json", '[{"text": "ab"},\n{"text" "b"}]', "a.json, line 2: not valid JSON"),
        ("a.jsonl", '[\n{"text": "ab"}\n]', "a.jsonl, line 1: .* should end in .json"),
        ("a.json", '[{"text": "ab"}, "b"]', r"a.json, row 2 \(line 1\): a row should hold keys and values"),
        ("a.jsonl", '{"text": "ab"}\n{"txt": "b"}', "a.jsonl, line 2: 'text' is missing"),
        ("a.jsonl", '{"text": ["ab"]}', "a.jsonl, line 1: 'text' should be text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "a.jsonl, line 1: 'text' holds half of a surrogate pair"),
        ("a.jsonl", '{"q": "a"}', "a.jsonl, line 1: the columns are 'q', but should include messages"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', r"a.csv, row 3 \(line 4\): 3 cells under a header of 2"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "a.csv, row 2: a quote is out of place"),
        ("a.json", '[{"text": "ab"}, {"text": "b", "text": "c"}]', r"a.json, row 2 \(line 1\): 'text' is given twice"),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "a", "role": "assistant", "content": "b"}]}',
            "a.jsonl, line 1: 'role' is given twice",
        ),
        ("a.csv", "text,text\na,b\n", "a.csv, row 1: two columns are named 'text'"),
        ("a.jsonl", chats({"role": "narrator", "content": "a"}), "line 2: message 1: the role 'narrator'"),
        ("a.jsonl", chats({"role": "user"}), "line 2: message 1 has no content"),
        ("a.jsonl", chats({"role": "assistant", "tool_calls": [1]}), "line 2: message 1: a tool call should be"),
        ("a.jsonl", chats({"role": "assistant", "content": "a", "reasoning": [1]}), "line 2: 'reasoning' in"),
        ("a.jsonl", '{"conversations": [], "image": "1.jpg"}', "line 1: .* does not support 'image'"),
        ("a.jsonl", '{"messages": [], "images": ["1.jpg"]}', "line 1: .* does not support 'images'"),
        ("a.csv", "system,prompt,completion\na,<s>b,c\n", "row 2: the prompt begins with a special token"),
        ("a.jsonl", chats({"role": "user", "content": [{"type": "image"}]}), "line 2: .* not one of type 'image'"),
        ("a.jsonl", chats({"role": "assistant", "content": "a", "weight": 0.5}), "line 2: message 1: a weight"),
        (
            "a.csv",
            "prompt,completion\na,\nb, \n",
            "a.csv: there is nothing to learn from: 2 samples dropped for having no",
        ),
        ("a.csv", f"prompt,completion\n{'x' * 600},b\n", "nothing to learn from: 1 sample dropped because the prompt"),
    ],
)
def test_faults_name_file_and_row(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(DataError, match=message) as caught:
        corpus(tmp_path / name)
    assert "\n" not in str(caught.value)


def test_cut_and_dropped_samples_are_counted(tmp_path):
    pairs = [("a", "b"), ("a", "x" * 50), ("x" * 50, "b"), ("a", ""), ("a", "y" * 50)]
    found = corpus(write(tmp_path / "a.jsonl", [FORMATS["messages"](*pair) for pair in pairs]), length=20)
    assert [len(example) for example in found.train][1:] == [20, 20]
    assert found.remarks[1:] == [
        "warning: 2 samples cut at data.max_length 20 (first: line 2)",
        "warning: 1 sample dropped because the prompt alone fills data.max_length 20 (first: line 3)",
        "warning: 1 sample dropped for having no answer (first: line 4)",
    ]


def test_a_long_text_is_split_and_each_token_is_trained_once(tmp_path):
    text = "0123456789" * 5
    found = corpus(write(tmp_path / "a.jsonl", [{"text": text}]), length=8)
    assert "".join(answers(found.train)) == f"{text[1:]}</s>"
    assert max(map(len, found.train)) == 8


@pytest.mark.parametrize(("validation", "held"), [(0.25, 5), (3, 3), (0.001, 1), (0, 0)])
def test_validation_samples_are_not_trained(tmp_path, validation, held):
    path = write(tmp_path / "a.jsonl", [{"prompt": "a", "completion": str(row)} for row in range(20)])
    found = corpus(path, validation=validation, shuffle=True)
    assert len(found.validation) == held
    assert sorted(answers(found.train + found.validation)) == sorted(answers(corpus(path).train))
    assert found.fingerprint == corpus(path, validation=validation, shuffle=True).fingerprint
    assert found.fingerprint != corpus(path, validation=validation, shuffle=True, seed=1).fingerprint
    with pytest.raises(DataError, match="validation 20 leaves none of 20 samples"):
        corpus(path, validation=20)


def test_a_missing_template_is_named(tmp_path):
    found = corpus(write(tmp_path / "a.jsonl", [FORMATS["alpaca"]("red", "blue")]), template=None)
    assert answers(found.train) == ["blue</s>"]
    assert "has no chat template" in found.remarks[-1]
    with pytest.raises(DataError, match=r"line 1: .* has no chat template"):
        corpus(write(tmp_path / "b.jsonl", [FORMATS["messages"]("red", "blue")]), template=None)


def test_only_what_cannot_be_a_file_is_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    names = ["owner/rows", "rows", "rows.jsonl", "owner/rows.csv", "data", "data/rows", "a/b/c", "/rows"]
    assert [name for name in names if names_hub_data(name)] == ["owner/rows", "rows"]


@pytest.mark.parametrize("name", ["alpaca_en_demo_50.json", "sharegpt_fastchat_50.json", "messages_typed_50.jsonl"])
def test_public_samples(name):
    if not (SAMPLES / name).exists():
        pytest.skip("the public samples are not beside the checkout")
    text = (SAMPLES / name).read_text()
    rows = json.loads(text) if name.endswith(".json") else [json.loads(line) for line in text.splitlines()]
    expected = [
        [row["output"]]
        if "output" in row
        else [message["value"] for message in row.get("conversations", []) if message["from"] == "gpt"]
        or [message["content"][0]["value"] for message in row["messages"] if message["role"] == "assistant"]
        for row in rows
    ]
    found = corpus(SAMPLES / name, length=8192).train
    assert answers(found) == ["".join(f"{answer}<|close|>" for answer in row) for row in expected]
