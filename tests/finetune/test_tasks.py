"""A second task goes through the job and its check with no change to either."""

import contextlib
import io

import pytest
from finetune import plain, tiny
from finetune.jobs import rank_runs

from phalanx import Loss
from phalanx.cli.rank import run_job
from phalanx.finetune import preparation
from phalanx.finetune.data.packing import collate
from phalanx.finetune.tasks.sft.loss import CausalLMLoss
from phalanx.finetune.tasks.sft.reference import CausalLMReferenceLoss
from phalanx.finetune.tasks.sft.task import SFTTask
from support.ranks import run_ranks


class SummedLoss(CausalLMLoss):
    """A mean over sequences instead of tokens, as a preference loss is, with a metric."""

    def __call__(self, output, target):
        total, tokens = super().__call__(output, target)
        return Loss(total, len(target["labels"]), {"per_token": (total.detach(), tokens)})


class SummedReferenceLoss(CausalLMReferenceLoss):
    def term_of_sample(self, sample):
        return super().term_of_sample(sample)._replace(weight=1)

    def __call__(self, inputs):
        return super().__call__(inputs) * (inputs["labels"] >= 0).sum()


class SummedTask(SFTTask):
    build_loss, build_reference_loss = staticmethod(SummedLoss), staticmethod(SummedReferenceLoss)


def train_and_check_another_task(job):
    preparation.task_for = lambda _: SummedTask()
    [(code, _, err)] = rank_runs([job])
    with contextlib.redirect_stdout(io.StringIO()):
        return code, err, run_job(job, [], check=True)


def test_another_task_is_trained_logged_and_checked(tmp_path):
    keys = {"batch_size": 4, "max_steps": 2, "optimizer": plain.SGD, "engine": {"precision": "fp32"}}
    job = tiny.write_job(tmp_path, data={"packed": False}, **keys)
    assert run_ranks(2, train_and_check_another_task, job) == [(0, "", 0)] * 2
    metrics = tiny.read_metrics(tmp_path / "out")
    assert len(metrics) == 2
    for line in metrics:
        assert line["trained_tokens"] > 4
        assert line["loss"] * 4 == pytest.approx(line["per_token"] * line["trained_tokens"], rel=1e-5)


@pytest.mark.parametrize("packed", [True, False])
def test_the_inputs_turn_the_kv_cache_off(packed):
    assert collate([], packed)[0]["use_cache"] is False
    assert SFTTask().meta_batch(1, 2, packed=packed)[0]["use_cache"] is False
