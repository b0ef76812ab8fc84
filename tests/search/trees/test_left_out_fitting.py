"""Leave-one-out predictions of a template do not depend on the left-out target."""

import numpy as np
import pytest

from evorun.search.trees.curve_fitting import Sample
from evorun.search.trees.left_out_fitting import fit_without_row, predict_left_out
from evorun.search.trees.subspace_fitting import fit_near_start
from evorun.search.trees.template_fitting import GroupColumn, TemplateCurve
from evorun.search.trees.templates import parse_template

LEVELS = np.repeat([0, 1, 2, 3], [1, 2, 4, 5])
X, Y = np.random.default_rng(0).uniform(1, 9, (2, len(LEVELS)))
COLUMNS = {level: 1.0 * (level == LEVELS) for level in range(4)} | {
    4: X,
    5: 1.0 * (LEVELS % 3 == 0),
}
SINGLE_ROW = GroupColumn("group", {str(level): level for level in range(4)}, None)
TWO_ROWS = GroupColumn("group", {"1": 1, "2": 2, "0 and 3": 5}, None)  # in its smallest level


def fit_template(text, groups, y):
    curve = TemplateCurve(parse_template(text), {"flag": 0, "x": 4}, {}, groups)
    return fit_near_start(curve, np.ones(len(curve.labels)), Sample(COLUMNS, y, np.ones(len(y))))


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("a * x + b", {"a": SINGLE_ROW}),
        ("a * x + b", {"a": TWO_ROWS, "b": TWO_ROWS}),
        ("a * x + b * flag", {}),
    ],
)
@pytest.mark.parametrize("row_index", [0, 1, 5])
def test_prediction_ignores_the_left_out_target(text, groups, row_index):
    predictions = []
    for shift in (0, 100):
        fit = fit_template(text, groups, Y + shift * (np.arange(len(Y)) == row_index))
        refitted = fit.curve.differentiate(fit_without_row(fit, row_index).values, fit.sample)[0]
        predictions.append([refitted[row_index], predict_left_out(fit)[row_index]])
    np.testing.assert_allclose(*predictions, atol=1e-4)


@pytest.mark.parametrize("text", ["a * x + b", "a * x / (b + x)"])
def test_undetermined_constants_stay_near_their_start(text):
    y = parse_template(text).evaluate({"x": X, "a": 1 + LEVELS / 10, "b": 1.2}) + Y / 1000
    fit = fit_template(text, {"a": SINGLE_ROW, "b": SINGLE_ROW}, y)
    assert fit.output[0] == pytest.approx(y[0]) and np.abs(fit.values - 1).max() < 0.5


def test_only_row_of_a_level_gets_the_mean_of_the_other_levels():
    slopes = [np.linalg.lstsq(X[k == LEVELS, None], Y[k == LEVELS])[0] for k in (1, 2, 3)]
    prediction = predict_left_out(fit_template("a * x", {"a": SINGLE_ROW}, Y))[0]
    assert prediction == pytest.approx(np.mean(slopes) * X[0])
