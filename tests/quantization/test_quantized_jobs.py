"""`phalanx train` on quantized weights."""

from unittest.mock import patch

import pytest
import torch
from finetune import tiny
from finetune.jobs import finish
from finetune.test_check import check
from peft import PeftModel
from quantization.qlora import in_four_bits, loaded

from phalanx.model.quantization import BlockCodec
from support.parity import assert_close

pytest.importorskip("bitsandbytes")

KEYS = {"lora": {"rank": 2}, "batch_size": 2, "max_steps": 2, "engine": {"precision": "fp32", "quantize": "nf4"}}


def write_job(folder, **keys):
    return tiny.write_job(folder, model=tiny.save(folder / "base", hidden_size=64), **KEYS | keys)


def test_a_job_exports_an_adapter_or_merges_it_into_the_original_weights(tmp_path):
    job = write_job(tmp_path)
    finish(2, [job], [job, "lora.merge=true", f"output_dir={tmp_path / 'merged'}"])
    adapter, merged = (next((tmp_path / name).rglob("tokenizer.json")).parent for name in ("out", "merged"))
    expected = PeftModel.from_pretrained(loaded(tmp_path / "base"), adapter).merge_and_unload()
    assert_close(loaded(merged).state_dict(), expected.state_dict())
    assert (
        PeftModel.from_pretrained(in_four_bits(tmp_path / "base"), adapter)(torch.arange(4)[None])
        .logits.isfinite()
        .all()
    )


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["engine.zero.stage=3", "engine.tensor.size=2"])
def test_the_check_passes(tmp_path, layout):
    code, out, err = check(2, write_job(tmp_path), layout)
    assert (code, "the check passed" in out) == (0, True), out + err


def misplaced_scales():
    scales = BlockCodec.scales
    return patch.object(BlockCodec, "scales", lambda codec, fields: scales(codec, fields).roll(1, 0))


@pytest.mark.slow
def test_the_check_finds_a_wrong_codec(tmp_path):
    code, out, err = check(1, write_job(tmp_path), plants=[misplaced_scales])
    assert code and "q_proj.base_layer.weight is not what from_pretrained reads" in out + err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "lora"), [("llama", torch.bfloat16, {"rank": 2}), ("gpt2", torch.float32, None)]
)
def test_a_job_starts_from_four_bit_files(tmp_path, kind, dtype, lora):
    in_four_bits(tiny.save(tmp_path / "wide", kind, hidden_size=64), dtype=dtype).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    keys = KEYS | {"lora": lora, "engine": {"precision": "fp32"}}
    job = tiny.write_job(tmp_path, model=str(tmp_path / "base"), **keys)
    code, out, err = check(2, job)
    assert (code, "the check passed" in out) == (0, True), out + err
    finish(1, [job])
