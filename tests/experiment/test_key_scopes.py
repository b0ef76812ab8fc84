"""Spec keys that have no effect on a run are errors."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from conftest import ROOT, make_classification_frame, make_regression_frame, run_cli, write_spec

from evorun import EDGERegressor, Forecaster, NeuralTreeRegressor
from evorun.errors import InputError
from evorun.experiment.plan import Plan
from evorun.experiment.spec_document import SpecDocument

SERIES = {"time": "day", "steps": 3}
GRAPH = {"nodes": {"a": "linear", "b": "knn"}, "edges": [["a", "b"]]}


def create_frame():
    return make_regression_frame(60).assign(day=pd.date_range("2024-01-01", periods=60))


def create_plan(spec_path):
    return Plan(SpecDocument.from_file(Path(spec_path)))


@pytest.mark.parametrize(
    ("key", "keys"),
    [
        ("data.sheet", {"data": {"sheet": "May"}}),
        ("data.aggregate", {"data": {"aggregate": "sum"}}),
        ("data.positive", {"data": SERIES | {"positive": "yes"}}),
        ("split.validation", {"data": SERIES, "split": {"validation": 0.2}}),
        (
            "engine.pretrained",
            {
                "engine": {"kind": "edge", "pretrained": "a/b"},
                "data": {"monotone": {"a": "increasing"}},
            },
        ),
        ("engine.population", {"engine": {"kind": "edge", "graph": GRAPH, "population": 9}}),
        ("engine.pi_share", {"engine": {"kind": "tree", "pi_share": 0.1}}),
        ("engine.max_weights", {"engine": {"kind": "tree", "preset": "paper", "max_weights": 5}}),
        ("engine.parents", {"sweep": {"engine.parents": [0.2, 0.5]}}),
    ],
)
def test_unused_key_is_an_error(key, keys):
    result = run_cli("run", write_spec(create_frame(), **keys), status=2)
    assert result.code == "unused_key" and key in result.err


def test_level_is_an_error_for_classes():
    assert (
        run_cli("run", write_spec(make_classification_frame(), level=0.8), status=2).code
        == "unused_key"
    )


def test_python_arguments_are_checked():
    frame = create_frame()
    for fit in (
        lambda: NeuralTreeRegressor(options={"pi_share": 0.1}).fit(frame[["a"]], frame.y),
        lambda: EDGERegressor(positive=1).fit(frame[["a"]], frame.y),
        lambda: Forecaster("y", "day", aggregate="sum").fit(frame),
    ):
        with pytest.raises(InputError) as excinfo:
            fit()
        assert excinfo.value.code == "unused_key"


def test_sweep_accepts_a_key_that_one_run_uses():
    engine = {"kind": "tree", "pi_share": 0.1}
    spec = write_spec(
        make_regression_frame(60), engine=engine, sweep={"engine.preset": ["auto", "paper"]}
    )
    specs = [point.experiment.spec for point in create_plan(spec).points]
    assert [each.engine.pi_share for each in specs] == [0.5, 0.1]


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tests/stored").rglob("spec.yaml")), ids=lambda path: path.parent.name
)
def test_stored_spec_with_all_defaults_is_accepted(path):
    plan = Plan(SpecDocument.from_file(path), allow=["sklearn", "lightgbm"])
    assert (
        plan.first_experiment.spec.engine.kind == yaml.safe_load(path.read_text())["engine"]["kind"]
    )


def test_override_of_a_stored_spec_is_checked():
    spec = ROOT / "tests/stored/formula/spec.yaml"
    assert run_cli("run", spec, "--set", "engine.pi_share=0.1", status=2).code == "unused_key"


def test_reservoir_accepts_bare_names():
    spec = write_spec(
        make_regression_frame(60), engine={"kind": "edge", "reservoir": ["linear", "knn"]}
    )
    reservoir = create_plan(spec).first_experiment.spec.engine.reservoir
    assert [entry.model for entry in reservoir] == ["linear", "knn"]


def test_steps_are_limited_to_100_000():
    values = {"data": {"target": "y", "steps": np.int64(100_000)}, "engine": {"kind": "edge"}}
    assert SpecDocument.from_mapping(values).validate_spec().data.steps == 100_000
    values["data"]["steps"] += 1
    with pytest.raises(InputError, match="data.steps"):
        SpecDocument.from_mapping(values).validate_spec()
