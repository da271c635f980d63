"""Reasoning under real chat templates. The reference is the prompt that transformers renders for each answer."""

import importlib.util
import json
import random
import re
from functools import cache
from pathlib import Path

import pytest
from finetune import jobs, tiny
from finetune.test_answer_masks import trained_runs
from finetune.test_data_files import answers, corpus, write

from phalanx import DataError
from phalanx.finetune.data import limits
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.data.examples import ExampleReader
from phalanx.finetune.data.messages import Turn
from phalanx.finetune.data.tokens import Encoder
from phalanx.finetune.tasks.dpo.pairs import PairReader

# As Qwen3's: the answers before the last question lose their reasoning.
DROPS = (
    "{% set ns = namespace(asked=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.asked = loop.index %}{% endif %}{% endfor %}"
) + tiny.CHATML.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content and loop.index > ns.asked %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}",
)
KEEPS = DROPS.replace("loop.index > ns.asked", "true")
PARTS = tiny.CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[T]' + p.thinking + '[/T]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}",
)
# Each family's template, and what its model generates for the reasoning R and the answer A.
FAMILIES = {
    "qwen3": "<think>\nR\n</think>\n\nA<|im_end|>",
    "qwen3_5_think": "R\n</think>\n\nA<|im_end|>",
    "qwen3_5_nothink": "R\n</think>\n\nA<|im_end|>",
    "gptoss": "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
    "deepseek_r1_distill": "R\n</think>\n\nA<｜end▁of▁sentence｜>",  # noqa: RUF001
    "deepseekv3_v5": "R</think>A<｜end▁of▁sentence｜>",  # noqa: RUF001
    "glm4moe": "\n<think>R</think>\nA</s>",
    "glm4_7": "R</think>A</s>",
    "nemotron_3_nano": "R\n</think>\nA<|im_end|>",
    "gemma4": "<|channel>thought\nR\n<channel|>A<turn|>",
    "gemma4_v2": "<|channel>thought\nR\n<channel|>A<turn|>",
    "gemma4_v10": "<|channel>thought\nR\n<channel|>A<turn|>",
    "mistral_medium_3_5": "[THINK]R[/THINK]A</s>",
}
TOOL = {"name": "look", "description": "a", "parameters": {"type": "object", "properties": {}, "required": []}}
TOOLS = [{"type": "function", "function": TOOL}]
CALLS = [{"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"at": "stone"}}}]


@cache
def real_tokenizer(name):
    trl = importlib.util.find_spec("trl")
    if not (trl and (path := Path(trl.origin).parent / f"chat_templates/{name}.jinja").exists()):
        pytest.skip(f"needs a TRL that has the template {name}")
    tokenizer = tiny.tokenizer(source := path.read_text())
    special = re.findall(r"<\|\w+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>", source)
    tokenizer.add_tokens(sorted(set(special)), special_tokens=True)
    return tokenizer


def read(tokenizer, row, **keys):
    reader = ExampleReader(DataConfig(path="a", **keys), tokenizer, 10**6)
    [sample] = reader.fit(iter([("a, line 1", row)]))
    return sample.pieces


def answer(content, reasoning, **more):
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, **more}


def chat(count):
    pairs = (({"role": "user", "content": f"Q{n}."}, answer(f"A{n}.", f"R{n}.")) for n in range(count))
    return [message for pair in pairs for message in pair]


def tool_loop(calls):
    result = {"role": "tool", "name": "look", "tool_call_id": "call00001", "content": "red"}
    steps = [message for n in range(calls) for message in (answer("", f"C{n}.", tool_calls=CALLS), result)]
    return [chat(1)[0], *steps, chat(1)[1]]


def contexts_and_answers(tokenizer, pieces):
    """Returns each run of trained tokens, with all the text before it."""
    found = []
    for piece in pieces:
        starts = [at for at in range(1, len(piece)) if piece.trained[at] > piece.trained[at - 1]]
        found += zip((tokenizer.decode(piece.ids[:at]) for at in starts), trained_runs(tokenizer, piece), strict=True)
    return found


def served_prompts(name, messages, tools=None):
    tokenizer, variables = real_tokenizer(name), {"enable_thinking": True, "thinking": True}
    variables |= {"reasoning_effort": "high"} if "mistral" in name else {}
    if name == "gptoss":
        messages = [{k.replace("reasoning_content", "thinking"): v for k, v in m.items()} for m in messages]
    prompts = (
        tokenizer.apply_chat_template(messages[:at], tools, add_generation_prompt=True, tokenize=False, **variables)
        for at, message in enumerate(messages)
        if message["role"] == "assistant"
    )
    return [re.sub(r"\d{4}-\d\d-\d\d", "2024-07-26", prompt) for prompt in prompts]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_answer_is_trained_once_after_the_prompt_that_it_is_served_with(name):
    tokenizer, messages = real_tokenizer(name), chat(3)
    generated = [re.sub(r"\b[RA]\b", rf"\g<0>{n}.", FAMILIES[name]) for n in range(3)]
    found = contexts_and_answers(tokenizer, read(tokenizer, {"messages": messages}))
    assert found == list(zip(served_prompts(name, messages), generated, strict=True))


@pytest.mark.parametrize("name", [name for name in FAMILIES if "deepseek" not in name])
def test_so_is_each_step_of_a_tool_loop(name):
    tokenizer, messages = real_tokenizer(name), [*tool_loop(2), *chat(2)[2:]]
    found = contexts_and_answers(tokenizer, read(tokenizer, {"messages": messages, "tools": TOOLS}))
    assert [context for context, _ in found] == served_prompts(name, messages, TOOLS)
    marks = [re.findall(r"[CRAQ]\d\.|stone|red", text) for _, text in found]
    assert marks == [["C0.", "stone"], ["C1.", "stone"], ["R0.", "A0."], ["R1.", "A1."]]


SPELLINGS = {
    "reasoning": lambda r, a: {"content": a, "reasoning": r},
    "thinking": lambda r, a: {"content": a, "Thinking": f"\n{r}\n", "reasoning": None},
    "twice": lambda r, a: {"content": f"<think>{r}</think>{a}", "reasoning": r, "reasoning_content": r},
    "tags": lambda r, a: {"content": f"<think>\n{r}\n</think>\n\n{a}"},
    "typed": lambda r, a: {"content": [{"type": "thinking", "thinking": r}, {"type": "text", "text": a}]},
    "typed text": lambda r, a: {"content": [{"type": "reasoning", "text": r}, {"type": "text", "text": a}]},
    "nested": lambda r, a: {
        "content": [{"type": "thinking", "thinking": [{"type": "text", "text": r}]}, {"type": "text", "text": a}]
    },
    "Gemma's channel": lambda r, a: {"content": f"<|channel>thought\n{r}\n<channel|>{a}"},
}


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "deepseek_r1_distill", "gemma4"])
def test_every_spelling_gives_the_same_tokens(name):
    def ids(messages):
        return [piece.ids.tolist() for piece in read(real_tokenizer(name), {"messages": messages})]

    unopened = (
        {"unopened": lambda r, a: {"content": f"{r}\n</think>\n\n{a}"}} if "R\n</think>" in FAMILIES[name] else {}
    )
    for spelling, spell in (SPELLINGS | unopened).items():
        messages = chat(2)
        messages[1::2] = [{"role": "assistant", **spell(f"R{n}.", f"A{n}.")} for n in range(2)]
        assert ids(messages) == ids(chat(2)), spelling


@pytest.mark.parametrize("template", [DROPS, KEEPS, PARTS, tiny.CHATML])
def test_any_conversation_trains_its_marked_answers_whole_and_once(template):
    chance, tokenizer = random.Random(0), tiny.tokenizer(template)
    for _ in range(15):
        messages = chat(chance.randint(1, 5)) + chat(1)[: chance.randint(0, 1)]
        for message in messages[1::2]:
            message |= chance.choice([{}, {}, {"reasoning_content": None}, {"weight": 0}, {"content": ""}])
        expected = "".join(
            (m["reasoning_content"] or "") + m["content"] for m in messages[1::2] if m.get("weight") != 0
        )
        pieces = read(tokenizer, {"messages": messages})
        assert "".join(re.findall(r"[QRA]\d\.", "".join(answers(pieces)))) == expected
        assert len(pieces) <= 1 or template == DROPS


def test_the_prompts_too_are_trained_once():
    messages = chat(3)
    messages[3]["weight"] = 0
    pieces = read(tiny.tokenizer(DROPS), {"messages": messages}, train_on_prompt=True)
    marks = [re.findall(r"[QRA]\d", text) for text in answers(pieces)]
    assert marks == [["Q0", "R0", "A0"], ["Q1", "Q2", "R2", "A2"]]


def test_a_samples_sequences_stay_on_one_side_of_the_split_and_are_reported(tmp_path):
    rows = [{"messages": json.loads(json.dumps(chat(2)).replace(".", f"-{n}."))} for n in range(6)]
    found = corpus(write(tmp_path / "a.jsonl", rows), template=DROPS, validation=2, shuffle=True)
    held = [re.search(r"-(\d)", text)[1] for text in answers(found.validation)]
    assert len(found.train) == 8 and held[::2] == held[1::2] and len(held) == 4
    assert found.remarks[1].startswith("6 samples trained as several sequences") and len(found.remarks) == 2
    cut = corpus(tmp_path / "a.jsonl", len(found.train[0]), DROPS)
    assert len(cut.train) >= 6 and "warning: 6 samples cut at data.max_length" in cut.remarks[-1]


def test_a_template_without_a_place_for_reasoning_gets_tags_and_one_with_typed_parts_gets_those(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": chat(1)}])
    assert answers(corpus(path, template=PARTS).train) == ["[T]R0.[/T]A0.<|close|>"]
    found = corpus(path)
    assert answers(found.train) == ["<think>\nR0.\n</think>\n\nA0.<|close|>"]
    assert "between <think> tags" in found.remarks[1]


def test_a_column_is_reasoning_once_it_is_mapped(tmp_path):
    path = write(tmp_path / "a.csv", [{"prompt": "Q", "reasoning": "R", "completion": "A"}])
    assert "set data.columns.reasoning=reasoning" in corpus(path).remarks[1]
    mapped = {"columns": {"reasoning": "reasoning"}}
    assert answers(corpus(path, template=DROPS, **mapped).train) == ["<think>R</think>A<|close|>"]
    assert answers(corpus(path, template=None, **mapped).train) == ["<think>\nR\n</think>\n\nA</s>"]


def test_plain_conversations_stay_whole_unless_they_are_always_split():
    tokenizer, row = real_tokenizer("gptoss"), {"messages": tiny.conversation("a", "red", "b", "blue")}
    assert len(read(tokenizer, row)) == 1
    runs = [trained_runs(tokenizer, piece) for piece in read(tokenizer, row, split_turns="always")]
    assert runs == [[f"<|channel|>final<|message|>{word}<|return|>"] for word in ("red", "blue")]


def test_reasoning_that_would_be_lost_is_refused():
    row = {"messages": chat(2)}
    with pytest.raises(DataError, match=r"line 1: .* leaves out the reasoning of message 2"):
        read(tiny.tokenizer(DROPS), row, split_turns="never")
    with pytest.raises(DataError, match="leaves out the reasoning of message 2"):
        read(real_tokenizer("deepseekv3_v5"), row, chat_template_kwargs={"thinking": False})
    [piece] = read(tiny.tokenizer(DROPS), row, split_turns="never", ignore=["omissions"])
    assert answers([piece]) == ["A0.<|close|><think>R1.</think>A1.<|close|>"]


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (answer("a", "b", thinking="c"), "'reasoning_content' and 'thinking' hold different reasoning"),
        (answer("<think>c</think>a", "b"), "different reasoning in a field and before </think>"),
        (answer("a", {"effort": "high"}), "'reasoning_content' in message 2 should be text"),
        (answer("a", "b", role="user"), "only an assistant has reasoning"),
        (answer([{"type": "text", "text": "a"}, {"type": "thinking", "thinking": "b"}], None), "reasoning follows"),
        (answer([{"type": "redacted_thinking", "data": "b"}], None), "not one of type 'redacted_thinking'"),
    ],
)
def test_unclear_reasoning_is_refused(message, complaint):
    with pytest.raises(DataError, match=f"line 1: .*{complaint}"):
        read(tiny.tokenizer(DROPS), {"messages": [chat(1)[0], message]})


@pytest.mark.parametrize(("template", "make"), [(KEEPS, chat), (DROPS, tool_loop)])
def test_work_is_linear_where_the_template_keeps_the_reasoning(monkeypatch, template, make):
    tokenizer, sizes = tiny.tokenizer(template), []
    usual = tokenizer.apply_chat_template
    monkeypatch.setattr(
        type(tokenizer), "apply_chat_template", lambda _, said, **keys: sizes.append(len(said)) or usual(said, **keys)
    )

    def work(count):
        sizes.clear()
        [piece] = read(tokenizer, {"messages": (messages := make(count))})
        thoughts = [re.match("<think>(.*)</think>", run)[1] for run in trained_runs(tokenizer, piece)]
        assert thoughts == [message["reasoning_content"] for message in messages[1::2]]
        return sum(sizes)

    assert work(120) < 5 * work(30)


def test_sequences_beyond_the_limit_of_a_sample_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHARACTERS", 5000)
    with pytest.raises(DataError, match="with a sequence for each answer, the sample is over the limit of 5,000"):
        read(tiny.tokenizer(DROPS), {"messages": chat(30)})


def test_one_text_keeps_the_last_reasoning_and_refuses_to_lose_another():
    encoder = Encoder(real_tokenizer("deepseek_r1_distill"), "messages", False)
    question, last = Turn("user", "Q"), Turn("assistant", "<think>R</think>A", trained=True)
    text, [(start, _)], *_ = encoder.draft([question, Turn("assistant", last.content), question, last], [])
    assert text[start:].startswith("R\n</think>\n\nA") and text.count("R\n") == 1
    with pytest.raises(DataError, match="leaves out the reasoning of message 2"):
        encoder.draft([question, last, question, last], [])


def harmony(channel, content, **more):
    return {"role": "assistant", "channel": channel, "content": [{"type": "text", "text": content}], **more}


@pytest.mark.parametrize("name", ["gptoss", "qwen3"])
def test_harmony_messages_are_the_answers_that_they_make_up(name):
    tokenizer, (first, _, second, _) = real_tokenizer(name), chat(2)
    call = harmony("commentary", '{"at": "stone"}', recipient="functions.look", content_type="json")
    result = {"role": "tool", "name": "functions.look", "channel": "commentary", "content": "red"}
    messages = [first, harmony("analysis", "C0."), call, result, harmony("analysis", "R0."), harmony("final", "A0.")]
    messages += [second, harmony("analysis", "R1."), harmony("analysis", "R2."), harmony("final", "A1.")]
    usual = [*tool_loop(1), second, answer("A1.", "R1.\n\nR2.")]
    found, wanted = (read(tokenizer, {"messages": each, "tools": TOOLS}) for each in (messages, usual))
    assert contexts_and_answers(tokenizer, found) == contexts_and_answers(tokenizer, wanted)


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([harmony("analysis", "R.")], "message 2 is in the analysis channel, and no answer"),
        ([harmony("analysis", "R."), *chat(1)], "message 2 is in the analysis channel, and no answer"),
        ([harmony("analysis", "R.", weight=0), harmony("final", "A.")], "only one of them is marked"),
        ([harmony("analysis", "1 + 1", recipient="python")], "'python' is a built-in tool"),
    ],
)
def test_harmony_messages_that_make_up_no_answer_are_refused(messages, complaint):
    with pytest.raises(DataError, match=f"line 1: .*{complaint}"):
        read(tiny.tokenizer(KEEPS), {"messages": [chat(1)[0], *messages]})


@pytest.mark.parametrize(("channel", "ignore"), [("email", []), ("analysis", ["markers"])])
def test_a_channel_may_mean_something_else(channel, ignore):
    tokenizer = tiny.tokenizer(KEEPS)
    [piece] = read(tokenizer, {"messages": [chat(1)[0], harmony(channel, "A.")]}, ignore=ignore)
    assert trained_runs(tokenizer, piece) == ["A.<|close|>"]


@pytest.mark.parametrize("kind", [ExampleReader, PairReader])
def test_a_sample_has_its_own_template_variables(kind):
    tokenizer, (question, reply) = real_tokenizer("gptoss"), chat(1)
    row = {"prompt": [question], "completion": [reply]}
    row = row if kind is ExampleReader else {"prompt": [question], "chosen": [reply], "rejected": "B."}
    cells = [{"reasoning_effort": "high"}, None, '{"reasoning_effort": "medium"}', {"reasoning_effort": None}]
    rows = [("a, line 1", row | {"chat_template_kwargs": cell}) for cell in cells]

    def efforts(**keys):
        variables = {"reasoning_effort": "low", "model_identity": "Stone."}
        reader = kind(DataConfig(path="a", chat_template_kwargs=variables, **keys), tokenizer, 10**6)
        texts = [tokenizer.decode(sample.pieces[0].ids) for sample in reader.fit(iter(rows))]
        assert all("Stone." in text for text in texts)
        return [set(re.findall(r"Reasoning: (\w+)", text)) for text in texts], "not used" in reader.remarks("")[0]

    assert efforts() == ([{"high"}, {"low"}, {"medium"}, {"low"}], False)
    assert efforts(ignore=["markers"]) == ([{"low"}] * 4, True)


@pytest.mark.parametrize(("cell", "complaint"), [("{'a': True}", "a JSON object"), ({"tools": []}, "cannot be set")])
def test_a_samples_odd_template_variables_are_refused(cell, complaint):
    with pytest.raises(DataError, match=f"line 1: 'chat_template_kwargs'.*{complaint}"):
        read(tiny.tokenizer(KEEPS), {"messages": chat(1), "chat_template_kwargs": cell})


def test_sample_prompts_are_in_thinking_mode_if_the_data_has_reasoning(tmp_path):
    base = tiny.save(tmp_path / "base", template="{{ 'think ' if enable_thinking }}" + KEEPS)
    job = tiny.write_job(tmp_path, model=base, max_steps=1, eval={"prompts": ["red"], "max_new_tokens": 1})
    traces = tiny.write_lines(tmp_path / "traces.jsonl", [{"messages": chat(1)}])
    jobs.finish(1, [job], [job, f"data.path={traces}", f"output_dir={tmp_path / 'thinks'}"])
    plain, thinking = ((tmp_path / name / "samples.jsonl").read_text() for name in ("out", "thinks"))
    prompt = r'<|open|>user\nred<|close|>\n<|open|>assistant\n"'
    assert f'"{prompt}' in plain and f'"think {prompt}' in thinking
