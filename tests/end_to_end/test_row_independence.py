"""A row's prediction depends only on that row and the model, through every interface."""

import numpy as np
import pandas as pd
import pytest
from conftest import both_engines, make_regression_frame, parse_csv, read_scores, run_cli, run_spec

import evorun
from evorun.data.readers import table_reader
from evorun.errors import DataNotice

TOWNS = {"İstanbul": 9, "ΒΟΛΟΣ": -9, "Köln": 0}
SIZES = {"20": 0, "007": 8, "2.50": -8}
IRREGULAR_CELLS = {
    "km": ["5.000,0", "2.5", "1,5", "1 234", "<5", "", "-999", "7 km", "3k"],
    "views": ["950", "1.2k", "1,2K", "0.01M", ">2k"],
    "when": [
        "2024-01-20T00:00:00+09:00", "2024-01-20T01:00:00+09:00", "2024-01-20 23:30",
        "2024-01-20T05:00Z", "20 Jan 2024 18:00", "23/04/2024", "",
    ],
    "town": ["İSTANBUL", " ΒΟΛΟΣ ", "Βολοσ", "köln", "NA", "Oslo"],
    "size": ["20.0", "20,0", "7", "2.5", "21", ""],
    "version": ["2.1", "2,1"],
}  # fmt: skip


def create_trips(row_count, rng):
    """Return German-formatted columns, each of which affects `y`."""
    km = rng.integers(100, 9000, row_count) + 0.5
    views = rng.integers(1, 150, row_count) * 100
    hours = rng.integers(24, size=row_count)
    frame = pd.DataFrame({
        "km": [f"{value:,.1f}".translate(str.maketrans(",.", ".,")) for value in km],
        "views": [f"{n / 1000:g}k".replace(".", ",") if n >= 1000 else str(n) for n in views],
        "when": [f"2024-01-20T{hour:02}:00:00+09:00" for hour in hours],
        "town": rng.choice(list(TOWNS), row_count),
        "size": rng.choice(list(SIZES), row_count),
    })  # fmt: skip
    y = km / 300 + views / 500 + hours + frame.town.map(TOWNS) + frame["size"].map(SIZES)
    frame.loc[:3, "km"] = "-999"
    return frame.assign(y=[f"{value:.4f}".replace(".", ",") for value in y])


def predict_with_cli(frame):
    frame.to_csv("new.csv", sep=";", index=False)
    return parse_csv(run_cli("predict", "run", "new.csv").out).prediction.to_numpy()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "zone"), [("edge", None), ("tree", "Asia/Dubai")])
def test_prediction_is_independent_of_batch_and_interface(kind, zone, monkeypatch):
    rng = np.random.default_rng(0)
    run_spec(create_trips(300, rng), kind, {"decimal": ",", "timezone": zone})
    assert read_scores().r2[kind] > 0.85
    rows = create_trips(120, rng).drop(columns="y").assign(version="1")
    for name, cells in IRREGULAR_CELLS.items():
        rows[name] = rows[name].mask(rng.random(120) < 0.4, rng.choice(cells, 120))
    model = evorun.load("run")
    expected = np.array([model.predict(record)[0] for record in rows.to_dict("records")])
    assert np.isfinite(expected).all()

    def assert_matches(
        actual, row_indices=slice(None)
    ):  # EDGE's members compute in single precision
        np.testing.assert_allclose(
            actual, expected[row_indices], atol=1e-4 if kind == "edge" else 1e-8
        )

    for size in (1, 2, 10, 120):
        row_indices = rng.permutation(120)[:size]
        assert_matches(model.predict(rows.iloc[row_indices, ::-1]), row_indices)
        assert_matches(model.predict(rows.iloc[row_indices].to_dict("records")), row_indices)
        assert_matches(predict_with_cli(rows.iloc[row_indices]), row_indices)
    monkeypatch.setattr(table_reader, "BLOCK_SIZE", 512)
    assert_matches(predict_with_cli(rows))
    if kind == "tree":
        exec(run_cli("export", "run", "--to", "python").out, module := {})
        assert_matches(module["predict"](rows))
        assert_matches(module["predict"](rows.to_dict("list")))

    record_in_python = {
        "km": 5000,
        "views": 1200,
        "when": "2024-01-20T10:00+09:00",
        "town": "Köln",
        "size": 20,
    }
    record_as_text = record_in_python | {
        "km": "5.000",
        "views": "1,2k",
        "size": "20,0",
        "version": "2,1",
    }
    assert predict_with_cli(pd.DataFrame([record_as_text])) == pytest.approx(
        model.predict(record_in_python), abs=1e-4
    )
    assert model.predict(record_in_python | {"km": -999}) != model.predict(
        record_in_python | {"km": None}
    )


@both_engines
def test_feature_codes_and_outliers_do_not_harm_the_model(kind):
    frame = make_regression_frame(300).assign(y=lambda f: 3 * f.a + f.b)
    frame.loc[10:24, "a"] = -999
    frame.loc[10:24, "y"] = frame.b + 2
    frame.loc[30, "b"] = 4e7
    run_spec(frame, kind)
    assert read_scores().r2[kind] > 0.98
    model = evorun.load("run")
    assert model.predict({"a": -999, "b": 0, "c": 0}) == pytest.approx(2, abs=0.3)
    if kind == "tree":
        exec(run_cli("export", "run", "--to", "python").out, module := {})
        np.testing.assert_allclose(module["predict"](frame), model.predict(frame), atol=1e-9)


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 1), (0, 1e-30), (0, 1e60)])
def test_column_of_any_magnitude_is_used(offset, scale):
    frame = make_regression_frame(300).assign(
        y=lambda f: f.a * scale, a=lambda f: offset + f.a * scale
    )
    engine = {"kind": "edge", "pool_size": 2, "generations": 1}
    run_spec(frame, engine=engine | {"reservoir": [{"model": "decision_tree"}]})
    assert read_scores().r2["edge"] > 0.8
    error = evorun.load("run").predict(frame) - frame.y
    assert np.median(np.abs(error)) < 0.3 * scale
    run_spec(frame, out="formula")
    assert read_scores("formula").r2["tree"] > 0.999


def test_data_missing_applies_to_target_and_export():
    frame = make_regression_frame().assign(y=lambda f: 3 * f.a).astype(object)
    frame.loc[:2, "a"] = ["-1", "0 (below limit)", "n.d."]
    frame.loc[:2, "y"] = ["n.d.", -1, "n.d."]
    stderr = run_spec(frame, data={"missing": [-1, "n.d.", "0 (below limit)"]}).err
    assert "3 rows" in stderr
    exec(run_cli("export", "run", "--to", "python").out, module := {})
    expected = evorun.load("run").predict(frame.head(3).assign(a=None))
    np.testing.assert_allclose(module["predict"](frame.head(3)), expected, atol=1e-9)


def test_estimator_skips_rows_with_a_missing_target_code():
    frame = make_regression_frame().drop(columns="y")
    y = (3 * frame.a).mask(frame.index < 5, -999)
    with pytest.warns(DataNotice, match="5 rows"):
        model = evorun.NeuralTreeRegressor(generations=3, random_state=0, missing=[-999])
        model.fit(frame, y, sample_weight=np.ones(200), groups=np.arange(200) // 4)
    np.testing.assert_allclose(model.predict(frame), 3 * frame.a, atol=0.01)


def test_unknown_timezone_is_rejected():
    stderr = run_spec(make_regression_frame(), data={"timezone": "Europe/Berlinn"}, status=2).err
    assert "'Europe/Berlin'" in stderr
