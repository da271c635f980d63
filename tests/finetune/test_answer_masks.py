import itertools

import pytest
import transformers
from finetune import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx import DataError
from phalanx.finetune.data.messages import Turn
from phalanx.finetune.data.tokens import Encoder

EACH = "{% for m in messages %}"
END = "{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
TEMPLATES = {
    "chatml": (tiny.CHATML, ["red<|close|>", "blue<|close|>"]),
    "trims, and starts with the start token": (
        "{{ bos_token }}" + tiny.CHATML.replace("m.content", "m.content | trim"),
        ["red<|close|>", "blue<|close|>"],
    ),
    "has no generation prompt, and spaces before the end token": (
        EACH + "{% if m.role == 'user' %}<s>[Q] {{ m.content }} [A]{% else %} {{ m.content }} </s>{% endif %}" + END,
        [" red </s>", " blue </s>"],
    ),
    "opens only the last answer with a reasoning block": (
        tiny.CHATML.replace("{{ m.content", "{% if loop.last and m.role != 'user' %}[t][/t]{% endif %}{{ m.content"),
        ["red<|close|>", "[t][/t]blue<|close|>"],
    ),
    "adds an end token after the last turn": (
        tiny.CHATML.replace("assistant\n{% endif %}", "assistant\n{% else %}</s>{% endif %}"),
        ["red<|close|>", "blue<|close|>"],
    ),
    "prompts with more than it keeps": (
        tiny.CHATML.replace("assistant\n{% endif %}", "assistant\n[t]{% endif %}"),
        ["red<|close|>", "blue<|close|>"],
    ),
    "ends answers with text and then the end token": (
        EACH + "<|open|>{{ m.role }}\n{{ m.content }}\n#end{% if m.role != 'user' %}</s>{% endif %}" + END + PROMPT,
        ["red\n#end</s>", "blue\n#end</s>"],
    ),
    "has no end token": (
        EACH + "{{ m.role }}: {{ m.content }}\n\n" + END + "{% if add_generation_prompt %}assistant:{% endif %}",
        [" red", " blue</s>"],
    ),
}


def turns(*contents):
    return [Turn(m["role"], m["content"], m["role"] == "assistant") for m in tiny.conversation(*contents)]


def encode(encoder, document):
    return next(encoder.tokenize([encoder.draft(document, ())]))


def trained_runs(tokenizer, example):
    runs = itertools.groupby(zip(example.ids.tolist(), example.trained, strict=True), key=lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_answers_and_their_end_tokens_are_trained(name):
    template, expected = TEMPLATES[name]
    tokenizer = tiny.tokenizer(template, adds="<s> $A")
    example = encode(Encoder(tokenizer, "messages", False), turns("red", "red", "say blue", "blue"))
    assert trained_runs(tokenizer, example) == expected
    at_inference = tokenizer.apply_chat_template(tiny.conversation("red", "red", "say blue", "blue"))["input_ids"]
    assert example.ids[:-1].tolist() == at_inference[: len(example) - 1]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text("ab \né字user", min_size=1).filter(str.strip).map("x{}".format), min_size=2, max_size=7))
def test_any_conversation(contents):
    tokenizer = tiny.tokenizer()
    example = encode(Encoder(tokenizer, "messages", False), turns(*contents))
    assert trained_runs(tokenizer, example) == [f"{answer}<|close|>" for answer in contents[1::2]]


@pytest.mark.parametrize(
    "template",
    [
        tiny.CHATML.replace("{{ m.content }}", "{{ m.content | upper }}"),
        tiny.CHATML.replace("{{ m.content }}", "{{ m.content }} {{ m.content }}"),
        tiny.CHATML.replace("{{ m.content }}", "{% if m.role == 'user' %}{{ m.content }}{% endif %}"),
    ],
)
def test_an_answer_that_cannot_be_found_is_refused(template):
    tokenizer = tiny.tokenizer(template)
    with pytest.raises(DataError, match="message 2 cannot be told from the prompt"):
        encode(Encoder(tokenizer, "messages", False), turns("red", "blue"))
    encoder = Encoder(tokenizer, "messages", train_on_prompt=True, accepts_omissions=True)
    assert encode(encoder, turns("red", "blue")).trained[1:].all()


@pytest.mark.parametrize(
    ("template", "complaint"),
    [("{{ raise_exception('roles must alternate') }}", "roles must alternate"), ("{{ 1 / 0 }}", "division by zero")],
)
def test_a_templates_own_complaint_is_passed_on(template, complaint):
    encoder = Encoder(tiny.tokenizer(template), "messages", False)
    with pytest.raises(DataError, match=f"refuses it: {complaint}"):
        encode(encoder, turns("red", "blue"))


@pytest.mark.parametrize("pad", [None, "</s>"])
@pytest.mark.parametrize("adds", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("text", ["red stone", "<s>red stone", "red stone</s>\n"])
def test_one_start_token_and_one_trained_end_token(text, adds, pad):
    tokenizer = tiny.tokenizer(None, adds=adds, pad_token=pad)
    example = encode(Encoder(tokenizer, "text", False), text)
    assert tokenizer.decode(example.ids) == "<s>red stone</s>"
    assert trained_runs(tokenizer, example) == ["red stone</s>"]


def test_prompts_are_verbatim_without_a_template_or_when_they_have_been_through_one():
    tokenizer = tiny.tokenizer(None)
    example = encode(Encoder(tokenizer, "prompt_completion", False), turns("the red ", "stone"))
    assert tokenizer.decode(example.ids) == "the red stone</s>"
    assert trained_runs(tokenizer, example) == [" stone</s>"]  # one token holds the space and the word
    tokenizer = tiny.tokenizer(adds="<s> $A")
    example = encode(Encoder(tokenizer, "prompt_completion", False), turns("<s>[Q] red [A]", " blue"))
    assert tokenizer.decode(example.ids) == "<s>[Q] red [A] blue</s>"


def test_train_on_prompt_trains_everything_but_the_first_token():
    tokenizer = tiny.tokenizer()
    example = encode(Encoder(tokenizer, "messages", True), turns("red", "blue"))
    assert trained_runs(tokenizer, example) == ["user\nred<|close|>\n<|open|>assistant\nblue<|close|>"]


@pytest.mark.full
def test_real_tokenizers():
    smol = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    example = encode(Encoder(smol, "messages", False), turns("Hi", "Hello  there.", "assistant\n", "Yes?"))
    assert trained_runs(smol, example) == ["Hello  there.<|im_end|>", "Yes?<|im_end|>"]
    gpt2 = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    example = encode(Encoder(gpt2, "prompt_completion", False), turns("Q: two?\nA:", "   2"))
    assert trained_runs(gpt2, example) == ["   2<|endoftext|>"]
