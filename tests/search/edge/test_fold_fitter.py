import pickle
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import make_classification_frame
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import PoissonRegressor
from sklearn.pipeline import make_pipeline
from threads import limit_to_one_thread  # noqa: F401

from evorun import EDGEClassifier, EDGERegressor
from evorun.data.splits import Splitter
from evorun.errors import InputError
from evorun.learners.registry import FAMILIES
from evorun.losses import AbsoluteError
from evorun.metrics import TargetData
from evorun.search import fingerprint
from evorun.search.edge.fit_job import ALL_ROWS
from evorun.search.edge.fold_fitter import FoldFitter
from evorun.search.edge.fold_fitting import FoldDataset, find_originals
from evorun.search.learner_config import LearnerConfig

POISSON = "sklearn.linear_model.PoissonRegressor"


def make_count_data(**changes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(90, 2))
    y = rng.poisson(np.exp(1 + 0.5 * x[:, 0])).astype(float)
    rows = np.arange(90)
    folds = [(rows[rows % 3 != fold], rows[rows % 3 == fold]) for fold in range(3)]
    target_data = TargetData((y - y.mean()) / y.std())
    data = FoldDataset(x, target_data, [0, 0], folds, 0, True, y, (y.mean(), y.std()), raw=x)
    return replace(data, **changes)


def create_fitter(data, **options):
    return FoldFitter(
        data, SimpleNamespace(share_value=lambda data: data), "rmse", calibrates=True, **options
    )


def fit_member(fitter, config):
    calls = {part: fitter.create_call(config, part) for part in fitter.list_parts(config)}
    return fitter.build_member(config, {part: call(*args) for part, (call, *args) in calls.items()})


@pytest.mark.parametrize("name", [POISSON, "object", "pipeline"])
def test_external_estimator_receives_unscaled_target(name):
    instances = {
        "object": PoissonRegressor(alpha=0),
        "pipeline": make_pipeline(PoissonRegressor(alpha=0)),
    }
    data = make_count_data(allowed_paths=(POISSON,), instances=instances)
    member = fit_member(
        create_fitter(data), LearnerConfig(name, {"alpha": 0} if name == POISSON else {})
    )
    center, scale = data.scaling
    actual = pickle.loads(member.models[0]).predict(data.x, data.x)[:, 0] * scale + center
    expected = PoissonRegressor(alpha=0).fit(data.x, data.target).predict(data.x)
    np.testing.assert_allclose(actual, expected, rtol=0.01)


def test_parameter_in_target_units_is_not_rescaled():
    data = make_count_data()
    constant = DummyRegressor(strategy="constant", constant=7)
    model = EDGERegressor(reservoir=[constant], generations=0).fit(data.x, data.target)
    np.testing.assert_allclose(model.predict(data.x), 7)


def test_unlisted_estimator_path_is_rejected():
    with pytest.raises(InputError) as excinfo:
        create_fitter(make_count_data()).list_parts(LearnerConfig(POISSON))
    assert excinfo.value.code == "module_not_allowed"


@pytest.mark.parametrize("model", ["linear", "knn", "gradient_boosting"])
def test_out_of_fold_prediction_is_independent_of_its_target(model):
    data = make_count_data()
    changed = data.target_data.y.copy()
    changed[data.validation_indices[0]] = 1000
    before, after = (
        fit_member(create_fitter(item), LearnerConfig(model)).predictions.values[0]
        for item in (data, replace(data, target_data=TargetData(changed)))
    )
    assert before[0] == after[0] and (before != after).any()


@pytest.mark.parametrize("model", ["knn", "kernel_ridge"])
def test_left_out_row_is_not_predicted_from_its_copies(model):
    data, rows = make_count_data(), np.tile(np.arange(30), 3)
    x, y = data.x[rows], data.target_data.y[rows]
    originals = find_originals(x, y, Splitter(np.zeros(90, int), groups=rows))
    np.testing.assert_array_equal(originals, rows)
    assert find_originals(x, y, Splitter(np.zeros(90, int), groups=np.arange(90) // 2)) is None

    def predict_left_out(target):
        fitter = create_fitter(
            replace(data, x=x, target_data=TargetData(target), originals=originals)
        )
        assert fitter.list_parts(LearnerConfig(model)) == [ALL_ROWS]
        return fit_member(fitter, LearnerConfig(model)).predictions.values[0]

    changes = np.abs(predict_left_out(y + 3 * (rows == 0)) - predict_left_out(y))
    assert changes[rows[data.validation_indices] == 0].max() < 0.1 < changes.max()


def test_boosting_reports_whether_it_was_still_improving():
    fitter = create_fitter(make_count_data())
    for round_count, expected in ((3, True), (300, False)):
        settings = {"n_estimators": round_count, "early_stopping": True}
        assert (
            fit_member(fitter, LearnerConfig("gradient_boosting", settings)).is_truncated
            == expected
        )


@pytest.mark.parametrize(
    ("model", "parts"), [("knn", [ALL_ROWS]), ("linear", [ALL_ROWS]), ("mlp", [0, 1, 2])]
)
def test_refit_fits_only_kept_models(model, parts):
    data, config = make_count_data(), LearnerConfig(model)
    refitter = create_fitter(data, refit=True)
    assert refitter.list_parts(config) == parts
    refitted, searched = fit_member(refitter, config), fit_member(create_fitter(data), config)
    assert not refitted.predictions.values.size
    for new, old in zip(refitted.models, searched.models, strict=True):
        outputs = (pickle.loads(item).predict(data.x) for item in (new, old))
        np.testing.assert_array_equal(*outputs)


def test_cache_key_depends_on_data_and_package_source(tmp_path, monkeypatch):
    def compute_key(data):
        return create_fitter(data).compute_cache_key(LearnerConfig("linear"), 0)

    data, source = make_count_data(), tmp_path / "data" / "cells.py"
    source.parent.mkdir()
    source.write_text("A = 1")
    monkeypatch.setattr(fingerprint, "PACKAGE_DIRECTORY", tmp_path)
    keys = [
        compute_key(data),
        compute_key(replace(data, seed=1)),
        compute_key(replace(data, target=data.target * 2)),
    ]
    keys.append(
        compute_key(replace(data, target_data=replace(data.target_data, loss=AbsoluteError())))
    )
    assert compute_key(make_count_data()) == keys[0]
    source.write_text("A = 2")
    assert len({*keys, compute_key(data)}) == 5


@pytest.mark.parametrize("edited", ["shop/models/deep.py", "shop/maths/loss.py", "beside.py"])
def test_cache_key_depends_on_user_source(edited, tmp_path, monkeypatch):
    files = dict.fromkeys(["shop/models/__init__.py", "shop/maths/loss.py", "beside.py"], "")
    files["shop/__init__.py"] = "from shop.models.deep import Model"
    files["shop/models/deep.py"] = "from sklearn.linear_model import Ridge\nclass Model(Ridge): ..."
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("shop", "shop.models", "shop.models.deep"):
        monkeypatch.delitem(sys.modules, name, raising=False)

    def compute_key():
        return create_fitter(make_count_data(allowed_paths=("shop.Model",))).compute_cache_key(
            LearnerConfig("shop.Model"), 0
        )

    before = compute_key()
    assert compute_key() == before
    (tmp_path / edited).write_text(files[edited] + "\nRATE = 2")
    assert compute_key() != before


def test_job_module_imports_no_slow_library():
    command = [sys.executable, "-c", "import evorun.search.edge.fit_job, sys; print(*sys.modules)"]
    loaded = set(subprocess.run(command, capture_output=True, text=True).stdout.split())
    assert "numpy" in loaded
    assert not loaded & {"pandas", "scipy", "sklearn", "pydantic", "networkx", "numba", "lightgbm"}


@pytest.mark.slow
def test_every_family_learns_from_categories_and_missing_values():
    frame = make_classification_frame(300).assign(kind=["p", "q", "r"] * 100)
    frame.loc[::17, "b"] = np.nan
    quick = {"neural_tree": {"generations": 2}, "edge": {"pool_size": 1}}
    reservoir = [{"model": name, "settings": quick.get(name, {})} for name in FAMILIES]
    options = {"require": list(FAMILIES), "folds": 1}
    search = EDGEClassifier(reservoir=reservoir, generations=0, random_state=0, options=options)
    members = search.fit(frame.drop(columns="y"), frame.y).model_.predictor.members
    assert {member.model for member in members} == set(FAMILIES)
    assert max(member.validation for member in members) < 0.5  # log loss; chance is 0.69


def test_feature_screening_excludes_validation_rows():
    rng = np.random.default_rng(0)
    search = EDGERegressor(pool_size=3, random_state=0)
    assert (
        search.fit(rng.normal(size=(400, 500)), rng.normal(size=400)).history_[-1]["validation"]
        > 0.9
    )
