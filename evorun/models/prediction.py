"""Point predictions with their probabilities or intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np
lazy import pandas as pd

from evorun.errors import InputError
from evorun.metrics import predict_labels

DEFAULT_LEVEL = 0.9


@dataclass(frozen=True)
class Prediction:
    """Per row: a number with its interval, or a class code with all class probabilities.

    A row that could not be predicted has NaN, or the code -1.
    """

    point: np.ndarray
    probabilities: np.ndarray | None = None
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None

    @staticmethod
    def from_output(output: np.ndarray, decision: np.ndarray | None = None) -> Prediction:
        """Convert `output` of shape (row_count, 1), or (row_count, class_count) for classes."""
        if output.shape[1] == 1:
            return Prediction(output[:, 0])
        codes = np.where(np.isnan(output[:, 0]), -1, predict_labels(output, decision))
        return Prediction(codes, output)

    @staticmethod
    def from_parts(parts: Sequence[Prediction]) -> Prediction:
        """Concatenate `parts`. The result has intervals only if every part does."""
        names = [name for name in parts[0].arrays if all(name in part.arrays for part in parts)]
        columns = {name: np.concatenate([part.arrays[name] for part in parts]) for name in names}
        return Prediction(**columns)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The fields that are not None, by name."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def select_rows(self, row_indices: np.ndarray) -> Prediction:
        return Prediction(**{name: array[row_indices] for name, array in self.arrays.items()})

    @property
    def output(self) -> np.ndarray:
        return self.point[:, None] if self.probabilities is None else self.probabilities

    def get_bounds(self) -> np.ndarray:
        """Return (lower, upper) bounds, shape (row_count, 2)."""
        if self.lower is None or self.upper is None:
            raise InputError(
                "the model had too few validation rows for intervals at this level. Lower `level`, "
                "or train on more rows",
                code="no_intervals",
            )
        return np.column_stack([self.lower, self.upper])

    def is_covered(self, y: np.ndarray) -> np.ndarray:
        """Return a mask of the rows whose interval contains `y`."""
        lower, upper = self.get_bounds().T
        return (lower <= y) & (y <= upper)

    def to_frame(self, classes: list[str]) -> pd.DataFrame:
        """Return `prediction`, then `p_<class>` per class, or else `lower` and `upper`."""
        if self.probabilities is not None:
            table = pd.DataFrame(self.probabilities, columns=[f"p_{name}" for name in classes])
            table.insert(0, "prediction", pd.Categorical.from_codes(self.point, classes))
            return table
        bounds = {"lower": self.lower, "upper": self.upper}
        filled = {name: np.nan if bound is None else bound for name, bound in bounds.items()}
        return pd.DataFrame({"prediction": self.point} | filled)


def validate_level(level: float) -> float:
    if not (isinstance(level, Real) and 0 < level < 1):
        text = f"{level:g}" if isinstance(level, Real) else repr(level)
        message = f"level={text:.60} must be a number between 0 and 1, such as 0.8"
        raise InputError(message, code="invalid_level")
    return level
