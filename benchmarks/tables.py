"""Measure EDGE on the tables, and store its scores.

Usage: python tables.py [PART | SET | SPLIT ...]. All parts take about an hour on two cores.
"""

import sys
import time
import warnings
from statistics import geometric_mean
from typing import NamedTuple

import pages
from suites import (
    CLASS_TABLES,
    LARGE_TABLES,
    NUMBER_TABLES,
    SPARSE_TABLES,
    STACKED_TABLES,
    TUNING_TABLES,
    score_model,
    split_table,
    store_scores,
)

import evorun
from evorun.report.text_tables import format_markdown_table


class Part(NamedTuple):
    names: list[str]
    seconds: float
    split_count: int
    feature_search: bool = True


TABLES = CLASS_TABLES + NUMBER_TABLES
PARTS = {
    "15s": Part(TABLES, 15, 2),
    "6s": Part(LARGE_TABLES, 6, 2),
    "plain": Part(TABLES, 15, 1, feature_search=False),
    "60s": Part(LARGE_TABLES, 60, 1),
}
# They have no budget, so they ran beside other work.
UNTIMED = ("sparse_linear", "lightgbm", "bagged_lightgbm")
LABELS = {
    "autogluon": "AutoGluon, 60 s",
    "autogluon_stacked": "AutoGluon, stacked, 240 s",
    "edge_6s": "evorun, 6 s",
    "edge_15s": "evorun, 15 s",
    "edge_60s": "evorun, 60 s",
    "edge_plain": "no evolved features, 15 s",
    "evorun_0_2": "evorun 0.2.0, 15 s",
    "evorun_0_1": "evorun 0.1.0, 15 s",
    "flaml": "FLAML, 30 s",
    "tpot": "TPOT, 30 s",
    "sparse_linear": "sparse linear",
    "lightgbm": "LightGBM",
    "bagged_lightgbm": "bagged LightGBM",
}


def measure_table(name, seed, seconds, **options):
    x, y, x_test, y_test = split_table(name, seed)
    estimator = evorun.EDGEClassifier if name in CLASS_TABLES else evorun.EDGERegressor
    model = estimator(time_budget=seconds, n_jobs=2, random_state=seed, options=options)
    start_time = time.perf_counter()
    model.fit(x, y)
    seconds = round(time.perf_counter() - start_time, 1)
    return score_model(model, name, x_test, y_test) | {"seconds": seconds}


def get_metric(name):
    return "log_loss" if name in CLASS_TABLES else "mse"


def compute_table_ratios(tool, reference, names):
    return pages.compute_ratios(tool, reference, {name: get_metric(name) for name in names})


def format_comparison(names, reference, tools):
    """Each tool's error over the reference's."""
    columns = [compute_table_ratios(tool, reference, names) for tool in tools]
    rows = [["table", LABELS[reference], *map(LABELS.get, tools)]]
    for name in [name for name in names if any(name in column for column in columns)]:
        reference_error = geometric_mean(
            pages.read_split_scores(reference, name, get_metric(name)).values()
        )
        cells = [f"{column[name]:.3f}" if name in column else "" for column in columns]
        mark = " (tuning)" if name in TUNING_TABLES else ""
        rows.append([name + mark, f"{reference_error:.4g}", *cells])
    rows += [
        [label, "", *cells] for label, *cells in pages.build_summary_rows(columns, TUNING_TABLES)
    ]
    return format_markdown_table(rows)


def build_sections():
    budgets = ["edge_6s", "edge_15s", "edge_60s"]
    earlier = ["edge_15s", "edge_plain", "evorun_0_1", "bagged_lightgbm"]
    return {
        "classes": format_comparison(CLASS_TABLES, "autogluon", ["edge_15s", "flaml", "tpot"]),
        "numbers": format_comparison(NUMBER_TABLES, "autogluon", ["edge_15s"]),
        "budgets": format_comparison(LARGE_TABLES, "autogluon", budgets),
        "sparse": format_comparison(SPARSE_TABLES, "sparse_linear", ["edge_15s", "lightgbm"]),
        "releases": format_comparison(TABLES, "evorun_0_2", earlier),
        "stacking": format_comparison(STACKED_TABLES, "autogluon_stacked", budgets[1:]),
        "table versions": pages.format_versions(LABELS, UNTIMED),
    }


def main(words):
    if unknown := set(words) - {*PARTS, *TABLES, "0", "1"}:
        sys.exit(f"no part, table or split is called {min(unknown)!r}")

    def select_items(items):
        """Return the `items` that `words` name, or all if they name none."""
        return [item for item in items if str(item) in words] or list(items)

    for label in select_items(PARTS):
        part = PARTS[label]
        for seed in (seed for seed in select_items([0, 1]) if seed < part.split_count):
            for name in (name for name in select_items(TABLES) if name in part.names):
                scores = measure_table(name, seed, part.seconds, feature_search=part.feature_search)
                store_scores(f"edge_{label}", evorun.__version__, f"{name}/{seed}", scores)
                print(label, f"{name}/{seed}", scores, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:])
