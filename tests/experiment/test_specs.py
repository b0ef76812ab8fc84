import json
from pathlib import Path

import pandas as pd
import pytest
from conftest import (
    ROOT,
    both_engines,
    expect_error,
    make_classification_frame,
    make_regression_frame,
    run_cli,
    run_spec,
)

from evorun.experiment.spec_document import SpecDocument

HEAD = "data: {path: data.csv, target: y}\n"
BOMB = "a: &a [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 10)}]\n"
    for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize("target", ["NO", "2024", "007", "1.10", "true"])
def test_target_scalar_keeps_its_spelling(target):
    Path("a.yaml").write_text(
        f"data: {{path: d.csv, target: {target}}}\nengine: {{kind: tree, size_penalty: 1e-3}}"
    )
    Path("b.yaml").write_text(HEAD + "engine: {kind: tree}")
    overridden = SpecDocument.from_file(
        Path("b.yaml"), [f"data.target={target}", "engine.size_penalty=1e-3"]
    )
    for spec in (
        SpecDocument.from_file(Path("a.yaml")).validate_spec(),
        overridden.validate_spec(),
    ):
        assert spec.data.target == target and spec.engine.size_penalty == 0.001


SPACE = "engine:\n  kind: edge\n  reservoir:\n    - model: decision_tree\n      space:\n        "
RESERVOIR = "engine: {{kind: edge, reservoir: [{}]}}".format
TREE = "engine: {kind: tree}\n"
LARGE_SWEEP = f"sweep: {{seed: {list(range(40))}, repeats: {list(range(1, 40))}}}"
# The spec's text, the error code (None for any), and what the message must contain.
INVALID_SPECS = [
    ("engine:\n  kind: edge\n  generatons: 5", "unknown_key", ["s.yaml:4", "'generations'"]),
    (TREE + "seed: 1\nseed: 2", "invalid_yaml", ["s.yaml:4", "'seed'"]),
    ("engine: {kind: egde}", "invalid_spec", ["s.yaml:2", "'edge'"]),
    (TREE + "lags: 3", "unknown_key", ["s.yaml:3", "'lags'", "`data`"]),
    (TREE + "repeats: 0", "invalid_spec", ["s.yaml:3", "repeats"]),
    (TREE + "metric: rmse", None, ["s.yaml:3", "'rmse'"]),
    (TREE + "expect: {rmse: {max: 1}}", "unknown_score", ["s.yaml:3", "'rmse'"]),
    (SPACE + "max_dept: [2]", None, ["s.yaml:7", "'max_dept'", "'max_depth'"]),
    (RESERVOIR("{model: svm, space: {C: [-1]}}"), None, ["s.yaml:2", "svm", "-1"]),
    (RESERVOIR("random_forrest"), None, ["'random_forest'"]),
    (RESERVOIR("faulty_estimators.Dies"), "module_not_allowed", ["faulty_estimators"]),
    ("engine: {kind: edge, graph: {nodes: {a: knn, b: svm}}}", "invalid_spec", ["s.yaml:2"]),
    ("engine: !!python/object/apply:os.getpid []", None, ["s.yaml:2"]),
    ("engine: [", "invalid_yaml", []),
    ("x: " + "[" * 40 + "]" * 40, "invalid_yaml", ["32"]),
    (BOMB, "invalid_yaml", ["500,000"]),
    ("#" * 2_000_001, "limit_exceeded", []),
    (TREE + LARGE_SWEEP, "limit_exceeded", ["1,560"]),
]


@pytest.mark.parametrize(("text", "code", "fragments"), INVALID_SPECS, ids=range(18))
def test_invalid_spec_is_rejected_before_training(text, code, fragments):
    make_classification_frame().to_csv("data.csv", index=False)
    Path("s.yaml").write_text(HEAD + text)
    result = run_cli("run", "s.yaml", "--out", "run", status=2)
    assert result.code and code in (None, result.code)
    assert [fragment for fragment in fragments if fragment not in result.err] == []
    assert not Path("run").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.yaml")), ids=lambda path: path.stem)
def test_shipped_configs_are_valid(path):
    data = SpecDocument.from_file(path).validate_spec().data
    assert data.name or data.path.is_file()


def test_a_missed_expectation_is_exit_status_1():
    assert (
        "missed: r2" in run_spec(make_regression_frame(), expect={"r2": {"min": 1.5}}, status=1).err
    )
    run_spec(None, out="met", expect={"r2": {"min": 0.5}})


def test_the_json_schema_and_completion_come_from_the_same_models():
    assert "known_ahead" in json.loads(run_cli("schema").out)["$defs"]["DataSettings"]["properties"]
    assert "--install-completion" in run_cli("--help").out


@both_engines
def test_sweep_continues_after_an_invalid_point(kind):
    result = run_spec(
        make_regression_frame(), kind, sweep={"engine.max_nodes": [3, -1, 20]}, repeats=2, status=1
    )
    assert result.err.index("error: run 002") < result.err.index("Run 001")
    assert all(text in result.out for text in ("engine.max_nodes", "±", "Winner"))
    assert (
        run_cli("compare", "run").out == result.out == run_cli("compare", "run/001", "run/003").out
    )
    assert pd.read_csv("run/001/predictions.csv").groupby("repeat").size().tolist() == [40, 40]


def test_a_sweeps_runs_share_their_fits():
    run_spec(make_regression_frame(), "edge", sweep={"engine.population": [4, 6, 8]})
    shared = set(Path("cache").iterdir())
    run_spec(None, "edge", out="one", split={"selection": 0.15})
    assert shared and set(Path("cache").iterdir()) == shared


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["±", "½", "größe"])
def test_a_spec_is_decoded_as_its_data_is(name, encoding):
    Path("spec.yaml").write_bytes(f"data:\r\n  target: {name}\r\n".encode(encoding))
    assert SpecDocument.from_file(Path("spec.yaml")).values == {"data": {"target": name}}


def test_column_names_keep_their_zeros_and_dots():
    Path("a.yaml").write_text(HEAD + "engine: {kind: tree}")
    overrides = ["data.exposure=007", "data.monotone.Sepal.Length=increasing", "data.units.a.b=m"]
    data = SpecDocument.from_file(Path("a.yaml"), overrides).validate_spec().data
    assert (data.exposure, *data.monotone, *data.units) == ("007", "Sepal.Length", "a.b")


def test_blank_target_is_rejected_by_init():
    assert run_cli("init", "data.csv", "--target", " ", status=2).code == "invalid_argument"


def test_frequency_below_a_microsecond_is_rejected():
    document = SpecDocument.from_mapping({"data": {"resample": "ns"}, "engine": {"kind": "tree"}})
    with expect_error("invalid_spec", "ns"):
        document.validate_spec()
