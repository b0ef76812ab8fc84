"""What `run` prints in a terminal, and where it is piped."""

import io
import sys
from contextlib import suppress

import pandas as pd
from conftest import make_classification_frame, read_metadata, run_cli, write_spec

from evorun.cli.main import main
from evorun.cli.terminal import SanitizedStream, print_blocks
from evorun.report.text_tables import TextTable

BLOCKS = [TextTable([["run", "rmse"], ["[bold]a:smile:\x1b[31m", "1,234"]]), "It is [red]done."]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_terminal_table_does_not_interpret_markup(monkeypatch):
    monkeypatch.setattr(sys, "stdout", SanitizedStream(screen := Terminal()))
    print_blocks(BLOCKS)
    output = screen.getvalue()
    assert "│" in output
    assert "[bold]a:smile:?[31m" in output
    assert "[red]done" in output


def test_piped_output_is_markdown(capsys):
    print_blocks(BLOCKS)
    header, rule, row, *_ = capsys.readouterr().out.splitlines()
    assert header.replace(" ", "") == "|run|rmse|"
    assert rule.endswith("-: |")
    assert row.endswith("| 1,234 |")


def test_warning_is_printed_once_per_destination(monkeypatch, tmp_path):
    frame = make_classification_frame()
    frame["left_on"] = pd.Series(pd.date_range("2020", periods=200)).where(frame.y == "yes")
    spec = write_spec(frame)
    separate = run_cli("run", spec, "--out", "separate")
    (warning,) = read_metadata("separate")["warnings"]
    assert separate.out.count(warning[-30:]) == separate.err.count(warning[-30:]) == 1
    with (tmp_path / "log").open("w") as log, monkeypatch.context() as patch:
        patch.setattr(sys, "argv", ["evorun", "run", spec, "--out", "merged"])
        patch.setattr(sys, "stdout", log)
        patch.setattr(sys, "stderr", log)
        with suppress(SystemExit):
            main()
    assert (tmp_path / "log").read_text().count(warning[-30:]) == 1
