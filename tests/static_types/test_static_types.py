"""What strict mypy accepts and reports in programs that use the Python API."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from packtrain import Package, steps, tasks
from packtrain.model.package import BUILT_IN_TASK_TYPES
from static_types.generate_keywords import STUB_FILE, StubWriter
from support.project_directory import REPOSITORY

DIRECTORY = Path(__file__).parent
YAML_BLOCK = re.compile(r"^```yaml[^\n]*\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def list_documented_packages():
    texts = [
        file.read_text() for file in sorted(REPOSITORY.glob("examples/warehouse/packages/*.yaml"))
    ]
    for page in sorted(REPOSITORY.glob("docs/*.md")):
        texts += YAML_BLOCK.findall(page.read_text())
    documents = [yaml.load(text, yaml.CSafeLoader) for text in texts]
    return [
        keys
        for keys in documents
        if "tasks" in keys and keys.keys() <= {*Package.get_public_keys()}
    ]


@pytest.mark.timeout(600)  # without a cache, mypy analyses all dependencies
def test_mypy_reports_the_mistakes_and_nothing_else(tmp_path):
    packages = list_documented_packages()
    assert len(packages) > 30
    lines = ["import datetime", "from packtrain import Package"]
    for keys in packages:
        lines.append(f"Package({', '.join(f'{key}={value!r}' for key, value in keys.items())})")
    (tmp_path / "documented.py").write_text("\n".join(lines))
    files = [DIRECTORY / "correct_usage.py", DIRECTORY / "mistakes.py", tmp_path / "documented.py"]
    command = [sys.executable, "-m", "mypy", "--strict", *files]
    output = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True).stdout
    reported = set(re.findall(r"^\S*?(\w+\.pyi?):(\d+): error: .*\[(.+)\]$", output, re.MULTILINE))
    expected = {
        ("mistakes.py", str(number), line.partition("  # ")[2])
        for number, line in enumerate((DIRECTORY / "mistakes.py").read_text().splitlines(), 1)
        if "  # " in line
    }
    assert reported == expected, output


def test_correct_usage_runs(project_directory):
    project_directory.write("orders.csv", "id\n1\n2\n")
    command = [sys.executable, DIRECTORY / "correct_usage.py"]
    completed = subprocess.run(command, cwd=project_directory.path, capture_output=True, text=True)
    assert completed.stdout == "1 1\n", completed.stderr


def test_keyword_types_match_the_settings():
    is_current = STUB_FILE.read_text() == StubWriter().write()
    assert is_current, "run: uv run python tests/static_types/generate_keywords.py"


def test_each_built_in_task_and_step_has_a_class():
    writer = StubWriter()
    for kind in writer.task_types.keys() - BUILT_IN_TASK_TYPES.keys():
        assert hasattr(tasks, kind.title())
    for key in writer.step_keys:
        assert hasattr(steps, key.title())
