"""`phalanx plan`: what it lists, what it keeps, and what it says when nothing fits."""

import gc
import json
import random
import re
import shlex
import sys

import pytest
from planner.planning import EIGHT_B, Planner, write_job

from phalanx.cli import main
from phalanx.cli.jobs import open_job
from phalanx.config import Config
from phalanx.errors import ConfigError
from phalanx.finetune.planner.candidate import KEYS, Layout
from phalanx.finetune.planner.hardware import find_gpu, parse_size, rounded_up


@pytest.fixture
def plan(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["phalanx", "plan", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        assert gc.isenabled()
        return exit_.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("engine", ["auto", {"precision": "fp16", "clip_grad_norm": 0.5, "tensor": {"size": 2}}])
def test_json_lists_valid_configs_best_first_and_the_overrides_give_them(tmp_path, plan, engine):
    path = write_job(tmp_path, engine=engine)
    code, out, _ = plan(path, "--devices", 4, "--memory", "1GB", "--json", "engine.zero.stage=1")
    layouts, given = json.loads(out)["layouts"], open_job(path, []).job.engine
    assert code == 0 and len(layouts) > 3
    assert [each["step_seconds"] for each in layouts] == sorted(each["step_seconds"] for each in layouts)
    for each in layouts:
        config, pasted = Config.from_mapping(each["engine"]), open_job(path, each["overrides"])
        assert pasted.job.engine == config and (engine != "auto" or pasted.pinned == set(KEYS))
        assert config.zero.stage == 1 and Layout.of(given).applied_to(config) == given
        assert each["data_ranks"] * config.tensor.size * config.pipeline.size == 4
        assert each["memory_bytes"] == sum(each["memory"].values()) < 1e9


def test_the_paste_line_gives_the_job_that_was_planned(tmp_path, plan):
    given = ["batch_size=32", "engine.precision=fp32", "lora.targets=[q_proj, v_proj]"]
    given += [f"engine.zero.offload_dir={tmp_path}/an ssd", "engine.zero.offload_optimizer=disk"]
    path = write_job(tmp_path)
    out, planned = plan(path, "--devices", 2, "--memory", "1GB", *given)[1], open_job(path, given).job
    pasted = [open_job(path, shlex.split(line)).job for line in re.findall(r"paste +(.*)", out)]
    assert len(pasted) > 1
    for job in pasted:
        assert job.model_copy(update={"engine": Layout.of(planned.engine).applied_to(job.engine)}) == planned
        assert job.engine.zero.offload_optimizer == "disk"


@pytest.mark.parametrize("override", ["engine.zero={stage: 2}", "engine={zero: {stage: 2}}"])
def test_keys_inside_a_mapping_are_pinned(tmp_path, plan, override):
    out = plan(write_job(tmp_path), "--devices", 2, "--memory", "1GB", "--json", override)[1]
    assert {each["engine"]["zero"]["stage"] for each in json.loads(out)["layouts"]} == {2}


def test_a_pipeline_gets_a_micro_batch_for_each_rank(tmp_path):
    found = [each for each in Planner(write_job(tmp_path), devices=4).ranked() if each.layout.pipeline > 1]
    assert found and all(each.micro_batches >= each.layout.pipeline for each in found)


def test_the_text_calls_its_figures_estimates(tmp_path, plan):
    code, out, err = plan(write_job(tmp_path), "--devices", 2, "--gpu", "V100")
    assert (code, err) == (0, "") and "estimate" in out and "in fp32" in out
    words = "parameters", "gradients", "optimizer", "activations", "bubble", "paste"
    assert [out.count(word) for word in words] == [5] * len(words)


@pytest.mark.parametrize(
    ("kind", "sizes", "devices", "tensor_sizes", "pipeline_sizes"),
    [
        ("llama", {}, 4, {1, 2, 4}, {1, 2, 4}),  # with two key-value heads
        ("llama", {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}, 2, {1}, {1, 2}),
        ("llama", {}, 7, {1}, {1}),
        ("gpt2", {}, 2, {1, 2}, {1, 2}),
        ("bloom", {}, 2, {1}, {1, 2}),  # it has no plan for tensor parallelism
    ],
)
def test_only_meshes_that_fit_the_model_are_listed(tmp_path, kind, sizes, devices, tensor_sizes, pipeline_sizes):
    found = [each.layout for each in Planner(write_job(tmp_path, kind, sizes), devices=devices).ranked()]
    assert ({each.tensor for each in found}, {each.pipeline for each in found}) == (tensor_sizes, pipeline_sizes)


def test_random_pins_are_kept_or_refused(tmp_path):
    planner, rng = Planner(write_job(tmp_path), devices=8, per_node=4), random.Random(0)
    choices = {
        "tensor": [1, 2, 3],
        "pipeline": [1, 2, 3],
        "stage": range(4),
        "replicas": [1, 2],
        "micro_batch_size": [None, 1, 3],
    }
    choices |= {
        "recomputes": [False, True],
        "offload_optimizer": ["none", "cpu"],
        "data": [2, 4],
        "offload_params": ["cpu"],
    }
    planned = 0
    for _ in range(25):
        planner.pins = {field: rng.choice(choices[field]) for field in rng.sample(sorted(choices), 3)}
        try:
            found = planner.ranked()
        except ConfigError:
            continue
        planned += bool(found)
        for each in found:
            assert Layout.of(each.layout.applied_to(planner.job.engine)) == each.layout._replace(**planner.pins)
            assert each.data * each.layout.tensor * each.layout.pipeline <= 8 and each.data % each.layout.replicas == 0
    assert planned > 15


@pytest.mark.parametrize(("memory", "expected"), [("24GB", "engine.optimizer_state"), ("9GB", "QLoRA")])
def test_it_suggests_a_smaller_state_where_that_is_enough(tmp_path, plan, memory, expected):
    sizes = {"num_hidden_layers": 9 if memory == "24GB" else 24, "vocab_size": 320}
    path = write_job(tmp_path, sizes=EIGHT_B | sizes, batch_size=1)
    flags = path, "--devices", 1, "--memory", memory, "--host-memory", "1GB"
    [remedy] = [each for each in json.loads(plan(*flags, "--json")[1])["would_fit"] if expected in each]
    assert plan(*flags, *(word for word in remedy.split() if "=" in word))[0] == 0


def test_when_nothing_fits_each_remedy_that_it_names_does(tmp_path, plan):
    path, flags = write_job(tmp_path, sizes=EIGHT_B | {"num_hidden_layers": 8}), ["--host-memory", "8GB"]
    code, out, err = plan(path, "--devices", 1, "--memory", "16GB", *flags, "--json")
    assert (code, json.loads(out)["layouts"]) == (1, [])
    memory, host = (re.search(each, err)[1] for each in (r"(.*) of memory a dev", r"(.*) of memory a node"))
    usual = {"memory": "16GB", "host_memory": "8GB"}
    assert (
        Planner(path, **usual | {"memory": memory}).ranked() and Planner(path, **usual | {"host_memory": host}).ranked()
    )
    assert "lora.rank=16" in err and Planner(path, "lora.rank=16", **usual).ranked()


@pytest.mark.parametrize(
    ("engine", "memory", "host"),
    [
        ({}, "16GB", "8GB"),
        ({}, "8GB", "24GB"),  # more devices help only with more host memory
        ({"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}}, "16GB", "1GB"),  # the batch grows with them
    ],
)
def test_the_devices_that_it_names_fit(tmp_path, plan, engine, memory, host):
    path = write_job(tmp_path, sizes=EIGHT_B | {"num_hidden_layers": 8}, engine=engine)
    common = path, "engine.pipeline.size=1", "--memory", memory
    err = plan(*common, "--devices", 1, "--host-memory", host)[2]
    devices, per_node, host = re.search(r"(\d+) devices of .*, (\d+) a node with (.*)", err).groups()
    assert plan(*common, "--devices", devices, "--per-host", per_node, "--host-memory", host)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--memory", "80"], "--memory: '80' is not a size"),
        (["--gpu", "tpu"], "no preset 'tpu'; they are a100-80"),
        ([], "--memory 80GB"),
        (["--gpu", "h100", "engine.tensor.size=3"], "3 does not divide the"),
        (["--gpu", "h100", "engine.tensor.size=16"], "more than the 4 devices"),
        (["--gpu", "h100", "--per-host", 1, "engine.tensor.size=2"], "would span nodes"),
        (["--gpu", "h100", "model=./absent"], "there is no folder ./absent"),
        (["--gpu", "h100", "data.max_length=100000"], "beyond the 2048 positions"),
    ],
)
def test_a_mistake_is_named(tmp_path, plan, arguments, complaint):
    code, out, err = plan(write_job(tmp_path), "--devices", 4, *arguments)
    assert (code, out) == (2, "") and complaint in err


def test_sizes_and_gpus_are_read_as_people_write_them():
    assert {parse_size(text, "") for text in ("80GB", "80 gb", "0.08TB", "80000MB", "80000000000")} == {80 * 10**9}
    assert {parse_size(text, "") for text in ("80GiB", "80G", "80g", "80 Gi", "81920M")} == {80 * 2**30}
    for text in ("", "GB", "-1GB", "0GB", "80 apples", "1,5GB", "80GB each"):
        with pytest.raises(ConfigError, match="not a size"):
            parse_size(text, "--memory")
    names = {"A100": "a100-80", "NVIDIA A100-SXM4-40GB": "a100-40", "NVIDIA H100 80GB HBM3": "h100", "4090": "rtx4090"}
    names |= {"NVIDIA GeForce RTX 4090": "rtx4090", "NVIDIA L40S": "l40s", "L4": "l4", "NVIDIA A10G": "a10"}
    names |= {"Tesla V100S-PCIE-32GB": "v100-32", "v100_16gb": "v100-16", "NVIDIA RTX A6000": "a6000"}
    assert {name: find_gpu(name).name for name in names} == names
    sizes = [random.Random(seed).randrange(10 ** (4 + seed % 9)) + 1000 for seed in range(200)]
    assert all(size <= parse_size(rounded_up(size), "") + 1 <= 1.11 * size for size in sizes)
