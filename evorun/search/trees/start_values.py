"""Variable projection: a template's linear constants are solved for, given its nonlinear ones."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import leastsq

from evorun.models.expression.operators import Values
from evorun.search.trees.curve_fitting import MAX_RESIDUAL
from evorun.search.trees.templates import Template

RIDGE = 1e-14  # on the unit-norm columns, so that collinear ones have a solution
DIFFERENCE_STEP = 1e-6  # relative


@dataclass(frozen=True)
class ProjectedProblem:
    """Weighted least squares in the `nonlinear` constants of a template."""

    template: Template
    known: Mapping[str, Values]  # columns, of shape (row_count,), and fixed numbers
    linear: list[str]
    nonlinear: list[str]
    y: np.ndarray
    sqrt_weight: np.ndarray

    @np.errstate(all="ignore")
    def solve_linear(
        self, starts: np.ndarray, ridge: float = RIDGE
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the linear constants and the weighted residuals, one row for each of `starts`.

        `starts` has shape (start_count, len(nonlinear)).
        """
        count = len(self.linear)
        values = dict(self.known) | dict(
            zip(self.nonlinear, starts.T[:, :, None, None], strict=True)
        )
        # Axis 1 sets all linear constants to 0, and then each one to 1.
        values |= dict(zip(self.linear, np.eye(count + 1)[1:, :, None], strict=True))
        outputs = self.template.evaluate(values) * self.sqrt_weight
        outputs = np.broadcast_to(outputs, (len(starts), count + 1, len(self.y)))
        target, basis = self.y * self.sqrt_weight - outputs[:, 0], outputs[:, 1:] - outputs[:, :1]
        norms = np.sqrt(np.square(basis).sum(2)) + 1e-150
        is_valid = np.isfinite(norms.sum(1) + np.square(target).sum(1))
        basis = np.where(is_valid[:, None, None], basis / norms[:, :, None], 0.0)
        gram = basis @ basis.mT + ridge * np.eye(count)
        coefficients = np.linalg.solve(gram, basis @ target[:, :, None])
        residuals = target - (coefficients.mT @ basis)[:, 0]
        residuals[~is_valid] = MAX_RESIDUAL
        return coefficients[:, :, 0] / norms, residuals.clip(-MAX_RESIDUAL, MAX_RESIDUAL)

    def compute_losses(self, starts: np.ndarray, ridge: float = RIDGE) -> np.ndarray:
        return np.square(self.solve_linear(starts, ridge)[1]).sum(1)

    @np.errstate(all="ignore")
    def optimize_start(
        self, start: np.ndarray, tolerance: float, max_evaluations: int
    ) -> tuple[np.ndarray, float]:
        """Return the nonlinear constants at the local optimum from `start`, and their loss."""

        def compute_jacobian(values: np.ndarray) -> np.ndarray:
            steps = DIFFERENCE_STEP * np.where(values, np.abs(values), 1.0)
            residuals = self.solve_linear(np.vstack([values, values + np.diag(steps)]))[1]
            return (residuals[1:] - residuals[0]).T / steps

        values, _, details, *_ = leastsq(
            lambda values: self.solve_linear(values[None])[1][0],
            start,
            Dfun=compute_jacobian,
            full_output=True,
            ftol=tolerance,
            maxfev=max_evaluations,
            factor=1.0,  # a longer first step often lands where the output is constant
        )
        return values, float(details["fvec"] @ details["fvec"])

    def complete_values(self, start: np.ndarray) -> dict[str, float]:
        """Return all constants by name, for the nonlinear ones in `start`."""
        values = [*self.solve_linear(start[None])[0][0].tolist(), *start.tolist()]
        return dict(zip([*self.linear, *self.nonlinear], values, strict=True))
