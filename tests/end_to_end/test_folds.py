"""`split.folds`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from conftest import (
    both_engines,
    make_regression_frame,
    read_metadata,
    read_scores,
    run_cli,
    run_spec,
    write_spec,
)

from evorun.errors import InputError
from evorun.experiment.spec_document import SpecDocument
from evorun.runtime.search_context import SearchContext
from evorun.tasks.table_loader import read_table
from evorun.tasks.task_factory import create_task

FRAME = make_regression_frame(120)


def load_task(frame, kind="tree", data=None, **keys):
    values = yaml.safe_load(Path(write_spec(frame, kind, data, **keys)).read_text())
    spec = SpecDocument.from_mapping(values, "spec").validate_spec()
    return create_task(spec, read_table(spec.data))


def test_repeat_tests_every_row_once():
    run_spec(FRAME, split={"folds": 3}, repeats=2)
    rows = pd.read_csv("run/predictions.csv")
    assert rows.groupby("repeat").row.agg(["size", "nunique"]).eq(120).all(axis=None)
    assert rows.groupby(["repeat", "fold"]).size().eq(40).all()
    errors = (rows.prediction - rows.actual).abs().groupby(rows.repeat).mean()
    assert read_scores().mae["tree"].tolist() == pytest.approx(errors.tolist())
    assert read_metadata()["refit"]["refit_row_count"] == 120


def test_folds_respect_groups_and_time():
    frame = FRAME.assign(shop=np.arange(120) // 6, day=np.arange(120))
    for fold in load_task(frame, data={"group": "shop"}, split={"folds": 4}).create_folds(0):
        assert not set(frame.shop[fold.partition.train]) & set(frame.shop[fold.partition.test])
    folds = load_task(frame, data={"time": "day"}, split={"folds": 4}).create_folds(0)
    assert np.concatenate([fold.partition.test for fold in folds]).tolist() == list(range(60, 120))
    for fold in folds:
        assert fold.partition.train.tolist() == list(range(fold.partition.test[0]))


def test_folds_exclude_selection_rows():
    folds = load_task(FRAME, split={"folds": 3, "selection": 30}).create_folds(0)
    used = {row for fold in folds for row in (*fold.partition.train, *fold.partition.test)}
    assert len(used) == 90 and not used & set(folds[0].partition.selection)


@both_engines
def test_resume_skips_finished_folds(kind):
    task, states, records = load_task(FRAME, kind, split={"folds": 3}), [], []
    expected = task.run(0, SearchContext(save_state=states.append, on_progress=records.append))
    state = next(state for state in states if len(state["folds"]) == 2)
    resumed_records = []
    resumed = task.run(0, SearchContext(state=state, on_progress=resumed_records.append))
    tables = (result.scores.tables["predictions.csv"] for result in (expected, resumed))
    pd.testing.assert_frame_equal(*tables)
    assert len(resumed_records) < len(records) / 2


@pytest.mark.slow
def test_budgeted_folds_replay_exactly():
    run_spec(FRAME, split={"folds": 2}, budget={"seconds": 0.6}, engine={"kind": "tree"})
    run_cli("run", "run/spec.yaml", "--out", "again")
    pd.testing.assert_frame_equal(read_scores("run"), read_scores("again"))


@pytest.mark.parametrize(("size", "row_count"), [("0.25", 30), ("40", 40)])
def test_split_size_accepts_strings(size, row_count):
    (fold,) = load_task(FRAME, split={"test": size}).create_folds(0)
    assert len(fold.partition.test) == row_count


@pytest.mark.parametrize(
    ("split", "code"),
    [
        ({"folds": 3, "test": 0.2}, "conflicting_split_keys"),
        ({"folds": 50}, "too_few_rows"),
        ({"test": 39}, "empty_split"),
        ({"test": "2024-01-31"}, "invalid_split_size"),
        ({"kind": "time"}, "missing_time"),
        ({"kind": "group"}, "missing_group"),
    ],
)
def test_invalid_split_is_rejected(split, code):
    with pytest.raises(InputError) as excinfo:
        load_task(FRAME[:40], split=split)
    assert excinfo.value.code == code
