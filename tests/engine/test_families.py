"""Each of transformers' causal language models equals one process under each kind of parallelism, or is refused."""

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import phalanx
from support import families
from support.parity import TOLERANCE, start_engine
from support.ranks import run_ranks

# No layout may refuse these, and `make test` runs them.
CURRENT = {"llama", "qwen3", "qwen3_moe", "qwen3_5_text", "gemma3_text", "gemma4_text", "mistral", "phi3", "gpt_oss"}
CURRENT |= {"deepseek_v3", "glm4_moe", "nemotron_h", "doge"}
LAYOUTS = {"zero": {"zero": {"stage": 3}}, "pipeline": {"pipeline": {"size": 2}}, "tensor": {"tensor": {"size": 2}}}
RATE = 0.5


def batch_of(ids):
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def plain_step(folder, ids, dtype=torch.float32):
    """The loss in eval mode and in training, and what one step of SGD adds to the weights."""
    model = families.load(folder).to(dtype)
    with torch.no_grad():
        validation = model(**batch_of(ids)).loss.item()
    (loss := model.train()(**batch_of(ids)).loss).backward()
    moves = {name: -RATE * p.grad.double() for name, p in model.named_parameters() if p.grad is not None}
    return validation, loss.item(), moves


def engine_step(folder, ids, config):
    model = families.load(folder).train()
    before = {name: p.detach().double() for name, p in model.named_parameters()}
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=RATE)
    with start_engine(model, optimizer, transport="torch", unit=None, config=config) as engine:
        share = batch_of(ids.chunk(engine.data_size)[engine.data_rank])
        validation, loss = engine.eval_step(share).loss, engine.train_step(share).loss
    return validation, loss, {name: p.detach().double() - before[name] for name, p in model.named_parameters()}


def distance(moves, expected):
    return max(float((move - expected.get(name, 0)).abs().max()) for name, move in moves.items())


def try_layouts(folder):
    """Returns the refusals, by layout."""
    ids, refusals = torch.randint(3, 256, (4, 12), generator=torch.Generator().manual_seed(0)), {}
    *losses, moves = plain_step(folder, ids)
    for name, config in LAYOUTS.items():
        try:
            *found, moved = engine_step(folder, ids, config)
        except (phalanx.ConfigError, phalanx.UsageError) as error:
            refusals[name] = str(error)
            continue
        assert found == pytest.approx(losses, rel=TOLERANCE), name
        if (gap := distance(moved, moves)) > TOLERANCE:  # then fp32 itself must be as far from the exact gradient
            rounding = distance(moves, plain_step(folder, ids, torch.float64)[2])
            assert gap <= 4 * rounding, f"{name}: off by {gap:.2g}, where plain fp32 is off by {rounding:.2g}"
    return refusals


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in CURRENT else pytest.mark.full)
        for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    ],
)
def test_a_family_equals_one_process_or_is_refused(family, tmp_path):
    if obstacle := families.save_tiny(family, tmp_path):
        assert family not in CURRENT, obstacle
        pytest.skip(f"plain transformers does not train it at a tiny size: {obstacle}")
    refusals, _ = run_ranks(2, try_layouts, tmp_path)
    print(*(f"\n{family} is refused under {name}: {words}" for name, words in refusals.items()))
    assert family not in CURRENT or not refusals, refusals
