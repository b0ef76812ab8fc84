"""Speed, memory and robustness, through the command line and the Python API.

Usage: python limits.py [PART...]. Nothing else should hold the cores meanwhile.
"""

import json
import os
import signal
import statistics
import sys
import tempfile
import time
import timeit
import warnings
from contextlib import suppress
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import psutil
from subprocesses import ENGINE_KINDS, generate_friedman, start_command, time_command, write_spec
from suites import read_scores, store_scores

import evorun
from evorun.losses import LogLoss
from evorun.metrics import TargetData
from evorun.models.ensemble_graph import MemberPredictions
from evorun.report.run_report import write_report
from evorun.report.text_tables import format_markdown_table
from evorun.runtime.search_context import SearchContext
from evorun.search.edge import graph_variation
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.graph_evaluation import EvaluatedMember, GraphEvaluator
from evorun.search.edge.reservoir import LearnerConfig
from evorun.search.trees.tree_search import load_kernels
from evorun.storage.file_io import to_csv_bytes
from evorun.storage.run_directory import RunDirectory

CONFIGS = Path(__file__).resolve().parents[1] / "configs"


def read_score(directory, metric, model=None):
    table = pd.read_csv(Path(directory) / "metrics.csv")
    return table[metric][0] if model is None else table.set_index("model")[metric][model]


def read_metadata(directory):
    return json.loads((Path(directory) / "run.json").read_text())


def measure_mnist():
    seconds, peak = time_command(
        "run", CONFIGS / "edge_mnist.yaml", "--out", "cold", cache="fits", memory=True
    )
    yield (
        "edge_mnist.yaml, cold",
        f"{seconds:.0f} s, {peak:.1f} GB, accuracy {read_score('cold', 'accuracy'):.2%}",
    )
    yield (
        "edge_mnist.yaml, fits cached",
        f"{time_command('run', CONFIGS / 'edge_mnist.yaml', cache='fits'):.1f} s",
    )


def measure_small_things():
    yield "`evorun --help`", f"{min(time_command('--help') for _ in range(3)):.2f} s"
    yield (
        "edge_digits.yaml (`make demo`)",
        f"{time_command('run', CONFIGS / 'edge_digits.yaml'):.1f} s",
    )
    rng, genes = np.random.default_rng(0), graph_variation.GraphSpace(12, 10)
    signals = [
        MemberPredictions(np.ascontiguousarray(rng.dirichlet([1] * 10, 7000).T, np.float32))
        for _ in range(12)
    ]
    members = [EvaluatedMember(LearnerConfig("any"), signal) for signal in signals]
    evaluator = GraphEvaluator(
        members,
        TargetData(rng.integers(10, size=7000), LogLoss(10)),
        "accuracy",
        EdgeSettings(preset="paper"),
    )
    graphs = [graph_variation.create_random_graph(["add_node"], genes, rng) for _ in range(2000)]
    for mutation in ("add_node", "add_node", "add_edge"):
        graphs = [graph_variation.mutate_graph(graph, [mutation], genes, rng) for graph in graphs]
    start_time = time.perf_counter()
    evaluator.rank_graphs(graphs)
    yield (
        "Distinct five-node graphs scored on 7,000 rows of 10 classes",
        f"{len(set(graphs)) / (time.perf_counter() - start_time):,.0f} a second",
    )
    time_command("run", CONFIGS / "tree_nitrate_weekly.yaml", "--out", "weekly")
    yield (
        "The tree paper's 300 generations",
        f"{read_metadata('weekly')['timings']['search_seconds'][0]:.1f} s",
    )


def measure_chaos():
    for name in ("mackey_glass", "laser"):
        for seed in range(3):
            time_command(
                "run",
                CONFIGS / f"tree_{name}.yaml",
                "--set",
                f"seed={seed}",
                "--out",
                f"{name}{seed}",
            )
        rmse = statistics.median(read_score(f"{name}{seed}", "rmse") for seed in range(3))
        yield f"tree_{name}.yaml, 10 s, median of 3 seeds", f"RMSE {rmse:.3g}"


def measure_commands():
    frame = generate_friedman(1_150_000, 10)
    path = write_spec(frame, "large", {"kind": "edge"})
    size = Path("large.csv").stat().st_size / 1e6
    durations = time_command("init", "large.csv", "--target", "y"), time_command("check", path)
    yield f"`init` and `check`, {size:.0f} MB of CSV", "{:.1f} s and {:.1f} s".format(*durations)
    for name, rows in (("one", 1), ("million", 1_000_000)):
        Path(f"{name}.csv").write_bytes(to_csv_bytes(frame[:rows]))
    for kind in ENGINE_KINDS:
        time_command("run", write_spec(frame[:5000], "small", {"kind": kind}), "--out", kind)
        yield (
            f"`predict`, one row, {kind}",
            f"{min(time_command('predict', kind, 'one.csv') for _ in range(3)):.2f} s",
        )
        start_time = time.perf_counter()
        write_report(RunDirectory(Path(kind)))
        yield f"Drawing the report, {kind}", f"{time.perf_counter() - start_time:.2f} s"
    yield (
        "`predict`, 1,000,000 rows, tree",
        f"{time_command('predict', 'tree', 'million.csv', '-o', 'out.csv'):.1f} s",
    )
    export_seconds = time_command("export", "tree", "--to", "python")
    compare_seconds = time_command("compare", *ENGINE_KINDS)
    yield "`export` and `compare`", f"{export_seconds:.2f} s and {compare_seconds:.2f} s"


def measure_understanding():
    frame = generate_friedman(25_000, 30)
    x, y = frame[:5000].drop(columns="y"), frame.y[:5000]
    for name, rows in (("hundred", frame[-100:]), ("fresh", frame[5000:])):
        Path(f"{name}.csv").write_bytes(to_csv_bytes(rows))
    peer = lightgbm.LGBMRegressor(verbose=-1).fit(x, y)
    row = x[:1]
    yield "One record of 30 numbers, LightGBM", f"{measure_milliseconds(peer.predict, row):.2f} ms"
    for kind in ENGINE_KINDS:
        path = write_spec(frame[:5000], "wide", {"kind": kind}, budget={"seconds": 15})
        time_command("run", path, "--out", kind)
        model = evorun.load(kind)
        durations = [
            measure_milliseconds(model.predict, rows) for rows in (row.iloc[0].to_dict(), row)
        ]
        yield (
            f"One record, {kind}",
            f"{durations[0]:.2f} ms as a dict, {durations[1]:.2f} ms as a frame",
        )
        yield (
            f"`explain`, 100 rows, {kind}",
            f"{time_command('explain', kind, 'hundred.csv'):.1f} s",
        )
        durations = [
            time_command(command, kind, "fresh.csv") for command in ("evaluate", "predict")
        ]
        yield (
            f"`evaluate` and `predict`, 20,000 rows, {kind}",
            f"{durations[0]:.1f} s and {durations[1]:.1f} s",
        )


def measure_milliseconds(predict, rows):
    return 1e3 * statistics.median(timeit.repeat(lambda: predict(rows), number=1, repeat=200))


def measure_scaling():
    fixed = [
        {"model": "gradient_boosting", "space": {"max_leaf_nodes": [8, 16, 32]}},
        {"model": "linear"},
        {"model": "mlp", "settings": {"epochs": 5}},
    ]
    for engine in (
        {"kind": "edge", "reservoir": fixed, "pool_size": 5, "folds": 5},
        {"kind": "tree", "generations": 60},
    ):
        kind, durations = engine["kind"], []
        for jobs in (1, 2):
            time_command(
                "run",
                write_spec(generate_friedman(6000, 10), "jobs", {"kind": kind}),
                "--jobs",
                jobs,
                "--out",
                f"{kind}{jobs}",
            )
            durations.append(read_metadata(f"{kind}{jobs}")["timings"]["search_seconds"][0])
        yield (
            f"Two jobs against one, {kind}",
            f"{durations[0] / durations[1]:.2f} times as fast ({durations[1]:.1f} s of search)",
        )
        few, many = (
            time_command(
                "run", write_spec(generate_friedman(rows, 10), f"rows{rows}", engine), memory=True
            )
            for rows in (20_000, 200_000)
        )
        yield (
            f"200,000 rows against 20,000, {kind}",
            f"{many[0] / few[0]:.1f} times the time, {many[1] / few[1]:.1f} times the memory",
        )


def measure_million():
    frame = generate_friedman(1_000_000, 50)
    for kind in ENGINE_KINDS:
        seconds, peak = time_command(
            "run",
            write_spec(frame, "tall", {"kind": kind}, budget={"seconds": 60}),
            "--out",
            kind,
            memory=True,
        )
        linear_rmse = read_score(kind, "rmse", "linear")
        rmse = f"RMSE {read_score(kind, 'rmse'):.3f} (linear {linear_rmse:.3f}, noise 1)"
        yield (
            f"1,000,000 rows of 50 columns, 60 s budget, {kind}",
            f"{seconds:.1f} s, {peak:.1f} GB, {rmse}",
        )


def measure_kills():
    rng, same = np.random.default_rng(0), 0
    engines = [
        {"kind": "edge", "pool_size": 5, "generations": 30, "forbid": ["neural_tree"]},
        {"kind": "tree", "generations": 100},
    ]
    for engine in engines:
        path, kind = write_spec(generate_friedman(400, 6), "kills", engine), engine["kind"]
        whole = time_command("run", path, "--out", kind)
        for attempt in range(10):
            directory = f"{kind}{attempt}"
            process = start_command("run", path, "--out", directory, cache=f"fits-{directory}")
            time.sleep(rng.uniform(0.2, 0.95) * whole)
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
            process.wait()
            time_command("run", path, "--out", directory, "--resume", cache=f"fits-{directory}")
            same += (
                Path(directory, "predictions.csv").read_bytes()
                == Path(kind, "predictions.csv").read_bytes()
            )
    yield "20 runs killed at random moments, then resumed", f"{same} identical to the unbroken run"


def build_sections():
    rows = [list(pair) for part in read_scores("evorun_limits").values() for pair in part.items()]
    return {"limits": format_markdown_table([["what", "measured"], *rows], 2)}


PARTS = {
    part.__name__.removeprefix("measure_"): part
    for part in (
        measure_small_things,
        measure_mnist,
        measure_chaos,
        measure_commands,
        measure_understanding,
        measure_scaling,
        measure_million,
        measure_kills,
    )
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if data := os.environ.get("EVORUN_DATA"):
        os.environ["EVORUN_DATA"] = str(Path(data).resolve())
    for preset in ("auto", "paper"):
        load_kernels(preset, SearchContext())
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            results = {}
            for what, figure in PARTS[name]():
                results[what] = figure
                print(f"{what}: {figure}", flush=True)
            os.chdir(CONFIGS)
        store_scores("evorun_limits", evorun.__version__, name, results)
