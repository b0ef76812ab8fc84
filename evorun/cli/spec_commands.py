"""The `init` and `check` commands."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from evorun.cli import options
from evorun.cli.terminal import format_command, print_message
from evorun.errors import InputError
from evorun.formatting import format_count, suggest_option
lazy from evorun.data.data_settings import DataSettings
lazy from evorun.data.named_datasets import get_resource_directory
lazy from evorun.data.readers.dialect import normalize_encoding
lazy from evorun.data.readers.table_reader import STDIN
lazy from evorun.data.schema.feature_schema import Schema
lazy from evorun.data.schema.outliers import add_outlier_indicators
lazy from evorun.experiment.plan import Plan
lazy from evorun.experiment.runner import Experiment
lazy from evorun.experiment.spec_document import SpecDocument
lazy from evorun.experiment.starter_spec import format_starter_spec, try_read_series
lazy from evorun.storage.command_output import CommandOutput
lazy from evorun.tasks.column_roles import screen_features
lazy from evorun.tasks.leak_detection import detect_leaks
lazy from evorun.tasks.table_loader import Table, read_table

MAX_DESCRIBED_ROWS = 100_000  # enough to tell each column's kind


def initialize_spec(
    file: Annotated[Path | None, Argument(help="A CSV, TSV, Parquet or Excel file.")] = None,
    target: Annotated[str | None, Option(help="The column to predict.")] = None,
    example: Annotated[str | None, Option(help="Copy an example, such as edge_digits.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The spec to write.")] = None,
    sheet: options.SheetOption = None,
    encoding: options.EncodingOption = None,
    header_rows: Annotated[
        int | None, Option(min=1, max=2, help="Rows of the header. Default: inferred.")
    ] = None,
    no_header: Annotated[
        bool, Option("--no-header", help="The file's first row is data, not names.")
    ] = False,
    decimal: options.DecimalOption = None,
    date_format: options.DateFormatOption = None,
    missing: Annotated[
        list[str] | None, Option(metavar="VALUE", help="A number or word for a missing value.")
    ] = None,
) -> None:
    """Write a short, commented spec for a file."""
    if example and not file:
        return _copy_example(example, output)
    if not file or not (target and target.strip()) or example:
        message = "give a file and --target COLUMN, or else --example NAME"
        raise InputError(message, code="invalid_argument")
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal must be '.' or ',', not {decimal!r}", code="invalid_argument")
    if file == STDIN:
        message = "a spec needs the path of its data. Save standard input to a file first"
        raise InputError(message, code="invalid_argument")
    keys: dict[str, Any] = {"path": file, "target": target, "sheet": sheet}
    keys |= {"decimal": decimal, "date_format": date_format, "missing": missing or None}
    header = False if no_header else None
    encoding = encoding and normalize_encoding(encoding)
    keys |= {"encoding": encoding, "header": header, "header_rows": header_rows}
    data = DataSettings(**keys)
    output = output or Path(f"{file.name.partition('.')[0] or 'spec'}.yaml")
    return _write_starter_spec(file, data, _prepare_spec_output(output))


def _write_starter_spec(file: Path, data: DataSettings, destination: CommandOutput) -> None:
    try:
        table = read_table(data)
    except InputError as error:
        if "data.missing" not in str(error):
            raise
        message = f"{error}. `init` takes each such value as --missing=VALUE"
        raise InputError(message, error.key, code=error.code) from None
    findings = detect_leaks(table)
    if series := try_read_series(table, findings):
        table = series
        notes, warnings = table.notes, table.warnings
    else:
        notes, warnings = _describe_table(table)
        warnings += [finding.text for finding in findings]
    print_message(*notes, *(f"warning: {text}" for text in warnings))
    spec_directory = destination.path.resolve().parent if destination.path else Path.cwd()
    try:
        data_path = os.path.relpath(file.resolve(), spec_directory)
    except ValueError:  # no relative path crosses Windows drives
        data_path = str(file.resolve())
    _write_spec(destination, format_starter_spec(table, findings, data_path))


def _describe_table(table: Table) -> tuple[list[str], list[str]]:
    """Return the notes and the warnings that a run on all rows would print."""
    frame = table.frame[table.features]
    y = table.target.encode_values(table.frame[table.target.name])
    categorical = bool(table.target.classes)
    screening = screen_features(frame, table.formats, y, table.data, categorical)
    rows = slice(None, None, 1 + len(frame) // MAX_DESCRIBED_ROWS)
    sample = frame.drop(columns=screening.dropped).iloc[rows]
    schema = Schema.from_frame(sample, table.formats, all_levels=True, pack_texts=True)
    schema = add_outlier_indicators(schema, sample, None if categorical else y[rows])
    notes = [*table.notes, *screening.notes, *schema.describe_columns()]
    return notes, [*table.warnings, *screening.warnings]


def _copy_example(name: str, output: Path | None) -> None:
    paths = sorted(get_resource_directory("configs").glob("*.yaml"))
    examples = {path.stem: path for path in paths}
    if name not in examples:
        message = f"unknown example {name!r}. {suggest_option(name, examples)}"
        raise InputError(message, code="unknown_example")
    destination = _prepare_spec_output(output or Path(f"{name}.yaml"))
    _write_spec(destination, examples[name].read_text("utf-8"))


def check_spec(
    spec: options.SpecArgument,
    overrides: options.SetOption = None,
    allow: options.AllowOption = None,
) -> None:
    """Validate a spec and its data, and describe what a run would do."""
    plan = Plan(SpecDocument.from_file(spec, overrides or []), allow or [])
    if errors := [f"run {point}: {point.error}" for point in plan.points if point.error]:
        raise InputError("\n".join(errors[:10]), code="invalid_sweep_point")
    experiment = plan.first_experiment
    warnings = [f"warning: {text}" for text in plan.warnings]
    print(*experiment.task.notes, *warnings, _describe_experiment(experiment), sep="\n")
    if plan.points:
        print(f"The sweep has {format_count(len(plan.points), 'run')}, and that is the first.")


def _describe_experiment(experiment: Experiment) -> str:
    spec = experiment.spec
    is_timed = spec.budget.seconds and not spec.engine.work
    work = f"{spec.budget.seconds:g} s" if is_timed else "a fixed amount of work"
    model_name = "a graph of models" if spec.engine.kind == "edge" else "a neural tree"
    refit_clause = ", then refit it" if experiment.task.should_refit else ""
    folds = f", in {spec.split.folds} folds" if spec.split.folds else ""
    return (
        f"A run would evolve {model_name} (preset {spec.engine.preset}) by {spec.metric}, in "
        f"{format_count(spec.repeats, 'repeat')} of {work}{folds}{refit_clause}."
    )


def _prepare_spec_output(path: Path) -> CommandOutput:
    destination = CommandOutput.prepare_text(path, (".yaml", ".yml"))
    if destination.path and destination.path.is_file():
        raise InputError(f"{path} exists. Choose another name with -o", code="output_exists")
    return destination


def _write_spec(destination: CommandOutput, text: str) -> None:
    destination.write_text(text)
    if destination.path:
        print(text, end="")
        command = format_command(["evorun", "run", str(destination.path)])
        print_message(f"Wrote {destination.path}. Next: {command}")
