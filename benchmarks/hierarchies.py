"""Reconciled forecasts of two hierarchies, and the time and memory of a large one.

Usage: python hierarchies.py evorun   # after `demand.py data`
       python hierarchies.py peer     # in an environment with hierarchicalforecast, statsforecast
       python hierarchies.py scale|evaluate|totals
       python hierarchies.py table    # evorun's RMSE over the others', by level
"""

import re
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from forecast_suites import DEMAND, list_origins, load_series
from suites import read_scores, store_scores

HIERARCHIES = ("visnights", "prison_hierarchy")
TOTAL = "(total)"
SCALE_SERIES, SCALE_DAYS, SCALE_STEPS = 10_000, 730, 28
EVALUATE_SERIES, EVALUATE_DAYS = 1000, 400


def add_aggregates(rows, keys):
    """Return `series`, `level`, `time` and `target` of every node, named as evorun names them."""
    parts = []
    for depth, level in enumerate(["total", *keys]):
        sums = rows.groupby([*keys[:depth], "time"], as_index=False).target.sum()
        names = sums[keys[:depth]].agg(" / ".join, axis=1) if depth else TOTAL
        parts.append(sums[["time", "target"]].assign(series=names, level=level))
    return pd.concat(parts, ignore_index=True)


def score_levels(name, forecast):
    """Return RMSE and MASE by level. `forecast(history)` gives series, time and prediction."""
    spec, frame, parts = DEMAND[name], load_series(name), []
    keys = list(spec.keys)
    for origin in list_origins(name, frame):
        history = frame[frame.step <= origin][["time", *keys, "target"]]
        past = add_aggregates(history, keys)
        scale = past.groupby("series").target.diff(spec.season).abs().groupby(past.series).mean()
        actual = add_aggregates(frame[frame.step.between(origin + 1, origin + spec.steps)], keys)
        rows = actual.merge(forecast(history), on=["series", "time"], validate="1:1")
        assert len(rows) == len(actual)
        parts.append(rows.assign(scale=rows.series.map(scale)))
    table = pd.concat(parts)
    errors = table.prediction - table.target
    losses = pd.DataFrame({"rmse": errors**2, "mase": errors.abs() / table.scale})
    if "lower" in table:
        losses["coverage"] = table.target.between(table.lower, table.upper)
    means = losses.groupby(table.level.to_numpy(), sort=False).mean()
    return means.assign(rmse=np.sqrt(means.rmse)).round(4).to_dict("index")


def measure_evorun(name):
    """The model is fitted once, before the first origin, with the default amount of work."""
    import evorun

    spec, frame = DEMAND[name], load_series(name)
    keys = list(spec.keys)
    training = frame[frame.step <= list_origins(name, frame)[0]][["time", *keys, "target"]]
    model = evorun.Forecaster("target", "time", steps=spec.steps, hierarchy=keys, n_jobs=1)
    model = model.fit(training).model_
    plain = replace(model, strategy=replace(model.strategy, reconciler=None))

    def forecast_unreconciled(history):
        nodes = add_aggregates(history, keys).drop(columns="level")
        table = plain.forecast(history=nodes.assign(**dict.fromkeys(keys, nodes.series)))
        return table.assign(series=table[keys[0]])

    return {
        "method": model.strategy.reconciler.method,
        "reconciled": score_levels(name, lambda history: model.forecast(history=history)),
        "unreconciled": score_levels(name, forecast_unreconciled),
    }


def measure_peer(name):
    """MinT with shrinkage on AutoETS, refitted at each origin."""
    from hierarchicalforecast.core import HierarchicalReconciliation
    from hierarchicalforecast.methods import MinTrace
    from hierarchicalforecast.utils import aggregate
    from statsforecast import StatsForecast
    from statsforecast.models import AutoETS

    spec = DEMAND[name]
    keys = ["total", *spec.keys]

    def forecast(history):
        rows = history.rename(columns={"time": "ds", "target": "y"}).assign(total=TOTAL)
        nodes, matrix, tags = aggregate(rows, [keys[: depth + 1] for depth in range(len(keys))])
        models = StatsForecast([AutoETS(season_length=spec.season)], freq="QS")
        base = models.forecast(df=nodes, h=spec.steps, fitted=True)
        table = HierarchicalReconciliation([MinTrace("mint_shrink")]).reconcile(
            Y_hat_df=base, S_df=matrix, tags=tags, Y_df=models.forecast_fitted_values()
        )
        names = table.unique_id.str.removeprefix(f"{TOTAL}/").str.replace("/", " / ")
        return pd.DataFrame({"series": names, "time": table.ds, "prediction": table.iloc[:, -1]})

    return score_levels(name, forecast)


def simulate_sales(series_count, day_count):
    """Daily counts with a level, a weekly season, a price, a promotion and a regional factor."""
    rng, days = np.random.default_rng(0), np.arange(day_count)
    level, week = rng.normal(size=(2, series_count, 1))
    stores = np.arange(series_count) // 50
    regional = 0.01 * rng.normal(size=(stores.max() // 20 + 1, day_count)).cumsum(1)
    promotion = rng.random((series_count, day_count)) < 0.05
    price = (1 + 0.1 * rng.normal(size=promotion.shape)).round(2)
    logs = 2.5 + level + 0.2 * week * (days % 7 > 4) + regional[stores // 20]
    keys = {"region": stores // 20, "store": stores, "item": np.arange(series_count) % 50}
    columns = {name: values.repeat(day_count).astype(np.int16) for name, values in keys.items()}
    return pd.DataFrame(
        columns
        | {
            "time": np.tile(pd.date_range("2021", periods=day_count), series_count),
            "price": price.ravel(),
            "promotion": promotion.ravel().astype(np.int8),
            "target": rng.poisson(np.exp(logs + 0.5 * promotion) * price**-1.5).ravel(),
        }
    )


def measure_scale():
    import evorun

    frame = simulate_sales(SCALE_SERIES, SCALE_DAYS + SCALE_STEPS)
    is_future = frame.time > frame.time[SCALE_DAYS - 1]
    future, frame = frame[is_future], frame[~is_future]
    options = {"hierarchy": ["region", "store", "item"], "known_ahead": ["price", "promotion"]}
    model = evorun.Forecaster("target", "time", steps=SCALE_STEPS, time_budget=60, **options)
    start_time = time.perf_counter()
    model.set_params(n_jobs=2).fit(frame)
    fit_time = time.perf_counter()
    table = model.forecast(future=future.drop(columns="target"))
    seconds = time.perf_counter() - fit_time
    assert np.isclose(table.prediction[table.region.isna()].sum() * 4, table.prediction.sum())
    print(model.model_.strategy.reconciler.method, model.by_level_.to_string(), sep="\n")
    return {
        "seconds": round(fit_time - start_time, 1),
        "forecast_seconds": round(seconds, 1),
        "gigabytes": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2),
    }


def measure_evaluate():
    """The whole command, with its start-up and the reading of the file."""
    import evorun

    frame = simulate_sales(EVALUATE_SERIES, 2 * EVALUATE_DAYS).drop(columns="region")
    is_new = frame.time > frame.time[EVALUATE_DAYS - 1]
    options = {"known_ahead": ["price", "promotion"], "n_jobs": 1}
    model = evorun.Forecaster("target", "time", ["store", "item"], 14, **options)
    model.fit(frame[~is_new & (frame.store == 0)])
    with tempfile.TemporaryDirectory() as directory:
        model_path, rows_path = Path(directory, "model"), Path(directory, "new.csv")
        model.save(model_path)
        frame[is_new].to_csv(rows_path, index=False)
        command = [sys.executable, "-m", "evorun", "evaluate", model_path, rows_path]
        start_time = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        seconds = round(time.perf_counter() - start_time, 1)
    print(result.stdout, result.stderr)
    scored = re.search(r"On ([\d,]+) ", result.stdout)[1].replace(",", "")
    return {"seconds": seconds, "rows": int(is_new.sum()), "scored": int(scored)}


def measure_totals():
    """Six-month sums of car_parts under the defaults, from each origin."""
    import evorun

    frame, parts = load_series("car_parts"), []
    rows, origins = frame[["time", "part", "target"]], list_origins("car_parts", frame)
    model = evorun.Forecaster("target", "time", "part", 6, n_jobs=1)
    model.fit(rows[frame.step <= origins[0]])
    for origin in origins:
        table = model.forecast(history=rows[frame.step <= origin], quantiles=[0.95], sum=True)
        actual = rows[frame.step.between(origin + 1, origin + 6)].groupby("part").target.sum()
        actual = table.series.map(actual)
        parts.append([table.prediction.sum() / actual.sum(), (actual <= table["q0.95"]).mean()])
    ratios, coverages = np.round(parts, 3).T.tolist()
    return {"total_over_actual": ratios, "coverage_of_q0.95": coverages}


def build_ratio_table():
    ours, peer = read_scores("hierarchies_evorun"), read_scores("hierarchies_mint_ets")
    rows = [
        {"set": name, "level": level, "coverage": scores["coverage"]}
        | {
            f"{metric} over {label}": scores[metric] / other[level][metric]
            for label, other in (("own", ours[name]["unreconciled"]), ("peer", peer[name]))
            for metric in ("rmse", "mase")
        }
        for name in HIERARCHIES
        for level, scores in ours[name]["reconciled"].items()
    ]
    return pd.DataFrame(rows).round(3)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    parts = {"scale": measure_scale, "evaluate": measure_evaluate, "totals": measure_totals}
    for command in sys.argv[1:] or ["evorun", "table"]:
        if command == "table":
            print(build_ratio_table().to_string(index=False))
        elif command == "peer":
            for name in HIERARCHIES:
                scores = measure_peer(name)
                store_scores("hierarchies_mint_ets", version("hierarchicalforecast"), name, scores)
        else:
            for name in HIERARCHIES if command == "evorun" else [command]:
                scores = parts[name]() if name in parts else measure_evorun(name)
                store_scores("hierarchies_evorun", version("evorun"), name, scores)
                print(name, scores, flush=True)
