"""Mixes, token ids, a validation file and a chat template of one's own."""

import json
import random
import shutil
import signal
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from cli.test_train_command import hub
from finetune import tiny
from finetune.jobs import before_call, finish, run
from finetune.test_data_cache import treat_data_as_large
from finetune.test_data_files import answers, new_store, write
from finetune.test_data_reasoning import DROPS, chat
from finetune.test_hub import runs_against
from typer.testing import CliRunner

from phalanx import ConfigError, DataError
from phalanx.cli import app
from phalanx.cli.preview import show_preview
from phalanx.finetune.config import JobConfig, read_job
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.corpus import open_corpus, write_corpus
from phalanx.finetune.data.examples import ExampleReader
from phalanx.finetune.data.mixing import write_mix
from phalanx.finetune.data.sources import open_sources
from phalanx.finetune.data.store import ENTRY
from phalanx.finetune.data.template import use_own_template
from phalanx.finetune.data.tokens import Example
from support.ranks import run_ranks

OWN = tiny.CHATML.replace("{{ m.role }}\n", "{{ m.role }}{{ mood }}:\n").replace(
    "assistant\n", "assistant{{ mood }}:\n"
)


def load(seed=0, **keys):
    data, store, tokenizer = DataConfig(**keys), new_store(), tiny.tokenizer()
    use_own_template(tokenizer, data.chat_template)
    sources, build = open_sources(data, None), lambda own: ExampleReader(own, tokenizer, data.max_length or 512)
    if data.sources:
        contents = write_mix(store, sources, data, build, seed)
    else:
        contents = write_corpus(store, sources[0].splits, data, build(data), seed)
    found = open_corpus(store, contents)
    return SimpleNamespace(**contents._asdict() | {"train": found.train[:], "validation": found.validation[:]})


def texts(folder, name, count, most=12):
    """Each text begins with its source's name and its number."""
    chance = random.Random(name)
    rows = [{"text": f"{name}{n} " + "red " * chance.randint(1, most)} for n in range(count)]
    return str(write(folder / f"{name}.jsonl", rows))


def names(examples):
    decode = tiny.tokenizer().decode
    return [decode(example.ids).split()[0] for example in examples]


def share_of(source, examples):
    own = sum(len(example) for example, name in zip(examples, names(examples), strict=True) if name[0] == source)
    return own / sum(map(len, examples))


@pytest.mark.parametrize("strategy", ["all_exhausted", "first_exhausted"])
@pytest.mark.parametrize("seed", range(3))
def test_weights_are_shares_of_the_tokens_in_every_stretch(tmp_path, strategy, seed):
    weights = [random.Random(seed).uniform(0.2, 3), 1]
    paths = [texts(tmp_path, "x", 90, most=40), texts(tmp_path, "y", 400)]
    sources = [{"path": path, "weight": weight} for path, weight in zip(paths, weights, strict=True)]
    found = load(seed, sources=sources, stopping_strategy=strategy, validation=20)
    expected, half = weights[0] / sum(weights), len(found.train) // 2
    assert share_of("x", found.train) == pytest.approx(expected, abs=0.01)
    assert share_of("x", found.train[:half]) == pytest.approx(expected, abs=0.03)
    counts, held = Counter(names(found.train)), names(found.validation)
    assert len(held) == 20 and counts.keys().isdisjoint(held) and {name[0] for name in held} == {"x", "y"}
    for source in "xy":
        own = [count for name, count in counts.items() if name[0] == source]
        assert max(own) - min(own) <= 1
    assert len(counts) == 470 if strategy == "all_exhausted" else set(counts.values()) == {1}
    assert f"{share_of('x', found.train):.1%} from {paths[0]}" in "\n".join(found.remarks)


def test_the_order_depends_on_the_seed_and_the_weights_alone(tmp_path):
    def fingerprint(folder, weights=(1, 2), **keys):
        paths = [texts(folder, name, 30) for name in "xy"]
        return load(sources=[{"path": p, "weight": w} for p, w in zip(paths, weights, strict=True)], **keys).fingerprint

    (moved := tmp_path / "moved").mkdir()
    # Checkpoints hold this number, so a job resumes only while it stands.
    assert fingerprint(tmp_path) == fingerprint(moved, (0.25, 0.5)) == 868746782
    assert len({fingerprint(tmp_path), fingerprint(tmp_path, seed=1), fingerprint(tmp_path, (1, 3))}) == 3


def test_sources_without_weights_are_each_trained_once_in_their_own_format(tmp_path):
    table = write(tmp_path / "b.csv", [{"q": "red", "a": "blue"}] * 2)
    ids = write(tmp_path / "c.parquet", [{"input_ids": [5, 6, 7]}])
    sources = [texts(tmp_path, "x", 4), {"path": str(table), "columns": {"prompt": "q", "completion": "a"}}, str(ids)]
    found = load(sources=sources, shuffle=False, validation_file=texts(tmp_path, "v", 2))
    assert [name for name in names(found.train) if name[0] == "x"] == ["x0", "x1", "x2", "x3"]
    assert len(found.train) == 7 and answers(found.train).count("blue<|close|>") == 2
    assert (names(found.validation), found.format) == (["v0", "v1"], "auto")


def test_much_repetition_is_reported_or_refused(tmp_path):
    small, large = texts(tmp_path, "x", 2), texts(tmp_path, "y", 40)
    found = load(sources=[{"path": small, "weight": 1}, {"path": large, "weight": 1}])
    assert f"warning: an epoch repeats {small}" in found.remarks[-1]
    with pytest.raises(DataError, match=r"x\.jsonl: .* over 1,000 times; .*first_exhausted"):
        load(sources=[{"path": small, "weight": 1e30}, {"path": large, "weight": 1}])


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ({}, "data.path: this key is required"),
        ({"path": "a", "sources": ["b"]}, "data.path: data.sources names the data too"),
        ({"sources": ["a", {"path": "b", "weight": 2}]}, "data.sources: give every source a weight"),
        ({"sources": [{"path": "a", "weight": 0}]}, "data.sources: source 1: weight: should be greater than 0"),
        ({"sources": ["a", {"path": "b", "wieght": 1}]}, "source 2 has the unknown key 'wieght'; its keys are path"),
        ({"sources": ["a"], "revision": "v1"}, "data.revision: it belongs to one dataset"),
        ({"path": "a", "validation": 3, "validation_file": "b"}, "data.validation_file: data.validation chooses"),
        ({"path": "a", "chat_template_kwargs": {"tokenize": True}}, "'tokenize' cannot be set"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(data, complaint):
    with pytest.raises(ConfigError, match=complaint):
        JobConfig(model="m", output_dir="o", data=data)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet", ".csv"])
@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, 7, 8, 9], "position_ids": [0, 1, 2, 0, 1]},
        {"input_ids": [5.0, 6.0, 7.0, 8.0, 9.0], "completion_mask": list("00111"), "seq_lengths": [3, 2]},
        {"input_ids": [5, 6, 7, 8, 9, 1], "loss_mask": [0.0, 0.0, *[1.0] * 4], "attention_mask": [1, 1, 1, 2, 2, 0]},
    ],
)
def test_token_ids_are_masked_unpadded_and_unpacked_as_their_columns_say(tmp_path, suffix, row):
    found = load(path=str(write(tmp_path / f"a{suffix}", [row])), shuffle=False)
    read = [(example.ids.tolist(), example.trained.tolist()) for example in found.train]
    assert read == [([5, 6, 7], [False, False, True]), ([8, 9], [False, True])]
    assert found.format == "input_ids" and len(found.remarks) == 1


def test_long_token_ids_are_split_like_text_unless_they_have_a_prompt(tmp_path):
    ids = list(range(10, 20))
    rows = [{"input_ids": ids}, {"input_ids": ids, "labels": [-100, -100, *ids[2:]]}]
    found = load(path=str(write(tmp_path / "a.jsonl", rows)), shuffle=False, max_length=6)
    assert [example.ids.tolist() for example in found.train] == [ids[:6], ids[5:], ids[:6]]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"input_ids": [5, 9999]}, "holds 9999, but the model's tokenizer has the ids 0 to"),
        ({"input_ids": [5, -100]}, "holds -100"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "label 1 is 6, and its token is 5; .* not shifted"),
        ({"input_ids": [5, 6], "labels": [5]}, "'labels' has 1 values for 2 tokens"),
        ({"input_ids": [5, 6], "loss_mask": [0.5, 1]}, "'loss_mask' should be a list of whole numbers"),
        ({"input_ids": [5, 6], "seq_lengths": [1, 2]}, "add up to the 2 tokens"),
        ({"labels": [5]}, "'input_ids' is missing"),
        *(({"input_ids": ids}, "whole numbers") for ids in ([[5, 6]], [5, None], [5.5], [10**30], "5 6", [True])),
    ],
)
def test_bad_token_ids_are_named(tmp_path, row, complaint):
    with pytest.raises(DataError, match=f"line 2: .*{complaint}"):
        load(path=str(write(tmp_path / "a.jsonl", [{"input_ids": [5, 6]}, row])))


def test_the_store_keeps_an_examples_documents_and_attachment():
    first, second = (Example(np.array(ids, np.int32), np.arange(len(ids)) > 0) for ids in ([5, 6, 7], [8, 9]))
    store, given = new_store(), [Example.joined([first, second], b"image"), first]
    both, one = store.examples(*store.add_index(np.frombuffer(b"".join(map(store.add, given)), ENTRY)))
    assert [document.ids.tolist() for document in both.documents] == [[5, 6, 7], [8, 9]]
    assert (both.attachment, one.attachment, one.starts) == (b"image", b"", ())


def test_a_validation_file_is_never_trained_on(tmp_path):
    train, held = texts(tmp_path, "x", 3), texts(tmp_path, "y", 2)
    for path in (train, str(tmp_path), f"{tmp_path}/*.jsonl"):
        found = load(path=path, validation_file=held, shuffle=False)
        assert (names(found.train), names(found.validation)) == (["x0", "x1", "x2"], ["y0", "y1"])
        assert found.remarks == [f"{path}: 5 samples of text data, 2 for validation"]
    with pytest.raises(DataError, match=r"data\.validation_file names the same files"):
        load(path=train, validation_file=train)
    copy = shutil.copy(train, tmp_path / "test.jsonl")
    assert (
        "has samples that data.split train trains on (3 of 3)" in load(path=train, validation_file=str(copy)).remarks[1]
    )


def test_a_chat_template_is_text_or_a_file_and_takes_variables(tmp_path):
    path = str(write(tmp_path / "a.jsonl", [{"messages": tiny.conversation("red", "blue")}]))
    (tmp_path / "own.jinja").write_bytes(OWN.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "own.json").write_text(json.dumps({"chat_template": OWN}))
    for given in (OWN, f"{tmp_path}/own.jinja", f"{tmp_path}/own.json"):
        [example] = load(path=path, chat_template=given, chat_template_kwargs={"mood": "!"}).train
        assert (
            tiny.tokenizer().decode(example.ids) == "<|open|>user!:\nred<|close|>\n<|open|>assistant!:\nblue<|close|>"
        )
    for given, complaint in {"chatml": "chatml: No such file", path: "holds no Jinja", "\n{% for %}": "line 2"}.items():
        with pytest.raises(ConfigError, match=f"data.chat_template: .*{complaint}"):
            load(path=path, chat_template=given)
    with pytest.raises(DataError, match=r"data\.chat_template leaves out a message by the user"):
        load(path=path, chat_template=OWN.replace("in messages", "in messages if m.role != 'user'"))


@pytest.fixture
def mixed_job(tmp_path):
    """A base model without a template, on text, reasoning and token ids."""
    model = tiny.save(tmp_path / "base", template=None)
    (tmp_path / "base/chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    (tmp_path / "own.jinja").write_text(DROPS)
    chats = write(tmp_path / "chats.json", [{"messages": chat(2)}] * 3)
    ids = write(tmp_path / "ids.parquet", [{"input_ids": list(range(n, n + 30))} for n in range(10, 16)])
    sources = [{"path": str(path), "weight": 1} for path in (texts(tmp_path, "x", 20), chats, ids)]
    data = {"path": None, "sources": sources, "chat_template": f"{tmp_path}/own.jinja", "max_length": 96}
    data["validation_file"] = texts(tmp_path, "v", 3)
    keys = {"batch_size": 3, "max_steps": 6, "eval": {"every": 3}, "engine": {"precision": "fp32"}}
    return tiny.write_job(tmp_path, model=model, data=data, **keys)


def test_the_preview_shows_each_source(mixed_job, capsys):
    show_preview(read_job(mixed_job))
    out = capsys.readouterr().out
    assert out.count("for 33.3% of the mix's tokens") == 3 and "3 samples of text data, all for validation" in out
    assert "part 2 of 2" in out and "trained > <think>R1.</think>A1.<|close|>" in out


def test_a_mix_resumes_exactly_on_other_ranks_and_exports_its_template(tmp_path, mixed_job):
    finish(1, [mixed_job, f"output_dir={tmp_path}/whole"])
    run(mixed_job, first=[partial(before_call, "train_step", 2, signal.SIGTERM)], code=75)
    [out] = finish(3, [f"{tmp_path}/out/resolved.yaml"])
    assert "resuming after step" in out and "changed: data" not in out
    for line, expected in zip(*(tiny.read_metrics(tmp_path / name) for name in ("out", "whole")), strict=True):
        keys = expected.keys() & {"loss", "grad_norm", "eval_loss", "validation_loss"}
        assert {key: line[key] for key in keys} == pytest.approx({key: expected[key] for key in keys}, rel=1e-4)
    assert len(keys) == 3
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out/model").chat_template == DROPS
    assert not (tmp_path / "out/model/chat_template.json").exists()


@pytest.mark.slow
def test_a_revision_is_asked_of_the_hub_and_no_other_stands_in_for_it_offline(tmp_path):
    (rows := tmp_path / "hub/datasets/tiny/rows").mkdir(parents=True)
    (rows / "README.md").write_text("Rows.")
    texts(rows, "train", 5)
    job, requests = tiny.write_job(tmp_path, data={"path": "tiny/rows"}, max_steps=1), []
    pinned = ["data.revision=v1", f"data.validation_file={texts(tmp_path, 'v', 2)}"]
    jobs = [(True,), (False, *pinned), (True, *pinned), (False, *pinned)]
    jobs = [(is_up, job, f"output_dir={tmp_path}/{n}", *keys) for n, (is_up, *keys) in enumerate(jobs)]
    with hub(tmp_path / "hub", requests.append) as (address, _):
        [outcomes] = run_ranks(1, runs_against, address, tmp_path, *jobs)
    assert [code for code, _, _ in outcomes] == [0, 2, 0, 0], outcomes
    assert "that revision is not in the cache" in outcomes[1][2] and "7 samples of text data, 2 for" in outcomes[3][1]
    assert ("HEAD", "/datasets/tiny/rows/resolve/v1/README.md") in requests
    with pytest.raises(DataError, match="chooses a version of a hub data set, and this is not one"):
        load(path=str(rows), revision="v1")


@pytest.mark.slow
def test_check_plan_and_report_take_a_mix(tmp_path, mixed_job):
    assert "the check passed" in run(mixed_job, "--check", first=[treat_data_as_large]).out
    assert not (tmp_path / "out/tokens").exists()
    finish(1, [mixed_job, "max_steps=2"])
    for command in (["plan", mixed_job, "--devices", "2", "--memory", "1GB"], ["report", f"{tmp_path}/out"]):
        result = CliRunner().invoke(app, command)
        assert result.exit_code == 0, result.output
