"""Measure the ONNX export and `evorun serve`, and store the scores.

Usage: python deployment.py [onnx | latency | memory] [--models DIRECTORY] [SET ...]

A set's model is read from DIRECTORY/SET, or else fitted in 15 s and saved there.
The part `onnx` needs EVORUN_ONNX_PYTHON: see onnx_runtime.py.
"""

import argparse
import asyncio
import gc
import re
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from onnx_runtime import OnnxRuntime, convert_inputs
from suites import (
    CLASS_TABLES,
    DATA_PATH,
    NUMBER_TABLES,
    TEXT_COLUMNS,
    split_table,
    store_scores,
)
from threadpoolctl import threadpool_limits

import evorun
from evorun.storage.model_io import save_model

ONNX_TABLES = [name for name in NUMBER_TABLES + CLASS_TABLES if name not in TEXT_COLUMNS]
SERVED_TABLES = ["credit_data", "saratoga", "vowel"]
TIMED_RECORD_COUNT = 200
BATCH_ROWS = 2000
REQUESTS_PER_SECOND = 500
LATENCY_SECONDS = 4
MEMORY_REQUEST_COUNT = 100_000
CONNECTION_COUNT = 32


def measure_onnx(estimator, x_test):
    """Compare the export of a fitted estimator or a loaded model with `predict`, on one thread."""
    model = getattr(estimator, "model_", estimator)
    content = evorun.export_model(model, "onnx")
    batch = x_test.iloc[np.arange(BATCH_ROWS) % len(x_test)]
    inputs = convert_inputs(x_test, model.input_formats)
    records = [
        {name: values[index % len(x_test), None] for name, values in inputs.items()}
        for index in range(TIMED_RECORD_COUNT)
    ]
    with OnnxRuntime() as runtime:
        runtime.load_model(content)
        outputs = runtime.run_model(inputs)
        record_seconds = np.median(runtime.measure_seconds(records))
        batch_inputs = convert_inputs(batch, model.input_formats)
        batch_seconds = runtime.measure_seconds([batch_inputs] * 2).min()
    changed_count = 0
    if model.labels:
        actual, expected = outputs["probabilities"], model.predict_proba(x_test)
        changed_count = int((outputs["prediction"] != model.predict(x_test)).sum())
    else:
        actual = np.column_stack(list(outputs.values()))
        bounds = [model.predict_interval(x_test)] if "lower" in outputs else []
        expected = np.column_stack([model.predict(x_test), *bounds])
    with threadpool_limits(1):
        predict_seconds = min(measure_cpu_seconds(model.predict, batch) for _ in range(2))
    errors = np.abs(actual - expected) / np.maximum(np.abs(expected), np.finfo(float).tiny)
    return {
        "max_relative_error": float(f"{errors.max():.2g}"),
        "changed_decisions": changed_count,
        "record_ms": round(1000 * float(record_seconds), 3),
        "batch_time_ratio": round(float(batch_seconds) / predict_seconds, 2),
        "megabytes": round(len(content) / 1e6, 2),
    }


def measure_cpu_seconds(function, *arguments):
    start_time = time.process_time()
    function(*arguments)
    return time.process_time() - start_time


@contextmanager
def start_server(directory):
    """Yield the server's process and its port on the loopback interface."""
    command = [sys.executable, "-m", "evorun", "serve", directory, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield psutil.Process(process.pid), int(process.stderr.readline().rpartition(":")[2])
        finally:
            process.terminate()


async def send_requests(port, x_test, request_count, rate=None):
    """Return each single-record request's latency.

    With `rate`, arrivals are a Poisson process, and a latency counts from the scheduled time, so it
    includes any wait for a connection. Without, each connection sends as soon as it can.
    """
    head = b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    bodies = x_test.to_json(orient="records", lines=True, date_format="iso").encode().splitlines()
    gaps = np.random.default_rng(0).exponential(1 / rate if rate else 0, request_count)
    schedule = enumerate(time.perf_counter() + 0.2 + gaps.cumsum())
    latencies = np.empty(request_count)

    async def run_connection():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, due_time in schedule:
            if (delay := due_time - time.perf_counter()) > 0:
                await asyncio.sleep(delay)
            body = bodies[index % len(bodies)]
            writer.write(head % len(body) + body)
            header = await reader.readuntil(b"\r\n\r\n")
            content = await reader.readexactly(int(re.search(rb"length: (\d+)", header)[1]))
            if not header.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(content)
            latencies[index] = time.perf_counter() - due_time
        writer.close()

    await asyncio.gather(*(run_connection() for _ in range(CONNECTION_COUNT)))
    return latencies


def measure_latency(directory, x_test):
    gc.freeze()  # the client's collections would count as latency
    with start_server(directory) as (_, port):
        capacity = 500 / asyncio.run(send_requests(port, x_test, 500)).max()
        request_count = REQUESTS_PER_SECOND * LATENCY_SECONDS
        latencies = asyncio.run(send_requests(port, x_test, request_count, REQUESTS_PER_SECOND))
    median, percentile_99 = np.round(1000 * np.percentile(latencies, [50, 99]), 1).tolist()
    return {
        "median_ms": median,
        "p99_ms": percentile_99,
        "max_requests_per_second": round(capacity),
    }


def measure_memory(directory, x_test):
    """Return the server's resident megabytes after each tenth of the requests."""
    megabytes = []
    with start_server(directory) as (process, port):
        for _ in range(10):
            asyncio.run(send_requests(port, x_test, MEMORY_REQUEST_COUNT // 10))
            megabytes.append(round(process.memory_info().rss / 1e6, 1))
    return {"resident_megabytes": megabytes}


def measure_table(part, name, models_directory):
    x, y, x_test, _ = split_table(name)
    if not (directory := models_directory / name).exists():
        estimator = evorun.EDGEClassifier if name in CLASS_TABLES else evorun.EDGERegressor
        save_model(estimator(time_budget=15, n_jobs=2, random_state=0).fit(x, y).model_, directory)
    if part == "onnx":
        return measure_onnx(evorun.load(directory), x_test)
    return (measure_latency if part == "latency" else measure_memory)(directory, x_test)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    default_tables = {"onnx": ONNX_TABLES, "latency": SERVED_TABLES, "memory": SERVED_TABLES[:1]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", choices=[*default_tables, *ONNX_TABLES])
    parser.add_argument("--models", type=Path, default=DATA_PATH.parent / "models")
    arguments = parser.parse_intermixed_args()
    tables = [word for word in arguments.words if word not in default_tables]
    for part in [word for word in arguments.words if word in default_tables] or default_tables:
        for name in tables or default_tables[part]:
            scores = measure_table(part, name, arguments.models)
            store_scores("deployment", evorun.__version__, f"{part}/{name}", scores)
            print(part, name, scores, flush=True)
