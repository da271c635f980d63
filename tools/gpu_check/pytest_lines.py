"""A pytest plugin that writes each outcome as it comes. pytest's own report is lost if the run is cut off."""

from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--lines-in", type=Path, help="the folder of tests.txt and failures.txt")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # under xdist, the controller receives every report
        config.pluginmanager.register(_Lines(config.getoption("--lines-in")))


class _Lines:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write(report, report.duration)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(report, 0)

    def _write(self, report: pytest.TestReport | pytest.CollectReport, seconds: float) -> None:
        reason = f"  ({report.longrepr[2]})" if isinstance(report.longrepr, tuple) else ""
        self._append("tests.txt", f"{report.outcome:<8}{seconds:6.1f} s  {report.nodeid}{reason}")
        if report.failed:
            self._append("failures.txt", f"=== {report.nodeid}\n{report.longreprtext}\n{report.capstderr}")

    def _append(self, name: str, text: str) -> None:
        with (self._folder / name).open("a", encoding="utf-8") as file:
            print(text, file=file)
