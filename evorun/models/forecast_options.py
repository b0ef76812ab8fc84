"""The optional outputs of a forecast: quantiles, totals over the steps, and sample paths."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from evorun.errors import InputError
from evorun.runtime.thread_map import ALL_CORES

MAX_PATH_COUNT = 100_000
MAX_OPTIONAL_CELLS = 250_000_000  # of quantiles and paths; 2 GB


@dataclass(frozen=True)
class ForecastOptions:
    quantiles: tuple[float, ...] = ()
    is_sum: bool = False
    path_count: int = 0
    thread_count: int = 1
    is_preview: bool = False  # fewer paths, so the quantiles of aggregates are less precise

    @staticmethod
    def from_arguments(quantiles: Any, is_sum: bool, paths: Any) -> ForecastOptions:
        """Validate a caller's values. `quantiles` is a number, several, or text with commas."""
        if isinstance(quantiles, str):
            items = quantiles.split(",")
        elif isinstance(quantiles, Iterable):
            items = list(quantiles)
        else:
            items = [] if quantiles is None else [quantiles]
        message = f"quantiles={quantiles!r:.80} must be numbers between 0 and 1, such as 0.5,0.95"
        try:
            probabilities = tuple(dict.fromkeys(map(float, items)))
        except TypeError, ValueError:
            raise InputError(message, code="invalid_quantiles") from None
        if not all(0 < probability < 1 for probability in probabilities):
            raise InputError(message, code="invalid_quantiles")
        is_count = isinstance(paths, Integral) and not isinstance(paths, bool)
        if paths is not None and not (is_count and 1 <= paths <= MAX_PATH_COUNT):
            message = f"paths={paths!r:.80} must be an integer from 1 to {MAX_PATH_COUNT:,}"
            raise InputError(message, code="invalid_paths")
        return ForecastOptions(probabilities, bool(is_sum), int(paths or 0), ALL_CORES)

    def __bool__(self) -> bool:
        return bool(self.quantiles or self.is_sum or self.path_count)

    @property
    def column_names(self) -> list[str]:
        quantiles = (f"q{np.format_float_positional(value)}" for value in self.quantiles)
        paths = (f"path{number}" for number in range(1, self.path_count + 1))
        return ["prediction", "lower", "upper", *quantiles, *paths]

    def check_size(self, row_count: int) -> None:
        """Raise unless the quantiles and paths of `row_count` series and steps fit in memory."""
        if row_count * (len(self.quantiles) + self.path_count) > MAX_OPTIONAL_CELLS:
            raise InputError(
                f"paths={self.path_count} and {len(self.quantiles)} quantiles for {row_count:,} "
                f"rows exceed the limit of {MAX_OPTIONAL_CELLS:,} values. Reduce them, or pass a "
                "--history of fewer series",
                code="forecast_too_large",
            )


NO_OPTIONS = ForecastOptions()
PREVIEW_OPTIONS = ForecastOptions(is_preview=True)
