"""Jobs with images on CUDA give the numbers of plain transformers on the CPU."""

import pytest
from finetune import tiny, tiny_vision
from finetune.test_image_jobs import EVERYTHING, LAYOUTS, assert_equals

from support.gpus import on_gpus

pytestmark = pytest.mark.gpu


def on_nccl(tmp_path, job, layouts):
    jobs = [[job, *keys, f"output_dir={tmp_path / name}"] for name, keys in layouts.items()]
    outputs = tiny_vision.finish(2, *jobs, run=lambda ranks, *call: on_gpus("nccl", *call, ranks=ranks))
    assert all("2 ranks on cuda" in each for each in outputs)


@pytest.mark.parametrize("kind", tiny_vision.FAMILIES)
def test_images_on_two_gpus_equal_the_samples_alone(tmp_path, kind):
    layouts = {name: LAYOUTS[name] for name in ("packed", "a_rank_without_images", "pipeline")}
    job = tiny_vision.write_job(tmp_path, kind, vision=EVERYTHING)
    on_nccl(tmp_path, job, layouts | {"bf16": ["engine.precision=bf16"]})
    model, steps = tiny_vision.train(tmp_path / "base")
    for name in layouts:
        assert_equals(tmp_path / name, model, steps)
    assert tiny.read_metrics(tmp_path / "bf16")[0]["loss"] == pytest.approx(steps[0], rel=0.01)
