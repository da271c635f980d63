"""The files whose tests `make test` leaves to `make test-slow`. A single test takes the `slow` marker instead."""

from pathlib import Path

TESTS = Path(__file__).parents[1]

NAMES = (
    # Launchers, whose processes each import torch anew.
    "cli/test_launcher.py",
    "cli/test_open_files.py",
    "cli/test_stopping_a_job.py",
    "cli/test_train_command.py",
    "cli/test_two_nodes.py",
    "failures/test_launchers.py",
    "failures/test_leaving.py",
    "ps/test_ps_launchers.py",
    # Watchdogs, timeouts and grace periods.
    "failures/test_live_faults.py",
    "failures/test_scripts.py",
    "failures/test_watchdog.py",
    "finetune/test_faults.py",
    "ps/test_ps_failures.py",
    "report/test_loggers.py",
    # The browser.
    "report/test_report.py",
)
SLOW_FILES = {TESTS / name for name in NAMES}
