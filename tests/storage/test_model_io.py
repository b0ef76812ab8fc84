import io
import json
import os
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    ROOT,
    expect_error,
    make_classification_frame,
    make_regression_frame,
    parse_csv,
    predict_frame,
    run_cli,
    write_spec,
)
from lightgbm import LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import evorun
from evorun import EDGEClassifier, EDGERegressor
from evorun.errors import InputError
from evorun.storage.file_io import dump_arrays, load_arrays
from evorun.storage.model_io import save_model

STORED = ROOT / "tests" / "stored"
DOCUMENT = Path("saved/model.json")


@pytest.fixture(scope="module")
def graph():
    return evorun.load(STORED / "graph_classes")


@pytest.fixture(scope="module")
def tree():
    return evorun.load(STORED / "formula")


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def test_saved_graph_is_deterministic_and_names_no_module(graph):
    save_model(graph, "saved")
    save_model(evorun.load("saved"), "again")
    assert read_files("saved") == read_files("again")
    assert sorted(Path(name).suffix for name in read_files("saved")) == [".json", ".npz"]
    assert "evorun." not in DOCUMENT.read_text()


def test_predicting_imports_no_library_that_fits(graph):
    save_model(graph, "saved")
    command = [sys.executable, "-X", "importtime", "-m", "evorun", "predict", "saved"]
    result = subprocess.run([*command, STORED / "mixed.csv"], capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert len(parse_csv(result.stdout)) == 90 and "pandas" in loaded
    assert not loaded & {"sklearn", "scipy", "networkx", "numba", "lightgbm", "skops"}


def test_saving_replaces_only_what_evorun_wrote(graph, tree):
    user_files = {"notes.txt": b"mine", "arrays-0123456789ab.npz": b"mine too"}
    Path("saved/plots").mkdir(parents=True)
    for name, content in user_files.items():
        Path("saved", name).write_bytes(content)
    save_model(graph, "saved")
    save_model(evorun.load(STORED / "graph"), "saved")
    assert len(read_files("saved")) == 4 and user_files.items() <= read_files("saved").items()
    assert Path("saved/plots").is_dir() and not evorun.load("saved").labels


@pytest.mark.parametrize("destination", ["link", "file", "other", "linked_document"])
def test_save_rejects_links_and_foreign_files(tree, destination):
    for directory in ("other", "linked_document"):
        Path(directory).mkdir()
    Path("other/model.json").write_text('{"format": "layers-model"}')
    Path("linked_document/model.json").symlink_to(Path("other/model.json").resolve())
    Path("link").symlink_to("other")
    Path("file").write_text("mine")
    with expect_error(
        "invalid_output" if destination in ("link", "file") else "protected_file", destination
    ):
        save_model(tree, destination)
    assert read_files("other") == {"model.json": b'{"format": "layers-model"}'}
    assert Path("file").read_text() == "mine"


def test_a_model_that_predicts_differently_is_refused_with_the_versions_to_install(tree):
    save_model(tree, "saved")
    document = json.loads(DOCUMENT.read_text())
    document["versions"]["scikit-learn"] = "1.0.2"
    DOCUMENT.write_text(json.dumps(document))
    evorun.load("saved")
    document["probes"][0]["outputs"][0][0] += 0.01
    DOCUMENT.write_text(json.dumps(document))
    with expect_error("invalid_model", "scikit-learn==1.0.2"):
        evorun.load("saved")
    DOCUMENT.write_text(json.dumps(document | {"format": 99}))
    with expect_error("unsupported_format", 99):
        evorun.load("saved")


@pytest.mark.parametrize("damage", ["cut", "absent", "pipe", "pickled", "compressed", "elsewhere"])
def test_corrupt_array_file_is_rejected(graph, damage):
    save_model(graph, "saved")
    (path,) = Path("saved").glob("*.npz")
    content = path.read_bytes()
    path.unlink()
    if damage == "cut":
        path.write_bytes(content[:-100])
    elif damage == "pipe":
        os.mkfifo(path)
    elif damage == "pickled":
        np.savez(path, **load_arrays(content) | {"a0": np.array([None])})
    elif damage == "compressed":
        np.savez_compressed(path, **load_arrays(content), extra=np.zeros(10**6))
    elif damage == "elsewhere":
        Path(path.name).write_bytes(content)
        DOCUMENT.write_text(DOCUMENT.read_text().replace(path.name, f"../{path.name}"))
    with expect_error("not_regular_file" if damage == "pipe" else "invalid_model"):
        evorun.load("saved")


def iter_json_locations(value):
    """Every container in a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(min(2, len(value)))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from iter_json_locations(value[key])


@pytest.mark.slow
def test_random_corruption_is_rejected_or_harmless(graph):
    save_model(graph, "saved")
    (path,) = Path("saved").glob("*.npz")
    text, arrays = DOCUMENT.read_text(), load_arrays(path.read_bytes())
    rows, rng, refused = pd.read_csv(STORED / "mixed.csv")[:3], random.Random(0), 0
    for trial in range(80):
        document, changed = json.loads(text), dict(arrays)
        if trial % 2:
            container, key = rng.choice(list(iter_json_locations(document["model"]["predictor"])))
            container[key] = rng.choice([None, -1, 10**12, "x", [], {}, 0.5])
        else:
            name = rng.choice(list(arrays))
            array = arrays[name]
            changed[name] = rng.choice(
                [array[1:], array.T, np.zeros_like(array), np.full(array.shape, -999)]
            )
        DOCUMENT.write_text(json.dumps(document))
        path.write_bytes(dump_arrays(changed))
        try:
            model = evorun.load("saved")
        except InputError:
            refused += 1
        else:
            np.testing.assert_allclose(model.predict_proba(rows).sum(1), 1, atol=1e-6)
    assert refused > 50


@pytest.mark.parametrize("model", ["faulty_estimators.Slow", "sklearn.naive_bayes.GaussianNB"])
def test_external_estimator_requires_allow_module(model, monkeypatch):
    monkeypatch.setenv("FIT_LOG", "log")
    module = model.partition(".")[0]
    engine = {"kind": "edge", "generations": 0, "folds": 1, "reservoir": [{"model": model}]}
    run_cli(
        "run",
        write_spec(make_classification_frame(), engine=engine),
        "--out",
        "run",
        "--allow-module",
        module,
    )
    assert f"--allow-module {module}" in run_cli("predict", "run", "data.csv", status=2).err
    actual, _ = predict_frame(make_classification_frame(), "--allow-module", module)
    assert (actual.prediction == make_classification_frame().y).mean() > 0.9


def test_external_tree_indices_are_validated():
    save_model(evorun.load(STORED / "graph_outside", allow=["sklearn"]), "saved")
    (path,) = Path("saved").glob("*.skops")
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if b"left_child" in content[:200]:
                nodes = np.load(io.BytesIO(content))
                nodes["left_child"][0] = 10**6
                np.save(out := io.BytesIO(), nodes)
                content = out.getvalue()
            new.writestr(name, content)
    with expect_error("invalid_model"):
        evorun.load("saved", allow=["sklearn"])


def test_external_lightgbm_model_is_validated():
    x, y = make_regression_frame()[["a", "b"]].to_numpy(), make_regression_frame().y
    fitted = LGBMRegressor(n_estimators=3, n_jobs=1, verbosity=-1).fit(x, y)
    EDGERegressor(reservoir=[fitted], generations=0).fit(x, y).save("saved")
    allow = ["lightgbm", "sklearn"]
    np.testing.assert_allclose(evorun.load("saved", allow).predict(x), fitted.predict(x))
    (path,) = Path("saved").glob("*.skops")
    content = path.read_bytes()
    for valid, damaged in ((b"tree_sizes=", b"tree_sizes=9"), (b"iteration=1", b"iteration=0")):
        with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name).replace(valid, damaged))
        with expect_error("invalid_model"):
            evorun.load("saved", allow)


def test_a_users_pipeline_and_fitted_model_predict_from_a_file_and_from_records():
    frame = make_regression_frame().assign(
        kind=["p", "q", np.nan, "s"] * 50,
        size=pd.Categorical([10, 20] * 100),
        new=make_regression_frame().b > 0,
    )
    x, y = frame.drop(columns="y"), frame.y + 5 * (frame.kind == "p") + frame.new
    x.loc[::9, "c"] = np.nan
    columns = make_column_transformer(
        (OneHotEncoder(), ["kind", "size"]), (SimpleImputer(), ["c"]), remainder="passthrough"
    )
    fitted = make_pipeline(make_column_transformer(("passthrough", ["a"])), Ridge()).fit(x, y)
    options = {"require": ["Pipeline", "Pipeline 2"]}
    search = EDGERegressor(reservoir=[make_pipeline(columns, Ridge()), fitted], options=options)
    expected = search.fit(x, y).predict(x)
    search.save("run")
    actual, _ = predict_frame(x[x.columns[::-1]], "--allow-module", "sklearn")
    np.testing.assert_allclose(actual.prediction, expected)
    loaded = evorun.load("run", allow=["sklearn"])
    np.testing.assert_allclose(loaded.predict(x[:4].to_dict("records")), expected[:4])
    with pytest.raises(InputError, match="'new'.*'maybe'"):
        loaded.predict(x.assign(new="maybe"))


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_a_classifier_fitted_on_numbered_columns_keeps_its_labels(convert):
    x, y = (
        convert(make_classification_frame()[["a", "b", "c"]].to_numpy()),
        make_classification_frame().y,
    )
    fitted = LogisticRegression().fit(x, y)
    EDGEClassifier("paper", reservoir=[fitted], max_nodes=1, generations=0).fit(x, y).save("run")
    rows = pd.DataFrame(np.asarray(x), columns=["x0", "x1", "x2"])
    actual, _ = predict_frame(rows[["x2", "x0", "x1"]], "--allow-module", "sklearn")
    np.testing.assert_allclose(actual.p_yes, fitted.predict_proba(x)[:, 1], atol=1e-9)


def test_a_pipeline_with_a_lambda_is_refused_before_anything_is_written():
    x, y = make_regression_frame()[["a"]].to_numpy(), make_regression_frame().y
    pipeline = make_pipeline(FunctionTransformer(lambda x: 2 * x), LinearRegression())
    model = EDGERegressor(reservoir=[pipeline], generations=0).fit(x, y).model_
    with expect_error("unsaveable_estimator", "<lambda>"):
        save_model(model, "saved")
    assert not Path("saved").exists()
