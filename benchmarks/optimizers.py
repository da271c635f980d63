"""Small optimizer state against fp32 and bitsandbytes, its bytes, and the speed of Muon on shards.

Usage: python benchmarks/optimizers.py [loss] [bytes] [muon] [--model NAME]

`loss` downloads a small language model, and needs bitsandbytes.
"""

import argparse
import statistics
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from capacity import batch, llama, on_meta, report, start
from race import print_ratio, take_turns
from ranks import on_ranks, resident_mib, restart_peak
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import phalanx
from phalanx.optim.muon_adamw import hidden_matrices

STEPS, WARMUP, ROWS, LENGTH, HELD_OUT = 200, 20, 2, 32, 64
BITSANDBYTES = "bitsandbytes"


def fine_tune(name: str, form: str, tokens: torch.Tensor) -> tuple[list[float], float, torch.Tensor]:
    """Returns the training losses, the final loss on held-out text, and the change of the weights."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()  # without dropout
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    batches = [{"input_ids": rows, "labels": rows} for rows in tokens[HELD_OUT:].split(ROWS)[:STEPS]]
    settings: dict[str, Any] = {"lr": 2e-5, "weight_decay": 0.01}
    if form == BITSANDBYTES:
        import bitsandbytes

        losses, optimizer = [], bitsandbytes.optim.AdamW8bit(model.parameters(), **settings)
        scheduler = get_linear_schedule_with_warmup(optimizer, WARMUP, STEPS)
        for inputs in batches:
            (loss := model(**inputs).loss).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            model.zero_grad()
            losses.append(loss.item())
    else:
        config = {"device": "cpu", "precision": "fp32", "optimizer_state": form, "clip_grad_norm": 1.0}
        optimizer = torch.optim.AdamW(model.parameters(), **settings)
        scheduler = get_linear_schedule_with_warmup(optimizer, WARMUP, STEPS)
        with phalanx.Engine(model, optimizer, config, scheduler=scheduler) as engine:
            losses = [engine.train_step(inputs).loss for inputs in batches]
    with torch.no_grad():
        held_out = statistics.mean(model(rows, labels=rows).loss.item() for rows in tokens[:HELD_OUT].split(8))
        return losses, held_out, torch.nn.utils.parameters_to_vector(model.parameters()) - before


def loss(options: argparse.Namespace) -> None:
    """Fine-tunes on Python's language reference, which comes with the interpreter.

    The learning rate warms up and decays to zero. At a constant one, the final loss is mostly chance.
    """
    ids = torch.tensor(AutoTokenizer.from_pretrained(options.model)("\n".join(topics.values()))["input_ids"])
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    tokens = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(options.seed))]
    exact_losses, exact_end, exact_change = fine_tune(options.model, "fp32", tokens)
    print(f"{options.model}, {STEPS} steps: fp32 ends at a held-out loss of {exact_end:.5f}", flush=True)
    gaps = {}
    for form in (BITSANDBYTES, "bf16", "int8"):
        losses, end, change = fine_tune(options.model, form, tokens)
        gaps[form] = abs(end - exact_end)
        each_step = statistics.mean(abs(ours - exact) for ours, exact in zip(losses, exact_losses, strict=True))
        apart = (change - exact_change).norm() / exact_change.norm()
        figure = f"held-out {end - exact_end:+.5f}, a step's loss {each_step:.5f} off, weights' change {apart:.2%} off"
        if form == BITSANDBYTES:
            print(f"{'AdamW8bit':<42}{figure}", flush=True)
        else:
            report(f"optimizer_state: {form}", figure, gaps[form] <= gaps[BITSANDBYTES], "as close as AdamW8bit")


def step_peak(form: str, layers: int) -> tuple[float, int]:
    """Returns the peak bytes of a whole step in bf16 on a few tokens, once the optimizer state exists."""
    restart_peak()
    before = resident_mib()
    with start(llama(512, layers), optimizer_state=form, grad_dtype="compute") as engine:
        for _ in range(3):
            restart_peak()
            engine.train_step(batch(1, 4))
        return (resident_mib("VmHWM") - before) * 2**20, engine.model.num_parameters()


def bytes_rank() -> None:
    """Takes the difference between two depths, which leaves out the buffers of fixed size."""
    step_peak("int8", 1)  # loads the libraries' code
    for form, target in (("int8", 10.2), ("bf16", 12.2), ("fp32", 16.2)):
        (low, few), (high, many) = (step_peak(form, layers) for layers in (4, 68))
        each = (high - low) / (many - few)
        figure = f"{each:.2f} bytes a parameter ({high / many:.2f} with buffers, at {many / 1e6:.0f}M)"
        report(f"full training, optimizer_state: {form}", figure, each <= target, f"{target}")


def state_bytes(_: argparse.Namespace) -> None:
    on_ranks(1, bytes_rank)


class EveryRanksMuon(torch.optim.Muon):
    """A subclass runs its own `step`, so at ZeRO-0 every rank orthogonalises every matrix, as under DDP."""


def muon_rank(width: int, layers: int, rounds: int) -> None:
    def contender(kind: type[torch.optim.Muon], stage: int) -> Any:
        model = on_meta(llama(width, layers))
        hidden = hidden_matrices(model)
        optimizers = [
            kind([parameter for parameter in model.parameters() if parameter in hidden]),
            torch.optim.AdamW([parameter for parameter in model.parameters() if parameter not in hidden]),
        ]
        config = {"device": "cpu", "precision": "fp32", "zero": {"stage": stage}}
        return partial(phalanx.Engine(model, optimizers, config, init=model._init_weights).train_step, batch(4, 256))

    contenders = {
        "ZeRO-3": contender(torch.optim.Muon, 3),
        "ZeRO-0": contender(torch.optim.Muon, 0),
        "every rank": contender(EveryRanksMuon, 0),
    }
    times = take_turns(contenders, rounds, before_turn=dist.barrier)
    if dist.get_rank() == 0:
        print_ratio("a Muon step at ZeRO-3, 2 ranks", times, "ZeRO-3", "every rank", 1)
        print_ratio("a Muon step at ZeRO-0, 2 ranks", times, "ZeRO-0", "every rank", None)


def muon(options: argparse.Namespace) -> None:
    on_ranks(2, muon_rank, options.width, 2, 5)


def main() -> None:
    parts = {"loss": loss, "bytes": state_bytes, "muon": muon}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--model", default="EleutherAI/pythia-14m", help="the model that `loss` fine-tunes")
    parser.add_argument("--seed", type=int, default=0, help="of the order of its samples")
    parser.add_argument("--width", type=int, default=256, help="of the Llama that `muon` trains")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part called {', '.join(unknown)}")
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
