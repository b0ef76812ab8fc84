"""Results, progress and messages: rendered by Rich in a terminal, and as plain text elsewhere."""

import io
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, Self, TextIO

lazy import rich.box
lazy import rich.table
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from evorun.formatting import format_count, format_number, replace_control_characters
lazy from evorun.report.text_tables import Block, TextTable, to_markdown
lazy from evorun.runtime.search_context import Record

REDRAW_INTERVAL_SECONDS = 0.1
LOG_INTERVAL_SECONDS = 5  # between progress lines outside a terminal


class SanitizedStream:
    """A text stream that replaces control characters. `main` wraps stdout and stderr in it."""

    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        self.unfiltered.write(replace_control_characters(text))
        return len(text)

    def flush(self) -> None:
        self.unfiltered.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


@contextmanager
def wrap_stdout() -> Iterator[None]:
    """Filter standard output, and raise OSError by the end unless all of it was written."""
    stream = sys.stdout
    if isinstance(stream.buffer, io.RawIOBase):  # PYTHONUNBUFFERED, which ignores short writes
        stream = open(stream.fileno(), "w", 1, stream.encoding, closefd=False)  # noqa: SIM115
    stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with redirect_stdout(SanitizedStream(stream)):
            yield
    finally:
        try:
            stream.flush()
        except OSError as error:
            with suppress(OSError):  # or the interpreter flushes again, and exits with 120
                stream.close()
            raise SystemExit(1) if isinstance(error, BrokenPipeError) else error from None


def get_unfiltered_stderr() -> TextIO:
    """For progress bars, which need control characters and show none of the user's text."""
    return getattr(sys.stderr, "unfiltered", sys.stderr)


def print_message(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr)


def print_notices(notices: Iterable[str]) -> None:
    print_message(*(f"notice: {notice}" for notice in notices))


def format_command(arguments: Iterable[str]) -> str:
    """Join `arguments` into a command line, quoted for this platform's shell."""
    if sys.platform != "win32":
        return shlex.join(arguments)
    return " ".join(map(_quote_for_windows, arguments))


def _quote_for_windows(argument: str) -> str:
    """Also quote the metacharacters of cmd and PowerShell, which `list2cmdline` leaves bare."""
    if re.fullmatch(r"[\w.:=/\\-]+", argument):
        return argument
    # The leading space forces quotes, with backslashes and inner quotes escaped accordingly.
    return '"' + subprocess.list2cmdline([f" {argument}"])[2:]


def is_output_merged() -> bool:
    """Return True if stdout and stderr are the same file, so that nothing need be printed twice."""
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except OSError:  # not files
        return False


def print_blocks(blocks: Iterable[Block]) -> None:
    """Print results: Rich tables in a terminal, and Markdown where they are piped."""
    if not sys.stdout.isatty():
        print(to_markdown(blocks), end="")
        return
    stream = getattr(sys.stdout, "unfiltered", sys.stdout)
    console = Console(file=stream, markup=False, emoji=False, highlight=False)
    for index, block in enumerate(blocks):
        if index:
            console.print()
        console.print(
            _to_rich_table(block)
            if isinstance(block, TextTable)
            else replace_control_characters(block)
        )


def _to_rich_table(table: TextTable) -> rich.table.Table:
    """Return a table whose cells wrap in a narrow terminal, and are never truncated."""
    header, *rows = ([replace_control_characters(cell) for cell in row] for row in table.cells)
    rich_table = rich.table.Table(box=rich.box.ROUNDED, border_style="dim")
    for index, name in enumerate(header):
        rich_table.add_column(
            name, justify="left" if index < table.text_column_count else "right", overflow="fold"
        )
    for row in rows:
        rich_table.add_row(*row)
    return rich_table


class ProgressBar:
    """A progress bar in a terminal, and periodic plain lines elsewhere."""

    def __init__(self) -> None:
        self.is_live = sys.stderr.isatty()
        self._bar = Progress(
            SpinnerColumn(),
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
            console=Console(file=get_unfiltered_stderr()),
            transient=True,
            redirect_stdout=False,
            disable=not self.is_live,
        )
        self._task = self._bar.add_task("starting", total=1)
        self._next_update_time = 0.0

    def __enter__(self) -> Self:
        if self.is_live:
            self._bar.start()
            sys.stderr = SanitizedStream(sys.stderr)  # over the bar's own, which `stop` removes
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_live:
            self._bar.stop()

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_update_time

    def show_progress(self, text: str, fraction: float) -> None:
        self._next_update_time = time.monotonic() + (
            REDRAW_INTERVAL_SECONDS if self.is_live else LOG_INTERVAL_SECONDS
        )
        if self.is_live:
            self._bar.update(self._task, completed=min(fraction, 0.999), description=text)
        else:
            print_message(text)


class RowProgress(ProgressBar):
    """Progress through a file, of which `row_count` rows have been read."""

    row_count = 0
    _done_count = 0

    def add_rows(self, row_count: int) -> None:
        self._done_count += row_count
        if self.is_due():
            text = f"{self._done_count:,} of {format_count(self.row_count, 'row')} done"
            self.show_progress(text, self._done_count / self.row_count)


class SearchProgress(ProgressBar):
    def __init__(self, repeat_count: int) -> None:
        super().__init__()
        self.repeat_count = repeat_count
        self._stage = (-1, False)  # the repeat, and whether its evolution has begun
        self._stage_start_time = 0.0

    def report_progress(self, record: Record) -> None:
        now = time.monotonic()
        stage = record["repeat"], "generation" in record
        if stage != self._stage:
            self._stage = stage
            self._stage_start_time = now
        elif not self.is_due():
            return
        elapsed = now - self._stage_start_time
        remaining = _estimate_remaining_seconds(record, elapsed)
        fraction = 0 if remaining is None else elapsed / (elapsed + max(remaining, 1e-9))
        self.show_progress(self._describe_progress(record, remaining), fraction)

    def _describe_progress(self, record: Record, remaining: float | None) -> str:
        parts = []
        if self.repeat_count > 1:
            parts.append(f"repeat {record['repeat'] + 1} of {self.repeat_count}")
        if "generation" in record:
            parts.append(f"generation {record['generation']}")
            parts.append(f"best fitness {format_number(record['best_fitness'], 5)}")
        else:
            parts.append(f"{format_count(record['fitted'], 'model')} fitted")
            if record["failed"]:
                parts.append(f"{record['failed']} failed")
        if remaining is not None:
            parts.append(f"about {max(0, remaining):.0f} s remaining")
        return ", ".join(parts)


def _estimate_remaining_seconds(record: Record, elapsed: float) -> float | None:
    """Return the remaining budget, or else an extrapolation from the rate so far."""
    if record.get("left") is not None:
        return record["left"]
    if "generation" in record:
        done = record["generation"]
        planned = record.get("generations")
    else:
        done = record["fitted"]
        planned = record.get("planned")
    return elapsed * max(0, planned - done) / done if done and planned else None
