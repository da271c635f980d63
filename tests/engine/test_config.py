"""The engine's config: the forms that it takes, and the message for each mistake."""

import subprocess
import sys

import pytest
from torch import nn

import phalanx
from phalanx.config import as_config
from phalanx.config.sections import read_settings


def test_a_config_is_an_object_a_dict_or_a_file(tmp_path):
    expected = phalanx.Config(zero={"stage": 2}, clip_grad_norm=1e-1)
    (tmp_path / "a.yaml").write_bytes("\ufeffzero: {stage: 2}\r\nclip_grad_norm: 1e-1\r\n".encode())
    (tmp_path / "a.json").write_text(expected.model_dump_json())
    (tmp_path / "b.yaml").write_text("engine: {zero: {stage: 2}, clip_grad_norm: 0.1}")
    for config in (expected, expected.model_dump(), tmp_path / "b.yaml", tmp_path / "a.yaml", str(tmp_path / "a.json")):
        assert as_config(config) == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero": {"stag": 3}}, "zero.stag: unknown key; did you mean 'stage'?"),
        ({"zero": {"stage": 4}}, "zero.stage: should be less than or equal to 3, not 4"),
        ({"zero": {"stage": True}}, "zero.stage: should be a valid integer, not True"),
        ({"zero": 3}, "zero: should hold keys and values, not 3"),
        ({"clip_grad_norm": 0}, "clip_grad_norm: should be greater than 0, not 0"),
        ({"device": "gpu"}, "device: should be auto, cpu, cuda or cuda:N, not 'gpu'"),
        ({"device": "cuda:99"}, "device: cuda:99 was asked for"),
        ({"data_size": 2}, "data_size: 2 is more than the 1 ranks of this job"),
        ({"zero": {"replicas": 2}}, "zero.replicas: 2 does not divide the 1 data ranks; try 1"),
        ({"zero": {"offload_params": "cpu"}}, "zero.offload_params: only stage 3 can offload parameters"),
        ({"zero": {"offload_optimizer": "disk"}}, "zero.offload_dir: offload to disk needs a folder"),
        ({"loss_scale": {"initial": 2, "minimum": 4}}, "loss_scale: initial 2 is below the minimum of 4"),
        ({"engine": {}, "batch_size": 8, "optimizer": {}}, "batch_size, optimizer: only a job has these"),
        ({"zero_optimization": {"stage": 2}}, "this is DeepSpeed's config; use phalanx.compat.deepspeed"),
        ({"train_batch_size": 8}, "this is DeepSpeed's config"),
        ({"train_batch_size": 8, "bf16": True}, "several keys are invalid"),
        ({"gradient_checkpointing": True}, "gradient_checkpointing: unknown key; use activation_checkpointing"),
        ({"learning_rate": 1}, "learning_rate: unknown key; set that in your script; only a job has optimizer.lr"),
        ({"stage": 3}, "stage: unknown key; did you mean 'zero.stage'?"),
        ({"zero": {3: 1}}, "zero.3: unknown key"),
        ("absent.yaml", "absent.yaml: No such file or directory"),
    ],
)
def test_a_bad_setting_is_named(config, message):
    with pytest.raises(phalanx.ConfigError) as caught:
        phalanx.Engine(nn.Linear(1, 1), config=config)
    assert str(caught.value).startswith(message)


@pytest.mark.parametrize(
    ("line", "message"),
    [('timeout: "2e3"', "remove the quotes"), ("run_dir: ${HOME}/runs", r"^run_dir: .*'HOME'.*write \\\$\{ .*oc\.env")],
)
def test_a_quoted_number_or_a_shell_variable_gets_a_hint(tmp_path, line, message):
    (path := tmp_path / "engine.yaml").write_text(line)
    with pytest.raises(phalanx.ConfigError, match=message):
        as_config(path)


def test_all_bad_keys_are_reported_at_once():
    zero = {"stage": 2, "replica": 2, "offload_params": "disk", "offload_optimizer": "disk"}
    values = {"zero": zero, "precision": "int8", "tensor": {"plan": {"a": "up", "b": "down"}}, "timeot": 5}
    with pytest.raises(phalanx.ConfigError) as caught:
        as_config({"engine": values, "epochs": 2})
    heading, *lines = str(caught.value).split("\n  ")
    assert heading == "several keys are invalid:"
    keys = "epochs zero.offload_params zero.offload_dir tensor.plan precision zero.replica timeot"
    assert [line.partition(":")[0] for line in lines] == keys.split()
    assert "a has the style 'up', b has the style 'down'" in lines[3]


def test_the_engine_imports_without_transformers():
    script = "import sys, phalanx; [getattr(phalanx, name) for name in phalanx.__all__]; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert "phalanx.engine" in modules
    assert not {"transformers", "datasets", "peft"} & set(modules)


def test_an_override_of_another_shape_is_refused(tmp_path):
    (path := tmp_path / "engine.yaml").write_text("pipeline: {split: [a]}")
    with pytest.raises(phalanx.ConfigError, match="incompatible"):
        read_settings(path, ["pipeline=[1]"])


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{\r\n\t"zero":\t{"stage": 2},\r\n\t"clip_grad_norm": 1E-5,\t"run_dir": "a\\/\\ud83d\\ude00"\r\n}',
        "---\r# a note\rzero:\r  stage: 2\r\rclip_grad_norm: 1e-5\rrun_dir: a/\U0001f600\rprecision: FP32",
    ],
)
def test_a_file_as_an_editor_saves_it(tmp_path, text):
    (path := tmp_path / "engine").write_bytes(text.encode())
    assert as_config(path) == phalanx.Config(zero={"stage": 2}, clip_grad_norm=0.00001, run_dir="a/\U0001f600")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"compile": true, "compile": false}', "the key compile is there twice"),
        (b"compile: true\ncompile: false", "duplicate key compile"),
        (b"zero:\n\tstage: 2", "indent with spaces, not tabs"),
        ("compile:\N{NO-BREAK SPACE}true\nzero: {stage: 2}".encode(), "no-break spaces"),
        (b"Zero: {stage: 2}", "did you mean 'zero'"),
        (b"```yaml\ncompile: true\n```", "Markdown's code fence"),
        (b"stage 2", "expected keys and values, found text"),
        ("compile: true".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_told_why(tmp_path, content, message):
    (path := tmp_path / "engine").write_bytes(content)
    with pytest.raises(phalanx.ConfigError, match=message):
        as_config(path)
