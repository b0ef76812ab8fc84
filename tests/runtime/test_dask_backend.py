"""A real Dask scheduler and its workers, started here on the loopback address."""

import ctypes
import json
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import distributed
import numpy as np
import pytest
from conftest import ROOT, make_classification_frame, run_cli, write_spec
from process_helpers import TIMEOUT_SECONDS, is_alive, read_predictions, wait_until

from evorun.errors import InputError
from evorun.runtime import dask_backend
from evorun.runtime.dask_backend import Cluster, ClusterLostError
from evorun.runtime.process_pool import TIMEOUT_ERROR

pytestmark = pytest.mark.slow

LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskProcesses:
    """A scheduler and a worker, with their own directory and cache."""

    def __init__(self, directory):
        self.directory = directory
        self.scheduler = self.start_process("scheduler", "--port", "0")
        self.worker = self.start_worker()

    def start_process(self, *args):
        command = [
            sys.executable,
            "-m",
            "dask",
            *args,
            *LOOPBACK_OPTIONS,
            "--scheduler-file",
            "s.json",
        ]
        env = os.environ | {"EVORUN_CACHE": "cache", "PYTHONPATH": str(ROOT / "tests")}
        return subprocess.Popen(command, cwd=self.directory, env=env, stderr=subprocess.DEVNULL)

    def start_worker(self):
        return self.start_process("worker", "--nthreads", "1", "--no-nanny")

    @property
    def address(self):
        file = self.directory / "s.json"
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        return json.loads(file.read_text())["address"]


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    dask = DaskProcesses(tmp_path_factory.mktemp("dask"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dask_backend, "CONNECT_TIMEOUT", TIMEOUT_SECONDS)
        yield dask
    for process in (dask.worker, dask.scheduler):
        process.kill()
        process.wait()


def wait_for_result(workers):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (results := workers.collect_results(0.2)):
        assert time.monotonic() < deadline
    return results[0]


def start_blocking(workers, **limit):
    """Submit a call that blocks in native code, and return its process ID."""
    pid_file = Path("pid").resolve()

    def run_blocking():
        pid_file.write_text(str(os.getpid()))
        ctypes.PyDLL(None).sleep(1000)

    workers.submit(run_blocking, **limit)
    wait_until(
        lambda: not workers.collect_results(0) and pid_file.exists() and pid_file.read_text()
    )
    return int(pid_file.read_text())


@pytest.mark.parametrize("keys", [{}, {"sweep": {"engine.population": [4, 6]}}])
def test_cluster_predictions_equal_local_predictions(dask, keys):
    spec, part = write_spec(make_classification_frame(), "edge", **keys), "/002" if keys else ""
    run_cli("run", spec, "--out", "there", "--scheduler", dask.address)
    run_cli("run", spec, "--out", "here", "--jobs", 1)
    assert read_predictions(f"there{part}") == read_predictions(f"here{part}")


def test_version_mismatch_is_rejected_on_connect_and_per_call(dask):
    other = dask_backend.get_versions() | {"numpy": "1.0"}
    with Cluster(dask.address) as cluster, closing(cluster.create_workers()) as workers:
        cluster.versions = other
        for check in (cluster._check_workers, lambda: wait_for_result(workers)):
            workers.submit(abs, 1)
            with pytest.raises(InputError, match="numpy==1.0$") as excinfo:
                check()
            assert excinfo.value.code == "version_mismatch"


def test_call_stops_on_timeout_and_on_cancel(dask):
    with Cluster(dask.address) as cluster:
        with closing(cluster.create_workers()) as workers:
            workers.submit(time.sleep, 1000, timeout=0.1)
            assert wait_for_result(workers).error == TIMEOUT_ERROR
            pid = start_blocking(workers)
        wait_until(lambda: not is_alive(pid))


def test_call_stops_when_client_is_killed(dask):
    code = f"""
import os, pathlib, time
from evorun.runtime.dask_backend import Cluster
note = pathlib.Path("pid").resolve()
workers = Cluster({dask.address!r}).create_workers()
workers.submit(lambda: (note.write_text(str(os.getpid())), time.sleep(1000)))
workers.collect_results(1000)
"""
    with subprocess.Popen([sys.executable, "-c", code]) as client:
        try:
            wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
        finally:
            client.kill()
    wait_until(lambda: not is_alive(int(Path("pid").read_text())))


def test_data_is_resent_when_only_worker_is_replaced(dask):
    retry_marker = Path("again").resolve()

    def sum_values(values):
        while not retry_marker.exists():
            retry_marker.with_name("begun").touch()
            time.sleep(0.02)
        return values.sum()

    with Cluster(dask.address) as cluster, closing(cluster.create_workers()) as workers:
        workers.submit(sum_values, workers.share_value(np.arange(100)))
        wait_until(lambda: not workers.collect_results(0) and Path("begun").exists())
        dask.worker.kill()
        dask.worker.wait()
        retry_marker.touch()
        dask.worker = dask.start_worker()
        assert wait_for_result(workers).value == 4950


@pytest.mark.parametrize("was_running", [False, True])
def test_memory_manager_is_stopped_while_connected_and_then_restored(dask, was_running):
    with distributed.Client(dask.address, set_as_default=False) as client:
        (client.amm.start if was_running else client.amm.stop)()
        with Cluster(dask.address):
            assert not client.amm.running()
        assert client.amm.running() == was_running


def test_lost_scheduler_raises_error(dask, monkeypatch):
    """The last test, since it ends the cluster."""
    with Cluster(dask.address) as cluster, closing(cluster.create_workers()) as workers:
        start_blocking(workers)
        monkeypatch.setattr(dask_backend, "SCHEDULER_TIMEOUT", 1)
        monkeypatch.setattr(dask_backend, "CONNECT_TIMEOUT", 1)
        dask.scheduler.kill()
        with pytest.raises(ClusterLostError, match=dask.address):
            wait_for_result(workers)
