"""A pair's prompt goes through the MLPs once, in the models that allow it."""

import pytest
import torch
from finetune import preferences, tiny, todays_models
from finetune.jobs import finish
from finetune.test_check import passes
from torch import Tensor

from phalanx.finetune.data.tokens import Example
from phalanx.finetune.tasks.dpo.config import DPOConfig
from phalanx.finetune.tasks.dpo.sharing import can_share_prompts
from phalanx.finetune.tasks.dpo.task import DPOTask
from phalanx.finetune.tasks.interface import LossOptions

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
@pytest.mark.parametrize("family", todays_models.FAMILIES)
def test_todays_families_give_the_gradients_of_plain_pytorch(tmp_path, family):
    job = preferences.write_job(tmp_path, 6, model=todays_models.save(tmp_path / family, family), batch_size=2)
    assert "warning" not in passes(1, job, "engine.activation_checkpointing=true")


@pytest.mark.full
def test_a_hybrid_with_a_vision_tower_is_the_same_in_a_pipeline_and_writes_samples(tmp_path):
    keys = {"lora": {"rank": 2, "alpha": 2}, "eval": {"prompts": ["the river"], "max_new_tokens": 3}, "epochs": 2}
    job = preferences.write_job(tmp_path, 8, model=todays_models.save(tmp_path / "hybrid", "qwen3_5_moe"), **keys)
    finish(2, [job], [job, "engine.pipeline.size=2", "eval.prompts=[]", f"output_dir={tmp_path}/piped"])
    whole, piped = (tiny.read_metrics(tmp_path / name) for name in ("out", "piped"))
    preferences.assert_same_steps(piped, whole)
    assert (tmp_path / "out/samples.jsonl").read_text() and whole[-1]["rewards/margins"] > 0
