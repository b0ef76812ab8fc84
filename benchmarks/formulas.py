"""Measure neural trees on every law and table, and store their scores. It takes five minutes."""

import time
import warnings
from statistics import geometric_mean, mean, median

import laws
import pages
from suites import (
    FORMULA_TABLES,
    FORMULA_TUNING_TABLES,
    compute_mse,
    read_scores,
    split_table,
    store_scores,
)

import evorun
from evorun.models.expression.expression_tree import POWER
from evorun.report.text_tables import format_markdown_table
from evorun.runtime.search_context import SearchContext
from evorun.search.trees.tree_search import load_kernels

SECONDS = 2.5
SPLITS = 2
LABELS = {"evorun_trees": "evorun, 2.5 s", "operon": "Operon, 10 s"}


def fit_tree(x, y, seed, **arguments):
    arguments = {"time_budget": SECONDS, "n_jobs": 2} | arguments
    start_time = time.perf_counter()
    model = evorun.NeuralTreeRegressor(random_state=seed, **arguments).fit(x, y)
    formula = model.formula().partition(" = ")[2]
    return model, {"seconds": round(time.perf_counter() - start_time, 2), "formula": formula}


def count_constants(tree):
    """Count the fitted constants: neither a coefficient of 1 nor an exponent in halves."""
    count = 0
    for unit in tree.list_nodes():
        count += abs(unit.bias) not in (0, 1)
        for child in unit.children:
            count += child.weight % 0.5 != 0 if unit.kind == POWER else abs(child.weight) != 1
    return count


def measure_law(case, seed=0, **arguments):
    x, y, x_test, y_test = laws.generate_case(case)
    model, scores = fit_tree(x, y, seed, **arguments)
    return {
        "unexplained": laws.compute_unexplained_variance(y_test, model.predict(x_test))
    } | scores


def measure_table(name, seed, **arguments):
    x, y, x_test, y_test = split_table(name, seed)
    model, scores = fit_tree(x, y, seed, **arguments)
    weights = count_constants(model.model_.get_tree().roots[0])
    return {"mse": compute_mse(y_test, model.predict(x_test)), "weights": weights} | scores


def compute_formula_ratios():
    return pages.compute_ratios("evorun_trees", "operon", dict.fromkeys(FORMULA_TABLES, "mse"))


def build_table_rows():
    set_ratios = compute_formula_ratios()
    rows = [["table", "Operon, 10 s", "evorun, 2.5 s", "free weights", "Operon's", "characters"]]
    for name, ratio in set_ratios.items():
        operon_mse = geometric_mean(pages.read_split_scores("operon", name, "mse").values())
        weights = [mean(pages.read_split_scores(tool, name, "weights").values()) for tool in LABELS]
        length = mean(map(len, pages.read_split_scores("evorun_trees", name, "formula").values()))
        sizes = [f"{size:.0f}" for size in (*weights, length)]
        mark = " (tuning)" if name in FORMULA_TUNING_TABLES else ""
        rows.append([name + mark, f"{operon_mse:.4g}", f"{ratio:.3f}", *sizes])
    return rows + [
        [label, "", cell, "", "", ""]
        for label, cell in pages.build_summary_rows([set_ratios], FORMULA_TUNING_TABLES)
    ]


def list_recovered(tool, names, condition):
    scores = [read_scores(tool).get(f"{name}/{condition}/0") for name in names]
    return [
        row
        for row in scores
        if row and row["unexplained"] < laws.MAX_UNEXPLAINED_VARIANCE[condition]
    ]


def build_law_rows():
    suites = laws.load_suites()
    suites["**Feynman, all**"] = [*suites["tuning"], *suites["confirmation"]]
    head = ["laws", "count", *laws.MAX_UNEXPLAINED_VARIANCE, "Operon, clean", "Operon, noisy"]
    rows = [[*head, "median characters", "with an idle column"]]
    for label, names in suites.items():
        recovered_by_condition = {
            kind: list_recovered("evorun_laws", names, kind)
            for kind in laws.MAX_UNEXPLAINED_VARIANCE
        }
        cells = [f"{len(records) / len(names):.0%}" for records in recovered_by_condition.values()]
        for kind in ("clean", "noisy"):
            was_run = all(f"{name}/{kind}/0" in read_scores("operon_laws") for name in names)
            fraction = len(list_recovered("operon_laws", names, kind)) / len(names)
            cells.append(f"{fraction:.0%}" if was_run else "")
        length = median(
            len(row["formula"])
            for row in recovered_by_condition["clean"] + recovered_by_condition["noisy"]
        )
        idle = sum("idle" in row["formula"] for row in recovered_by_condition["idle"])
        rows.append([label, str(len(names)), *cells, f"{length:.0f}", str(idle)])
    return rows


def build_sections():
    return {
        "laws": format_markdown_table(build_law_rows()),
        "trees": format_markdown_table(build_table_rows()),
        "versions": pages.format_versions(LABELS),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    load_kernels("auto", SearchContext())
    measure_table("ozone", 0, generations=1)  # so that no fit is timed with the imports
    for name in FORMULA_TABLES:
        for seed in range(SPLITS):
            store_scores(
                "evorun_trees", evorun.__version__, f"{name}/{seed}", measure_table(name, seed)
            )
    for suite in laws.load_suites().values():
        for case in (
            f"{name}/{condition}" for name in suite for condition in laws.MAX_UNEXPLAINED_VARIANCE
        ):
            store_scores(
                "evorun_laws", evorun.__version__, f"{case}/0", scores := measure_law(case)
            )
            print(case, f"{scores['unexplained']:.1e}", scores["formula"][:80], flush=True)
