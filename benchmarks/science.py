"""Measure formulas on small real samples, on NIST's templates, and on the laws of `srsd.csv`.

    python benchmarks/science.py small|simulated|templates|srsd|srsd_units [NAME ...]

The environment variable TOOL names the score file, for a run with another version of evorun.
"""

import os
import re
import sys
import time
import warnings
from statistics import mean, median

import laws
import numpy as np
import pandas as pd
from science_data import list_nist_names, list_science_names, list_simulated_names, load_science_set
from suites import read_scores, store_scores

import evorun
from evorun.errors import InputError

SECONDS = 2.5
MAX_RMSE_RATIO = 1.25  # to the accepted law's, for a formula that is as good
EXTRAPOLATION_FACTOR = 1.5  # on the largest input
MAX_LAW_DISTANCE = 1e-4  # from the formula to the nearest curve of the accepted form, in stds
# A printed number, but no digit of a name and no exponent in halves.
CONSTANT = re.compile(r"\^\d+(?:\.5)?(?![\d.])|(?<![\w.])(\d[\d.]*(?:e[-+]?\d+)?)")


def fit_formula(x, y, seed=0, **arguments):
    arguments = {"time_budget": SECONDS, "n_jobs": 2} | arguments
    start_time = time.perf_counter()
    model = evorun.NeuralTreeRegressor(random_state=seed, **arguments).fit(x, y)
    formula = model.formula().partition(" = ")[2]
    return model, {"seconds": round(time.perf_counter() - start_time, 2), "formula": formula}


def count_printed_constants(formula):
    unclipped = re.sub(r"^clip\((.*), \S+, \S+\)$", r"\1", formula)
    return sum(number not in ("", "1") for number in CONSTANT.findall(unclipped))


def measure_small_set(name, **arguments):
    data = load_science_set(name)
    model, scores = fit_formula(data.x, data.y, **arguments)
    predictions = model.predict(data.x), data.evaluate_law(data.x)
    rmse, law_rmse = (np.sqrt(np.mean((data.y - values) ** 2)) for values in predictions)
    extra_count = count_printed_constants(scores["formula"]) - len(data.values)
    far = data.x.max().to_frame().T * EXTRAPOLATION_FACTOR
    far_error = abs(model.predict(far)[0] - data.evaluate_law(far)[0])
    lower, upper = model.predict_interval(far)[0]
    grid = pd.concat([data.x, far])
    curve = model.predict(grid)
    distance = np.std(data.evaluate_law(grid, data.fit_law(grid, curve)) - curve) / data.y.std()
    is_law = bool(distance < MAX_LAW_DISTANCE and extra_count == 0)
    return {
        "is_law": is_law,
        "is_as_good": is_law or bool(rmse <= MAX_RMSE_RATIO * law_rmse and extra_count <= 1),
        "is_covered": bool(lower <= data.evaluate_law(far)[0] <= upper),
        "rmse_ratio": round(rmse / law_rmse, 3),
        "extra_constants": extra_count,
        "extrapolation_error": float(f"{far_error / data.y.std():.3g}"),
    } | scores


def measure_simulated_set(name):
    """The listed curves decide nearly all of these, so the search is short, and needs no clock."""
    scores = measure_small_set(name, generations=2, time_budget=None, n_jobs=1)
    del scores["seconds"]
    return scores


def measure_template(name, **arguments):
    """Return the matching digits of the worst constant, in the best order of like terms."""
    data = load_science_set(name)
    model, scores = fit_formula(data.x, data.y, template=data.law, **arguments)
    fitted = model.get_parameters().to_numpy()[:, :2].astype(float)
    digits = []
    for certified in zip(data.values, data.deviations, strict=True):
        errors = np.abs(fitted / certified - 1)
        digits.append(-np.log10(errors[errors[:, 0].argmin()] + 1e-11))
    value_digits, error_digits = np.min(digits, 0).round(1).tolist()
    is_certified = value_digits >= 4 and error_digits >= 2
    return {"is_certified": is_certified, "digits": [value_digits, error_digits]} | scores


def measure_srsd_law(name, **arguments):
    x, y, x_test, y_test = laws.generate_srsd_case(name)
    try:
        model, scores = fit_formula(x, y.rename("v0"), **arguments)
    except InputError as error:  # one law's target exceeds the largest magnitude that is read
        return {"is_recovered": False, "error": 1.0, "seconds": 0.0, "formula": error.code}
    error = laws.compute_relative_error(y_test, model.predict(x_test))
    return {"is_recovered": error < laws.MAX_RELATIVE_ERROR, "error": error} | scores


def measure_srsd_law_with_units(name, **arguments):
    return measure_srsd_law(name, units=laws.get_srsd_units(name), **arguments)


def summarize_scores(tool):
    """Return each measure's mean, or its median if it is not a flag, by half of the list."""
    rows = list(read_scores(tool).values())
    parts = {"tuning": rows[::2], "confirmation": rows[1::2], "all": rows}
    return {
        label: {
            key: (mean if key.startswith("is_") else median)(row[key] for row in part)
            for key in rows[0]
            if key.startswith(("is_", "extrapolation", "seconds"))
        }
        for label, part in parts.items()
        if part
    }


SUITES = {
    "small": (measure_small_set, list_science_names),
    "simulated": (measure_simulated_set, list_simulated_names),
    "templates": (measure_template, list_nist_names),
    "srsd": (measure_srsd_law, laws.load_srsd),
    "srsd_units": (measure_srsd_law_with_units, laws.load_srsd),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    suite, *chosen = sys.argv[1:]
    measure, list_names = SUITES[suite]
    tool = f"{os.environ.get('TOOL', 'evorun')}_{suite}"
    measure_small_set("cars", generations=1, time_budget=None)  # loads the kernels
    for name in chosen or list_names():
        store_scores(tool, evorun.__version__, f"{name}/0", scores := measure(name))
        print(name, *scores.values(), flush=True)
    print(summarize_scores(tool))
