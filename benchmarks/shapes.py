"""Time every command and Python call, cold and warm, on extreme shapes of input.

Usage: python shapes.py [budgets | unbudgeted] [SHAPE ...]

The default part takes about 15 minutes on two slow cores, once the kernels are compiled. `budgets`
compares wall times with short budgets, and `unbudgeted` times `fit` without one, which takes about
as long again. Nothing else should hold the cores meanwhile.
"""

import http.client
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, closing
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from subprocesses import ENGINE_KINDS, generate_friedman, start_command, time_command, write_spec
from suites import read_scores, store_scores

import evorun
from evorun.api.run_api import Run
from evorun.errors import InputError
from evorun.experiment.plan import Plan
from evorun.experiment.spec_document import SpecDocument
from evorun.report.text_tables import format_markdown_table
from evorun.storage.file_io import to_csv_bytes
from evorun.storage.run_directory import RunDirectory

BUDGET = 8  # seconds, of `run` and `fit`, unless the input's minimum is higher
SHORT_BUDGET = 3
NEW_ROWS = 10_000  # at most, to predict and evaluate
EXPLAINED_ROWS = 20
REASON_COUNT = 3
MAX_REPEATED_SECONDS = 3  # a slower call is not timed again, as its start is a small part of it
SERIES = {"time": "day", "series": "shop", "steps": 14}
HIERARCHY = SERIES | {"hierarchy": ["region", "shop"]}
# The codes of documented refusals, which leave a blank cell.
REFUSALS = {
    "formula_not_self_contained",
    "formula_too_long",
    "model_too_large",
    "no_formula",
    "unsupported_onnx_input",
    "unsupported_onnx_member",
    "unsupported_onnx_model",
    "unsupported_sql_input",
}


def generate_text_heavy():
    rng, words = np.random.default_rng(0), np.array([f"word{index}" for index in range(3000)])
    chosen = (3000 * rng.random((5000, 60)) ** 3).astype(int)
    frame = generate_friedman(5000, 5).assign(note=[" ".join(row) for row in words[chosen]])
    return frame.assign(y=frame.y + 3 * (chosen == 7).any(1))


def generate_many_levels():
    rng, frame = np.random.default_rng(0), generate_friedman(20_000, 5)
    for count in (30, 300, 3000):
        codes = rng.integers(count, size=len(frame))
        frame[f"of_{count}"] = [f"level {code}" for code in codes]
        frame["y"] += rng.normal(size=count)[codes]
    return frame


def generate_thousand_classes():
    frame = generate_friedman(5000, 10)
    return frame.assign(y="k" + (frame.x0 * 1000).astype(int).clip(upper=999).astype(str))


def generate_many_classes():
    frame = generate_friedman(5000, 10)
    return frame.assign(y="k" + (frame.x0 * 10 // 1 * 10 + frame.x1 * 10 // 1).astype(str))


def generate_many_series(series_count=2000):
    rng, days = np.random.default_rng(0), pd.date_range("2024", periods=200)
    level, weekend = rng.normal(size=(2, series_count, 1))
    sales = rng.poisson(np.exp(2 + level + 0.3 * weekend * (days.day_of_week > 4)))
    shops = [f"shop {index}" for index in range(len(sales))]
    index = pd.MultiIndex.from_product([shops, days], names=["shop", "day"])
    return pd.DataFrame({"y": sales.ravel()}, index).reset_index().sort_values("day", kind="stable")


def generate_hierarchy():
    frame = generate_many_series(200)
    return frame.assign(region="region " + frame.shop.str[-1])


SHAPES = {
    "tiny": lambda: generate_friedman(40, 5),
    "wide": lambda: generate_friedman(1000, 2000),
    "tall": lambda: generate_friedman(300_000, 10),
    "text": generate_text_heavy,
    "levels": generate_many_levels,
    "classes": generate_many_classes,
    "series": generate_many_series,
    "hierarchy": generate_hierarchy,
}
BUDGET_SHAPES = {name: SHAPES[name] for name in SHAPES if name not in ("series", "hierarchy")} | {
    "ordinary": lambda: generate_friedman(6000, 40),
    "very_wide": lambda: generate_friedman(200, 10_000),
    "thousand_classes": generate_thousand_classes,
}


def find_accepted_budget(call, seconds):
    """Return `seconds` if `call(seconds)` accepts it, or else the minimum in its refusal."""
    try:
        call(seconds)
    except InputError as error:
        if error.code != "budget_too_small":
            raise
        return int(re.search(r"minimum is (\d+)", str(error))[1])
    return seconds


def get_series_keys(frame):
    """Return the keys under a spec's `data` for a panel, or an empty dict for a table."""
    if "shop" not in frame:
        return {}
    return HIERARCHY if "region" in frame else SERIES


def write_accepted_spec(frame, kind, seconds):
    """Return the path and the budget of a spec whose budget is `seconds`, or the minimum."""

    def write_with_budget(budget):
        data = get_series_keys(frame)
        return write_spec(frame, "rows", {"kind": kind}, data, budget={"seconds": budget})

    budget = find_accepted_budget(
        lambda candidate: Plan(SpecDocument.from_file(write_with_budget(candidate))), seconds
    )
    return write_with_budget(budget), budget


def time_run(frame, kind, seconds):
    """Return the accepted budget and the wall time of `evorun run`, with an empty fit cache."""
    path, budget = write_accepted_spec(frame, kind, seconds)
    return budget, time_command("run", path, "--out", kind)


def create_estimator(frame, kind):
    """Return an estimator without a budget, and the arguments of its `fit`."""
    if keys := get_series_keys(frame):
        return evorun.Forecaster("y", engine=kind, **keys), (frame,)
    engine = {"edge": "EDGE", "tree": "NeuralTree"}[kind]
    task = "Regressor" if frame.y.dtype.kind == "f" else "Classifier"
    return getattr(evorun, engine + task)(random_state=0), (frame.drop(columns="y"), frame.y)


def time_fit(model, arguments, seconds):
    """Return the accepted `time_budget` and the wall time of `model.fit(*arguments)`."""
    wall_times = []

    def fit_model(budget):
        model.set_params(time_budget=budget)
        wall_times.append(time_call(lambda: model.fit(*arguments)))

    budget = find_accepted_budget(fit_model, seconds)
    if not wall_times:
        fit_model(budget)
    return budget, wall_times[0]


def time_first_fit(frame, kind, seconds):
    return time_fit(*create_estimator(frame, kind), seconds)


def time_call(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def collect_times(timer, max_count=1):
    """Return up to `max_count` results of `timer`, or an empty list after a documented refusal."""
    try:
        times = [timer()]
    except InputError as error:
        if error.code not in REFUSALS:
            raise
        return []
    return times + [timer() for _ in range(max_count - 1) if times[0] < MAX_REPEATED_SECONDS]


def time_server(directory, body):
    """Return the seconds from the start of `evorun serve` to its first answer, on loopback."""
    start_time = time.perf_counter()
    with start_command("serve", directory, "--port", 0, stderr=subprocess.PIPE) as process:
        try:
            lines = (line for line in process.stderr if line.startswith(b"Serving on"))
            port = int(next(lines).rpartition(b":")[2])
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("POST", "/predict", body.encode())
                response = connection.getresponse()
                content = response.read()
            if response.status != http.HTTPStatus.OK:
                raise RuntimeError(f"the server answered {response.status}: {content}")
            return time.perf_counter() - start_time
        finally:
            process.terminate()


def time_commands(frame, kind):
    """Return the seconds of each command's whole process."""
    is_series = bool(get_series_keys(frame))
    budget, seconds = time_run(frame, kind, BUDGET)
    Path("new.csv").write_bytes(to_csv_bytes(frame if is_series else frame[:NEW_ROWS]))
    Path("few.csv").write_bytes(to_csv_bytes(frame[:EXPLAINED_ROWS]))
    commands = {
        "predict": ("forecast", kind) if is_series else ("predict", kind, "new.csv"),
        "evaluate": ("evaluate", kind, "new.csv"),
        "explain": ("explain", kind) if is_series else ("explain", kind, "few.csv"),
    }
    if not is_series:
        commands["reasons"] = "predict", kind, "few.csv", "--reasons", REASON_COUNT
        commands["onnx"] = "export", kind, "--to", "onnx", "-o", "model.onnx"
    if not is_series and kind == "tree":
        commands["sql"] = "export", kind, "--to", "sql"
    if kind == ENGINE_KINDS[0]:  # these hardly depend on the engine
        commands["init"] = "init", "rows.csv", "--target", "y"
        commands["check"] = "check", f"rows-{kind}.yaml"
        commands["compare"] = "compare", kind, kind
    times = {name: collect_times(partial(time_command, *args)) for name, args in commands.items()}
    body = "{}" if is_series else frame.iloc[0].to_json()
    return {"budget": [budget], "run": [seconds], **times, "serve": [time_server(kind, body)]}


def time_calls(frame, kind):
    """Return the seconds of the first and the second call in a process, after `time_commands`."""
    model, arguments = create_estimator(frame, kind)
    budget, seconds = time_fit(model, arguments, BUDGET)
    if get_series_keys(frame):
        calls = {
            "predict": model.forecast,
            "evaluate": partial(evorun.evaluate, model.model_, frame),
            "explain": model.explain,
            "sum": partial(model.forecast, sum=True, quantiles=[0.95]),
        }
    else:
        rows = arguments[0][:NEW_ROWS]
        calls = {
            "predict": partial(model.predict, rows),
            "record": partial(model.model_.predict, rows.iloc[0].to_dict()),
            "evaluate": partial(evorun.evaluate, model.model_, frame[:NEW_ROWS]),
            "explain": partial(model.explain, rows[:EXPLAINED_ROWS]),
            "reasons": partial(model.predict, rows[:EXPLAINED_ROWS], reasons=REASON_COUNT),
            "onnx": lambda: evorun.export_model(model.model_, "onnx"),
            "sql": lambda: evorun.export_model(model.model_, "sql"),
        }
    calls["save"] = partial(model.save, "saved")
    calls["load"] = lambda: evorun.load("saved")
    calls["leaderboard"] = lambda: Run(RunDirectory(Path(kind))).leaderboard
    times = {name: collect_times(partial(time_call, call), 2) for name, call in calls.items()}
    return {"budget": [budget], "fit": [seconds], **times}


def call_in_new_process(function, *arguments):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, warnings.simplefilter, ("ignore",)) as executor:
        return executor.submit(function, *arguments).result()


def round_times(times):
    return {
        name: [float(f"{seconds:.{2 if seconds < BUDGET else 3}g}") for seconds in samples]
        for name, samples in times.items()
    }


def measure_interfaces(frame, kind):
    return {
        "commands": round_times(time_commands(frame, kind)),
        "calls": round_times(call_in_new_process(time_calls, frame, kind)),
    }


def measure_budgets(frame, kind):
    """Return [budget, wall time] for `run` and for a first `fit`."""
    run = time_run(frame, kind, SHORT_BUDGET)
    fit = call_in_new_process(time_first_fit, frame, kind, SHORT_BUDGET)
    return round_times({"run": run, "fit": fit})


def measure_unbudgeted(frame, kind):
    return round_times({"fit": call_in_new_process(time_first_fit, frame, kind, None)[1:]})


def build_sections():
    results = {}
    for interface in ("commands", "calls"):
        cases = {case: times[interface] for case, times in read_scores("evorun_shapes").items()}
        names = list(dict.fromkeys(name for times in cases.values() for name in times))
        rows = [["input", *(name if name == "budget" else f"`{name}`" for name in names)]]
        for case, times in cases.items():
            cells = (", ".join(f"{s:g}" for s in times.get(name, [])) for name in names)
            rows.append([case, *cells])
        results[interface] = format_markdown_table(rows)
    return results


PARTS = {
    "shapes": (measure_interfaces, SHAPES),
    "budgets": (measure_budgets, BUDGET_SHAPES),
    "unbudgeted": (measure_unbudgeted, SHAPES),
}


def main(words):
    part = words.pop(0) if words and words[0] in PARTS else "shapes"
    measure_case, generators = PARTS[part]
    for shape in words or generators:
        frame = generators[shape]()
        for kind in ENGINE_KINDS:
            with tempfile.TemporaryDirectory() as directory, chdir(directory):
                times = measure_case(frame, kind)
            store_scores(f"evorun_{part}", evorun.__version__, f"{shape}, {kind}", times)
            print(shape, kind, times, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
