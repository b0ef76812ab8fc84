"""Sampled importance and effect curves, against brute force on all test rows."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest

from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.target_column import TargetColumn
from evorun.models.table_model import TableModel
from evorun.report.insight_sections import InsightSections
from evorun.tasks.insights import INSIGHTS_BUDGET_FRACTION, InsightEstimator
from evorun.tasks.run_metadata import Effect, Insights

ROW_MICROSECONDS = 100  # of a large graph


@dataclass
class CountingPredictor:
    """Has interactions, a heavy-tailed column, a rare flag and missing values."""

    is_classifier: bool
    row_count: int = 0

    def predict(self, x, raw=None):
        self.row_count += len(x)
        a, b, skewed, flag, level = np.nan_to_num(x, nan=1.0).T
        score = a + a * b * (level == 1) + np.sin(2 * b) + 0.4 * skewed + 4 * flag + level / 2 - 4
        if not self.is_classifier:
            return score[:, None]
        probability = 1 / (1 + np.exp(-score))
        return np.column_stack([1 - probability, probability])


def create_insights(is_classifier, budget, row_count=3000, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({
        "a": rng.normal(size=row_count),
        "b": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
        "skewed": rng.lognormal(size=row_count),
        "flag": 1.0 * (rng.random(row_count) < 0.02),
        "level": pd.Categorical(rng.choice(["p", "q", "r"], row_count, p=[0.6, 0.3, 0.1])),
    })  # fmt: skip
    formats = dict.fromkeys(frame, ColumnFormat("number")) | {"level": ColumnFormat("category")}
    target = TargetColumn("y", ["no", "yes"] if is_classifier else [])
    predictor = CountingPredictor(is_classifier)
    model = TableModel(Schema.from_frame(frame, formats), predictor, target, list(frame))
    vars(model)["explainer"] = replace(model.explainer, row_microseconds=ROW_MICROSECONDS)
    return InsightEstimator(model, frame, model.predict_typed(frame), None, {}, budget)


def compute_curve(insights, effect):
    frame, name = insights.frame, effect.column
    variants = (
        frame.assign(**{name: pd.Series(value, frame.index).astype(frame[name].dtype)})
        for value in effect.values
    )
    return np.array(
        [insights.model.predict_typed(variant).output[:, -1].mean() for variant in variants]
    )


def compute_importance(insights):
    x = insights.model.schema.encode(insights.frame)
    predict = insights.model.predictor.predict
    changes = np.zeros(x.shape[1])
    for shift in range(1, 11):
        for index, mask in enumerate(np.eye(x.shape[1], dtype=bool)):
            swapped = np.where(mask, np.roll(x, shift, 0), x)
            changes[index] += np.abs(predict(swapped) - predict(x)).mean()
    return dict(zip(insights.frame, changes / changes.sum(), strict=True))


@pytest.mark.parametrize("budget", [None, 15, 3])
@pytest.mark.parametrize("is_classifier", [False, True])
def test_estimates_are_within_their_stated_error(is_classifier, budget):
    insights = create_insights(is_classifier, budget)
    estimate = insights.compute_importance()
    expected = compute_importance(insights)
    assert estimate.importance == pytest.approx(expected, abs=estimate.importance_error)
    effects = insights.compute_effects()
    assert len(effects) >= 3
    for effect in effects:
        (curve,) = effect.curves.values()
        assert curve == pytest.approx(compute_curve(insights, effect), abs=effect.error)
        if budget is None:
            assert effect.error < 0.25 * insights.prediction.output[:, -1].std()
    assert budget or estimate.importance_error < 0.06


def test_curves_of_few_rows_are_exact_and_state_no_error():
    insights = create_insights(True, None, row_count=30)
    for effect in insights.compute_effects():
        assert effect.error == 0
        assert effect.curves["yes"] == pytest.approx(compute_curve(insights, effect))


def test_prediction_count_fits_the_budget():
    insights = create_insights(True, 15)
    insights.model.predictor.row_count = 0
    insights.compute_effects()
    seconds = insights.model.predictor.row_count * ROW_MICROSECONDS / 1e6
    assert 0 < seconds <= 15 * INSIGHTS_BUDGET_FRACTION


def test_report_states_the_errors():
    effect = Effect(column="a", kind="number", values=[0, 1], curves={"y": [0.1, 0.3]}, error=0.012)
    insights = Insights(importance_error=0.031, effects=[effect])
    variables = InsightSections(insights, "y", is_classifier=True).build_variables()
    assert "±3.1 points" in variables["importance_note"]
    assert "±1.2 points" in variables["effects"][0].caption
