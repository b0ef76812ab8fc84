import numpy as np
import pytest
from conftest import expect_error

from evorun.data.splits import Splitter


@pytest.mark.parametrize("seed", range(20))
def test_splits_keep_strata_groups_and_time(seed):
    rng = np.random.default_rng(seed)
    strata = np.repeat([0, 1, 2, 3], [200, 50, 3, 1])
    groups, times = rng.integers(30, size=254), rng.integers(60, size=254)
    train, validation = Splitter(strata).split_holdout(0.2, rng)
    assert sorted([*train, *validation]) == list(range(254)) and set(strata[train]) == {0, 1, 2, 3}
    assert abs((strata[validation] == 1).sum() - 10) <= 1
    for train, validation in [
        (splitter := Splitter(strata, groups)).split_holdout(0.2, rng),
        *splitter.split_folds(5, rng),
    ]:
        assert len(validation) and not set(groups[train]) & set(groups[validation])
    for train, validation in [
        (splitter := Splitter(strata, None, times, 3)).split_holdout(0.2, rng),
        *splitter.split_folds(3, rng),
    ]:
        assert times[train].max() <= times[validation].min() - 3


def test_validation_keeps_time_unless_the_groups_overlap_in_it():
    times, zeros = np.arange(120), np.zeros(120, int)
    rng = np.random.default_rng(0)
    for train, validation in (
        Splitter(zeros, times // 7, times).to_validation_splitter().split_folds(3, rng)
    ):
        assert train.max() < validation.min()
    for train, validation in (
        Splitter(zeros, times % 12, times).to_validation_splitter().split_folds(3, rng)
    ):
        assert len(train) == 80 and not set(train % 12) & set(validation % 12)


def test_time_split_rejects_groups_that_span_it():
    times = np.arange(500)
    groups = np.where(times < 8, 5, times % 5)
    with expect_error("groups_span_time_split", "8 of 400"):
        Splitter(np.zeros(500, int), groups, times).split_holdout(0.2, np.random.default_rng(0))
