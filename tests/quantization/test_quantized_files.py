"""Quantized files are a base for LoRA as they are, and are widened for full training."""

import json

import pytest
import torch
import transformers
from peft import PeftModel
from quantization.qlora import (
    BATCHES,
    NF4,
    check_layouts,
    from_files,
    history_of_plain,
    in_four_bits,
    loaded,
    new_model,
    on_meta,
    open_engine,
    round_trip,
    saved,
    with_adapter,
)
from safetensors.torch import load_file, save_file

from phalanx.errors import ConfigError
from support.parity import assert_close
from support.pretrained import assert_same_bits
from support.ranks import run_ranks

pytest.importorskip("bitsandbytes")

LAYOUTS = [{"zero": {"stage": 3}, "activation_checkpointing": True}, {"tensor": {"size": 2}}]
MARKS = {"mxfp4": (), "nf4": pytest.mark.slow, "fp8 of experts": pytest.mark.slow}


def rewrite(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def four_bit_files(folder, family, **changes):
    in_four_bits(saved(folder / "wide", family), **changes).save_pretrained(folder / "base")
    return folder / "base", loaded(folder / "base", device_map={"": "cpu"}).dequantize()


def fp8_files(folder, family, block=32):
    """Writes the keys of DeepSeek-V3's format, and returns the folder with a model of the values that they mean."""
    tensors, wide = load_file(saved(folder / "base", family) / "model.safetensors"), {}
    for key, weight in list(tensors.items()):
        if weight.dim() == 2 and ".layers." in key and not key.endswith("gate.weight"):
            scales = 1e-3 * (1 + torch.rand(*(-(-size // block) for size in weight.shape)))
            each = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: len(weight), : weight.shape[1]]
            tensors[key], tensors[f"{key}_scale_inv"] = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn), scales
            weight = tensors[key].float() * each
        wide[key] = weight
    save_file(wide, saved(folder / "wide", family) / "model.safetensors", {"format": "pt"})
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    return rewrite(folder / "base", tensors, quantization), loaded(folder / "wide")


def mxfp4_files(folder, family):
    tensors = load_file(saved(folder / "base", family) / "model.safetensors")
    for key in [key for key, weight in tensors.items() if weight.dim() == 3]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    base = rewrite(folder / "base", tensors, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return base, loaded(base, quantization_config=transformers.Mxfp4Config(dequantize=True))


FORMATS = {
    "nf4": (four_bit_files, "llama", {}, 0.7),
    "fp4 in bf16 storage": (
        four_bit_files,
        "ragged",
        {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False, "bnb_4bit_quant_storage": torch.bfloat16},
        0.7,
    ),
    "nf4 of Conv1D": (four_bit_files, "gpt2", {}, 0.7),
    "fp8 of experts": (fp8_files, "mixtral", {}, 1.2),
    "fp8 with cut blocks": (fp8_files, "ragged", {"block": 16}, 1.8),
    "mxfp4": (mxfp4_files, "gpt_oss", {}, 0.54),
}


def rank_trains(folder, expected, wide, output):
    check_layouts(folder, expected, LAYOUTS, {})
    with from_files(folder, LAYOUTS[0]) as engine:
        engine.export(output / "adapter")
        engine.export(output / "merged", merge=True)
        codecs = engine._parts.zero.registry.codecs
        size = sum(codec.nbytes for codec in codecs.values()) / sum(parameter.numel() for parameter in codecs)
    with open_engine(on_meta(folder), LAYOUTS[0], weights=folder) as engine:
        assert not engine._parts.zero.registry.codecs
        assert_same_bits(engine.full_state_dict(), wide)
        engine.export(output / "whole")
    return size, sum(len(codec.shape) == 3 for codec in codecs.values())


def as_conv1d(model, like):
    """Returns the state of transformers' widened model, whose linear layers stand for GPT-2's transposed ones."""
    transposed = {f"{name}.weight" for name, module in like.named_modules() if type(module).__name__ == "Conv1D"}
    linear = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    return {name: value.T if name in transposed & linear else value for name, value in model.state_dict().items()}


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, pytest.mark.full)) for name in FORMATS])
def test_a_format_trains_like_its_widened_values(tmp_path, name):
    write, family, options, most_bytes = FORMATS[name]
    folder, widened = write(tmp_path, family, **options)
    wide = as_conv1d(widened, new_model(family))

    def plain():
        (model := new_model(family)).load_state_dict(wide)
        return model

    size, experts = run_ranks(2, rank_trains, folder, history_of_plain(with_adapter(plain())), wide, tmp_path)[0]
    assert size < most_bytes  # with the tables and the padding, which count at this size
    assert experts == sum(value.dim() == 3 for value in wide.values())
    assert_same_bits(loaded(tmp_path / "whole").state_dict(), wide)
    merged = with_adapter(plain()).merge_and_unload().state_dict()
    assert_close(loaded(tmp_path / "merged").state_dict(), merged)
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()
    if write is four_bit_files:
        reopened = PeftModel.from_pretrained(loaded(folder, device_map={"": "cpu"}), tmp_path / "adapter").train()
        assert_close(reopened(**BATCHES[0][0]).loss, with_adapter(plain())(**BATCHES[0][0]).loss)


def rank_reads(folder, config):
    with from_files(folder, config) as engine:
        return engine.full_state_dict()


def test_nf4_makes_fp8_smaller(tmp_path):
    folder, widened = fp8_files(tmp_path, "mixtral")
    found, name = run_ranks(1, rank_reads, folder, NF4)[0], "model.layers.1.mlp.experts.gate_up_proj"
    assert torch.equal(found[f"base_model.model.{name}"], round_trip(widened.state_dict()[name]))


def rank_refuses(folders):
    for folder, message in folders:
        with pytest.raises(ConfigError, match=message):
            from_files(folder)


def test_other_formats_and_damaged_files_are_refused(tmp_path):
    tensors = load_file(saved(tmp_path / "gptq") / "model.safetensors")
    gptq = rewrite(tmp_path / "gptq", tensors, {"quant_method": "gptq"})
    int8 = rewrite(saved(tmp_path / "int8"), tensors, {"quant_method": "bitsandbytes", "load_in_8bit": True})
    folders = [(gptq, "quantized with gptq.*start from the unquantized model"), (int8, "bitsandbytes in 8 bits")]
    key = "model.layers.0.mlp.up_proj.weight"
    for name, write, suffix, message in [
        ("a", four_bit_files, ".nested_absmax", "is damaged"),
        ("b", fp8_files, "_scale_inv", "is quantized"),
    ]:
        folder, _ = write(tmp_path / name, "llama")
        tensors = load_file(folder / "model.safetensors")
        del tensors[key + suffix]
        save_file(tensors, folder / "model.safetensors")
        folders.append((folder, message))
    run_ranks(1, rank_refuses, folders)
