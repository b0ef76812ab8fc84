"""Checks of the runs that `write_stored_runs.py` wrote, in format 3 or later."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import pandas as pd
from conftest import ROOT, parse_csv, run_cli

import evorun
from evorun.report.run_report import write_report
from evorun.storage.run_directory import RunDirectory

ALL_RUNS = sorted(path.parent for path in ROOT.glob("tests/stored/format*/*/commands.json"))
TORCH_RUNS = [run for run in ALL_RUNS if run.name in ("graph_tabicl", "forecast_chronos")]


def run_stored_command(directory, arguments):
    """Return the output of a command whose paths are relative to a format's `directory`."""
    with chdir(directory), patch.dict(os.environ, EVORUN_WEIGHTS=str(directory / "weights")):
        return run_cli(*arguments, "--allow-module", "sklearn").out


def check_expected_outputs(run):
    # Pretrained members compute in float32, whose sums depend on the processor.
    tolerance = 1e-3 if run in TORCH_RUNS else 1e-5
    for file_name, arguments in json.loads((run / "commands.json").read_text()).items():
        actual = parse_csv(run_stored_command(run.parent, arguments))
        expected = pd.read_csv(run / file_name)
        pd.testing.assert_frame_equal(actual, expected, rtol=tolerance, atol=tolerance / 10)


def check_report(run):
    """Render a copy's report, and require the stored table of scores and the stored leaderboard."""
    path = shutil.copytree(run, Path("report", run.name))
    write_report(RunDirectory(path))
    stored_table, table = ((p / "metrics.md").read_text().split("\n\n")[0] for p in (run, path))
    assert table == stored_table
    page = (path / "report.html").read_text()
    assert "<svg" in page
    if not run.name.startswith(("formula", "lags", "forecast_fiscal")):
        assert f"Leaderboard: {len(pd.read_csv(run / 'leaderboard.csv'))} tried" in page


def check_resume(run):
    """Resume a copy. It is finished, so its spec and its data must match, and nothing is fitted."""
    path = shutil.copytree(run, Path("resumed", run.name))
    for source in [*run.parent.glob("*.csv"), run.parent / "weights"]:
        Path("resumed", source.name).symlink_to(source)
    # A run records the absolute path of its weights, which the stored one has as a relative path.
    weights = json.dumps(str(run.parent / "weights"))[:-1]
    metadata = (run / "run.json").read_text().replace('"../weights', weights)
    (path / "run.json").write_text(metadata)
    resumed = evorun.run(path / "spec.yaml", out=path, resume=True, jobs=1, allow=["sklearn"])
    assert (path / "run.json").read_text() == metadata
    pd.testing.assert_frame_equal(resumed.metrics, pd.read_csv(run / "metrics.csv"))
    assert len(resumed.leaderboard) == len(pd.read_csv(run / "leaderboard.csv")) > 0
