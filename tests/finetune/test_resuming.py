"""The same command again: after a signal, a kill, a change of mind, and the end."""

import json
import os
import shutil
import signal
import time
from functools import partial

import pytest
from finetune import plain, tiny
from finetune.jobs import Running, before_call, finish, rank_runs, results, run, saved_steps

from phalanx.engine import Engine
from phalanx.finetune import stopping
from phalanx.runtime import signals
from support.ranks import run_ranks

FULL = pytest.mark.full


def at(*moment, **rank):
    return [partial(before_call, *moment, **rank)]


def write_random_job(folder, **keys):
    """Dropout, shuffling, a schedule, and validations of three batches. An epoch has 4 of the 10 steps."""
    model = tiny.save(folder / "base", "gpt2", **tiny.DROPOUT)
    keys = {"batch_size": 3, "max_steps": 10, "optimizer": {"lr": 0.01}, "schedule": {"name": "cosine"}, **keys}
    return tiny.write_job(folder, rows=18, model=model, data={"validation": 7, "packed": False}, **keys)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run(job := write_random_job(folder, checkpoint={"every": 3}))
    assert saved_steps(folder / "out") == [9, 10]
    return job, folder / "out"


def test_signals_and_a_kill_change_no_bit_and_repeat_no_line(unbroken, tmp_path):
    job, expected = unbroken
    again = partial(run, job, f"output_dir={tmp_path}")

    # Hazard 21: in the first of three batches of a validation, at the end of an epoch, and to one rank.
    stopped = again(first=at("eval_step", 1, signal.SIGUSR1, rank=1), code=75)
    assert stopped.err == "phalanx: stopped by SIGUSR1, and saved step 4 of 10; run the same command to go on\n"
    assert saved_steps(tmp_path) == [3, 4]
    assert "validation_loss" not in tiny.read_metrics(tmp_path)[3]

    killed = again(first=at("train_step", 4, signal.SIGKILL, rank=1), code=None)
    assert killed.codes == [1, -signal.SIGKILL]
    assert (saved_steps(tmp_path), len(tiny.read_metrics(tmp_path))) == ([4, 6], 7)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')

    done = again()
    assert ("resuming after step 6 of 10" in done.out, "changed" in done.out, done.err) == (True, False, "")
    assert results(tmp_path) == results(expected)


@FULL
@pytest.mark.parametrize("number", signals.STOP_SIGNALS)
@pytest.mark.parametrize(
    ("ranks", "engine"),
    [
        (1, {"precision": "fp32"}),
        (3, {"zero": {"stage": 1}, "precision": "bf16", "transport": "torch"}),
        (2, {"zero": {"offload_optimizer": "cpu", "offload_params": "cpu"}, "activation_checkpointing": True}),
    ],
)
def test_each_signal_saves_on_each_layout(tmp_path, number, ranks, engine):
    job = write_random_job(tmp_path, engine=engine)
    run(job, f"output_dir={tmp_path}/unbroken", ranks=ranks)
    assert f"stopped by {number.name}" in run(job, ranks=ranks, first=at("train_step", 6, number), code=75).err
    assert "only the export" not in run(job, ranks=ranks, first=at("train_step", 4, number), code=75).out
    assert saved_steps(tmp_path / "out") == [6, 10]
    run(job, ranks=ranks)
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


def test_a_job_under_nohup_ignores_sighup(unbroken, tmp_path):
    nohup = partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    run(
        unbroken[0],
        f"output_dir={tmp_path}",
        "max_steps=2",
        ranks=1,
        first=[nohup, *at("train_step", 1, signal.SIGHUP)],
    )
    assert len(results(tmp_path)[0]) == 2


def test_other_ranks_another_learning_rate_and_more_epochs_are_applied_and_announced(tmp_path):
    keys = plain.KEYS | {"schedule": {"warmup_steps": 0}}
    job = tiny.write_job(tmp_path, rows=25, batch_size=4, **keys)
    run(job, ranks=3, first=at("train_step", 2, signal.SIGTERM), code=75)
    moved = shutil.copy(tmp_path / "chats.jsonl", tmp_path / "moved.jsonl")
    done = run(job, "optimizer.lr=0.03", "epochs=2", "engine.zero.stage=1", f"data.path={moved}")
    assert [line for line in done.out.splitlines() if line.startswith("changed: ")] == [
        "changed: ranks were 3 and are now 2",
        f'changed: data.path was "{tmp_path}/chats.jsonl" and is now "{moved}"',
        "changed: epochs was null and is now 2",
        "changed: optimizer.lr was 0.1 and is now 0.03",
        "changed: engine.zero.stage was 3 and is now 1",
    ]
    plain.assert_plain_loop_agrees(
        tmp_path, plain.packed_rows(25), 4, 2, rate=lambda step, _: 0.1 if step < 2 else 0.03
    )


def snapshot(folder):
    """Without the records, to which every run adds its own."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_relative_to(folder / "records"))
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def test_a_changed_weight_decay_takes_effect(unbroken, tmp_path):
    job, finished = unbroken
    shutil.copytree(finished / "checkpoints", tmp_path / "checkpoints")
    # At this rate and decay, an update first multiplies each weight by 0, and then moves it by about the rate.
    settings = ["schedule.name=constant", "optimizer.lr=0.001", "optimizer.weight_decay=1000"]
    [out] = finish(1, [job, f"output_dir={tmp_path}", "max_steps=11", *settings])
    assert "changed: optimizer.weight_decay was null and is now 1000" in out
    assert max(weight.abs().max() for weight in plain.load(tmp_path / "model").parameters()) < 0.01


def test_other_changes_are_refused_and_touch_nothing(unbroken, tmp_path):
    job, finished = unbroken
    out = shutil.copytree(finished, tmp_path / "out", ignore=shutil.ignore_patterns("model"))
    data = finished.with_name("chats.jsonl")
    (tmp_path / "edited.jsonl").write_text(data.read_text().replace("river", "stone", 1))
    cases = {
        "batch_size=2": "because batch_size was 3 and is now 2",
        "seed=1": "seed was 0 and is now 1",
        "data.validation=6": "data.validation was 7 and is now 6",
        "data.packed=true": "data.packed was false and is now true",
        f"data.path={tmp_path}/edited.jsonl": "the data has changed",
        f"model={tiny.save(tmp_path / 'other', 'gpt2')}": "model was",
        "from_scratch=true": "from_scratch was false",
        "optimizer.name=sgd": 'optimizer.name was "adamw" and is now "sgd"',
        "lora.rank=2": "lora was null",
        "optimizer.lr=0.5": "with no step left to train, but optimizer.lr was 0.01 and is now 0.5",
        "engine.precision=fp16": "with no step left to train, but engine.precision was",
        "epochs=1": "set max_steps=10 epochs=null to export it",
        "max_steps=9": "holds a job at step 10, and this one ends at step 9",
    }
    before = snapshot(out)
    [outcomes] = run_ranks(1, rank_runs, *([job, f"output_dir={out}", override] for override in cases))
    for (code, _, err), message in zip(outcomes, cases.values(), strict=True):
        assert (code, err.count("\n")) == (2, 1), err
        assert message in err
    assert snapshot(out) == before


def edit_the_config_between_runs(job, config):
    rank_runs([job])
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attention_dropout": 0.5}))
    return rank_runs([job])[0]


def test_an_edited_model_config_is_refused(tmp_path):
    job = tiny.write_job(tmp_path)
    [(code, _, err)] = run_ranks(1, edit_the_config_between_runs, job, tmp_path / "base/config.json")
    assert (code, f"the config.json of {tmp_path}/base has changed" in err) == (2, True)


def test_a_finished_job_does_no_harm(unbroken, tmp_path):
    job, finished = unbroken
    out = shutil.copytree(finished, tmp_path / "out")
    before = snapshot(out)
    runs = [[job], [str(out / "resolved.yaml")], [job, "engine.zero.stage=1"], [job, "max_steps=12"]]
    [outcomes] = run_ranks(1, rank_runs, *([*each, f"output_dir={out}"] for each in runs))
    same, resolved, layout, longer = outcomes
    assert same == resolved == (0, f"this job finished at step 10, and its model is in {out}/model\n", "")
    assert layout == (
        0,
        f"engine.zero.stage was 3 and is now 1, which leaves the finished model as it is\n{same[1]}",
        "",
    )
    assert (longer[0], "holds a finished job, but max_steps was 10 and is now 12" in longer[2]) == (2, True)
    assert "move its model/ away and raise epochs or max_steps" in longer[2]
    assert snapshot(out) == before

    os.truncate(out / "model/model.safetensors", 1000)
    [[(code, _, err)]] = run_ranks(1, rank_runs, [job, f"output_dir={out}"])
    assert (code, "model.safetensors is not as it was saved" in err) == (2, True)


def test_a_job_that_is_cut_short_exports_with_another_warm_up_and_other_spellings(tmp_path):
    job = tiny.write_job(tmp_path, epochs=40, lora={"targets": ["q_proj", "v_proj"]})
    run(job, ranks=1, first=at("train_step", 2, signal.SIGTERM), code=75)
    same = ["model=base/", "data.path=./chats.jsonl", "lora.targets=[v_proj,q_proj]"]
    here = [partial(os.chdir, tmp_path)]
    out = run(job, *same, "max_steps=2", "epochs=null", "lora.merge=true", ranks=1, first=here).out
    changed = {line.split()[1] for line in out.splitlines() if line.startswith("changed: ")}
    assert changed == {"epochs", "max_steps", "schedule.warmup_steps", "lora.merge"}


def test_an_adapter_goes_on_from_a_base_model_that_has_moved(tmp_path):
    job, out = tiny.write_job(tmp_path, max_steps=3, lora={"rank": 2}, engine={"precision": "fp32"}), tmp_path / "out"
    run_ranks(1, rank_runs, [job, f"output_dir={tmp_path / 'whole'}"], [job, "max_steps=2"])
    shutil.rmtree(out / "model")
    moved = f"model={shutil.move(tmp_path / 'base', tmp_path / 'moved')}"
    [outcomes] = run_ranks(1, rank_runs, [job, moved], [job, moved])
    assert [code for code, _, _ in outcomes] == [0, 0], outcomes
    name = "model/adapter_model.safetensors"
    assert (out / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert json.loads((out / "model/adapter_config.json").read_text())["base_model_name_or_path"].endswith("moved")


def test_damage_is_named_with_a_remedy(unbroken, tmp_path):
    job, finished = unbroken
    out = shutil.copytree(finished, tmp_path / "out")
    os.truncate(out / "model/phalanx.json", 100)
    err = run(job, f"output_dir={out}", ranks=1, code=2).err
    assert (f"{out}/model/phalanx.json cannot be read: Invalid JSON" in err, f"move {out}/model away" in err) == (1, 1)
    shutil.rmtree(out / "model")
    for file in out.glob("checkpoints/*/rank-00001*"):
        os.truncate(file, 100)
    err = run(job, f"output_dir={out}", code=2).err
    assert (err.count("\n"), f"move {out}/checkpoints away to start again" in err) == (1, True)


def test_a_job_that_starts_over_sets_the_earlier_files_aside(unbroken, tmp_path):
    earlier = {"metrics.jsonl": "a", "metrics.1.jsonl": "b", "resolved.yaml": "c"}
    for name, text in earlier.items():
        (tmp_path / name).write_text(text)
    out = run(unbroken[0], f"output_dir={tmp_path}", "max_steps=1", ranks=1).out
    assert f"the earlier metrics.jsonl is now {tmp_path}/metrics.2.jsonl" in out
    assert [(tmp_path / name).read_text() for name in ("metrics.2.jsonl", "metrics.1.jsonl", "resolved.1.yaml")] == [
        *earlier.values()
    ]


@FULL
def test_a_damaged_checkpoint_gives_way_to_the_one_before(unbroken, tmp_path):
    job, finished = unbroken
    out = shutil.copytree(finished, tmp_path / "out", ignore=shutil.ignore_patterns("model"))
    os.truncate(next(out.glob("checkpoints/*-step-10/rank-00001*")), 100)
    done = run(job, f"output_dir={out}")
    assert ("is damaged" in done.err, "resuming after step 9" in done.out) == (True, True)
    assert results(out) == results(finished)


def tick_a_minute_a_step():
    class Clock:
        now = 0

        @classmethod
        def monotonic(cls):
            return cls.now

    usual, stopping.time = Engine.train_step, Clock

    def train_step(engine, *batch):
        Clock.now += 60 if engine.is_main else 45
        return usual(engine, *batch)

    Engine.train_step = train_step


def test_rank_0s_clock_decides_when_to_save(unbroken, tmp_path):
    keys = ["checkpoint.every=4min", "checkpoint.keep=9"]
    run(unbroken[0], f"output_dir={tmp_path}", *keys, first=[tick_a_minute_a_step])
    assert saved_steps(tmp_path) == [4, 8, 10]


def hang(flag):
    flag.touch()
    time.sleep(600)


def test_a_signal_while_starting_ends_the_job_at_once(unbroken, tmp_path):
    first = at("predict", 1, partial(hang, tmp_path / "waiting"), rank=1)  # so rank 0 waits inside a collective
    with Running(unbroken[0], f"output_dir={tmp_path}/out", first=first) as job:
        assert job.wait_for((tmp_path / "waiting").exists)
        job.processes[0].terminate()
        assert job.wait_for(lambda: job.codes[0] is not None)
        job.processes[1].terminate()
        codes, _, err = job.wait()
    assert (codes, err.splitlines()[0]) == ([75, 75], "phalanx: stopped by SIGTERM while starting; nothing is lost")
    assert os.listdir(tmp_path / "out") == ["records"]


@FULL
def test_only_a_second_ctrl_c_abandons_a_save(unbroken, tmp_path):
    first = [*at("train_step", 1, signal.SIGINT), *at("save", 1, partial(hang, tmp_path / "waiting"))]
    with Running(unbroken[0], f"output_dir={tmp_path}/out", ranks=1, first=first) as job:
        assert job.wait_for((tmp_path / "waiting").exists)
        job.processes[0].terminate()
        time.sleep(signals.REPEAT_SECONDS + 0.2)
        assert job.codes == [None]
        os.kill(job.processes[0].pid, signal.SIGINT)
        codes, _, err = job.wait()
    assert (codes, err.splitlines()[-1]) == ([130], "phalanx: stopped at once by a second Ctrl-C")


def end_the_reader_and_press_ctrl_c():
    reader, writer = os.pipe()
    os.close(reader)
    for number in (1, 2):
        os.dup2(writer, number)
    signal.raise_signal(signal.SIGINT)


def test_ctrl_c_saves_although_it_has_ended_the_reader_of_the_log(unbroken, tmp_path):
    run(unbroken[0], f"output_dir={tmp_path}", first=at("train_step", 1, end_the_reader_and_press_ctrl_c), code=75)
    assert saved_steps(tmp_path) == [1]
