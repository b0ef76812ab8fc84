"""Time `predict(reasons=3)`, and compare its first reason with that of converged Shapley values.

Usage: python reasons.py [SET ...]. The reference treats the whole graph as one function, on the
same background, with `REFERENCE_PAIRS` antithetic permutations. It takes minutes for each table.
"""

import sys
import time
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from suites import CLASS_TABLES, split_table, store_scores

import evorun
from evorun.data.schema.column_formats import parse_frame
from evorun.data.schema.diagnostics import Diagnostics

TABLES = ["deliveries", "attrition", "puma32h", "coupon"]  # each has 25 to 32 columns
TIMED_ROWS = 10_000
COMPARED_ROWS = 100
REFERENCE_PAIRS = 64


def compute_reference_values(model, rows, pair_count=REFERENCE_PAIRS):
    explainer = model.explainer
    names = [column.name for column in explainer.columns]
    x = model.schema.encode(parse_frame(rows, model.schema.formats, Diagnostics()))
    outputs = explainer.get_output_indices(model.build_prediction(model.predictor.predict(x)))
    game = replace(explainer.create_game(model.background, names), min_pair_count=pair_count)
    return pd.DataFrame(game.compute_values(x, outputs), rows.index, names)


def time_reasons(model, x):
    rows = x.sample(TIMED_ROWS, replace=len(x) < TIMED_ROWS, random_state=0, ignore_index=True)
    start_time = time.perf_counter()
    model.predict(rows, reasons=3)
    return round(time.perf_counter() - start_time, 1)


def measure_agreement(model, x_test):
    rows = x_test[:COMPARED_ROWS]
    expected = compute_reference_values(model, rows).abs().idxmax(axis=1)
    return float(np.mean(model.predict(rows, reasons=1).reason_1 == expected))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or TABLES:
        x, y, x_test, _ = split_table(name)
        estimator = evorun.EDGEClassifier if name in CLASS_TABLES else evorun.EDGERegressor
        model = estimator(time_budget=15, n_jobs=2, random_state=0).fit(x, y).model_
        scores = {"seconds": time_reasons(model, x), "agreement": measure_agreement(model, x_test)}
        store_scores("evorun_reasons", evorun.__version__, name, scores)
        print(name, scores, flush=True)
