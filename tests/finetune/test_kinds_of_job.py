"""From scratch, LoRA and fp16."""

import os
import signal
from functools import partial

import pytest
import torch
import transformers
from finetune import plain, tiny
from finetune.jobs import before_call, finish, rank_runs, results, run

from phalanx.finetune import preparation
from support.ranks import run_ranks

FULL = pytest.mark.full


def weights_given_to_engines(*jobs):
    usual, devices = preparation.Engine, []

    def engine(model, *arguments, **keywords):
        devices.append({parameter.device.type for parameter in model.parameters()})
        return usual(model, *arguments, **keywords)

    preparation.Engine = engine
    return [code for code, _, _ in rank_runs(*jobs)], devices


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=FULL), pytest.param("mixtral", marks=FULL)])
def test_from_scratch_starts_from_the_seed_on_every_layout(tmp_path, kind):
    """The learning rate is too small to move a weight that is not 0."""
    model, keys = tiny.save(tmp_path / "base", kind), {"optimizer": {"name": "sgd", "lr": 1e-30}, "max_steps": 1}
    job = tiny.write_job(tmp_path, model=model, from_scratch=True, seed=7, **keys)
    (tmp_path / "base/model.safetensors").unlink()
    layouts = ["engine.zero.stage=3", "engine.zero.stage=1", "engine.data_size=2", "engine.zero.offload_params=cpu"]
    jobs = [[job, layout, f"output_dir={tmp_path}/{number}"] for number, layout in enumerate(layouts)]
    assert run_ranks(3, weights_given_to_engines, *jobs) == [([0] * 4, [{"meta"}] * 4)] * 3

    expected = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    for parameter in expected.parameters():
        vars(parameter).pop("_is_hf_initialized", None)
    torch.manual_seed(7)
    expected.apply(expected._init_weights)
    for number in range(len(layouts)):
        found = plain.load(tmp_path / f"{number}/model")
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=1e-25)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "targets", "ranks", "engine"),
    [
        ("llama", "all-linear", 2, []),
        pytest.param(
            "gpt2", ["c_attn"], 3, ["engine.zero.stage=2", "engine.activation_checkpointing=true"], marks=FULL
        ),
        pytest.param("llama", ["v_proj", "lm_head"], 2, ["engine.micro_batch_size=1"], marks=FULL),
    ],
)
def test_lora_equals_a_plain_loop_with_peft_as_an_adapter_and_merged(tmp_path, kind, targets, ranks, engine):
    import peft

    model, lora = tiny.save(tmp_path / "base", kind), {"rank": 4, "alpha": 6, "targets": targets}
    job = tiny.write_job(tmp_path, rows=25, model=model, batch_size=4, epochs=2, lora=lora, **plain.KEYS)
    merged = [job, *engine, "lora.merge=true", f"output_dir={tmp_path}/merged"]
    assert "LoRA of rank 4 trains" in finish(ranks, [job, *engine], merged)[0]

    base = plain.load(model)
    torch.manual_seed(0)
    expected = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets))
    plain.train(expected, tmp_path, plain.packed_rows(25), batch_size=4, epochs=2)
    assert "model.safetensors" not in os.listdir(tmp_path / "out/model")
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/model")
    torch.testing.assert_close(adapter.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-5)
    whole = plain.load(tmp_path / "merged/model")
    torch.testing.assert_close(whole.state_dict(), expected.merge_and_unload().state_dict(), rtol=1e-5, atol=1e-5)


@FULL
def test_lora_in_bf16_resumes_bit_for_bit_and_may_be_merged_after_all(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=6, lora={}, optimizer={"lr": 0.01}, engine={"precision": "bf16"})
    run(job, "lora.merge=true", f"output_dir={tmp_path}/unbroken")
    run(job, first=[partial(before_call, "train_step", 3, signal.SIGTERM)], code=75)
    assert "lora.rank was 16 and is now 8" in run(job, "lora.rank=8", code=2).err
    assert "lora.alpha was 32" in run(job, "lora.alpha=8", code=2).err
    assert "changed: lora.merge was false and is now true" in run(job, "lora.merge=true").out
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


@FULL
def test_a_lora_target_that_matches_nothing_is_refused(tmp_path):
    job = tiny.write_job(tmp_path)
    cases = ["[q_proj,v_prj]", "[query]", "[self_attn]"]
    [outcomes] = run_ranks(1, rank_runs, *([job, f"lora.targets={targets}"] for targets in cases))
    for code, _, err in outcomes:
        assert (code, err.count("\n"), err.startswith("phalanx: lora.targets: ")) == (2, 1, True), err
        assert "k_proj, lm_head, o_proj" in err
    assert "there is no layer 'v_prj'" in outcomes[0][2]


def fp16_job(folder, **scale):
    engine = {"precision": "fp16", "loss_scale": {"initial": 2.0**22, "hysteresis": 1, **scale}}
    return tiny.write_job(folder, max_steps=12, engine=engine, optimizer={"lr": 0.01}, schedule={"name": "linear"})


def test_fp16_says_and_records_skipped_steps_and_resumes_among_them(tmp_path):
    job = fp16_job(tmp_path)
    done = run(job)
    metrics = tiny.read_metrics(tmp_path / "out")
    skipped = [line for line in metrics if line["skipped"]]
    assert 2 < len(skipped) < 10
    assert [(line["grad_norm"], line["loss_scale"]) for line in metrics[:3]] == [(None, 2.0**n) for n in (22, 21, 20)]
    assert [int(line.split()[2]) for line in done.err.splitlines()] == [line["step"] for line in skipped]
    assert f"{len(skipped)} of 12 steps overflowed fp16" in done.out
    # The schedule moves with the updates: one step of warm-up, and then the fall.
    rates = [line["lr"] for line in metrics if not line["skipped"]]
    assert rates == pytest.approx([0.01, *(0.01 * (1 - done / 11) for done in range(len(rates) - 1))])

    again = partial(run, job, f"output_dir={tmp_path}/broken")
    again(first=[partial(before_call, "train_step", 2, signal.SIGTERM)], code=75)
    again()
    assert results(tmp_path / "broken") == results(tmp_path / "out")


@pytest.mark.filterwarnings("ignore::phalanx.errors.PhalanxWarning")
def test_fp16_that_never_learns_saves_no_model(tmp_path):
    job = fp16_job(tmp_path)
    [outcomes] = run_ranks(1, rank_runs, [job, "max_steps=2"], [job, f"engine.loss_scale.minimum={2**21}"])
    messages = ["every step was skipped", "steps 1 to 6 all have a gradient that is not finite, and the loss scale"]
    for (code, _, err), message in zip(outcomes, messages, strict=True):
        assert (code, message in err, "engine.precision=bf16" in err) == (2, True, True), err
    assert not (tmp_path / "out/model").exists()
