"""The example of a 70B job: its size in a dry run, and the same file on a tiny Llama."""

import runpy
from pathlib import Path

import pytest
from finetune import tiny
from finetune.jobs import rank_runs

from support.ranks import run_ranks

ROOT = Path(__file__).parents[2]
EXAMPLE = str(ROOT / "examples" / "llama_70b" / "job.yaml")


def test_a_rank_of_sixteen_holds_model_state_that_fits_its_gpu():
    held = runpy.run_path(str(ROOT / "benchmarks" / "dry_run.py"))["model_state"](rank=11)
    assert round(held["bf16 parameters"] / 2**30, 1) == 8.2
    assert sum(held.values()) < 80e9


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_a_tiny_llama_runs_the_file_on_sixteen_ranks(tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 4}
    tiny.write_job(tmp_path, rows=40, model=(model := tiny.save(tmp_path / "base", **sizes)))
    small = [f"model={model}", f"data.path={tmp_path}/chats.jsonl", "data.max_length=32", "max_steps=2"]
    jobs = [[EXAMPLE, *small, "engine.device=cpu", f"output_dir={tmp_path}/{name}"] for name in ("split", "plain")]
    [(code, out, err)], *_ = run_ranks(16, rank_runs, jobs[0], limit=1100)
    assert code == 0, out + err
    run_ranks(1, rank_runs, [*jobs[1], "engine.tensor.size=1", "engine.compile=false", "engine.precision=fp32"])
    split, plain = ([line["loss"] for line in tiny.read_metrics(tmp_path / name)] for name in ("split", "plain"))
    assert split == pytest.approx(plain, rel=2**-8)  # bf16's spacing
