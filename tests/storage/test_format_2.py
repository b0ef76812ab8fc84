"""The runs in tests/stored/format2 were written by evorun 0.2.0, as were their predictions."""

import re

import pandas as pd
import pytest
import yaml
from conftest import ROOT, parse_csv, run_cli

import evorun
from evorun.storage.model_io import save_model

STORED = ROOT / "tests" / "stored" / "format2"
RUN_NAMES = sorted(path.parent.name for path in STORED.glob("*/run.json"))
FORECAST_NAMES = sorted(path.parent.name for path in STORED.glob("*/expected_forecast.csv"))
TAG_COUNT = 23


def get_data_path(run_name):
    spec = yaml.safe_load((STORED / run_name / "spec.yaml").read_text())
    return (STORED / run_name / spec["data"]["path"]).resolve()


def assert_csv_equal(actual_text, expected_path):
    pd.testing.assert_frame_equal(parse_csv(actual_text), pd.read_csv(expected_path), rtol=1e-5)


def test_stored_models_cover_every_tag_of_format_2():
    documents = "".join(path.read_text() for path in STORED.glob("*/model/model.json"))
    assert len(set(re.findall(r'"\$type": ?"(\w+)"', documents))) == TAG_COUNT


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_predictions_are_unchanged_after_load_and_after_resave(run_name):
    save_model(evorun.load(STORED / run_name, allow=["sklearn"]), "resaved")
    for directory in (STORED / run_name, "resaved"):
        result = run_cli("predict", directory, get_data_path(run_name), "--allow-module", "sklearn")
        assert_csv_equal(result.out, STORED / run_name / "expected.csv")


@pytest.mark.parametrize("run_name", FORECAST_NAMES)
def test_forecasts_are_unchanged(run_name):
    steps = [] if run_name == "forecast" else ["--steps", 5]
    result = run_cli("forecast", STORED / run_name, *steps)
    assert_csv_equal(result.out, STORED / run_name / "expected_forecast.csv")


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_stored_run_can_be_compared_and_exported(run_name):
    assert run_name in run_cli("compare", STORED / run_name).out
    assert "digraph" in run_cli("export", STORED / run_name, "--to", "dot").out
