import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    ROOT,
    both_engines,
    make_classification_frame,
    make_regression_frame,
    parse_csv,
    predict_frame,
    read_metadata,
    read_scores,
    run_cli,
    run_spec,
)

import evorun
from evorun.data.schema.text_packing import unpack_texts
from evorun.errors import DataNotice

LINEAR = {"kind": "edge", "pool_size": 1, "generations": 1, "reservoir": [{"model": "linear"}]}


def create_mixed_frame(row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    frame = make_regression_frame(row_count, seed).assign(
        shop=rng.choice(["North", "South", "East"], row_count),
        day=pd.Timestamp(2024, 1, 1) + pd.to_timedelta(rng.integers(0, 300, row_count), "D"),
        same=1,
    )
    return frame.assign(y=frame.y + 4 * (frame.shop == "East"))


def create_reviews(row_count=300):
    rng = np.random.default_rng(0)
    is_good = rng.random(row_count) < 0.5
    filler = [" ".join(rng.choice([f"word{n}" for n in range(30)], 5)) for _ in is_good]
    texts = [
        f"{text} {'great' if is_positive else 'awful'}"
        for text, is_positive in zip(filler, is_good, strict=True)
    ]
    return pd.DataFrame({"review": texts, "y": np.where(is_good, "yes", "no")})


def explain_with_cli(frame, *args):
    frame.to_csv("new.csv", index=False)
    return parse_csv(run_cli("explain", "run", "new.csv", *args).out)


@both_engines
def test_contributions_sum_to_prediction_in_any_batch(kind):
    run_spec(create_mixed_frame(), kind)
    new = create_mixed_frame(6, seed=1).assign(id=range(6))
    result = explain_with_cli(new, "--keep", "id")
    assert list(result) == ["id", "prediction", "base", "a", "b", "c", "shop", "day", "same"]
    np.testing.assert_allclose(result.prediction, predict_frame(new)[0].prediction)
    np.testing.assert_allclose(result.loc[:, "base":].sum(axis=1), result.prediction, atol=1e-9)
    assert not result.same.any()
    single = evorun.load("run").explain(new.iloc[4].to_dict())
    np.testing.assert_allclose(single.iloc[0], result.iloc[4, 1:], atol=1e-9)
    run_cli("predict", "run", "new.csv", "--reasons", "2", "-o", "reasons.csv")
    reasons, contributions = pd.read_csv("reasons.csv"), result.loc[:, "a":]
    assert list(reasons)[3:] == ["reason_1", "contribution_1", "reason_2", "contribution_2"]
    assert reasons.reason_1.tolist() == contributions.abs().idxmax(axis=1).tolist()
    np.testing.assert_allclose(reasons.contribution_1.abs(), contributions.abs().max(axis=1))


def test_linear_contributions_equal_terms():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 12))).add_prefix("x")
    slopes = np.arange(12.0)
    fitted = evorun.EDGERegressor(reservoir=["linear"], pool_size=1, n_jobs=1).fit(x, x @ slopes)
    result = fitted.explain(x[10:15])
    assert list(result.index) == list(range(10, 15))
    np.testing.assert_allclose(result[x.columns], (x[10:15] - x.mean()) * slopes, atol=1)
    result = fitted.explain(x[10:15], background=x[:1])
    np.testing.assert_allclose(result[x.columns], (x[10:15] - x.iloc[0]) * slopes, atol=0.1)


@pytest.mark.parametrize("classes", [2, 3])
def test_class_contributions_sum_to_probability(classes):
    frame = make_regression_frame()
    y = pd.qcut(frame.pop("y"), classes, labels=False)
    positive = 0 if classes == 2 else None
    fitted = evorun.NeuralTreeClassifier(generations=3, positive=positive).fit(frame, y)
    result, probabilities = fitted.explain(frame[:9]), fitted.predict_proba(frame[:9])
    assert result.prediction.tolist() == fitted.predict(frame[:9]).tolist()
    assert fitted.predict(frame[:9], reasons=1).prediction.equals(result.prediction)
    expected = probabilities[:, 0] if classes == 2 else probabilities.max(1)
    np.testing.assert_allclose(result.loc[:, "base":].sum(axis=1), expected, atol=1e-9)


def test_influential_words_are_reported():
    run_spec(create_reviews(), data={"positive": "yes"}, engine=LINEAR)
    effects = {word["word"]: word["effect"] for word in read_metadata()["words"][:2]}
    assert effects["great"] > 0 > effects["awful"]
    new = pd.DataFrame({"review": ["word1 awful word2", None]})
    words = evorun.load("run").explain(new, words=True)["review words"]
    assert words[0].startswith("awful -") and not words[1]


def test_run_records_effects_segments_and_explanations():
    frame = create_mixed_frame(1000)
    noise = np.random.default_rng(5).normal(0, 6, 1000)
    run_spec(frame.assign(y=frame.y + noise * (frame.shop == "South")), engine=LINEAR)
    metadata = read_metadata()
    assert list(metadata["importance"])[:2] == ["a", "shop"]
    a, shop = metadata["effects"][:2]
    assert np.polyfit(a["values"], a["curves"]["y"], 1)[0] == pytest.approx(3, abs=0.5)
    assert shop["values"][np.argmax(shop["curves"]["y"])] == "East"
    assert [
        (segment["column"], segment["segment"]) for segment in metadata["segments"]["worst"]
    ] == [("shop", "South")]
    tested = pd.read_csv("run/predictions.csv", index_col="row").prediction
    assert len(metadata["explained"]) > 1
    for row in metadata["explained"]:
        total = row["base"] + row["rest"] + sum(part["contribution"] for part in row["parts"])
        assert total == pytest.approx(tested[row["row"]])


def test_format_1_model_requires_background():
    stored = ROOT / "tests/stored/graph"
    rows = stored.parent / "data.csv"
    assert run_cli("explain", stored, rows, status=2).code == "missing_background"
    result = parse_csv(run_cli("explain", stored, rows, "--background", rows).out)
    np.testing.assert_allclose(result.loc[:, "base":].sum(axis=1), result.prediction)
    assert "Drift was not measured" in run_cli("evaluate", stored, rows).out


def test_evaluate_reproduces_test_scores():
    frame = create_mixed_frame().assign(w=np.arange(200) % 3)
    run_spec(frame, data={"weight": "w"}, refit=False)
    tested = frame.iloc[pd.read_csv("run/predictions.csv").row]
    result = evorun.evaluate("run", tested)
    np.testing.assert_allclose(result.scores.new, result.scores.test)
    assert result.scores.new["rmse"] == pytest.approx(read_scores().rmse["tree"])
    east, segments = frame[frame.shop == "East"], evorun.evaluate("run", frame, by="shop").segments
    errors = np.abs(evorun.load("run").predict(east) - east.y)
    assert segments.mae["East"] == pytest.approx(np.average(errors, weights=east.w))
    assert result.drift == []


def test_evaluate_and_predict_report_unit_drift():
    run_spec(create_mixed_frame())
    new = create_mixed_frame(100, seed=1).assign(b=lambda frame: frame.b * 1000, shop="<b>West")
    assert "'b'" in predict_frame(new)[1]
    process = run_cli("evaluate", "run", "new.csv", "--by", "shop", "-o", "page.html")
    assert "'b'" in process.out and "'shop'" in process.out
    changes = {shift.column: shift.change for shift in evorun.evaluate("run", new).drift}
    assert changes == {"b": "range", "shop": "levels"}
    assert "&lt;b&gt;West" in Path("page.html").read_text()
    new.drop(columns="y").to_csv("new.csv", index=False)
    unlabeled = run_cli("evaluate", "run", "new.csv").out
    assert "'b'" in unlabeled and "rmse" not in unlabeled


def test_new_labels_are_parsed_as_in_training():
    frame = make_classification_frame().replace({"yes": "NA", "no": "EU"})
    run_spec(frame, data={"missing": ["unknown"]})
    model = evorun.load("run")
    new = frame[:20].assign(y=model.predict(frame[:20])).replace({"EU": " eu"})
    new.loc[:3, "y"] = ["ASIA", "", "Unknown", "ASIA"]
    result = evorun.evaluate("run", new)
    assert result.scored == 18
    assert result.scores.new["accuracy"] == pytest.approx(16 / 18)
    assert any("2 values in 'y'" in note for note in result.notes)


def test_evaluate_excludes_declared_missing_codes():
    frame = make_regression_frame()
    estimator = evorun.NeuralTreeRegressor(generations=5, missing=[-999])
    estimator.fit(frame[["a", "b", "c"]], frame.y).save("saved")
    new = make_regression_frame(100, seed=1)
    clean = evorun.evaluate("saved", new[5:]).scores
    new.loc[:4, "y"] = -999
    assert list(clean) == ["new"]
    pd.testing.assert_frame_equal(evorun.evaluate("saved", new).scores, clean)


def test_series_is_scored_one_step_ahead_and_not_explained():
    stored = ROOT / "tests/stored/series"
    spec = read_metadata(stored)["spec"]
    path = stored.parent / Path(spec["data.path"]).name
    errors = (
        parse_csv(run_cli("predict", stored, path).out).prediction
        - pd.read_csv(path)[spec["data.target"]]
    )
    result = evorun.evaluate(stored, pd.read_csv(path))
    assert result.scores.new["mae"] == pytest.approx(errors.abs().mean())
    assert run_cli("explain", stored, path, status=2).code == "not_explainable"


@both_engines
def test_single_record_prediction_equals_batch(kind):
    run_spec(create_mixed_frame(), kind)
    model, new = evorun.load("run"), create_mixed_frame(4, seed=1)
    with warnings.catch_warnings(action="ignore"):
        batch = model.predict_interval(new)
        for index, record in enumerate(new.to_dict("records")):
            for rows in (record, [record], new[index : index + 1]):
                np.testing.assert_allclose(model.predict_interval(rows)[0], batch[index])
    with pytest.warns(DataNotice, match="shop"):
        model.predict(record | {"shop": "West"})


def test_background_has_no_training_row_and_preserves_mean():
    frame = make_regression_frame(300).assign(
        review=create_reviews().review + " signed " + np.arange(300).astype(str)
    )
    frame["b"] = frame.a + frame.b / 10  # so that a * b is not what it is in shuffled rows
    frame["y"] = 3 * frame.a * frame.b
    run_spec(frame, "edge")
    model = evorun.load("run")
    real = {tuple(row) for row in frame[["a", "b", "c"]].to_numpy()}
    assert not real & {tuple(row) for row in model.background[:, :3]}
    (text,) = model.schema.text_spans
    stored = unpack_texts(model.background[:, text.start : text.stop]).tobytes()
    assert b"signed" in stored and not re.search(rb"signed \d", stored)
    result = model.explain(frame[:1])
    assert result.base[0] == pytest.approx(model.predict(frame).mean(), abs=0.2 * frame.y.std())
