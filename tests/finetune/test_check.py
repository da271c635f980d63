"""`phalanx train --check` passes sound layouts, and names the faults that are planted in its ranks."""

import contextlib
import io
import os
import re
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from finetune import tiny
from finetune.jobs import run

from phalanx.checkpoint.hf.pretrained import Pretrained
from phalanx.cli.rank import run_job
from phalanx.distributed import Group
from phalanx.distributed.transports.single_rank import DONE
from phalanx.engine import Engine
from phalanx.errors import UsageError
from phalanx.finetune.check import memory, trial
from phalanx.finetune.check.memory import MemoryBudget
from phalanx.parallel.zero import units
from phalanx.parallel.zero.reducer import Reducer
from support.ranks import run_ranks

FULL = pytest.mark.full
PIPED = "engine.pipeline.size=2"
SPLIT = "engine.tensor.size=2"
TIED = {"tie_word_embeddings": True}
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "router_jitter_noise": 0.1}


def rank_checks(job, overrides, plants):
    with contextlib.ExitStack() as stack:
        out, err = (
            stack.enter_context(to(io.StringIO())) for to in (contextlib.redirect_stdout, contextlib.redirect_stderr)
        )
        for plant in plants:
            stack.enter_context(plant())
        return run_job(job, overrides, check=True), out.getvalue(), err.getvalue()


def check(ranks, job, *overrides, plants=()):
    (code, out, err), *others = run_ranks(ranks, rank_checks, job, overrides, plants)
    assert others == [(code, "", "")] * (ranks - 1)
    return code, out, err


def passes(*arguments, **keywords):
    code, out, err = check(*arguments, **keywords)
    assert code == 0 and out.splitlines()[-1].startswith("the check passed"), out + err
    errors = [float(error) for error in re.findall(r"^step \d: .* gradients within (\S+)$", out, re.MULTILINE)]
    assert len(errors) == 2 and max(errors) < 2e-4, out
    return out


def fails(*arguments, **keywords):
    code, out, err = check(*arguments, **keywords)
    assert code == 2 and "passed" not in out, out + err
    [verdict] = [line for line in err.splitlines() if not line.startswith("warning: ")]
    return out, verdict


def job_of(folder, kind="llama", changes=(), **keys):
    return tiny.write_job(
        folder, rows=25, model=tiny.save(folder / "base", kind, **dict(changes)), batch_size=5, **keys
    )


# Agreement


@pytest.mark.parametrize(
    ("kind", "changes", "ranks", "overrides"),
    [
        ("llama", TIED, 2, []),
        ("llama", TIED, 3, [PIPED]),
        *(
            pytest.param(*case, marks=FULL)
            for case in [
                ("llama", {}, 1, []),
                ("llama", {}, 2, ["engine.zero.stage=0", "data.packed=false", "engine.micro_batch_size=2"]),
                ("llama", {}, 3, ["engine.zero.stage=1", "engine.data_size=2", "from_scratch=true"]),
                ("llama", {}, 4, ["engine.zero.stage=2", "engine.zero.replicas=2", "batch_size=3"]),
                ("llama", {}, 2, ["engine.zero.offload_optimizer=cpu", "engine.activation_checkpointing=true"]),
                ("llama", {}, 2, ["lora.rank=4", "batch_size=100"]),
                ("llama", TIED, 4, [PIPED, "lora.rank=4", "engine.pipeline.shared_params=transmit"]),
                ("gemma2", {"num_hidden_layers": 4, "sliding_window": 8}, 2, [PIPED, "engine.pipeline.schedule=zbv"]),
                ("phi", {}, 2, ["data.train_on_prompt=true"]),
                ("mixtral", {}, 2, []),
                ("mamba", {}, 2, []),
                ("llama", {}, 5, [SPLIT, "engine.tensor.sequence_parallel=true"]),
                ("llama", TIED, 8, [SPLIT, PIPED, "engine.zero.stage=1"]),
                ("llama", {}, 2, [SPLIT, "lora.rank=4"]),
                ("gpt2", {}, 2, [SPLIT, "from_scratch=true"]),
            ]
        ),
    ],
)
def test_a_sound_layout_passes(tmp_path, kind, changes, ranks, overrides):
    out = passes(ranks, job_of(tmp_path, kind, changes), *overrides)
    assert "blocks" not in out and "router" not in out
    assert not (tmp_path / "out").exists()


def test_dropout_and_bf16_are_turned_off_and_it_says_so(tmp_path):
    out = passes(2, job_of(tmp_path, "gpt2", tiny.DROPOUT), "engine.precision=bf16")
    assert "sets attn_pdrop, embd_pdrop, resid_pdrop" in out and "in fp32 instead of precision bf16" in out


def test_loras_dropout_is_turned_off_too(tmp_path):
    assert "the check sets lora.dropout to 0" in passes(1, job_of(tmp_path, lora={"rank": 4, "dropout": 0.5}))


@FULL
@pytest.mark.parametrize("layout", ["engine.zero.stage=3", "engine.micro_batch_size=1", PIPED])
def test_a_routers_loss_is_that_of_the_whole_batch(tmp_path, layout):
    out = passes(2, job_of(tmp_path, "mixtral", ROUTED), layout)
    assert "router_jitter_noise" in out


@FULL
@pytest.mark.parametrize("layout", [SPLIT, "engine.tensor.size=1"])
def test_torchs_rounding_over_a_large_vocabulary_is_no_fault(tmp_path, layout):
    """Beside the likely token, each other one is too small for an fp32 sum, and together they are the whole loss."""
    model = tiny.model("phi", vocab_size=2**18)
    with torch.no_grad():
        model.lm_head.weight.mul_(0.01)
        model.lm_head.bias[tiny.tokenizer().eos_token_id] = 17
    job = job_of(tmp_path, data={"path": tiny.write_lines(tmp_path / "text.jsonl", [{"text": "red"}])})
    model.save_pretrained(tmp_path / "base")
    code, out, err = check(2, job, layout, "engine.zero.stage=0")
    assert code == 0, out + err


def test_it_leaves_a_running_jobs_folder_alone(tmp_path):
    zero = {"offload_optimizer": "disk", "offload_params": "disk", "offload_dir": str(tmp_path / "out/offload")}
    job = job_of(tmp_path, engine={"zero": zero})
    (tmp_path / "out").mkdir()
    for name in (".lock", "metrics.jsonl"):
        (tmp_path / "out" / name).write_text("another job's")
    paths = [tmp_path / "out", *(tmp_path / "out").iterdir()]
    for path in paths:
        os.utime(path, (1, 1))
    assert "since zero.offload_dir is in output_dir" in passes(2, job)
    assert [path.stat().st_mtime for path in paths] == [1, 1, 1]


@FULL
def test_the_commands_exit_code_is_the_verdict(tmp_path):
    job = job_of(tmp_path)
    assert "the check passed" in run(job, "--check").out
    wrong = "engine.tensor.plan={up_proj: colwise}"
    assert "the check failed" in run(job, "--check", SPLIT, wrong, code=2).err
    assert not (tmp_path / "out").exists()


# The depth


def room_for(ample, most=1e12):
    return patch.object(trial, "measure_budget", lambda *_: MemoryBudget(ample, most))


def with_little_memory():
    return patch.object(memory, "free_memory", lambda: 100_000)


def only_blocks(count):
    usual = Engine.train_step

    def train_step(engine, *batch):
        config = engine.model.config
        assert (config.num_hidden_layers, config.hidden_size, config.vocab_size) == (count, 16, tiny.VOCABULARY)
        return usual(engine, *batch)

    return patch.object(Engine, "train_step", train_step)


@pytest.mark.parametrize(
    ("kind", "ranks", "overrides", "kept", "remark"),
    [
        ("llama", 2, [PIPED, "engine.pipeline.schedule=zbv"], 4, ""),
        *(
            pytest.param(*case, marks=FULL)
            for case in [
                ("gpt2", 2, [], 2, ""),
                ("mixtral", 2, [], 2, ""),
                ("llama", 4, [SPLIT], 2, ""),
                ("llama", 3, ["engine.pipeline.size=3"], 3, ""),
                ("llama", 2, [PIPED, "engine.pipeline.split=[model.layers.7.mlp]"], 2, "from model.layers.1.mlp"),
                ("llama", 1, ["lora.targets=[layers.4.mlp.up_proj]"], 5, ""),
                ("gemma3_text", 1, [], 2, "block 5 is of another kind"),
            ]
        ),
    ],
)
def test_a_large_model_keeps_the_blocks_that_its_layout_needs(tmp_path, kind, ranks, overrides, kept, remark):
    job = job_of(tmp_path, kind, {"num_hidden_layers": 12})
    out = passes(ranks, job, *overrides, plants=[partial(room_for, 0), partial(only_blocks, kept)])
    assert f"keeps every width and the first {kept} of 12 blocks" in out and remark in out
    assert f"the check passed on the first {kept} of 12 blocks" in out


@FULL
def test_a_cut_keeps_a_block_of_each_kind_if_there_is_room(tmp_path):
    job = job_of(tmp_path, "gemma3_text", {"num_hidden_layers": 12})
    room = 4 * tiny.model("gemma3_text", num_hidden_layers=8).num_parameters()
    assert "another kind" not in passes(1, job, plants=[partial(room_for, room), partial(only_blocks, 6)])


@FULL
def test_a_model_that_is_too_wide_is_refused(tmp_path):
    job = job_of(tmp_path, changes={"num_hidden_layers": 4})
    _, err = fails(2, job, plants=[with_little_memory])
    assert "cannot be checked here" in err and "with only 2 of its 4 blocks" in err


@pytest.mark.parametrize(
    ("groups", "files", "free"),
    [
        ("0::/job/step", {"job/step/memory.max": "max"}, 2048),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "900", "job/memory.stat": "anon 100"}, 800),
        ("4:memory:/job", {"memory/memory.limit_in_bytes": "700", "memory/memory.stat": "rss 1\ntotal_rss 50"}, 650),
    ],
)
def test_free_memory_heeds_a_control_groups_limit(tmp_path, groups, files, free):
    system = {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable:    2 kB\n", "proc/self/cgroup": groups}
    for name, text in (system | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.free_memory(tmp_path) == free


# Planted faults


@contextlib.contextmanager
def without_reduction(of, rank=None):
    """On one rank the operation still runs, for the others' sake, but on a copy."""
    usual = Group.all_reduce

    def all_reduce(group, tensor, *, what):
        if not re.search(of, what) or rank not in (None, dist.get_rank()):
            return usual(group, tensor, what=what)
        return DONE if rank is None else usual(group, tensor.clone(), what=what)

    with patch.object(Group, "all_reduce", all_reduce), patch.object(units, "UNIT_ELEMENTS", 1):  # a bucket a block
        yield


def test_a_missing_reduction_is_named(tmp_path):
    job = job_of(tmp_path, changes={"num_hidden_layers": 3})
    out, err = fails(2, job, "engine.zero.stage=0", plants=[partial(without_reduction, r"reduction of .*layers\.1")])
    assert "failed in step 1: model.layers.1.mlp.down_proj.weight is the first parameter, from the loss back" in err
    assert "differences in 9 of 30 gradients" in out and "layers.0" not in out and "layers.2" not in out


@FULL
def test_a_reduction_that_only_another_rank_misses_is_named(tmp_path):
    plant = partial(without_reduction, r"reduction of .*layers\.0", rank=1)
    _, err = fails(2, job_of(tmp_path), "engine.zero.stage=0", plants=[plant])
    assert "model.layers.0.mlp.down_proj.weight is the first" in err and "right on rank 0, but on rank 1" in err


@FULL
def test_a_tied_weight_that_two_stages_do_not_sum_is_named(tmp_path):
    _, err = fails(2, job_of(tmp_path, changes=TIED), PIPED, plants=[partial(without_reduction, "over the replicas")])
    assert "model.embed_tokens.weight is the first" in err


def in_the_engines_model(change):
    """`change(model)` does not reach the plain one."""
    usual = Engine.loader

    def loader(engine, *arguments, **keywords):
        change(engine.model)
        return usual(engine, *arguments, **keywords)

    return patch.object(Engine, "loader", loader)


def double_output(name, model):
    model.get_submodule(name).register_forward_hook(lambda _, args, output: 2 * output)


def double_gradient(name, model):
    model.get_submodule(name).register_forward_hook(lambda _, args, output: 2 * output - output.detach())


@FULL
@pytest.mark.parametrize(
    ("module", "finding"),
    [
        ("model.layers.1.self_attn.o_proj", "model.layers.1.self_attn.o_proj.weight is the first parameter, from the"),
        ("model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj.weight is the first"),
        ("model.norm", "suspect the embedding, the head or the loss"),
    ],
)
def test_a_fault_in_the_forward_pass_is_found_from_the_input_onwards(tmp_path, module, finding):
    plant = partial(in_the_engines_model, partial(double_output, module))
    _, err = fails(2, job_of(tmp_path, changes={"num_hidden_layers": 3}), plants=[plant])
    assert "failed in step 1: the loss is" in err and finding in err


@FULL
def test_a_fault_that_only_loras_second_step_shows(tmp_path):
    name = "base_model.model.model.layers.0.mlp.up_proj.lora_A.default"
    plant = partial(in_the_engines_model, partial(double_gradient, name))
    _, err = fails(2, job_of(tmp_path, lora={"rank": 4}), plants=[plant])
    assert f"failed in step 2: {name}.weight is the first" in err


def with_documents_that_leak():
    usual = Engine.train_step
    return patch.object(Engine, "train_step", lambda self, x, y: usual(self, {"input_ids": x["input_ids"]}, y))


def with_a_norm_counted_twice():
    usual = Reducer.finish
    return patch.object(Reducer, "finish", lambda *arguments: 2 * usual(*arguments))


def with_shards_read_backwards():
    usual = Pretrained.read

    def read(files, tensor, box):
        values = usual(files, tensor, box)
        return values.flip(0) if tensor is files._model.model.layers[1].mlp.up_proj.weight else values

    return patch.object(Pretrained, "read", read)


def with_a_refused_step():
    return patch.object(Engine, "train_step", side_effect=UsageError("model.norm.weight is split wrongly"))


@contextlib.contextmanager
def with_noise_in_the_models_code():
    layer = transformers.models.llama.modeling_llama.LlamaMLP
    usual = layer.forward
    with patch.object(layer, "forward", lambda self, x: usual(self, x + self.training * torch.randn_like(x))):
        yield


@FULL
@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (with_documents_that_leak, "it agrees in evaluation"),
        (with_a_norm_counted_twice, "every gradient agrees, but their norm"),
        (with_shards_read_backwards, "before step 1: model.layers.1.mlp.up_proj.weight is not what from_pretrained"),
        (with_a_refused_step, "failed in step 1, which the layout cannot take: model.norm.weight is split wrongly"),
        (with_noise_in_the_models_code, "step 1 cannot be checked: plain PyTorch gives a loss of"),
    ],
)
def test_other_faults_are_told_apart(tmp_path, plant, finding):
    assert finding in fails(2, job_of(tmp_path), plants=[plant])[1]


# Tensor plans

MLP = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
ATTENTION = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}


def planned(folder, kind, module, styles):
    styles = {f"model.layers.*.{module}.{name}": style for name, style in styles.items()}
    return job_of(folder, kind, engine={"tensor": {"size": 2, "plan": styles}})


def test_a_sound_tensor_plan_passes(tmp_path):
    assert "split over 2 tensor ranks" in passes(2, planned(tmp_path, "llama", "mlp", MLP))


def test_a_plan_that_splits_a_fused_layer_as_one_is_named(tmp_path):
    """One rank gets the gates and the other what they gate. All shapes fit, and the ranks agree on the wrong loss."""
    _, err = fails(2, planned(tmp_path, "phi3", "mlp", {"gate_up_proj": "colwise", "down_proj": "rowwise"}))
    assert "model.layers.0.mlp.down_proj.weight is the first parameter, from the input onwards" in err


@FULL
def test_a_plan_that_the_engine_refuses_in_the_first_step_fails(tmp_path):
    _, err = fails(2, planned(tmp_path, "qwen3", "self_attn", ATTENTION))
    assert "the check failed in step 1" in err and "model.layers.1.self_attn.k_norm.weight" in err


@FULL
def test_a_plan_whose_shapes_do_not_fit_fails(tmp_path):
    _, err = fails(2, planned(tmp_path, "llama", "mlp", {"up_proj": "colwise"}))
    assert "the check failed in step 1, which the layout cannot take" in err
