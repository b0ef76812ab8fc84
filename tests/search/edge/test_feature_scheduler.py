"""Evolved features inside a whole search, and the leaderboard that names them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evorun
from evorun.errors import InputError

NAME = "=<b>"  # a formula to a spreadsheet, and a tag to a browser
ENGINE = {
    "kind": "edge",
    "pool_size": 7,
    "folds": 2,
    "generations": 0,
    "reservoir": [
        {
            "model": "gradient_boosting",
            "settings": {"n_estimators": 20, "learning_rate": 0.3},
            "space": {"max_leaf_nodes": {"min": 4, "max": 12}},
        }
    ],
}


def make_ratio_frame(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(1, 3, (2, row_count))
    return pd.DataFrame({"a": a, NAME: b, "y": np.sin(8 * a / b) + rng.normal(0, 0.1, row_count)})


def run_search(output_directory, jobs=1, **engine_keys):
    spec = {"data": {"target": "y"}, "engine": ENGINE | engine_keys}
    return evorun.run(spec, make_ratio_frame(), output_directory, jobs=jobs)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVORUN_CACHE", str(tmp_path_factory.mktemp("cache")))
        return run_search(tmp_path_factory.mktemp("features") / "run")


def test_features_halve_the_error_on_new_rows(run):
    plain, new = run_search("plain", feature_search=False), make_ratio_frame(seed=1)
    assert not plain.leaderboard.features.any() and not plain.model.predictor.feature_sets
    errors = [np.mean((item.model.predict(new) - new.y) ** 2) for item in (run, plain)]
    assert errors[0] < errors[1] / 2


@pytest.mark.slow
def test_search_is_independent_of_the_worker_count(run):
    pd.testing.assert_frame_equal(run_search("parallel", jobs=2).predictions, run.predictions)


def test_leaderboard_lists_every_member_with_its_trust(run):
    table = run.leaderboard
    assert len(table) == ENGINE["pool_size"] and table.validation.is_monotonic_increasing
    assert table.trust.sum() == pytest.approx(1) and (table.fit_seconds > 0).all()
    assert ((table.trust > 0) == (table.status == "kept")).all()
    assert json.loads(table.settings[0])["n_estimators"] == 20
    kept = sorted(member.validation for member in run.model.predictor.members)
    np.testing.assert_allclose(table.validation[table.status == "kept"], kept)


def test_feature_names_stay_text(run):
    first = run.model.predictor.feature_sets[0].features[0]
    assert NAME in first.name and f"{first.name}: {first.gain:.1%}" in run.leaderboard.features[0]
    report = Path(run.path, "report.html").read_text()
    assert "Evolved features" in report and NAME not in report


def test_replayed_features_are_validated():
    member = {"model": "linear", "features": [{"operator": "exec", "inputs": ["a"]}]}
    with pytest.raises(InputError) as excinfo:
        run_search("invalid", work=[{"members": [member], "generations": 0}])
    assert excinfo.value.code == "invalid_spec"
