"""Continuing a finished search: `warm_start`, and `--resume` with a larger budget."""

import pandas as pd
import pytest
from conftest import (
    QUICK_ENGINES,
    make_regression_frame,
    read_metadata,
    run_cli,
    write_spec,
)

import evorun
from evorun.errors import DataNotice

FRAME = make_regression_frame()
X, Y = FRAME.drop(columns="y"), FRAME.y
RESERVOIR = [{"model": "knn", "space": {"n_neighbors": {"min": 1, "max": 100}}}]


def test_warm_start_keeps_the_fitted_members():
    model = evorun.EDGERegressor(reservoir=RESERVOIR, pool_size=2, n_jobs=1, warm_start=True)
    first = model.fit(X, Y).leaderboard_
    second = model.set_params(pool_size=5).fit(X, Y).leaderboard_
    assert len(second) == 5
    assert len(first.merge(second, on=["settings", "validation", "fit_seconds"])) == 2
    with pytest.warns(DataNotice):
        assert not set(model.fit(X, Y + X.c).leaderboard_.validation) & set(second.validation)


def test_warm_started_tree_equals_one_longer_search():
    model = evorun.NeuralTreeRegressor(generations=2, n_jobs=1, random_state=0, warm_start=True)
    generations = []
    model.fit(X, Y).set_params(
        generations=4, callback=lambda r, _: generations.append(r["generation"])
    )
    expected = evorun.NeuralTreeRegressor(generations=4, n_jobs=1, random_state=0).fit(X, Y)
    assert model.fit(X, Y).formula() == expected.formula() and min(generations) == 2
    assert (model.leaderboard_.status == "kept").sum() == 1


def test_only_a_larger_budget_continues_a_finished_run():
    spec = write_spec(FRAME, engine=QUICK_ENGINES["edge"], budget={"seconds": 500})
    resume = "run", spec, "--out", "run", "--jobs", 1, "--resume"
    run_cli(*resume)
    first = pd.read_csv("run/leaderboard.csv")
    assert run_cli(*resume, "--set", "budget.seconds=400", status=2).code == "spec_changed"
    run_cli(*resume, "--set", "budget.seconds=600")
    metadata = read_metadata()
    assert (metadata["status"], metadata["spec"]["budget.seconds"]) == ("finished", 600)
    pd.testing.assert_frame_equal(pd.read_csv("run/leaderboard.csv"), first)
