"""DPO jobs against TRL and a plain loop, on each layout, and their check, plan and report."""

import json
import math
import random
from functools import partial
from unittest import mock

import pytest
import torch
from finetune import plain, preferences, tiny
from finetune.jobs import finish, results
from finetune.preferences import assert_same_steps, write_job
from finetune.test_check import ROUTED, fails, passes
from report import made_up
from typer.testing import CliRunner

from phalanx.cli import app
from phalanx.finetune.tasks.dpo import batches
from phalanx.finetune.tasks.dpo.head import AnswerPairs, chunks_of, pair_head_loss
from phalanx.parallel import head

pytestmark = pytest.mark.timeout(240)
FULL = pytest.mark.full
PIPED, SPLIT = "engine.pipeline.size=2", "engine.tensor.size=2"
MICRO = "engine.micro_batch_size=1"


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_the_loss_the_rewards_and_the_gradients_are_those_of_trl(tmp_path, lora):
    preferences.assert_equals_trl(tmp_path, partial(finish, 1), lora=lora)


def assert_layouts_equal_a_plain_loop(folder, ranks, layouts, packs=True, **keys):
    job = write_job(folder, 14, epochs=2, **keys)
    finish(ranks, *([job, f"output_dir={folder}/{number}", *layout] for number, layout in enumerate(layouts)))
    models = {packed: plain.load(folder / "base") for packed in (True, False)}
    steps = {
        packed: preferences.plain_run(model, preferences.documents(14), packed)[0] for packed, model in models.items()
    }
    for number, layout in enumerate(layouts):
        packed = packs and "data.packed=false" not in layout
        assert_same_steps(
            tiny.read_metrics(folder / str(number)), steps[packed], set(steps[packed][0]) - {"rewards/accuracies"}
        )
        trained = plain.load(folder / str(number) / "model")
        torch.testing.assert_close(trained.state_dict(), models[packed].state_dict(), rtol=1e-5, atol=1e-5)


def test_each_layout_equals_a_plain_loop_and_keeps_pairs_together(tmp_path):
    unpacked = "data.packed=false"
    layouts = [[MICRO], [unpacked, MICRO, "engine.zero.stage=2"], [PIPED], [PIPED, unpacked], [SPLIT]]
    assert_layouts_equal_a_plain_loop(tmp_path, 2, layouts, changes={"tie_word_embeddings": True})


@FULL
@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, [["engine.zero.stage=0"], ["engine.zero.stage=1", "engine.activation_checkpointing=true"]]),
        (2, [["engine.zero.offload_optimizer=cpu", "engine.zero.offload_params=cpu"], ["engine.fuse_layers=false"]]),
        (2, [[SPLIT, "engine.tensor.sequence_parallel=true", *more] for more in ([], ["data.packed=false"])]),
        (4, [[], [PIPED, SPLIT], [PIPED, MICRO, "data.packed=false"]]),
    ],
)
def test_more_layouts_equal_a_plain_loop(tmp_path, ranks, layouts):
    assert_layouts_equal_a_plain_loop(tmp_path, ranks, layouts)


@pytest.mark.parametrize(
    ("kind", "changes", "packs"),
    [
        ("gpt2", {**tiny.DROPOUT, "max_position_embeddings": 48}, True),  # a sequence is longer than its positions
        pytest.param("llama", {"attention_dropout": 0.2}, True, marks=FULL),
        pytest.param("gemma2", {"final_logit_softcapping": 3.0}, True, marks=FULL),
        pytest.param("phi", {}, True, marks=FULL),  # its head has a bias
        pytest.param("bloom", {}, False, marks=FULL),
    ],
)
def test_other_models_equal_a_plain_loop_without_their_dropout(tmp_path, kind, changes, packs):
    assert_layouts_equal_a_plain_loop(tmp_path, 1, [[]], packs, kind=kind, changes=changes)
    config = json.loads((tmp_path / "0/model/config.json").read_text())
    assert all(config[key] == value for key, value in changes.items() if "drop" in key)


@FULL
def test_lora_is_the_same_on_each_layout(tmp_path):
    job = write_job(tmp_path, 14, lora={"rank": 4, "merge": True}, data={"shuffle": True, "validation": 3}, epochs=2)
    layouts = [["engine.zero.stage=0"], [MICRO], [PIPED], [SPLIT]]
    finish(2, *([job, f"output_dir={tmp_path}/{number}", *layout] for number, layout in enumerate(layouts)))
    first, *others = (results(tmp_path / str(number))[0] for number in range(len(layouts)))
    assert first[-1]["rewards/margins"] > 0.1
    for steps in others:
        assert_same_steps(steps, first)
        assert steps[-1] == pytest.approx(first[-1], rel=1e-5, abs=1e-5)


def test_the_pairs_head_equals_autograd_for_any_chunks():
    for seed in range(40):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        lengths, size = [draw.randint(1, 9) for _ in range(2 * draw.randint(1, 4))], draw.randint(1, 30)
        chunks = [chunk for run in chunks_of(lengths, size) for chunk in run]
        assert [at for chunk in chunks for at in range(chunk.start, chunk.stop)] == list(range(sum(lengths)))
        assert all(chunk.stop - chunk.start <= size for chunk in chunks)

        tensors = [torch.randn(*shape) for shape in ((sum(lengths), 8), (50, 8), (50,))]
        trained = [tensor.requires_grad_() for tensor in tensors[: draw.randint(1, 3)]]
        labels, reference = torch.randint(50, [sum(lengths)]), -6.0 * torch.tensor(lengths).double()
        transform = draw.choice([head.LogitTransform(), head.LogitTransform(0.5, 4.0)])
        inputs = head.head_inputs(*tensors, transform, fuses=draw.random() < 0.5)
        inputs = inputs._replace(chunking=head.Chunking(inputs.chunking.chunk_loss, inputs.chunking.matmul, size))
        pairs = AnswerPairs(lengths, torch.repeat_interleave(torch.tensor(lengths)), reference, beta=0.2)
        loss, log_probs = pair_head_loss(inputs, labels, pairs)

        logits = torch.nn.functional.linear(*tensors).double() * transform.scale
        logits = transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits
        expected = torch.stack(
            [each.sum() for each in logits.log_softmax(1)[range(len(labels)), labels].split(lengths)]
        )
        margins = 0.2 * ((expected - reference)[0::2] - (expected - reference)[1::2])
        expected_loss = torch.log1p(torch.exp(-margins)).sum()
        torch.testing.assert_close((loss, log_probs), (expected_loss.float(), expected), rtol=1e-5, atol=1e-5)
        grads = (torch.autograd.grad(3 * each, trained) for each in (loss, expected_loss))
        torch.testing.assert_close(*grads, rtol=1e-5, atol=1e-5)


def test_validation_the_progress_and_the_report_show_the_rewards(tmp_path):
    job = write_job(tmp_path, 14, dpo=None, epochs=2, data={"validation": "train[10:]", "split": "train[:10]"})
    [out] = finish(2, [job, f"dpo.beta={preferences.BETA}", "batch_size=1"])
    pairs, model = preferences.documents(14), plain.load(tmp_path / "base")
    _, reference = preferences.plain_run(model, pairs[:10], packed=True, batch_size=1)
    expected = {name: value.item() for name, value in preferences.plain_metrics(model, reference, pairs[10:]).items()}
    del expected["logps/chosen_change_per_token"]  # its batches are weighted by their pairs
    last = tiny.read_metrics(tmp_path / "out")[-1]
    assert {name: last[f"validation_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert f"margin {last['validation_rewards/margins']:.4f}  accuracy {expected['rewards/accuracies']:.4f}" in out
    assert "DPO with beta 0.3, on 10 pairs" in out and "task: dpo" in (tmp_path / "out/resolved.yaml").read_text()

    page = CliRunner().invoke(app, ["report", str(tmp_path / "out")], catch_exceptions=False).output.splitlines()[0]
    figures = made_up.figures_of(tmp_path / page)
    lines = {
        (name, line["name"]): line["y"][-1]
        for name in ("accuracy", "margin", "rewards")
        for line in figures[name]["data"]
    }
    assert lines["margin", "training"] == pytest.approx(last["rewards/margins"], rel=1e-5)
    assert lines["accuracy", "validation"] == pytest.approx(expected["rewards/accuracies"])
    assert lines["rewards", "rejected, validation"] == pytest.approx(last["validation_rewards/rejected"], rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "changes", "overrides"),
    [
        ("llama", {}, [SPLIT]),
        pytest.param("llama", {}, [PIPED, "data.packed=false", "lora.rank=2"], marks=FULL),
        pytest.param("mixtral", ROUTED, [MICRO], marks=FULL),
        pytest.param("mixtral", ROUTED, ["data.packed=false"], marks=FULL),
    ],
)
def test_the_check_passes(tmp_path, kind, changes, overrides):
    out = passes(2, write_job(tmp_path, kind=kind, changes=changes), *overrides)
    assert changes or f"step 1: loss {math.log(2):.4f}" in out
    assert not (tmp_path / "out").exists()


def without_isolation():
    """Scoring and training then make the same error, which the job's own loss cannot show."""
    usual = batches.collate

    def collate(*arguments):
        inputs, target = usual(*arguments)
        if "position_ids" in inputs:
            inputs["position_ids"] = torch.arange(inputs["input_ids"].shape[1]).expand_as(inputs["input_ids"]).clone()
        return inputs, target

    return mock.patch.object(batches, "collate", collate)


@pytest.mark.slow
def test_the_check_finds_a_fault_that_the_reference_shares(tmp_path):
    _, verdict = fails(1, write_job(tmp_path), plants=[without_isolation])
    assert "the check failed in step 1: the loss is 0.693147, and " in verdict


def test_a_plan_counts_both_documents_of_a_pair(tmp_path):
    job = write_job(tmp_path, dpo=None, changes={"max_position_embeddings": 4096}, data={"max_length": 1024})

    def plan(*overrides):
        arguments = ["plan", job, "--devices", "2", "--memory", "80GB", *overrides]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("phalanx.cli.library_logs.silence_libraries", lambda: None)  # it would outlast the test
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    assert "3 sequences of 1024 tokens" in plan("data.columns.completion=chosen")
    assert "3 sequences of 2048 tokens" in plan()
    assert "3 sequences of 2048 tokens" in plan("data.packed=false", "lora.rank=2", SPLIT)
