import numpy as np
import pytest

from evorun.data.time.panel import Panel
from evorun.search.forecast.layout_selection import find_seasons


def detect_seasons(values, **fields):
    return find_seasons(Panel.from_series([values], **fields))


@pytest.mark.parametrize("period", [2, 5, 12, 30])
def test_exact_period_is_detected_without_calendar(period):
    rng = np.random.default_rng(period)
    shape = rng.permutation(np.linspace(-2, 2, period))
    values = np.resize(shape, 400) + 0.3 * rng.normal(size=400).cumsum()
    assert detect_seasons(values) == ([period], [])


def test_weekly_period_is_added_to_calendar_day():
    time = np.arange(24 * 7 * 8)
    values = np.sin(time * np.pi / 12) - 2 * (time // 24 % 7 > 4)
    assert detect_seasons(
        values + np.random.default_rng(0).normal(0, 0.2, len(time)), seasons=[24]
    )[0] == [
        24,
        168,
    ]


@pytest.mark.parametrize("length", [30, 100, 1000])
def test_noise_walks_and_drifting_cycles_have_no_season(length):
    rng = np.random.default_rng(length)
    noise = rng.normal(size=length)
    cycle = np.sin((0.6 + 0.5 * noise).cumsum())
    for values in (noise, noise.cumsum(), rng.poisson(0.1, length), cycle, np.ones(length)):
        assert detect_seasons(values) == ([], [])


def test_calendar_periods_are_limited_by_span_and_overridden_by_settings():
    noise = np.random.default_rng(0).normal(size=400)
    assert detect_seasons(noise, seasons=[7, 365.25, 8766]) == ([7], [365.25])
    assert detect_seasons(noise, seasons=[7], user_seasons=[10, 3]) == ([3, 10], [])
