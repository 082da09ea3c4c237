import pytest

from support.dtsx import SsisDirectory


@pytest.fixture
def ssis(tmp_path):
    return SsisDirectory(tmp_path)


@pytest.fixture(params=["dtsx", "converted"])
def ssis_project(ssis, request):
    """Runs a package as it is, and then as `ssis convert` writes it."""
    ssis.is_converted = request.param == "converted"
    return ssis
