"""The runs in tests/stored were written by evorun 0.1.0, as were their expected predictions."""

import hashlib
import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import yaml
from conftest import ROOT, expect_error, parse_csv, run_cli

import evorun
from evorun.learners.registry import FAMILIES
from evorun.storage.model_io import load_without_estimators, save_model

STORED = ROOT / "tests" / "stored"
NAMES = sorted(path.parent.name for path in STORED.glob("*/run.json"))
SERIES = [name for name in NAMES if name.startswith("series")]
FORMULAS = ["formula", "formula_classes", "formula_paper", "series", "series_resampled"]


def get_data_path(name):
    spec = yaml.safe_load((STORED / name / "spec.yaml").read_text())
    return (STORED / name / spec["data"]["path"]).resolve()


def assert_as_expected(text, path):
    pd.testing.assert_frame_equal(parse_csv(text), pd.read_csv(path), rtol=1e-9, atol=1e-9)


def with_members_edited(name, pattern, replacement):
    """A copy of a run, with the first match in its members' schema replaced."""
    shutil.copytree(STORED / name, "run")
    (path,) = Path("run/model").glob("*.skops")
    out = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(out, "w") as new:
        for entry in old.namelist():
            content = old.read(entry)
            if entry == "schema.json":
                content, count = re.subn(pattern, replacement, content.decode(), count=1)
                assert count
            new.writestr(entry, content)
    path.write_bytes(out.getvalue())
    return "run"


@pytest.mark.parametrize("name", NAMES)
def test_predictions_are_unchanged_after_load_and_after_resave(name):
    save_model(evorun.load(STORED / name, allow=["sklearn"]), "anew")
    for directory in (STORED / name, "anew"):
        result = run_cli("predict", directory, get_data_path(name), "--allow-module", "sklearn")
        assert_as_expected(result.out, STORED / name / "expected.csv")


@pytest.mark.parametrize("name", SERIES)
def test_a_stored_series_forecasts_as_it_did(name):
    future = ["--future", STORED / "shops_future.csv"] if name == "series_shops" else []
    result = run_cli("forecast", STORED / name, "--steps", 5, *future)
    assert_as_expected(result.out, STORED / name / "expected_forecast.csv")


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_run_is_compared_and_drawn_with_no_module_allowed(name):
    assert name in run_cli("compare", STORED / name).out
    assert "digraph" in run_cli("export", STORED / name, "--to", "dot").out


@pytest.mark.parametrize("name", FORMULAS)
def test_a_stored_tree_is_exported(name):
    assert "def predict" in run_cli("export", STORED / name, "--to", "python").out
    assert "=" in run_cli("export", STORED / name, "--to", "latex").out


def test_the_stored_graphs_hold_every_family_of_their_version():
    graphs = [
        load_without_estimators(STORED / name).table_model.predictor
        for name in NAMES
        if name not in FORMULAS
    ]
    stored = {member.model for graph in graphs for member in graph.members}
    assert len(stored & set(FAMILIES)) == 12


def test_loading_changes_no_file():
    def compute_digests():
        files = sorted(path for path in Path("run").rglob("*") if path.is_file())
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}

    shutil.copytree(STORED / "graph", "run")
    before = compute_digests()
    run_cli("predict", "run", get_data_path("graph"))
    assert compute_digests() == before


def test_stored_external_estimator_requires_allow_module():
    with expect_error("module_not_allowed", "--allow-module sklearn"):
        evorun.load(STORED / "graph_outside")


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"tree_sizes=\d", "tree_sizes=99"),
        ("num_tree_per_iteration=1", "num_tree_per_iteration=0"),
        ("num_tree_per_iteration=1", "num_tree_per_iteration=3"),
        (r"split_feature=\d", "split_feature=9"),
        (r"left_child=\d", "left_child=0"),
        (r"num_leaves=\d", "num_leaves=9"),
        ('"__class__": "Linear"', '"__class__": "Popen"'),
    ],
)
def test_corrupt_members_are_rejected(pattern, replacement):
    directory = with_members_edited("graph", pattern, replacement)
    assert run_cli("predict", directory, get_data_path("graph"), status=2).code == "invalid_model"


@pytest.mark.parametrize("name", ["graph", "formula"])
def test_the_stored_probe_is_still_checked(name):
    shutil.copytree(STORED / name, "run")
    path = Path("run/model/model.json")
    document = json.loads(path.read_text())
    document["probe"]["outputs"][0][-1] += 0.01
    path.write_text(json.dumps(document))
    with expect_error("invalid_model"):
        evorun.load("run")


def test_a_stored_series_of_days_keeps_its_local_midnights():
    frame = pd.read_csv(get_data_path("series"))
    model = evorun.load(STORED / "series")
    local = frame.assign(when=frame.when + "T00:00:00+09:00")
    pd.testing.assert_frame_equal(model.forecast(1, local), model.forecast(1, frame))
