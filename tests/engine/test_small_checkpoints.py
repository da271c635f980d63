"""Checkpoints that leave out the frozen weights of the base model."""

import random
import shutil
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import phalanx
from phalanx.checkpoint.fingerprints import shard_fingerprint, total, whole_fingerprint
from phalanx.distributed.layout import Placement, Shard, TensorSplit
from phalanx.engine import EngineInternals
from phalanx.runtime.storage import MemoryBuffer, MemoryStore
from support.models import VOCABULARY
from support.parity import adamw, share, start_engine
from support.pretrained import SIZES, assert_same_bits, on_meta, scrambled, with_lora
from support.ranks import run_ranks

FORMAT_2 = Path(__file__).parent / "checkpoints" / "format-2"
CPU = torch.device("cpu")


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **SIZES))


def fingerprint(tensor):
    return whole_fingerprint(tensor.shape, tensor.__getitem__)


def test_a_fingerprint_is_the_same_for_any_shards_and_tells_any_change():
    chance, generator = random.Random(0), torch.Generator().manual_seed(0)
    for _ in range(100):
        shape = tuple(2 * chance.randint(1, 4) for _ in range(chance.randint(0, 3)))
        whole = torch.randn(shape, generator=generator).bfloat16()
        dim, parts, found = chance.randrange(len(shape) or 1), chance.randint(1, 3) if shape else 1, []
        splits = [TensorSplit(shape, dim, (shape[dim] // 2,) * 2, 2, part) for part in range(2)] if shape else []
        for split in chance.choice([splits, []]) or [None]:
            placement = Placement(("a",), split.shape_of(split.part) if split else shape, parts, split)
            for part in range(parts):
                if (values := placement.cut_whole(whole, part).flatten()).numel():
                    shard = Shard(None, placement, part, MemoryBuffer(values, MemoryStore(CPU)))
                    found.append(shard_fingerprint(shard, CPU))
        assert total(found) == fingerprint(whole) == fingerprint(whole.float())
        changed = [-whole, whole.float().nextafter(torch.tensor(9.0)), *(whole.flip(d) for d in range(len(shape)))]
        assert fingerprint(whole) not in map(fingerprint, changed)


def saved_weights(folder):
    keys = set()
    for path in max(folder.glob("0*")).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            keys |= set(file.keys())
    return {key.removeprefix("weights/") for key in keys if key.startswith("weights/")}


def batch(step):
    tokens = torch.randint(VOCABULARY, (4, 6), generator=torch.Generator().manual_seed(step))
    return {"input_ids": tokens, "labels": tokens}


def lora_engine(weights, **config):
    torch.manual_seed(0)
    model = on_meta(lambda: with_lora(llama())) if weights else with_lora(scrambled(llama, seed=5))
    return start_engine(model, adamw(model.parameters()), transport="shm", unit=500, weights=weights, config=config)


def train(engine, until):
    return [engine.train_step(share(batch(step), engine)).loss for step in range(engine.steps, until)]


LAYOUTS = [
    {"zero": {"stage": 3}},
    {"zero": {"stage": 1}},
    {"tensor": {"size": 2}},
    {"pipeline": {"size": 2}},
    {"zero": {"stage": 3}, "data_size": 1},
]


def resume_on_each_layout(folder, device="cpu"):
    disk = {"zero": {"stage": 3, "offload_params": "disk", "offload_optimizer": "disk", "offload_dir": str(folder)}}
    layouts = [*LAYOUTS, disk, {"zero": {"stage": 3}, "precision": "bf16"}, {"precision": "bf16"}]
    for number, layout in enumerate(layouts):
        with lora_engine(folder / "base", **layout, device=device) as engine:
            train(engine, 1)
            engine.save(folder / str(number), wait=False)
            state, trained = (
                engine.full_state_dict(),
                [n for n, p in engine.model.named_parameters() if p.requires_grad],
            )
            losses = train(engine, 3)
        assert saved_weights(folder / str(number)) == set(trained)
        with lora_engine(folder / "base", **layouts[number - 1], device=device) as engine:
            engine.load(folder / str(number))
            assert_same_bits(engine.full_state_dict(), state)
            is_rounded = "precision" in layout | layouts[number - 1]
            assert train(engine, 3) == pytest.approx(losses, rel=2e-2 if is_rounded else 1e-5)


@pytest.mark.slow
def test_a_lora_checkpoint_holds_only_the_adapter_and_resumes_on_any_layout(tmp_path):
    scrambled(llama).save_pretrained(tmp_path / "base")
    run_ranks(2, resume_on_each_layout, tmp_path)


def on_rank_0(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def lose_nothing(folder):
    head = "base_model.model.lm_head.weight"
    with lora_engine(folder / "base") as engine:
        train(engine, 1)
        engine.save(folder / "small")
        first, weight = engine.full_state_dict(), engine.model.get_parameter(head)
        engine.save(folder / "whole", include_frozen=True)
        assert saved_weights(folder / "whole") == set(first)

        weight.detach().numpy()[0, 0] += 1  # which neither torch nor the engine sees
        engine.save(folder / "edited")
        edited = engine.full_state_dict()
        assert saved_weights(folder / "edited") - saved_weights(folder / "small") == {head}
        with warnings.catch_warnings(action="ignore"):
            engine.load(folder / "small")
        assert_same_bits(engine.full_state_dict(), first)

        weight.requires_grad_(True)
        train(engine, 2)
        engine.save(folder / "unfrozen")
        assert head in saved_weights(folder / "unfrozen")
        engine.load(folder / "small")
        assert_same_bits(engine.full_state_dict(), first)

    with lora_engine(None, zero={"stage": 3}) as engine, warnings.catch_warnings(action="ignore"):
        engine.load(folder / "edited")  # it was built on other values, and reads the files that the checkpoint names
        assert_same_bits(engine.full_state_dict(), edited)

    with lora_engine(folder / "other", tensor={"size": 2}) as engine:
        before = engine.full_state_dict()
        with pytest.raises(phalanx.UsageError, match=rf"other values for {head}; start from .* in {folder}/base"):
            engine.load(folder / "small")
        assert_same_bits(engine.full_state_dict(), before)

    with lora_engine(folder / "base") as engine, warnings.catch_warnings(record=True, action="always") as said:
        on_rank_0(partial(shutil.move, folder / "base", folder / "moved"))
        engine.save(folder / "orphaned")
        assert saved_weights(folder / "orphaned") == set(first)
        assert dist.get_rank() or "checkpoints now hold all weights" in str(said[0].message)
    with lora_engine(None) as engine, pytest.raises(phalanx.UsageError, match="they cannot be read"):
        engine.load(folder / "small")
    with lora_engine(folder / "moved") as engine:
        engine.load(folder / "small")
        assert_same_bits(engine.full_state_dict(), first)


def test_nothing_is_lost_and_another_base_is_refused(tmp_path):
    (base := scrambled(llama)).save_pretrained(tmp_path / "base")
    base.lm_head.weight.data[-1, -1] += 1e-6
    base.save_pretrained(tmp_path / "other")
    run_ranks(2, lose_nothing, tmp_path)


def vouch(folder):
    with lora_engine(None, zero={"stage": 3}) as engine:
        EngineInternals(engine).vouch_for_base()
        train(engine, 1)
        engine.save(folder / "saved")
        state = engine.full_state_dict()
    assert all("lora_" in name for name in saved_weights(folder / "saved"))
    with lora_engine(None) as engine:
        engine.load(folder / "saved")
        assert_same_bits(engine.full_state_dict(), state)
    with lora_engine(folder / "base") as engine, pytest.raises(phalanx.UsageError, match="has other values"):
        engine.load(folder / "saved")


def test_a_caller_can_vouch_for_a_base_that_came_from_no_files(tmp_path):
    scrambled(llama).save_pretrained(tmp_path / "base")
    run_ranks(2, vouch, tmp_path)


def half_frozen():
    return nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 2))


def regression(step):
    return torch.arange(12.0).view(4, 3).add(step).sin(), torch.arange(8.0).view(4, 2).add(step).cos()


def fixture_engine(folder, stage):
    model = on_meta(half_frozen)
    options = {"loss_fn": nn.functional.mse_loss, "weights": folder / "base.safetensors", "transport": "shm"}
    return start_engine(model, adamw(model.parameters()), stage=stage, **options)


def write_format_2(folder):
    """Wrote the stored checkpoint, on two ranks. It must never be written again."""
    on_rank_0(lambda: save_file(scrambled(half_frozen).state_dict(), folder / "base.safetensors"))
    with fixture_engine(folder, stage=3) as engine:
        for step in range(2):
            engine.train_step(*share(regression(step), engine))
        engine.save(folder)


def finish_format_2():
    with fixture_engine(FORMAT_2, stage=1) as engine:
        engine.load(FORMAT_2)
        engine.train_step(*regression(2))
        return engine.full_state_dict()


def test_a_checkpoint_of_format_2_resumes():
    model = half_frozen()
    model.load_state_dict(load_file(FORMAT_2 / "base.safetensors"))
    optimizer = adamw(model.parameters())
    for inputs, target in map(regression, range(3)):
        nn.functional.mse_loss(model(inputs), target).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert saved_weights(FORMAT_2) == {"2.weight", "2.bias"}
    torch.testing.assert_close(run_ranks(1, finish_format_2)[0], model.state_dict())
