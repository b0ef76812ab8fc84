"""The benchmark suites and their splits. The peers' environments import this module too."""

import json
import os
import platform
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

BENCHMARKS_PATH = Path(__file__).parent
DATA_PATH = BENCHMARKS_PATH / ".work" / "data"
SCORES_PATH = BENCHMARKS_PATH / "scores"

# Defaults are tuned on the sets at even positions of each list and confirmed on the others.
SUITES = {
    "classic": "penbased optdigits texture chess australian pima marketing vowel banana anuran",
    "business": "credit_data mlc_churn lending_club attrition stackoverflow energy_binned",
    "numbers": "treasury wankara winequality_red winequality_white qsar_aquatic_toxicity "
    "puma32h baseball mortgage energy plastic",
    "mixed": "saratoga gss_wages loans deliveries nmes_visits insteval chem97 birds reviews",
    "tabarena": "houses coupon maternal_health heloc insurance",
    "small": "auto_mpg cpus ozone",
    "measurements": "concrete quakes body_weight college biomass athletes",  # none is tuned on
    "skewed": "diamonds ames cps_wages sacramento doctor_visits",
    "noisy": "sangamon raccoon_05482300 raccoon_05482500 raccoon_05484000 raccoon_05484500 "
    "sunspots",
    "seasonal": "co2 elnino macro_realgdp macro_cpi macro_unemp macro_realinv",
}
SUITES = {suite: names.split() for suite, names in SUITES.items()}
FORMULA_TABLES = SUITES["numbers"] + SUITES["small"] + SUITES["measurements"]
MIXED_CLASSES = ["birds", "reviews"]
TABARENA_CLASSES = ["coupon", "maternal_health", "heloc"]
CLASS_TABLES = SUITES["classic"] + SUITES["business"] + MIXED_CLASSES + TABARENA_CLASSES
NUMBER_TABLES = SUITES["numbers"] + [
    name for name in SUITES["mixed"] + SUITES["tabarena"] if name not in CLASS_TABLES
]
TUNING_TABLES = {name for suite in SUITES.values() for name in suite[::2]}
TUNING_TABLES -= set(SUITES["measurements"])
# Also tuned on:
TUNING_TABLES |= {
    "energy_binned",
    "plastic",
    "birds",
    "coupon",
    "mlc_churn",
    "deliveries",
    "puma32h",
}
FORMULA_TUNING_TABLES = {*SUITES["numbers"][::2], "wankara", "winequality_white", *SUITES["small"]}
LARGE_TABLES = (  # over 4,000 rows
    "penbased optdigits texture marketing banana anuran credit_data mlc_churn lending_club "
    "stackoverflow energy_binned birds reviews coupon heloc winequality_white puma32h energy "
    "gss_wages loans deliveries nmes_visits insteval chem97 houses"
).split()
SPARSE_TABLES = ["gss_wages", "loans", "insteval", "chem97", "birds", "reviews"]  # levels or text
STACKED_TABLES = ["saratoga", "loans", "deliveries", "winequality_white", "mlc_churn", "anuran"]
TEXT_COLUMNS = {"birds": "remarks", "reviews": "review"}


def load_table(name):
    return pd.read_parquet(DATA_PATH / f"{name}.parquet")


def split_table(name, seed=0):
    """Return x_train, y_train, x_test, y_test. A fifth is held out, stratified for classes."""
    frame = load_table(name)
    frame = frame.iloc[np.random.RandomState(seed).permutation(len(frame))].reset_index(drop=True)
    y = frame.pop("target")
    if name not in CLASS_TABLES:
        test = np.arange(len(y)) % 5 == 4
    else:
        y = pd.Series(np.unique(y, return_inverse=True)[1])
        test = (y.groupby(y).cumcount() % 5 == 4).to_numpy()
    return frame[~test], y[~test], frame[test], y[test]


def compute_class_scores(y, probabilities):
    """Log loss and error rate, by one formula for every tool."""
    y, probabilities = np.asarray(y), np.asarray(probabilities, float)
    true_probabilities = np.clip(
        probabilities[np.arange(len(y)), y] / probabilities.sum(1), 1e-15, 1
    )
    return {
        "log_loss": float(-np.log(true_probabilities).mean()),
        "error": float((probabilities.argmax(1) != y).mean()),
    }


def compute_mse(y, prediction):
    return float(np.mean((np.asarray(y, float) - np.asarray(prediction, float)) ** 2))


def score_model(model, name, x_test, y_test):
    if name in NUMBER_TABLES:
        return {"mse": compute_mse(y_test, model.predict(x_test))}
    return compute_class_scores(y_test, model.predict_proba(x_test))


def describe_hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    return f"{os.cpu_count()} cores, {names[0] if names else platform.processor()}"


def read_score_file(tool):
    path = SCORES_PATH / f"{tool}.json"
    return json.loads(path.read_text()) if path.exists() else {"scores": {}}


def read_scores(tool):
    return read_score_file(tool)["scores"]


def read_origins(tool):
    """Return each key's [version, hardware]: its entry in `earlier`, or else the header's."""
    stored = read_score_file(tool)
    earlier = {key: origin for *origin, keys in stored.get("earlier", []) for key in keys}
    return {
        key: earlier.get(key, [stored["version"], stored["hardware"]]) for key in stored["scores"]
    }


def store_scores(tool, version, key, scores):
    SCORES_PATH.mkdir(exist_ok=True)
    header = {"version": version, "hardware": describe_hardware()}
    earlier = defaultdict(list)
    for other_key, origin in read_origins(tool).items():
        if other_key != key and origin != [version, header["hardware"]]:
            earlier[*origin].append(other_key)
    if earlier:
        header["earlier"] = [[*origin, keys] for origin, keys in earlier.items()]
    rows = [
        f"  {json.dumps(k)}: {json.dumps(v)}"
        for k, v in (read_scores(tool) | {key: scores}).items()
    ]
    (SCORES_PATH / f"{tool}.json").write_text(
        json.dumps(header)[:-1] + ', "scores": {\n' + ",\n".join(rows) + "\n}}\n"
    )
