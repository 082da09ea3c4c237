import pytest
from hypothesis import HealthCheck, settings

from packtrain import Runtime
from support.actions import create_call_recorder
from support.cluster import dask_cluster
from support.project_directory import ProjectDirectory

pytest_plugins = ["support.databases"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in ("PACKTRAIN_ENV", "PACKTRAIN_STATE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
async def runtime():
    async with Runtime() as opened:
        yield opened


@pytest.fixture
def project_directory(tmp_path):
    return ProjectDirectory(tmp_path)


@pytest.fixture
async def persistent_runtime(tmp_path):
    """A runtime that persists history in a state file."""
    async with Runtime(state=tmp_path / "state" / "state.db") as opened:
        yield opened


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("cluster"), 2) as started:
        yield started


@pytest.fixture
def cluster(shared_cluster):
    """The shared cluster, reset to two workers."""
    shared_cluster.scale_to(2)
    return shared_cluster


@pytest.fixture
def dask_by_default(cluster, monkeypatch):
    """Lets packages that have no project use the cluster."""
    from packtrain_dask import executor

    class OnThisCluster(executor.DaskExecutor):
        address: str = cluster.address

    monkeypatch.setattr(executor, "DaskExecutor", OnThisCluster)


@pytest.fixture(params=["coroutine", "process", "dask"])
def executor(request):
    if request.param == "dask":
        request.getfixturevalue("dask_by_default")
    return request.param


@pytest.fixture
def call_recorder():
    return create_call_recorder()
