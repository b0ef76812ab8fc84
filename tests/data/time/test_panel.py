import numpy as np
from numpy.testing import assert_array_equal

from evorun.data.time.panel import Origins, Panel

nan = np.nan
PANEL = Panel.from_series(
    [[1, nan, 3, nan], [nan], [7, 8]], [10, 0, -1], columns=np.arange(7.0)[:, None]
)


def test_windows_never_cross_series():
    origins = Origins(np.array([0, 2]), np.array([12, -1]))
    windows = PANEL.get_windows(origins, np.arange(-3, 3))
    assert_array_equal(windows, [[nan, 1, nan, 3, nan, nan], [nan, nan, nan, 7, 8, nan]])
    assert_array_equal(PANEL.get_windows(origins, np.array([1]), PANEL.columns), [[[3]], [[6]]])


def test_a_series_ends_at_its_last_value():
    assert_array_equal(PANEL.ends.series, [0, 2])
    assert_array_equal(PANEL.ends.step, [12, 0])


def test_truncate_after_applies_to_every_array():
    cut = PANEL.truncate_after(np.array([11, -5, 9]))
    assert_array_equal(cut.values, [1, nan, 7, 8])
    assert_array_equal(cut.offsets, [0, 2, 2, 4])
    assert_array_equal(cut.columns[:, 0], [0, 1, 5, 6])
