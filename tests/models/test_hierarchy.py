"""Hierarchies: MinT against its dense formula, coherent outputs, and the monthly routine."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import expect_error, parse_csv, run_cli, write_spec
from numpy.testing import assert_allclose

import evorun
from evorun.data.time.panel import Panel
from evorun.models.forecast.distribution import Distribution
from evorun.models.forecast.error_model import PRIOR_COEFFICIENTS, ErrorModel
from evorun.models.forecast.hierarchy import Hierarchy
from evorun.models.forecast.reconciliation import HierarchyForecast, Reconciler
from evorun.models.forecast.sampling import StepSelection, compute_hierarchy_columns
from evorun.models.forecast_options import NO_OPTIONS
from evorun.search.forecast.error_fitting import PRIOR_QUANTILES
from evorun.tasks.hierarchy_backtest import HierarchyOrigin, choose_reconciler

MONTHS = pd.date_range("2019", periods=51, freq="MS")
STORES = [("North", "a"), ("North", "b"), ("north", "c"), ("South", "a"), ("South", "d")]
HIERARCHY = Hierarchy.from_names({" / ".join(parts): list(parts) for parts in STORES})
SUMMING = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 0, 1, 1], *np.eye(5)])
ERRORS = ErrorModel(PRIOR_COEFFICIENTS, np.tile(PRIOR_QUANTILES, (3, 1)), 1, np.eye(4, 5))
VARIANCE = np.ones(8)
ENGINE = {"kind": "edge", "reservoir": ["smoothing"], "generations": 1}
KEYS = {"time": "t", "hierarchy": ["region", "store"], "steps": 3}


def build_forecast(mean, variance):
    nodes = Distribution.from_scale(ERRORS, mean, np.sqrt(variance / 2)[:, None] + 0 * mean)
    nodes = nodes.with_mean(mean)
    return HierarchyForecast(HIERARCHY, nodes[:3], nodes[3:])


def test_mint_equals_its_dense_formula():
    rng = np.random.default_rng(0)
    mean, variance = rng.normal(size=(8, 2)), np.array([0.2, 0.5, 0.6, 1, 2, 3, 4, 5])
    factors = rng.normal(size=(8, 4))
    factors /= np.linalg.norm(factors, axis=1, keepdims=True)
    correlation = 0.3 * np.eye(8) + 0.7 * factors @ factors.T
    weighted = SUMMING.T @ np.linalg.inv(correlation * np.sqrt(np.outer(variance, variance)))
    reconciler = Reconciler("mint", 0.3, HIERARCHY.keys[::-1], factors[::-1])
    actual = reconciler.reconcile(build_forecast(mean, variance)).leaves.mean
    assert_allclose(actual, np.linalg.solve(weighted @ SUMMING, weighted @ mean))


@pytest.mark.parametrize("correlation", [0, 0.6])
def test_interval_of_the_total_follows_its_own_variance(correlation):
    covariance = correlation + (1 - correlation) * np.eye(5)
    variance = np.diag(SUMMING @ covariance @ SUMMING.T)
    selection = StepSelection(np.zeros((5, 1), int), np.ones((5, 1), bool))
    forecast = build_forecast(np.zeros((8, 1)), variance)
    columns = compute_hierarchy_columns(forecast, selection, 0.9, NO_OPTIONS)
    assert_allclose(columns[:, 0, 2], 1.645 * np.sqrt(variance), rtol=0.08)


@pytest.mark.parametrize(
    ("aggregate_noise", "smoothing_factor", "expected"),
    [(0.3, 1.05, ("mint", True)), (0.3, 10, ("mint", False)), (10, 1, ("bottom_up", False))],
)
def test_later_method_must_validate_clearly_better(aggregate_noise, smoothing_factor, expected):
    rng, origins = np.random.default_rng(0), []
    for step in range(20):
        mean = rng.normal(size=(8, 1)) * np.repeat([aggregate_noise, 1], [3, 5])[:, None]
        base, actual = build_forecast(mean, VARIANCE), np.zeros((5, 1))
        smoothed = build_forecast(
            mean * np.repeat([smoothing_factor, 1], [3, 5])[:, None], VARIANCE
        )
        origins.append(
            HierarchyOrigin(step, np.arange(5), base, smoothed, actual == 0, actual, np.ones(3))
        )
    reconciler = choose_reconciler(origins, is_complete=True)
    assert (reconciler.method, reconciler.smooths_aggregates) == expected
    assert choose_reconciler(origins[:1], is_complete=True).smooths_aggregates


def test_mint_of_a_step_does_not_depend_on_later_steps():
    rng = np.random.default_rng(0)
    nodes = Distribution.from_scale(ERRORS, rng.normal(size=(8, 2)), rng.uniform(1, 3, (8, 2)))
    nodes = nodes.with_mean(nodes.center)
    first = build_forecast(nodes.center[:, :1], nodes.variance[:, 0])
    both = HierarchyForecast(HIERARCHY, nodes[:3], nodes[3:])
    one, two = (Reconciler("mint").reconcile(base).leaves.mean for base in (first, both))
    assert_allclose(one, two[:, :1])


def test_new_leaf_keeps_its_own_forecast():
    base = build_forecast(np.array([[10.0], [6], [4], [1], [1], [1], [1], [1]]), VARIANCE)
    base = replace(base, history_lengths=np.array([1, 50, 50, 50, 50]))
    new, *others = Reconciler("mint").reconcile(base).leaves.mean[:, 0]
    assert new == pytest.approx(1, abs=0.02) and min(others) > 1.5


def test_gap_or_late_start_of_a_leaf_is_imputed_at_its_phase():
    series = [[1, 2, 1, 2], [4, 8, np.nan, 8], [1, 3], [8, 8, 8, 8], [16, 16, 16, 17]]
    leaves = Panel.from_series(series, [0, 0, 2, 0, 0])
    totals = HIERARCHY.aggregate_panel(leaves, np.arange(5), season=2).values.reshape(3, 4)
    # At step 2, most of the first region's size is missing.
    assert_allclose(totals, [[30, 37, 30, 38], [6, 13, np.nan, 13], [24, 24, 24, 25]])


def test_series_masked_for_its_whole_window_is_skipped():
    steps = np.arange(1200)
    frame = pd.DataFrame({"t": steps, "region": "r", "y": 50.0 + 10 * (steps % 2)})
    frame = pd.concat([frame.assign(store=store, out=False) for store in "ab"], ignore_index=True)
    spec = write_spec(frame[frame.t < 60], data=KEYS | {"mask": "out"}, engine=ENGINE)
    run_cli("run", spec, "--out", "run", "--jobs", 1)
    frame["out"] = (frame.store == "b") & (frame.t >= 60)
    table = evorun.load("run").forecast(2, history=frame)
    assert table.time.tolist() == [1200, 1201] * 3
    assert_allclose(table.prediction, [50, 60] * 3, atol=3)


def make_sales():
    rng = np.random.default_rng(0)
    season = 1 + 0.3 * np.sin(np.arange(len(MONTHS)) * np.pi / 6)
    parts = (
        pd.DataFrame(
            {"t": MONTHS, "region": region, "store": store, "y": rng.poisson(size * season)}
        )
        for size, (region, store) in zip([0.4, 20, 60, 100, 300], STORES, strict=True)
    )
    return pd.concat(parts, ignore_index=True).replace({"north": "North"})


SALES = make_sales()
PAST, NEW = SALES[SALES.t < MONTHS[48]], SALES[SALES.t >= MONTHS[48]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("hierarchy"))
        patch.setenv("EVORUN_CACHE", "cache")
        run_cli("run", write_spec(PAST, data=KEYS, engine=ENGINE), "--out", "run", "--jobs", 1)
        return Path("run").resolve()


def assert_coherent(table, columns):
    leaves, time = table.dropna(subset="store"), table.columns[0]
    regions = table[table.store.isna() & table.region.notna()].set_index(["region", time])
    assert_allclose(leaves.groupby(["region", time])[columns].sum(), regions[columns], rtol=1e-5)
    total = table[table.region.isna()]
    assert_allclose(leaves.groupby(time)[columns].sum(), total[columns], rtol=1e-5)


@pytest.mark.parametrize(("flags", "row_count"), [([], 24), (["--sum"], 8)])
def test_means_and_paths_add_up(run, flags, row_count):
    table = parse_csv(run_cli("forecast", run, "--paths", 3, "--quantiles", 0.95, *flags).out)
    assert len(table) == row_count and table.series[0] == "(total)"
    assert_coherent(table, ["prediction", "path1", "path3"])
    assert (table.loc[:, "lower":] % 1 == 0).all(axis=None) and (table.prediction >= 0).all()
    assert (table["q0.95"] == table.upper).all()
    leaves, total = table.dropna(subset="store"), table[table.region.isna()]
    assert total.prediction.sum() < total.upper.sum() < leaves.upper.sum()


def test_run_scores_each_level_and_plots_the_total(run):
    scores = pd.read_csv(run / "by_level.csv").set_index(["model", "level"])
    assert scores.loc["edge"].index.tolist() == ["total", "region", "store"]
    rows = pd.read_csv(run / "predictions.csv").assign(error=lambda t: t.prediction - t.actual)
    expected = rows.groupby(["time", "step"]).error.sum().abs().mean()
    assert scores.mae["edge", "total"] == pytest.approx(expected, rel=1e-3)
    assert scores.rmse["unreconciled"].notna().all()
    assert "Scores by level" in (run / "report.html").read_text()
    run_cli("forecast", run, "--plot", "page.html")
    assert "(total)" in Path("page.html").read_text()


def test_total_includes_the_series_that_the_new_rows_omit(run):
    model = evorun.load(run)
    new = NEW[NEW.t == MONTHS[48]]
    complete, partial = (model.forecast(history=rows) for rows in (new, new[new.region == "North"]))
    assert sorted(partial.series) == sorted(complete.series) and partial.time.min() == MONTHS[49]
    assert_coherent(partial, ["prediction"])
    assert_allclose(partial.prediction[:3], complete.prediction[:3], rtol=0.1)


def test_predict_and_explain_give_the_reconciled_forecast(run):
    model, new = evorun.load(run), NEW[NEW.t == MONTHS[48]]
    expected = model.forecast().dropna(subset="store").groupby("series", sort=False).first()
    assert_allclose(model.predict(new), expected.prediction, rtol=1e-5)
    assert_allclose(model.predict_interval(new), expected[["lower", "upper"]])
    assert_allclose(model.explain(new).prediction, expected.prediction, rtol=1e-5)
    plain = replace(model, strategy=replace(model.strategy, reconciler=None))
    assert not np.allclose(plain.predict(new), expected.prediction, rtol=1e-5)
    assert_allclose(model.predict(new[-1:]), plain.predict(new[-1:]))  # a series has no other sum


def test_evaluate_scores_the_forecast_that_was_issued(run):
    model = evorun.load(run)
    for issuer in (model, replace(model, strategy=replace(model.strategy, reconciler=None))):
        rows = issuer.forecast().merge(NEW.rename(columns={"t": "time"}))
        evaluation = evorun.evaluate(issuer, NEW)
        assert (evaluation.scored, evaluation.trained) == (15, 0)
        assert evaluation.scores.new["mae"] == pytest.approx(
            (rows.prediction - rows.y).abs().mean()
        )
        assert evaluation.scores.new["coverage"] == pytest.approx(
            rows.y.between(rows.lower, rows.upper).mean()
        )


def test_evaluate_scores_an_issued_file_of_a_later_origin(run):
    NEW[NEW.t == MONTHS[48]].to_csv("january.csv", index=False)
    NEW.to_csv("new.csv", index=False)
    run_cli("forecast", run, "--history", "january.csv", "-o", "issued.csv")
    issued = pd.read_csv("issued.csv", parse_dates=["time"])
    rows = issued.merge(NEW.rename(columns={"t": "time"}))
    expected = (rows.prediction - rows.y).abs().mean()
    evaluation = evorun.evaluate(run, NEW, issued=issued.drop(columns=["lower", "upper"])[::-1])
    assert evaluation.scored == 10 and evaluation.scores.new["mae"] == pytest.approx(expected)
    total_error = (rows.prediction - rows.y).groupby(rows.time).sum().abs().mean()
    assert any(f"mae is {total_error:.4g} for the total" in note for note in evaluation.notes)
    assert "10 new rows" in run_cli("evaluate", run, "new.csv", "--issued", "issued.csv").out
    saved = issued.assign(
        time=issued.time.dt.strftime("%d/%m/%Y"), series=issued.series.str.upper()
    )
    day_first = evorun.load(run).with_formats("%d/%m/%Y")
    assert evorun.evaluate(day_first, NEW, issued=saved).scores.new["mae"] == pytest.approx(
        expected
    )
    for table, code in [
        (issued[issued.time > MONTHS[50]], "no_issued_rows"),
        (pd.concat([issued, issued]), "duplicate_times"),
        (issued.drop(columns="time"), "invalid_issued_forecast"),
    ]:
        with expect_error(code):
            evorun.evaluate(run, NEW, issued=table)


def test_evaluate_samples_the_origins_of_a_large_file(run, monkeypatch):
    monkeypatch.setattr("evorun.experiment.forecast_evaluation.MAX_WINDOW_CELLS", 2000)
    evaluation = evorun.evaluate(run, SALES)
    assert 0 < evaluation.scored < evaluation.labelled / 2 and evaluation.scored % 5 == 0


def test_evaluate_scores_the_periods_of_transactions():
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.sort(rng.integers(60, size=400)), "D")
    past = pd.DataFrame({"t": days, "y": 1.0})
    options = {"resample": "D", "aggregate": "sum", "n_jobs": 1, "options": ENGINE}
    model = evorun.Forecaster("y", "t", steps=3, **options).fit(past)
    new = pd.DataFrame({"t": pd.to_datetime(["2024-03-01"] * 2 + ["2024-03-03"] * 5), "y": 1.0})
    expected = np.abs(model.forecast().prediction - [2, 0, 5]).mean()
    assert evorun.evaluate(model.model_, new).scores.new["mae"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "code"),
    [({"metric": "pinball", "quantile": 0.9}, "quantile_in_hierarchy"), ({"series": "y"}, None)],
)
def test_conflicting_keys_are_rejected(keys, code):
    with expect_error(code or "invalid_spec"):
        evorun.Forecaster("y", **KEYS | keys).fit(PAST)
