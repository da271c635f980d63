"""How long `phalanx doctor` takes on generated dumps and logs, start-up included, and its largest process's memory.

Usage: python benchmarks/doctor.py [dumps] [scaling] [logs] [--gigabytes 1]

The inputs need 1 GB in the temporary folder.
"""

import argparse
import json
import pickle
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

NODE, FRAMES, CULPRIT = 8, 30, 21
FAULT = "[rank21]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
# A child's peak memory starts from its parent's, so a small process stands between.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "phalanx", "doctor", "--json", sys.argv[1]])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def examine(label: str, path: Path, kind: str) -> float:
    start = time.perf_counter()
    output = subprocess.run([sys.executable, "-c", MEASURE, path], capture_output=True, text=True, check=True).stdout
    seconds = time.perf_counter() - start
    verdict, used = output.strip().rsplit("\n", 1)
    busy, peak = map(float, used.split())
    first = json.loads(verdict)["findings"][0]
    if (first["kind"], first["ranks"]) != (kind, [CULPRIT]):
        raise SystemExit(f"{label}: wrong verdict: {first}")
    print(f"{label:<48} {seconds:6.2f} s ({busy:5.2f} s of CPU) {peak / 1e6:5.0f} MB", flush=True)
    return seconds


def entries_of(count: int, *, with_frames: bool) -> list[dict[str, Any]]:
    """A wrapped ring in schema 2.10: three collectives in a node's group, then one in the whole job's."""
    frames = [{"name": f"call_{n}", "filename": f"/job/model/part_{n}.py", "line": n} for n in range(2 * FRAMES)]
    entries, sequences = [], [5000, 15000]
    for index in range(count):
        group = int(index % 4 != 3)
        sequences[group] += 1
        entry = {
            "record_id": 20000 + index,
            "pg_id": group,
            "process_group": ("0", "default_pg"),
            "thread_name": "python",
            "thread_id": "140406063561600",
            "collective_seq_id": sequences[group],
            "p2p_seq_id": 0,
            "op_id": sequences[group],
            "profiling_name": "nccl:all_reduce",
            "time_created_ns": 1_760_000_000 * 10**9 + index * 10**6,
            "input_sizes": [[2048, 1, 4096]],
            "input_dtypes": ["BFloat16"],
            "output_sizes": [[2048, 1, 4096]],
            "output_dtypes": ["BFloat16"],
            "state": "completed",
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": 1_760_000_000 * 10**9 + index * 10**6 + 5000,
            "retired": True,
            "timeout_ms": 600000,
            "is_p2p": False,
        }
        entries.append({"frames": frames[index % FRAMES :][:FRAMES], **entry} if with_frames else entry)
    return entries


def write_dumps(folder: Path, ranks: int, count: int, *, as_json: bool = False) -> None:
    """The culprit stops two collectives early. Its node waits for it, and all other nodes wait for that one."""
    entries = entries_of(count, with_frames=not as_json)  # torch's JSON has no frames
    everyone = str(list(range(ranks)))
    for rank in range(ranks):
        node = rank // NODE
        group = (str(1 + node), "tensor")
        for index, entry in enumerate(entries):
            entry["process_group"] = group if entry["pg_id"] else entry["process_group"]
            if index >= count - 2:
                is_done = index == count - 2 and node != CULPRIT // NODE
                entry.update(retired=is_done, state="completed" if is_done else "scheduled")
        config = {
            "0": {"name": "0", "desc": "default_pg", "ranks": everyone},
            group[0]: {"name": group[0], "desc": "tensor", "ranks": str(list(range(node * NODE, (node + 1) * NODE)))},
        }
        dump = {"version": "2.10", "pg_config": config, "entries": entries[:-2] if rank == CULPRIT else entries}
        data = (
            json.dumps(dump, sort_keys=True, separators=(",", ":")).encode()
            if as_json
            else pickle.dumps(dump, protocol=2)
        )
        (folder / f"nccl_trace_rank_{rank}").write_bytes(data)


def time_dumps(ranks: int, count: int, *, as_json: bool = False) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_dumps(Path(folder), ranks, count, as_json=as_json)
        label = f"{ranks:,} ranks, {count:,} entries, {'JSON' if as_json else 'pickle'}"
        return examine(label, Path(folder), "missing_rank")


def mixed_line(number: int, rng: random.Random) -> str:
    if number % 50 == 0:
        return megatron_line(number // 50, rng)
    if number % 2:
        return f"node{number % 64}:7:9 [3] NCCL INFO AllReduce: opCount {number:x} comm 0x{rng.getrandbits(48):x}\n"
    return f"[rank{number % 512}]: [2025-01-01 10:00:{number % 60:02}] [INFO] [timer.py:260:stop] samples {number}\n"


def megatron_line(step: int, rng: random.Random) -> str:
    return (
        f" iteration {step:8}/99999999 | elapsed time per iteration (ms): 812.4 | lm loss: {2 + rng.random() / 9:.6E} "
        "| loss scale: 1.0 | grad norm: 0.512 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def bar_line(step: int, rng: random.Random) -> str:
    return f"\r1|{step}|Loss: {2 + rng.random() / 9}: 9%|█▊        | {step}/99999999 [02:13<14:58, 1.27s/it]"


WORDS = ["".join(random.Random(n).choices(string.ascii_lowercase, k=2 + n % 8)) for n in range(5000)]


def prose_line(number: int, rng: random.Random) -> str:
    return f"sample {number}: {' '.join(rng.choices(WORDS, k=24))}\n"


LOGS = {
    "NCCL's and DeepSpeed's chatter": mixed_line,
    "a loss on every line": megatron_line,
    "one progress bar": bar_line,
    "no two lines alike": prose_line,
}


def time_log(name: str, line: Callable[[int, random.Random], str], size: float) -> None:
    rng, number = random.Random(0), 1
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "job.log")).open("wb") as file:
            while file.tell() < size:
                file.write("".join(line(each, rng) for each in range(number, number + 10000)).encode())
                number += 10000
            file.write(f"\n{FAULT}".encode())
        examine(f"{size / 1e9:g} GB log: {name}", path, "cuda_oom")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["dumps", "scaling", "logs"])
    parser.add_argument("--gigabytes", type=float, default=1)
    options = parser.parse_args()
    if "dumps" in options.parts:
        time_dumps(512, 2000)
        time_dumps(512, 2000, as_json=True)
    if "scaling" in options.parts:
        few, many = time_dumps(512, 200), time_dumps(5120, 200)
        print(f"ten times the ranks take {many / few:.1f} times as long")
    if "logs" in options.parts:
        for name, line in LOGS.items():
            time_log(name, line, options.gigabytes * 1e9)


if __name__ == "__main__":
    main()
