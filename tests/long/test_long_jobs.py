"""What a job does before its first step must not grow with a very long sequence, or trip over its tiles."""

import pytest
from finetune import tiny
from finetune.jobs import finish

from phalanx.finetune.model import isolation_probe
from phalanx.model.packing import find_mixers


@pytest.mark.parametrize(("original", "tokens"), [(8192, 32768), (20000, 40000)])
def test_the_probe_of_packing_ends_at_twice_the_models_own_threshold(monkeypatch, original, tokens):
    rope = {"rope_type": "yarn", "factor": 2**22 / original, "original_max_position_embeddings": original}
    model = tiny.model(max_position_embeddings=2**22, rope_parameters=rope | {"rope_theta": 1e4})
    monkeypatch.setattr(isolation_probe._Experiment, "_run", lambda *_: [None])
    experiment = isolation_probe._Experiment(model, find_mixers(model), 3_700_000, 3_700_000)
    assert tokens <= sum(experiment._lengths) < tokens + 20


@pytest.mark.slow
def test_a_job_in_tiles_has_the_losses_of_one_without(tmp_path):
    path = tiny.write_job(tmp_path, rows=30, max_steps=2, batch_size=2, engine={"precision": "fp32"})
    tiled = ["engine.activation_checkpointing=true", "engine.mlp_tile_size=4", "engine.context.size=2"]
    finish(2, [path], [path, *tiled, f"output_dir={tmp_path}/tiled"])
    plain, found = ([line["loss"] for line in tiny.read_metrics(tmp_path / name)] for name in ("out", "tiled"))
    assert found == pytest.approx(plain, rel=1e-5)
