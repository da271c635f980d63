"""Metrics and records of runs that are too large, or too odd, to be real here."""

import json
import math
import random
import re

from phalanx.record import ring
from phalanx.record.folders import attempt_folder, ring_path
from phalanx.record.recorder import OUTSIDE

START = 1_800_000_000.0
ATTEMPT = "20270115-080000-000000-abcdef"


def write_metrics(folder, steps, changes=None):
    """`changes` are by step."""
    rng = random.Random(0)
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            seconds, trend = 1 + rng.random() / 20, 1.8 + 2.5 * (1 + 200 * step / steps) ** -0.5
            line = {
                **{
                    "step": step,
                    "epoch": 1,
                    "loss": trend + rng.gauss(0, 0.04),
                    "grad_norm": rng.lognormvariate(-1, 0.15),
                },
                "lr": 3e-4 * min(50 * step / steps, 0.55 + 0.45 * math.cos(math.pi * step / steps)),
                **{"skipped": False, "tokens": 2**20, "trained_tokens": 2**20, "seconds": seconds},
                **{"tflops": 190_000 / seconds, "peak_memory_bytes": 61 * 2**30},
                **({"validation_loss": trend + 0.05} if step % max(steps // 20, 5) == 0 else {}),
            }
            print(json.dumps(line | (changes or {}).get(step, {})), file=file)


def write_record(folder, rank, size, events, steps=(), ending=None, host=None, heartbeat=0, attempt=ATTEMPT):
    """Each event is a time, a step, a kind and its details; they are numbered from 1."""
    identity = {"rank": rank, "size": size, "local_rank": rank % 8, "local_size": min(size, 8), "pid": 1}
    identity |= {"host": host or f"node{rank // 8}", "host_mark": None, "process_mark": None}
    record = ring.Ring(ring_path(attempt_folder(folder, attempt), rank), identity)
    for number, event in list(enumerate(events, 1))[-ring.EVENTS.lines :]:
        record.write(ring.EVENTS, number, [number, *event])
    for number, step in enumerate(steps):
        record.write(ring.STEPS, number, step)
    record.write(ring.HEARTBEAT, 0, [heartbeat, 0, 2**32, None])
    record.write(ring.ENDING, 0, {"left": True} if ending is None else ending)


def write_records(folder, size, last_step, slow=None, recorded=12, clocks=None):
    """Steps of one second under ZeRO-3. Twelve fill a ring. `clocks` says by how much a rank's is ahead."""
    for rank in range(size):
        rng, events, steps = random.Random(rank), [], []
        for step in range(max(last_step - ring.STEPS.lines, 0) + 1, last_step + 1):
            start = START + step + (clocks or {}).get(rank, 0)
            busy = 0.9 if rank == slow else (0.85 if slow is None else 0.5) + rng.random() / 20
            steps.append([step, 0, start + 1, 1.0, round(0.95 - busy, 5), 2**32, 61 * 2**30])
            if step > last_step - recorded:
                _add_step(events, size, step, start, busy)
        write_record(folder, rank, size, events, steps, heartbeat=steps[-1][2])


def _add_step(events, size, step, start, busy):
    def note(at, *details):
        events.append([round(start + at, 6), step, *details])
        return len(events)

    note(0, "call", "engine.train_step()")
    for part in range(42):
        at, length = 0.005 + part * 0.0225, 0.0225 * busy / 0.95
        name, kind = ("forward", "all_gather") if part % 21 < 7 else ("backward", "reduce_scatter")
        if part % 21 in (0, 7):
            note(at, "do", f"{name} of micro-batch {part // 21}")
        details = step * 42 + part, kind, None, [2**22], "bfloat16", f"{kind} of model.layers.{part % 21}"
        operation = note(at + 1e-5, "op", "data#1", f"0:{size}:1", *details)
        for offset, state in ((4e-5, "issued"), (length, "wait"), (0.0224, "done")):
            note(at + offset, state, operation)
    note(0.95, "do", "update")
    note(0.99, "do", OUTSIDE)


def figures_of(page):
    return json.loads(re.search(r'<script id="figures"[^>]*>(.*?)</script>', page.read_text())[1])
