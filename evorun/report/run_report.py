"""`report.html`, `metrics.md` and the SVG files of a finished run."""

from typing import Any

from evorun.models.base_model import Model
from evorun.models.table_model import TableModel
from evorun.report.classification_sections import build_class_sections
from evorun.report.curve_charts import plot_curves
from evorun.report.forecast_report import build_forecast_sections
from evorun.report.insight_sections import InsightSections
from evorun.report.leaderboard_section import build_leaderboard_section
from evorun.report.model_sections import build_model_sections
from evorun.report.provenance_section import build_provenance_cells
from evorun.report.regression_charts import plot_coverage, plot_predictions, plot_residuals
from evorun.report.rendering import Figure, render_template
from evorun.report.report_opening import compose_opening
from evorun.report.run_summary import RunSummary, describe_missed_bound
from evorun.report.search_section import build_search_section
from evorun.report.text_tables import build_score_cells, to_markdown
from evorun.storage.model_io import load_without_estimators
from evorun.storage.run_directory import RunDirectory
from evorun.tasks.run_metadata import RunMetadata

MODEL_DESCRIPTIONS = {
    "edge": "the evolved graph of models",
    "tree": "the evolved formula",
    "best_model": "the best single model of the search",
    "majority": "the majority-class baseline",
    "mean": "the best constant",
    "persistence": "the last observed value",
    "seasonal_naive": "the value one season earlier",
    "smoothing": "exponential smoothing",
    "linear": "a linear model",
    "gmdh": "a GMDH network of quadratic polynomials",
}
METRIC_DEFINITIONS = {
    "metric": "definition",
    "accuracy": "Fraction of correct predictions",
    "recall": "True positives / actual positives",
    "precision": "True positives / predicted positives",
    "f1": "Harmonic mean of precision and recall",
    "balanced_accuracy": "Mean recall over the classes",
    "log_loss": "Cross-entropy; lower is better",
    "roc_auc": "Area under the ROC curve; 0.5 is chance",
    "average_precision": "Area under the precision-recall curve",
    "brier": "Mean squared error of the probabilities",
    "positive_recall": "Recall of the positive class",
    "cost": "Mean cost per row, by the spec's costs",
    "off_by_1": "Fraction of predictions within one class",
    "mse": "Mean squared error",
    "rmse": "Root mean squared error",
    "mae": "Mean absolute error",
    "r2": "Fraction of the variance explained",
    "rmsle": "Root mean squared logarithmic error",
    "mape": "Mean absolute percentage error",
    "poisson": "Poisson deviance; lower is better",
    "tweedie": "Tweedie deviance; lower is better",
    "gamma": "Gamma deviance; lower is better",
    "pinball": "Quantile loss; lower is better",
    "mase": "Mean absolute scaled error",
    "coverage": "Fraction of values inside their interval",
    "interval_score": "Interval width plus a penalty for values outside",
    "gain_best": "Gain over the best node: accuracy points, or % of rmse",
    "gain_worst": "Gain over the worst node",
}
MAX_PROBABILITIES = 2_000_000  # to read, which keeps rendering to about a second


def write_report(directory: RunDirectory) -> None:
    summary = RunSummary.from_directory(directory)
    metadata = summary.metadata
    build_sections: Any = build_forecast_sections if metadata.backtest else _build_table_sections
    header, *rows = build_score_cells(summary.metrics)
    page = render_template(
        "forecast.html" if metadata.backtest else "table.html",
        summary=summary,
        metadata=metadata,
        opening=compose_opening(summary),
        missed_bounds=map(describe_missed_bound, metadata.missed),
        scores=[[*row, METRIC_DEFINITIONS.get(row[0], "")] for row in (header, *rows)],
        models={name: MODEL_DESCRIPTIONS[name] for name in header[1:]},
        search=build_search_section(directory, metadata),
        leaderboard=build_leaderboard_section(directory, metadata),
        provenance=build_provenance_cells(metadata),
        spec=directory.read_text("spec.yaml"),
        **build_sections(directory, metadata, load_without_estimators(directory.path)),
    )
    directory.write_file("metrics.md", to_markdown(summary.build_blocks()))
    directory.write_file("report.html", page)


def _build_table_sections(
    directory: RunDirectory, metadata: RunMetadata, model: Model
) -> dict[str, Any]:
    target, labels = model.target_name, model.labels
    stride = max(1, -(-metadata.test_row_count * len(labels) // MAX_PROBABILITIES))
    test = directory.read_table(
        "predictions.csv",
        nrows=metadata.test_row_count // stride,  # of the first repeat
        skiprows=(lambda line: line % stride) if stride > 1 else None,
        dtype=dict.fromkeys(["series", "actual", "prediction"] if labels else ["series"], "str"),
    )
    sections = InsightSections(
        metadata, target, bool(labels), metadata.spec.get("data.exposure")
    ).build_variables()
    sections |= build_model_sections(model, metadata)
    sections |= {"target": target, "sample_size": len(test) if stride > 1 else None}
    if labels:
        return sections | {"classes": build_class_sections(test, labels, metadata.decision)}
    if isinstance(model, TableModel) and (directory.path / "points.csv").exists():
        prefix = "data.units."
        units = {
            k.removeprefix(prefix): v for k, v in metadata.spec.items() if k.startswith(prefix)
        }
        sections["curves"] = plot_curves(model, directory.read_table("points.csv"), units)
    test_svg, train_svg = (
        plot_predictions(rows, target, is_series=model.needs_history)
        for rows in (test, directory.read_table("training.csv", dtype={"series": "str"}))
    )
    directory.write_file("test.svg", test_svg)
    directory.write_file("train.svg", train_svg)
    figures = [Figure("Test rows", svg=test_svg), plot_residuals(test, target)]
    figures += plot_coverage(test, target, metadata.spec["level"])
    return sections | {"errors": [*figures, Figure("Training rows", svg=train_svg)]}
