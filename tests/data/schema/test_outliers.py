import numpy as np
import pytest

from evorun.data.schema.outliers import Outliers, find_outliers

INLIER_DISTRIBUTIONS = {
    "normal": lambda rng, n: rng.normal(20, 10, n),
    "uniform": lambda rng, n: rng.uniform(0, 100, n),
    "ages": lambda rng, n: rng.integers(18, 90, n),
    "ratings": lambda rng, n: rng.integers(1, 6, n),
}
HEAVY_TAILED_DISTRIBUTIONS = {
    "lognormal": lambda rng, n: rng.lognormal(0, 3, n),
    "pareto": lambda rng, n: rng.pareto(0.8, n),
    "pole": lambda rng, n: 1 / (rng.random(n) - rng.random(n)),
    "exponential law": lambda rng, n: np.exp(rng.uniform(0, 30, n)),
    "claims": lambda rng, n: (rng.random(n) < 0.05) * rng.lognormal(7, 1.5, n).round(),
    "capped": lambda rng, n: np.minimum(rng.lognormal(9, 1.5, n).round(), 99999),
    "census gains": lambda rng, n: rng.choice(
        [0, 2174, 7688, 15024, 27828, 99999], n, p=[0.8, 0.06, 0.05, 0.05, 0.02, 0.02]
    ),
    "doses": lambda rng, n: rng.choice([1, 2, 5, 1000], n),
    "zeros beside years": lambda rng, n: (rng.random(n) < 0.9) * rng.integers(1990, 2020, n),
    "flag": lambda rng, n: (rng.random(n) < 0.1) * 999,
    "a second level": lambda rng, n: np.where(rng.random(n) < 0.2, 1e6, rng.normal(9, 1, n)),
    "a late shift": lambda rng, n: np.append(rng.normal(9, 1, n), rng.normal(1e4, 1, 3)),
    "paydays": lambda rng, n: np.where(np.arange(n) % 14 == 3, 5000, rng.poisson(20, n)),
    "two clusters": lambda rng, n: rng.normal(size=n) + 1000 * (rng.random(n) < 0.1),
}


@pytest.mark.parametrize("name", INLIER_DISTRIBUTIONS)
@pytest.mark.parametrize("codes", [[-999], [9999], [-9999, -999], [998, 999], [-999.9, 99999]])
@pytest.mark.parametrize("repeats", [2, 30, 600])
def test_codes_are_detected(name, codes, repeats):
    values = np.append(INLIER_DISTRIBUTIONS[name](np.random.default_rng(0), 300), codes * repeats)
    assert find_outliers(values) == Outliers(codes, [])


@pytest.mark.parametrize("name", INLIER_DISTRIBUTIONS)
@pytest.mark.parametrize("isolated", [[5432.1], [-1e12], [4321, 1e7]])
def test_isolated_outliers_are_detected_beside_codes(name, isolated):
    values = np.append(
        INLIER_DISTRIBUTIONS[name](np.random.default_rng(0), 300), [*isolated, 999, 999, np.nan]
    )
    assert find_outliers(values) == Outliers([999], isolated)


@pytest.mark.parametrize("name", INLIER_DISTRIBUTIONS | HEAVY_TAILED_DISTRIBUTIONS)
def test_heavy_tails_have_no_outliers(name):
    for seed in range(20):
        for row_count in (200, 2000):
            values = (INLIER_DISTRIBUTIONS | HEAVY_TAILED_DISTRIBUTIONS)[name](
                np.random.default_rng(seed), row_count
            )
            assert find_outliers(values) == Outliers([], [])


def test_repeated_minus_one_far_below_positive_values_is_a_code():
    values = np.append(np.random.default_rng(0).normal(50, 5, 140), [-1] * 10)
    assert find_outliers(values).codes == [-1]
    assert find_outliers(np.append(np.arange(140.0), [-1] * 10)).codes == []
