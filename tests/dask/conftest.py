import json

import pytest


@pytest.fixture
def write_project(project_directory, cluster):
    """Return a function that writes a Dask project from two packages and its Python, `steps`."""

    def write_project(main, child, steps="", **settings):
        executors = {"dask": {"address": cluster.address} | settings}
        keys = {"main": "main", "connections": {"dw": "sqlite:///dw.db"}, "executors": executors}
        project_directory.write("project.yaml", json.dumps(keys))
        project_directory.write("packages/main.yaml", main)
        project_directory.write("packages/child.yaml", child)
        project_directory.write("steps.py", steps)
        return project_directory.path

    return write_project
