"""Runs that release 12f9242 left at step 2 of 4, on data that today's defaults read in another way.

`unbroken.json` has the metrics of the same jobs, which that release ran to their end.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from finetune import tiny
from finetune.jobs import rank_runs

from support.ranks import run_ranks

FIXTURE = Path(__file__).parents[1] / "fixtures" / "unfinished_runs"
UNBROKEN = json.loads((FIXTURE / "unbroken.json").read_text())


def runs_in(folder, *jobs):
    os.chdir(folder)
    return rank_runs(*jobs)


def assert_as_unbroken(folder, name):
    lines = tiny.read_metrics(folder / name)
    for line, expected in zip(lines, UNBROKEN[name], strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", UNBROKEN)
def test_a_run_resumes_with_the_same_tokens_and_losses(tmp_path, name):
    folder, job = shutil.copytree(FIXTURE, tmp_path / "runs"), f"{name}.yaml"
    [[resumed, again]] = run_ranks(1, runs_in, folder, [job], [job])
    assert (resumed[0], again[0]) == (0, 0), resumed[2] + again[2]
    assert "resuming after step 2 of 4" in resumed[1] and "changed: data" not in resumed[1]
    assert "this job finished at step 4" in again[1]
    assert_as_unbroken(folder, name)


def test_it_keeps_its_data_on_other_ranks_and_from_resolved_yaml_while_a_new_run_does_not(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "runs")
    jobs = [["chats/resolved.yaml"], ["prose.yaml"], ["prose.yaml", "output_dir=new", "max_steps=1"]]
    outcomes, _ = run_ranks(2, runs_in, folder, *jobs, ["chats.yaml", "output_dir=refused"])
    assert [code for code, _, _ in outcomes] == [0, 0, 0, 2], outcomes
    assert_as_unbroken(folder, "chats")
    assert_as_unbroken(folder, "prose")
    assert "prose.txt: 51 samples" in outcomes[1][1] and "prose.txt: 10 samples" in outcomes[2][1]
    assert "'label' is false" in outcomes[3][2]
