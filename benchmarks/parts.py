"""The native update against DeepSpeed's CPU Adam, and the shm transport against Gloo.

Usage: python benchmarks/parts.py [update] [transport]
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from race import print_ratio, take_turns
from ranks import on_ranks

from phalanx import distributed
from phalanx.optim.fused import AdamSettings, AdamSlice, adam_update
from phalanx.runtime import native
from phalanx.runtime.norm import sum_of_squares

CPU = torch.device("cpu")
SETTINGS = AdamSettings(lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01, decoupled=True)
# One Llama layer's parameters as a rank of two holds them: a bucket of 6 MB in bf16.
BUCKET = tuple(numel // 2 for numel in (*[512 * 512] * 4, *[512 * 1376] * 3, 512, 512))


def race_update(numel: int = 64 << 20) -> None:
    """The whole update from bf16 gradients: norm, clip to 1, AdamW, bf16 copy."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    torch.manual_seed(0)
    master, grad = torch.randn(numel), torch.randn(numel).bfloat16()
    ours = AdamSlice(master.clone(), torch.zeros(numel), torch.zeros(numel), grad, master.bfloat16(), step=0)
    master.grad, copy = torch.zeros(numel), master.bfloat16()
    optimizer = DeepSpeedCPUAdam([master], lr=SETTINGS.lr, weight_decay=SETTINGS.weight_decay)

    def phalanx() -> None:
        ours.step += 1
        adam_update([ours], SETTINGS, min(1.0, sum_of_squares([grad], CPU).item() ** -0.5))

    def deepspeed() -> None:
        """Its quickest form: the norm by a dot product, and the clip and the copy folded into its kernel."""
        wide = master.grad.copy_(grad)
        scale = min(1.0, torch.dot(wide, wide).item() ** -0.5)
        if optimizer.copy_supported():
            pieces = (numel, lambda _, start, count: copy[start : start + count], lambda *_: None)
            optimizer.step(grad_scale=scale, bf16_copy=pieces)
        else:
            optimizer.step(grad_scale=scale)
            copy.copy_(master)

    for threads in (1, 2):
        torch.set_num_threads(threads)
        times = take_turns({"Phalanx": phalanx, "DeepSpeed": deepspeed}, rounds=20, warmup=2)
        # DeepSpeed's norm is a float32 sum of 64Mi terms, and its error reaches the weights through Adam's eps.
        torch.testing.assert_close(ours.master, master, rtol=0, atol=1e-4)
        assert torch.equal(ours.copy, ours.master.bfloat16()) and torch.equal(copy, master.bfloat16())
        print_ratio(f"update, {threads} thread{'s' * (threads > 1)}", times, "Phalanx", "DeepSpeed", 1.3)


def race_all_reduce(group: distributed.Group, title: str, nbytes: int, calls: int, target: float) -> None:
    ours = torch.randn(nbytes // 4)
    theirs = ours.clone()
    contenders = {"shm": lambda: group.all_reduce(ours, what=title).wait(), "Gloo": partial(dist.all_reduce, theirs)}
    for work in contenders.values():
        work()
    assert torch.equal(ours, theirs)
    ours.zero_(), theirs.zero_()  # other values would double until they overflow
    times = take_turns(contenders, rounds=20, calls=calls, before_turn=dist.barrier)
    if group.rank == 0:
        print_ratio(title, times, "shm", "Gloo", target)


def race_buckets(group: distributed.Group, buckets: int = 16) -> None:
    """A ZeRO bucket against one plain copy of it. Buckets take turns too, so that none is found in the cache."""
    shards = [torch.ones(sum(BUCKET), dtype=torch.bfloat16) for _ in range(buckets)]
    fulls = [shard.repeat(group.size) for shard in shards]

    def gather() -> None:
        for shard, full in zip(shards, fulls, strict=True):
            group.all_gather(full, shard, BUCKET, what="gather").wait()

    def scatter() -> None:
        for shard, full in zip(shards, fulls, strict=True):
            group.reduce_scatter(shard, full, BUCKET, accumulate=False, what="reduce").wait()

    def memcpy() -> None:
        for index, full in enumerate(fulls):
            full.copy_(fulls[index - buckets // 2])

    contenders = {"all-gather": gather, "reduce-scatter": scatter, "memcpy": memcpy}
    times = take_turns(contenders, rounds=20, before_turn=dist.barrier)
    for name in ("all-gather", "reduce-scatter") if group.rank == 0 else ():
        print_ratio(f"{name}, {buckets} x 6 MB", times, name, "memcpy", None)


def transport_rank() -> None:
    torch.manual_seed(dist.get_rank())
    group = distributed.connect(
        distributed.join_world(120), range(2), name="race", device=CPU, transport="shm", timeout=120
    )
    assert group.transport_name == "shm"
    race_all_reduce(group, "all-reduce, 4 KB", 4 << 10, calls=100, target=10)
    race_all_reduce(group, "all-reduce, 64 MB", 64 << 20, calls=1, target=4)
    race_buckets(group)
    dist.barrier()
    group.close()


def main() -> None:
    races = {"update": race_update, "transport": partial(on_ranks, 2, transport_rank)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("races", nargs="*", help=f"any of {', '.join(races)}; all by default")
    chosen = parser.parse_args().races or list(races)
    if unknown := set(chosen) - set(races):
        parser.error(f"there is no race called {', '.join(unknown)}")
    if native.extension is None:
        parser.error("the native extension is not built; run `pip install -e .`")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed needs ninja
    os.environ["DS_ACCELERATOR"] = "cpu"
    # The ranks keep freed memory, which spares Gloo page faults on its scratch buffers.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 34))
    print(f"kernels: {native.extension.variants()[0]}; torch {torch.__version__}", flush=True)
    for name in chosen:
        races[name]()


if __name__ == "__main__":
    main()
