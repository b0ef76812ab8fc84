"""The `run` command."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from evorun.cli import options
from evorun.cli.terminal import (
    SearchProgress,
    format_command,
    is_output_merged,
    print_blocks,
    print_message,
)
from evorun.errors import Interrupted
from evorun.formatting import format_count
lazy from evorun.cli.worker_prestart import start_workers_for
lazy from evorun.experiment.plan import Plan
lazy from evorun.experiment.runner import RunOptions
lazy from evorun.experiment.spec_document import SpecDocument
lazy from evorun.report.formula_sections import build_terminal_parameters
lazy from evorun.report.model_sections import build_terminal_front
lazy from evorun.report.run_comparison import write_sweep_report
lazy from evorun.report.run_report import write_report
lazy from evorun.report.run_summary import RunSummary, describe_missed_bound
lazy from evorun.report.text_tables import format_percent
lazy from evorun.runtime.process_pool import resolve_job_count
lazy from evorun.storage.model_io import load
lazy from evorun.storage.run_directory import RunDirectory

START_TIME = time.monotonic()  # of the process, from which the first budget counts
MAX_PRINTED_INPUTS = 8
MAX_PRINTED_FAILURES = 5
MAX_ERROR_LENGTH = 200  # characters; run.json has the rest


def run_spec(
    path: options.SpecArgument,
    overrides: options.SetOption = None,
    out: Annotated[
        Path | None, Option(help="The run directory. Default: a new one under results/runs.")
    ] = None,
    jobs: Annotated[int | None, Option(min=1, help="Cores to use. Default: all.")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume the run in --out, or this spec's latest run.")
    ] = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler to send work to.")
    ] = None,
    allow: options.AllowOption = None,
) -> None:
    """Run a spec: train, score, and write a run directory."""
    if not scheduler:
        start_workers_for(path, jobs)
    job_count = resolve_job_count(jobs)
    document = SpecDocument.from_file(path, overrides or [])
    plan = Plan(document, allow or [], jobs=0 if scheduler else job_count)
    spec = plan.first_experiment.spec
    directory = plan.resolve_directory(out, resume)
    if not plan.points:
        print_message(*plan.first_experiment.task.notes)
    print_message(*(f"warning: {text}" for text in plan.warnings))
    if spec.engine.work:
        print_message("`engine.work` is set, so this run repeats that work and has no budget.")
    with _handle_stop_signals() as is_stopped, SearchProgress(spec.repeats) as progress:
        run_options = RunOptions(
            job_count,
            resume,
            publish=write_report,
            report_progress=progress.report_progress,
            announce=print_message,
            report_error=lambda text: print_message(f"error: {text}"),
            is_stopped=is_stopped,
            start_time=START_TIME,
        )
        try:
            runs = plan.run(directory, run_options, scheduler)
        except (Interrupted, KeyboardInterrupt, OSError) as error:
            _print_resume_command(
                directory, has_out_option=out is not None, has_resume_option=resume
            )
            raise error if isinstance(error, OSError) else Interrupted from None
    if plan.points:
        print_blocks(write_sweep_report(directory, runs))
    else:
        _print_results(runs[0])
    missed = [miss for finished_run in runs for miss in finished_run.read_metadata().missed]
    print_message(*(f"missed: {describe_missed_bound(miss)}" for miss in missed))
    print_message(
        f"Saved in {directory}" + ("" if plan.points else f". Open {directory / 'report.html'}")
    )
    raise Exit(int(bool(missed) or any(point.error for point in plan.points)))


def _print_resume_command(
    directory: Path, *, has_out_option: bool, has_resume_option: bool
) -> None:
    if (directory / "model" / "model.json").exists():
        print_message(f"The best model so far is in {directory}.")
    command = ["evorun", *sys.argv[1:]]
    if not has_out_option:
        command += ["--out", str(directory)]
    if not has_resume_option:
        command.append("--resume")
    if directory.exists():
        print_message(f"To resume: {format_command(command)}")


def _print_results(directory: RunDirectory) -> None:
    summary = RunSummary.from_directory(directory)
    metadata = summary.metadata
    print_blocks(summary.build_blocks(warnings=not is_output_merged()))  # printed before the search
    if metadata.spec["engine.kind"] == "tree":
        model = load(directory.path)
        print("", model.formula(), *model.get_legend(), sep="\n")
        if model.table_model and (constants := build_terminal_parameters(model.get_formulas())):
            print()
            print_blocks(constants)
        if model.table_model and (front := build_terminal_front(model.get_formulas())):
            print()
            print_blocks(front)
    if importances := list(metadata.importance.items())[:MAX_PRINTED_INPUTS]:
        print(
            "\nMost important inputs:",
            ", ".join(f"{name} ({format_percent(importance)})" for name, importance in importances),
            *([f"(each ±{format_percent(error)})"] if (error := metadata.importance_error) else []),
        )
    if failures := metadata.failures:
        causes = dict.fromkeys(
            f"{failure.model}: {failure.error[:MAX_ERROR_LENGTH]}" for failure in failures
        )
        print_message(
            f"{format_count(len(failures), 'model')} failed:",
            *(f"  {cause}" for cause in list(causes)[:MAX_PRINTED_FAILURES]),
        )


@contextmanager
def _handle_stop_signals() -> Iterator[Callable[[], bool]]:
    """The first Ctrl-C or SIGTERM asks the search to stop. The second ends the run at once."""
    received: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(signal_number)
        os.write(2, b"\nStopping, and saving the best model so far. Ctrl-C again quits at once.\n")

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield lambda: bool(received)
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
