"""The packed form of a weight, in one process."""

import random

import pytest
import torch

from phalanx.distributed.layout import TensorSplit
from phalanx.model.quantization import BlockCodec
from phalanx.model.quantization import codec as codecs
from phalanx.runtime.device import HOST

functional = pytest.importorskip("bitsandbytes.functional")


def random_weight(draw, dims):
    shape = tuple(draw.choice([3, 6, 50, 64, 96, 192, 300]) for _ in range(dims))
    return torch.randn(shape[:1] + tuple(min(size, 96) if dims == 3 else size for size in shape[1:]))


@pytest.mark.parametrize("seed", range(20))
def test_a_weight_that_is_read_in_parts_gets_the_values_of_bitsandbytes(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(codecs, "_ENCODED_AT_ONCE", 1000)
    weight = random_weight(draw, draw.choice([2, 3])).to(draw.choice([torch.float32, torch.bfloat16]))
    kind, nested, transposed = draw.choice(["nf4", "fp4"]), draw.random() < 0.7, draw.random() < 0.3
    codec = BlockCodec(kind, tuple(weight.shape), 64, nested=nested, transposed=transposed)
    stored = (weight.mT if transposed else weight).contiguous()
    packed, state = functional.quantize_4bit(stored, quant_type=kind, compress_statistics=nested)
    state.shape = torch.Size([-(-weight.numel() // 64) * 64])  # an odd last dimension would take a compiled path
    padded = torch.nn.functional.pad(packed.view(-1), (0, -len(packed) % 32))
    expected = functional.dequantize_4bit(padded[:, None], state)[: weight.numel()].view(stored.shape)
    found = codec.decode(codec.encode(weight.__getitem__, HOST), weight.dtype)
    assert torch.equal(found, expected.mT if transposed else expected)


def test_a_window_of_one_block_in_each_row():
    weight, codec = torch.randn(8, 128), BlockCodec("nf4", (8, 128), 64, nested=True)
    packed, window = codec.encode(weight.__getitem__, HOST), codec.window(1, [(64, 64)])
    assert torch.equal(window.decode(window.cut(packed), torch.float32), codec.decode(packed, torch.float32)[:, 64:])


@pytest.mark.parametrize("seed", range(40))
def test_windows_show_the_whole_weights_values_and_add_up_to_it(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    weight, dim, parts = random_weight(draw, 2), draw.randrange(2), draw.choice([2, 3])
    kind, block = draw.choice([("nf4", 64), ("fp8", 128), ("mxfp4", 32)])
    codec = BlockCodec(kind, tuple(weight.shape), block, nested=kind == "nf4", transposed=draw.random() < 0.3)
    packed, length = codec.encode(weight.__getitem__, HOST), weight.shape[dim]
    whole, joined = codec.decode(packed, torch.float32), codec.blank(HOST)
    assert (whole - weight).norm() < (0.04 if kind == "fp8" else 0.2) * weight.norm()
    sections = (length // 3,) * 3 if length % 3 == 0 and length > 6 else (length,)
    for part in range(parts):
        split = TensorSplit(codec.shape, dim, sections, parts, part)
        window = codec.window(dim, split.runs(part))
        cut = window.cut(packed)
        assert len(cut) == window.nbytes
        assert torch.equal(window.decode(cut, torch.float32), split.cut(whole))
        window.paste(cut, joined)
    assert torch.equal(joined, packed)


def test_the_number_of_threads_does_not_change_a_bit():
    weight, threads = torch.randn(2048, 2048), torch.get_num_threads()
    codec = BlockCodec("nf4", (2048, 2048), 64, nested=True)
    expected = codec.encode(weight.__getitem__, HOST)
    torch.set_num_threads(3)
    try:
        assert torch.equal(codec.encode(weight.__getitem__, HOST), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_part_of_a_large_weight_takes_no_more_than_its_share(dim):
    codec = BlockCodec("nf4", (4096, 11008), 64, nested=True)
    split = TensorSplit(codec.shape, dim, (codec.shape[dim],), 8)
    assert codec.nbytes < 0.517 * 4096 * 11008
    assert max(codec.window(dim, split.runs(part)).nbytes for part in range(8)) < 0.55 * 4096 * 11008 / 8
