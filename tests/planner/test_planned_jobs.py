"""Jobs that the planner lays out, or refuses, on real ranks."""

import functools
import shutil
import signal

import pytest
from finetune import tiny
from finetune.jobs import before_call, finish, rank_runs, results, run
from planner.planning import EIGHT_B, Planner, write_job

from phalanx.finetune.config import read_job
from phalanx.finetune.planner import auto_layout
from phalanx.finetune.planner.candidate import Layout
from phalanx.runtime.host_memory import memory_limit
from support.ranks import run_ranks

FULL = pytest.mark.full


@pytest.mark.parametrize(
    ("kind", "sizes", "keys", "ranks"),
    [
        ("llama", {"tie_word_embeddings": True}, {}, 2),
        pytest.param("llama", {}, {"lora": {"rank": 2}}, 4, marks=FULL),
        pytest.param("gpt2", {}, {}, 2, marks=FULL),
        pytest.param("mixtral", {"num_local_experts": 4}, {}, 2, marks=FULL),
        pytest.param("mixtral", {"num_local_experts": 4}, {"lora": {"rank": 2}}, 2, marks=FULL),
        pytest.param("llama", {}, {}, 3, marks=FULL),
    ],
)
@pytest.mark.timeout(600)
def test_every_listed_layout_trains_to_the_same_losses(tmp_path, kind, sizes, keys, ranks):
    model = tiny.save(tmp_path / "base", kind, num_hidden_layers=4, **sizes)
    path = tiny.write_job(tmp_path, rows=60, model=model, max_steps=2, engine={"precision": "fp32"}, **keys)
    planner = Planner(path, devices=ranks)
    found = planner.ranked()
    planner.pins = {"recomputes": True, "sequence_parallel": True, "offload_optimizer": "cpu", "stage": 3}
    found += planner.ranked()
    pasted = [each.layout.overrides(planner.job.engine, every=False, kept=()) for each in found]
    jobs = [[path, *overrides, f"output_dir={tmp_path}/{number}"] for number, overrides in enumerate(pasted)]
    assert [code for code, *_ in run_ranks(ranks, rank_runs, *jobs, limit=560)[0]] == [0] * len(jobs)
    first, *others = ([line["loss"] for line in tiny.read_metrics(tmp_path / str(n))] for n in range(len(jobs)))
    assert len(others) > 4 and others == [pytest.approx(first, rel=1e-5)] * len(others)


def test_auto_takes_a_plan_resumes_with_it_and_knows_a_finished_job(tmp_path):
    path, out = tiny.write_job(tmp_path, rows=60, engine="auto", max_steps=4, batch_size=4), tmp_path / "out"
    stop = functools.partial(before_call, "train_step", 2, signal.SIGTERM)
    assert run(path, code=75, first=[stop]).out.count("engine: auto chose data") == 1
    shutil.copytree(out, tmp_path / "moved")
    pinned = [path, "engine.zero.stage=2", "engine.micro_batch_size=1", f"output_dir={tmp_path}/pinned"]
    resumed, again, *_ = finish(2, [path], [path], [path, f"output_dir={tmp_path}/unbroken"], pinned)
    assert "keeps the layout" in resumed and "resuming after step 2" in resumed and "changed" not in resumed
    assert again.startswith("this job finished")
    assert results(out) == results(tmp_path / "unbroken")
    engine = read_job(f"{tmp_path}/pinned/resolved.yaml").engine
    assert (engine.zero.stage, engine.micro_batch_size, engine.clip_grad_norm) == (2, 1, 1.0)
    alone, finished = finish(1, [path, f"output_dir={tmp_path}/moved"], [path])
    assert "chose data 1" in alone and "resuming after step 2" in alone and finished.startswith("this job finished")


def test_auto_plans_again_if_the_last_layout_needs_a_folder_that_is_no_longer_named(tmp_path):
    path = tiny.write_job(tmp_path, rows=60, engine="auto", max_steps=2, batch_size=4)
    on_disk = ["engine.zero.offload_optimizer=disk", f"engine.zero.offload_dir={tmp_path}/ssd"]
    finish(1, [path, *on_disk])
    [again] = finish(1, [path])
    shutil.rmtree(tmp_path / "out" / "model")
    [longer] = finish(1, [path, "max_steps=3"])
    assert "this job finished" in again and "chose data 1" in longer and "resuming after step 2" in longer


def test_a_job_that_cannot_fit_is_told_before_any_weight_or_sample_is_read(tmp_path):
    huge = EIGHT_B | {"hidden_size": 2**17, "intermediate_size": 2**20, "num_hidden_layers": 4}
    path = write_job(tmp_path, sizes=huge, engine={"device": "cpu"})
    first, second = run_ranks(2, rank_runs, [path], [path, "engine=auto", "engine.device=cpu"])
    for code, _, err in first:
        assert code == 2 and "this job cannot fit" in err and "would fit with" in err and "of memory a rank" in err
    assert second == [(2, "", "")] * 2


def describe_ranks(count, nodes=1, gpus=None, memory=80 * 10**9, host_memory=10**12):
    def describe(rank):
        gpu = (f"GPU {rank % gpus}", "NVIDIA H100", memory, memory) if gpus else (None, "", 0, 0)
        return auto_layout._RankResources(f"node {rank * nodes // count}", host_memory, host_memory // 4, *gpu, True, 1)

    return [describe(rank) for rank in range(count)]


@pytest.mark.parametrize(
    ("resources", "layout", "complaint"),
    [  # the model's state takes 44.7 GB
        (describe_ranks(2, gpus=2, memory=24 * 10**9), Layout(stage=3), None),
        (describe_ranks(2, gpus=1, memory=24 * 10**9), Layout(stage=3), "on a GPU that has 24.0 GB"),
        (describe_ranks(2, gpus=2, memory=32 * 10**9), Layout(stage=0), r"would fit with engine\."),
        (describe_ranks(2, gpus=2, memory=24 * 10**9), Layout(pipeline=2), None),
        (describe_ranks(1, gpus=1, host_memory=10**10), Layout(offload_optimizer="cpu"), "on a node that has 10.0 GB"),
        (
            describe_ranks(4, nodes=2, host_memory=24 * 10**9),
            Layout(stage=3),
            None,
        ),  # little is free now, but it may be later
        (describe_ranks(4, nodes=1, host_memory=24 * 10**9), Layout(stage=3), "on a node that has 24.0 GB"),
        (describe_ranks(4, nodes=1, host_memory=48 * 10**9), Layout(data=1), None),  # idle ranks hold nothing
    ],
)
def test_ranks_that_share_a_gpu_or_a_node_share_its_memory(tmp_path, resources, layout, complaint):
    planner = Planner(
        write_job(tmp_path, sizes=EIGHT_B | {"num_hidden_layers": 8}), gpu=None if resources[0].gpu else "cpu"
    )
    arguments = planner.estimator, auto_layout._cluster(resources), resources, layout, None, lambda _: planner.job
    check = functools.partial(auto_layout._require_room, *arguments)
    if complaint is None:
        assert check() is None
    else:
        with pytest.raises(auto_layout.ConfigError, match=complaint):
            check()


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/job/step", {"job/memory.max": "5000", "job/step/memory.max": "max"}, 5000),
        ("0::/", {"memory.max": "max"}, 102400),
        ("4:memory:/job\n3:cpu:/", {"memory/job/memory.limit_in_bytes": "7000"}, 7000),
    ],
)
def test_the_limit_is_the_least_cgroups_with_the_swap(tmp_path, membership, limits, expected):
    files = {"proc/meminfo": "MemTotal: 100 kB\nSwapTotal: 1 kB\n", "proc/self/cgroup": membership}
    for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == expected + 1024
