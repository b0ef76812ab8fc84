"""The interface of a family that forecasts from windows instead of feature rows."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, NoReturn

import numpy as np

from evorun.learners.learner import Learner, TrainingSet
lazy from evorun.models.forecast.forecast_model import WindowModel


class WindowSet(NamedTuple):
    values: np.ndarray  # (window, step), in chronological order
    future: np.ndarray  # (window, step ahead), without NaN
    lags: Sequence[int] | None  # from `data.lags`


class WindowLearner(Learner):
    input_kind = "windows"
    prior_trust: ClassVar[float] = 0.0  # its weight before validation; a smoother has 1
    max_steps: ClassVar[float] = np.inf
    max_origins: ClassVar[int | None] = None  # limits the search's sample, if it is slow

    def fit(self, train: TrainingSet) -> NoReturn:
        raise TypeError(f"{self.name} is fitted by fit_windows")

    @abstractmethod
    def fit_windows(self, window_sets: list[WindowSet]) -> Sequence[WindowModel]:
        """Return a model per set. Tune only on the last set, which is the earliest."""
