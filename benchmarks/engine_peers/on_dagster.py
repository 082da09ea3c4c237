"""Each op in a process of its own, forked from a server that has this job preloaded."""

import asyncio
import os
from pathlib import Path

import dagster


@dagster.op(ins={"start": dagster.In(dagster.Nothing)}, out=dagster.Out(dagster.Nothing))
def do_nothing():
    pass


def build_chain():
    @dagster.job
    def run_chain():
        last = do_nothing()
        for _ in range(int(os.environ["BENCHMARK_SIZE"]) - 1):
            last = do_nothing(start=last)

    return run_chain


async def run_once():
    forkserver = {
        "forkserver": {
            "preload_modules": [
                "dagster",
                "dagster._core.storage.runs.sqlite",
                "dagster._core.storage.event_log.sqlite",
            ]
        }
    }
    settings = {
        "execution": {"config": {"multiprocess": {"start_method": forkserver}}},
        "loggers": {"console": {"config": {"log_level": "ERROR"}}},
    }
    job = dagster.reconstructable(build_chain)
    with dagster.execute_job(job, dagster.DagsterInstance.get(), run_config=settings) as result:
        assert result.success


if __name__ == "__main__":
    from timing import SIZE, measure_seconds

    os.environ |= {"BENCHMARK_SIZE": str(SIZE), "DAGSTER_HOME": str(Path.cwd())}
    Path("dagster.yaml").write_text("telemetry: {enabled: false}")
    asyncio.run(measure_seconds(run_once))
