"""Inject kills and I/O errors into the commit protocol, and compare with undisturbed runs.

python benchmarks/commit_protocol.py --scenarios 2000

Each generated project is run once without faults, which gives its expected tables and files and
the boundaries that it passes. Each scenario then runs it with one fault or two, and resumes it by
hand or through a scheduler, with default settings, until it finishes.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from commit_model.attempts import TIMED_OUT, call_in_child, run_attempt, take_snapshot
from commit_model.failures import Failure
from commit_model.projects import ProjectGenerator

from support.databases import postgres_server

DATABASE_KINDS = ("sqlite", "duckdb", "postgresql")
MAX_ATTEMPTS = 6
SECOND_FILE_SYSTEM = "/dev/shm"


class Workspace:
    """A new copy of the project of `seed`, with an empty database."""

    def __init__(self, seed, database_kind, postgres):
        self.directory = Path(tempfile.mkdtemp(prefix="packtrain-model-"))
        self.remote_directory = Path(tempfile.mkdtemp(dir=SECOND_FILE_SYSTEM))
        self.url = f"{database_kind}:///{self.directory}/dw.db"
        if database_kind == "postgresql":
            self.url = postgres.get_url()
        ProjectGenerator(seed).write_project(self.directory, self.remote_directory, self.url)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        shutil.rmtree(self.directory)
        shutil.rmtree(self.remote_directory)

    def run_to_end(self, uses_scheduler, failures, seed):
        """Return the final snapshot, or None, and the report of each attempt."""
        reports = []
        for attempt in range(MAX_ATTEMPTS):
            due_failures = [failure for failure in failures if failure.attempt == attempt]
            arguments = (self.directory, self.url, attempt, uses_scheduler, due_failures, seed)
            reports.append(call_in_child(run_attempt, *arguments))
            if reports[-1].result == TIMED_OUT:
                break
            if reports[-1].is_finished:
                directories = (self.directory, self.remote_directory)
                return call_in_child(take_snapshot, directories, self.url).result, reports
        return None, reports


def choose_failures(rng, boundary_counts):
    """Return one fault, two in one attempt, or one in the first attempt and one in the second."""

    def choose_failure(attempt, kinds=("kill", "error")):
        boundaries = sorted(boundary_counts)
        # A torn append matters only beside another commit to that file, so it needs more tries.
        weights = [8 if name == "append: torn" else 1 for name in boundaries]
        [boundary] = rng.choices(boundaries, weights)
        # A second attempt is shorter, and its first boundaries are those of recovery.
        limit = min(2, boundary_counts[boundary]) if attempt else boundary_counts[boundary]
        return Failure(attempt, boundary, rng.randrange(limit), rng.choice(kinds))

    match rng.choice(("single", "same attempt", "next attempt")):
        case "single":
            return [choose_failure(0)]
        case "same attempt":
            return [choose_failure(0, ["error"]), choose_failure(0)]
    return [choose_failure(0), choose_failure(1)]


def describe_difference(expected, actual):
    if actual is None:
        return f"an attempt timed out, or it did not finish in {MAX_ATTEMPTS} attempts"
    differences = []
    for name in sorted(expected.keys() | actual.keys()):
        if expected.get(name) != actual.get(name):
            expected_rows = Counter(expected.get(name, ()))
            actual_rows = Counter(actual.get(name, ()))
            lost = list((expected_rows - actual_rows).elements())
            extra = list((actual_rows - expected_rows).elements())
            differences.append(f"{name}: lost {lost[:3]}, extra {extra[:3]}")
    return "; ".join(differences)


def check_project(seed, scenario_count, postgres, totals):
    """Run `scenario_count` scenarios on the project of `seed`. Return how many failed."""
    database_kind = DATABASE_KINDS[seed % len(DATABASE_KINDS)]
    with Workspace(seed, database_kind, postgres) as workspace:
        expected, [report] = workspace.run_to_end(False, [], seed)
    boundary_counts = Counter(report.boundaries)
    rng = random.Random(seed)
    failure_count = 0
    for number in range(scenario_count):
        failures = choose_failures(rng, boundary_counts)
        uses_scheduler = rng.random() < 0.5
        with Workspace(seed, database_kind, postgres) as workspace:
            actual, reports = workspace.run_to_end(uses_scheduler, failures, seed + number)
        injected = [failure for report in reports for failure in report.injected]
        totals.update(f"fault: {failure.kind} at {failure.boundary}" for failure in injected)
        totals[f"scenarios with {len(injected)} faults"] += 1
        totals[f"scenarios on {database_kind}"] += 1
        totals[f"scenarios resumed by {'a scheduler' if uses_scheduler else 'hand'}"] += 1
        if actual != expected:
            failure_count += 1
            print(f"FAILED: seed {seed}, scenario {number}, {database_kind}, {injected}")
            print(f"  scheduler: {uses_scheduler}; {describe_difference(expected, actual)}")
            for report in reports:
                print(f"  attempt: {report.result}", flush=True)
    return failure_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", type=int, default=2000)
    parser.add_argument("--scenarios-per-project", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first project")
    options = parser.parse_args()
    started = time.monotonic()
    totals = Counter()
    failure_count = 0
    with ExitStack() as stack:
        postgres = stack.enter_context(postgres_server(durable=False))
        starts = range(0, options.scenarios, options.scenarios_per_project)
        for seed, start in enumerate(starts, options.seed):
            scenario_count = min(options.scenarios_per_project, options.scenarios - start)
            failure_count += check_project(seed, scenario_count, postgres, totals)
            print(f"seed {seed}: {start + scenario_count} run, {failure_count} failed", flush=True)
    for label, count in sorted(totals.items()):
        print(f"{count:6}  {label}")
    seconds = time.monotonic() - started
    print(f"{options.scenarios} scenarios in {seconds:.0f} s: {failure_count} failed")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
