"""Fits whose rows leave some constants undetermined, such as two for a level with one row.

Levenberg-Marquardt moves those by arbitrary amounts, which ruins the predictions of new rows.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from evorun.search.trees.curve_fitting import (
    MIN_SINGULAR_VALUE,
    Curve,
    CurveFit,
    Sample,
    fit_curve,
    normalize_columns,
)

MAX_CHI_SQUARED_INCREASE = 0.01  # over the unrestricted fit; both stop within a tolerance


@dataclass(frozen=True, eq=False)
class _SubspaceCurve(Curve):
    """`curve` at the constants `offset + basis @ values`."""

    curve: Curve
    offset: np.ndarray
    basis: np.ndarray  # shape (constant_count, rank)

    def differentiate(self, values: np.ndarray, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        output, jacobian = self.curve.differentiate(self.offset + self.basis @ values, sample)
        return output, jacobian @ self.basis

    def build_genome(self, values: np.ndarray) -> NoReturn:
        raise TypeError("only `curve` has a genome")

    def build_estimates(self, fit: CurveFit) -> NoReturn:
        raise TypeError("only `curve` has estimates")


def fit_near_start(curve: Curve, start: np.ndarray, sample: Sample, **options: Any) -> CurveFit:
    """Like `fit_curve`, but do not move `start` in a direction that `sample` does not determine."""
    fit = fit_curve(curve, start, sample, 0.0, **options)
    if not len(start) or None not in fit.covariance[1]:
        return fit
    jacobian, norms = normalize_columns(_evaluate_curve(curve, start, sample).jacobian)
    _, singular_values, directions = np.linalg.svd(jacobian, full_matrices=False)
    directions = directions[singular_values > MIN_SINGULAR_VALUE]
    norms = np.where(jacobian.any(0), norms, np.inf)  # a constant without effect does not move
    basis = directions.T / norms[:, None]
    coordinates = directions @ (start * np.nan_to_num(norms, posinf=0))
    subspace = _SubspaceCurve(curve, start - basis @ coordinates, basis)
    coordinates = fit_curve(subspace, coordinates, sample, 0.0, **options).values
    restricted = _evaluate_curve(curve, subspace.offset + basis @ coordinates, sample)
    max_error = fit.squared_error + MAX_CHI_SQUARED_INCREASE * fit.variance
    return restricted if restricted.squared_error <= max_error else fit


def _evaluate_curve(curve: Curve, values: np.ndarray, sample: Sample) -> CurveFit:
    output, jacobian = curve.differentiate(values, sample)
    return CurveFit(curve, sample, values, output, sample.weigh_jacobian(output, jacobian), 0.0)
