"""Runs of formats 1 and 2 open through the typed metadata."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT, expect_error, run_cli

import evorun
from evorun.report.run_report import write_report
from evorun.report.run_summary import RunSummary, describe_missed_bound
from evorun.storage.run_directory import RunDirectory

STORED = ROOT / "tests/stored"
OLD_PATHS = [*STORED.glob("*/run.json"), *STORED.glob("format2/*/run.json")]
NAMES = sorted(str(path.parent.relative_to(STORED)) for path in OLD_PATHS)
# The other fixtures were stored without the report and its inputs.
NAMES_WITH_REPORT = [name for name in NAMES if (STORED / name / "report.html").exists()]


def copy_run(name, **changes):
    path = shutil.copytree(STORED / name, Path("run"))
    document = json.loads((path / "run.json").read_text())
    (path / "run.json").write_text(json.dumps(document | changes))
    return RunDirectory(path)


@pytest.mark.parametrize("name", NAMES)
def test_stored_run_keeps_its_results_and_is_compared(name):
    old = json.loads((STORED / name / "run.json").read_text())
    new = RunDirectory(STORED / name).read_metadata()
    assert (new.test_row_count, new.gains[0].value) == (old["test_rows"], old["gains"][0]["gain"])
    assert new.importance == old.get("importance", {})
    assert new.model_dump()["explained"] == old.get("explained", [])
    if decision := old.get("decision"):
        assert new.decision.false_negatives == decision["missed"]
        assert new.decision.predicted_positives == decision["caught"] + decision["false_alarms"]
    assert old["spec"]["metric"] in run_cli("compare", STORED / name).out


@pytest.mark.parametrize("name", NAMES_WITH_REPORT)
def test_stored_report_is_rendered_again(name):
    directory = copy_run(name)
    Path("run/report.html").unlink()
    write_report(directory)
    page = Path("run/report.html").read_text()
    assert "that it had not seen" in page and "<svg" in page


@pytest.mark.parametrize(("name", "data"), [("graph", "data.csv"), ("format2/graph", "mixed.csv")])
def test_finished_stored_run_is_resumed_and_evaluated(name, data):
    path = shutil.copytree(STORED / name, Path("stored", name))
    shutil.copy(STORED / data, "stored")
    run = evorun.run(path / "spec.yaml", out=path, resume=True, jobs=1)
    expected = pd.read_csv(STORED / name / "metrics.csv")
    pd.testing.assert_frame_equal(run.metrics, expected)
    scores = evorun.evaluate(run.path, pd.read_csv(STORED / data)).scores
    assert scores.test.iloc[0] == pytest.approx(expected[scores.index[0]][0])


def test_stored_sentences_become_records():
    missed = "rmse is 1.25e+06, and at most 2 was expected"
    directory = copy_run(
        "format2/graph",
        missed=[missed],
        shortfall="The budget was too short to fit any model.",
        saved="The saved model is the one that was scored, trained on 1,200 rows: the budget left "
        "no time to refit it.",
        widened="The 90% intervals held only 71% of the test rows, so the saved model's are "
        "1.52 times as wide. The table shows them as they were tested.",
    )
    metadata = directory.read_metadata()
    assert list(map(describe_missed_bound, metadata.missed)) == [missed]
    assert (metadata.refit.status, metadata.refit.training_row_count) == ("out_of_time", 1200)
    assert dict(metadata.undercoverage) == {"coverage": 0.71, "factor": 1.52, "is_widened": True}
    assert len(RunSummary.from_directory(directory).list_warnings()) == len(metadata.warnings) + 1


@pytest.mark.parametrize("key", ["spec", "gains", "missed", "decision", "backtest"])
@pytest.mark.parametrize("value", ["text", [3]])
def test_malformed_old_metadata_is_reported(key, value):
    with expect_error("corrupt_file", "run.json"):
        copy_run("format2/graph", **{key: value}).read_metadata()
