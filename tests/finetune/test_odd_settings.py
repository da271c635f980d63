"""Values and names with characters that mean something to OmegaConf or to a terminal."""

import json

import pytest
from finetune import tiny
from finetune.jobs import finish, results, run
from hypothesis import example, given, settings
from hypothesis import strategies as st

from phalanx import ConfigError
from phalanx.config.sections import as_yaml, parse_settings

PARTS = ["${", "${a}", "}", "\\", "$", "{", "a", "???", "\n", "'", '"', " ", "1e3", "010", "1:30", "é"]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PARTS), max_size=6).map("".join))
@example("\\${a}")
@example("???")
def test_any_text_is_written_so_that_it_reads_the_same(text):
    values = {"a": {"b": text, "c": [text]}}
    assert parse_settings(as_yaml(values), "job.yaml") == values


def test_resolved_yaml_runs_again_when_a_value_holds_an_interpolation(tmp_path):
    job = tiny.write_job(
        tmp_path, max_steps=1, data={"system": "echo \\${HOME} \\${seed} ${max_steps}", "max_length": 128}
    )
    finish(1, [job], [f"{tmp_path}/out/resolved.yaml", f"output_dir={tmp_path}/again"])
    assert results(tmp_path / "out") == results(tmp_path / "again")
    resolved = parse_settings((tmp_path / "again/resolved.yaml").read_text(), "resolved.yaml")
    assert resolved["data"]["system"] == "echo ${HOME} ${seed} 1"


def doubling(reference):
    return json.dumps({"k0": {"x": "a"}} | {f"k{n + 1}": {"x": reference.replace("N", str(n)) * 2} for n in range(30)})


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        (doubling("${kN.x}"), []),
        (doubling("${..kN}"), []),
        (doubling("${oc.select:kN.x,a}"), []),
        (json.dumps({f"k{n}": f"${{k{n + 1}}}" for n in range(900)}), []),
        ("a: " + "${" * 900 + "b" + "}" * 900, []),
        ("a: " + "[" * 900, []),
        ("a: 1", ["a=" + "${oc.env:A," * 900 + "b" + "}" * 900]),
    ],
    ids=range(7),
)
def test_settings_that_refer_or_nest_without_end_are_refused_at_a_limit(text, overrides):
    with pytest.raises(ConfigError, match=r"^job\.yaml: .{0,120}the limit.{0,120}$"):
        parse_settings(text, "job.yaml", overrides)


def test_ordinary_references_are_followed():
    text = "a: {b: 1, c: '${.b}', d: [x, '${e}']}\ne: ${a.c}\nf: ${a.${g}}\ng: b\nh: ${oc.env:NO_SUCH_NAME,${g}}"
    assert parse_settings(text, "job.yaml") == {
        "a": {"b": 1, "c": 1, "d": ["x", 1]},
        "e": 1,
        "f": 1,
        "g": "b",
        "h": "b",
    }


def test_control_characters_in_names_stay_out_of_the_terminal(tmp_path):
    (folder := tmp_path / "a\x1b]0;t\x07\u202e").mkdir()
    job = tiny.write_job(folder, max_steps=1)
    trained = run(job, ranks=1)
    (folder / "chats.jsonl").write_text("{")
    refused = run(job, ranks=1, code=2)
    for said in (trained.out + trained.err, refused.out + refused.err):
        assert r"a\x1b]0;t\x07\u202e/chats.jsonl" in said and said.replace("\n", "").isprintable()
