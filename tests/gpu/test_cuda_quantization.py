"""Quantized weights on CUDA, against transformers with bitsandbytes and peft on one GPU."""

import pytest
from quantization.qlora import (
    assert_trains_like,
    check_layouts,
    history_of_plain,
    in_four_bits,
    open_engine,
    peer,
    saved,
    with_adapter,
)
from quantization.test_quantized_files import fp8_files, mxfp4_files

from support.gpus import on_gpus

pytestmark = pytest.mark.gpu
ON_CUDA = {"device": "cuda", "precision": "fp32"}
STAGE_3, TENSOR = {"zero": {"stage": 3}}, {"tensor": {"size": 2}}
OFFLOADED = {"zero": {"stage": 3, "offload_params": "cpu", "offload_optimizer": "cpu"}, "activation_offload": True}


def rank_trains(folder, layouts):
    expected = history_of_plain(peer(folder, "cuda"), "cuda")
    check_layouts(folder, expected, layouts, ON_CUDA | {"quantize": "nf4"}, transport="torch")


@pytest.mark.gpu_core
def test_one_gpu(tmp_path):
    on_gpus("alone", rank_trains, saved(tmp_path), [OFFLOADED | {"activation_checkpointing": True}])


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_every_layout(tmp_path, family):
    layouts = [{"zero": {"stage": 1}}, STAGE_3, OFFLOADED, TENSOR, {"pipeline": {"size": 2}} | STAGE_3]
    on_gpus("nccl", rank_trains, saved(tmp_path, family), layouts)


def rank_holds_a_four_bit_model(folder):
    expected, model = history_of_plain(peer(folder, "cuda"), "cuda"), with_adapter(in_four_bits(folder, "cuda"))
    packed = [parameter.data.clone() for parameter in model.parameters() if not parameter.is_floating_point()]
    with open_engine(model, ON_CUDA | STAGE_3, transport="torch") as engine:
        assert_trains_like(engine, expected)
    after = [parameter.data for parameter in model.parameters() if not parameter.is_floating_point()]
    assert packed and all(one.equal(other) for one, other in zip(packed, after, strict=True))


def test_a_model_that_was_loaded_in_four_bits(tmp_path):
    on_gpus("alone", rank_holds_a_four_bit_model, saved(tmp_path))


@pytest.mark.parametrize(("write", "family"), [(fp8_files, "llama"), (mxfp4_files, "gpt_oss")])
def test_quantized_files(tmp_path, write, family):
    folder, widened = write(tmp_path, family)
    expected = history_of_plain(with_adapter(widened))
    on_gpus("nccl", check_layouts, folder, expected, [STAGE_3], ON_CUDA, transport="torch")
