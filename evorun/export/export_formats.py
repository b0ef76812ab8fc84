"""The registry of export formats. It is quick to import, since the CLI lists them."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from evorun.errors import InputError
from evorun.formatting import suggest_option
lazy from evorun.models.base_model import Model
lazy from evorun.models.series_model import SeriesModel
lazy from evorun.storage.model_io import load, load_without_estimators


class ExportFormat(NamedTuple):
    module: str  # in this package; defines `convert_model(model: Model) -> str | bytes`
    suffixes: tuple[str, ...]  # allowed for the output file
    dialects: tuple[str, ...] = ()  # if any, `convert_model` also takes one; the first by default


SQL_DIALECTS = ("postgresql", "sqlite", "duckdb")
EXPORT_FORMATS = {
    "python": ExportFormat("python_export", (".py",)),
    "latex": ExportFormat("latex_export", (".tex",)),
    "dot": ExportFormat("dot_export", (".dot", ".gv")),
    "sympy": ExportFormat("sympy_export", (".txt", ".py")),
    "excel": ExportFormat("excel_export", (".txt",)),
    "sql": ExportFormat("sql_export", (".sql",), SQL_DIALECTS),
    "onnx": ExportFormat("onnx_export", (".onnx",)),
}


def export_run(
    run: Path, format_name: str, max_size: int | None = None, dialect: str | None = None
) -> Any:
    """Export the model in `run`, or the largest tree of its front with at most `max_size` nodes."""
    model = load_without_estimators(run)  # a diagram needs no `allow` for external estimators
    if model.table_model and model.table_model.has_formula:
        model = load(run)  # also verifies the saved probe
    content = export_model(model, format_name, size=max_size, dialect=dialect)
    if format_name == "onnx":
        load(run)  # verifies a graph's probe, now that it is known to have no external estimator
    return content


def export_model(
    model: Model, to: str, *, size: int | None = None, dialect: str | None = None
) -> Any:
    """Return what `evorun export` writes for `model`: bytes for `onnx`, and otherwise a string."""
    if to not in EXPORT_FORMATS:
        message = f"to={to!r} is not a format. {suggest_option(to, EXPORT_FORMATS)}"
        raise InputError(message, code="unknown_format")
    module, _, dialects = EXPORT_FORMATS[to]
    if dialect is not None and not dialects:
        raise InputError(f"--dialect does not apply to --to {to}", code="unused_key")
    if dialect is not None and dialect not in dialects:
        message = f"dialect={dialect!r} is not supported. {suggest_option(dialect, dialects)}"
        raise InputError(message, code="unknown_dialect")
    options = [dialect or dialects[0]] if dialects else []
    model = model if size is None else _select_tree(model, size)
    return import_module(f"evorun.export.{module}").convert_model(model, *options)


def _select_tree(model: Model, max_size: int) -> Model:
    if not (table_model := model.table_model):
        raise InputError("--size requires a front, and a forecast has none", code="no_front")
    predictor = table_model.get_tree().with_max_size(max_size)
    if predictor.trees != table_model.get_tree().trees:  # intervals hold for the selected tree only
        table_model = replace(table_model, predictor=predictor, intervals=None)
    return model.with_table_model(table_model) if isinstance(model, SeriesModel) else table_model
