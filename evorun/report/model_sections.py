"""The report's sections on a model's structure: a graph's members, or a tree's Pareto front."""

from dataclasses import replace
from typing import Any

import numpy as np

from evorun.export.diagrams import build_diagrams
from evorun.export.formula_outputs import get_formulas
from evorun.formatting import format_number
from evorun.models.base_model import Model
from evorun.models.ensemble import GraphPredictor
from evorun.models.ensemble_graph import Graph, compute_influence
from evorun.models.expression.formulas import FormulaFormatter
from evorun.report.charts import ORANGE, Axis, Trace, render_chart
from evorun.report.formula_sections import build_parameter_section
from evorun.report.rendering import Figure
from evorun.report.text_tables import Block, Cells, TextTable, format_percent, format_score
from evorun.tasks.run_metadata import RunMetadata

MAX_TERMINAL_ROWS = 7
MAX_TERMINAL_WIDTH = 46  # of a formula, so that the table fits 80 columns
SELECTION_NOTE = "Selection also uses the training rows by default, not only this validation error."
CRITERION_NOTE = "A lower criterion is more probable. A difference under 6 is not decisive."
MAX_SHOWN_CLASSES = 40  # in tree diagrams and the trust table


def build_model_sections(model: Model, metadata: RunMetadata) -> dict[str, Any]:
    """Return the variables of `engine.html` for a model that has a `table_model`."""
    diagrams = build_diagrams(model)
    assert model.table_model
    if predictor := model.table_model.graph_predictor:
        nodes = _build_node_cells(predictor, model.labels, metadata)
        trust = _build_trust_cells(predictor.graph, model.labels)
        return {"graph": {"diagram": diagrams[0], "nodes": nodes, "trust": trust}}
    formulas = get_formulas(model)
    return {
        "formula": {"lines": formulas.format_equations(), "legend": formulas.format_legend()},
        "parameters": build_parameter_section(formulas),
        "front": build_front_cells(formulas),
        "trees": diagrams[:MAX_SHOWN_CLASSES],
        "front_figures": plot_front(formulas),
    }


def build_front_cells(formulas: FormulaFormatter) -> Cells:
    """Return the first output's Pareto front of size and validation error."""
    predictor = formulas.predictor
    output = f" for {formulas.format_output_names()[0]}" if predictor.class_count else ""
    rows = [["size", f"validation {predictor.error_name}", f"formula{output}"]]
    if has_criterion := _has_criterion(formulas):
        rows[0][1:2] = ["left-out RMSE", "criterion"]
    for entry in predictor.fronts[0]:
        single = replace(formulas, predictor=predictor.with_front_trees([entry]))
        size = f"{entry.size} (chosen)" if entry.is_selected else str(entry.size)
        error = "" if entry.error is None else format_score(entry.error)
        criterion = [f"{entry.criterion:+z.1f}"] if has_criterion else []
        rows.append([size, error, *criterion, single.format_expression()])
    return rows


def _has_criterion(formulas: FormulaFormatter) -> bool:
    return formulas.predictor.fronts[0][0].criterion is not None


def describe_selection(formulas: FormulaFormatter) -> str:
    """Return a note on the front's table, or "" if it explains itself."""
    if not _has_criterion(formulas):
        return SELECTION_NOTE if _is_dominated(formulas) else ""
    if formulas.predictor.estimates[0].template is None:
        return CRITERION_NOTE
    return f"{CRITERION_NOTE} The model is the template, whatever its rank."


def build_terminal_front(formulas: FormulaFormatter) -> list[Block]:
    """Return a few truncated rows of the front, or nothing if it has a single formula."""
    fronts = formulas.predictor.fronts
    if len(fronts) != 1 or len(fronts[0]) < 2:
        return []
    header, *rows = build_front_cells(formulas)
    chosen = next(index for index, entry in enumerate(fronts[0]) if entry.is_selected)
    steps = np.linspace(0, len(rows) - 1, MAX_TERMINAL_ROWS - 1).round().astype(int).tolist()
    for row in rows:
        if len(row[-1]) > MAX_TERMINAL_WIDTH:
            row[-1] = row[-1][: MAX_TERMINAL_WIDTH - 3] + "..."
    best = min(range(len(rows)), key=lambda k: (fronts[0][k].criterion or 0.0, k != chosen))
    shown = sorted({chosen, best, *steps})
    table = TextTable([header, *(rows[index] for index in shown)], len(header))
    return [table, note] if (note := describe_selection(formulas)) else [table]


def _is_dominated(formulas: FormulaFormatter) -> bool:
    """Return True if a smaller tree than the chosen one has a lower validation error."""
    sizes, errors, is_chosen = _get_front_arrays(formulas)
    return bool(((sizes < sizes[is_chosen]) & (errors < errors[is_chosen])).any())


def _get_front_arrays(formulas: FormulaFormatter) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    entries = ((tree.size, tree.error, tree.is_selected) for tree in formulas.predictor.fronts[0])
    sizes, errors, is_chosen = zip(*entries, strict=True)
    return np.array(sizes), np.array(errors, float), np.array(is_chosen)


def plot_front(formulas: FormulaFormatter) -> list[Figure]:
    """Return one figure, or none without validation errors."""
    sizes, errors, is_chosen = _get_front_arrays(formulas)
    if not np.isfinite(errors).any():
        return []
    chosen = Trace("chosen", sizes[is_chosen], errors[is_chosen], ORANGE, "dots")
    axes = Axis("size (nodes)"), Axis(f"validation {formulas.predictor.error_name}")
    svg = render_chart([Trace("front", sizes, errors, style="dots"), chosen], *axes)
    qualifier = ", for the first class" if len(formulas.predictor.fronts) > 1 else ""
    caption = f"The best formula of each size{qualifier}, before its final tuning."
    if _has_criterion(formulas):
        caption = "The distinct forms, by the error of their linearized fits without each row."
    caption = f"{caption} {describe_selection(formulas)}".strip()
    return [Figure("Error against size", caption, svg)]


def format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}: {_format_setting(value)}" for name, value in settings.items())


def _format_setting(value: Any) -> str:
    match value:
        case float():
            return format_number(value, 3)
        case dict():
            return f"({format_settings(value)})"
        case list() | tuple():
            return f"[{', '.join(map(_format_setting, value))}]"
    return str(value)


def _build_node_cells(predictor: GraphPredictor, labels: list[str], metadata: RunMetadata) -> Cells:
    metric, test_metric = metadata.spec["metric"], "accuracy" if labels else "rmse"
    influences = compute_influence(predictor.graph)
    cells = [["node", "influence", f"validation {metric}", f"test {test_metric}", "settings"]]
    for index, member in enumerate(predictor.members):
        row = [f"{index + 1}. {member.model}", format_percent(influences[index])]
        row.append(format_score(member.validation, metric))
        row.append(format_score(metadata.node_scores[index], test_metric))
        cells.append([*row, format_settings(member.settings)])
    return cells


def _build_trust_cells(graph: Graph, labels: list[str]) -> Cells:
    """Return a row per edge, or no table for a graph of one node."""
    rows = []
    for node in graph:
        sources = ["self", *(str(graph[index].member + 1) for index in node.predecessors)]
        for source, trust in zip(sources, node.trust, strict=False):
            values = (f"{value:z.2f}" for value in trust[:MAX_SHOWN_CLASSES])
            rows.append([f"{source} → {node.member + 1}", *values])
    return [["edge", *(labels[:MAX_SHOWN_CLASSES] or ["trust"])], *rows] if rows else []
