import numpy as np
import pandas as pd
import pytest
from conftest import expect_error
from sklearn.datasets import load_digits, load_wine, make_blobs

from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.target_column import TargetColumn, describe_outliers, infer_target


def parse_target(cells, task=None, name="y", decimal=None, **options):
    notes = []
    target, _, values = infer_target(pd.Series(cells, name=name), task, decimal, notes, **options)
    return target.classes, values, " ".join(notes)


@pytest.mark.parametrize("seed", range(5))
def test_counts_and_ratings_are_numbers(seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(500, 3)))
    counts = np.minimum(rng.poisson(np.exp(x[0] * 0.7 - 0.3)), 9)
    inflated = rng.binomial(9, 0.4, 500) * (rng.random(500) < 0.4)
    stars = rng.choice([1, 2, 3, 4, 5], 500, p=[0.1, 0.05, 0.1, 0.25, 0.5])
    even = pd.qcut(x[0] + x[1], 10, labels=False)
    for values, features in ((counts, None), (counts, x), (inflated, x), (stars, x), (even, x)):
        classes, _, notes = parse_target(values, features=features)
        assert not classes and "task: classification" in notes


def test_class_codes_are_classes():
    sets = [load(return_X_y=True) for load in (load_digits, load_wine)]
    sets.append(make_blobs([400, 200, 90, 40, 20, 10], 8, random_state=0))
    for x, y in sets:
        classes, _, notes = parse_target(y, features=pd.DataFrame(x))
        assert classes == [str(code) for code in np.unique(y)] and "task: regression" in notes
    assert parse_target(np.repeat(range(8), [67, 348, 54, 31, 47, 112, 27, 11]))[0]


def test_column_name_decides_counts_or_classes():
    assert not parse_target([0, 1, 2] * 20, name="numClaims")[0]
    assert parse_target(np.repeat(range(5), [80, 40, 20, 10, 5]), name="fault_type")[0]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["NA", "None"], ["NA", "None"]),
        (["NA", "EU", "APAC", ""], ["APAC", "EU", "NA"]),
        (["yes", "no", "NA"], ["no", "yes"]),
        (["1", "1.0", "1", "10", "2"], ["1", "2", "10"]),
        (["0", "1", "-1"], ["-1", "0", "1"]),
        (["+", "++", "0"], ["+", "++", "0"]),
        (["1", "2", "3+"], ["1", "2", "3+"]),
        (["1", "2", "99"], ["1", "2", "99"]),
        (["9007199254740992", "9007199254740993"], ["9007199254740992", "9007199254740993"]),
        (pd.array([2**62, 2**62 + 1, None], "Int64"), [str(2**62), str(2**62 + 1)]),
    ],
)
def test_classes_keep_their_names(cells, classes):
    assert parse_target(pd.Series(cells).repeat(20).reset_index(drop=True))[0] == classes


@pytest.mark.parametrize("outliers", [[99.99] * 15, [9999, 9999], [2_500_000], [-999]])
def test_target_outliers_are_kept_and_named(outliers):
    numbers = [*np.linspace(5, 20, 300), *outliers]
    values = parse_target(numbers)[1]
    assert values.tolist() == numbers
    assert "row 301" in describe_outliers(values)[0]
    assert not describe_outliers(values[:300])


@pytest.mark.parametrize(
    ("inliers", "code"),
    [
        (np.linspace(0, 5e4, 60), -99),
        (np.linspace(-9, 30, 60), -999.9),
        ([0, 1] * 30, -999),
        (np.linspace(2000, 7000, 60), -1),
        (range(20, 90), -9),
    ],
)
def test_repeated_negative_code_requires_data_missing(inliers, code):
    numbers = [*inliers, code, code]
    with expect_error("ambiguous_missing_code", "data.missing"):
        parse_target(numbers)
    assert parse_target(numbers, missing=[code])[1].isna().sum() == 2
    assert parse_target(numbers, missing=[])[1].notna().all()


@pytest.mark.parametrize("placeholder", ["***", "..."])
@pytest.mark.parametrize("numbers", [np.linspace(0, 9, 40).round(2), [0, 1] * 20])
@pytest.mark.parametrize("count", [1, 30])
def test_placeholder_in_target_names_data_missing(placeholder, numbers, count):
    cells = [*map(str, numbers), *[placeholder] * count]
    with expect_error("invalid_target_value", "data.missing"):
        parse_target(cells)
    assert parse_target(cells, missing=[placeholder])[1].isna().sum() == count


def test_codes_guessed_by_an_old_model_do_not_blank_labels():
    labels = pd.Series(["12.5", "99.99"])
    target = TargetColumn("y", format=ColumnFormat("number", missing=(99.99,)))
    assert target.parse_labels(labels, Diagnostics()).tolist() == [12.5, 99.99]
    declared = infer_target(pd.Series(np.arange(20.5)), None, None, [], missing=[99.99])[0]
    assert np.isnan(declared.parse_labels(labels, Diagnostics())).tolist() == [False, True]


@pytest.mark.parametrize("labels", [["True", "False"], ["1", "0"], [True, False], [1.0, 0.0]])
@pytest.mark.parametrize("trained", [["False", "True"], ["0", "1"], [False, True]])
def test_boolean_labels_match_in_every_spelling(trained, labels):
    target = infer_target(pd.Series(trained * 10), None, None, [])[0]
    assert target.parse_labels(pd.Series(labels), Diagnostics()).tolist() == [1, 0]


@pytest.mark.parametrize(
    "cells", [["1:23:45", "0:00:30"], pd.to_timedelta([5025, 30], "s")], ids=["text", "timedelta"]
)
def test_duration_target_is_read_as_seconds(cells):
    classes, values, _ = parse_target(list(cells) * 10)
    assert not classes and values[:2].tolist() == [5025, 30]


def test_target_numbers_are_parsed_like_features():
    assert parse_target(["950", "1.2k", "15k"])[1].tolist() == [950, 1200, 15000]
    assert parse_target([1.074, "2,5", "3.000"], decimal=",")[1].tolist() == [1.074, 2.5, 3000]
    with expect_error("invalid_target_value", "row 2: '3 lb'"):
        parse_target(["1 kg", "3 lb", "2 kg", "4 kg"], "regression")
