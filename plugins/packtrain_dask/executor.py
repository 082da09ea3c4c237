"""`executor: dask`: a child package's tasks run on a worker of a Dask cluster."""

from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from weakref import WeakKeyDictionary

from packtrain import Context, TaskError
from packtrain.contracts import Executor, Worker
from packtrain.executors import Archives, DistantWorker
from packtrain_dask.settings import ClusterSettings
lazy from packtrain_dask.client.cluster import Cluster


class DaskExecutor(ClusterSettings, Executor):
    """Runs each child package in a process of its own on a Dask worker."""

    # The caller's locks would be held for as long as the child waited in the cluster's queue.
    joins_transactions = False

    @cached_property
    def _clusters(self) -> dict[Path, Cluster]:
        """The cluster of each project directory, since certificate paths are relative to it."""
        return {}

    @cached_property
    def _archives(self) -> WeakKeyDictionary[object, Archives]:
        return WeakKeyDictionary()

    async def _get_cluster(self, ctx: Context) -> Cluster:
        if ctx.folder not in self._clusters:
            if not find_spec("distributed"):
                raise TaskError("executor: dask needs an extra: pip install 'packtrain[dask]'")
            # The first use of `Cluster` imports Dask, which would block the event loop.
            cluster_type = await ctx.in_thread(lambda: Cluster)
            self._clusters.setdefault(ctx.folder, cluster_type(self, ctx.folder))
        return self._clusters[ctx.folder]

    async def check(self, ctx: Context) -> None:
        cluster = await self._get_cluster(ctx)
        await cluster.get_client()

    async def start(self, ctx: Context, execution: object) -> Worker:
        cluster = await self._get_cluster(ctx)
        launcher = cluster.create_launcher(ctx.log, lambda: worker.is_waiting)
        archives = self._archives.setdefault(execution, Archives())
        worker: DistantWorker = DistantWorker(launcher, self.grace, archives)
        try:
            async with ctx.idle():
                await worker.launch()
        except BaseException:
            await worker.close()
            raise
        return worker

    async def close(self) -> None:
        while self._clusters:
            await self._clusters.popitem()[1].close()
