"""Only a length that the job states cuts a sample, and long samples take linear time and bounded memory."""

import random
import textwrap

import numpy as np
import pytest
import torch
import transformers
from finetune import tiny
from finetune.jobs import finish, run
from finetune.test_answer_masks import TEMPLATES, encode, turns
from finetune.test_data_files import answers, corpus, write
from finetune.test_tool_calls import TEMPLATE, openai
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from phalanx import DataError
from phalanx.finetune.data import answers as finding
from phalanx.finetune.data import tokenizing
from phalanx.finetune.data.messages import Turn
from phalanx.finetune.data.tokens import Encoder

PAIRS = [("0123456789" * 60, "blue"), ("red", "9876543210" * 90), ("the", "runs")]


def reference_loss(folder, pairs):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()
    losses = []
    for ask, answer in pairs:
        prompt = tokenizer.apply_chat_template(tiny.conversation(ask), add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(prompt + tokenizer(f"{answer}<|close|>")["input_ids"])
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none").tolist()
    return np.mean(losses), len(losses)


def test_without_a_length_every_sample_is_trained_whole(tmp_path):
    model = tiny.save(tmp_path / "base", max_position_embeddings=2048)
    path = tiny.write_lines(tmp_path / "long.jsonl", [{"messages": tiny.conversation(*pair)} for pair in PAIRS])
    job = tiny.write_job(tmp_path, model=model, data={"path": path, "max_length": None}, engine={"precision": "fp32"})
    again = [f"{tmp_path}/out/resolved.yaml", f"output_dir={tmp_path}/again"]
    auto = [job, "engine=auto", "engine.precision=fp32", f"output_dir={tmp_path}/auto"]
    out, _, planned = finish(2, [job], again, auto)
    assert "to hold the longest sample (line 2)" in out and "warning" not in out
    assert planned.count("engine: auto chose") == 2
    loss, count = reference_loss(model, PAIRS)
    for folder in ("out", "again", "auto"):
        [step] = tiny.read_metrics(tmp_path / folder)
        assert (step["trained_tokens"], step["loss"]) == (count, pytest.approx(loss, rel=1e-5))


def test_a_sample_beyond_the_models_positions_is_refused(tmp_path):
    path = tiny.write_lines(tmp_path / "long.jsonl", [{"messages": tiny.conversation(*pair)} for pair in PAIRS[::-1]])
    err = run(tiny.write_job(tmp_path, data={"path": path, "max_length": None}), ranks=1, code=2).err
    assert "long.jsonl, line 2: the sample has 910 tokens" in err and "set data.max_length=128 to cut" in err
    with pytest.raises(DataError, match="the model has only 128 positions"):
        corpus(path, length=128, max_length="longest")


@pytest.mark.parametrize(
    ("limit", "wanted", "lengths"),
    [(10**5, None, [901, 8192, 810]), (10**5, "longest", [901, 9001]), (5000, None, [901, 5000, 4002])],
)
def test_a_text_is_whole_unless_it_is_very_long_and_all_of_it_is_trained(tmp_path, limit, wanted, lengths):
    texts = ["0123456789" * 90, "0123456789" * 900]
    found = corpus(write(tmp_path / "a.jsonl", [{"text": text} for text in texts]), length=limit, max_length=wanted)
    assert list(map(len, found.train)) == lengths
    assert "".join(answers(found.train)) == "".join(f"{text[1:]}</s>" for text in texts)


SENTENCES = [f"{ask.capitalize()} {answer}." for ask, answer in tiny.exchanges(36)]
PARAGRAPHS = [" ".join(SENTENCES[start : start + 9]) for start in range(0, 36, 9)]


def samples_of(tmp_path, text, **keys):
    (path := tmp_path / "a.txt").write_bytes(text.encode())
    return [tiny.tokenizer().decode(each.ids).removesuffix("</s>") for each in corpus(path, 4096, **keys).train]


@pytest.mark.parametrize("width", [40, 72, 100])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_wrapped_text_is_read_by_paragraph(tmp_path, width, end):
    wrapped = [textwrap.fill(paragraph, width) for paragraph in PARAGRAPHS]
    text = "\n\n".join(wrapped)
    assert samples_of(tmp_path, f"{text}\n".replace("\n", end)) == wrapped
    assert samples_of(tmp_path, "\n".join(wrapped)) == ["\n".join(wrapped)]
    assert samples_of(tmp_path, text, sample_by="file") == [text]
    assert samples_of(tmp_path, text, sample_by="line") == list(filter(None, text.split("\n")))


@pytest.mark.parametrize(
    "lines",
    [
        SENTENCES,
        PARAGRAPHS,
        [sentence.lower().rstrip(".") for sentence in SENTENCES],
        [f"sample {number}: is the stone red? no, it is under the river" for number in range(30)],
    ],
)
def test_a_sample_a_line_stays_so(tmp_path, lines):
    assert samples_of(tmp_path, "\n".join(lines)) == lines
    assert samples_of(tmp_path, "\n\n".join(lines)) == lines


@pytest.mark.parametrize(
    "text", ["FIRST:\nA red stone,\nthe river\n\n" * 4, textwrap.fill(" ".join(tiny.WORDS * 20), 61)]
)
def test_lines_that_may_be_samples_or_parts_of_one_are_refused(tmp_path, text):
    with pytest.raises(DataError, match=r"a\.txt, line 1: .* set data\.sample_by to line, paragraph or file"):
        samples_of(tmp_path, text)


LONG_TEMPLATES = {name: template for name, (template, _) in TEMPLATES.items()} | {
    "counts the rounds": tiny.CHATML.replace(
        "{{ m.role }}", "{% if m.role == 'user' %}#{{ loop.index }}{% endif %}{{ m.role }}"
    ),
    "drops earlier reasoning": tiny.CHATML.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]"),
}


def work_and_example(monkeypatch, tokenizer, make, excerpt):
    """The messages that the template was given, in all."""
    usual, sizes = tokenizer.apply_chat_template, []
    with monkeypatch.context() as patch:
        patch.setattr(finding, "_EXCERPT", excerpt)
        patch.setattr(
            type(tokenizer),
            "apply_chat_template",
            lambda _, said, **keys: sizes.append(len(said)) or usual(said, **keys),
        )
        example = make()
    return sum(sizes), (example.ids.tolist(), example.trained.tolist())


@pytest.mark.parametrize("train_on_prompt", [False, True])
@pytest.mark.parametrize("name", LONG_TEMPLATES)
def test_a_long_conversation_takes_linear_work_and_has_the_same_answers(monkeypatch, name, train_on_prompt):
    tokenizer = tiny.tokenizer(LONG_TEMPLATES[name])
    encoder = Encoder(tokenizer, "messages", train_on_prompt)

    def measure(count, excerpt=finding._EXCERPT):
        said = turns(*(text for ask, answer in tiny.exchanges(count) for text in (ask, f"{ask}|{answer} 1")))
        said[1::4] = [Turn("assistant", turn.content) for turn in said[1::4]]
        return work_and_example(monkeypatch, tokenizer, lambda: encode(encoder, said), excerpt)

    work, example = measure(42)
    assert example == measure(42, excerpt=1000)[1]
    assert measure(168)[0] < 5 * work


def test_a_long_run_of_tool_calls_takes_linear_work_too(monkeypatch, tmp_path):
    def measure(count, excerpt=finding._EXCERPT):
        row = openai()
        row["messages"][1:4] *= count
        path = write(tmp_path / "a.jsonl", [row])
        return work_and_example(
            monkeypatch, tiny.tokenizer(TEMPLATE), lambda: corpus(path, 10**6, TEMPLATE).train[0], excerpt
        )

    work, example = measure(25)
    assert example == measure(25, excerpt=1000)[1]
    assert measure(100)[0] < 5 * work


def sentencepiece_like():
    """It puts a space before any text, and its merges cross words."""
    core = Tokenizer(models.BPE(unk_token="?"))
    core.normalizer, core.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace(split=False)
    trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=["?", "</s>"], show_progress=False)
    core.train_from_iterator([*PARAGRAPHS, "a" * 16], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.mark.parametrize("make", [tiny.tokenizer, sentencepiece_like])
def test_a_text_in_windows_has_the_tokens_that_it_has_whole(monkeypatch, make):
    for name, value in {"WINDOW": 500, "OVERLAP": 100}.items():
        monkeypatch.setattr(tokenizing, name, value)
    words = [*tiny.WORDS, "é字😀", "\n\n", "    ", "</s>"] * 20 + ["a" * 1201, " " * 700]
    tokenizer, text = make(), " ".join(random.Random(0).choices(words, k=4000))
    [parts] = map(list, tokenizing.tokenize(tokenizer, [text]))
    ids, starts, stops = (np.concatenate(values).tolist() for values in zip(*parts, strict=True))
    whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    assert len(parts) > 20 and (ids, list(zip(starts, stops, strict=True))) == (whole.input_ids, whole.offset_mapping)
