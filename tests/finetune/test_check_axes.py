"""`phalanx train --check` under expert and context parallelism."""

from functools import partial
from unittest.mock import patch

import pytest
from finetune import todays_models
from finetune.test_check import FULL, PIPED, ROUTED, fails, in_the_engines_model, job_of, passes, room_for

from phalanx.distributed import Group

EXPERTS, CUT = "engine.expert.size=2", "engine.context.size=2"
MIXTURE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}
HYBRID = todays_models.QWEN_3_5 | todays_models.QWEN_MOE


@pytest.mark.parametrize(
    ("kind", "changes", "ranks", "overrides"),
    [
        pytest.param("qwen3_5_moe_text", HYBRID, 4, [EXPERTS, CUT], marks=pytest.mark.slow),
        pytest.param("qwen3_moe", MIXTURE | ROUTED, 4, [EXPERTS, CUT, "engine.micro_batch_size=1"], marks=FULL),
        pytest.param("qwen3_moe", MIXTURE, 4, [EXPERTS, PIPED, "lora.rank=4"], marks=FULL),
        pytest.param("jamba", todays_models.JAMBA, 3, ["engine.context.size=3"], marks=FULL),
    ],
)
def test_a_sound_layout_passes(tmp_path, kind, changes, ranks, overrides):
    assert "warning" not in passes(ranks, job_of(tmp_path, kind, changes), *overrides)


@FULL
def test_a_large_model_keeps_its_first_block_with_experts(tmp_path):
    job = job_of(tmp_path, "qwen3_moe", MIXTURE | {"num_hidden_layers": 6, "mlp_only_layers": [0, 1, 2]})
    assert "the check passed on the first 4 of 6 blocks" in passes(2, job, EXPERTS, plants=[partial(room_for, 0)])


def with_doubled_gradients(layer):
    usual = Group.all_to_all

    def all_to_all(group, output, source, *rows, what):
        is_planted = "gradient" in what and layer in what and source.is_floating_point()
        return usual(group, output, 2 * source if is_planted else source, *rows, what=what)

    return patch.object(Group, "all_to_all", all_to_all)


@FULL
@pytest.mark.parametrize(("axis", "layer"), [(EXPERTS, "model.layers.0.mlp"), (CUT, "model.layers.0.self_attn")])
def test_a_wrong_all_to_all_is_named(tmp_path, axis, layer):
    plant = partial(with_doubled_gradients, "model.layers.0")
    _, err = fails(2, job_of(tmp_path, "qwen3_moe", MIXTURE), axis, plants=[plant])
    assert f"failed in step 1: {layer}." in err and "from the loss backwards" in err


def mix_tokens(model):
    model.model.layers[1].mlp.act_fn.register_forward_hook(lambda _, args, output: output.cumsum(1))


@FULL
def test_a_layer_that_mixes_tokens_is_named(tmp_path):
    job = job_of(tmp_path, engine={"fuse_layers": False})
    _, err = fails(2, job, CUT, plants=[partial(in_the_engines_model, mix_tokens)])
    assert "which the layout cannot take" in err and "context.size: model.layers.1.mlp.act_fn" in err
