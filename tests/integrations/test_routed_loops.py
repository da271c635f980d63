"""A router's loss under Trainer, TRL and Lightning is what each of them computes in one process."""

from functools import partial

import pytest
import torch
import transformers
from engine.test_router_loss import mixtral
from finetune import tiny
from integrations import trainer_cases
from integrations.trainer_cases import assert_same_outcome, in_one_process, language_model, outcome, start
from lit.modules import LanguageModel, run, texts
from lit.test_lightning_parity import check

from phalanx import ConfigError
from support.ranks import run_ranks

STAGE_3, PIPELINE = {"zero": {"stage": 3}}, {"pipeline": {"size": 2}}


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten()) + outputs.aux_loss / 3
        return (loss, outputs) if return_outputs else loss


CASES = {
    "trainer": language_model,
    "own": partial(language_model, kind=OwnLoss),
    "sft": trainer_cases.sft,
    "dpo": trainer_cases.dpo,
}


def train_all(models, output, runs):
    outcomes = []
    for number, (case, config, accumulation) in enumerate(runs):
        changes = {"gradient_accumulation_steps": accumulation, "num_train_epochs": 1}
        if config == PIPELINE and accumulation > 1:
            with pytest.raises(ConfigError, match="set it to 1"):
                CASES[case](start(models, output / str(number), config, **changes)).train()
            continue
        trainer = CASES[case](start(models, output / str(number), config, **changes))
        trainer.train()
        outcomes.append(outcome(trainer))
    return outcomes


@pytest.mark.parametrize(
    ("is_on", "runs"),
    [
        pytest.param(True, [("trainer", STAGE_3, 2), ("own", STAGE_3, 2), ("sft", {}, 2)], marks=pytest.mark.slow),
        pytest.param(False, [("sft", STAGE_3, 2), ("dpo", STAGE_3, 2), ("sft", PIPELINE, 1)], marks=pytest.mark.full),
        pytest.param(True, [("trainer", PIPELINE, 1), ("dpo", {}, 1)], marks=pytest.mark.full),
    ],
)
def test_trainers_equal_the_stock_ones(tmp_path, is_on, runs):
    """TRL switches the router loss on by itself. The last batch has one sample."""
    routing = {"output_router_logits": is_on, "router_aux_loss_coef": 0.5, "num_local_experts": 4}
    tiny.save(tmp_path / "llama", "mixtral", **routing)
    expected = in_one_process(train_all, tmp_path, tmp_path / "stock", [(case, None, n) for case, _, n in runs])
    refused = [(case, config, 2) for case, config, _ in runs if config == PIPELINE]
    found = run_ranks(2, train_all, tmp_path, tmp_path / "ours", runs + refused, limit=170)[0]
    for (case, config, _), ours, theirs in zip(runs, found, expected, strict=True):
        logged = ("loss", "grad_norm", "eval_loss") if config == PIPELINE else None
        assert_same_outcome(ours, theirs, f"{case}, {config}", logged)


class Mixture(LanguageModel):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.model = mixtral().train()


@pytest.mark.slow
def test_lightning_equals_one_process(tmp_path):
    check(2, run, [STAGE_3], tmp_path, make=Mixture, data=texts, max_epochs=1, accumulate_grad_batches=3)
