"""Helpers for the tests that run evorun in processes of its own."""

import json
import os
import time
from pathlib import Path

import psutil

ALLOW = ("--allow-module", "faulty_estimators")
TIMEOUT_SECONDS = 200  # reached only by a failing test


def read_metadata(directory="run"):
    return json.loads(Path(directory, "run.json").read_text())


def read_predictions(directory="run"):
    return Path(directory, "predictions.csv").read_bytes()


def build_edge_engine(*models, **engine_keys):
    return {"kind": "edge", "reservoir": [{"model": model} for model in models]} | engine_keys


def wait_for_exit(process, status=0):
    """Return the process's standard error."""
    _, err = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == status, err
    return err


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def list_live_processes(process):
    """The living processes of the session that `process` leads."""

    def is_in_session(pid):
        try:
            return os.getsid(pid) == process.pid
        except OSError:
            return False

    return [pid for pid in psutil.pids() if is_in_session(pid) and is_alive(pid)]
