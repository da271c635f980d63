"""Subsets of a data set and rate limits, against a stand-in for the hub on loopback."""

import shutil

import datasets
import pytest
from cli.test_train_command import hub
from finetune import tiny
from finetune.jobs import rank_runs
from huggingface_hub import constants

from phalanx.checkpoint.hf import rate_limit
from support.ranks import run_ranks

CARD = """---
configs:
- {config_name: main, data_files: main.jsonl, default: true}
- {config_name: other, data_files: other.jsonl}
---
"""


@pytest.fixture
def job(tmp_path):
    tiny.save(tmp_path / "hub/models/tiny/chat")
    (rows := tmp_path / "hub/datasets/tiny/rows").mkdir(parents=True)
    (rows / "README.md").write_text(CARD)
    for name, count in {"main": 5, "other": 3}.items():
        tiny.write_lines(rows / f"{name}.jsonl", [{"prompt": name, "completion": "blue"}] * count)
    return tiny.write_job(tmp_path, model="tiny/chat", data={"path": "tiny/rows"}, max_steps=1)


def runs_against(address, folder, *jobs):
    """Each job is whether the hub is up, and its arguments.

    The clients have read their variables before this rank was forked, so their constants are set instead.
    """
    constants.ENDPOINT = datasets.config.HF_ENDPOINT = address
    constants.HUGGINGFACE_CO_URL_TEMPLATE = address + "/{repo_id}/resolve/{revision}/{filename}"
    datasets.config.HUB_DATASETS_URL = address + "/datasets/{repo_id}/resolve/{revision}/{path}"
    constants.HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE = str(folder / "cache/hub"), folder / "cache/datasets"
    datasets.config.DOWNLOADED_DATASETS_PATH = datasets.config.EXTRACTED_DATASETS_PATH = folder / "cache/downloads"
    constants.HF_HUB_DISABLE_TELEMETRY = True
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False  # these ask other hosts
    datasets.disable_progress_bars()
    rate_limit.WAITS = (0, 0)
    outcomes = []
    for is_up, *arguments in jobs:
        constants.HF_HUB_OFFLINE = not is_up
        outcomes += rank_runs(arguments)
    return outcomes


def test_the_default_subset_is_read_whatever_else_is_cached(tmp_path, job):
    jobs = [(True, "data.subset=other"), (False,), (True,), (False,), (False, "data.subset=other")]
    jobs = [(is_up, job, f"output_dir={tmp_path}/{n}", *keys) for n, (is_up, *keys) in enumerate(jobs)]
    with hub(tmp_path / "hub") as (address, _):
        outcomes, _ = run_ranks(2, runs_against, address, tmp_path, *jobs)
        shutil.rmtree(tmp_path / "cache/hub/datasets--tiny--rows")  # with the card that names the default
        [[without_card]] = run_ranks(1, runs_against, address, tmp_path, jobs[1])
    assert [code for code, _, _ in outcomes] == [0, 2, 0, 0, 0], outcomes
    assert [out.partition(" samples")[0] for _, out, _ in outcomes] == [
        f"tiny/rows: {count}" if count else "" for count in (3, None, 5, 5, 3)
    ]
    assert all(word in outcomes[1][2] for word in ("unreachable", "'main'", "['other']", "data.subset"))
    assert without_card[0] == 2 and "['main', 'other']" in without_card[2]


def test_a_job_outlasts_one_rate_limit_on_each_request_and_a_lasting_one_leaves_it_the_cache(tmp_path, job):
    seen = []

    def is_first(request):
        seen.append(request)
        return seen.count(request) % 2 == 1

    with hub(tmp_path / "hub", is_first) as (address, downloads):
        [[(code, out, err)]] = run_ranks(1, runs_against, address, tmp_path, (True, job))
    assert (code, err) == (0, "") and "5 samples of prompt_completion" in out and "warning" not in out
    assert {"model.safetensors", "chat_template.jinja", "main.jsonl"} <= set(downloads)
    with hub(tmp_path / "hub", lambda _: True) as (address, _):
        [[(code, _, err)]] = run_ranks(1, runs_against, address, tmp_path, (True, job, f"output_dir={tmp_path}/again"))
    assert (code, err) == (0, "")
    assert tiny.read_metrics(tmp_path / "again")[0]["loss"] == tiny.read_metrics(tmp_path / "out")[0]["loss"]
