"""Measure what cycles and the swapping of motifs add to EDGE, under both presets.

Usage: python variation.py [SET ...]. The arms of a split share one fitted pool and one seed, and
no arm has a budget, so the scores do not depend on the machine's speed.
"""

import os
import sys
import tempfile
import warnings
from functools import partial
from itertools import product
from unittest import mock

import pages
from suites import CLASS_TABLES, TUNING_TABLES, read_scores, score_model, split_table, store_scores

import evorun
from evorun.api import base_estimator
from evorun.report.text_tables import format_markdown_table
from evorun.storage.fit_cache import FitCache

TABLES = "australian pima credit_data attrition qsar_aquatic_toxicity wankara baseball mortgage"
TABLES = TABLES.split()
SPLITS = 2
PRESETS = ("auto", "paper")
KEYS = {"cycles": 2, "motifs": True}
ARMS = {"plain": {}} | {key: {key: value} for key, value in KEYS.items()}


def get_metric(name, preset):
    """What the preset optimises."""
    if name not in CLASS_TABLES:
        return "mse"
    return "log_loss" if preset == "auto" else "error"


def measure_table(name, seed, preset, options):
    x, y, x_test, y_test = split_table(name, seed)
    estimator = evorun.EDGEClassifier if name in CLASS_TABLES else evorun.EDGERegressor
    keys = {"cycles": 0, "motifs": False} | options
    model = estimator(preset, n_jobs=1, random_state=seed, options=keys).fit(x, y)
    graph = model.model_.predictor.graph
    shape = {"nodes": len(graph), "cyclic": any(node.unroll_count for node in graph)}
    return score_model(model, name, x_test, y_test) | shape


def build_sections():
    columns, cyclic = {}, []
    for preset in PRESETS:
        fields = {name: get_metric(name, preset) for name in TABLES}
        for key in KEYS:
            tool = f"variation_{preset}_{key}"
            columns[f"`{preset}`, {key}"] = pages.compute_ratios(
                tool, f"variation_{preset}_plain", fields
            )
            winners = read_scores(tool).values()
            cyclic.append(f"{sum(row['cyclic'] for row in winners)} of {len(winners)}")
    rows = [["table", *columns]]
    for name in TABLES:
        mark = " (tuning)" if name in TUNING_TABLES else ""
        rows.append([name + mark, *(f"{column[name]:.3f}" for column in columns.values())])
    rows += pages.build_summary_rows(list(columns.values()), TUNING_TABLES)
    return {"variation": format_markdown_table([*rows, ["**winners with a cycle**", *cyclic]])}


def main(names):
    for seed, name, preset, arm in product(range(SPLITS), names, PRESETS, ARMS):
        scores = measure_table(name, seed, preset, ARMS[arm])
        store_scores(f"variation_{preset}_{arm}", evorun.__version__, f"{name}/{seed}", scores)
        print(name, seed, preset, arm, scores, flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["EVORUN_CACHE"] = directory
        # An estimator keeps no cache of its own.
        with mock.patch.object(
            base_estimator, "SearchContext", partial(base_estimator.SearchContext, cache=FitCache())
        ):
            main(sys.argv[1:] or TABLES)
