"""Inject kills and I/O errors into triggers, signals, pools and a subscriber's cursor.

python benchmarks/coordination_faults.py --scenarios 500

Each scenario serves a chain of three triggered jobs, with a fault at a random write to the state
file in the first process, and in half of them another in the second. It restarts the scheduler
until all runs have finished. No run, row or event may be lost, and no run or row repeated.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from commit_model.attempts import TIMED_OUT, call_in_child
from commit_model.coordination import find_violation, prepare_directory, run_attempt

MAX_ATTEMPTS = 6


def run_scenario(failures):
    """Return the violation or None, and the report of each attempt."""
    with tempfile.TemporaryDirectory(prefix="packtrain-model-") as name:
        directory = Path(name)
        prepare_directory(directory)
        reports = []
        for failure in [*failures, *[None] * (MAX_ATTEMPTS - len(failures))]:
            report = call_in_child(run_attempt, directory, failure)
            reports.append(report)
            if report.result == TIMED_OUT:
                break
            if report.is_finished and not report.injected:
                return call_in_child(find_violation, directory).result, reports
    return "it did not finish", reports


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first scenario")
    options = parser.parse_args()
    violation, reports = run_scenario([])
    if violation or len(reports) > 1:
        sys.exit(f"without a fault: {violation}; {[report.result for report in reports]}")
    boundary_count = len(reports[0].boundaries)
    totals = Counter()
    failure_count = 0
    for seed in range(options.seed, options.seed + options.scenarios):
        rng = random.Random(seed)
        limits = (boundary_count, boundary_count // 3)[: rng.randint(1, 2)]
        failures = [
            (rng.randrange(limit), rng.choice(("kill", "kill", "error"))) for limit in limits
        ]
        violation, reports = run_scenario(failures)
        totals.update(f"fault: {kind}" for report in reports for _, kind in report.injected)
        if violation:
            failure_count += 1
            print(f"FAILED: seed {seed}, {failures}: {violation}")
            for report in reports:
                print(f"  attempt: {report.result}", flush=True)
    for label, count in sorted(totals.items()):
        print(f"{count:6}  {label}")
    print(f"{options.scenarios} scenarios at {boundary_count} boundaries: {failure_count} failed")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
