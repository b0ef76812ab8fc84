"""The commands that use a saved model, from `predict` to `export` and `serve`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option
lazy import pandas as pd

from evorun.cli import options
from evorun.cli.terminal import RowProgress, print_blocks, print_message, print_notices
from evorun.errors import InputError
from evorun.export.export_formats import EXPORT_FORMATS, SQL_DIALECTS, export_run
lazy from evorun.data.readers.header_layout import clean_name
lazy from evorun.data.readers.table_reader import WORKBOOK_SUFFIXES, TableReader
lazy from evorun.data.schema.column_formats import require_column
lazy from evorun.data.schema.diagnostics import Diagnostics
lazy from evorun.experiment.model_evaluation import evaluate_model
lazy from evorun.experiment.scored_rows import SavedModel
lazy from evorun.models.base_model import Model, check_explanation_arguments
lazy from evorun.models.forecast_options import ForecastOptions
lazy from evorun.report.evaluation_report import build_evaluation_blocks, render_evaluation_page
lazy from evorun.report.forecast_report import render_forecast_page
lazy from evorun.serving.server import serve_model
lazy from evorun.storage.command_output import HTML_SUFFIXES, CommandOutput
lazy from evorun.storage.model_io import load

NO_INTERVAL_NOTICE = (
    "There were too few validation rows for an interval at this level, so `lower` and `upper` "
    "are empty."
)

StepsOption = Annotated[int | None, Option(help="Steps ahead. Default: the spec's.")]
HistoryOption = Annotated[
    Path | None, Option(help="Newer rows, which extend the stored history, or a whole history.")
]
FutureOption = Annotated[
    Path | None, Option(help="The known-ahead columns for those steps, and any new series.")
]


class InputReader:
    """Reads files of new rows with the header settings of a model's training file."""

    def __init__(self, model: Model, encoding: str | None, diagnostics: Diagnostics) -> None:
        self.model = model
        self.encoding = encoding
        self.diagnostics = diagnostics

    def open_file(
        self, path: Path, sheet: str | None = None, *, is_labeled: bool = False
    ) -> TableReader:
        if sheet is not None and path.suffix.lower() not in WORKBOOK_SUFFIXES:
            raise InputError(f"--sheet is for workbooks, and {path} is not one", code="unused_key")
        return TableReader(
            path,
            sheet,
            self.diagnostics.notes,
            trained=self.model.file_header,
            target=self.model.target_name,
            is_labeled=is_labeled,
            encoding=self.encoding,
        )

    def read_optional(self, path: Path | None) -> pd.DataFrame | None:
        return path and self.open_file(path, is_labeled=True).read_frame()

    def iter_chunks(
        self, path: Path, sheet: str | None, *, is_labeled: bool = False
    ) -> Iterable[pd.DataFrame]:
        """Return chunks of rows, or the whole file if the model needs each row's history."""
        reader = self.open_file(path, sheet, is_labeled=is_labeled)
        return [reader.read_frame()] if self.model.needs_history else reader.iter_chunks()


def predict_file(
    run: options.RunArgument,
    file: options.RowsArgument,
    output: options.OutputOption = None,
    keep: options.KeepOption = None,
    level: options.LevelOption = None,
    reasons: Annotated[
        int | None, Option(metavar="N", help="Also name each row's N largest contributions.")
    ] = None,
    sheet: options.SheetOption = None,
    encoding: options.EncodingOption = None,
    date_format: options.DateFormatOption = None,
    decimal: options.DecimalOption = None,
    allow: options.AllowOption = None,
) -> None:
    """Predict each row of a file, in order."""
    destination = CommandOutput.prepare_table(output, [run, file])
    model = load(run, allow or []).with_formats(date_format, decimal)
    if level is not None and model.labels:
        raise InputError("--level does not apply to a classifier", code="unused_key")
    diagnostics = Diagnostics()

    def iter_tables() -> Iterator[pd.DataFrame]:
        for rows in InputReader(model, encoding, diagnostics).iter_chunks(file, sheet):
            kept = _select_columns(rows, keep or [])
            table = model.predict_cells(rows, diagnostics, level).to_frame(model.labels)
            _report_missing_intervals(table, diagnostics)
            table = table.set_axis(rows.index)
            if reasons is not None:
                explained = pd.concat(model.iter_reasons(rows, Diagnostics(), reasons))
                table = pd.concat([table, explained.drop(columns="prediction")], axis=1)
            yield _prepend_kept_columns(kept, table)

    try:
        destination.write_table(iter_tables())
    except InputError:
        print_notices(diagnostics.notes)  # a row of totals or units may be the cause
        raise
    print_notices(diagnostics.format_notices())


def explain_file(
    run: options.RunArgument,
    file: Annotated[
        Path | None,
        Argument(help="A file of rows, or - for standard input. Without it, the next forecast."),
    ] = None,
    steps: StepsOption = None,
    history: HistoryOption = None,
    future: FutureOption = None,
    output: options.OutputOption = None,
    keep: options.KeepOption = None,
    words: Annotated[
        bool, Option("--words", help="Also list the most influential words of each text.")
    ] = False,
    background: Annotated[
        Path | None, Option(help="The background rows. Default: a sample of the training rows.")
    ] = None,
    sheet: options.SheetOption = None,
    encoding: options.EncodingOption = None,
    date_format: options.DateFormatOption = None,
    decimal: options.DecimalOption = None,
    allow: options.AllowOption = None,
) -> None:
    """Split each row's prediction into a base and each column's contribution.

    For a forecaster, into its level, trend, seasons, holidays and columns.
    """
    check_explanation_arguments(file is not None, steps, history, future)
    destination = CommandOutput.prepare_table(output, [run, file, background, history, future])
    model = load(run, allow or []).with_formats(date_format, decimal)
    diagnostics = Diagnostics()
    reader = InputReader(model, encoding, diagnostics)
    if background:
        model = model.with_background(reader.open_file(background).read_frame(), diagnostics)
    if file is None:
        if keep or words:
            raise InputError("--keep and --words require a file of rows", code="unused_key")
        frames = reader.read_optional(history), reader.read_optional(future)
        destination.write_table([model.explain_forecast_cells(steps, *frames, diagnostics)])
        print_notices(diagnostics.format_notices())
        return

    def iter_tables(progress: RowProgress) -> Iterator[pd.DataFrame]:
        for rows in reader.iter_chunks(file, sheet):
            kept = _select_columns(rows, keep or [])
            progress.row_count += len(rows)
            for table in model.explain_cells(rows, diagnostics, words=words):
                yield _prepend_kept_columns(kept.loc[table.index], table)
                progress.add_rows(len(table))

    with RowProgress() as progress:
        destination.write_table(iter_tables(progress))
    print_notices(diagnostics.format_notices())


def evaluate_file(
    run: options.RunArgument,
    file: options.RowsArgument,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Also score each segment of this column.")
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="OTHER_RUN", help="Also compare with this run, row by row.")
    ] = None,
    issued: Annotated[
        Path | None, Option(metavar="FILE", help="Score this earlier output of `forecast`.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PAGE.html", help="Also write a page.")
    ] = None,
    sheet: options.SheetOption = None,
    encoding: options.EncodingOption = None,
    date_format: options.DateFormatOption = None,
    decimal: options.DecimalOption = None,
    allow: options.AllowOption = None,
) -> None:
    """Score a model on new rows beside its test scores, and list the columns that have drifted."""
    page = output and CommandOutput.prepare_text(
        output, HTML_SUFFIXES, [run, file, against, issued]
    )
    model = load(run, allow or []).with_formats(date_format, decimal)
    other = None
    if against:
        other_model = load(against, allow or []).with_formats(date_format, decimal)
        other = SavedModel.from_path(other_model, against)
    reader = InputReader(model, encoding, Diagnostics())
    chunks = reader.iter_chunks(file, sheet, is_labeled=model.needs_history)
    saved = SavedModel.from_path(model, run)
    if issued:
        saved = saved.with_issued(TableReader(issued, None, reader.diagnostics.notes).read_frame())
    result = evaluate_model(saved, chunks, reader.diagnostics, by=by, against=other)
    if page:
        page.write_text(render_evaluation_page(result))
    if not page or page.path:
        print_blocks(build_evaluation_blocks(result))
    print_notices(result.notes)


def forecast_series(
    run: options.RunArgument,
    steps: StepsOption = None,
    history: HistoryOption = None,
    future: FutureOption = None,
    level: options.LevelOption = None,
    quantiles: Annotated[
        str | None, Option(metavar="0.5,0.95", help="Add these quantiles, as `q0.5` and so on.")
    ] = None,
    is_sum: Annotated[
        bool, Option("--sum", help="Give one row for each series, of the total over the steps.")
    ] = False,
    paths: Annotated[
        int | None, Option(metavar="N", help="Add N sample paths, as `path1` and so on.")
    ] = None,
    plot: Annotated[
        Path | None,
        Option(metavar="FILE.html", help="Also plot the history, forecast and components."),
    ] = None,
    output: options.OutputOption = None,
    encoding: options.EncodingOption = None,
    date_format: options.DateFormatOption = None,
    decimal: options.DecimalOption = None,
    allow: options.AllowOption = None,
) -> None:
    """Forecast the next values of each series."""
    destination = CommandOutput.prepare_table(output, [run, history, future])
    page = plot and CommandOutput.prepare_text(plot, HTML_SUFFIXES, [run, history, future])
    files = [str(path.resolve()).casefold() for path in (plot, output) if path]
    if page and (page.path is None or len(set(files)) < len(files)):
        message = f"--plot {plot} must be a file, and another one than -o"
        raise InputError(message, code="invalid_output")
    if plot and is_sum:
        raise InputError("--plot draws each step, so it does not apply to --sum", code="unused_key")
    outputs = ForecastOptions.from_arguments(quantiles, is_sum, paths)
    model = load(run, allow or []).with_formats(date_format, decimal)
    if plot and model.labels:
        raise InputError("--plot does not apply to a classifier", code="unused_key")
    reader = InputReader(model, encoding, Diagnostics())
    history_rows, future_rows = reader.read_optional(history), reader.read_optional(future)
    table = model.forecast_cells(
        steps, history_rows, future_rows, reader.diagnostics, level, outputs
    )
    _report_missing_intervals(table, reader.diagnostics)
    destination.write_table([table])
    if page:
        recent = model.get_recent_history(history_rows)
        components = None
        if not model.table_model:
            components = model.explain_forecast_cells(
                steps, history_rows, future_rows, Diagnostics()
            )
        page.write_text(
            render_forecast_page(recent, table, model.target_name, level or model.level, components)
        )
    print_notices(reader.diagnostics.format_notices())


def export_model(
    run: options.RunArgument,
    to: Annotated[Literal[*EXPORT_FORMATS], Option(help="The format.")],  # type: ignore[valid-type]
    output: options.OutputOption = None,
    size: Annotated[
        int | None,
        Option(min=1, help="Export the largest tree of the front with at most this many nodes."),
    ] = None,
    dialect: Annotated[
        Literal[*SQL_DIALECTS] | None,  # type: ignore[valid-type]
        Option(help="The database of --to sql. Default: postgresql."),
    ] = None,
) -> None:
    """Write a table model as ONNX, a tree as code, SQL or a formula, or any model as a diagram."""
    destination = CommandOutput.prepare_text(output, EXPORT_FORMATS[to].suffixes, [run])
    content = export_run(run, to, size, dialect)
    if isinstance(content, bytes):
        destination.write_bytes(content)
    else:
        destination.write_text(content)


def serve_run(
    run: options.RunArgument,
    host: Annotated[
        str, Option(help="The address to listen on. The server has no authentication.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port, or 0 for a free one.")] = 8000,
    allow: options.AllowOption = None,
) -> None:
    """Predict or forecast over HTTP: POST /predict, GET /health and GET /openapi.json."""
    serve_model(load(run, allow or []), host, port, lambda url: print_message(f"Serving on {url}"))


def _select_columns(rows: pd.DataFrame, keep: list[str]) -> pd.DataFrame:
    names = list(dict.fromkeys(map(clean_name, keep)))
    for name in names:
        require_column(rows, name)
    return rows[names]


def _prepend_kept_columns(kept: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Return `kept` and then `table`. A kept column with a name of `table` gets a suffix."""
    names = [f"{name} (value)" if name in table else name for name in kept]
    return pd.concat([kept.set_axis(names, axis=1), table], axis=1)


def _report_missing_intervals(table: pd.DataFrame, diagnostics: Diagnostics) -> None:
    has_missing = "lower" in table and (table.lower.isna() & table.prediction.notna()).any()
    if has_missing and NO_INTERVAL_NOTICE not in diagnostics.notes:
        diagnostics.notes.append(NO_INTERVAL_NOTICE)
