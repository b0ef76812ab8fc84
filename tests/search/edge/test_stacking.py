"""Stacked members: high-cardinality categories, text, and `learns_from` edges."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import evorun
from evorun.errors import InputError
from evorun.learners.registry import check_model
from evorun.losses import LogLoss, SquaredError
from evorun.metrics import TargetData
from evorun.search.edge.fit_job import FitJob, run_fit_job
from evorun.search.edge.fold_fitting import FoldDataset
from evorun.search.edge.portfolio import build_default_reservoir
from evorun.search.edge.reservoir import MAX_EDGES, mutate_edges
from evorun.search.learner_config import LearnerConfig

FOREST = LearnerConfig("extra_trees", {"n_estimators": 15, "bootstrap": True})
BOOSTING = LearnerConfig("gradient_boosting", {"n_estimators": 40, "min_samples_leaf": 5})
TREE = LearnerConfig("neural_tree", {"generations": 5})


def make_fold_dataset(x, y, loss, levels=None):
    fold = np.arange(len(y)) % 2
    return FoldDataset(
        x=x,
        target_data=TargetData(y, loss),
        levels=levels or [0] * x.shape[1],
        folds=[(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(2)],
        seed=0,
        has_independent_rows=True,
        target=y,
        inner_folds=np.arange(len(y)) // 2 % 4,
        uses_all_levels=True,
    )


def predict_validation_rows(data, config):
    return pickle.loads(
        run_fit_job(data, FitJob(config, 0, keeps_model=False, predicts=True))
    ).output


def compute_validation_error(data, config):
    return np.mean(
        (predict_validation_rows(data, config)[:, 0] - data.target[data.folds[0][1]]) ** 2
    )


@pytest.mark.parametrize(
    "source", [LearnerConfig("linear"), LearnerConfig("sparse_linear"), FOREST]
)
@pytest.mark.parametrize("levels", [0, 60])
def test_validation_targets_do_not_leak_into_stacked_member(source, levels):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=300), rng.integers(60, size=300)])
    data = make_fold_dataset(x, rng.normal(size=300), SquaredError(), [0, levels])
    other = np.where(np.arange(300) % 2, data.target, 99.0)
    changed = replace(data, target_data=TargetData(other), target=other)
    config = BOOSTING.with_edges([(source, "residual")])
    np.testing.assert_array_equal(
        predict_validation_rows(data, config), predict_validation_rows(changed, config)
    )


@pytest.mark.parametrize("levels", [0, 400])
def test_overfitted_predecessor_is_cross_fitted(levels):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=1200), rng.integers(400, size=1200)])
    data = make_fold_dataset(x, rng.integers(2, size=1200), LogLoss(2), [0, levels])
    config = LearnerConfig("linear", {"C": 0.01}).with_edges([(FOREST, "output")])
    assert np.abs(predict_validation_rows(data, config)[:, 1] - 0.5).mean() < 0.07


def test_boosting_on_linear_residual_outperforms_both():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 6))
    data = make_fold_dataset(x, x.sum(1) + (x[:, 0] > 0.5) * 2 * (x[:, 1] > 0), SquaredError())
    stacked_error = compute_validation_error(
        data, BOOSTING.with_edges([(LearnerConfig("linear"), "residual")])
    )
    assert stacked_error < 0.5 * min(
        compute_validation_error(data, config) for config in (BOOSTING, LearnerConfig("linear"))
    )


def test_neural_tree_units_expose_product_to_linear_model():
    x = np.random.default_rng(0).uniform(1, 3, size=(400, 3))
    data = make_fold_dataset(x, x[:, 0] ** 2 / x[:, 1] + 2 * x[:, 2] - 6, SquaredError())
    config = LearnerConfig("linear").with_edges([(TREE, "units")])
    fit = pickle.loads(pickle.loads(run_fit_job(data, FitJob(config, 0, True, False))).model)
    units = fit.stack.transform(x)[0][:, 4:]
    assert max(abs(np.corrcoef(unit, x[:, 0] ** 2 / x[:, 1])[0, 1]) for unit in units.T) > 0.99
    assert np.mean((fit.predict(x)[:, 0] - data.target) ** 2) < 0.01


@pytest.mark.parametrize("loss", [SquaredError(), LogLoss(2)])
def test_edge_mutations_produce_valid_configs(loss):
    rng = np.random.default_rng(0)
    sources = build_default_reservoir(
        loss, image=False, feature_count=5, sparse=True
    ).initial_configs
    member, counts, carried = BOOSTING, [], set()
    for _ in range(200):
        member = mutate_edges(member, sources[rng.integers(len(sources))], loss, rng)
        check_model(member.model, {k: [v] for k, v in member.settings.items()}, loss)
        counts.append(len(member.edges))
        carried |= {carries for _, carries in member.edges}
    assert set(counts) == set(range(MAX_EDGES + 1))
    assert ("residual" in carried) != loss.is_classification


def test_forbidden_family_is_excluded_as_predecessor():
    reservoir = build_default_reservoir(SquaredError(), image=False, feature_count=5)
    assert not any(
        "linear" in config.families
        for config in reservoir.exclude_models(["linear"]).initial_configs
    )


@pytest.mark.parametrize(
    ("edges", "culprit"),
    [
        ("linear", "'linear'"),
        ([{"model": "linear", "carry": "output"}], "'carry'"),
        ([{"model": "liner"}], "'linear'"),
        ([{"model": "sklearn.svm.SVR"}], "sklearn.svm.SVR"),
        ([{"model": "linear", "carries": "units"}], "neural_tree"),
        ([{"model": "linear", "settings": {"C": -1}}], "-1"),
        ([{"model": "linear", "settings": {"learns_from": []}}], "'learns_from'"),
        ([{"model": "linear", "carries": "residual"}] * 2, "residual"),
    ],
)
def test_invalid_edges_are_rejected(edges, culprit):
    with pytest.raises(InputError, match=culprit) as excinfo:
        check_model("mlp", {"learns_from": [edges]}, SquaredError())
    assert excinfo.value.code == "invalid_model_setting"


def test_graph_and_baseline_use_all_category_levels(tmp_path):
    rng = np.random.default_rng(0)
    shop, price = rng.integers(400, size=2000), rng.normal(size=2000)
    sales = rng.normal(size=400)[shop] + 0.3 * np.abs(price) + rng.normal(0, 0.2, 2000)
    frame = pd.DataFrame({"shop": [f"s{code}" for code in shop], "price": price, "sales": sales})
    member = BOOSTING.with_edges([(LearnerConfig("sparse_linear"), "residual")])
    work = [{"members": [{"model": member.model, "settings": member.settings}], "generations": 0}]
    spec = {"data": {"target": "sales"}, "engine": {"kind": "edge", "folds": 2, "work": work}}
    result = evorun.run(spec, data=frame, out=tmp_path / "run", jobs=1)
    assert (result.metrics.set_index("model").r2[["edge", "linear"]] > 0.85).all()
    assert np.mean((evorun.load(tmp_path / "run").predict(frame) - sales) ** 2) < 0.06
    assert "residual" in (tmp_path / "run" / "report.html").read_text()


def test_rare_and_misspelled_words_affect_saved_model(tmp_path):
    rng = np.random.default_rng(0)
    filler = ["".join(rng.choice(list("bcdfghklmnpq"), 6)) for _ in range(220)]
    sentiments = {
        "bad": ["terrible", "awful", "worst", "broken"],
        "good": ["superb", "lovely", "ideal"],
    }
    y = rng.choice(list(sentiments), 600)
    texts = [" ".join(rng.choice(filler, 30)) for _ in y]
    for row in range(0, 600, 6):  # each sentiment word is rarer than the 200 most frequent words
        texts[row] = " ".join([*rng.choice(sentiments[y[row]], 2), *rng.choice(filler, 2)])
    model = evorun.EDGEClassifier(pool_size=2, n_jobs=1, random_state=0, options={"folds": 3})
    model.fit(pd.DataFrame({"review": texts}), y)
    new = pd.DataFrame({"review": ["Terrible, awful!", "superb", "terribly awfull", None]})
    bad = model.predict_proba(new)[:, 0]
    assert bad[0] > 0.8 and bad[1] < 0.3 and bad[2] > bad[3] + 0.03
    model.save(tmp_path / "model")
    loaded = evorun.load(tmp_path / "model")
    single_row = [loaded.predict_proba(record)[0][0] for record in new.to_dict("records")]
    np.testing.assert_allclose(single_row, bad, atol=1e-6)
    assert not list((tmp_path / "model").glob("*.skops"))


@pytest.mark.slow
def test_search_with_edges_replays_from_run_directory(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 5)), columns=list("abcde"))
    frame["y"] = frame.sum(axis=1) + 2 * (frame.a > 0.5) * (frame.b > 0)
    forbid = ["extra_trees", "knn", "neural_tree", "mlp", "kernel_ridge", "random_forest"]
    forbid.append("gaussian_process")
    engine = {"kind": "edge", "folds": 2, "pool_size": 5, "forbid": forbid}
    spec = {"data": {"target": "y"}, "engine": engine, "budget": {"seconds": 300}}
    first = evorun.run(spec, data=frame, out=tmp_path / "first", jobs=1)
    assert any("learns_from" in member.settings for member in first.model.predictor.members)
    replayed = evorun.run(
        tmp_path / "first" / "spec.yaml", data=frame, out=tmp_path / "replay", jobs=1
    )
    np.testing.assert_array_equal(replayed.model.predict(frame), first.model.predict(frame))
