"""The forecasting suites, their origins and their scores. Peers' environments import this too."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from suites import BENCHMARKS_PATH

DATA_PATH = BENCHMARKS_PATH / ".work" / "forecasts"
LEVEL = 0.9


@dataclass(frozen=True)
class ForecastDataset:
    """A file with the columns series, time, step and target, and a row for every step."""

    steps: int
    seasons: tuple[float, ...] = ()  # of the calendar; MASE is scaled by the first
    origins: int = 1
    stride: int = 0  # steps between origins; left out, they lie `steps` apart
    known_ahead: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()  # further columns that compose `series`, outermost first

    @property
    def season(self):
        return round(self.seasons[0]) if self.seasons else 1


MONTHLY, QUARTERLY, YEARLY = (
    ForecastDataset(18, (12,)),
    ForecastDataset(8, (4,)),
    ForecastDataset(6),
)

# Defaults are tuned on the sets at even positions of each suite and confirmed on the others.
PANELS = {
    "m3_monthly": MONTHLY,
    "m3_quarterly": QUARTERLY,
    "m3_yearly": YEARLY,
    "m3_other": ForecastDataset(8),
    "m1_monthly": MONTHLY,
    "m1_quarterly": QUARTERLY,
    "txhousing": ForecastDataset(12, (12,), origins=3, stride=7),
    "prison": ForecastDataset(8, (4,), origins=2, stride=3),
    "chicago": ForecastDataset(14, (7, 365.25), origins=5, stride=59),
    "birds": ForecastDataset(8, (52.18,), origins=4, stride=13),
    "elecdemand": ForecastDataset(
        96, (48, 336), origins=10, stride=250, known_ahead=("temperature",)
    ),
    "bank_calls": ForecastDataset(28, (14, 70), origins=10, stride=33),
    "parking": ForecastDataset(36, (18, 126), origins=3, stride=54),
    "raccoon": ForecastDataset(14, (7, 365.25), origins=10, stride=30),
}
SINGLES = (
    {f"monthly_{number}": MONTHLY for number in range(20)}
    | {f"quarterly_{number}": QUARTERLY for number in range(10)}
    | {f"yearly_{number}": YEARLY for number in range(10)}
    | {
        "co2": ForecastDataset(12, (12,), 4),
        "elnino": ForecastDataset(12, (12,), 4),
        "sunspots": ForecastDataset(6, (), 4),
    }
    | {
        f"macro_{name}": ForecastDataset(8, (4,), 4)
        for name in ("realgdp", "cpi", "unemp", "realinv")
    }
    | {
        f"raccoon_0548{gauge}": ForecastDataset(8, (52.18,), 4)
        for gauge in (2300, 2500, 4000, 4500)
    }
    | {"sangamon": ForecastDataset(14, (7, 365.25), 4)}
)
DATASETS = PANELS | SINGLES
DEMAND = {  # written and measured by demand.py
    "orange_juice": ForecastDataset(
        8, (52.18,), 4, known_ahead=("price", "deal", "feat"), keys=("store", "brand")
    ),
    "car_parts": ForecastDataset(6, (12,), origins=4, stride=3, keys=("part",)),
    "german_power": ForecastDataset(14, (7, 365.25), 16, stride=23, known_ahead=("holiday",)),
    "victoria_power": ForecastDataset(
        48, (24, 168), origins=12, stride=221, known_ahead=("Temperature", "Holiday")
    ),
    "pedestrians": ForecastDataset(14, (7, 365.25), origins=16, stride=23),
    "visnights": ForecastDataset(8, (4,), origins=4, stride=3, keys=("state", "zone")),
    "prison_hierarchy": ForecastDataset(
        8, (4,), origins=4, stride=3, keys=("state", "gender", "legal")
    ),
}
TWO_SEASONS = {  # long series without their covariates, for the tree beside MSTL; see demand.py
    "victoria_plain": ForecastDataset(48, (24, 168), origins=8, stride=331),
    "elecdemand_winter": ForecastDataset(96, (48, 336), origins=8, stride=125),
}
ALL_DATASETS = DATASETS | DEMAND | TWO_SEASONS
SHORT_PANELS = list(PANELS)[:8]  # of many short series
# Defaults were also tuned on the last two.
TUNING = [*list(PANELS)[::2], *list(SINGLES)[::2], "birds", "raccoon"]


def load_series(name):
    return pd.read_parquet(DATA_PATH / f"{name}.parquet")


def list_origins(name, frame):
    """The last step seen by each forecast, earliest first."""
    spec = ALL_DATASETS[name]
    back = (spec.stride or spec.steps) * np.arange(spec.origins)[::-1]
    return (frame.step.max() - spec.steps - back).tolist()


def select_history(name, frame, origin):
    """The rows up to an origin, of the series that have a value among their latest steps."""
    past = frame[frame.step <= origin]
    recent = past[past.step > origin - ALL_DATASETS[name].steps].dropna(subset="target")
    return past[past.series.isin(recent.series)]


def run_backtest(name, forecast):
    """A row for each scored origin, series and step, with errors in units of MASE.

    `forecast(history, future)` returns series, step, prediction, lower and upper. `future` holds
    the steps ahead without their target.
    """
    spec, frame, parts = ALL_DATASETS[name], load_series(name), []
    for origin in list_origins(name, frame):
        history = select_history(name, frame, origin)
        ahead = frame.step.between(origin + 1, origin + spec.steps)
        actual = frame[ahead & frame.series.isin(history.series)]
        forecasts = forecast(history, actual.drop(columns="target"))
        part = actual.merge(forecasts, on=["series", "step"], how="left").dropna(subset="target")
        by_series = history.groupby("series").target
        scale = by_series.diff(spec.season).abs().groupby(history.series).mean()
        part["scale"] = part.series.map(scale)
        part["size"] = part.series.map(by_series.mean().abs())
        parts.append(part.assign(origin=origin, ahead=part.step - origin)[part.scale > 0])
    table = pd.concat(parts, ignore_index=True)
    if table.prediction.isna().any():
        raise ValueError(f"{name}: a forecast is missing")
    miss = (table.lower - table.target).clip(0) + (table.target - table.upper).clip(0)
    table["mase"] = (table.prediction - table.target).abs() / table.scale
    table["interval"] = (table.upper - table.lower + 2 / (1 - LEVEL) * miss) / table.scale
    table["coverage"] = miss <= 0
    return table


def summarize_backtest(table):
    """Means over steps, then over origins and series. Coverage also for parts of the cells."""
    means_by_series = table.groupby(["origin", "series"])[["mase", "interval", "coverage"]].mean()
    summary = means_by_series.mean().to_dict()
    summary["first_step"] = table.coverage[table.ahead == table.ahead.min()].mean()
    summary["last_step"] = table.coverage[table.ahead == table.ahead.max()].mean()
    rank = table.series.map(table.groupby("series")["size"].mean().rank(pct=True))
    if table.series.nunique() >= 5:
        summary["smallest"] = table.coverage[rank <= 0.2].mean()
        summary["largest"] = table.coverage[rank > 0.8].mean()
    return {key: float(f"{value:.5g}") for key, value in summary.items()}
