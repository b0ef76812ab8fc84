"""The command table and the entry point. Commands import lazily, so that --help is fast."""

import gc
import json
import os
import sys
from contextlib import redirect_stderr
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from evorun.cli import inference_commands, run_command, spec_commands, terminal
from evorun.errors import EvorunError, InputError, Interrupted
from evorun.version import __version__
lazy from evorun.data import named_datasets
lazy from evorun.experiment.spec import Spec
lazy from evorun.report.run_comparison import compare_runs
lazy from evorun.storage.run_directory import RunDirectory

USAGE_ERRORS = InputError, FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("init")(spec_commands.initialize_spec)
app.command("check")(spec_commands.check_spec)
app.command("run")(run_command.run_spec)
app.command("predict")(inference_commands.predict_file)
app.command("explain")(inference_commands.explain_file)
app.command("evaluate")(inference_commands.evaluate_file)
app.command("forecast")(inference_commands.forecast_series)
app.command("export")(inference_commands.export_model)
app.command("serve")(inference_commands.serve_run)
data_app = typer.Typer(no_args_is_help=True, help="The named data sets.")
app.add_typer(data_app, name="data")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"evorun {__version__}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Evolve a graph of models, or a small formula, from a table or a time series."""


@app.command("compare")
def print_comparison(
    paths: Annotated[list[Path], Argument(metavar="RUN...", help="Run or sweep directories.")],
) -> None:
    """Show runs side by side: the settings that differ, and their scores."""
    runs = [run for path in paths for run in RunDirectory(path).list_runs()]
    terminal.print_blocks(compare_runs(runs))


@app.command("schema")
def print_schema() -> None:
    """Print the spec's JSON Schema, for editors."""
    print(json.dumps(Spec.model_json_schema(), indent=2))


@data_app.command("list")
def list_datasets() -> None:
    """List the named data sets, and whether each is downloaded."""
    for name, card in named_datasets.load_cards().items():
        state = "built in"
        if paths := named_datasets.get_file_paths(card):
            state = "present" if all(map(Path.exists, paths)) else "to fetch"
        print(f"{name:19} {state:9} {card['about']}")


@data_app.command("fetch")
def fetch_dataset(name: str) -> None:
    """Download a named data set, and verify its checksum."""
    with redirect_stderr(terminal.get_unfiltered_stderr()):  # the download draws a progress bar
        paths = named_datasets.fetch_files(named_datasets.get_card(name))
    print("\n".join(map(str, paths)) or f"{name} needs no download")


def main() -> None:
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = "1"  # evorun schedules the cores itself
    gc.set_threshold(50_000)  # at the default, collections take a fifth of the start-up time
    with redirect_stderr(terminal.SanitizedStream(sys.stderr)):
        try:
            with terminal.wrap_stdout():
                app(prog_name="evorun")
        except Interrupted:
            sys.exit(130)
        except (EvorunError, OSError, MemoryError) as error:
            terminal.print_message(f"error: {_format_error(error)}")
            sys.exit(2 if isinstance(error, USAGE_ERRORS) else 1)
        finally:
            if "triton" not in sys.modules:  # it would report its frozen objects as leaks
                gc.freeze()  # skips the garbage collection at exit


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, EvorunError):
        return f"{error} [{error.code}]"
    return str(error) or "out of memory"
