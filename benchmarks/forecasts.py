"""Measure evorun.Forecaster, and store its scores.

Usage: python forecasts.py [PART ...], of panels, panels_3s, singles, tree and scale. Without a
part, all of them, which takes about seven minutes on two idle cores.
"""

import resource
import sys
import time
import warnings
from statistics import geometric_mean, mean, median

import numpy as np
import pages
import pandas as pd
from forecast_suites import (
    DATASETS,
    PANELS,
    SHORT_PANELS,
    SINGLES,
    TUNING,
    run_backtest,
    summarize_backtest,
)
from suites import SCORES_PATH, read_scores, store_scores

import evorun
from evorun.errors import DataNotice
from evorun.report.text_tables import format_markdown_table

PARTS = {  # the sets, the engine and the budget
    "panels": (PANELS, "edge", 15),
    "panels_3s": (PANELS, "edge", 3),
    "singles": (SINGLES, "edge", 3),
    "tree": (PANELS, "tree", 15),
}
PEERS = {"ETS+Theta": "statistical", "seasonal naive": "seasonal_naive"}
SCALE_SERIES, SCALE_DAYS = 10_000, 1095


def measure_dataset(name, engine, seconds):
    """The model is fitted once, before the first origin, and is given the later histories."""
    spec, timing = DATASETS[name], {}
    model = evorun.Forecaster(
        target="target",
        time="time",
        series="series",
        steps=spec.steps,
        known_ahead=list(spec.known_ahead),
        metric="mase",  # medians, as the peers give; a sparse panel's default is the mean
        engine=engine,
        time_budget=seconds,
        n_jobs=2,
    )

    def forecast_origin(history, future):
        origin, rows = history.step.max(), history.drop(columns="step")
        if not timing:
            start_time, cpu = time.perf_counter(), time.process_time()
            model.fit(rows)
            timing["seconds"] = round(time.perf_counter() - start_time, 1)
            timing["cpu_seconds"] = round(time.process_time() - cpu, 1)
        known = future.drop(columns="step") if spec.known_ahead else None
        # A forecast starts after the last known value, which may precede the origin.
        missing_step_count = origin - history.step[history.target.notna()].max()
        forecasts = model.forecast(spec.steps + int(missing_step_count), rows, known)
        return forecasts.merge(future[["series", "time", "step"]]).drop(columns="time")

    return summarize_backtest(run_backtest(name, forecast_origin)) | timing


def measure_scale():
    """Simulated daily sales with a level, a trend, a weekly and a yearly season."""
    rng, days = np.random.default_rng(0), np.arange(SCALE_DAYS)
    level, trend, week, year = rng.normal(size=(4, SCALE_SERIES, 1))
    shape = 0.2 * (trend * days / SCALE_DAYS + week * (days % 7 > 4) + year * np.sin(days / 58.13))
    frame = pd.DataFrame(
        {
            "series": np.repeat(np.arange(SCALE_SERIES), SCALE_DAYS),
            "time": np.tile(pd.date_range("2021", periods=SCALE_DAYS), SCALE_SERIES),
            "target": rng.poisson(np.exp(3 + level + shape)).ravel(),
        }
    )
    model = evorun.Forecaster("target", "time", "series", steps=28, time_budget=60, n_jobs=2)
    start_time = time.perf_counter()
    model.fit(frame)
    fitted = time.perf_counter()
    assert model.forecast().prediction.count() == 28 * SCALE_SERIES
    return {
        "seconds": round(fitted - start_time, 1),
        "forecast_seconds": round(time.perf_counter() - fitted, 1),
        "gigabytes": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
    }


def compute_forecast_ratios(tool, names, field="mase", over="chronos"):
    """`tool` is a peer, or one of PARTS."""
    tool = f"evorun_{tool}" if tool in PARTS else tool
    return pages.compute_ratios(f"forecast_{tool}", f"forecast_{over}", dict.fromkeys(names, field))


def build_summary_rows(columns):
    worst = [f"{max(column.values()):.2f}" for column in columns]
    return [*pages.build_summary_rows(columns, TUNING), ["**worst**", *worst]]


def build_ratio_rows(columns, names):
    rows = [
        [name, *(f"{column[name]:.2f}" if name in column else "" for column in columns.values())]
        for name in names
    ]
    return [["set", *columns], *rows, *build_summary_rows(list(columns.values()))]


def build_panels():
    tools = {"15 s": "panels", "3 s": "panels_3s", "tree": "tree"} | PEERS
    columns = {label: compute_forecast_ratios(tool, PANELS) for label, tool in tools.items()}
    columns["tree over ETS+Theta"] = compute_forecast_ratios("tree", PANELS, over="statistical")
    columns["15 s over joint"] = compute_forecast_ratios(
        "panels", SHORT_PANELS, over="chronos_joint"
    )
    return build_ratio_rows(columns, PANELS)


def build_singles():
    tools = {"3 s": "singles"} | PEERS
    columns = {label: compute_forecast_ratios(tool, SINGLES) for label, tool in tools.items()}
    groups = {
        f"M3 {kind}": [name for name in SINGLES if name.startswith(kind)]
        for kind in ("monthly", "quarterly", "yearly")
    }
    groups["others"] = [name for name in SINGLES if DATASETS[name].origins > 1]
    rows = [
        [f"{label} ({len(names)})"]
        + [f"{geometric_mean(column[name] for name in names):.2f}" for column in columns.values()]
        for label, names in groups.items()
    ]
    return [["series", *columns], *rows, *build_summary_rows(list(columns.values()))]


def build_intervals():
    parts = ["coverage", "first_step", "last_step", "smallest", "largest"]
    rows = [["sets", "tool", "interval score", "coverage", "first step", "last step"]]
    rows[0] += ["smallest fifth", "largest fifth"]
    for suite, names in (("panels", PANELS), ("singles", SINGLES)):
        tools = {"evorun": f"evorun_{suite}", "Chronos-2": "chronos", "ETS+Theta": "statistical"}
        for label, tool in tools.items():
            score = geometric_mean(compute_forecast_ratios(tool, names, "interval").values())
            records = [read_scores(f"forecast_{tool}")[name] for name in names]
            fractions = [[row[part] for row in records if part in row] for part in parts]
            shown = [f"{mean(values):.0%}" if values else "" for values in fractions]
            rows.append([suite, label, f"{score:.2f}", *shown])
    return rows


def build_size():
    record = read_scores("forecast_evorun_scale")["scale"]
    row = [f"{record['seconds']} s", f"{record['forecast_seconds']} s", f"{record['gigabytes']} GB"]
    return [["fit", "28 steps of every series", "peak memory"], row]


def build_versions():
    rows = [["scores", "version", "hardware", "median CPU seconds", "longest fit, seconds"]]
    for path in sorted(SCORES_PATH.glob("forecast_*.json")):
        stored_rows = read_scores(path.stem).items()
        records = [row for name, row in stored_rows if name in PANELS or "singles" in path.stem]
        if records:
            cpu = f"{median(row['cpu_seconds'] for row in records):.1f}"
            longest = max(row.get("seconds", 0) for row in records) or ""
            label = path.stem.removeprefix("forecast_")
            rows.append([label, *pages.read_provenance(path.stem), cpu, str(longest)])
    return rows


def build_sections():
    builders = (build_panels, build_singles, build_intervals, build_size, build_versions)
    return {
        build.__name__.removeprefix("build_"): format_markdown_table(build()) for build in builders
    }


def run_warmup():
    """Imports and compiled kernels are loaded once, outside every budget."""
    frame = pd.DataFrame({"target": np.random.default_rng(0).normal(size=400).cumsum()})
    for engine in ("edge", "tree"):
        evorun.Forecaster("target", steps=2, engine=engine).fit(frame)


if __name__ == "__main__":
    warnings.simplefilter("ignore", DataNotice)
    run_warmup()
    for part in sys.argv[1:] or [*PARTS, "scale"]:
        if part == "scale":
            store_scores("forecast_evorun_scale", evorun.__version__, "scale", measure_scale())
        else:
            names, engine, seconds = PARTS[part]
            for name in names:
                results = measure_dataset(name, engine, seconds)
                store_scores(f"forecast_evorun_{part}", evorun.__version__, name, results)
                print(part, name, results, flush=True)
