"""Runs the code of the README, the guide and the examples as written. A tiny model takes the Hub model's name."""

import contextlib
import io
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from finetune import tiny
from manual_pages import GUIDE, README, REFERENCE, ROOT, code_blocks, commands, files
from safetensors.torch import load_file

import phalanx
from phalanx.cli.jobs import open_job
from phalanx.parallel.pipeline.schedule import Costs, StageGraph, orders, pipeline_training, verify
from support.ranks import run_ranks
from support.slurm import batch_variables, task_variables

EXAMPLES = ROOT / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMANDS, FILES = commands(README), files(README)


def write_program(path, text):
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def shell(tmp_path):
    """Runs a command in `tmp_path`, offline, and returns what it printed."""
    (programs := tmp_path / "bin").mkdir()
    write_program(programs / "phalanx", f'exec "{sys.executable}" -m phalanx "$@"')

    def run(command, **variables):
        env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1", **variables}
        ended = subprocess.run(["bash", "-c", command], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert ended.returncode == 0, f"{command}\n{ended.stdout}{ended.stderr}"
        return ended.stdout

    return run


def follow_readme(shell, folder, file, *subcommands):
    (folder / file).write_text(FILES[file])
    return [shell(command) for command in COMMANDS if command.split()[1] in subcommands]


def assert_trained(base, trained):
    before, after = (load_file(folder / "model.safetensors") for folder in (base, trained))
    assert before.keys() == after.keys()
    assert not any(torch.equal(before[name], after[name]) for name in before)


def test_the_tests_here_cover_the_readmes_blocks():
    assert list(FILES) == ["job.yaml", "train.py"]
    one_line, *whole_files = code_blocks(README, "yaml", "python")
    assert list(FILES.values()) == whole_files
    assert all(line.partition("  #")[0] in files(GUIDE / "trainer.md")["sft.py"] for line in one_line.splitlines())
    assert [" ".join(command.split()[:2]) for command in COMMANDS] == [
        *("make demo", "make test"),
        *(f"phalanx {name}" for name in ("plan", "train", "report", "doctor", "run")),
    ]


@pytest.mark.slow
def test_the_readmes_script_learns(shell, tmp_path):
    [printed] = follow_readme(shell, tmp_path, "train.py", "run")
    losses = [float(loss) for loss in re.findall(r"\d\.\d+(?=\d\.|\s)", printed)]  # two ranks' lines may run together
    assert len(losses) == 2 * 16
    assert losses[-1] < losses[0] / 2
    assert load_file(tmp_path / "trained" / "model.safetensors")["0.weight"].shape == (64, 16)


@pytest.mark.slow
def test_the_readmes_job_is_planned_trained_drawn_and_examined(shell, tmp_path):
    tiny.save(tmp_path / MODEL, max_position_embeddings=512)
    shutil.copy(EXAMPLES / "demo" / "questions.jsonl", tmp_path / "train.jsonl")
    plan, _, _, verdict = follow_readme(shell, tmp_path, "job.yaml", "plan", "train", "report", "doctor")
    assert re.search(r"^1\. data 2", plan, re.MULTILINE)
    assert_trained(tmp_path / MODEL, tmp_path / "runs/example/model")
    assert "No problem found" in (tmp_path / "runs/example/report.html").read_text("utf-8")
    assert verdict.startswith("healthy")


@pytest.mark.slow
def test_the_demo_answers_before_and_after(shell, tmp_path):
    tiny.save(tmp_path / MODEL, max_position_embeddings=512)
    shutil.copytree(EXAMPLES / "demo", tmp_path / "examples" / "demo")  # it writes beside its examples/
    printed = shell(f'"{sys.executable}" examples/demo/demo.py max_steps=3')
    labels = re.findall(r"^ *(question|before|after)  ", printed, re.MULTILINE)
    assert labels == ["question", "before"] * 2 + ["question", "before", "after"] * 2
    assert_trained(tmp_path / MODEL, tmp_path / "runs/demo/model")


@pytest.mark.slow
def test_the_batch_script_trains_as_a_task_of_srun(shell, tmp_path):
    """This srun starts one task. tests/cli/real_slurm.sh has a real one."""
    variables = " ".join(f"{name}='{value}'" for name, value in task_variables(0, [1], "localhost").items())
    write_program(tmp_path / "bin" / "srun", f'while [[ $1 == --* ]]; do shift; done\nexec env {variables} "$@"')
    job, script = tiny.write_job(tmp_path, batch_size=1), EXAMPLES / "slurm" / "train.sbatch"
    shell(f'bash "{script}" "{job}" max_steps=2', **batch_variables([1], "localhost"))
    assert [line["step"] for line in tiny.read_metrics(tmp_path / "out")] == [1, 2]
    assert_trained(tmp_path / "base", tmp_path / "out" / "model")


def run_script(folder, script, *arguments):
    """Runs a script as `__main__` on one rank, and returns what it printed."""
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.argv = [str(script), *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(script), run_name="__main__")
    return printed.getvalue()


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda script: script.name)
def test_every_example_script_runs_and_prints_a_finite_loss(script, tmp_path):
    arguments = ["--epochs", "1"] if script.name == "digits.py" else []
    if script.name == "gpt2_offload.py":
        arguments = ["out", "--steps", "1", "--model", tiny.save(tmp_path / "base", "gpt2")]
    [printed] = run_ranks(1, run_script, tmp_path, script, *arguments)
    assert re.search(r"loss(es:)? \d+\.\d+", printed), printed
    assert not re.search(r"\b(nan|inf)\b", printed), printed


@pytest.mark.parametrize("job", sorted(EXAMPLES.glob("**/*.yaml")), ids=lambda job: job.parent.name)
def test_every_example_job_is_valid(job):
    assert open_job(str(job), []).remarks == []


def test_no_example_escapes_the_tests_above():
    others = {path for path in EXAMPLES.glob("**/*.*") if path.suffix not in (".yaml", ".pyc")}
    tested_by_name = {EXAMPLES / name for name in ("demo/demo.py", "demo/questions.jsonl", "slurm/train.sbatch")}
    tested_by_name |= {EXAMPLES / "trainer/gpt2.py", EXAMPLES / "trainer/zero3_offload.json"}  # in tests/integrations
    assert others - set(EXAMPLES.glob("*.py")) == tested_by_name


def write_files(page, folder):
    for name, text in files(page).items():
        (folder / name).write_text(text)


def test_the_guides_job_is_valid(tmp_path):
    write_files(GUIDE / "finetune.md", tmp_path)
    assert open_job(str(tmp_path / "job.yaml"), []).job.output_dir == "runs/first"


@pytest.mark.slow
def test_the_guides_first_fine_tune_ends_with_a_model_that_answers(shell, tmp_path):
    tiny.save(tmp_path / MODEL, max_position_embeddings=512)
    shutil.copy(EXAMPLES / "demo" / "questions.jsonl", tmp_path / "train.jsonl")
    write_files(GUIDE / "finetune.md", tmp_path)
    preview, _, report = (shell(command) for command in commands(GUIDE / "finetune.md"))
    assert "trained > " in preview
    assert "runs/first/report.html" in report
    assert_trained(tmp_path / MODEL, tmp_path / "runs/first/model")
    assert "assistant" in shell(f'"{sys.executable}" generate.py')


def test_the_guides_script_learns_and_a_second_run_resumes_at_its_end(tmp_path):
    write_files(GUIDE / "script.md", tmp_path)
    printed, silent = run_ranks(2, run_script, tmp_path, "train.py")
    first, _, last = map(float, re.findall(r"validation loss (\S+)", printed))
    assert last < first < 0.2  # the targets have a variance of 0.43
    assert silent == ""
    trained = (tmp_path / "trained" / "model.safetensors").read_bytes()
    assert run_ranks(1, run_script, tmp_path, "train.py") == [""]
    assert (tmp_path / "trained" / "model.safetensors").read_bytes() == trained


def test_the_guides_trainer_script_saves_a_trained_model(tmp_path):
    tiny.save(tmp_path / MODEL, max_position_embeddings=512)
    shutil.copy(EXAMPLES / "demo" / "questions.jsonl", tmp_path / "train.jsonl")
    write_files(GUIDE / "trainer.md", tmp_path)
    run_ranks(1, run_script, tmp_path, "sft.py", env={"HF_HUB_DISABLE_TELEMETRY": "1", "RANK": "0", "WORLD_SIZE": "1"})
    assert_trained(tmp_path / MODEL, tmp_path / "runs/sft/model")


def run_until_sigterm(folder, step):
    """Runs the guide's script, which gets SIGTERM just before `step`. Returns its exit code."""
    train_step = phalanx.Engine.train_step

    def signalled_step(engine, *batch):
        if engine.steps + 1 == step:
            signal.raise_signal(signal.SIGTERM)
        return train_step(engine, *batch)

    with mock.patch.object(phalanx.Engine, "train_step", signalled_step), pytest.raises(SystemExit) as stopped:
        run_script(folder, "train.py")
    return stopped.value.code


@pytest.mark.parametrize("step", [20, 32], ids=["in an epoch", "at its end"])
def test_the_guides_script_resumes_after_sigterm_with_the_same_result(step, tmp_path):
    folders = uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    for folder in folders:
        folder.mkdir()
        write_files(GUIDE / "script.md", folder)
    assert run_ranks(1, run_until_sigterm, resumed, step) == [75]
    for folder in folders:
        run_ranks(1, run_script, folder, "train.py")
    assert (resumed / "trained/model.safetensors").read_bytes() == (
        uninterrupted / "trained/model.safetensors"
    ).read_bytes()


def test_the_schedule_that_the_manual_adds_compiles_and_verifies(monkeypatch):
    function, entry, *_ = code_blocks(REFERENCE / "extending.md", "python")
    scope = dict(vars(orders))
    exec(function, scope)
    monkeypatch.setitem(orders.SCHEDULES, "eager", eval(f"{{{entry}}}", scope)["eager"])
    graph, costs = StageGraph((0, 1, 2)), Costs((1, 1, 1), (2, 2, 2), (0, 0, 0))
    programs = pipeline_training("eager", graph, 6, costs)
    verify(programs, graph, 6)
    assert programs != pipeline_training("1f1b", graph, 6, costs)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_migrated_script_ends_with_the_weights_of_the_original(wrapper, shell, tmp_path):
    write_files(GUIDE / "migrating.md", tmp_path)
    shell(f"phalanx run --nproc 2 {wrapper}_before.py")
    run_ranks(2, run_script, tmp_path, f"{wrapper}_after.py")
    before = torch.load(tmp_path / f"{wrapper}_before.pt")
    after = load_file(tmp_path / f"{wrapper}_after" / "model.safetensors")
    torch.testing.assert_close(after, dict(before), rtol=0, atol=1e-5)
    initial = runpy.run_path(str(tmp_path / "problem.py"))["model"].state_dict()
    assert all((initial[name] - after[name]).abs().max() > 1e-3 for name in initial)
