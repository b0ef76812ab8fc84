"""Timing evorun's commands, each in a process of its own, on generated tables."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from evorun.errors import InputError
from evorun.storage.file_io import to_csv_bytes

ENGINE_KINDS = ("edge", "tree")
INPUT_ERROR_STATUS = 2


def start_command(*args, cache=None, stderr=subprocess.DEVNULL):
    env = os.environ | {"EVORUN_CACHE": cache or tempfile.mkdtemp(dir=".")}
    command = [sys.executable, "-m", "evorun", *map(str, args)]
    return psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=stderr)


def time_command(*args, cache=None, memory=False):
    """Return the process's wall time and, with `memory`, the peak GB of it and its workers."""
    with tempfile.TemporaryFile("w+") as log:
        start_time, peak = time.perf_counter(), 0
        process = start_command(*args, cache=cache, stderr=log)
        while memory and process.poll() is None:
            with suppress(psutil.Error):
                processes = [process, *process.children(True)]
                peak = max(peak, sum(p.memory_full_info().pss for p in processes))
            time.sleep(0.25)
        status, seconds = process.wait(), time.perf_counter() - start_time
        if status:
            log.seek(0)
            message = f"evorun {args} exited with status {status}:\n{log.read()}"
            if status == INPUT_ERROR_STATUS and (match := re.search(r"\[(\w+)\]$", message)):
                raise InputError(message, code=match[1])
            raise RuntimeError(message)
    return (seconds, peak / 1e9) if memory else seconds


def generate_friedman(row_count, column_count):
    """Return Friedman's first problem, with irrelevant columns after the fifth."""
    rng = np.random.default_rng(0)
    x = rng.random((row_count, column_count)).round(5)
    y = (
        10 * np.sin(np.pi * x[:, 0] * x[:, 1])
        + 20 * (x[:, 2] - 0.5) ** 2
        + 10 * x[:, 3]
        + 5 * x[:, 4]
    )
    return pd.DataFrame(x).add_prefix("x").assign(y=(y + rng.normal(size=row_count)).round(4))


def write_spec(frame, name, engine, data=None, **keys):
    if not Path(f"{name}.csv").exists():
        Path(f"{name}.csv").write_bytes(to_csv_bytes(frame))
    path = Path(f"{name}-{engine['kind']}.yaml")
    data = {"path": f"{name}.csv", "target": "y"} | (data or {})
    path.write_text(json.dumps({"data": data, "engine": engine} | keys))
    return path
