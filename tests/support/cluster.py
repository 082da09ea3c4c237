"""A real Dask scheduler and workers on loopback, started as a user would start them."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, contextmanager
from itertools import count
from pathlib import Path

lazy import trustme
lazy from distributed import Client

from packtrain import system
from support.processes import wait_until, with_in

DASK = [sys.executable, "-m", "dask"]
ON_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Cluster:
    """A scheduler and single-threaded workers. `workers` maps their names to their processes."""

    def __init__(self, directory, exit_stack, tls):
        self.directory = directory
        self.tls = tls
        self.workers = {}
        self._exit_stack = exit_stack
        self._numbers = count(1)
        self._scheduler_file = directory / "scheduler.json"
        directory.mkdir(exist_ok=True)
        self.scheduler = self._start_process("scheduler", "scheduler", "--port", "0")

    def _start_process(self, name, *arguments):
        command = [*DASK, *arguments, *ON_LOOPBACK, "--scheduler-file", self._scheduler_file]
        if self.tls:
            command += ["--protocol", "tls", "--tls-ca-file", self.tls["ca"]]
            command += ["--tls-cert", self.tls["certificate"], "--tls-key", self.tls["key"]]
        environment = os.environ | {
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "MACHINE": f"{self.directory}/{name}/",
            "DASK_TEMPORARY_DIRECTORY": str(self.directory),
            "DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES": "[]",
        }
        with (self.directory / f"{name}.log").open("w") as log_file:
            process = subprocess.Popen(
                command,
                cwd=self.directory,
                env=environment,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        self._exit_stack.enter_context(system.start_watchdog(process.pid))
        self._exit_stack.callback(process.wait)
        self._exit_stack.callback(process.kill)
        return process

    def scale_to(self, worker_count):
        """Start workers until `worker_count` are alive, and wait for them to register."""
        self.workers = {
            name: process for name, process in self.workers.items() if process.poll() is None
        }
        while len(self.workers) < worker_count:
            name = f"worker{next(self._numbers)}"
            options = ["--name", name, "--nthreads", "1", "--no-nanny", "--memory-limit", "0"]
            self.workers[name] = self._start_process(name, "worker", *options)
        wait_until(lambda: all("Registered to" in self.read_log(name) for name in self.workers), 60)

    def kill(self, name):
        self.workers[name].send_signal(signal.SIGKILL)
        self.workers[name].wait()

    def list_worker_processes(self, name):
        """Return the process ids of the worker `name` and all its descendants."""
        return with_in("environ", f"MACHINE={self.directory}/{name}/")

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    @property
    def address(self):
        return json.loads(self._scheduler_file.read_text())["address"]

    @asynccontextmanager
    async def open_client(self):
        async with Client(self.address, asynchronous=True, set_as_default=False) as client:
            yield client


@contextmanager
def dask_cluster(directory, workers, tls=None):
    with ExitStack() as exit_stack:
        cluster = Cluster(directory, exit_stack, tls)
        cluster.scale_to(workers)
        yield cluster


def get_worker_name():
    """Return the name of the worker on which the calling task runs."""
    return Path(os.environ["MACHINE"]).name


def create_certificates(directory):
    """Create an authority and a certificate in `directory`, and return the `tls` setting."""
    directory.mkdir(exist_ok=True)
    authority = trustme.CA()
    issued = authority.issue_cert("cluster.example")
    pems = {
        "ca": authority.cert_pem,
        "certificate": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(directory / f"{name}.pem")
    return {name: str(directory / f"{name}.pem") for name in pems}
