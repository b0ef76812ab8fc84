"""Fit the rates of the cost formulas to times measured on this computer.

    python benchmarks/fit_costs.py [FAMILY ... | preparation] [--trials 40]

Each trial draws a table's shape and a family's settings, and times one fit and one prediction on
one core. The rates are the non-negative least squares of the relative error. It prints them beside
those in the source, and changes nothing: new rates change what a seeded search fits.
"""

import argparse
import time
from dataclasses import replace

import numpy as np
from scipy.optimize import nnls
from threadpoolctl import threadpool_limits

from evorun.learners.learner import ProblemSize, TrainingSet
from evorun.learners.preprocessing import (
    PREPROCESSING_RATES,
    PREPROCESSING_STYLES,
    count_preprocessing_work,
    estimate_column_count,
    fit_preprocessing,
)
from evorun.learners.registry import FAMILIES, create_learner
from evorun.losses import LogLoss, SquaredError
from evorun.models.transforms import apply_transforms, to_float32
from evorun.search.edge.reservoir import ModelSpace

PREDICTED_ROWS = 2000
MAX_FIT_SECONDS = 2.0  # estimated; a slower trial is drawn again


def draw_size(rng, fits_numbers):
    classes = int(rng.choice([0, 2, 6] if fits_numbers else [2, 6]))
    rows = int(np.exp(rng.uniform(np.log(200), np.log(20_000))))
    side = int(rng.integers(2, 14))  # the columns are a square, so that they can be an image
    return ProblemSize(rows, side**2, classes if classes > 2 else 1, is_regression=not classes)


def draw_table(rng, size):
    """A noisy, smooth function of a few columns."""
    x = rng.standard_normal((size.row_count, size.column_count), np.float32)
    y = x[:, 0] + x[:, 1] * x[:, 2] + np.sin(2 * x[:, 3]) + rng.normal(0, 0.5, size.row_count)
    if size.is_regression:
        return TrainingSet(x, (y - y.mean()) / y.std(), SquaredError())
    classes = max(2, size.output_count)
    codes = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes))
    return TrainingSet(x, codes, LogLoss(classes))


def time_call(function, *arguments, **keywords):
    start_time = time.process_time()
    result = function(*arguments, **keywords)
    return result, time.process_time() - start_time


def run_learner_trial(rng, family):
    """The work, the seconds of a fit, and the microseconds of predicting a row."""
    while True:
        size = draw_size(rng, family.supports_regression)
        learner = create_learner(
            family.name, ModelSpace(family.name, family.search_space).draw_config(rng).settings
        )
        if learner.estimate_fit_cost(size) < MAX_FIT_SECONDS:
            break
    leave_one_out = learner.supports_leave_one_out(SquaredError(), weighted=False)
    fit = learner.fit_leave_one_out if leave_one_out else learner.fit
    result, seconds = time_call(fit, draw_table(rng, size))
    model = result[0] if leave_one_out else result
    _, predicting = time_call(model.predict, rng.normal(size=(PREDICTED_ROWS, size.column_count)))
    return learner.count_work(size), seconds, 1e6 * predicting / PREDICTED_ROWS


def run_preparation_trial(rng):
    size, style = draw_size(rng, fits_numbers=True), str(rng.choice(list(PREPROCESSING_STYLES)))
    train, levels = draw_table(rng, size), [0] * size.column_count
    image = [round(size.column_count**0.5)] * 2 if style == "gradients" else None
    sample = replace(train, x=train.x[:5000], y=train.y[:5000])
    transforms, fitting = time_call(fit_preprocessing, sample, style, levels, image=image)
    _, transforming = time_call(apply_transforms, to_float32(transforms), train.x)
    prepared = size._replace(column_count=estimate_column_count(style, levels))
    return count_preprocessing_work(
        style, prepared, size.column_count, validation_row_count=0
    ), fitting + transforming


def fit_rates(units, works, times):
    counts = np.array([[work[unit] for unit in units] for work in works]) / np.array(times)[:, None]
    norms = np.linalg.norm(counts, axis=0) + 1e-300
    return dict(zip(units, nnls(counts / norms, np.ones(len(counts)))[0] / norms, strict=True))


def print_rates(title, rates, works, times):
    def compute_median_factor(rates):
        estimates = [sum(rates[unit] * work[unit] for unit in rates) for work in works]
        return np.exp(np.median(np.abs(np.log(np.divide(estimates, times)))))

    fitted = fit_rates(list(rates), works, times)
    print(
        f"{title}: typically off by a factor of {compute_median_factor(rates):.2f}, "
        f"and {compute_median_factor(fitted):.2f} when refitted"
    )
    for unit, rate in rates.items():
        print(f"  {unit:22}{rate:10.2g}{fitted[unit]:10.2g}")


def main():
    searched = [name for name, family in FAMILIES.items() if family.search_space]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=[*searched, "preparation"])
    parser.add_argument("--trials", type=int, default=40)
    arguments = parser.parse_args()
    for name in arguments.names:
        rng = np.random.default_rng(0)
        trials = []
        for _ in range(arguments.trials + 1):
            with threadpool_limits(1):
                is_family = name != "preparation"
                trial = (
                    run_learner_trial(rng, FAMILIES[name])
                    if is_family
                    else run_preparation_trial(rng)
                )
            trials.append(trial)
        works, *times = zip(*trials[1:], strict=True)  # the first paid for imports
        if is_family:
            print_rates(f"{name}, seconds to fit", FAMILIES[name].fit_rates, works, times[0])
            print_rates(
                f"{name}, microseconds a row", FAMILIES[name].predict_rates, works, times[1]
            )
        else:
            print_rates("preparation, seconds", PREPROCESSING_RATES, works, times[0])


if __name__ == "__main__":
    main()
