"""State dicts, exports, and what closing gives back."""

import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import phalanx
from support.models import CASES, Case, llama, token_batch
from support.parity import STAGES, adamw, assert_close, check_parity, engine_for, share, train_plain
from support.ranks import run_ranks

GPT2 = CASES["gpt2"]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def round_trip():
    other, batch = GPT2.model(seed=5), GPT2.batches([3])[0]
    for stage in STAGES:
        for precision in ("fp32", "bf16"):
            with engine_for(GPT2, stage=stage, config={"precision": precision}) as engine:
                assert_same_bits(engine.full_state_dict(), GPT2.model().state_dict())
                engine.load_state_dict(other.state_dict())
                state = engine.full_state_dict()
                assert_same_bits(state, other.state_dict())
                assert state["lm_head.weight"] is state["transformer.wte.weight"]
                expected = GPT2.model(seed=5).to(engine.model.dtype).eval()(**batch[0]).logits
                assert torch.equal(engine.predict(batch[0]).logits, expected)


def test_load_state_dict_is_the_inverse_of_full_state_dict():
    run_ranks(3, round_trip)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": torch.zeros(1)}, "such as extra"),
        ({"gain": torch.zeros(2)}, r"gain should have shape \(\)"),
        ({"gain": None}, "lacks 1 of the model's keys, such as gain"),
    ],
)
def test_a_wrong_state_is_refused_before_anything_changes(change, message):
    case = CASES["mlp"]
    state = {key: value for key, value in {**case.model(seed=1).state_dict(), **change}.items() if value is not None}
    with engine_for(case, stage=3) as engine:
        with pytest.raises(phalanx.UsageError, match=message):
            engine.load_state_dict(state)
        assert_same_bits(engine.full_state_dict(), case.model().state_dict())


def train_and_export(case, folder, **layout):
    with engine_for(case, adamw, **layout) as engine:
        engine.train_step(*share(case.batches([5])[0], engine))
        engine.export(folder)
        assert os.listdir(folder), "every rank returns only once the files are there"
        return engine.full_state_dict()


@pytest.mark.parametrize(
    ("model", "stage", "precision"), [("gpt2", 3, "bf16"), ("bert", 1, "fp32"), ("llama", 3, "fp32")]
)
def test_from_pretrained_opens_an_export_with_the_master_weights(model, stage, precision, tmp_path):
    case = CASES[model]
    (tmp_path / "model.safetensors.index.json").write_text("left by a larger model")
    state, _ = run_ranks(2, train_and_export, case, tmp_path, stage=stage, config={"precision": precision})
    loaded, report = type(case.model()).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_bits(loaded.state_dict(), state)
    assert (loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight) == (model != "llama")
    assert not list(tmp_path.glob("*index*")) and not list(tmp_path.glob(".*"))


def tied_mlp():
    model = nn.Sequential(nn.Linear(7, 5), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    model[3].weight = model[1].weight
    model.register_buffer("mask", torch.rand(3) > 0.5)
    return model


def test_any_other_model_exports_a_file_for_load_state_dict(tmp_path):
    case = Case(tied_mlp, CASES["mlp"].batch, CASES["mlp"].loss_fn)
    states = run_ranks(2, train_and_export, case, tmp_path / "new" / "folder", stage=3)
    assert_same_bits(load_file(tmp_path / "new" / "folder" / "model.safetensors"), states[1])
    assert_close(states[1], train_plain(case, case.batches([5]), adamw).state)


def lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(llama(), LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def lora_job(folder):
    case = Case(lora, token_batch)
    check_parity(case, [{"stage": 3, "config": {"activation_checkpointing": True}, "unit": 100}], rows=(5, 1))
    return train_and_export(case, folder, stage=3, unit=100)


def test_a_peft_model_trains_and_exports_its_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    state, _ = run_ranks(2, lora_job, tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    assert_same_bits(peft.PeftModel.from_pretrained(CASES["llama"].model(), tmp_path).state_dict(), state)


def export_into_a_file(path):
    with engine_for(GPT2, stage=3) as engine, pytest.raises(phalanx.ClusterError, match=r"on rank 0: .*File exists"):
        engine.export(path)


def test_a_failed_export_is_an_error_on_every_rank(tmp_path):
    (tmp_path / "taken").write_text("mine")
    run_ranks(2, export_into_a_file, tmp_path / "taken")
    assert (tmp_path / "taken").read_text() == "mine"


def close_and_wrap_again():
    batch, open_files = GPT2.batches([4])[0], []
    model = GPT2.model()
    case = Case(lambda: model, token_batch)
    for stage in STAGES:
        config = {"precision": "bf16", "activation_checkpointing": True}
        with engine_for(case, stage=stage, transport=("shm", "torch")[stage % 2], config=config) as engine:
            engine.train_step(*share(batch, engine))
            state = engine.full_state_dict()
        assert_same_bits(model.state_dict(), state)
        assert {(type(p), p.grad) for p in model.parameters()} == {(nn.Parameter, None)}
        assert not any({"forward", "generate"} & vars(m).keys() or m._forward_pre_hooks for m in model.modules())
        with pytest.raises(phalanx.UsageError, match="closed"):
            engine.train_step(*batch)
        engine.close()
        dist.barrier()
        open_files.append(len(os.listdir("/dev/fd")))
    assert open_files[2:] == open_files[:2]
    model(**batch[0]).loss.backward()
    assert all(parameter.grad.any() for parameter in model.transformer.h[0].mlp.parameters())


def test_closing_gives_back_a_plain_trained_model_and_leaks_nothing():
    run_ranks(2, close_and_wrap_again)
