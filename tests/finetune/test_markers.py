"""Data that says what is not to be trained: it is spared, or the data is refused."""

import pytest
from finetune import tiny
from finetune.test_data_files import answers, corpus, write
from finetune.test_tool_calls import openai, runs

from phalanx import DataError

ASK, ANSWER = tiny.conversation("red", "blue")
MARKS = [
    {"masked": True},
    {"Masked": "True"},
    {"loss": False},
    {"loss": 0},
    {"train": False},
    {"training": "false"},
    {"trainable": False},
    {"loss_mask": 0},
    {"step_loss_mask": 0},
    {"loss_scale": 0.0},
    {"weight": 0, "loss_weight": 1},
]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("mark", MARKS, ids=str)
def test_a_marked_answer_is_context(tmp_path, mark, suffix):
    messages = [ASK | {"masked": True} if "masked" in mark else ASK, ANSWER | mark, *tiny.conversation("the", "runs")]
    path = write(tmp_path / f"a{suffix}", [{"messages": messages}])
    found = corpus(path)
    assert answers(found.train) == ["runs<|close|>"] and "blue" in tiny.tokenizer().decode(found.train[0].ids)
    assert len(found.remarks) == 1 and "not used" not in found.remarks[0]
    assert "blue" not in answers(corpus(path, train_on_prompt=True).train)[0]
    assert answers(corpus(path, ignore=["markers"]).train) == ["blue<|close|>runs<|close|>"]


def test_marked_calls_are_context_and_an_answer_marked_to_train_is_trained(tmp_path):
    assert runs(write(tmp_path / "a.jsonl", [openai(masked=True)])) == ["blue<|close|>"]
    marked = ANSWER | {"masked": False, "train": True, "loss": 1, "loss_mask": None}
    assert runs(write(tmp_path / "a.jsonl", [{"messages": [ASK, marked]}])) == ["blue<|close|>"]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    ("name", "off", "on"),
    [("weight", "0.00", "1E+00"), ("train", "N", "Y"), ("Train", False, True), ("masked", True, False)],
)
def test_a_marked_sample_is_dropped(tmp_path, name, off, on, suffix):
    rows = [{"prompt": "a", "completion": "red", name: on}, {"prompt": "a", "completion": "blue", name: off}]
    found = corpus(write(tmp_path / f"a{suffix}", rows))
    assert answers(found.train) == ["red<|close|>"]
    assert found.remarks[1].startswith("warning: 1 sample dropped for being marked as not to train")


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [ASK, ANSWER], "Label": False}, "'label' is false"),
        ({"prompt": "red", "completion": "blue", "label": 0}, "'label' is 0"),
        ({"instruction": "red", "output": "blue", "kto_tag": "False"}, "'kto_tag' is false"),
        ({"messages": [ASK, ANSWER], "weight": 0.1}, "'weight' should be"),
        ({"messages": [ASK, ANSWER], "loss_mask": [0, 1]}, "'loss_mask' should be"),
        ({"messages": [ASK, ANSWER | {"loss_scale": 2}]}, "message 2: 'loss_scale' should be"),
        ({"messages": [ASK, ANSWER | {"mask": True}]}, "message 2: 'mask'"),
        ({"messages": [ASK, ANSWER | {"train_detail": [{"begin_offset": 0}]}]}, "message 2: 'train_detail'"),
        ({"messages": [ASK, ANSWER | {"content": [{"type": "text", "text": "blue", "train": False}]}]}, "a part of"),
        ({"messages": [ASK, ANSWER, ASK], "chosen": ANSWER, "rejected": ANSWER}, "'chosen' and 'rejected'"),
        ({"messages": [ASK, ANSWER], "rejected_response": "green"}, "'rejected_response'"),
        ({"prompt": "red", "completion": "blue", "Rejected": "green"}, "'rejected'"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_with_a_way_out(tmp_path, row, named):
    with pytest.raises(DataError, match=rf"a\.jsonl, line 1: .*{named}.*data\.ignore=\[markers\]"):
        corpus(path := write(tmp_path / "a.jsonl", [row]))
    assert answers(corpus(path, ignore=["markers"]).train) == ["blue<|close|>"]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "red", "chosen": "blue", "rejected": "a"}, {"completion": "chosen"}),
        ({"chosen": [ASK, ANSWER], "rejected": [ASK]}, {"messages": "chosen"}),
        ({"messages": [ASK], "chosen": ANSWER, "rejected": ANSWER}, {"prompt": "messages", "completion": "chosen"}),
    ],
)
def test_preference_pairs_are_refused_until_the_better_answer_is_mapped(tmp_path, row, columns):
    with pytest.raises(DataError, match="preference data in 'chosen' and 'rejected'"):
        corpus(path := write(tmp_path / "a.jsonl", [row]))
    assert answers(corpus(path, columns=columns).train) == ["blue<|close|>"]


def test_a_column_that_is_a_marker_in_some_samples_only_is_refused(tmp_path):
    rows = [{"prompt": "a", "completion": "b", "loss": value} for value in (0.5, 0)]
    with pytest.raises(DataError, match=r"line 2: 'loss' is 0, .* but the column also holds '0\.5'"):
        corpus(write(tmp_path / "a.jsonl", rows))


def test_columns_that_only_share_a_markers_name_are_not_used(tmp_path):
    rows = [
        {"prompt": "a", "completion": "b", "label": n, "loss": 0.5, "train": "ICE", "chosen": None} for n in range(3)
    ]
    found = corpus(write(tmp_path / "a.jsonl", rows))
    assert len(found.train) == 3 and found.remarks[0].endswith("not used: 'chosen', 'label', 'loss', 'train'")
    assert len(corpus(write(tmp_path / "a.jsonl", [{"text": "red blue", "label": False}])).train) == 1
    mapped = corpus(
        write(tmp_path / "a.csv", [{"text": "red", "label": 0}]), columns={"prompt": "text", "completion": "label"}
    )
    assert answers(mapped.train) == ["0<|close|>"]
