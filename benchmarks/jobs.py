"""`phalanx train` on SmolLM2-135M against FSDP2 and DeepSpeed, on two CPU ranks in bf16.

Usage: python benchmarks/jobs.py [chat] [text] [FILE...] [--peer SETTING...] [--rounds N]

`chat` is generated questions and answers, several to a row. `text` fills each row with one document that is trained
throughout, which leaves nothing to skip. A file is repeated until it has enough rows.
"""

import argparse
import json
import os
import random
import shutil
import tempfile
from pathlib import Path

from steps import race, set_up

STEPS = 12  # no duel takes more
WORDS = "the of and a to in is that it for was on with as by at from this be or an are not we one all can".split()  # noqa: SIM905


def write_data(data: str, folder: Path) -> None:
    draw = random.Random(0)

    def words(least: int, most: int) -> str:
        return " ".join(draw.choices(WORDS, k=draw.randint(least, most)))

    if data == "chat":
        rows = [{"prompt": words(10, 60), "completion": words(20, 200)} for _ in range(12 * STEPS)]
    elif data == "text":
        rows = [{"text": words(511, 511)} for _ in range(2 * STEPS)]
    else:
        for copy in range(STEPS):
            shutil.copy(data, folder / f"{copy}{''.join(Path(data).suffixes)}")
        return
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="*", default=["chat", "text"])
    parser.add_argument("--peer", nargs="+", default=[], help="only these of the peers' settings")
    parser.add_argument("--rounds", type=int)
    given = parser.parse_args()
    set_up()
    os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = "64"  # the launcher's for a job, here for the peers too
    from job_contenders import FOLDER, WORKLOADS, write_batches

    workload = WORKLOADS["job"]
    only: list[str] = given.peer  # the first data decides which setting of the peers races on the rest
    for data in given.data:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ[FOLDER], rows = scratch, Path(scratch, "data")
            rows.mkdir()
            write_data(data, rows)
            job = {
                "model": workload.pretrained,
                "data": {"path": str(rows), "max_length": workload.length},
                "batch_size": 2 * workload.rows,
                "optimizer": workload.adamw,
                "schedule": {"warmup_steps": 0},
                "engine": {"precision": "bf16", "clip_grad_norm": None, "device": "cpu"},
            }
            Path(scratch, "job.yaml").write_text(json.dumps(job))
            print(f"\n{data}: {write_batches(Path(scratch), STEPS)}")
            targets = {"on shm": 1.6 if data == "text" else 1.8}
            only = [race("phalanx train", "FSDP2 or DeepSpeed", "job", targets, 0.7, only, rounds=given.rounds)]


if __name__ == "__main__":
    main()
