"""`evaluate --against` and `--by`, against direct computations from the predictions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, expect_error, run_cli
from scipy import stats

import evorun

pytestmark = pytest.mark.filterwarnings("ignore::evorun.errors.DataNotice")


def create_loans(row_count, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["debt", "income"])
    risk = 1.5 * frame.debt - frame.income - 1 + rng.logistic(size=row_count)
    branch = rng.choice(["east", "west"], row_count)
    branch[:5] = "shop"
    roles = {"client": np.arange(row_count), "w": rng.uniform(0.5, 2, row_count)}
    return frame.assign(branch=branch, **roles, y=np.where(risk > 0, "bad", "good"))


TRAINING, NEW = create_loans(300, seed=0), create_loans(400, seed=1)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Return the challenger, and an incumbent with fewer rows, no income and other spellings."""
    directory = tmp_path_factory.mktemp("runs")
    old = TRAINING[:200].drop(columns=["income", "client", "w"]).replace({"y": {"good": "Good"}})
    for name, frame, roles in (
        ("new", TRAINING, {"group": "client", "weight": "w"}),
        ("old", old, {}),
    ):
        spec = {"data": {"target": "y"} | roles, "engine": {"kind": "tree", "generations": 2}}
        evorun.run(spec, frame, out=directory / name, jobs=1)
    return directory / "new", directory / "old"


def compute_log_losses(path, frame):
    model = evorun.load(path)
    probability = model.predict_proba(frame)[:, model.labels.index("bad")]
    return -np.log(np.where(frame.y == "bad", probability, 1 - probability))


def test_gain_has_the_paired_interval(runs):
    frame = NEW.assign(w=1)
    row = evorun.evaluate(runs[0], frame, against=runs[1]).comparison.scores.loc["log_loss"]
    new, old = (compute_log_losses(path, frame) for path in runs)
    expected = stats.ttest_rel(old, new).confidence_interval()
    assert row.gain == pytest.approx(np.mean(old - new)) and row.low > 0
    assert row.high - row.low == pytest.approx(expected.high - expected.low, 0.1)


def test_gain_respects_weights_and_groups_of_either_run(runs):
    copies = pd.concat([NEW] * 4)
    single, repeated, ungrouped = (
        evorun.evaluate(runs[1], frame, against=runs[0]).comparison.scores.loc["log_loss"]
        for frame in (NEW, copies, copies.drop(columns="client"))
    )
    new, old = (compute_log_losses(path, NEW) for path in runs)
    assert single.gain == pytest.approx(np.average(new - old, weights=NEW.w))
    widths = np.array([row.high - row.low for row in (single, repeated, ungrouped)])
    assert widths / widths[0] == pytest.approx([1, 1, 0.5], 0.15)


def test_changed_decisions_are_counted_with_and_without_labels(runs):
    new, old = (evorun.load(path).predict(NEW) == "bad" for path in runs)
    comparison = evorun.evaluate(runs[0], NEW, against=runs[1]).comparison
    row = comparison.changes.loc["good", "bad"]
    assert (row.rows, row.model) == ((new & ~old).sum(), (new & ~old & (NEW.y == "bad")).sum())
    unlabeled = evorun.evaluate(runs[0], NEW.drop(columns="y"), against=runs[1]).comparison
    assert unlabeled.scores is None
    assert list(unlabeled.changed.index) == list(np.flatnonzero(new != old))


def test_training_rows_of_either_model_are_excluded(runs):
    expected = evorun.evaluate(runs[1], NEW, against=runs[0]).comparison
    mixed = evorun.evaluate(runs[1], pd.concat([TRAINING, NEW]), against=runs[0]).comparison
    assert mixed.other_overlap.count == 300 and mixed.excluded == 300
    assert mixed.scores.gain["log_loss"] == pytest.approx(expected.scores.gain["log_loss"])
    assert evorun.evaluate(runs[0], TRAINING, against=runs[1]).comparison.scores is None


def test_incomparable_runs_are_refused(runs):
    for other in ("graph", "graph_classes", "series"):
        with expect_error("incomparable_runs"):
            evorun.evaluate(runs[0], NEW, against=ROOT / "tests/stored" / other)


def test_changes_of_numbers_are_banded():
    paths = [ROOT / "tests/stored" / name for name in ("graph", "formula")]
    frame = pd.read_csv(ROOT / "tests/stored/data.csv")
    new, old = (evorun.load(path).predict(frame) for path in paths)
    changes = evorun.evaluate(paths[0], frame, against=paths[1]).comparison.changes
    assert changes.rows.sum() == len(frame)
    assert changes.rows["within 5%"] == np.sum(np.abs(new - old) < 0.05 * np.abs(old))


def test_segments_have_rates_and_no_score_from_few_rows(runs):
    segments = evorun.evaluate(runs[0], NEW, by="branch").segments
    assert segments.rows["shop"] == 5 and segments.loc["shop"].count() == 1
    frame, model, row = NEW[NEW.branch == "east"], evorun.load(runs[0]), segments.loc["east"]
    is_flagged, is_good = model.predict(frame) == "bad", frame.y == "good"
    expected = {
        "flagged_rate": np.average(is_flagged, weights=frame.w),
        "false_positive_rate": np.average(is_flagged, weights=frame.w * is_good),
        "actual": np.average(~is_good, weights=frame.w),
    }
    for name, value in expected.items():
        assert (
            row[name] == pytest.approx(value) and row[f"{name}_low"] < value < row[f"{name}_high"]
        )
    probability = model.predict_proba(frame)[:, 0]
    assert row.predicted == pytest.approx(np.average(probability, weights=frame.w))
    few_positives = pd.concat([frame[is_good], frame[~is_good][:3]])
    segments = evorun.evaluate(runs[0], few_positives, by="branch").segments
    assert "false_positive_rate" in segments and not {"roc_auc", "positive_recall"} & set(segments)


def test_command_prints_the_comparison_and_escapes_the_page(runs):
    NEW.replace({"branch": {"west": "<b>west"}}).to_csv("new.csv", index=False)
    options = ["--against", runs[1], "--by", "branch", "-o", "page.html"]
    output = run_cli("evaluate", runs[0], "new.csv", *options).out
    page = Path("page.html").read_text()
    for text in ("is better than", "good → bad", "false-positive rate"):
        assert text in output and text in page
    assert "<b>west" not in page and "&lt;b&gt;west" in page
