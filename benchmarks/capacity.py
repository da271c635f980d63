"""What a job takes in memory, and how long a save stops it. Memory is what the kernel reports of each process.

Usage: python benchmarks/capacity.py [billion] [state] [sharded] [experts] [seventy] [pause] [steady]

`billion` needs 40 GB in the temporary folder, which must be on a disk.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import product
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from dry_run import model_state
from race import print_ratio
from ranks import on_ranks, resident_mib, restart_peak
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig, Qwen3MoeConfig

import phalanx
from phalanx.checkpoint import Saver
from phalanx.distributed.mesh import Mesh
from phalanx.parallel.zero import CollectiveScheduler, ParamRegistry, ShardedModel
from phalanx.runtime.storage import Stores

ON_DISK = {"stage": 3, "offload_optimizer": "disk", "offload_params": "disk"}


def llama(width: int, layers: int, **sizes: int) -> LlamaConfig:
    shape = {"intermediate_size": width * 11 // 4, "num_attention_heads": width // 64, "vocab_size": 8192, **sizes}
    return LlamaConfig(hidden_size=width, num_hidden_layers=layers, use_cache=False, **shape)


def on_meta(shape: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(shape)


def start(shape: LlamaConfig, **config: Any) -> phalanx.Engine:
    model = on_meta(shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    return phalanx.Engine(model, optimizer, {"precision": "bf16", "device": "cpu", **config}, init=model._init_weights)


def batch(rows: int, length: int, seed: int = 0) -> dict[str, torch.Tensor]:
    tokens = torch.randint(512, (rows, length), generator=torch.Generator().manual_seed(2 * seed + dist.get_rank()))
    return {"input_ids": tokens, "labels": tokens}


def seconds(work: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    began = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - began


def report(title: str, figure: str, met: bool, target: str) -> None:
    print(f"{title:<42}{figure}  target {target} {'met' if met else 'MISSED'}", flush=True)


def billion_rank(folder: str) -> float:
    def stage(name: str, work: Callable[[], Any]) -> Any:
        began, result = time.perf_counter(), work()
        if dist.get_rank() == 0:
            print(f"  {name}: {time.perf_counter() - began:.0f} s, peak so far {resident_mib('VmHWM'):.0f} MiB")
        return result

    shape = llama(2048, 22, num_key_value_heads=4, vocab_size=32000)  # TinyLlama's
    config = {"zero": {**ON_DISK, "offload_dir": folder}, "activation_checkpointing": True}
    with stage("start", lambda: start(shape, **config)) as engine:
        losses = [stage("step", lambda: engine.train_step(batch(1, 256)).loss) for _ in range(3)]
        assert losses[-1] < losses[0], losses
        stage("save", lambda: engine.save(f"{folder}/checkpoints"))
        stage("load", lambda: engine.load(f"{folder}/checkpoints"))
        stage("export", lambda: engine.export(f"{folder}/model"))
    return resident_mib("VmHWM")


def billion(folder: str) -> None:
    total = sum(on_ranks(2, billion_rank, folder)) * 2**20 / 1e9
    report("1.1B Llama on disk, 2 ranks", f"{total:.2f} GB, imports included", total <= 4, "4 GB")


def state_rank(stage: int) -> tuple[float, int]:
    """The peak of whole steps on a few tokens, so buffers count too. Two micro-batches make stage 1 hold gradients."""

    def train(shape: LlamaConfig) -> phalanx.Engine:
        engine = start(shape, zero={"stage": stage}, grad_dtype="compute", micro_batch_size=1)
        for _ in range(3):
            restart_peak()
            engine.train_step(batch(2, 4))
        return engine

    train(llama(64, 1)).close()  # loads the libraries' code
    restart_peak()
    before = resident_mib()
    engine = train(llama(1024, 32))
    return resident_mib("VmHWM") - before, engine.model.num_parameters()


def state(_: str, layouts: Iterable[tuple[int, int]] = tuple(product((2, 4), (1, 2, 3)))) -> None:
    for ranks, stage in layouts:
        whole = {1: 4, 2: 2, 3: 0}[stage]  # of a parameter's 16 bytes, those that are not sharded
        peak, parameters = max(on_ranks(ranks, state_rank, stage))
        ratio = peak * 2**20 / (parameters * (whole + (16 - whole) / ranks))
        figure = f"{ratio:.3f}x the formula ({peak:.0f} MiB)"
        report(f"model state, stage {stage} on {ranks} ranks", figure, ratio <= 1.1, "1.1x")


def sharded(folder: str) -> None:
    """The layout of `state` in which buffers count the most."""
    state(folder, [(4, 3)])


def experts(_: str, ranks: int = 512) -> None:
    """Each rank's own buckets, padding included, on the meta device."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    many = Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)
    for name, shape in (("Mixtral 8x7B", MixtralConfig()), ("Qwen3 30B-A3B", many)):
        model, meta, held = on_meta(shape), torch.device("meta"), []
        for rank in range(ranks):
            dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
            with closing(Mesh(phalanx.Config(device="cpu"), {})) as mesh:
                registry = ParamRegistry(model, meta, dict.fromkeys(model.parameters(), torch.bfloat16))
                zero = ShardedModel(
                    registry, mesh, CollectiveScheduler(mesh), Stores(meta, "none", "none", None), 3, {}
                )
                held.append(sum(bucket.master.numel for bucket in zero._buckets))
            dist.destroy_process_group()
        ratio = max(held) * ranks / model.num_parameters()
        report(f"{name} on {ranks} ranks", f"the largest shard is {ratio:.3f}x the mean", ratio <= 1.1, "1.1x")


def seventy(_: str) -> None:
    held = model_state()
    for kind, size in held.items():
        print(f"{f'Llama 70B, a rank of 16: {kind}':<42}{size / 2**30:.1f} GiB")
    total = sum(held.values())
    report("Llama 70B, a rank of 16: all model state", f"{total / 2**30:.1f} GiB", total < 80e9, "80 GB")


def pause_rank(folder: str) -> dict[str, list[float]]:
    """A background save stops training twice: in the call, and at the next update, to copy what is not yet written."""
    detach, copying = Saver.detach, []
    with mock.patch.object(Saver, "detach", lambda saver: copying.append(seconds(detach, saver))):
        engine = start(llama(768, 16), zero={"stage": 3})
    times: dict[str, list[float]] = {"blocking": [], "background": [], "in all": []}

    def steps() -> float:
        return sum(seconds(engine.train_step, batch(1, 512)) for _ in range(3))

    steps()
    for _ in range(6):
        times["blocking"].append(seconds(engine.save, folder, keep=1))
        undisturbed = steps()
        copying.clear()
        call = seconds(engine.save, folder, keep=1, wait=False)
        lost = steps() - undisturbed + seconds(engine._open_parts().saver.finish)
        times["background"].append(call + sum(copying))
        times["in all"].append(call + lost)
    engine.close()
    return times


def pause(folder: str) -> None:
    by_rank = on_ranks(2, pause_rank, folder)
    times = {name: list(map(max, *(found[name] for found in by_rank))) for name in by_rank[0]}
    print_ratio("a background save's pause is shorter by", times, "background", "blocking", 5)
    share = statistics.median(lost / whole for lost, whole in zip(times["in all"], times["blocking"], strict=True))
    print(f"  with the time that its writer takes from the steps, it costs {share:.0%} of a blocking save")


def steady_rank(folder: str) -> list[tuple[float, int]]:
    """Everything that could leak: offload, batches of changing sizes, evaluation and background saves.

    In fp32, since torch's cache of bf16 kernels takes 1 GB for these shapes, and would hide a leak.
    """
    samples = []
    zero = {**ON_DISK, "offload_dir": folder}
    with start(llama(128, 4), zero=zero, precision="fp32", activation_offload=True, micro_batch_size=2) as engine:
        for step in range(1, 501):
            engine.train_step(batch(1 + step % 4, 16 + 7 * step % 50, step))
            if step % 20 == 10:
                engine.eval_step(batch(2, 32))
                engine.save(f"{folder}/checkpoints", keep=2, wait=False)
            if step % 100 == 0:
                samples.append((resident_mib(), len(os.listdir("/proc/self/fd"))))
    return samples


def steady(folder: str) -> None:
    for rank, samples in enumerate(on_ranks(2, steady_rank, folder)):
        memory, files = zip(*samples, strict=True)
        figure = f"{', '.join(f'{mib:.0f}' for mib in memory)} MiB; {', '.join(map(str, files))} files"
        flat = memory[-1] <= 1.02 * memory[0] and files[-1] <= files[0]
        report(f"every 100th step, rank {rank}", figure, flat, "flat")


def main() -> None:
    measures = {measure.__name__: measure for measure in (billion, state, sharded, experts, seventy, pause, steady)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measures", nargs="*", help=f"any of {', '.join(measures)}; all by default")
    chosen = parser.parse_args().measures or [name for name in measures if name != "sharded"]
    if unknown := set(chosen) - set(measures):
        parser.error(f"there is no measure called {', '.join(unknown)}")
    for name in chosen:
        with tempfile.TemporaryDirectory() as folder:
            measures[name](folder)


if __name__ == "__main__":
    main()
