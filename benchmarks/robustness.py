"""Run both engines with defaults on many unselected data sets, and count the failures.

Usage: python robustness.py [PACKAGE/NAME ...]. The whole sweep takes about 20 minutes on two
cores. It exits with status 1 if a run crashes or predicts out of range without a notice.
"""

import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path

import lightgbm
import numpy as np
import pages
import pandas as pd
from robustness_data import iter_series, iter_tables
from sklearn import dummy, ensemble, linear_model
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from suites import compute_class_scores, compute_mse, read_scores, store_scores

import evorun
from evorun.errors import DataNotice, InputError
from evorun.report.text_tables import format_markdown_table

TOOL = "evorun_robustness"
TABLE_COUNT, SERIES_COUNT = 150, 30
BUDGET_SECONDS = 3
LOSS_FACTOR, LOSS_MARGIN = 1.25, 0.01
MAX_STEPS, MAX_ORIGINS = 12, 8
FAILURES = ("crash", "refusal", "out_of_range", "high_loss")


def train_model(dataset, train, engine, **data_keys):
    """Return the saved model of a run on `train`, which is read from a CSV file."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "train.csv")
        train.to_csv(path, index=False)
        spec = {
            "data": {"path": str(path), "target": dataset.target} | data_keys,
            "engine": {"kind": engine},
            "budget": {"seconds": BUDGET_SECONDS},
        }
        return evorun.run(spec, out=Path(directory, "run")).model


def is_out_of_range(predictions, targets):
    """Return a mask of the predictions further from `targets` than their range is wide."""
    low, high = np.nanmin(targets), np.nanmax(targets)
    return ~((predictions >= 2 * low - high) & (predictions <= 2 * high - low))


def is_predicted_with_notice(model, row):
    with warnings.catch_warnings(record=True, action="always", category=DataNotice) as notices:
        model.predict(row)
    return bool(notices)


def build_references(engine, is_classification):
    """Return the constant predictor, then the reference models for `engine`."""
    if is_classification:
        models = [
            dummy.DummyClassifier(),
            linear_model.LogisticRegression(max_iter=500),
            ensemble.ExtraTreesClassifier(random_state=0),
            lightgbm.LGBMClassifier(verbose=-1),
        ]
    else:
        models = [
            dummy.DummyRegressor(),
            linear_model.RidgeCV(np.logspace(-3, 3, 7)),
            ensemble.ExtraTreesRegressor(random_state=0),
            lightgbm.LGBMRegressor(verbose=-1),
        ]
    return models if engine == "edge" else models[:2]


def encode_features(train, test):
    """Return dense matrices: numbers imputed and standardized, other columns one-hot."""
    encoder = make_column_transformer(
        (
            make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore", max_categories=50),
        sparse_threshold=0,
    )
    text_types = dict.fromkeys(train.select_dtypes(exclude="number"), str)
    return encoder.fit_transform(train.astype(text_types)), encoder.transform(
        test.astype(text_types)
    )


def measure_table(dataset, engine):
    """Return (loss, constant loss, reference loss, out-of-range count) on a held-out fifth."""
    is_test = np.random.default_rng(0).permutation(len(dataset.frame)) % 5 == 0
    train, test = dataset.frame[~is_test], dataset.frame[is_test]
    model = train_model(dataset, train, engine)
    y_train, y_test = train.pop(dataset.target), test.pop(dataset.target)
    if model.labels:
        y_train, y_test = (encode_labels(y, model.labels) for y in (y_train, y_test))
        train, y_train = train[y_train >= 0], y_train[y_train >= 0]
        test, y_test = test[y_test >= 0], y_test[y_test >= 0]

    def compute_loss(estimator, features):
        if model.labels:
            return compute_class_scores(y_test, predict_all_classes(estimator, features))[
                "log_loss"
            ]
        return compute_mse(y_test, estimator.predict(features))

    def predict_all_classes(estimator, features):
        if estimator is model:
            return model.predict_proba(features)
        probabilities = np.zeros((len(features), len(model.labels)))
        probabilities[:, estimator.classes_] = estimator.predict_proba(features)
        return probabilities

    x_train, x_test = encode_features(train, test)
    constant_loss, *reference_losses = (
        compute_loss(reference.fit(x_train, y_train), x_test)
        for reference in build_references(engine, bool(model.labels))
    )
    indices = [] if model.labels else np.flatnonzero(is_out_of_range(model.predict(test), y_train))
    silent_count = sum(not is_predicted_with_notice(model, test.iloc[[i]]) for i in indices)
    return compute_loss(model, test), constant_loss, min(reference_losses), silent_count


def encode_labels(values, labels):
    """Return each value's index in `labels`, or -1."""
    is_number = pd.api.types.is_numeric_dtype(values) and values.dtype != bool
    normalize = float if is_number else lambda label: str(label).strip().casefold()
    indices = {normalize(label): index for index, label in enumerate(labels)}
    return np.array([indices.get(normalize(value), -1) for value in values])


def measure_series(dataset, engine):
    """As `measure_table`, with the mean absolute error from origins in the last fifth."""
    frame, target = dataset.frame, dataset.target
    time_indices, times = pd.factorize(frame[dataset.time], sort=True)
    keys = frame[dataset.series].astype(str) if dataset.series else pd.Series("", frame.index)
    values = pd.DataFrame({"index": time_indices, "key": keys, "y": frame[target]}).pivot(
        index="index", columns="key", values="y"
    )
    train_length = len(times) * 4 // 5
    steps = min(MAX_STEPS, (len(times) - train_length) // 2)
    model = train_model(
        dataset,
        frame[time_indices < train_length],
        engine,
        time=dataset.time,
        series=dataset.series,
        steps=steps,
    )
    errors, out_of_range_count = [], 0
    for origin in np.unique(np.linspace(train_length, len(times) - steps, MAX_ORIGINS, dtype=int)):
        forecast = model.forecast(steps, history=frame[time_indices < origin])
        forecast_keys = forecast.series.astype(str) if dataset.series else [""] * len(forecast)
        for key, predictions in forecast.prediction.groupby(np.asarray(forecast_keys)):
            past = values[key].iloc[:origin].ffill().to_numpy()
            candidates = [
                predictions.to_numpy(),
                np.full(steps, np.nanmedian(past[:train_length])),
                np.full(steps, past[-1]),
                np.resize(past[-dataset.season_length :], steps),
            ]
            errors.append(np.abs(candidates - values[key].to_numpy()[origin : origin + steps]))
            out_of_range_count += is_out_of_range(candidates[0], values.iloc[:origin]).sum()
    loss, constant_loss, *naive_losses = np.nanmean(errors, axis=(0, 2))
    return loss, constant_loss, min(naive_losses), out_of_range_count


def measure_run(dataset, engine):
    """Return a run's record: `outcome` is "pass" or one of FAILURES."""
    record = {"task": "series" if dataset.time else "table"}
    start_time = time.perf_counter()
    try:
        measure = measure_series if dataset.time else measure_table
        loss, constant_loss, reference_loss, out_of_range_count = measure(dataset, engine)
    except InputError as error:
        record |= {"outcome": "refusal", "code": error.code}
        print(error, file=sys.stderr)
    except Exception:
        record["outcome"] = "crash"
        traceback.print_exc()
    else:
        is_accurate = loss <= LOSS_FACTOR * reference_loss + LOSS_MARGIN * constant_loss
        outcome = "pass" if is_accurate else "high_loss"
        record |= {
            "outcome": "out_of_range" if out_of_range_count else outcome,
            "loss": round(float(loss / constant_loss), 4),
            "reference": round(float(reference_loss / constant_loss), 4),
        }
    return record | {"seconds": round(time.perf_counter() - start_time, 1)}


def build_sections():
    outcomes = {}
    for key, record in read_scores(TOOL).items():
        counts = outcomes.setdefault((record["task"], key.rpartition("/")[2]), Counter())
        counts[record["outcome"]] += 1
    rows = [["task", "engine", "runs", *(name.replace("_", " ") for name in FAILURES), "failed"]]
    for labels, counts in outcomes.items():
        cells = [counts.total(), *(counts[name] for name in FAILURES)]
        rows.append([*labels, *map(str, cells), f"{1 - counts['pass'] / counts.total():.1%}"])
    return {"robustness": format_markdown_table(rows, 2)}


def main(names):
    warnings.simplefilter("ignore")
    outcomes = Counter()
    for dataset in [*islice(iter_tables(), TABLE_COUNT), *islice(iter_series(), SERIES_COUNT)]:
        for engine in ("edge", "tree") if dataset.name in names or not names else ():
            record = measure_run(dataset, engine)
            key = f"{dataset.name}/{record['task']}/{engine}"
            store_scores(TOOL, evorun.__version__, key, record)
            outcomes[record["outcome"]] += 1
            print(key, record, flush=True)
    pages.rewrite_sections("docs/benchmarks.md", build_sections())
    return 1 if outcomes["crash"] or outcomes["out_of_range"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
