"""Over 100 steps of a real model, bf16 strays from fp32 no further than FSDP2's mixed precision does."""

from pydoc_data.topics import topics

import pytest
import torch
import torch.distributed as dist

from support.bf16 import emulate_bf16_matmul
from support.parity import start_engine
from support.ranks import run_ranks

MODEL, STEPS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 100, 64
ADAMW = {"lr": 2e-5, "weight_decay": 0.01}
# Both runs are one draw of rounding noise. The distance averages 135M weights, the loss gap only 100 steps.
NOISE = {"loss": 1.25, "weights": 1.05}


def load():
    """The model, and a row of Python's own manual for each step and rank."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    emulate_bf16_matmul()
    text = "\n".join(topics[name] for name in sorted(topics))[:100_000]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False).train()
    return model, tokens[0, : STEPS * 2 * LENGTH].view(STEPS, 2, LENGTH)


def plain_steps(model, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW), []
    for rows in batches:
        loss = model(rows, labels=rows).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def in_fp32():
    torch.set_num_threads(2)
    model, batches = load()
    return plain_steps(model, batches), {name: p.detach() for name, p in model.named_parameters()}


def with_fsdp():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    (model, batches), mesh = load(), dist.init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    losses = plain_steps(model, batches[:, [dist.get_rank()]])
    dist.all_reduce(losses)
    weights = {name: p.detach().full_tensor() for name, p in model.named_parameters()}
    return (losses / 2, weights) if dist.get_rank() == 0 else None


def with_phalanx():
    model, batches = load()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    engine = start_engine(model, optimizer, stage=3, transport="shm", unit=None, config={"precision": "bf16"})
    losses = [engine.train_step({"input_ids": rows, "labels": rows}).loss for rows in batches[:, [engine.rank]]]
    weights = engine.full_state_dict()
    return (torch.tensor(losses), weights) if engine.is_main else None


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_bf16_stays_as_close_to_fp32_as_fsdp2_does():
    losses, weights = run_ranks(1, in_fp32, limit=1200)[0]

    def drift(run):
        their_losses, theirs = run_ranks(2, run, limit=1200)[0]
        distance = sum((theirs[name] - weight).double().square().sum() for name, weight in weights.items()).sqrt()
        return {"loss": (their_losses - losses).abs().mean().item(), "weights": distance.item()}

    ours, fsdp = drift(with_phalanx), drift(with_fsdp)
    print(f"mean loss gap and final distance from fp32: Phalanx {ours}, FSDP2 {fsdp}")
    assert all(ours[measure] <= NOISE[measure] * fsdp[measure] for measure in NOISE)
