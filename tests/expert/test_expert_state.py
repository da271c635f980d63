"""Whatever goes into or comes out of a model with split experts is whole, and fits any other layout."""

import pytest
import torch
import transformers
from peft import PeftModel
from quantization import qlora

from phalanx.optim.muon_adamw import MuonWithAdamW
from support.mixtures import LORA, QWEN, mixture
from support.parity import adamw, assert_close, check_parity, engine_for, sgd, share, start_engine, train_plain
from support.ranks import run_ranks

BATCHES = QWEN.batches([4, 5, 3])
TWO = {"expert": {"size": 2}}


def resume(case, folder, step, **layout):
    """Takes one step, from the checkpoint of the last."""
    with engine_for(case, adamw, transport="shm", **layout) as engine:
        engine.load(folder, missing_ok=not step)
        assert engine.steps == step
        engine.train_step(*share(BATCHES[step], engine))
        engine.save(folder)
        assert_close(engine.full_state_dict(), train_plain(case, BATCHES[: step + 1], adamw).state, str(layout))


def through_layouts(case, folder, *configs):
    for step, config in enumerate(configs):
        resume(case, folder, step, stage=(3, 1)[step], config=config)


def test_a_checkpoint_moves_between_layouts_and_to_one_process(tmp_path):
    run_ranks(2, through_layouts, QWEN, tmp_path, TWO, {"tensor": {"size": 2}})
    resume(QWEN, tmp_path, 2)


@pytest.mark.full
@pytest.mark.parametrize("case", [QWEN, LORA], ids=["weights", "adapters"])
def test_a_checkpoint_moves_between_products(tmp_path, case):
    run_ranks(4, through_layouts, case, tmp_path, TWO, TWO | {"tensor": {"size": 2}})
    run_ranks(3, resume, case, tmp_path, 2, config={"expert": {"size": 3}})


def in_and_out(folder):
    expected = train_plain(QWEN, BATCHES[:1]).state
    with torch.device("meta"):
        model = mixture()
    with start_engine(model, sgd(model.parameters()), config=TWO, weights=folder / "base") as engine:
        assert model.model.layers[0].mlp.experts.down_proj.shape == (3 - engine.rank, 16, 8)
        assert "weights of 10 experts are split over 2 ranks" in str(engine)
        engine.train_step(*share(BATCHES[0], engine))
        engine.export(folder / "trained")
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(folder / "trained").state_dict(), expected)

    expected = train_plain(LORA, BATCHES[:1]).state
    with engine_for(LORA, stage=3, config=TWO) as engine:
        engine.train_step(*share(BATCHES[0], engine))
        engine.export(folder / "adapter")
        engine.export(folder / "merged", merge=True)
    assert_close(engine.model.state_dict(), expected)
    assert_close(PeftModel.from_pretrained(QWEN.model(), folder / "adapter").state_dict(), expected)
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder / "merged")
    assert_close(merged.state_dict(), engine.model.merge_and_unload().state_dict())


def test_each_rank_reads_its_own_experts_and_exports_are_whole(tmp_path):
    QWEN.model().save_pretrained(tmp_path / "base")
    run_ranks(2, in_and_out, tmp_path)


def adafactor(parameters):
    """It is not element-wise, so each tensor is updated whole at one rank."""
    return torch.optim.Adafactor(parameters, lr=0.01)


def muon(parameters):
    stacks, others = [], []
    for parameter in parameters:
        (stacks if parameter.dim() > 1 else others).append(parameter)
    return MuonWithAdamW([{"params": stacks, "use_muon": True}, {"params": others, "use_muon": False}], lr=0.003)


def with_whole_tensors(configs):
    layouts = [{"transport": "shm", "stage": stage, "config": TWO | config} for stage, config in configs]
    check_parity(QWEN, layouts, rows=(5, 4), make_optimizer=adafactor, validates=False)
    for case in (QWEN, LORA):
        expected = train_plain(case, BATCHES[:1], muon).state
        for layout in layouts:
            with engine_for(case, muon, **layout) as engine:
                engine.train_step(*share(BATCHES[0], engine))
            # Newton-Schulz runs in bf16, and a whole update is about 1e-3.
            torch.testing.assert_close(engine.model.state_dict(), expected, rtol=0, atol=1e-4)


@pytest.mark.full
def test_optimizers_that_need_whole_matrices():
    run_ranks(4, with_whole_tensors, [(0, {}), (3, {}), (1, {"tensor": {"size": 2}})], limit=240)


def quantized(folder, expected, layouts):
    qlora.check_layouts(folder, expected, layouts)
    with qlora.from_files(folder, qlora.NF4 | TWO) as engine:
        zero, experts = engine._parts.zero, engine.model.get_base_model().model.layers[0].mlp.experts
        bucket, index = zero.quantized.places[experts.down_proj]
        assert bucket.shards[index].master.numel < 0.6 * zero.registry.codecs[experts.down_proj].nbytes


@pytest.mark.slow
def test_quantized_experts(tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = qlora.saved(tmp_path, "mixtral")
    layouts = [TWO, TWO | {"zero": {"stage": 3}, "activation_checkpointing": True}]
    run_ranks(2, quantized, folder, qlora.history_of_plain(qlora.peer(folder)), layouts)
