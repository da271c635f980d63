"""Trainers on the engine against the stock ones in one process: every logged number, and the final weights."""

import pytest
from integrations.trainer_cases import CASES, assert_same_outcome, in_one_process, save_models, train_all

from support.gpus import on_gpus
from support.ranks import run_ranks

OFFLOAD = {"zero": {"stage": 3, "offload_params": "cpu", "offload_optimizer": "cpu"}}
TENSOR, PIPELINE = {"tensor": {"size": 2}}, {"pipeline": {"size": 2}}
SEQUENCE = {"tensor": {"size": 2, "sequence_parallel": True}}
OF_THE_MODEL = ("loss", "grad_norm", "learning_rate", "eval_loss", "train_loss")  # all that a pipeline logs


def zero(stage):
    return {"zero": {"stage": stage}}


def every_case(*configs):
    return [(case, configs[number % len(configs)]) for number, case in enumerate(CASES)]


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    models, stock = save_models(tmp_path_factory.mktemp("models")), {}

    def check(ranks, runs, link=None):
        if new := [(case, None) for case in dict(runs) if case not in stock]:
            stock.update(zip(dict(new), in_one_process(train_all, models, models / "stock", new), strict=True))
        output = tmp_path_factory.mktemp("runs")
        if link:
            by_rank = on_gpus(link, train_all, models, output, runs, on_gpu=True, ranks=ranks)
        else:
            by_rank = run_ranks(ranks, train_all, models, output, runs, limit=170)
        for (case, config), outcome in zip(runs, by_rank[0], strict=True):
            assert_same_outcome(
                outcome, stock[case], f"{case}, {config}", OF_THE_MODEL if "pipeline" in config else None
            )

    return check


def test_trainers_on_two_ranks(compare):
    cases = ["language model", "own loss", "seq2seq", "sft with lora", "dpo", "kto"]
    compare(2, [*((case, zero(3)) for case in cases), ("tagger", zero(2)), ("sft", TENSOR), ("gpt2", PIPELINE)])


@pytest.mark.slow
def test_every_trainer_on_three_ranks(compare):
    compare(3, every_case(zero(3), zero(0), OFFLOAD, zero(2), zero(1)))


@pytest.mark.full
@pytest.mark.parametrize(("ranks", "config"), [(2, zero(3)), (2, zero(1)), (3, zero(3))], ids=str)
def test_every_trainer(compare, ranks, config):
    compare(ranks, every_case(config))


@pytest.mark.full
def test_split_layers_and_pipelines_with_data_parallelism(compare):
    runs = [("dpo", TENSOR | zero(3)), ("classifier", TENSOR | zero(1)), ("sft with lora", SEQUENCE)]
    compare(4, [*runs, ("sft", PIPELINE | zero(1)), ("language model", PIPELINE | zero(3))])
