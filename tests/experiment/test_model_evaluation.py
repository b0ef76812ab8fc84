"""`evaluate` scores every labelled row, and detects training rows."""

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, expect_error, make_regression_frame, run_cli, run_spec

import evorun
from evorun.data.schema.diagnostics import Diagnostics
from evorun.experiment.model_evaluation import evaluate_model
from evorun.experiment.scored_rows import SavedModel
from evorun.models.row_hashes import MAX_HASHES, RowHashes

STORED = ROOT / "tests/stored"


def create_frame(row_count, seed):
    frame = make_regression_frame(row_count, seed)
    frame.loc[::7, "b"] = np.nan
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(row_count) * 7 % 31, unit="D")
    return frame.assign(color=np.where(frame.c > 0, "Red", "blue"), day=days)


@pytest.mark.parametrize(("refit", "expected"), [(True, 100), (False, 80)])
def test_training_rows_are_counted(refit, expected):
    training = create_frame(100, seed=0)
    new = create_frame(50, seed=1)
    run_spec(training, refit=refit)
    output = run_cli("evaluate", "run", "data.csv").out
    assert f"trained on {expected} of" in " ".join(output.split()) and "new row" not in output
    mixed = pd.concat([new, training]).iloc[::-1, ::-1]
    assert evorun.evaluate("run", mixed).trained == expected
    evaluation = evorun.evaluate("run", new)
    assert (evaluation.trained, evaluation.overlap) == (0, None)


def test_matches_in_discrete_data_are_attributed_to_chance():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.integers(0, 4, 200), "y": rng.normal(size=200)})
    fitted = evorun.NeuralTreeRegressor(generations=1, n_jobs=1, random_state=0)
    fitted.fit(frame[["a"]][:100], frame.y[:100])
    assert evorun.evaluate(fitted.model_, frame[100:]).overlap == "chance"


def test_sketch_of_a_million_rows_is_bounded_and_estimates_the_count():
    hashes = np.random.default_rng(0).integers(2**63, size=1_300_000)
    sketch = RowHashes.from_hashes(hashes[:1_000_000])
    assert len(sketch.hashes) == MAX_HASHES
    assert np.nanmean(sketch.mark_matches(hashes[900_000:])) == pytest.approx(0.25, rel=0.03)
    assert np.nansum(sketch.mark_matches(hashes[1_000_000:])) == 0


def test_stored_model_scores_an_outlier():
    model = evorun.load(STORED / "graph")
    frame = pd.read_csv(STORED / "data.csv").dropna(subset="y")
    frame.loc[frame.index[3], "y"] = 2_500_000
    evaluation = evorun.evaluate(STORED / "graph", frame)
    expected = np.sqrt(np.mean((model.predict(frame) - frame.y) ** 2))
    assert evaluation.scored == len(frame) and evaluation.trained is None
    assert evaluation.scores.new["rmse"] == pytest.approx(expected)


@pytest.mark.parametrize("step_count", [1, 5])
def test_forecaster_is_scored_on_rows_that_continue_its_history(step_count):
    days = pd.date_range("2024-01-01", periods=70 + step_count)
    frame = pd.concat(
        pd.DataFrame({"day": days, "shop": shop, "sold": level + days.day_of_week})
        for shop, level in (("north", 10.0), ("south", 50.0))
    )
    fitted = evorun.Forecaster(
        "sold", "day", "shop", 7, n_jobs=1, options={"reservoir": ["seasonal_naive"]}
    ).fit(frame[frame.day < days[70]])
    actuals = frame[frame.day >= days[70]]
    evaluation = evorun.evaluate(fitted.model_, actuals.assign(sold=actuals.sold + 2))
    assert (evaluation.scored, evaluation.trained) == (2 * step_count, 0)
    assert evorun.evaluate(fitted.model_, frame[frame.day >= days[67]]).trained == 2 * 3
    assert evaluation.scores.new["mae"] == pytest.approx(2)


def test_segments_may_mix_numbers_and_words():
    frame = pd.read_csv(STORED / "data.csv").dropna(subset="y").head(40)
    sizes = [*map(str, range(38)), "large", "large"]
    segments = evorun.evaluate(STORED / "graph", frame.assign(fit=sizes), by="fit").segments
    assert segments.rows.sum() == 40 and segments.rows["large"] == 2


def test_sigma_gives_the_weights():
    model, frame = (
        evorun.load(STORED / "graph"),
        pd.read_csv(STORED / "data.csv").dropna(subset="y"),
    )
    frame["sigma"] = np.linspace(1, 5, len(frame))
    saved = SavedModel(model, "run", {"data.sigma": "sigma"})
    expected = np.average((model.predict(frame) - frame.y) ** 2, weights=frame.sigma**-2)
    assert evaluate_model(saved, [frame], Diagnostics()).scores.new["mse"] == pytest.approx(
        expected
    )


def test_mase_is_scaled_by_the_season_of_the_spec():
    y = 50 + 10 * np.sin(np.arange(126) * np.pi / 6) + np.random.default_rng(0).normal(size=126)
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=126), "y": y})
    options = {"pool_size": 2, "generations": 1}
    forecaster = evorun.Forecaster("y", "day", steps=6, season=12, n_jobs=1, options=options)
    scores = evorun.evaluate(forecaster.fit(frame[:120]).model_, frame[120:]).scores.new
    assert scores.mae / scores.mase == pytest.approx(np.abs(y[12:120] - y[:108]).mean(), rel=0.2)
    with expect_error("invalid_value"):
        evorun.evaluate(forecaster, frame[120:])
