"""Kills a job at random moments and fills its disk. Every job must end with the unbroken one's weights and metrics.

`make soak` runs it, and test_soak.py a short version. It needs Linux, for the small disk.
"""

import argparse
import itertools
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import transformers
from finetune import tiny
from finetune.jobs import Running, SmallDisk, fill, results, run, saved_steps

MOMENTS = ("save", "step", "export", "start", "save", "step")


class Launched(Running):
    """The command as it is typed. Its one process is the launcher."""

    def _start(self, arguments, ranks, _):
        command = [sys.executable, "-m", "phalanx", "train", *arguments, "--nproc", str(ranks)]
        with self._out.open("a") as out, self._err.open("a") as err:
            return [subprocess.Popen(command, stdout=out, stderr=err)]

    @property
    def codes(self):
        return [process.poll() for process in self.processes]


class Soak:
    def __init__(self, folder, steps, seed, say=print):
        self.folder, self.steps, self.random, self.say = folder, steps, random.Random(seed), say
        self.accumulator = Counter()
        model = tiny.save(folder / "base", "gpt2", hidden_size=128, **tiny.DROPOUT)
        keys = {"batch_size": 3, "max_steps": steps, "optimizer": {"lr": 0.001}, "schedule": {"name": "cosine"}}
        self.job = tiny.write_job(folder, 40, {"validation": 8}, model=model, checkpoint={"every": 3}, **keys)
        with Running(self.job) as job:
            started = time.monotonic()
            job.wait_for(lambda: recorded(folder / "out"))
            self.starting = time.monotonic() - started
            assert job.wait().codes == [0, 0], job.wait()
        self.expected = results(folder / "out")
        self.step = min(line["seconds"] for line in tiny.read_metrics(folder / "out"))

    def kill(self, count, launch_every=0):
        """Each job is killed until its last step is saved, and then left to finish. Later kills go to a new job."""
        kills = 0
        for out in (self.folder / f"killed-{number}" for number in itertools.count()):
            while kills < count and self.steps not in saved_steps(out):
                launched = launch_every and (kills + 1) % launch_every == 0
                kills += self._kill_once(out, MOMENTS[kills % len(MOMENTS)], Launched if launched else Running)
            self._finish(out, out)
            if kills == count:
                return

    def fill_disk(self, count):
        """False if no small disk can be made."""
        for number in range(count):
            out = self.folder / f"disk-{number}/out"
            with SmallDisk(out.parent, "48m") as disk:
                if not disk.is_mounted:
                    return False
                seen, step = disk.outside / "out", self.random.randrange(1, self.steps // 2)
                with Running(self.job, f"output_dir={out}", first=[disk.enter]) as job:
                    assert job.wait_for(lambda seen=seen, step=step: recorded(seen) >= step)
                    job.wait_for(lambda disk=disk: fill(disk.outside))
                    codes, _, err = job.wait()
                assert (codes, err.count("\n"), "No space left on device" in err) == ([2, 2], 1, True), err
                assert run(self.job, f"output_dir={out}", first=[disk.enter], code=2).err.count("output_dir: ") == 1
                self.say(f"disk filled at step {step}; checkpoints {saved_steps(seen)}; {err.strip()}")
                self.accumulator["full disks"] += 1
                (disk.outside / "ballast").unlink()
                self._finish(out, seen, first=[disk.enter])
        return True

    def _kill_once(self, out, moment, kind):
        saved, stale = saved_steps(out), scraps(out)
        step = min(max(saved, default=0) + self.random.randint(1, 5), self.steps)
        delay = self.random.uniform(0, {"start": self.starting, "step": self.step}.get(moment, 0.01))
        with kind(self.job, f"output_dir={out}") as job:
            if moment != "start":  # the metrics of the run before are cut back by then
                job.wait_for(lambda: re.search(r"^step |only the export", job.out, re.MULTILINE))
                job.wait_for(lambda: recorded(out) >= step)
            if moment == "save":
                job.wait_for(lambda: scraps(out) - stale or (out / "model.partial").exists())
            if moment == "export":
                job.wait_for((out / "model.partial").exists)
            time.sleep(delay)
            victim = self.random.randrange(len(job.processes))
            job.processes[victim].kill()
            if "step " in job.out:  # the other rank must end by itself; before it has joined, that takes a launcher
                job.wait()
            job.kill()
            codes, said, err = job.wait()
        assert "damaged" not in err and 2 not in codes[victim : victim + 1], err
        if "step " in said:
            require_resumed(said, saved)
        if codes[victim] != -9:
            assert set(codes) == {0}, err
            return 0
        found = "in a save" if scraps(out) - stale else "in steps" if "step " in said else "while starting"
        found = "in the export" if (out / "model.partial").exists() and "step " in said else found
        found = "after the export" if (out / "model").exists() else found
        self.accumulator.update(["kills", f"kills {found}"] + ["kills of the launcher"] * (kind is Launched))
        who = "the launcher" if kind is Launched else f"rank {victim}"
        self.say(
            f"kill {self.accumulator['kills']}: {who} {found}; {recorded(out)} steps, checkpoints {saved_steps(out)}"
        )
        return 1

    def _finish(self, out, seen, **options):
        saved, is_finished = saved_steps(seen), (seen / "model").exists()
        done = run(self.job, f"output_dir={out}", **options)
        assert done.err == ""
        if not is_finished:
            require_resumed(done.out, saved)
        assert results(seen) == self.expected, f"{out} differs from the unbroken job"
        self.accumulator["jobs equal to the unbroken one"] += 1


def recorded(out):
    return (out / "metrics.jsonl").read_bytes().count(b"\n") if (out / "metrics.jsonl").exists() else 0


def scraps(out):
    return set(out.glob("checkpoints/.[dp]*-*"))


def require_resumed(said, saved):
    """From the newest checkpoint: starting again would give the same weights too."""
    assert [int(step) for step in re.findall(r"resuming after step (\d+)", said)] == saved[-1:], (said, saved)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--disks", type=int, default=3)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"seed {options.seed}")
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder), steps=30, seed=options.seed)
        soak.kill(options.kills, launch_every=5)
        if not soak.fill_disk(options.disks):
            sys.exit("the disk could not be filled: mounting a tmpfs in a namespace is not permitted here")
    for what, count in sorted(soak.accumulator.items()):
        print(f"{count:4} {what}")


if __name__ == "__main__":
    main()
