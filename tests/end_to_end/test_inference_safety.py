"""Inference removes no value, and does not depend on test rows, zero weights or column order."""

import numpy as np
import pandas as pd
import pytest
from conftest import (
    both_engines,
    expect_error,
    make_classification_frame,
    make_regression_frame,
    read_metadata,
    read_scores,
    run_cli,
    run_spec,
    write_spec,
)

import evorun
from evorun.data.data_settings import DataSettings
from evorun.errors import DataNotice
from evorun.tasks.table_loader import read_table
from evorun.tasks.table_training import learn_schema
from evorun.tasks.task_factory import create_task
from evorun.tasks.task_settings import TaskSettings


def create_table_task(frame, **data):
    settings = TaskSettings(data=DataSettings(target="y", **data), engine={"kind": "edge"})
    return create_task(settings, read_table(settings.data, frame))


def fit_training_schema(task):
    fold = task.create_folds(0)[0]
    return learn_schema(fold.dataset.select_rows(fold.partition.train), task.settings.engine)


def create_prices():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.uniform(5, 20, 300), "premium": np.arange(300) % 20 == 0})
    return frame.assign(y=frame["size"].mask(frame.premium, 99.99), premium=frame.premium * 1)


@both_engines
def test_repeated_high_price_is_predicted(kind):
    run_spec(create_prices(), kind)
    assert evorun.load("run").predict({"size": 9, "premium": 1}) == pytest.approx(99.99, abs=3)


def test_estimator_keeps_outliers_and_rejects_a_negative_code():
    features = create_prices()
    y = features.pop("y")
    model = evorun.NeuralTreeRegressor(generations=5, random_state=0)
    with pytest.warns(DataNotice, match="99.99"):
        model.fit(features, y)
    np.testing.assert_allclose(model.predict(features[y > 99]), 99.99, atol=3)
    with expect_error("ambiguous_missing_code"):
        model.fit(features, y.replace(99.99, -999))


def test_extreme_claim_in_test_file_is_scored():
    test = make_regression_frame(100, seed=1)
    test.loc[7, "y"] = 2_500_000
    test.to_csv("test.csv", index=False)
    run_spec(make_regression_frame(), data={"test_path": "test.csv"})
    assert read_scores().rmse["tree"] == pytest.approx(250_000, rel=1e-3)
    assert "row 8: '2500000'" in read_metadata()["warnings"][0]


@pytest.mark.parametrize(("kind", "slope"), [("edge", 0), ("tree", 0), ("tree", 0.038)])
def test_real_999_differs_from_a_missing_value(kind, slope):
    frame = make_regression_frame(300).assign(x=np.random.default_rng(1).uniform(0, 100, 300))
    frame["y"] = 100 + slope * frame.x + frame.a / 2
    frame.loc[:19, "x"] = 999
    frame.loc[:19, "y"] = 138 + frame.a / 2
    frame.loc[20:39, "x"] = np.nan
    run_spec(frame, kind)
    rows = pd.DataFrame({"x": [998, 999, 1000, np.nan], "a": 0, "b": 0, "c": 0})
    expected = [138, 138, 138, 100 + 50 * slope]
    np.testing.assert_allclose(evorun.load("run").predict(rows), expected, atol=2)


def test_year_9999_gets_an_indicator_and_is_not_missing():
    dates = pd.date_range("2020", periods=200).astype(str).to_series(index=range(200))
    dates[:30] = "9999-12-31"
    dates[30:40] = None
    task = create_table_task(make_regression_frame().assign(end=dates))
    schema = fit_training_schema(task)
    x = schema.encode(task.table.frame)
    indexes = [i for i, feature in enumerate(schema.features) if feature.column.name == "end"]
    assert x[:, indexes[-1]].tolist() == [1] * 30 + [0] * 170
    assert np.nanmax(x[:, indexes[0]]) < 20_000 and np.isnan(x[30:40, indexes[0]]).all()


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("a", ["999", "999", "4e7"]),
        ("id", ["7", "7", "0.5"]),
        ("code", ["007", "008", "009"]),
        ("mass", ["2 g"] * 40),
    ],
)
def test_test_cells_do_not_change_the_schema(name, cells):
    rng = np.random.default_rng(0)
    frame = (
        make_regression_frame().assign(id=range(200), code=rng.integers(100, 150, 200)).astype(str)
    )
    frame["mass"] = [f"{row + 1} {'kg' if row % 20 < 11 else 'g'}" for row in range(200)]
    frame.loc[:1, "y"] = None
    task = create_table_task(frame)
    test_rows = task.table.frame.index[task.create_folds(0)[0].partition.test]
    frame.loc[test_rows[: len(cells)], name] = cells
    assert fit_training_schema(create_table_task(frame)) == fit_training_schema(task)


def test_test_file_may_differ_in_case_and_lack_ignored_columns():
    make_regression_frame().to_csv("train.csv", index=False)
    make_regression_frame(20)[["a", "b", "y"]].rename(columns=str.upper).to_csv("test.csv")
    data = DataSettings(path="train.csv", test_path="test.csv", target="y", columns={"c": "ignore"})
    test_rows = read_table(data).frame[200:]
    assert test_rows.equals(make_regression_frame(20)[["a", "b", "y"]])


def test_test_file_does_not_decide_the_task():
    make_classification_frame().assign(y=np.arange(200) % 3 * 10).to_csv("train.csv", index=False)
    make_regression_frame(20).to_csv("test.csv", index=False)
    table = read_table(DataSettings(path="train.csv", test_path="test.csv", target="y"))
    assert table.data.task == "classification"


@pytest.mark.parametrize("name", ["cycle", "km", "index"])
def test_counter_that_predicts_the_target_is_used(name):
    frame = make_regression_frame().assign(**{name: np.arange(1, 201)})
    run_spec(frame.assign(y=3 * frame.a + 0.05 * frame[name]))
    assert read_scores().r2["tree"] > 0.99


@pytest.mark.parametrize("name", ["PARCELNO", "parcel"])
@pytest.mark.parametrize("is_predictive", [False, True])
def test_long_id_is_dropped_or_warned_of(name, is_predictive):
    ids = np.random.default_rng(1).integers(10**11, 10**12, 200)
    frame = make_regression_frame().assign(**{name: ids})
    task = create_table_task(frame.assign(y=frame.y + is_predictive * (ids // 10**11 % 2) * 3))
    assert (name in fit_training_schema(task).formats) == is_predictive
    assert any(name in warning for warning in task.warnings) == is_predictive


@pytest.mark.parametrize("name", ["rownames", "order_id"])
def test_row_number_that_only_reveals_blocks_of_rows_is_dropped(name):
    frame = make_regression_frame().assign(**{name: range(200)})
    task = create_table_task(frame.assign(y=frame.y + 9 * (frame[name] // 10 % 2)))
    assert name not in fit_training_schema(task).formats


@pytest.mark.parametrize(("name", "is_used"), [("Id", False), ("cycle", True)])
def test_counter_in_a_file_sorted_by_class_is_warned_of(name, is_used):
    task = create_table_task(
        make_classification_frame().sort_values("y").assign(**{name: range(200)})
    )
    assert (name in fit_training_schema(task).formats) == is_used
    assert any(name in warning and "sorted" in warning for warning in task.warnings)


@pytest.mark.parametrize(
    ("kind", "characters", "words"),
    [
        ("edge", "这家店的菜品服务环境价格我们今天朋友一起", ("非常满意", "十分糟糕")),
        ("tree", "このみせはきょうともだちとたべました", ("おいしい", "まずかった")),
        ("tree", "กขคงจฉชซญดตถทนบปผพฟมยรลวสหอ", ("ดีมาก", "แย่ที่สุด")),
    ],
    ids=["Chinese", "Japanese", "Thai"],
)
def test_text_without_spaces_is_used(kind, characters, words):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    reviews = [words[label].join(map("".join, rng.choice([*characters], (2, 7)))) for label in y]
    frame = pd.DataFrame({"review": reviews, "y": y})
    run_spec(frame, kind)
    assert read_scores().accuracy[kind] > 0.95
    if kind == "tree":
        exec(run_cli("export", "run", "--to", "python").out, module := {})
        assert (module["predict"](frame) == evorun.load("run").predict(frame)).all()


@pytest.mark.parametrize("create_frame", [make_regression_frame, make_classification_frame])
def test_zero_weight_rows_change_nothing(create_frame):
    frame = create_frame().assign(w=np.arange(200) % 3)
    frame.loc[frame.w == 0, "y"] = 500 if create_frame is make_regression_frame else "other"
    frame["a"] = frame.a.astype(object).mask(frame.w == 0, "not measured")
    run_spec(frame, data={"weight": "w"})
    run_spec(frame[frame.w > 0], data={"weight": "w"}, out="removed")
    pd.testing.assert_frame_equal(read_scores(), read_scores("removed"))
    rows = make_regression_frame(seed=1)
    assert (evorun.load("run").predict(rows) == evorun.load("removed").predict(rows)).all()


@both_engines
def test_column_order_does_not_change_the_model(kind):
    frame = make_regression_frame().assign(town=np.resize(["Oslo", "Bern", "Riga"], 200))
    run_spec(frame, kind)
    output = run_spec(frame.iloc[:, ::-1], kind, out="reversed").err
    model = evorun.load("reversed")
    np.testing.assert_array_equal(model.predict(frame), evorun.load("run").predict(frame))
    assert model.columns == ["town", "c", "b", "a"] and "'c', 'b', 'a'" in output


def test_group_conflicts_with_a_random_split_and_with_a_forecast():
    frame = make_regression_frame().assign(shop=np.arange(200) // 20, day=range(200))
    spec = write_spec(frame, data={"group": "shop"}, split={"kind": "random"})
    assert run_cli("check", spec, status=2).code == "group_in_random_split"
    spec = write_spec(frame, data={"group": "shop", "time": "day", "lags": "auto"})
    assert run_cli("check", spec, status=2).code == "group_in_forecast"
