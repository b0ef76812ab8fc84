"""The Group Method of Data Handling: Ivakhnenko's multilayer algorithm (1971).

A unit is a quadratic polynomial of two inputs. Each layer fits a unit to every pair of inputs and
ranks the units by validation error. The best are the next layer's inputs, until the error stalls.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

VALIDATION_FRACTION = 1 / 3  # the last rows, because a series is predicted forwards
MIN_RELATIVE_GAIN = 0.01  # in validation error, for one more layer
# These three limit a fit to 1,000 least-squares problems, plus one per input.
MAX_INPUTS = 32
UNITS_PER_LAYER = 8
MAX_LAYERS = 10
# Each layer doubles the degree, so extrapolation diverges. Inputs and units are clipped to their
# training range plus this fraction of it, like the output of the paper's tree.
CLIP_MARGIN = 0.25

Pair = tuple[int, int]


@dataclass(frozen=True)
class RangeScaler:
    """Maps each column's training range to [0, 1]."""

    low: np.ndarray
    span: np.ndarray

    @staticmethod
    def from_values(values: np.ndarray) -> RangeScaler:
        span = np.ptp(values, axis=0)
        return RangeScaler(values.min(0), np.where(span > 0, span, 1.0))

    def transform(self, values: np.ndarray) -> np.ndarray:
        return _clip_to_range((values - self.low) / self.span)

    def invert_transform(self, values: np.ndarray) -> np.ndarray:
        return self.low + self.span * values


@dataclass(frozen=True)
class QuadraticUnit:
    pair: Pair  # input column indices
    coefficients: np.ndarray

    @staticmethod
    def fit(pair: Pair, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> QuadraticUnit:
        root = np.sqrt(weight)
        coefficients = np.linalg.lstsq(_expand_terms(x, pair) * root[:, None], y * root)[0]
        return QuadraticUnit(pair, coefficients)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return _clip_to_range(_expand_terms(x, self.pair) @ self.coefficients)


@dataclass(frozen=True)
class GMDH:
    inputs: RangeScaler
    target: RangeScaler
    layers: list[list[QuadraticUnit]]  # sorted by validation error

    @staticmethod
    def fit(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> GMDH:
        """Select the units on the validation rows, then fit their coefficients on all rows."""
        inputs, target = RangeScaler.from_values(x), RangeScaler.from_values(y)
        x, y = inputs.transform(x), target.transform(y)
        layers = []
        for pairs in _select_pairs(x, y, weight):
            layers.append([QuadraticUnit.fit(pair, x, y, weight) for pair in pairs])
            x = _predict_layer(layers[-1], x)
        return GMDH(inputs, target, layers)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return predictions of shape (row_count, 1)."""
        x = self.inputs.transform(x)
        for layer in self.layers:
            x = _predict_layer(layer, x)
        return self.target.invert_transform(x[:, :1])


def _select_pairs(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> list[list[Pair]]:
    """Return the selected input pairs of each layer, best first."""
    single_inputs = _rank_units([(column, column) for column in range(x.shape[1])], x, y, weight)
    columns = sorted(unit.pair[0] for _, unit in single_inputs[:MAX_INPUTS])
    selected: list[list[Pair]] = []
    best_error = np.inf
    while len(selected) < MAX_LAYERS:
        pairs = list(combinations(columns, 2)) or [(columns[0], columns[0])]
        errors, units = zip(*_rank_units(pairs, x, y, weight)[:UNITS_PER_LAYER], strict=True)
        if errors[0] >= (1 - MIN_RELATIVE_GAIN) * best_error:
            break
        selected.append([unit.pair for unit in units])
        best_error = errors[0]
        x = _predict_layer(list(units), x)
        columns = list(range(len(units)))
    return selected


def _rank_units(
    pairs: list[Pair], x: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> list[tuple[float, QuadraticUnit]]:
    """Return (validation error, unit fitted on the earlier rows) per pair, best first."""
    end = round(len(y) * (1 - VALIDATION_FRACTION))
    units = [QuadraticUnit.fit(pair, x[:end], y[:end], weight[:end]) for pair in pairs]
    errors = [float(weight[end:] @ (unit.predict(x[end:]) - y[end:]) ** 2) for unit in units]
    return sorted(zip(errors, units, strict=True), key=lambda scored: scored[0])


def _expand_terms(x: np.ndarray, pair: Pair) -> np.ndarray:
    u, v = x[:, pair[0]], x[:, pair[1]]
    return np.column_stack([np.ones(len(x)), u, v, u * v, u * u, v * v])


def _predict_layer(layer: list[QuadraticUnit], x: np.ndarray) -> np.ndarray:
    return np.column_stack([unit.predict(x) for unit in layer])


def _clip_to_range(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -CLIP_MARGIN, 1 + CLIP_MARGIN)
