from dataclasses import replace
from html import escape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    ALL_OPERATOR_ENGINES,
    both_engines,
    make_regression_frame,
    read_metadata,
    run_spec,
)

from evorun import NeuralTreeRegressor
from evorun.report.model_sections import (
    SELECTION_NOTE,
    build_terminal_front,
    plot_front,
)
from evorun.report.search_section import build_search_section
from evorun.storage.run_directory import RunDirectory


def test_dominated_choice_has_selection_note():
    frame = make_regression_frame(300)
    model = NeuralTreeRegressor(generations=3, n_jobs=1, random_state=0)
    formulas = model.fit(frame[["a", "b"]], frame.y).model_.get_formulas()
    front = formulas.predictor.fronts[0]
    for smallest_error, is_dominated in ((0.0, True), (1e9, False)):
        front[0] = replace(front[0], error=smallest_error)
        assert (SELECTION_NOTE in build_terminal_front(formulas)) is is_dominated
        assert (SELECTION_NOTE in plot_front(formulas)[0].caption) is is_dominated


HTML_COLUMN_NAME = "<b>a</b>"


@both_engines
@pytest.mark.parametrize("preset", ["auto", "paper"])
def test_lineage_changes_and_gains_match_history(kind, preset):
    engine = ALL_OPERATOR_ENGINES[kind] | {"preset": preset, "generations": 3, "population": 20}
    run_spec(make_regression_frame().rename(columns={"a": HTML_COLUMN_NAME}), engine=engine)
    lineage, history = read_metadata()["lineage"], pd.read_csv("run/history.csv")
    changes = pd.DataFrame(lineage["changes"])
    evolved = changes[changes.operator != "final pruning"].groupby("generation").fitness.last()
    assert list(evolved.reindex(history.generation).ffill()) == pytest.approx(history.best_fitness)
    total_gain = sum(credit["gain"] for credit in lineage["operators"].values())
    assert total_gain == pytest.approx(changes.fitness[0] - changes.fitness.min())

    directory = RunDirectory(Path("run"))
    operators = build_search_section(directory, directory.read_metadata())["operators"]
    total_percent = sum(float(row[-1].rstrip("%")) for row in operators[1:])
    assert total_percent == pytest.approx(100 if total_gain else 0, abs=0.5)
    page = Path("run/report.html").read_text()
    assert HTML_COLUMN_NAME not in page
    assert escape(changes.best.iloc[-1], quote=False).replace('"', "&#34;") in page
    if (kind, preset) == ("edge", "auto"):
        assert changes.operator[0] == "opening model"
        assert sum(lineage["trust"].values()) == pytest.approx(1)


@both_engines
def test_forecast_records_lineage(kind):
    steps = np.arange(120)
    series = pd.DataFrame({"y": 10 + np.sin(steps) + make_regression_frame(120).a / 5})
    reservoir = {"reservoir": ["seasonal_naive", "smoothing"]} if kind == "edge" else {}
    run_spec(series, data={"steps": 2}, engine={"kind": kind, "generations": 2} | reservoir)
    changes = read_metadata()["lineage"]["changes"]
    assert changes[0]["generation"] == 0
    assert escape(changes[-1]["best"]) in Path("run/report.html").read_text()
