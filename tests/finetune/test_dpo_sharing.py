"""A pair's prompt goes through the MLPs once, in the models that allow it."""

import pytest
import torch
import transformers
from finetune import tiny
from finetune.test_dpo import assert_layouts_equal_a_plain_loop
from torch import Tensor

from phalanx.finetune.data.tokens import Example
from phalanx.finetune.tasks.dpo.config import DPOConfig
from phalanx.finetune.tasks.dpo.sharing import can_share_prompts
from phalanx.finetune.tasks.dpo.task import DPOTask
from phalanx.finetune.tasks.interface import LossOptions
from support import families

pytestmark = pytest.mark.timeout(240)
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize("packed", [True, False])
def test_the_mlps_get_the_distinct_tokens_alone_and_the_scores_stay(packed):
    def pair(prompt, *answers):
        ids = [torch.tensor([*range(5, 5 + prompt), *[100 + size] * size], dtype=torch.int32) for size in answers]
        return Example.joined([Example(each.numpy(), (each >= 100).numpy()) for each in ids])

    pairs = [pair(40, 3, 5), pair(30, 2, 1), pair(10, 4, 1)]  # 96 distinct tokens of 176
    model, task, sizes, scores = tiny.model(), DPOTask(DPOConfig()), [], []
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(
        lambda _, args: sizes.append(args[0].shape[:2].numel())
    )
    with task.starting_scores.scoring():
        sequences = [pairs[:1], pairs[1:]] if packed else [[each] for each in pairs]
        inputs, target = task.collate(sequences, packed=packed, with_positions=False, round_within=None)
    for shares in (False, True):
        loss_fn = task.build_loss(model, LossOptions(share_prompts=shares))
        with loss_fn.installed(), torch.no_grad():
            scores.append(dict(loss_fn(model(**inputs), target).metrics))
    assert sizes == [inputs["input_ids"].numel(), 96] and len(scores[0]) == 6
    torch.testing.assert_close(*scores, rtol=1e-6, atol=0)


def test_sharing_is_used_only_where_it_changes_nothing():
    def allows(model):
        return can_share_prompts(model, 64, Tensor.float)

    assert allows(tiny.model()) and allows(tiny.model("gpt2")) and allows(tiny.model("mixtral"))
    assert not allows(tiny.model("mixtral", output_router_logits=True))
    assert not allows(tiny.model("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=64))
    shifted = tiny.model()
    shifted.model.layers[1].mlp.up_proj.register_forward_pre_hook(lambda _, args: args[0] + args[0].roll(1, dims=1))
    assert not allows(shifted)


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "deepseek_v3", "lfm2"])
def test_hybrids_and_mixtures_of_experts_equal_a_plain_loop(tmp_path, family, monkeypatch):
    def model(*_, **__):
        torch.manual_seed(0)
        built = transformers.AutoModelForCausalLM.from_config(families.tiny_config(family))
        built.generation_config.eos_token_id = [1, 3]
        return built

    monkeypatch.setattr(tiny, "model", model)
    layouts = [["engine.activation_checkpointing=true"], ["engine.pipeline.size=2"]]
    assert_layouts_equal_a_plain_loop(tmp_path, 2, layouts)
