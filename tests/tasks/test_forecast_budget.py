"""The refusal of a budget that cannot cover a forecast's backtest."""

import re

import numpy as np
import pandas as pd
import pytest
from conftest import run_cli, write_spec

from evorun import Forecaster
from evorun.errors import InputError
from evorun.experiment.spec_document import SpecDocument
from evorun.tasks.forecast_budget import check_forecast_budget

DATA = {"target": "y", "time": "t", "series": "shop", "steps": 14}


def make_panel(series_count):
    shops = np.repeat(np.arange(series_count), 60)
    return pd.DataFrame({"shop": shops, "t": np.tile(np.arange(60), series_count), "y": shops % 7})


def check_budget(seconds, cells):
    spec = SpecDocument.from_mapping({"data": DATA, "engine": {"kind": "edge"}}).validate_spec()
    check_forecast_budget(seconds, spec, spec.data, cells)


def test_refusal_gives_the_minimum_that_is_accepted():
    cells = make_panel(10_000)
    with pytest.raises(InputError) as excinfo:
        check_budget(3, cells)
    assert excinfo.value.code == "budget_too_small"
    minimum = int(re.search(r"minimum is (\d+)", str(excinfo.value))[1])
    check_budget(minimum, cells)
    with pytest.raises(InputError):
        check_budget(minimum - 1, cells)
    check_budget(0.1, make_panel(100))


def test_command_and_estimator_refuse_a_small_budget():
    cells = make_panel(2000)
    spec = write_spec(cells, data=DATA, engine={"kind": "edge"}, budget={"seconds": 3})
    assert run_cli("run", spec, status=2).code == "budget_too_small"
    with pytest.raises(InputError) as excinfo:
        Forecaster(**DATA, time_budget=3).fit(cells)
    assert excinfo.value.code == "budget_too_small"
