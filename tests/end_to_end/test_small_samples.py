"""A run on a table that is too small for a test set."""

import numpy as np
import pandas as pd
import pytest

import evorun
from evorun.errors import InputError

PLANETS = pd.DataFrame(
    {"a": [0.3871, 0.7233, 1.0, 1.5237, 5.2034], "period": [87.97, 224.7, 365.26, 686.98, 4332.6]}
)


def run_formula(frame, path, **engine):
    spec = {"data": {"target": "period"}, "engine": {"kind": "tree", "generations": 1} | engine}
    return evorun.run(spec, data=frame, out=path, jobs=1)


def test_five_planets_give_keplers_law_and_its_curve(tmp_path):
    run = run_formula(PLANETS, tmp_path / "run")
    assert run.model.formula().endswith(" * a^1.5")
    assert run.model.get_parameters().value.tolist() == pytest.approx([365.2], 1e-3)
    report = (tmp_path / "run" / "report.html").read_text()
    assert 'aria-label="period by a"' in report and "standard error" in report


def test_scores_are_of_left_out_rows(tmp_path):
    run_formula(PLANETS, tmp_path / "run", template="k * a + c")
    expected = [
        np.polyval(np.polyfit(PLANETS.a.drop(row), PLANETS.period.drop(row), 1), PLANETS.a[row])
        for row in PLANETS.index
    ]
    predictions = pd.read_csv(tmp_path / "run" / "predictions.csv")
    np.testing.assert_allclose(predictions.prediction, expected, 1e-6)


@pytest.mark.parametrize(("row_count", "engine"), [(3, {}), (5, {"preset": "paper"})])
def test_too_few_rows_are_rejected(tmp_path, row_count, engine):
    with pytest.raises(InputError) as excinfo:
        run_formula(PLANETS[:row_count], tmp_path / "run", **engine)
    assert excinfo.value.code == "too_few_rows"


def test_template_of_a_year_is_a_table_and_not_a_forecast(tmp_path):
    frame = pd.DataFrame({"year": range(1990, 2010), "period": 5 + 2.0 * np.arange(20) ** 2})
    run = run_formula(frame, tmp_path / "run", template="a + b * (year - 1990)^2")
    assert run.model.get_parameters().value.tolist() == pytest.approx([5, 2])
