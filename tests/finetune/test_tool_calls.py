import json

import pytest
from finetune import tiny
from finetune.test_answer_masks import trained_runs
from finetune.test_data_files import corpus, write

from phalanx import DataError

CALLS = "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
OFFER = "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>\n{% endif %}"
TEMPLATE = OFFER + tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}" + CALLS)
SUM = {"name": "sum", "parameters": {"type": "object", "properties": {"of": {"maxItems": 3}}}}
SKY = {"name": "sky", "parameters": {"type": "object", "properties": {"at": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": tool} for tool in (SUM, SKY)]
MADE = [{"name": "sum", "arguments": {"of": [1, 2]}}, {"name": "sky", "arguments": {"at": "é", "up": True}}]
WRITTEN = '[sum {"of": [1, 2]}][sky {"at": "é", "up": true}]'


def openai(arguments=lambda given: given, content=None, **more):
    calls = [
        {"id": call["name"], "type": "function", "function": {**call, "arguments": arguments(call["arguments"])}}
        for call in MADE
    ]
    messages = [
        {"role": "user", "content": "red"},
        {"role": "assistant", "content": content, "tool_calls": calls, **more},
        {"role": "tool", "tool_call_id": "sum", "content": "3"},
        {"role": "tool", "tool_call_id": "sky", "content": '{"is": 1.5}'},
        {"role": "assistant", "content": "blue"},
    ]
    return {"messages": messages, "tools": TOOLS}


def sharegpt(*calls):
    turns = [("human", "red"), *calls, ("observation", "3"), ("Function", '{"is": 1.5}'), ("gpt", "blue")]
    return {"conversations": [{"from": who, "value": value} for who, value in turns], "tools": json.dumps([SUM, SKY])}


SPELLINGS = {
    "objects": openai(),
    "texts": openai(json.dumps, content=""),
    "sharegpt": sharegpt(("function_call", json.dumps(MADE))),
    "a message a call": sharegpt(*(("tool_call", json.dumps(call)) for call in MADE)),
    "functions": {"messages": openai()["messages"], "functions": [SUM, SKY]},
}


def runs(path, template=TEMPLATE, **keys):
    [example] = corpus(path, length=2048, template=template, **keys).train
    return trained_runs(tiny.tokenizer(), example)


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv", ".parquet"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_tokens_of_inference(tmp_path, name, suffix):
    found = corpus(write(tmp_path / f"a{suffix}", [SPELLINGS[name]]), length=2048, template=TEMPLATE)
    tokenizer, [example] = tiny.tokenizer(TEMPLATE), found.train
    at_inference = tokenizer.apply_chat_template(openai(content="")["messages"], tools=TOOLS)["input_ids"]
    assert example.ids.tolist() == at_inference[:-1]
    assert trained_runs(tokenizer, example) == [f"{WRITTEN}<|close|>", "blue<|close|>"]
    assert len(found.remarks) == 1 and "not used" not in found.remarks[0]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE.replace("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"), "{}<|close|>"),
        (TEMPLATE.replace("arguments | tojson", "arguments"), "{}<|close|>"),
        (
            TEMPLATE.replace(
                "]{% endfor %}<|close|>", "]{% endfor %}{{ '<s>end</s>' if m.tool_calls else '<|close|>' }}"
            ),
            "{}<s>end</s>",
        ),
        (TEMPLATE.replace("assistant\n{% endif %}", "assistant\n[t]{% else %}!{% endif %}"), "{}<|close|>"),
        (
            TEMPLATE.replace("{{ m.content }}", "{{ '[t]' if loop.last and m.tool_calls }}{{ m.content }}"),
            "{}<|close|>",
        ),
    ],
)
def test_a_call_is_trained_up_to_the_token_that_ends_it(tmp_path, template, expected):
    assert runs(write(tmp_path / "a.jsonl", [openai()]), template) == [expected.format(WRITTEN), "blue<|close|>"]


def test_calls_with_text_without_weight_and_at_the_end(tmp_path):
    path = tmp_path / "a.jsonl"
    assert runs(write(path, [openai(content="the")])) == [f"the{WRITTEN}<|close|>", "blue<|close|>"]
    assert runs(write(path, [sharegpt(("gpt", "the"), ("function_call", MADE))]))[0] == f"the{WRITTEN}<|close|>"
    assert runs(write(path, [openai(weight=0)])) == ["blue<|close|>"]
    assert "[sum" not in "".join(runs(path, train_on_prompt=True))
    older = {"role": "assistant", "content": None, "function_call": {"name": "sum", "arguments": '{"of": 1.50}'}}
    assert runs(write(path, [{"prompt": "red", "completion": [older]}])) == ['[sum {"of": 1.5}]<|close|>']


def test_a_result_may_be_json_and_is_matched_with_its_call(tmp_path):
    row = openai()
    row["messages"][2:4] = [{**row["messages"][3], "content": {"is": [1.5, None]}}, {"role": "tool", "content": 3}]
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.name }}:{{ m.content }}")
    [example] = corpus(write(tmp_path / "a.jsonl", [row]), length=2048, template=template).train
    assert 'sky:{"is": [1.5, null]}<|close|>\n<|open|>tool\nsum:3<' in tiny.tokenizer().decode(example.ids)


@pytest.mark.parametrize("train_on_prompt", [False, True])
@pytest.mark.parametrize(
    ("template", "message"),
    [
        (OFFER + tiny.CHATML, "leaves out a tool call in message 2"),
        (TEMPLATE.replace("m.tool_calls", "(m.tool_calls or [])[:1]"), "leaves out a tool call in message 2"),
        (TEMPLATE.replace("{{ c.function.arguments | tojson }}", ""), "leaves out a tool call in message 2"),
        (TEMPLATE.removeprefix(OFFER), "leaves out the tools"),
        (
            TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"),
            "leaves out the tool's result in message 3",
        ),
        (None, "has no chat template"),
    ],
)
def test_a_template_that_drops_anything_of_tools_is_refused(tmp_path, template, message, train_on_prompt):
    with pytest.raises(DataError, match=f"a.jsonl, line 1: .*{message}"):
        runs(write(tmp_path / "a.jsonl", [openai()]), template, train_on_prompt=train_on_prompt)


def test_a_dropped_turn_is_refused_even_if_its_text_is_elsewhere(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"system": "red", "prompt": "red", "completion": "blue"}])
    template = tiny.CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(DataError, match=r"line 1: .* leaves out a message by the system"):
        corpus(path, template=template)
    found = corpus(path, template=template, ignore=["omissions"])
    assert found.remarks[1:] == [
        "warning: 1 sample trained without the text of a message by the system, which the chat template leaves out "
        "(first: line 1)"
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (openai(lambda _: "{'of': 1}"), "message 2: the arguments of 'sum' are not a JSON object"),
        (openai(lambda _: '{"a": 1, "a": 2}'), "'a' is given twice"),
        (openai(lambda _: {"a": "\ud83d"}), "half of a surrogate pair"),
        (sharegpt(("function_call", "sum(1, 2)")), "message 2: a tool call should be a JSON object"),
        (sharegpt(("function_call", '{"name": "sum", "input": {}}')), "message 2: a tool call should hold a name and"),
        ({**openai(), "tools": [{"type": "web_search"}]}, "each of 'tools' should have a name"),
        ({**openai(), "functions": [SUM]}, "both 'tools' and 'functions'"),
        (openai(role="user"), "message 2: only an assistant calls tools"),
    ],
)
def test_faults_name_the_line_and_the_message(tmp_path, row, message):
    with pytest.raises(DataError, match=f"a.jsonl, line 1: .*{message}"):
        runs(write(tmp_path / "a.jsonl", [row]))
