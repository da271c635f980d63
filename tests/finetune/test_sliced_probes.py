"""The probes read a large embedding and head a slice at a time, and find what they would find otherwise."""

from unittest import mock

import pytest
import torch
import transformers

from phalanx import Engine
from phalanx.engine import EngineInternals
from phalanx.finetune.tasks.sft import probes

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}


@pytest.mark.parametrize(("kind", "stage", "cap"), [("llama", 0, None), ("llama", 3, None), ("gemma2", 3, 30)])
def test_the_head_is_never_whole_in_fp32(kind, stage, cap):
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_key_value_heads=2, vocab_size=300)
    model, linear, sizes = transformers.AutoModelForCausalLM.from_config(config), torch.nn.functional.linear, []

    def noting_linear(inputs, weight, *bias):
        sizes.append(weight.numel())
        return linear(inputs, weight, *bias)

    with (
        Engine(model, None, {"zero": {"stage": stage}, "precision": "bf16"}) as engine,
        EngineInternals(engine).unwrapped(),
        mock.patch.object(probes, "_SLICE", 1000),
        mock.patch("phalanx.finetune.tasks.sft.loss.head_loss", side_effect=AssertionError),
        mock.patch.object(torch.nn.functional, "linear", noting_linear),
    ):
        assert probes.probe_head(model, 16).cap == cap
        assert probes.takes_positions(model, 16)
        with probes.probing(model, torch.Tensor.float):
            assert model.dtype == torch.float32
            assert max(each.untyped_storage().nbytes() for each in model.lm_head.parameters()) == 4
    assert 900 < max(sizes) <= 1000
