import os
import re

import pytest
from finetune import tiny
from typer.testing import CliRunner

from phalanx import DataError
from phalanx.cli import app, preview


def show(tmp_path, rows, *overrides):
    job = tiny.write_job(tmp_path, data={"path": tiny.write_lines(tmp_path / "a.jsonl", rows)})
    (tmp_path / "base" / "model.safetensors").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("phalanx.cli.library_logs.silence_libraries", lambda: None)  # it would outlast the test
        result = CliRunner().invoke(app, ["train", job, "--preview", *overrides], catch_exceptions=False)
    assert result.exit_code == 0 and not os.path.exists(tmp_path / "out")
    return result.output.replace(f"{tmp_path}/", "")


def chat(*contents):
    return {"messages": tiny.conversation(*contents)}


def test_samples_are_shown_as_they_are_trained_with_the_first_of_each_warning(tmp_path):
    rows = [chat("red", "blue\nthe"), *[chat("a", "a")] * 5, chat("a", "0123456789"), chat("a", ""), chat("a", "")]
    out = show(tmp_path, rows, "data.max_length=14", "data.validation=2")
    first, _, _, cut, dropped, counts = out.split("\n\n")
    assert first.splitlines() == [
        "a.jsonl, line 1: 14 tokens, 5 trained",
        r"context | <|open|>user\n",
        r"context | red<|close|>\n",
        r"context | <|open|>assistant\n",
        r"trained > blue\n",
        "trained > the<|close|>",
    ]
    assert cut.startswith("a.jsonl, line 7: 14 tokens, 5 trained; cut at") and cut.endswith("trained > 01234")
    assert dropped == "a.jsonl, line 8: dropped for having no answer"
    assert counts.splitlines() == [
        "a.jsonl: 7 samples of messages data, 2 for validation",
        "83 tokens, 20 trained",
        "warning: 1 sample cut at data.max_length 14 (first: line 7)",
        "warning: 2 samples dropped for having no answer (first: line 8)",
    ]


def test_nothing_in_the_data_reaches_the_terminal(tmp_path):
    hostile = "\x1b]0;t\x07\r\x9b\u202e"
    out = show(tmp_path, [{**chat("é字", hostile), hostile: 1}])
    assert r"trained > \x1b]0;t\x07\r\x9b\u202e<|close|>" in out and "é字" in out
    assert all(line.isprintable() for line in out.split("\n"))
    with pytest.raises(DataError, match=re.escape(r"among text, a\x1b, A\x1b")):
        show(tmp_path, [{"text": "ab", "a\x1b": 1, "A\x1b": 2}])


def test_only_the_start_of_a_long_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(preview, "MOST_SAMPLES", 10)
    out = show(tmp_path, [{"text": "red blue"}] * 300 + ["never reached"], "data.validation=100")
    assert "a.jsonl: 10 samples of text data, in the first 10 samples; the preview reads no further" in out
