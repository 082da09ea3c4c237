"""Triggers, signals, pools and cursors lose and repeat nothing, whatever interrupts them."""

import subprocess
import sys

from support.project_directory import REPOSITORY


def test_triggered_jobs_run_once_under_injected_failures():
    command = [
        sys.executable,
        REPOSITORY / "benchmarks/coordination_faults.py",
        "--scenarios",
        "12",
    ]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert "fault: kill" in completed.stdout
    assert "fault: error" in completed.stdout
