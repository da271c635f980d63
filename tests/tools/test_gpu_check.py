"""The offline GPU command: which wheels it brings and installs, its time limit, and its results."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from gpu_check import ROOT
from gpu_check.__main__ import Results, Stage, parse
from gpu_check.install import OfflinePip, install_missing, using
from gpu_check.processes import run_limited
from gpu_check.requirements import name_of, project_requirements
from gpu_check.wheels import lacking, platform_tags, read_installed, write_empty_wheel


def test_the_requirements_cover_the_product_the_tests_and_the_build_but_never_torch():
    names = {name_of(line) for line in project_requirements()}
    assert {"filelock", "peft", "datasets", "pytest-timeout", "hypothesis", "nanobind", "scikit-build-core"} <= names
    assert not names & {"torch", "triton", "playwright", "mypy"}


def test_what_the_target_has_is_read_from_a_freeze_and_from_names(tmp_path):
    freeze = tmp_path / "freeze.txt"
    freeze.write_text("# note\nHuggingface_Hub==1.33.0\ntorch==2.11.0+cu130\n-e /some/folder\nnumpy @ file:///a/b\n")
    expected = {"huggingface-hub": "1.33.0", "torch": "2.11.0+cu130", "numpy": None, "cmake": None, "rich": "15.0"}
    assert read_installed([str(freeze), "torch,cmake", "rich==15.0"]) == expected


@pytest.mark.parametrize("word", ["missing.txt", "folder/freeze", "rich>=13"])
def test_a_missing_file_or_a_range_is_refused(word):
    with pytest.raises(ValueError, match="neither a file"):
        read_installed([word])


def test_a_platform_accepts_older_glibc_wheels_only():
    tags = platform_tags("manylinux_2_28_aarch64")
    assert {"manylinux_2_28_aarch64", "manylinux_2_17_aarch64", "manylinux2014_aarch64"} <= set(tags)
    assert "manylinux_2_29_aarch64" not in tags


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ({}, {"top", "pure", "compiled", "extra"}),
        ({"top": "2.5"}, set()),
        ({"top": "1.9", "pure": "3", "compiled": "0.9"}, {"top", "compiled", "extra"}),
        ({"top": None, "pure": None, "compiled": None, "extra": None}, {"top", "pure"}),
    ],
    ids=["nothing", "new enough", "too old", "unknown versions"],
)
def test_only_what_the_target_may_lack_is_brought(tmp_path, installed, expected):
    needs = ["torch>=1", "pure[more]>=3", "compiled>=1", "old; python_version < '3.12'", "old; extra == 'docs'"]
    wheels = [
        write_empty_wheel(tmp_path, "top", "2", needs),
        write_empty_wheel(tmp_path, "pure", "3", ["extra; extra == 'more'"]),
        write_empty_wheel(tmp_path, "compiled", "1").rename(tmp_path / "compiled-1-cp312-cp312-linux_x86_64.whl"),
        *(write_empty_wheel(tmp_path, name, "1") for name in ("extra", "old", "torch")),
    ]
    kept = lacking(["top>=2"], wheels, installed, {"python_version": "3.12"})
    assert {wheel.name.partition("-")[0] for wheel in kept} == expected


def test_only_what_is_missing_or_too_old_is_installed_and_never_torch(tmp_path):
    write_empty_wheel(tmp_path, "absent_here", "1", ["torch>=99", "numpy"])
    for name in ("torch", "numpy", "filelock"):
        write_empty_wheel(tmp_path, name, "99")
    requirements = ["absent-here", "numpy>=1", "filelock>=99", "not-brought"]
    unmet = install_missing(OfflinePip(tmp_path), requirements, tmp_path / "packages")
    assert unmet == ["not-brought"]
    assert {info.stem for info in tmp_path.glob("packages/*.dist-info")} == {"absent_here-1", "filelock-99"}
    command = [sys.executable, "-c", "from importlib.metadata import version; print(version('filelock'))"]
    assert subprocess.check_output(command, env=using(tmp_path), text=True) == "99\n"
    assert subprocess.check_output(command, text=True) != "99\n"


def test_the_time_limit_stops_the_command_and_its_children_but_nothing_else(tmp_path):
    files = {"output": tmp_path / "out", "errors": tmp_path / "err"}
    with subprocess.Popen(["sleep", "60"]) as bystander:
        try:
            # A shell's background job ignores the interrupt that comes first.
            assert (
                run_limited(["sh", "-c", "sleep 60 & echo $!; echo so far >&2; wait"], os.environ, 2, **files) is None
            )
            assert bystander.poll() is None
        finally:
            bystander.kill()
    child = int(files["output"].read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert files["errors"].read_text() == "so far\n"


def test_a_run_that_is_cut_off_has_written_each_outcome_and_failure(tmp_path):
    (tmp_path / "test_sample.py").write_text(
        "import os, pytest\n"
        "def test_good(): pass\n"
        "def test_bad(): assert 1 + 1 == 3\n"
        "def test_offline(): pytest.skip('no hub')\n"
        "def test_cut_off(): os._exit(9)\n"
    )
    results = Results(folder := tmp_path / "results")
    command = [sys.executable, "-m", "pytest", "-p", "gpu_check.pytest_lines", f"--lines-in={folder}", str(tmp_path)]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tools"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert not results.run(Stage("sample", command), environment, 60)
    good, bad, offline = (folder / "tests.txt").read_text().splitlines()
    assert good.startswith("passed") and good.endswith("::test_good")
    assert bad.startswith("failed") and offline.startswith("skipped") and "no hub" in offline
    assert "assert 1 + 1 == 3" in (folder / "failures.txt").read_text()
    verdict = (folder / "summary.txt").read_text().splitlines()[-1]
    assert verdict.startswith("sample: FAILED with status 9") and verdict.endswith("1 failed, 1 passed, 1 skipped")


def test_stages_run_in_the_order_given_and_an_unknown_one_is_refused(capsys):
    assert parse([]).stages[:3] == ["core", "tests", "packed"]
    options = parse(["lora", "setup", "core", "--results", "here"])
    assert options.stages == ["lora", "core"] and options.results == Path.cwd() / "here"
    with pytest.raises(SystemExit):
        parse(["test"])
    assert "there is no stage test; the stages are setup, core" in capsys.readouterr().err
