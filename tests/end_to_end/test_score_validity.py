"""Test scores are free of leakage, and describe the saved model."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    both_engines,
    make_classification_frame,
    make_regression_frame,
    read_metadata,
    read_scores,
    run_cli,
    run_spec,
    write_spec,
)

import evorun


def test_duplicates_with_distinct_ids_score_at_chance():
    frame = make_regression_frame()
    frame["y"] = np.random.default_rng(0).choice(["heads", "tails"], 200)
    run_spec(pd.concat([frame] * 3).assign(ref=[f"R-{row}" for row in range(600)]), "edge")
    assert read_scores().accuracy["edge"] < 0.7


def test_leak_warning_precedes_scores():
    frame = make_classification_frame()
    frame["cancel_date"] = pd.Series(pd.date_range("2020", periods=200)).where(frame.y == "yes")
    result = run_spec(frame, "edge")
    page = Path("run/report.html").read_text()
    (warning,) = (text for text in read_metadata()["warnings"] if "leaks" in text)
    assert "'cancel_date'" in warning and warning in result.err and warning in result.out
    assert page.index("leaks the target") < page.index("<table")


@both_engines
def test_refit_learns_level_from_test_rows(kind):
    shop = np.where(np.arange(300) >= 250, "new", np.resize(["east", "west"], 300))
    frame = make_regression_frame(300).assign(shop=shop, day=pd.date_range("2020", periods=300))
    frame["y"] = frame.a + 20 * (frame.shop == "new") + 3 * (frame.shop == "west")
    run_spec(frame, kind, {"time": "day"})
    refit = read_metadata()["refit"]
    assert (refit["training_row_count"], refit["refit_row_count"]) == (240, 300)
    assert read_scores().rmse[kind] > 10
    assert np.abs(evorun.load("run").predict(frame) - frame.y)[250:].mean() < 2


@both_engines
def test_test_file_does_not_affect_saved_model(kind):
    frame = make_regression_frame(300)
    for out, shift in (("run", 0), ("shifted", 3)):
        frame[240:].assign(y=frame.y + shift).to_csv("test.csv", index=False)
        run_spec(frame[:240], kind, {"test_path": "test.csv"}, out, split={"selection": 0.1})
    assert read_metadata()["refit"]["refit_row_count"] == 240
    assert evorun.load("run").predict(frame) == pytest.approx(evorun.load("shifted").predict(frame))


def test_refit_keeps_bagged_folds():
    reservoir = [{"model": "gradient_boosting", "settings": {"n_estimators": 5}}]
    engine = {"kind": "edge", "reservoir": reservoir, "generations": 0}
    run_spec(make_regression_frame(), engine=engine)
    assert read_metadata()["refit"]["refit_row_count"] == 200
    assert len(evorun.load("run").predictor.fitted[0]) == 5


def test_baseline_thresholds_are_tuned():
    frame = make_regression_frame(3000)
    noisy = frame.a + np.random.default_rng(1).normal(0, 2, 3000)
    frame["y"] = np.where(noisy > noisy.quantile(0.95), "fraud", "fine")
    run_spec(frame, "tree", {"positive": "fraud"}, metric="f1")
    assert read_scores().f1["majority"] == pytest.approx(2 * 0.05 / 1.05)
    assert read_scores().f1["linear"] > 0.15 and read_metadata()["gains"][0]["low"] <= 0


def test_runs_with_other_test_rows_are_not_compared():
    run_spec(make_regression_frame())
    run_spec(None, data={"drop": ["c"]}, out="fewer")
    run_spec(None, out="other", seed=1)
    assert "cannot be compared" not in run_cli("compare", "run", "fewer").out
    assert "cannot be compared: other" in run_cli("compare", "run", "other").out


def test_grouped_time_split_reports_every_row():
    frame = make_regression_frame(300).assign(day=pd.date_range("2020", periods=300))
    frame["who"] = np.arange(300) % 100
    frame.loc[:4, "y"] = np.nan
    spec = write_spec(frame, data={"time": "day", "group": "who"}, split={"end": 290})
    output = run_cli("check", spec).out
    counts = re.findall(r"(\d+) (?:(?:earlier )?rows|to test)", output)
    assert sum(map(int, counts)) == 300 and "'who'" in output


@pytest.mark.slow
def test_insufficient_budget_is_reported():
    engine = {"kind": "edge", "reservoir": [{"model": "faulty_estimators.Blocks"}]}
    spec = write_spec(make_classification_frame(), engine=engine, budget={"seconds": 0.5})
    run_cli("run", spec, "--out", "run", "--allow-module", "faulty_estimators")
    assert read_metadata()["is_fallback"]


def test_init_preserves_long_path_with_spaces():
    path = Path(*["a folder with many spaces in its name"] * 5, "my data.csv")
    path.parent.mkdir(parents=True)
    make_regression_frame().to_csv(path, index=False)
    run_cli("init", path, "--target", "y", "-o", "s.yaml")
    assert "160 rows to train" in run_cli("check", "s.yaml").out


@both_engines
def test_groups_that_overlap_in_time_are_validated_as_groups(kind):
    day = np.arange(200)
    site = np.where(day < 160, day % 10, 10 + day % 4)
    frame = make_classification_frame().assign(day=day, site=site)
    run_spec(frame, kind, {"time": "day", "group": "site"}, metric="f1")
    assert pd.read_csv("run/predictions.csv").row.tolist() == list(range(160, 200))
    assert read_scores().accuracy[kind] > 0.8
