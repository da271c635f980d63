"""One training step in each engine: the same weights, tokens, loss and AdamW, in bf16 with fp32 master weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from ranks import emulate_bf16_in_fp32
from torch import Tensor, nn
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

import phalanx
from phalanx.runtime.device import HOST, has_fast_bf16

Step = Callable[[Tensor, Tensor], float]
RANKS = 2
KERNELS = torch.library.Library("aten", "IMPL")


@dataclass(frozen=True)
class Workload:
    pretrained: str | None
    length: int
    rows: int  # a rank
    rounds: int
    lr: float
    same_rows: bool = False  # for both ranks, as under a pipeline or tensor parallelism
    heat: int = 6  # rounds against each of a peer's settings, to find its fastest
    ranks: int = RANKS  # which share two threads

    @property
    def adamw(self) -> dict[str, Any]:
        return {"lr": self.lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        if self.pretrained:
            return LlamaForCausalLM.from_pretrained(self.pretrained, dtype=torch.float32, use_cache=False).train()
        sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 8, "num_attention_heads": 8}
        return LlamaForCausalLM(LlamaConfig(vocab_size=8192, use_cache=False, **sizes))

    def batch(self, step: int, rank: int) -> tuple[Tensor, Tensor]:
        """Tokens with a skewed distribution, so that the loss falls and a wrong update would show."""
        generator = torch.Generator().manual_seed(step * RANKS + rank * (not self.same_rows))
        tokens = (8191 * torch.rand(self.rows, self.length + 1, generator=generator) ** 6).long()
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


WORKLOADS = {
    "llama": Workload(None, length=256, rows=2, rounds=16, lr=1e-4),
    "alone": Workload(None, length=256, rows=4, rounds=16, lr=1e-4, ranks=1),
    "pipeline": Workload(None, length=256, rows=8, rounds=24, lr=1e-4, same_rows=True),
    "tensor": Workload(None, length=256, rows=8, rounds=16, lr=1e-4, same_rows=True),
}


def token_loss(output: Any, target: Any) -> Tensor:
    """Where ranks train different numbers of tokens, `target` is the labels with the mean of those numbers."""
    logits = output.logits.float().flatten(0, 1)
    if isinstance(target, Tensor):
        return nn.functional.cross_entropy(logits, target.flatten())
    return nn.functional.cross_entropy(logits, target[0].flatten(), reduction="sum") / target[1]


def widen_bf16() -> None:
    """Where the CPU has no bf16, runs torch's matmuls and attention through fp32, as Phalanx runs its own."""
    if has_fast_bf16(HOST):
        return
    emulate_bf16_in_fp32()
    sdpa = AttentionInterface()["sdpa"]

    def addmm(bias: Tensor, left: Tensor, right: Tensor, *, out: Tensor, **factors: float) -> Tensor:
        return out.copy_(torch.addmm(bias.float(), left.float(), right.float(), **factors))

    def attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            output, weights = sdpa(module, query.float(), key.float(), value.float(), *args, **kwargs)
        return output.to(value.dtype), weights

    KERNELS.impl("addmm.out", addmm, "CPU")  # as which the compiler runs a matmul and its residual
    AttentionInterface.register("sdpa", attention)


def torch_loop(model: nn.Module, optimizer: torch.optim.Optimizer | None, *, autocast: bool = False) -> Step:
    def step(tokens: Tensor, target: Tensor) -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = token_loss(model(tokens), target)
        loss.backward()
        if optimizer:
            optimizer.step()
        model.zero_grad()
        return loss.item()

    return step


def floor(model: nn.Module, workload: Workload) -> Step:
    """Forward and backward alone: no communication and no update."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return torch_loop(model, None)


def ours(
    model: nn.Module, workload: Workload, *, transport: str, precision: str = "bf16", fuses: bool = True, **zero: Any
) -> Step:
    config = {"zero": zero, "precision": precision, "device": "cpu", "transport": transport, "fuse_layers": fuses}
    engine = phalanx.Engine(model, torch.optim.AdamW(model.parameters(), **workload.adamw), config, loss_fn=token_loss)
    assert engine.transport == (transport if workload.ranks > 1 else "solo")
    return lambda tokens, target: engine.train_step(tokens, target).loss


def plain(model: nn.Module, workload: Workload, *, autocast: bool) -> Step:
    return torch_loop(model, torch.optim.AdamW(model.parameters(), fused=True, **workload.adamw), autocast=autocast)


def ddp(model: nn.Module, workload: Workload, *, compress: bool = False, **options: Any) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, broadcast_buffers=False, **options
    )
    if compress:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

        # Under another name, since DDP refuses this one by name without NCCL, although Gloo sums bf16.
        wrapped.register_comm_hook(None, lambda state, bucket: bf16_compress_hook(state, bucket))
    return torch_loop(wrapped, torch.optim.AdamW(model.parameters(), fused=True, **workload.adamw), autocast=True)


def fsdp(model: Any, workload: Workload, *, blocks_a_group: int, reshard: bool = True) -> Step:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    options = {"mesh": dist.init_device_mesh("cpu", (RANKS,)), "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    blocks = list(model.model.layers)
    for start in range(0, len(blocks), blocks_a_group):
        fully_shard(blocks[start : start + blocks_a_group], reshard_after_forward=reshard, **options)
    fully_shard(model, reshard_after_forward=False, **options)  # backward needs the head at once
    return torch_loop(model, torch.optim.AdamW(model.parameters(), fused=True, **workload.adamw))


def _head_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(nn.functional.linear(hidden, weight).float(), labels, reduction="sum")


class ChunkedLoss(nn.Module):
    """A causal language model with its head and loss compiled, and run on a few tokens at a time."""

    def __init__(self, model: Any, chunks: int) -> None:
        super().__init__()
        self.body, self.head, self._chunks = model.model, model.lm_head, chunks
        self._loss = torch.compile(_head_loss)

    def forward(self, tokens: Any, target: Any) -> Tensor:
        hidden = (self.body(tokens) if isinstance(tokens, Tensor) else self.body(**tokens)).last_hidden_state
        labels, count = (target, target.numel()) if isinstance(target, Tensor) else target
        pairs = zip(hidden.flatten(0, 1).chunk(self._chunks), labels.flatten().chunk(self._chunks), strict=True)
        return sum(self._loss(states, self.head.weight, some) for states, some in pairs) / count


def compiled_fsdp(model: Any, workload: Workload, *, chunks: int, reshard: bool = False) -> Step:
    """FSDP2 as torchtitan runs it, with each block compiled."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    options = {"mesh": dist.init_device_mesh("cpu", (RANKS,)), "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    for block in model.model.layers:
        block.compile()
        fully_shard(block, reshard_after_forward=reshard, **options)
    whole: Any = fully_shard(ChunkedLoss(model, chunks), reshard_after_forward=False, **options)
    optimizer = torch.optim.AdamW(whole.parameters(), fused=True, **workload.adamw)

    def step(tokens: Tensor, target: Tensor) -> float:
        loss = whole(tokens, target)
        loss.backward()
        optimizer.step()
        whole.zero_grad()
        return loss.item()

    return step


def deepspeed_zero(model: nn.Module, workload: Workload, *, torch_adam: bool, **zero: Any) -> Step:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": workload.rows,
        "bf16": {"enabled": True},
        "gradient_clipping": 0.0,
        "steps_per_print": 1 << 30,
        "zero_optimization": {"stage": 3, **zero},
    }
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **workload.adamw) if torch_adam else None
    if not torch_adam:
        config["optimizer"] = {"type": "AdamW", "params": workload.adamw}
    engine, *_ = deepspeed.initialize(None, model, optimizer, model.parameters(), config=config)

    def step(tokens: Tensor, target: Tensor) -> float:
        loss = token_loss(engine(tokens), target)
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step


SMALL_BUCKETS = {
    "reduce_bucket_size": 5_000_000,
    "stage3_prefetch_bucket_size": 5_000_000,
    "sub_group_size": 5_000_000,
}
RESHARDING = {"stage3_max_live_parameters": 10_000_000, "stage3_max_reuse_distance": 0}
_OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}

# Each engine's settings. A target is judged against a peer's fastest, and memory against its leanest.
CONTENDERS: dict[str, dict[str, Callable[[nn.Module, Workload], Step]]] = {
    "floor": {"": floor},
    **{
        f"ZeRO-{stage}": {
            "on shm": partial(ours, stage=stage, transport="shm"),
            "on Gloo": partial(ours, stage=stage, transport="torch"),
            "without fused layers": partial(ours, stage=stage, transport="shm", fuses=False),
        }
        for stage in (1, 3)
    },
    **{
        f"alone in {kind}": {
            label: partial(ours, transport="auto", precision=kind, fuses=label == "fused")
            for label in ("fused", "without fused layers")
        }
        for kind in ("bf16", "fp32")
    },
    **{f"plain PyTorch in {kind}": {"": partial(plain, autocast=kind == "bf16")} for kind in ("bf16", "fp32")},
    "ZeRO-3 with CPU offload": {
        "on shm": partial(ours, stage=3, transport="shm", offload_optimizer="cpu", offload_params="cpu")
    },
    "DDP": {
        "default buckets": ddp,
        "static graph, 100 MB buckets": partial(ddp, static_graph=True, bucket_cap_mb=100),
        "bf16 all-reduce": partial(ddp, compress=True),
    },
    "FSDP2": {
        "a block a group": partial(fsdp, blocks_a_group=1),
        "two blocks a group": partial(fsdp, blocks_a_group=2),
    },
    "compiled FSDP2": {
        "loss in 2 chunks": partial(compiled_fsdp, chunks=2),
        "loss in 1 chunk": partial(compiled_fsdp, chunks=1),
        "loss in 4 chunks, resharding": partial(compiled_fsdp, chunks=4, reshard=True),
    },
    "DeepSpeed": {
        "defaults": partial(deepspeed_zero, torch_adam=False),
        "small buckets": partial(deepspeed_zero, torch_adam=False, **SMALL_BUCKETS),
        "small buckets, torch's AdamW": partial(deepspeed_zero, torch_adam=True, **SMALL_BUCKETS),
        "small buckets, resharding": partial(deepspeed_zero, torch_adam=False, **SMALL_BUCKETS, **RESHARDING),
    },
    "DeepSpeed with CPU offload": {
        "defaults": partial(deepspeed_zero, torch_adam=False, **_OFFLOAD),
        "small buckets": partial(deepspeed_zero, torch_adam=False, **_OFFLOAD, **SMALL_BUCKETS),
    },
}
