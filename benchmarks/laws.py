"""Known laws as tables. Peers' environments import this too.

A case is named `law/condition`. It trains on 1,000 rows from the lower 70% of each range, and is
tested against the true law on the whole range.
"""

import csv
import os
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

ROW_COUNT = 1000
TRAINING_RANGE_FRACTION = 0.7
NOISE = 0.01  # of the target's standard deviation
IRRELEVANT_COLUMN_COUNT = 5
# The unexplained variance under which a law counts as recovered, in each condition.
MAX_UNEXPLAINED_VARIANCE = {"clean": 1e-8, "noisy": 1e-5, "idle": 1e-8}
FUNCTIONS = "pi exp log sqrt sin cos tanh arcsin".split()
MAX_RELATIVE_ERROR = 1e-4  # at the 95th percentile, under which a law of `srsd.csv` is recovered
SRSD_BASE_UNITS = ("m", "s", "kg", "K", "V")


def _read_laws(path):
    with path.open() as file:
        return {row["name"]: row for row in csv.DictReader(file)}


@cache
def load_suites():
    """Feynman's laws at even positions are for tuning. The other two suites only confirm."""
    feynman = list(_read_laws(Path(os.environ["EVORUN_DATA"]) / "laws" / "feynman.csv").items())
    return {
        "tuning": dict(feynman[::2]),
        "confirmation": dict(feynman[1::2]),
        "other fields": _read_laws(Path(__file__).with_suffix(".csv")),
    }


def generate_case(case):
    """X_train, y_train, X_test, y_test."""
    name, condition = case.split("/")
    law = next(suite[name] for suite in load_suites().values() if name in suite)
    ranges = [part.split() for part in law["ranges"].split(";")]
    if condition == "idle":
        ranges += [
            (f"idle{k}", *ranges[k % len(ranges)][1:]) for k in range(IRRELEVANT_COLUMN_COUNT)
        ]
    rng = np.random.default_rng(zlib.crc32(name.encode()))

    def draw_rows(fraction):
        x = {
            column: float(low) + fraction * (float(high) - float(low)) * rng.random(ROW_COUNT)
            for column, low, high in ranges
        }
        y = eval(law["formula"], {function: getattr(np, function) for function in FUNCTIONS}, x)
        return pd.DataFrame(x), pd.Series(y)

    x, y = draw_rows(TRAINING_RANGE_FRACTION)
    x_test, y_test = draw_rows(1.0)
    if condition == "noisy":
        y += NOISE * y.std() * rng.standard_normal(ROW_COUNT)
    return x, y, x_test, y_test


def compute_unexplained_variance(y, prediction):
    """Return the unexplained fraction of the variance, or 1 if it is larger or not finite."""
    y = np.asarray(y, float)
    fraction = np.mean(((y - np.asarray(prediction, float)) / y.std()) ** 2)
    return float(fraction) if fraction < 1 else 1.0


@cache
def load_srsd():
    """Laws over realistic ranges of many decades. Those at even positions are for tuning."""
    return _read_laws(Path(os.environ["EVORUN_DATA"]) / "laws" / "srsd.csv")


def generate_srsd_case(name):
    """X_train, y_train, X_test, y_test: clean rows at which the law is finite."""
    law = load_srsd()[name]
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    count, x = 40 * ROW_COUNT, {}
    for column, distribution, sign, *limits in map(str.split, law["ranges"].split(";")):
        low, high = map(float, limits)
        if distribution == "log":
            x[column] = np.exp(rng.uniform(np.log(low), np.log(high), count))
        else:
            values = rng.uniform(low, high, count)
            x[column] = values.round() if distribution == "int" else values
        if sign == "pos_neg":
            x[column] *= rng.choice((-1, 1), count)
    with np.errstate(all="ignore"):
        y = eval(law["formula"], {function: getattr(np, function) for function in FUNCTIONS}, x)
    x, y = pd.DataFrame(x)[np.isfinite(y)], pd.Series(y)[np.isfinite(y)]
    train, test = slice(ROW_COUNT), slice(ROW_COUNT, 2 * ROW_COUNT)
    return x.iloc[train], y.iloc[train], x.iloc[test], y.iloc[test]


def get_srsd_units(name):
    """Return the unit of each input and of the target `v0`, as Pint parses it."""
    units = {}
    for column, *exponents in map(str.split, load_srsd()[name]["units"].split(";")):
        pairs = zip(SRSD_BASE_UNITS, exponents, strict=True)
        units[column] = " * ".join(f"{u}**{p}" for u, p in pairs if float(p)) or "dimensionless"
    return units


def compute_relative_error(y, prediction):
    """Return the 95th percentile of the relative error, or 1 if it is larger or not finite."""
    y, prediction = np.asarray(y, float), np.asarray(prediction, float)
    with np.errstate(all="ignore"):
        errors = np.where(y == prediction, 0, np.abs(prediction / y - 1))
    return float(np.quantile(np.nan_to_num(errors, nan=1).clip(max=1), 0.95))
