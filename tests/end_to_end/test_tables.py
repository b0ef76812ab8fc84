"""Table runs through the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    both_engines,
    make_classification_frame,
    make_regression_frame,
    parse_csv,
    predict_frame,
    read_metadata,
    read_scores,
    run_cli,
    run_spec,
    write_spec,
)

import evorun
from evorun.data.readers import table_reader

FRAME = make_regression_frame()
FILES = "spec.yaml run.json metrics.csv metrics.md predictions.csv history.csv model report.html"
FILES += " leaderboard.csv"


@both_engines
def test_init_run_predict(kind, monkeypatch):
    frame = make_classification_frame(300).assign(id=np.arange(300) + 500)
    frame.to_csv("my sales.csv", index=False)
    run_cli("init", "my sales.csv", "--target", "y", "-o", "s.yaml")
    run_cli("init", "my sales.csv", "--target", "y", "-o", "s.yaml", status=2)  # it exists
    run_cli("check", "s.yaml")
    size = "engine.pool_size=3" if kind == "edge" else "engine.generations=3"
    keys = [f"--set={key}" for key in (f"engine.kind={kind}", size, "refit=false")]
    result = run_cli("run", "s.yaml", "--out", "run", *keys)
    assert {path.name for path in Path("run").iterdir()} == set(FILES.split())
    assert Path("run/metrics.md").read_text() in result.out and read_scores().accuracy[kind] > 0.9
    run_cli("run", "s.yaml", "--out", "run", status=2)  # the directory is not empty

    monkeypatch.setattr(table_reader, "BLOCK_SIZE", 1024)
    predictions, _ = predict_frame(frame, "--keep", "id")
    assert list(predictions) == ["id", "prediction", "p_no", "p_yes"]
    assert predictions.id.equals(frame.id)
    tested = pd.read_csv("run/predictions.csv")
    np.testing.assert_allclose(predictions.p_yes[tested.row], tested.p_yes, atol=1e-9)
    assert (tested.actual == frame.y[tested.row].to_numpy()).all()
    assert (evorun.load("run").predict(frame) == predictions.prediction).all()
    run_cli("predict", "run", "new.csv", "-o", "new.csv", status=2)
    assert list(pd.read_csv("new.csv")) == list(frame)


@both_engines
def test_rare_classes_are_kept_and_reported(kind):
    frame = make_regression_frame(254).sort_values("a")
    frame["y"] = np.repeat(list("wxyz"), [200, 50, 3, 1])
    assert "'y' (3), 'z' (1)" in run_spec(frame, kind).err
    assert list(evorun.load("run").classes_) == list("wxyz")
    assert list(predict_frame(frame)[0])[1:] == ["p_w", "p_x", "p_y", "p_z"]


def test_labels_keep_their_spelling():
    run_spec(make_regression_frame().assign(y=lambda f: pd.qcut(f.a, 3, ["01", "1", "10"])))
    predictions = parse_csv(run_cli("predict", "run", "data.csv").out, dtype=str)
    assert set(predictions.prediction) == {"01", "1", "10"}


@both_engines
def test_mixed_columns_unseen_levels_and_reordered_columns(kind):
    frame = make_regression_frame().assign(
        color=["red", "blue"] * 100, day=pd.date_range("2020", periods=200), same=1, none=None
    )
    frame = frame.assign(code=[f"K{i}" for i in range(200)], y=frame.y + 5 * (frame.color == "red"))
    output = run_spec(frame, kind).err
    assert all(repr(name) in output for name in ("color", "day", "code", "same", "none"))
    formats = evorun.load("run").schema.formats
    assert formats.keys() == {"a", "b", "c", "color", "day"}
    assert (formats["color"].kind, formats["day"].kind) == ("category", "date")
    assert read_scores().r2[kind] > 0.8
    pd.testing.assert_frame_equal(
        predict_frame(frame)[0],
        predict_frame(frame.iloc[:, ::-1].rename(columns={"a": "A"}).assign(extra=1))[0],
    )
    predictions, notices = predict_frame(frame.head(3).assign(color="green", a=[np.nan, 0, 0]))
    assert np.isfinite(predictions).all(axis=None)
    assert notices.count("notice:") == 1 and "4 values" in notices
    frame.drop(columns="a").to_csv("lacking.csv", index=False)
    assert "'a'" in run_cli("predict", "run", "lacking.csv", "-o", "out.csv", status=2).err
    assert not Path("out.csv").exists()


@both_engines
def test_special_characters_are_escaped(kind):
    names = ["flow rate", "flow_rate", "N", "lambda", "µg/L", "<b>x</b>", 'a"b']
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 7)), columns=names)
    run_spec(frame.assign(y=np.where(frame.sum(axis=1) > 0, "=1+1", "<i>no")), kind)
    assert set(predict_frame(frame)[0].prediction) == {"'=1+1", "<i>no"}
    page = Path("run/report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>x</b>" not in page and "<i>no" not in page
    assert run_cli("export", "run", "--to", "dot").out.startswith("digraph")
    if kind == "tree":
        assert r"flow\_rate" in run_cli("export", "run", "--to", "latex").out
        exec(run_cli("export", "run", "--to", "python").out, module := {})
        expected = evorun.load("run").predict_proba(frame)
        np.testing.assert_allclose(module["predict_proba"](frame), expected, 1e-9)


@pytest.mark.slow
@both_engines
def test_f1_tunes_threshold_for_rare_class(kind):
    frame = make_regression_frame(3000)
    noisy = frame.a + np.random.default_rng(1).normal(0, 1, 3000)
    frame["y"] = np.where(noisy > noisy.quantile(0.97), "fraud", "fine")
    run_spec(frame, kind, out="plain", threshold=0.5)
    assert read_metadata("plain")["decision"]["positive"] == "fraud"
    run_spec(frame, kind, {"positive": "fraud"}, metric="f1")
    assert read_scores().roc_auc[kind] > 0.85
    assert read_scores().recall[kind] > read_scores("plain").positive_recall[kind]


@both_engines
def test_infinity_requires_data_missing(kind):
    frame = make_regression_frame().astype(object)
    frame.loc[3, "y"], frame.loc[5, "a"], frame.loc[7, "c"] = None, np.inf, "n/a"
    assert run_spec(frame, kind, out="rejected", status=2).code == "invalid_number"
    assert "1 row without a target" in run_spec(frame, kind, {"missing": ["inf"]}).err
    assert read_scores().r2[kind] > 0.7


@pytest.mark.parametrize(
    ("frame", "data", "code"),
    [
        (FRAME.assign(y=1), {}, "constant_target"),
        (FRAME[:3], {}, "too_few_rows"),
        (FRAME.assign(y=[*FRAME.y[1:], "about 3"]), {}, "invalid_target_value"),
        (FRAME.rename(columns={"y": "yy"}), {}, "unknown_column"),
        (FRAME[["y"]].assign(a=1), {}, "no_features"),
        (FRAME, {"path": "~x.csv"}, "file_not_found"),
        (FRAME, {"time": "a", "group": "a"}, "conflicting_roles"),
        (FRAME, {"test_path": "data.csv"}, "test_is_training_file"),
        (FRAME, {"image": [2, 2]}, "invalid_image"),
    ],
)
def test_invalid_table_is_rejected(frame, data, code):
    assert run_spec(frame, data=data, status=2).code == code
    assert not Path("run").exists()


@both_engines
def test_random_labels_show_no_gain(kind):
    y = np.random.default_rng(5).choice(["heads", "tails"], 400)
    run_spec(make_regression_frame(400).assign(y=y), kind)
    assert read_scores().accuracy[kind] < 0.65 and read_metadata()["gains"][0]["low"] <= 0


@both_engines
def test_group_split_prevents_subject_leakage(kind):
    rng = np.random.default_rng(0)
    x = np.repeat(rng.normal(size=(30, 5)), 5, 0) + rng.normal(0, 0.01, (150, 5))
    frame = pd.DataFrame(x).add_prefix("x").assign(subject=np.arange(150) // 5)
    frame["y"] = np.repeat(rng.permutation(30) % 2, 5)
    run_spec(frame, kind, {"group": "subject"}, split={"folds": 3})
    assert read_scores().accuracy[kind].mean() < 0.72
    assert "`data.group`" in run_cli("check", write_spec(None)).out


def test_duplicates_are_grouped_by_default():
    frame = make_regression_frame(100).assign(y=np.random.default_rng(0).normal(size=100))
    run_spec(pd.concat([frame] * 3), "edge")
    assert read_metadata()["spec"]["split.kind"] == "group"
    assert read_scores().r2["edge"] < 0.2


def test_init_reports_leakage():
    frame = make_regression_frame(300).assign(
        cents=lambda f: 100 * f.y, when=pd.date_range("2020", periods=300), row_id=range(300)
    )
    pd.concat([frame, frame.tail(1)]).to_csv("data.csv", index=False)
    result = run_cli("init", "data.csv", "--target", "y")
    assert all(text in result.err for text in ("'cents'", "'when'", "'row_id'", "1 duplicate"))
    assert "\n  drop: [cents]" in result.out and "\n  time: when" in result.out
    assert "in time" in run_cli("check", "data.yaml").out


@both_engines
def test_bins_with_test_file_weights_and_refit(kind):
    frame = make_regression_frame(300).assign(w=np.arange(300) % 3 + 1)
    frame[240:].assign(y=lambda f: f.y.mask(f.index == 299, 1e6)).to_csv("test.csv", index=False)
    run_spec(frame[:240], kind, {"bins": 4, "test_path": "test.csv", "weight": "w"}, refit=True)
    tested, model = pd.read_csv("run/predictions.csv"), evorun.load("run")
    assert tested.row.tolist() == list(range(60)) and model.target.edges[-1] == frame.y[:240].max()
    expected = np.average(tested.actual == tested.prediction, weights=frame.w[240:])
    assert read_scores().accuracy[kind] == pytest.approx(expected)
    assert read_scores().off_by_1[kind] > 0.95
    assert not np.allclose(model.predict_proba(frame[240:]), tested.iloc[:, 4:])


@pytest.mark.slow
@both_engines
def test_interval_coverage_matches_level(kind):
    run_spec(make_regression_frame(3000), kind, split={"folds": 3})
    assert 0.88 < read_scores().coverage[kind].mean() < 0.92


def test_sparse_baseline_ignores_column_order_and_encodes_outliers():
    frame = make_regression_frame(600).assign(shop=[f"s{row % 60}" for row in range(600)])
    frame.loc[::50, "a"] = 1e7
    run_spec(frame)
    run_spec(frame.iloc[:, ::-1], out="reversed")
    assert read_scores().r2["linear"] == read_scores("reversed").r2["linear"] > 0.8
