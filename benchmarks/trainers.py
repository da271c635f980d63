"""One `SFTTrainer` script on the engine, and under DDP, FSDP2 and DeepSpeed, on two CPU ranks in bf16.

Usage: python benchmarks/trainers.py [PEER...] [--layers N] [--rounds N]

The model is SmolLM2-135M, and the data generated chats. Each contender has processes of its own, which wait in a
callback while another takes its step. A peer that cannot train on this machine is reported and left out.
"""

import argparse
import os
import random
import socket
import statistics
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from jobs import WORDS
from race import print_ratio, take_turns
from ranks import resident_mib, restart_peak
from steps import ENVIRONMENT, LOSS_TOLERANCE, start_rank

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS, TARGET, WARMUP = "Phalanx", 1.4, 1
ENGINE = {"zero": {"stage": 3}}
_DEEPSPEED = dict.fromkeys(
    ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
)
PEERS: dict[str, dict[str, Any]] = {
    "DDP": {"use_cpu": True, "ddp_find_unused_parameters": False},
    "FSDP2": {"use_cpu": True, "fsdp": True, "fsdp_config": {"version": 2}},
    "DeepSpeed": {
        "use_cpu": True,
        "deepspeed": _DEEPSPEED | {"zero_optimization": {"stage": 1}, "bf16": {"enabled": "auto"}},
    },
}


def script(name: str, layers: int | None, folder: str, pipe: Connection) -> None:
    """The same for every contender, but for one line and the arguments that choose a peer."""
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class TakeTurns(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            restart_peak()
            pipe.send(type(trainer.model_wrapped).__name__)
            pipe.recv()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            pipe.send((logs["loss"], logs["num_tokens"], resident_mib("VmHWM") - imports))
            pipe.recv()

    if name == OURS:
        from phalanx.integrations.transformers import with_engine

        SFTTrainer = with_engine(SFTTrainer, ENGINE)

    draw = random.Random(0)
    chats = [
        {
            "prompt": [{"role": "user", "content": " ".join(draw.choices(WORDS, k=draw.randint(10, 60)))}],
            "completion": [{"role": "assistant", "content": " ".join(draw.choices(WORDS, k=draw.randint(20, 200)))}],
        }
        for _ in range(400)
    ]
    common = {"per_device_train_batch_size": 2, "bf16": True, "gradient_checkpointing": False, "logging_steps": 1}
    args = SFTConfig(folder, save_strategy="no", **common | PEERS.get(name, {"use_cpu": True}))
    imports = resident_mib()
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype="float32", **{"num_hidden_layers": layers} if layers else {}
    )
    trainer = SFTTrainer(model, args, train_dataset=Dataset.from_list(chats), callbacks=[TakeTurns])
    trainer.train()


def rank_main(rank: int, port: int, name: str, layers: int | None, folder: str, pipe: Connection) -> None:
    for stream in (1, 2):
        os.dup2(os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if name != OURS:
        from contenders import widen_bf16

        widen_bf16()
    script(name, layers, folder, pipe)


class Contender:
    def __init__(self, name: str, layers: int | None, stack: ExitStack) -> None:
        """Raises `RuntimeError` if it cannot train here."""
        from phalanx.distributed.store import serve_store

        self.losses: list[float] = []
        self.tokens, self.peak_mib = 0.0, 0.0
        self._folder = stack.enter_context(tempfile.TemporaryDirectory())
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._store = serve_store("127.0.0.1", port, name, 600)
        self._pipes = [start_rank(stack, rank_main, rank, port, name, layers, self._folder) for rank in range(2)]
        wrapper = self._answers()[0]
        expected = {"DDP": "DistributedDataParallel", "FSDP2": "FSDP", "DeepSpeed": "DeepSpeed"}.get(
            name.split()[0], ""
        )
        if not wrapper.startswith(expected):
            raise RuntimeError(f"accelerate did not apply it on the CPU, and trains a {wrapper}")

    def __call__(self) -> None:
        for pipe in self._pipes:
            pipe.send(None)
        losses, tokens, peaks = zip(*self._answers(), strict=True)
        self.losses.append(losses[0])
        self.tokens, self.peak_mib = tokens[0], max(peaks)

    def _answers(self) -> list[Any]:
        try:
            return [pipe.recv() for pipe in self._pipes]
        except EOFError:
            raise RuntimeError(Path(self._folder, "0.log").read_text().strip().splitlines()[-1]) from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peers", nargs="*", default=list(PEERS))
    parser.add_argument("--layers", type=int, help="keeps only the first layers")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT, HF_HUB_DISABLE_TELEMETRY="1")
    with ExitStack() as stack:
        contenders = {OURS: Contender(OURS, options.layers, stack)}
        for name in options.peers:
            try:
                contenders[name] = Contender(name, options.layers, stack)
            except RuntimeError as error:
                print(f"{name} does not run here: {error}")
        times = take_turns(contenders, options.rounds, warmup=WARMUP)
    ours = contenders.pop(OURS)
    print(f"{ours.tokens / len(ours.losses):.0f} tokens a step")
    for name, peer in contenders.items():
        if max(abs(a / b - 1) for a, b in zip(ours.losses, peer.losses, strict=True)) > LOSS_TOLERANCE:
            sys.exit(f"the losses of {name} disagree with ours: {peer.losses} and {ours.losses}")
        is_best = name == min(contenders, key=lambda each: statistics.median(times[each]))
        print_ratio(f"SFTTrainer against {name}", times, OURS, name, TARGET if is_best else None)
        print(f"  peak memory {ours.peak_mib / peer.peak_mib:.2f}x ({ours.peak_mib:.0f} and {peer.peak_mib:.0f} MiB)")


if __name__ == "__main__":
    main()
