import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from evorun.data.time.panel import Origins, Panel
from evorun.models.forecast import windows


@pytest.fixture
def values():
    rng = np.random.default_rng(0)
    array = rng.normal(size=(30, 20))
    array[rng.random(array.shape) < 0.4] = np.nan
    return array


def test_statistics_ignore_missing_values(values):
    assert_allclose(windows.compute_mean(values), np.nanmean(values, 1))
    assert_allclose(windows.compute_median(values), np.nanmedian(values, 1))
    assert_allclose(windows.get_last_value(values)[:, 0], pd.DataFrame(values).ffill(axis=1)[19])


@pytest.mark.parametrize("lags", [[1], [1, 2, 7], [3, 25]])
def test_missing_lag_is_filled_forward(values, lags):
    padded = pd.DataFrame(np.hstack([np.full((30, 10), np.nan), values]))
    expected = padded.ffill(axis=1).bfill(axis=1).to_numpy()[:, np.negative(lags)]
    assert_allclose(windows.select_lags(values, lags), expected)


def test_naive_error_uses_only_values_up_to_origin(values):
    panel = Panel.from_series(list(values[:3]), [5, 0, 2])
    origins = Origins(np.array([2, 0, 2]), np.array([21, 20, 17]))
    expected = [
        pd.Series(row).diff(2).abs().mean() for row in (values[2], values[0, :16], values[2, :16])
    ]
    assert_allclose(windows.compute_naive_error(panel, origins, 2), expected)


def test_naive_error_of_short_series_uses_lag_one():
    panel = Panel.from_series([[1, 3, 7]])
    assert windows.compute_naive_error(panel, panel.ends, 12) == 3
