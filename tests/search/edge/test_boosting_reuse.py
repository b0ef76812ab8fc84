"""Boosting fits that continue stored trees, and that share binned tables."""

import json
import pickle
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import lightgbm
import numpy as np
import pytest

from evorun.learners import binning
from evorun.learners.binning import BinCache, SharedRows
from evorun.learners.boosting import BoostingLearner
from evorun.learners.learner import TrainingSet, ValidationSet
from evorun.losses import AbsoluteError, LogLoss, Poisson, SquaredError
from evorun.metrics import TargetData
from evorun.runtime.budget import Budget
from evorun.runtime.search_context import SearchContext
from evorun.runtime.thread_workers import ThreadWorkers
from evorun.search.edge.fold_fitter import FoldFitter
from evorun.search.edge.fold_fitting import FoldDataset
from evorun.search.fit_queue import FitQueue
from evorun.search.learner_config import LearnerConfig
from evorun.search.scheduler import Scheduler

ROWS = np.arange(400)
FOLDS = [(ROWS[ROWS % 2 != fold], ROWS[ROWS % 2 == fold]) for fold in range(2)]
TIME_FOLDS = [(ROWS[:200], ROWS[200:300]), (ROWS[:300], ROWS[300:])]
LEVEL_COUNT = 50  # enough to be target-encoded


def make_table():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(400, 2)), rng.integers(LEVEL_COUNT, size=400)])
    y = x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] % 2 + rng.normal(0, 0.1, 400)
    x[::17, 1] = np.nan
    return x.astype(np.float32), y


def make_data(**changes):
    x, y = make_table()
    data = FoldDataset(x, TargetData(y), [0, 0, LEVEL_COUNT], FOLDS, 0, True, y, shares_bins=True)
    return replace(data, inner_folds=ROWS // 2 % 4, **changes)


def make_config(*rounds, **changes):
    settings = {"n_estimators": rounds[-1], "early_stopping": True, "subsample": 0.8} | changes
    return LearnerConfig("gradient_boosting", settings, continued_at=list(rounds[:-1]))


def create_fitter(data, **options):
    workers = SimpleNamespace(share_value=lambda data: data)
    return FoldFitter(data, workers, "rmse", calibrates=True, **options)


def fit_member(fitter, config):
    calls = {part: fitter.create_call(config, part) for part in fitter.list_parts(config)}
    return fitter.build_member(config, {part: call(*args) for part, (call, *args) in calls.items()})


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)

    def record_call(*arguments, **keywords):
        calls.append(arguments)
        return function(*arguments, **keywords)

    monkeypatch.setattr(module, name, record_call)
    return calls


@pytest.mark.parametrize(
    "loss", [SquaredError(), AbsoluteError(), Poisson(), LogLoss(2), LogLoss(3)], ids=repr
)
def test_continued_fit_equals_one_long_fit(loss):
    x, y = make_table()
    y = np.digitize(y, [0.5, 1.5][: loss.class_count - 1]) if loss.is_classification else y**2
    train = TrainingSet(
        x, y, loss, 1 + ROWS % 2.0, categorical_indices=[2], splits_rare_levels=True
    )
    first, longer = (BoostingLearner(rounds, max_leaf_nodes=4) for rounds in (5, 12))
    continued = longer.fit(replace(train, previous_model=first.fit(train)))
    continued.trees.validate_fields()
    assert continued.round_count == 12
    np.testing.assert_allclose(continued.predict(x), longer.fit(train).predict(x), atol=1e-5)


@pytest.mark.parametrize("changes", [{}, {"uses_all_levels": True}, {"folds": TIME_FOLDS}])
def test_continuation_fits_only_new_rounds_and_equals_its_replay(changes, monkeypatch):
    data, config = make_data(**changes), make_config(15, 30)
    fitter = create_fitter(data)
    parent = fit_member(fitter, config.parent)
    calls = record_calls(monkeypatch, lightgbm, "train")
    member = fit_member(fitter, config)
    assert [rounds for _, _, rounds, _ in calls] == [15] * len(fitter.list_parts(config))
    assert len(member.models) == len(parent.models) and member.refit_seconds > parent.refit_seconds
    errors = [np.std(m.predictions.values - fitter.target_data.y) for m in (parent, member)]
    assert errors[1] < 0.9 * errors[0]
    replayer = create_fitter(make_data(**changes))
    assert replayer.compute_cache_key(config, 0) == fitter.compute_cache_key(config, 0)
    assert fitter.compute_cache_key(make_config(30), 0) != fitter.compute_cache_key(config, 0)
    replayed = fit_member(replayer, config)
    np.testing.assert_array_equal(replayed.predictions.values, member.predictions.values)


def test_checkpoint_restores_a_continued_member_without_the_cache():
    """With two slots, the continuation is submitted before its parent's trees are known."""
    config, fitter = make_config(15, 30), create_fitter(make_data())
    expected = [fit_member(fitter, config.parent), fit_member(fitter, config)]
    interrupted = Scheduler(fitter)
    interrupted.restore_results(expected, [])
    state = json.loads(json.dumps(interrupted.get_state()))
    scheduler = Scheduler(create_fitter(make_data()))
    with closing(ThreadWorkers(2)) as workers:
        FitQueue(scheduler, workers, SearchContext(budget=Budget(1e6), state=state)).resume()
    for member, original in zip(scheduler.get_members(), expected, strict=True):
        assert member.config == original.config
        np.testing.assert_array_equal(member.predictions.values, original.predictions.values)


def test_converged_fit_is_not_continued():
    fitter, config = create_fitter(make_data()), make_config(500, 1000, learning_rate=0.9)
    assert fit_member(fitter, config).models == fit_member(fitter, config.parent).models


def test_only_a_refit_is_charged_for_the_earlier_rounds():
    data, config = make_data(), make_config(20, 40)
    cost = create_fitter(data).estimate_fit_cost(config.parent)
    assert create_fitter(data).estimate_fit_cost(config) == pytest.approx(cost)
    assert create_fitter(data, refit=True).estimate_fit_cost(config) == pytest.approx(2 * cost)


@pytest.mark.parametrize("rounds", [(30, 30), (0, 30), (20, 10, 30), (10, "30"), range(1, 30)])
def test_invalid_continuation_is_rejected(rounds):
    with pytest.raises(ValueError, match="continued_at"):
        make_config(*rounds)


def test_bins_are_built_once_for_all_folds_and_settings(monkeypatch):
    calls, fitter = record_calls(monkeypatch, binning, "_bin_table"), create_fitter(make_data())
    for min_samples_leaf in (20, 2):
        fit_member(fitter, make_config(3, min_samples_leaf=min_samples_leaf))
    assert len(calls) == 1
    fit_member(fitter, make_config(3, max_bins=15))
    assert len(calls) == 2
    assert not pickle.loads(pickle.dumps(fitter.data)).bin_cache._tables


def test_shared_table_gives_the_model_of_its_rows():
    x, y = make_table()
    x, (rows, others) = np.nan_to_num(x).round().clip(-1, 1), FOLDS[0]  # so all edges are the same
    validation, learner = ValidationSet(x[others], y[others]), BoostingLearner(early_stopping=True)
    train = TrainingSet(x[rows], y[rows], SquaredError(), 1 + rows % 3.0, validation=validation)
    shared = replace(train, shared_rows=SharedRows(BinCache(), x, rows))
    np.testing.assert_allclose(learner.fit(shared).predict(x), learner.fit(train).predict(x))


@pytest.mark.parametrize("uses_all_levels", [False, True])
def test_shared_bins_carry_no_validation_target(uses_all_levels):
    """Each fold's target encoding has seen the other fold's validation targets."""
    data, config = make_data(uses_all_levels=uses_all_levels), make_config(5, early_stopping=False)
    y = np.where(ROWS % 2, -data.target, data.target)
    before, after = (
        fit_member(create_fitter(item), config).predictions.values[0]
        for item in (data, replace(data, target_data=TargetData(y), target=y))
    )
    np.testing.assert_array_equal(before[200:], after[200:])
    assert (before[:200] != after[:200]).any()


def test_least_recently_used_tables_are_dropped(monkeypatch):
    monkeypatch.setattr(binning, "MAX_CACHED_BYTES", 4000)  # two of these tables
    calls, cache, (x, _) = (
        record_calls(monkeypatch, binning, "_bin_table"),
        BinCache(),
        make_table(),
    )
    for max_bins in (10, 11, 10, 12, 10, 11):
        cache.get_table(x, [], max_bins)
    assert [max_bins for _, _, max_bins in calls] == [10, 11, 12, 11]
