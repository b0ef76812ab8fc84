"""New rows that continue a saved model's history, against the same rows with their whole past."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import evorun
from evorun.data.schema.diagnostics import Diagnostics
from evorun.errors import InputError
from evorun.experiment.spec_document import SpecDocument
from evorun.runtime.search_context import SearchContext
from evorun.storage.model_io import save_model
from evorun.tasks.table_loader import read_table
from evorun.tasks.task_factory import create_task

pytestmark = pytest.mark.filterwarnings("ignore::evorun.errors.DataNotice")

DAYS = pd.date_range("2024-01-01", periods=90)
TRAINING_END = DAYS[69]
GRAPH = {"kind": "edge", "pool_size": 1, "generations": 1}
LAG_TABLE = {"kind": "tree", "preset": "paper", "generations": 1, "population": 20}
SHOPS = {"time": "t", "series": "shop", "known_ahead": ["offer"]}


def make_sales():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"t": np.tile(DAYS, 3), "shop": np.repeat(["a", "b", "c"], len(DAYS))})
    frame["offer"] = rng.integers(2, size=len(frame))
    level = 100 + 80 * (frame.t.dt.day_of_week == 5) + 20 * frame.offer
    return frame.assign(y=(level + rng.normal(size=len(frame))).round(1))


def fit_model(frame, data, engine=GRAPH):
    spec = SpecDocument.from_mapping(
        {"data": {"target": "y", "lags": 7, **data}, "engine": engine}
    ).validate_spec()
    return create_task(spec, read_table(spec.data, frame)).run(0, SearchContext()).model


SALES = make_sales()
FUTURE = SALES.drop(columns="y")


@pytest.fixture(scope="module", params=[GRAPH, LAG_TABLE], ids=["graph", "lag_table"])
def model(request):
    return fit_model(SALES[SALES.t <= TRAINING_END], SHOPS, request.param)


@pytest.mark.parametrize("first_day", [70, 66])
@pytest.mark.parametrize("shops", [["a", "b", "c"], ["b"]])
def test_new_rows_give_the_forecast_of_the_full_history(model, first_day, shops):
    full = SALES[(SALES.t <= DAYS[72]) & SALES.shop.isin(shops)]
    actual = model.forecast(7, full[full.t >= DAYS[first_day]], FUTURE)
    pd.testing.assert_frame_equal(actual, model.forecast(7, full, FUTURE))
    assert actual.time.min() == DAYS[73]


def test_skipped_days_are_missing_values(model):
    full = SALES[(SALES.t <= DAYS[74]) & (SALES.t != DAYS[70])]
    actual = model.forecast(7, full[full.t > TRAINING_END], FUTURE)
    pd.testing.assert_frame_equal(actual, model.forecast(7, full, FUTURE))


def test_revised_value_overrides_the_stored_value(model):
    full = SALES[SALES.t <= DAYS[71]].copy()
    full.loc[full.t == TRAINING_END, "y"] += 30
    actual = model.forecast(7, full[full.t >= TRAINING_END], FUTURE)
    pd.testing.assert_frame_equal(actual, model.forecast(7, full, FUTURE))


def test_stored_values_after_the_incoming_rows_are_ignored(model):
    history = SALES[SALES.t.between(DAYS[60], DAYS[67])]
    assert model.forecast(1, history, FUTURE).time.tolist() == [DAYS[68]] * 3


def test_predict_uses_the_stored_history(model):
    shuffled = SALES.sample(frac=1, random_state=0)
    is_new = (shuffled.t > TRAINING_END).to_numpy()
    actual = model.predict(shuffled[is_new])
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual, model.predict(shuffled)[is_new], rtol=1e-6)


def test_omitted_series_are_named(model):
    diagnostics = Diagnostics()
    model.forecast_cells(1, SALES[(SALES.shop == "a") & (SALES.t == DAYS[70])], FUTURE, diagnostics)
    assert any("'b'" in note and "'c'" in note for note in diagnostics.notes)


def test_future_series_without_history_is_refused(model):
    new_shop = FUTURE[FUTURE.shop == "a"].assign(shop="d")
    with pytest.raises(InputError) as excinfo:
        model.forecast(3, future=pd.concat([FUTURE, new_shop]))
    assert excinfo.value.code == "series_without_history"
    opens_later = pd.concat([FUTURE, new_shop[new_shop.t > DAYS[80]]])
    assert len(model.forecast(3, future=opens_later)) == 9


def test_contradicting_rows_replace_the_stored_history():
    sales = SALES[SALES.shop == "a"][["t", "y"]]
    model = fit_model(sales, {"time": "t", "steps": 7})
    other = sales.tail(20).assign(y=5.0)
    np.testing.assert_allclose(model.forecast(history=other).prediction, 5)


def test_periods_without_events_before_the_new_rows_are_zero():
    events = SALES[SALES.shop == "a"][["t", "y"]].sample(frac=1.5, replace=True, random_state=0)
    events = events[~events.t.isin(DAYS[70:72])]
    events = pd.concat([events, pd.DataFrame({"t": [TRAINING_END], "y": [1.0]})])
    data = {"time": "t", "steps": 7, "resample": "D", "aggregate": "sum"}
    model = fit_model(events[events.t <= TRAINING_END], data)
    actual = model.forecast(history=events[events.t > TRAINING_END])
    pd.testing.assert_frame_equal(actual, model.forecast(history=events))


def test_series_with_only_closed_times_is_skipped():
    weekdays = SALES[SALES.t.dt.day_of_week < 5].drop(columns="offer")
    model = fit_model(weekdays, {"time": "t", "series": "shop", "steps": 5})
    expected = model.forecast(history=weekdays[weekdays.shop != "a"])
    history = pd.concat([weekdays[weekdays.shop != "a"], SALES[5:6].drop(columns="offer")])
    pd.testing.assert_frame_equal(model.forecast(history=history), expected)


def test_training_rows_are_marked(model):
    np.testing.assert_array_equal(model.mark_training_rows(SALES), SALES.t <= TRAINING_END)


def test_history_with_inconsistent_lengths_is_invalid(model):
    model.history.validate_fields()
    with pytest.raises(ValueError, match="row_counts"):
        replace(model.history, steps=model.history.steps[1:]).validate_fields()


def test_row_numbers_are_integers_after_loading():
    model = fit_model(SALES[["y"]][:30], {"steps": 2})
    save_model(model, "model")
    for item in (model, evorun.load("model")):
        pd.testing.assert_series_equal(item.forecast().time, pd.Series([30, 31], name="time"))
