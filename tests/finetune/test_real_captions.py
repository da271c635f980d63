"""A real vision-language model learns to caption generated images, in words that it would not choose itself."""

import itertools
import json
import random

import pytest
import torch
import transformers
from finetune import tiny
from finetune.jobs import rank_runs
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from support.ranks import run_ranks

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
KINDS = list(itertools.product(("red", "blue"), ("disc", "box")))
QUESTION = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Label it."}]}

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]


def picture(colour, shape, seed):
    draw, image = random.Random(seed), Image.new("RGB", (128, 128), "white")
    left, top, size = draw.randint(4, 40), draw.randint(4, 40), draw.randint(50, 80)
    canvas = ImageDraw.Draw(image)
    (canvas.ellipse if shape == "disc" else canvas.rectangle)((left, top, left + size, top + size), fill=colour)
    return image


def captions(model, processor):
    """Captions a picture of each kind that training has not seen."""
    prompt = processor.apply_chat_template([QUESTION], add_generation_prompt=True)
    images = [[picture(*kind, seed=1000 + number)] for number, kind in enumerate(KINDS)]
    inputs = processor(text=[prompt] * len(KINDS), images=images, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=10, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    return [text.strip() for text in processor.batch_decode(written, skip_special_tokens=True)]


def test_smolvlm_learns_to_caption_shapes(tmp_path):
    import peft

    try:
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    except OSError:
        pytest.skip(f"{MODEL} is not cached, and the hub is unreachable")
    rows = []
    for number, (colour, shape) in enumerate(KINDS * 4):
        picture(colour, shape, number).save(tmp_path / f"{number}.png")
        answer = {"role": "assistant", "content": f"{shape} in {colour}"}
        rows.append({"messages": [QUESTION, answer], "image": f"{number}.png"})
    job = {
        "model": MODEL,
        "data": {"path": tiny.write_lines(tmp_path / "shapes.jsonl", rows), "max_length": 128},
        "vision": {"processor": {"do_image_splitting": False}},
        "lora": {},
        "optimizer": {"lr": 1e-3},
        "schedule": {"name": "linear"},
        "batch_size": 1,
        "engine": {"precision": "fp32"},
        "output_dir": str(tmp_path / "out"),
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    [[(code, out, err)]] = run_ranks(1, rank_runs, [str(tmp_path / "job.yaml")], limit=1200)
    assert (code, "16 packed sequences" in out) == (0, True), out + err

    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out/model")
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    after = captions(peft.PeftModel.from_pretrained(model, tmp_path / "out/model"), processor)
    assert tiny.read_metrics(tmp_path / "out")[0]["loss"] > 3  # the base model finds such a caption unlikely
    assert after == [f"{shape} in {colour}" for colour, shape in KINDS]
