"""Run a forecasting peer, in its own environment, on every set that has no stored score yet.

Usage: python forecast_peers.py chronos|chronos_joint|statistical|seasonal_naive
"""

import sys
import time
from functools import cache, partial
from importlib.metadata import version

import numpy as np
import pandas as pd
from forecast_suites import DATASETS, LEVEL, SHORT_PANELS, run_backtest, summarize_backtest
from suites import read_scores, store_scores

MAX_SEASON_LENGTH = 24  # steps in a season that AutoETS takes
MAX_HISTORY_STEPS = 3000  # steps given to the statistical models, which slow down on more


def build_forecast_frame(future, forecasts):
    """`forecasts` has, for each series, a row of prediction, lower and upper for each step."""
    parts = []
    for series, values in forecasts.items():
        part = pd.DataFrame(values, columns=["prediction", "lower", "upper"])
        parts.append(part.assign(series=series, step=future.step.min() + part.index))
    return pd.concat(parts)


@cache
def load_pipeline():
    from chronos import Chronos2Pipeline

    return Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")


def forecast_with_chronos(spec, history, future, joint=False):
    """With `joint`, the series of a batch attend to each other."""
    inputs = {}
    for series, rows in history.groupby("series"):
        ahead = future[future.series == series]
        inputs[series] = {
            "target": rows.target.to_numpy(np.float32),
            "past_covariates": {name: rows[name].to_numpy() for name in spec.known_ahead},
            "future_covariates": {name: ahead[name].to_numpy() for name in spec.known_ahead},
        }
    levels = [0.5, round((1 - LEVEL) / 2, 3), round((1 + LEVEL) / 2, 3)]
    quantiles, _ = load_pipeline().predict_quantiles(
        list(inputs.values()), spec.steps, levels, batch_size=100, cross_learning=joint
    )
    return build_forecast_frame(
        future, {s: q[0].numpy() for s, q in zip(inputs, quantiles, strict=True)}
    )


def forecast_with_statsforecast(models, spec, history, future):
    """Return the mean of the models' forecasts. A missing value takes last season's value."""
    forecasts, level = {}, round(100 * LEVEL)
    for series, rows in history.groupby("series"):
        y = rows.target.reset_index(drop=True)
        for season in [*sorted(map(round, spec.seasons), reverse=True)[-2:], 1]:
            if season < 365:
                y = y.groupby(y.index % season).ffill()
        y = y.bfill().to_numpy()[-MAX_HISTORY_STEPS:]
        model_forecasts = [
            model.forecast(y, spec.steps, level=[level]) for model in models(spec, len(y))
        ]
        keys = ("mean", f"lo-{level}", f"hi-{level}")
        forecasts[series] = np.mean(
            [[model_forecast[key] for key in keys] for model_forecast in model_forecasts], 0
        ).T
    return build_forecast_frame(future, forecasts)


def create_statistical_models(spec, length):
    """AutoETS and AutoTheta, or MSTL where a day has several steps."""
    from statsforecast.models import MSTL, AutoETS, AutoTheta

    if len(spec.seasons) > 1 and spec.seasons[1] % spec.seasons[0] == 0:
        return [MSTL([season for season in spec.seasons if 2 * season < length] or [spec.season])]
    season = spec.season if 2 * spec.season < length else 1
    return [AutoETS(season if season <= MAX_SEASON_LENGTH else 1), AutoTheta(season)]


def create_seasonal_naive(spec, length):
    from statsforecast.models import SeasonalNaive

    return [SeasonalNaive(spec.season if spec.season < length else 1)]


PEERS = {
    "seasonal_naive": (
        partial(forecast_with_statsforecast, create_seasonal_naive),
        "statsforecast",
        DATASETS,
    ),
    "statistical": (
        partial(forecast_with_statsforecast, create_statistical_models),
        "statsforecast",
        DATASETS,
    ),
    "chronos": (forecast_with_chronos, "chronos-forecasting", DATASETS),
    "chronos_joint": (
        partial(forecast_with_chronos, joint=True),
        "chronos-forecasting",
        SHORT_PANELS,
    ),
}

if __name__ == "__main__":
    peer = sys.argv[1]
    run, package, names = PEERS[peer]
    if peer.startswith("chronos"):
        load_pipeline()
    for name in names:
        if name not in read_scores(f"forecast_{peer}"):
            began = time.process_time()
            results = summarize_backtest(run_backtest(name, partial(run, DATASETS[name])))
            results["cpu_seconds"] = round(time.process_time() - began, 1)
            store_scores(f"forecast_{peer}", version(package), name, results)
            print(peer, name, results, flush=True)
