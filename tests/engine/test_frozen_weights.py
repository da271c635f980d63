"""Frozen weights come back bit for bit from an engine that computes in another type."""

from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support.models import CASES, Case, llama, token_batch
from support.parity import engine_for, sgd, share, start_engine
from support.pretrained import assert_same_bits, on_meta, scrambled, with_lora
from support.ranks import run_ranks

BF16 = {"precision": "bf16"}
SPLITTABLE = partial(llama, num_attention_heads=2, num_key_value_heads=2, num_hidden_layers=2)
BATCH = CASES["llama"].batches([4])[0]


def mostly_frozen(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    model.model.layers[0].mlp.requires_grad_(True)
    return model


def frozen_among(state):
    return {name: value for name, value in state.items() if "layers.0.mlp" not in name}


def keep_frozen_bits(folder, layouts, transport="strict"):
    case, files = (
        Case(partial(mostly_frozen, folder / "base"), token_batch),
        load_file(folder / "base/model.safetensors"),
    )
    for number, layout in enumerate(layouts):
        with engine_for(case, transport=transport, config={**BF16, **layout}) as engine:
            engine.train_step(*share(BATCH, engine))
            if number:  # the checkpoint of the layout before must replace other values
                engine.load_state_dict({name: value + 0.001 for name, value in engine.full_state_dict().items()})
                engine.load(folder / str(number - 1))
            engine.save(folder / str(number), wait=False)
            engine.export(folder / "export")
            assert_same_bits(frozen_among(load_file(folder / "export/model.safetensors")), frozen_among(files))
        closed = engine.model.state_dict()
        assert_same_bits(frozen_among({name: closed[name] for name in files}), frozen_among(files))


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.full)])
def test_frozen_weights_survive_checkpoints_exports_and_closing(tmp_path, dtype):
    scrambled(SPLITTABLE).to(dtype).save_pretrained(tmp_path / "base")
    on_disk = {"stage": 3, "offload_params": "disk", "offload_optimizer": "disk", "offload_dir": str(tmp_path / "disk")}
    layouts = [{"zero": zero} for zero in ({"stage": 0}, {"stage": 3}, {"stage": 2}, on_disk)]
    layouts += [{"tensor": {"size": 2}}, {"pipeline": {"size": 2}}, {"data_size": 1}]
    run_ranks(2, keep_frozen_bits, tmp_path, layouts)


@pytest.mark.gpu
def test_frozen_weights_survive_on_gpus(tmp_path):
    scrambled(llama).save_pretrained(tmp_path / "base")
    stages = [{"stage": 1}, {"stage": 3}, {"stage": 3, "offload_params": "cpu", "offload_optimizer": "cpu"}]
    run_ranks(2, keep_frozen_bits, tmp_path, [{"zero": zero, "device": "cuda"} for zero in stages], "torch")


def merge_adapter(folder):
    """The model is fp32, as a job's is, whatever its files hold."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        base = folder / str(dtype)
        with torch.device("meta"):
            model = with_lora(on_meta(llama), target_modules=["q_proj"])
        with start_engine(model, sgd(model.parameters()), stage=3, config=BF16, weights=base) as engine:
            frozen = [shard for shard in engine._open_parts().zero.shards if not shard.parameter.requires_grad]
            assert {shard.master.dtype for shard in frozen} == {dtype}  # so a bf16 base is held, and saved, once
            engine.export(folder / "merged", merge=True)  # the adapter starts as zero
        expected = {name: value.float() for name, value in load_file(base / "model.safetensors").items()}
        assert_same_bits({n: v.float() for n, v in load_file(folder / "merged/model.safetensors").items()}, expected)


def test_a_merge_starts_from_the_files_values_and_a_bf16_base_takes_no_more_room(tmp_path):
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        scrambled(llama).to(dtype).save_pretrained(tmp_path / str(dtype))
    run_ranks(2, merge_adapter, tmp_path)


def test_an_edit_of_a_frozen_weight_replaces_only_what_it_changes():
    expected = CASES["mlp"].model()
    expected.layers[0].weight.data[1] = 0.5
    with start_engine(model := CASES["mlp"].model(), config=BF16) as engine:
        model.layers[0].weight.data[1] = 0.5
        model.layers[2].weight.data = model.layers[2].weight.data.clone()  # as cuDNN's RNNs move their weights
        assert_same_bits(engine.full_state_dict(), expected.state_dict())
