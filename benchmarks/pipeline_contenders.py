"""One pipelined training step in each engine: the same weights, tokens, loss and AdamW, one sequence a micro-batch.

The peer cannot split this model itself, so it gets stages written by hand, with the blocks shared out in several ways.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from contenders import Step, Workload, token_loss
from torch import Tensor, nn

import phalanx


def pipeline_engine(
    model: nn.Module, workload: Workload, *, precision: str, transport: str, schedule: str = "auto"
) -> phalanx.Engine:
    config = {"pipeline": {"size": 2, "schedule": schedule}, "micro_batch_size": 1, "precision": precision}
    optimizer = torch.optim.AdamW(model.parameters(), **workload.adamw)
    engine = phalanx.Engine(model, optimizer, {**config, "device": "cpu", "transport": transport}, loss_fn=token_loss)
    assert engine.transport == transport
    return engine


def ours(model: nn.Module, workload: Workload, **options: str) -> Step:
    engine = pipeline_engine(model, workload, **options)
    return lambda tokens, target: engine.train_step(tokens, target).loss


class HalfBlock(nn.Module):
    def __init__(self, block: Any, attends: bool) -> None:
        super().__init__()
        self.norm, self.attends = block.input_layernorm if attends else block.post_attention_layernorm, attends
        self.body = block.self_attn if attends else block.mlp

    def forward(self, hidden: Tensor, angles: Any) -> Tensor:
        normed = self.norm(hidden)
        return hidden + (self.body(normed, angles, attention_mask=None)[0] if self.attends else self.body(normed))


class HandMadeStage(nn.Module):
    def __init__(self, model: Any, start: float, end: float, bf16: bool) -> None:
        super().__init__()
        inner, self.bf16 = model.model, bf16
        self.before = nn.Sequential(*[inner.embed_tokens] * (start == 0))
        halves = (HalfBlock(inner.layers[n // 2], n % 2 == 0) for n in range(int(2 * start), int(2 * end)))
        self.halves, self.rotary = nn.ModuleList(halves), inner.rotary_emb
        self.after = nn.Sequential(*[inner.norm, model.lm_head] * (end == len(inner.layers)))

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
            hidden = self.before(hidden)
            angles = self.rotary(hidden, torch.arange(hidden.shape[1]).unsqueeze(0))
            for half in self.halves:
                hidden = half(hidden, angles)
            return self.after(hidden)


def peer(
    model: nn.Module,
    workload: Workload,
    *,
    schedule: str,
    blocks: Sequence[float],
    bf16: bool,
    masters: bool = False,
    compiles: bool = False,
) -> Step:
    """`blocks` has each stage's number of them. With `masters`, the weights are bf16, and there is no autocast."""
    from torch.distributed import pipelining

    rank, count, ends = dist.get_rank(), len(blocks), list(accumulate(blocks))
    owners = [0, 1, 1, 0] if "ZBV" in schedule else [0, 1, 0, 1][:count]
    autocasts, masters = bf16 and not masters, bf16 and masters
    own = {n: HandMadeStage(model, ends[n] - blocks[n], ends[n], autocasts) for n in range(count) if owners[n] == rank}
    modules = nn.ModuleList(own.values())
    weights = list(modules.parameters())
    updated = [nn.Parameter(weight.data) for weight in weights] if masters else weights
    for weight in weights if masters else ():
        weight.data = weight.data.bfloat16()
    for half in (half for stage in own.values() for half in stage.halves if compiles):
        half.compile()
    stages = [pipelining.PipelineStage(module, n, count, torch.device("cpu")) for n, module in own.items()]
    optimizer = torch.optim.AdamW(updated, fused=True, **workload.adamw)

    def loss_fn(logits: Tensor, target: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), target.flatten())

    runner = getattr(pipelining, schedule)(
        stages if count > 2 else stages[0], workload.rows, loss_fn=torch.compile(loss_fn) if compiles else loss_fn
    )

    def update() -> None:
        for master, weight in zip(updated, weights, strict=True) if masters else ():
            master.grad, weight.grad = weight.grad.float(), None
        optimizer.step()
        optimizer.zero_grad()
        for master, weight in zip(updated, weights, strict=True) if masters else ():
            weight.data.copy_(master)

    def step(tokens: Tensor, target: Tensor) -> float:
        losses: list[Tensor] = []
        runner.step(
            *[tokens] * (0 in own), target=target if count - 1 in own else None, losses=losses, return_outputs=False
        )
        update()
        loss = torch.stack(losses).mean().detach() if losses else torch.zeros(())
        dist.all_reduce(loss)  # ours, too, tells every rank the loss
        return loss.item()

    return step


_PEER_SETTINGS = {
    "GPipe 4+4": ("ScheduleGPipe", (4, 4)),
    "1F1B 4+4": ("Schedule1F1B", (4, 4)),
    "1F1B 5+3": ("Schedule1F1B", (5, 3)),
    "interleaved 2+2+2+2": ("ScheduleInterleaved1F1B", (2, 2, 2, 2)),
    "interleaved 3+2+2+1": ("ScheduleInterleaved1F1B", (3, 2, 2, 1)),
    "zero-bubble 3+2+2+1": ("ScheduleInterleavedZeroBubble", (3, 2, 2, 1)),
    "ZBV 2+2+2+2": ("ScheduleZBVZeroBubble", (2, 2, 2, 2)),
    "ZBV 2+2+3+1": ("ScheduleZBVZeroBubble", (2, 2, 3, 1)),
    "ZBV 2.5+2+2.5+1": ("ScheduleZBVZeroBubble", (2.5, 2, 2.5, 1)),  # the split points that Phalanx finds
}

_BALANCED = {"schedule": "ScheduleInterleaved1F1B", "blocks": (2.5, 2.5, 2, 1), "masters": True}

CONTENDERS: dict[str, dict[str, Callable[[nn.Module, Workload], Step]]] = {}
for _precision in ("bf16", "fp32"):
    CONTENDERS[f"pipeline in {_precision}"] = {
        "on shm": partial(ours, precision=_precision, transport="shm"),
        "on Gloo": partial(ours, precision=_precision, transport="torch"),
    }
    CONTENDERS[f"torch pipelining in {_precision}"] = {
        name: partial(peer, schedule=schedule, blocks=blocks, bf16=_precision == "bf16")
        for name, (schedule, blocks) in _PEER_SETTINGS.items()
    } | {"interleaved 2.5+2.5+2+1": partial(peer, **_BALANCED, bf16=_precision == "bf16")}
    CONTENDERS[f"compiled torch pipelining in {_precision}"] = {
        "interleaved 2.5+2.5+2+1": partial(peer, **_BALANCED, bf16=_precision == "bf16", compiles=True)
    }
