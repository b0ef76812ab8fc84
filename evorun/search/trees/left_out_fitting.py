"""Leave-one-out fits and predictions of a curve that was fitted to all rows.

A refit that starts from that fit keeps any constant that the other rows do not determine, such as
that of a level with one row. It would reproduce the left-out target, so such constants are reset.
"""

import numpy as np

from evorun.search.trees.curve_fitting import CurveFit
from evorun.search.trees.subspace_fitting import fit_near_start
from evorun.search.trees.template_fitting import TemplateCurve


def fit_without_row(fit: CurveFit, row_index: int) -> CurveFit:
    sample = fit.sample.select_rows(np.arange(len(fit.sample)) != row_index)
    return fit_near_start(fit.curve, _find_reset_values(fit).get(row_index, fit.values), sample)


def predict_left_out(fit: CurveFit) -> np.ndarray:
    """Return each row's prediction from the other rows, shape (row_count,), without a refit."""
    predictions = fit.predict_left_out()
    for row_index, values in _find_reset_values(fit).items():
        row = fit.sample.select_rows(np.array([row_index]))
        predictions[row_index] = fit.curve.differentiate(values, row)[0][0]
    return predictions


def _find_reset_values(fit: CurveFit) -> dict[int, np.ndarray]:
    """Return constants that do not depend on its target for each row that `fit` interpolates.

    Those are the rows of a set that has at least as many constants of its own as it has rows.
    """
    if not isinstance(curve := fit.curve, TemplateCurve):  # a tree is selected without the row
        return {}
    is_affected = fit.jacobian != 0  # shape (row_count, constant_count)
    row_counts = is_affected.sum(0)
    masks: dict[int, np.ndarray] = {}
    for rows in is_affected.T[row_counts <= len(row_counts)]:
        is_local = (is_affected[rows].sum(0) == row_counts) & (row_counts > 0)
        if is_local.sum() >= rows.sum():
            for row_index in np.flatnonzero(rows).tolist():
                masks[row_index] = is_local | masks.get(row_index, False)
    return {row_index: _reset_values(curve, fit.values, mask) for row_index, mask in masks.items()}


def _reset_values(curve: TemplateCurve, values: np.ndarray, is_reset: np.ndarray) -> np.ndarray:
    """Set each constant in `is_reset` to its mean over the other levels, as for an unseen level.

    Without other levels, a linear constant is 0 and any other is 1.
    """
    names = np.array([name for name, _ in curve.labels])
    linear_names = curve.template.find_linear_names(curve.constants)
    result = values.copy()
    for index in np.flatnonzero(is_reset):
        others = values[(names == names[index]) & ~is_reset]
        result[index] = others.mean() if len(others) else float(names[index] not in linear_names)
    return result
