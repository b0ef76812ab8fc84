"""Thresholds and costs, from the spec to the saved model and its export."""

import runpy

import numpy as np
import pandas as pd
import pytest
from conftest import predict_frame, read_metadata, read_scores, run_cli, run_spec

import evorun


def create_loans(row_count=1500, strength=0.9):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)).round(3), columns=["a", "b"])
    defaults = rng.random(row_count) < 1 / (1 + np.exp(3.3 - strength * frame.a))
    return frame.assign(y=np.where(defaults, "bad", "good"))


def create_grades(row_count=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)).round(3), columns=["a", "b"])
    codes = np.digitize(frame.a + frame.pop("b"), [-1, 1])
    return frame.assign(y=np.array(["lo", "mid", "hi"])[codes])


def predict_with_python(frame):
    run_cli("export", "run", "--to", "python", "-o", "exported.py")
    return runpy.run_path("exported.py")["predict"](frame).tolist()


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("tree", {"threshold": 0.1}),
        ("edge", {"threshold": 0.1}),
        ("tree", {"costs": {"false_negative": 9}}),
        ("edge", {"costs": {"bad": {"good": 8, "bad": -1}, "good": {"bad": 1}}}),
    ],
)
def test_threshold_is_applied_printed_and_saved(kind, keys):
    frame = create_loans(600)
    assert "threshold of 0.1" in run_spec(frame, kind, **keys).out
    tested, new = pd.read_csv("run/predictions.csv"), predict_frame(frame)[0]
    for rows in (tested, new):
        assert rows.prediction.eq("bad").tolist() == (rows.p_bad > 0.1).tolist()
    counts = pd.crosstab(tested.actual, tested.prediction)
    decision = read_metadata()["decision"]
    assert (decision["true_positives"], decision["false_negatives"]) == tuple(counts.loc["bad"])
    assert decision["false_positives"] == counts.loc["good", "bad"]
    assert evorun.load("run").threshold == 0.1
    assert read_scores().positive_recall["linear"] > 0
    if kind == "tree":
        assert predict_with_python(frame) == new.prediction.tolist()


def test_costs_select_minimum_cost_class():
    frame = create_grades()
    run_spec(frame, costs={"hi": {"lo": 20, "mid": 5}})
    costs = pd.DataFrame(1 - np.eye(3), *[["hi", "lo", "mid"]] * 2)
    costs.loc["hi"] = [0, 20, 5]
    rows = pd.read_csv("run/predictions.csv")
    expected = rows[["p_hi", "p_lo", "p_mid"]].to_numpy() @ costs
    assert rows.prediction.tolist() == expected.idxmin(axis=1).tolist()
    row_costs = [costs.loc[pair] for pair in zip(rows.actual, rows.prediction, strict=True)]
    assert read_scores().cost["tree"] == pytest.approx(np.mean(row_costs))
    assert read_scores().cost["majority"] == pytest.approx(rows.actual.ne("hi").mean())
    assert predict_with_python(frame) == predict_frame(frame)[0].prediction.tolist()


def test_default_threshold_matches_rare_class_prevalence():
    frame = create_loans(4000)
    run_spec(frame, "edge")
    assert read_metadata()["decision"]["reason"] == "rare"
    is_positive = predict_frame(frame)[0].prediction.eq("bad")
    assert is_positive.mean() == pytest.approx(frame.y.eq("bad").mean(), rel=0.3)
    assert read_scores().positive_recall["linear"] > 0
    assert read_metadata()["gains"][0]["baseline"] in ("linear", "majority")


def test_uninformative_features_predict_no_positives():
    run_spec(create_loans(strength=0), "edge")
    decision = read_metadata()["decision"]
    assert decision["threshold"] == 0.5
    assert decision["true_positives"] == decision["false_positives"] == 0


def test_estimator_threshold_applies_to_class_1():
    frame = create_grades()
    model = evorun.NeuralTreeClassifier(generations=3, random_state=0, threshold=0.8)
    x = frame[["a"]]
    model.fit(x, 1 * frame.y.ne("lo"))
    assert model.predict(x).tolist() == (model.predict_proba(x)[:, 1] > 0.8).tolist()
    model.set_params(threshold=None, costs={1: {0: 3}}).fit(x, 1 * frame.y.ne("lo"))
    assert model.model_.threshold == 0.25


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({"threshold": 0.2}, "requires_two_classes"),
        ({"costs": {"false_negative": 2}}, "requires_two_classes"),
        ({"costs": {"false_negatives": 2}}, "invalid_spec"),
        ({"costs": {"hi": {"low": 2}}}, "unknown_class"),
        ({"costs": {"hi": {"hi": 2}}}, "invalid_costs"),
        ({"costs": {"hi": {"lo": "high"}}}, "invalid_spec"),
        ({"threshold": 0.2, "costs": {"hi": {"lo": 2}}}, "requires_two_classes"),
    ],
)
def test_invalid_threshold_or_costs_are_rejected(keys, code):
    assert run_spec(create_grades(60), status=2, **keys).code == code
