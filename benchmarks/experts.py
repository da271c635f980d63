"""A step of a Qwen3-style mixture of 32 experts against FSDP2 and transformers' expert parallelism, on two CPU ranks.

Usage: python benchmarks/experts.py [--rounds N] [--layers N] [--length N]

All train in bf16 with fp32 master weights and AdamW. Each contender has processes of its own, and sleeps while another
steps. The target is judged against the fastest peer, and the memory against the leanest.
"""

import argparse
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from race import print_ratio, take_turns
from ranks import emulate_bf16_in_fp32, resident_mib, restart_peak
from steps import LOSS_TOLERANCE, WARMUP, set_up, start_rank

OURS, TARGET = "Phalanx", 1.5
PEERS = ("FSDP2", "FSDP2 without resharding", "transformers' expert parallelism")
SIZES = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "vocab_size": 8192}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 192, "norm_topk_prob": True}


def build(name: str, folder: str, workload: Any) -> Any:
    import contenders
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    import phalanx

    if name == PEERS[-1]:
        layout = DistributedConfig(fsdp_size=2, ep_size=2, fsdp_mixed_precision=True)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, distributed_config=layout).train()
        groups: dict[Any, list[Any]] = {}  # a fused step takes the tensors of one mesh
        for parameter in model.parameters():
            groups.setdefault(parameter.device_mesh, []).append(parameter)
        optimizer = torch.optim.AdamW([{"params": each} for each in groups.values()], fused=True, **workload.adamw)
        return contenders.torch_loop(model, optimizer)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    if name != OURS:
        return contenders.fsdp(model, workload, blocks_a_group=1, reshard=name == PEERS[0])
    config = {"expert": {"size": 2}, "zero": {"stage": 3}, "precision": "bf16", "device": "cpu"}
    optimizer = torch.optim.AdamW(model.parameters(), **workload.adamw)
    engine = phalanx.Engine(model, optimizer, config, loss_fn=contenders.token_loss)
    return lambda tokens, target: engine.train_step(tokens, target).loss


def rank_main(name: str, rank: int, model: str, length: int, folder: str, pipe: Connection) -> None:
    """Takes a step whenever asked, and answers with its loss and the peak memory since set-up, less the imports'."""
    for stream in (1, 2):
        os.dup2(os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    import contenders
    import torch.distributed.fsdp
    import transformers.models.qwen3_moe.modeling_qwen3_moe  # noqa: F401

    torch.set_num_threads(1)
    store = torch.distributed.FileStore(f"{folder}/store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    if name != OURS:
        emulate_bf16_in_fp32()
    workload, imports = replace(contenders.WORKLOADS["llama"], length=length), resident_mib()
    step = build(name, model, workload)
    restart_peak()
    pipe.send(None)
    while True:
        pipe.send((step(*workload.batch(pipe.recv(), rank)), resident_mib("VmHWM") - imports))


class Contender:
    def __init__(self, name: str, model: str, length: int, stack: ExitStack) -> None:
        self.losses: list[float] = []
        self.peak_mib = 0.0
        self._folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._pipes = [start_rank(stack, rank_main, name, rank, model, length, self._folder) for rank in range(2)]

    def __call__(self) -> None:
        for pipe in self._pipes:
            pipe.send(len(self.losses))
        losses, peaks = zip(*self.answers(), strict=True)
        self.losses.append(statistics.mean(losses))
        self.peak_mib = max(peaks)

    def answers(self) -> list[Any]:
        try:
            return [pipe.recv() for pipe in self._pipes]
        except EOFError:
            sys.exit("\n".join(log.read_text() for log in Path(self._folder).glob("*.log")))


def save_model(folder: str, layers: int) -> None:
    import torch
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(num_hidden_layers=layers, use_cache=False, **SIZES, **EXPERTS))
    print(f"{model.num_parameters() / 1e6:.0f}M weights in {layers} layers")
    model.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--length", type=int, default=256, help="of each rank's two sequences")
    options = parser.parse_args()
    set_up(in_bf16=False)
    with ExitStack() as stack:
        save_model(model := stack.enter_context(tempfile.TemporaryDirectory()), options.layers)
        contenders = {name: Contender(name, model, options.length, stack) for name in (OURS, *PEERS)}
        for contender in contenders.values():
            contender.answers()
        times = take_turns(contenders, options.rounds, warmup=WARMUP)
    ours = contenders.pop(OURS)
    fastest = min(contenders, key=lambda name: statistics.median(times[name]))
    for name, peer in contenders.items():
        if max(abs(a / b - 1) for a, b in zip(ours.losses, peer.losses, strict=True)) > LOSS_TOLERANCE:
            sys.exit(f"the losses of {name} disagree with ours: {peer.losses} and {ours.losses}")
        print_ratio(f"against {name}", times, OURS, name, TARGET if name == fastest else None)
        print(f"  peak memory {ours.peak_mib / peer.peak_mib:.2f}x ({ours.peak_mib:.0f} and {peer.peak_mib:.0f} MiB)")
    is_lean = ours.peak_mib <= min(peer.peak_mib for peer in contenders.values())
    print(f"no more memory than the leanest peer: {'met' if is_lean else 'MISSED'}")


if __name__ == "__main__":
    main()
