"""The contract of every learner family. A new entry of `FAMILIES` is tested automatically."""

import json
from dataclasses import replace

import numpy as np
import pytest
from threads import limit_to_one_thread  # noqa: F401

from evorun.errors import InputError
from evorun.learners.learner import OptionalDependency, ProblemSize, TrainingSet
from evorun.learners.registry import FAMILIES, check_model, create_learner, get_family
from evorun.losses import LogLoss, SquaredError
from evorun.models.pipeline import FittedModel
from evorun.search.edge.edge_trainer import run_nested_search
from evorun.storage.codec import Decoder, Encoder
from evorun.storage.file_io import dump_arrays, load_arrays

FAST_SETTINGS = {
    "neural_tree": {"generations": 2},
    "edge": {"pool_size": 1, "generations": 0},
    "random_forest": {"n_estimators": 20},
    "extra_trees": {"n_estimators": 20},
    "gradient_boosting": {"n_estimators": 40},
    "mlp": {"width": 32},
}
LOSSES = {"regression": SquaredError(), "binary": LogLoss(2), "multiclass": LogLoss(3)}
CASES = [
    pytest.param((name, loss), id=f"{name}-{task}")
    for name, family in FAMILIES.items()
    for task, loss in LOSSES.items()
    if loss.is_classification or family.supports_regression
]


def generate_training_set(loss, row_count=200, seed=0):
    x = np.random.default_rng(seed).normal(size=(row_count, 3)).astype(np.float32)
    y = (0.8 * x[:, 0] - 0.6 * x[:, 1]).astype(float)
    if loss.is_classification:
        y = np.digitize(y, [0] if loss.class_count == 2 else [-0.45, 0.45])
    return TrainingSet(x, y, loss, seed=1, graph_search=run_nested_search)


def create_fast_learner(name):
    return create_learner(name, FAST_SETTINGS.get(name, {}))


@pytest.fixture(scope="module", params=CASES)
def fitted(request):
    name, loss = request.param
    train = generate_training_set(loss)
    return name, train, create_fast_learner(name).fit(train), generate_training_set(loss, seed=1)


def test_model_fits_linear_target(fitted):
    _, train, model, new = fitted
    output = model.predict(new.x)
    assert output.shape == (200, train.loss.output_count)
    if train.loss.is_classification:
        np.testing.assert_allclose(output.sum(1), 1, atol=1e-6)
        assert output.min() >= 0
        assert (output.argmax(1) == new.y).mean() > 0.8
    else:
        assert np.mean((output[:, 0] - new.y) ** 2) < 0.15


def test_single_row_prediction_matches_batch(fitted):
    _, _, model, new = fitted
    single_rows = np.concatenate([model.predict(row[None]) for row in new.x[:5]])
    np.testing.assert_allclose(single_rows, model.predict(new.x)[:5], atol=1e-9)


def test_fit_is_deterministic_and_does_not_mutate_input(fitted):
    name, train, model, new = fitted
    again = create_fast_learner(name).fit(train)
    np.testing.assert_array_equal(again.predict(new.x), model.predict(new.x))
    np.testing.assert_array_equal(train.x, generate_training_set(train.loss).x)


def test_model_round_trips_through_codec(fitted):
    _, _, model, new = fitted
    encoder = Encoder()
    text = json.dumps(encoder.encode_value(model))
    assert "evorun" not in text and not encoder.estimators
    arrays = load_arrays(dump_arrays(encoder.arrays))
    loaded = Decoder(arrays, []).decode_value(json.loads(text), FittedModel)
    np.testing.assert_array_equal(loaded.predict(new.x), model.predict(new.x))


def test_array_with_wrong_shape_or_dtype_is_rejected(fitted):
    encoder = Encoder()
    encoded = encoder.encode_value(fitted[2])
    for name, array in encoder.arrays.items():
        for corrupt in (array[None, None], array.astype(str)):
            with pytest.raises(ValueError, match="expected"):
                Decoder(encoder.arrays | {name: corrupt}, []).decode_value(encoded, FittedModel)


@pytest.mark.parametrize("name", FAMILIES)
def test_weights_resolve_conflicting_labels(name):
    train = generate_training_set(LogLoss(2), row_count=150)
    both = replace(train, x=np.tile(train.x, (2, 1)), y=np.append(1 - train.y, train.y))
    model = create_fast_learner(name).fit(replace(both, weight=np.repeat([0.01, 1.99], 150)))
    assert (model.predict(train.x).argmax(1) == train.y).mean() > 0.85


@pytest.mark.parametrize("name", FAMILIES)
def test_search_space_and_defaults_are_valid(name):
    family = FAMILIES[name]
    check_model(name, family.search_space, LogLoss(2))
    assert all(value in family.search_space[key] for key, value in family.default_settings.items())
    assert family.default_settings.keys() == family.search_space.keys()
    assert set(family.related_families) <= set(FAMILIES)
    with pytest.raises(InputError) as excinfo:
        check_model(name, {"nonsense": [1]}, LogLoss(2))
    assert (excinfo.value.code, excinfo.value.key) == ("invalid_model_setting", ("nonsense",))


@pytest.mark.parametrize("name", FAMILIES)
def test_cost_increases_with_problem_size(name):
    learner = create_learner(name, FAMILIES[name].default_settings)
    small, large = ProblemSize(500, 5, 1), ProblemSize(5000, 50, 1)
    assert 0 < learner.estimate_fit_cost(small) < learner.estimate_fit_cost(large)
    assert 0 < learner.estimate_predict_cost(small) <= learner.estimate_predict_cost(large)


@pytest.mark.parametrize(
    ("name", "options", "class_count", "code"),
    [
        ("svn", {}, 2, "unknown_model"),
        ("discriminant", {}, 0, "unsupported_model"),
        ("knn", {"n_neighbors": [4, 0]}, 2, "invalid_model_setting"),
        ("mlp", {"width": ["wide"]}, 2, "invalid_model_setting"),
        ("random_forest", {"criterion": ["gini"]}, 0, "invalid_model_setting"),
        ("linear", {"prepare": ["rnk"]}, 2, "invalid_model_setting"),
        ("linear", {"screen": [0.5]}, 2, "invalid_model_setting"),
        ("edge", {"reservoir": [["other.Model"]]}, 2, "invalid_model_setting"),
        ("edge", {"metric": ["rmse"]}, 2, "invalid_model_setting"),
        ("json.JSONDecoder", {}, 2, "not_an_estimator"),
    ],
)
def test_invalid_model_or_setting_is_rejected(name, options, class_count, code):
    loss = LogLoss(class_count) if class_count else SquaredError()
    with pytest.raises(InputError) as excinfo:
        check_model(name, options, loss, allow=["json"])
    assert (excinfo.value.code, excinfo.value.key) == (code, tuple(options) or ("model",))


@pytest.mark.parametrize(
    ("capability", "value", "code"),
    [
        ("dependency", OptionalDependency("absent_module", "extra"), "missing_extra"),
        ("input_kind", "windows", "unsupported_model"),
    ],
)
def test_unmet_capability_is_rejected(capability, value, code, monkeypatch):
    monkeypatch.setattr(FAMILIES["linear"], capability, value)
    with pytest.raises(InputError) as excinfo:
        check_model("linear", {}, SquaredError())
    assert excinfo.value.code == code


def test_disallowed_module_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "untrusted.py").write_text("open('imported', 'w').close()\nclass Model: ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert get_family("untrusted.Model").name == "outside"
    with pytest.raises(InputError) as created:
        create_learner("untrusted.Model", {}, allowed=["untrusted.Other"])
    with pytest.raises(InputError) as checked:
        check_model("untrusted.Model", {}, LogLoss(2), allow=["untrust"])
    assert created.value.code == checked.value.code == "module_not_allowed"
    assert not (tmp_path / "imported").exists()
