"""The forms in which preference pairs are read, and how a job's task is chosen."""

import csv
import json

import pytest
from finetune import tiny
from finetune.test_preview import show

from phalanx.errors import ConfigError, DataError
from phalanx.finetune.config import JobConfig
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.rows import read_rows
from phalanx.finetune.tasks.dpo.pairs import PairReader
from phalanx.finetune.tasks.registry import task_for

ASKED = "<|open|>user\nthe river<|close|>\n<|open|>assistant\n"
EARLIER = "<|open|>system\nsits<|close|>\n<|open|>user\na<|close|>\n<|open|>assistant\nstone<|close|>\n"
ANSWERS = {"chosen": "blue", "rejected": "red"}


def said(role, content):
    return {"role": role, "content": content}


def sent(speaker, value):
    return {"from": speaker, "value": value}


def both(form):
    return {side: form(answer) for side, answer in ANSWERS.items()}


def read(path, template=tiny.CHATML, **keys):
    """Returns each pair's documents as text, with the trained part in brackets, and the remarks."""
    data, tokenizer = DataConfig(path=str(path), **keys), tiny.tokenizer(template)
    reader = PairReader(data, tokenizer, keys.get("max_length", 128))

    def shown(document):
        context, answer = (tokenizer.decode(document.ids[part]) for part in (~document.trained, document.trained))
        assert tokenizer.decode(document.ids) == context + answer
        return f"{context}[{answer}]"

    samples = reader.fit(read_rows(data, "train"))
    pairs = [tuple(map(shown, piece.documents)) for sample in samples for piece in sample.pieces]
    reader.require_something()
    return pairs, "\n".join(reader.remarks(""))


def read_lines(folder, *rows, **keys):
    return read(tiny.write_lines(folder / "pairs.jsonl", rows), **keys)


QUESTION = [said("user", "the river")]
HISTORY = [said("system", "sits"), *tiny.conversation("a", "stone", "the river")]
SHARED = [sent("human", "a"), sent("gpt", "stone"), sent("human", "the river")]
FORMS = {
    "standard": ("", {"prompt": "the river", **ANSWERS}),
    "conversational": (EARLIER, {"prompt": HISTORY, **both(lambda text: [said("assistant", text)])}),
    "text answers": ("", {"prompt": QUESTION, **ANSWERS}),
    "implicit": (EARLIER, both(lambda text: [*HISTORY, said("assistant", text)])),
    "repeated prompt": ("", {"prompt": QUESTION, **both(lambda text: [*QUESTION, said("assistant", text)])}),
    "system before": (EARLIER, {"prompt": HISTORY[:1], **both(lambda text: [*HISTORY[1:], said("assistant", text)])}),
    "a turn that is said twice": (
        EARLIER.replace("user\na<", "user\nthe river<"),
        {
            "prompt": [HISTORY[0], *tiny.conversation("the river", "stone")],
            **both(lambda text: [*QUESTION, said("assistant", text)]),
        },
    ),
    "ultrafeedback": (
        "",
        {
            "prompt": "the river",
            "messages": tiny.conversation("the river", "blue"),
            **both(lambda text: tiny.conversation("the river", text)),
        },
    ),
    "orca": ("", {"system": "", "question": "the river", **ANSWERS}),
    "alpaca": (
        EARLIER,
        {"system": "sits", "history": [["a", "stone"]], "instruction": "the river", "input": "", **ANSWERS},
    ),
    "sharegpt": (EARLIER, {"system": "sits", "conversations": SHARED, **both(lambda text: sent("gpt", text))}),
    "messages": (EARLIER, {"messages": HISTORY, **both(lambda text: said("assistant", text))}),
    "parts": ("", {"prompt": QUESTION, **both(lambda text: [{"type": "text", "text": text}])}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_documents_from_json_and_from_a_table(tmp_path, form):
    before, row = FORMS[form]
    expected = [(f"{before}{ASKED}[blue<|close|>]", f"{before}{ASKED}[red<|close|>]")]
    pairs, remarks = read_lines(tmp_path, row)
    assert pairs == expected and "warning" not in remarks
    with open(tmp_path / "pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [row, [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]]
        )
    assert form == "parts" or read(tmp_path / "pairs.csv")[0] == expected


@pytest.mark.parametrize(
    ("row", "keys", "expected"),
    [
        (both("the river runs {}".format), {}, "the river runs[ {}</s>]"),
        ({"prompt": "the river runs", **both(" {}".format)}, {"format": "text"}, "the river runs[ {}</s>]"),
        ({"prompt": "the river runs", **both(" {}".format)}, {"template": None}, "the river runs[ {}</s>]"),
        ({"instruction": "a", **ANSWERS}, {"template": None}, "### Instruction:\na\n\n### Response:\n[{}</s>]"),
        (
            {"q": "the river", "a": "blue", "b": "red"},
            {"columns": {"prompt": "q", "chosen": "a", "rejected": "b"}},
            None,
        ),
    ],
)
def test_plain_text_and_mapped_columns(tmp_path, row, keys, expected):
    expected = expected or ASKED + "[{}<|close|>]"
    assert read_lines(tmp_path, row, **keys)[0] == [(expected.format("blue"), expected.format("red"))]


def test_both_answers_start_at_one_token_if_only_one_merges_with_the_prompt(tmp_path):
    row = {"prompt": "the ", "chosen": "river", "rejected": "7"}
    assert read_lines(tmp_path, row, format="text")[0] == [("the[ river</s>]", "the[ 7</s>]")]


def test_pairs_that_teach_nothing_are_dropped_whole_and_counted(tmp_path):
    rows = [
        {"prompt": "a", "chosen": "0123456789", "rejected": "red"},
        {"prompt": "a", "chosen": "red", "rejected": "red"},
        {"prompt": "a", "chosen": "red", "rejected": ""},
        {"prompt": "0123456789", **ANSWERS},
        {"prompt": "a", "chosen": "0123456789", "rejected": "012345678"},
        {"chosen": tiny.conversation("a", "red"), "rejected": tiny.conversation("the", "red")},
        {"prompt": "a", **ANSWERS, "weight": 0},
    ]
    [(chosen, rejected)], remarks = read_lines(tmp_path, *rows, max_length=14)
    assert chosen.endswith("[01234]") and rejected.endswith("[red<|close|>]")
    assert remarks.splitlines()[1:] == [
        "warning: 1 sample cut at data.max_length 14 (first: line 1)",
        "warning: 1 sample dropped for having the same chosen and rejected answer (first: line 2)",
        "warning: 1 sample dropped for having no answer in 'chosen' or in 'rejected' (first: line 3)",
        "warning: 1 sample dropped because the prompt alone fills data.max_length 14 (first: line 4)",
        "warning: 1 sample dropped for having the same chosen and rejected answer within data.max_length 14 "
        "(first: line 5)",
        "warning: 1 sample dropped because 'chosen' and 'rejected' answer different prompts (first: line 6)",
        "warning: 1 sample dropped for being marked as not to train (first: line 7)",
    ]


def test_a_second_column_that_could_be_the_prompt_is_reported(tmp_path):
    assert "not used: 'input'" in read_lines(tmp_path, {"prompt": "a", "input": "the", **ANSWERS})[1]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"query": "a", **ANSWERS}, "line 1: it has no prompt: .* data.columns.prompt names another column"),
        (both(lambda text: [said("assistant", text)]), "it has no prompt"),
        ({"prompt": "a", "chosen": "blue", "rejected": None}, "line 1: 'rejected' is missing"),
        ({"prompt": "a", "chosen": "blue"}, "should include chosen and rejected"),
        ({"prompt": "a", "chosen": "blue", "rejected": ["red", "green"]}, "'rejected': message 1 should hold a role"),
        ({"messages": tiny.conversation("a", "the"), **ANSWERS}, "'messages' should end with the message that"),
        ({"system": "sits", **both("the {}".format)}, "no place for a system message"),
        ({"prompt": "a", "images": ["a.png"], **ANSWERS}, "images"),
    ],
)
def test_what_cannot_be_read_as_a_pair_is_refused(tmp_path, row, complaint):
    with pytest.raises(DataError, match=complaint):
        read_lines(tmp_path, row)


@pytest.mark.parametrize(
    ("row", "data", "keys", "task"),
    [
        ({"prompt": "a", " Chosen": "a", "REJECTED": ""}, {}, {}, "dpo"),
        ({"prompt": "a", "x": "a", "y": "b"}, {"columns": {"chosen": "x", "rejected": "y"}}, {}, "dpo"),
        ({"prompt": "a", "completion": "b"}, {}, {"dpo": {}}, "dpo"),
        ({"prompt": "a", "completion": "b"}, {}, {}, "sft"),
        ({"prompt": "a", "completion": "b", "chosen": False, "rejected": False}, {}, {}, "sft"),
        ({"prompt": "a", **ANSWERS}, {"columns": {"completion": "chosen"}}, {}, "sft"),
        ({"text": "a", **ANSWERS}, {"ignore": ["markers"]}, {}, "sft"),
        ({"prompt": "a", **ANSWERS}, {}, {"task": "sft"}, "sft"),
    ],
)
def test_auto_goes_by_the_columns_unless_the_job_says_how_to_read_them(tmp_path, row, data, keys, task):
    data = {"path": tiny.write_lines(tmp_path / "a.jsonl", [row]), **data}
    assert task_for(JobConfig.from_mapping({"model": "m", "output_dir": "o", "data": data, **keys})).name == task


def test_keys_that_do_not_suit_the_task_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="dpo: task is sft"):
        JobConfig.from_mapping({"model": "m", "output_dir": "o", "data": {"path": "a"}, "task": "sft", "dpo": {}})
    with pytest.raises(ConfigError, match=r"data\.train_on_prompt: DPO compares answers"):
        read_lines(tmp_path, FORMS["standard"][1], train_on_prompt=True)


def test_the_preview_shows_both_documents(tmp_path):
    lines = show(tmp_path, [FORMS["standard"][1]]).splitlines()
    shown = [line.partition(":")[0] for line in lines if line.startswith(("chosen", "rejected", "trained >"))]
    assert shown == ["chosen", "trained > blue<|close|>", "rejected", "trained > red<|close|>"]


def test_both_answers_have_the_prompt_of_thinking_mode_if_one_has_reasoning(tmp_path):
    template = (
        "{% if enable_thinking %}<s>{% endif %}{% for m in messages %}<|open|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|close|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
    )
    chosen = [said("assistant", "blue") | {"reasoning_content": "a stone"}]
    pairs, _ = read_lines(tmp_path, {"prompt": QUESTION, "chosen": chosen, "rejected": "red"}, template=template)
    assert pairs == [(f"<s>{ASKED}[<think>a stone</think>blue<|close|>]", f"<s>{ASKED}[red<|close|>]")]
