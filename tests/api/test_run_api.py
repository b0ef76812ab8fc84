from pathlib import Path

import pandas as pd
import pytest
from conftest import QUICK_ENGINES, both_engines, make_regression_frame, run_spec, write_spec

import evorun
from evorun.errors import DataNotice, InputError


@both_engines
def test_frame_input_matches_file_input(kind):
    frame = make_regression_frame().assign(colour=["red", "blue"] * 100)
    run_spec(frame, kind, level=0.8)
    spec = {"data": {"target": "y"}, "engine": QUICK_ENGINES[kind], "level": 0.8}
    result = evorun.run(spec, data=frame.set_axis(range(500, 700)), out="python")
    pd.testing.assert_frame_equal(result.metrics, pd.read_csv("run/metrics.csv"))
    pd.testing.assert_frame_equal(result.predictions, pd.read_csv("run/predictions.csv"))
    assert result.model.predict(frame) == pytest.approx(evorun.load("run").predict(frame))
    assert "rmse" in result._repr_html_() and "<script" not in result._repr_html_()


def test_sweep_warns_of_failed_expectation():
    keys = {"sweep": {"engine.max_nodes": [3, 9]}, "expect": {"r2": {"min": 2}}}
    spec = write_spec(make_regression_frame(), **keys)
    with pytest.warns(DataNotice, match="r2"):
        runs = evorun.run(spec, out="sweep")
    assert [result.path.name for result in runs] == ["001", "002"]
    assert Path("sweep/sweep.md").exists()


@pytest.mark.parametrize(("key", "code"), [("targte", "unknown_key"), ("target", "unknown_column")])
def test_invalid_spec_writes_nothing(key, code):
    with pytest.raises(InputError) as excinfo:
        evorun.run({"data": {key: "z"}, "engine": {"kind": "tree"}}, make_regression_frame(), "out")
    assert excinfo.value.code == code and not Path("out").exists()
