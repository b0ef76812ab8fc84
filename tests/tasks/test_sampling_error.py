"""Confidence intervals, against SciPy's and against simulated coverage."""

import numpy as np
import pytest
from scipy import stats

from evorun.tasks.sampling_error import Sample

INDEPENDENT = Sample(np.ones(500), np.arange(500))


@pytest.mark.parametrize("count", [0, 3, 200, 500])
def test_proportion_has_wilsons_interval(count):
    expected = stats.binomtest(count, 500).proportion_ci(method="wilson")
    _, *actual = INDEPENDENT.estimate_proportion(np.arange(500) < count)
    assert actual == pytest.approx(list(expected), rel=0.01, abs=1e-9)


@pytest.mark.parametrize("count", [0, 1, 15])
def test_total_of_rare_events_has_the_exact_poisson_interval(count):
    estimate = INDEPENDENT.estimate_actual(1.0 * (np.arange(500) < count), np.full(500, 0.01), 1)
    expected = [stats.gamma.ppf(0.025, count) if count else 0, stats.gamma.ppf(0.975, count + 1)]
    assert [500 * estimate.low, 500 * estimate.high] == pytest.approx(expected, rel=0.03, abs=1e-9)


def test_intervals_cover_with_weights_and_correlated_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 10)
    sample = Sample(rng.uniform(0.2, 3, 400), groups)
    covered = []
    for _ in range(400):
        y = rng.poisson(rng.gamma(2, 0.5, 40)[groups]).astype(float)
        estimates = (
            (sample.estimate_actual(y, np.ones(400), 1), 1),
            (sample.estimate_actual(y - 5, np.full(400, -4), 1), -4),
            (sample.estimate_proportion(y == 0), 4 / 9),
        )
        covered.append([low <= truth <= high for (_, low, high), truth in estimates])
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.035)


def test_one_group_has_no_interval():
    sample, y = Sample(np.ones(30), np.zeros(30, int)), np.arange(30.0)
    assert np.isnan(
        [sample.estimate_proportion(y > 9).low, sample.estimate_actual(y, y, 1).low]
    ).all()
