"""The documentation's examples run, and its links resolve.

A block that names a file, in a first-line comment or as `title="..."`, is written to the page's
scratch directory. Console blocks and whole Python programs are run there. Other YAML is loaded.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from packtrain import Package, Project
from support.project_directory import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def run_console(block, project_directory):
    """Lines shown under a command must be in its output; `...` stands for anything."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for command, expected_output in re.findall(
        r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE
    ):
        process = subprocess.run(
            command,
            shell=True,
            cwd=project_directory.path,
            env=environment,
            capture_output=True,
            text=True,
        )
        output = process.stdout + process.stderr
        exit_comment = re.search(r"# exits with (\d)", command)
        expected_code = int(exit_comment[1]) if exit_comment else 0
        assert process.returncode == expected_code, f"{command}\n{output}"
        for line in expected_output.splitlines():
            assert re.search(".*".join(map(re.escape, line.split("..."))), output), output


async def load_fragment(block, project_directory, runtime):
    keys = yaml.load(block, yaml.CSafeLoader).keys()
    if keys <= {*Package.get_public_keys()}:
        await runtime.load(project_directory.write("fragment.yaml", block))
    elif keys <= {*Project.get_public_keys()}:
        project_directory.write("fragment/project.yaml", block)
        project_directory.write("fragment/packages/only.yaml", "tasks: {}")
        await runtime.load(project_directory / "fragment", "only")
    else:
        indented = "".join(f"  {line}\n" for line in block.splitlines())
        await runtime.load(project_directory.write("fragment.yaml", f"tasks:\n{indented}"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
async def test_page_examples_run(page, project_directory, runtime):
    for language, title, block in BLOCK.findall(page.read_text()):
        file_comment = re.match(r"# (\S+\.\w+)\n", block)
        if file := title or (file_comment and file_comment[1]):
            project_directory.write(file.lstrip("/"), block.encode())
        elif language == "console":
            run_console(block, project_directory)
        elif language == "yaml":
            await load_fragment(block, project_directory, runtime)
        elif language == "python" and "asyncio.run(" in block:
            project_directory.write("program.py", block)
            run_console("$ python program.py\n", project_directory)
        elif language == "python":
            compile(block, page.name, "exec")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
