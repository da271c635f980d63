"""What the recorder costs, and how soon a failure is explained.

Usage: python benchmarks/failures.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ranks import on_ranks

FAULTS = Path(__file__).parents[1] / "tests" / "failures" / "faults.py"
TIMEOUT = 5
LAYOUTS = {
    "ZeRO-3": {"zero": {"stage": 3}},
    "tensor 2": {"tensor": {"size": 2}},
    "pipeline 2": {"pipeline": {"size": 2}},
}


def cost_of_an_event() -> float:
    """Seconds, with the group's checksum and the watchdog's bookkeeping. An operation on `shm` is two events."""
    import torch

    from phalanx.distributed.journal import Journal, blocking, mark

    journal, tensor, count = Journal("data#1", range(2)), torch.empty(1 << 10), 50_000
    what = "reduction of model.layers.10.self_attn.q_proj.weight .. model.layers.10.post_attention_layernorm.weight"
    start = time.perf_counter()
    for _ in range(count):
        events = journal.collective("reduce_scatter", tensor, None, what)
        blocking(events, 600, int)
        mark("done", events)
    return (time.perf_counter() - start) / (2 * count)


def recorder_share(layout: str) -> tuple[float, float, float]:
    """Seconds an event, events a step, and seconds a step."""
    import torch
    from contenders import WORKLOADS, token_loss

    import phalanx
    from phalanx.record import recorder

    workload = WORKLOADS["llama"]
    model, config = workload.model(), {**LAYOUTS[layout], "precision": "auto"}
    with phalanx.Engine(model, torch.optim.AdamW(model.parameters()), config, loss_fn=token_loss) as engine:
        seconds, events = [], []
        for step in range(7):
            batch, first, start = workload.batch(step, engine.data_rank), recorder.note("do", ""), time.perf_counter()
            engine.train_step(*batch)
            seconds.append(time.perf_counter() - start)
            events.append(recorder.note("do", "") - first)
        return cost_of_an_event(), statistics.median(events[2:]), statistics.median(seconds[2:])


def seconds_to_report(fault: str) -> float:
    """From the fault until the launcher prints the finding."""
    with tempfile.TemporaryDirectory() as folder:
        job = [FAULTS, "pair", fault, "1", folder, str(TIMEOUT)]
        command = [sys.executable, "-m", "phalanx", "run", "--nproc=2", *job]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
            found = [time.time() for line in launcher.stderr or () if line.startswith("problem: ") and "rank 1" in line]
        return found[0] - float(Path(folder, "struck").read_text())


def seconds_to_explain(size: int) -> float:
    """Full rings, in which all ranks wait for one."""
    from phalanx.diagnose.doctor import examine
    from phalanx.record import folders, ring
    from phalanx.record.attempt import Identity
    from phalanx.record.recorder import Recorder

    with tempfile.TemporaryDirectory() as folder:
        for rank in range(size):
            recorder = Recorder()
            recorder.ring = ring.Ring(folders.ring_path(Path(folder), rank), asdict(Identity(rank, size, rank % 8, 8)))
            issue = partial(recorder.note, "op", "data#1", f"0:{size}:1")
            for number in range(1, ring.EVENTS.lines // 2):
                recorder.note("done", issue(number, "all_gather", None, [4096], "bfloat16", f"gather of unit {number}"))
            if rank != 7:
                issue(number + 1, "all_gather", None, [4096], "bfloat16", "gather of the last unit")
            recorder.end(alarm=600)
        start = time.perf_counter()
        if [finding.ranks for finding in examine([folder]).findings] != [(7,)]:
            sys.exit("the doctor did not name the rank that is missing")
        return time.perf_counter() - start


def show(what: str, figure: str, target: str, is_met: bool) -> None:
    print(f"{what:<44}{figure:<52}target {target} {'met' if is_met else 'MISSED'}", flush=True)


def main() -> None:
    for layout in LAYOUTS:
        cost, events, seconds = max(on_ranks(2, recorder_share, layout), key=lambda row: row[0] * row[1])
        share = cost * events / seconds
        figure = f"{share:.3%}: {events:.0f} events of {cost * 1e6:.1f} us in {seconds:.2f} s"
        show(f"the recorder's share of a step, {layout}", figure, "1%", share < 0.01)
    for fault in ("exception", "sigkill", "exit"):
        show(f"a crash reported: {fault}", f"{(seconds := seconds_to_report(fault)):.1f} s", "5 s", seconds < 5)
    for fault in ("loop", "gil", "sigstop"):
        late = seconds_to_report(fault) - TIMEOUT
        show(f"a hang reported: {fault}", f"timeout + {late:.1f} s", "10 s", late < 10)
    few, many = seconds_to_explain(51), seconds_to_explain(512)
    show("512 ranks' records explained", f"{many:.1f} s, and {few:.2f} s for 51", "5 s", many < 5)


if __name__ == "__main__":
    main()
