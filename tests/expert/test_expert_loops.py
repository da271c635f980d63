"""Jobs and trainers with split experts, against one process."""

import pytest
from finetune import plain, preferences, tiny
from finetune.jobs import finish, results
from integrations.trainer_cases import assert_same_outcome, in_one_process, train_all

from support.ranks import run_ranks

SPLIT, TWO = "engine.expert.size=2", {"expert": {"size": 2}}
EXPERTS = {"num_local_experts": 4}


@pytest.mark.slow
def test_a_packed_job_equals_a_plain_loop(tmp_path):
    model = tiny.save(tmp_path / "base", "mixtral", **EXPERTS)
    [out] = finish(2, [tiny.write_job(tmp_path, rows=25, model=model, batch_size=4, epochs=1, **plain.KEYS), SPLIT])
    assert "warning" not in out
    plain.assert_plain_loop_agrees(tmp_path, plain.packed_rows(25), batch_size=4, epochs=1)


@pytest.mark.full
@pytest.mark.parametrize(
    ("write", "keys"),
    [
        (tiny.write_job, {"lora": {"rank": 4, "merge": True}}),
        (tiny.write_job, {"from_scratch": True}),
        (preferences.write_job, {"lora": {"rank": 2}}),
        (preferences.write_job, {}),
    ],
    ids=["lora", "from scratch", "dpo with lora", "dpo"],
)
def test_a_job_with_validation_is_the_same_as_unsplit(tmp_path, write, keys):
    template = preferences.TEMPLATE if write is preferences.write_job else tiny.CHATML
    model = tiny.save(tmp_path / "mixture", "mixtral", template, **EXPERTS)
    common = {"batch_size": 3, "max_steps": 2, "eval": {"every": 2}, "optimizer": plain.SGD, "model": model}
    job = write(tmp_path, 14, data={"validation": 3}, engine={"precision": "fp32"}, **common, **keys)
    finish(2, [job, SPLIT], [job, f"output_dir={tmp_path}/whole"])
    split, whole = (results(tmp_path / name)[0] for name in ("out", "whole"))
    for lines in (split, whole):  # the policy still equals its reference, so the last bits decide each comparison
        lines[0].pop("rewards/accuracies", None)
    assert split == [pytest.approx(line, rel=1e-5, abs=1e-5) for line in whole]


@pytest.mark.full
@pytest.mark.timeout(450)
def test_trainers(tmp_path):
    """An epoch's last batch has one sample, so the other rank serves its experts from a barrier."""
    tiny.save(tmp_path / "llama", "mixtral", **EXPERTS)  # under the name that the cases load
    runs = [("language model", TWO), ("dpo with lora", TWO | {"zero": {"stage": 3}}), ("dpo", TWO), ("sft", TWO)]
    stock = in_one_process(train_all, tmp_path, tmp_path / "stock", [(case, None) for case, _ in runs], limit=200)
    ours = run_ranks(2, train_all, tmp_path, tmp_path / "ours", runs, limit=200)[0]
    for run, actual, expected in zip(runs, ours, stock, strict=True):
        assert_same_outcome(actual, expected, str(run))
