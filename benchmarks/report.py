"""Rewrite the tables of the benchmark pages, and the README's headline, from the stored scores."""

from statistics import median

import demand
import forecast_suites
import forecasts
import formulas
import limits
import pages
import shapes
import tables
import variation
from suites import CLASS_TABLES, FORMULA_TUNING_TABLES, LARGE_TABLES, NUMBER_TABLES, TUNING_TABLES

from evorun.report.text_tables import format_markdown_table


def format_headline():
    """Return the README's table, from the data sets on which no default was tuned."""

    def compute_table_ratios(tool, names):
        return pages.exclude_tuning_sets(
            tables.compute_table_ratios(tool, "autogluon", names), TUNING_TABLES
        )

    def compute_series_ratios(tool, names):
        return pages.exclude_tuning_sets(
            forecasts.compute_forecast_ratios(tool, names), forecast_suites.TUNING
        )

    formula_ratios = pages.exclude_tuning_sets(
        formulas.compute_formula_ratios(), FORMULA_TUNING_TABLES
    )
    autogluon = "AutoGluon, 60 s"
    lines = [
        (
            "Classes (log loss)",
            "EDGE, 15 s",
            autogluon,
            compute_table_ratios("edge_15s", CLASS_TABLES),
        ),
        ("Numbers (MSE)", "EDGE, 15 s", autogluon, compute_table_ratios("edge_15s", NUMBER_TABLES)),
        ("Over 4,000 rows", "EDGE, 6 s", autogluon, compute_table_ratios("edge_6s", LARGE_TABLES)),
        ("Formulas (MSE)", "Tree, 2.5 s", "Operon, 10 s", formula_ratios),
        (
            "Panels (MASE)",
            "EDGE, 15 s",
            "Chronos-2",
            compute_series_ratios("panels", forecast_suites.PANELS),
        ),
        (
            "Series (MASE)",
            "EDGE, 3 s",
            "Chronos-2",
            compute_series_ratios("singles", forecast_suites.SINGLES),
        ),
    ]
    rows = [["Task", "evorun", "Peer", "Median", "Wins, ties, losses"]]
    for *labels, set_ratios in lines:
        counts = pages.format_wins_ties_losses(set_ratios)
        rows.append([*labels, f"{median(set_ratios.values()):.2f}", counts])
    return format_markdown_table(rows, 3)


if __name__ == "__main__":
    for script in (tables, variation, formulas, limits, shapes):
        pages.rewrite_sections("docs/benchmarks.md", script.build_sections())
    pages.rewrite_sections("docs/forecast-benchmarks.md", forecasts.build_sections())
    pages.rewrite_sections("docs/forecast-benchmarks.md", demand.build_sections())
    pages.rewrite_sections("README.md", {"headline": format_headline()})
