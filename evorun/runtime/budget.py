"""Time budgets: a clock, and the limits that callers derive on it."""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

MIN_WORK_SECONDS = 0.75  # about one round of cheap fits


def compute_min_work_seconds(seconds: float) -> float:
    """Return the part of a budget of `seconds` that a search keeps, however slow start-up is."""
    return max(seconds / 4, min(seconds / 2, MIN_WORK_SECONDS))


@dataclass
class _Clock:
    start_time: float  # `time.monotonic()` at 0 elapsed seconds


class Budget:
    """A limit of `seconds` (None: unlimited) on a new clock, which derived budgets share."""

    def __init__(
        self,
        seconds: float | None = None,
        *,
        elapsed: float = 0.0,
        min_work_seconds: float | None = None,
    ) -> None:
        self._seconds = seconds
        self._clock = _Clock(time.monotonic() - elapsed)
        self._min_work_seconds = min_work_seconds or compute_min_work_seconds(seconds or 0.0)

    @property
    def seconds(self) -> float | None:
        return self._seconds

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._clock.start_time

    @property
    def remaining_seconds(self) -> float:
        return math.inf if self._seconds is None else self._seconds - self.elapsed_seconds

    def with_limit(self, seconds: float | None) -> Self:
        """Return a budget that ends `seconds` after the clock's start."""
        child = copy.copy(self)
        child._seconds = seconds
        return child

    def reserve_seconds(self, seconds: float) -> Self:
        """Return a budget that ends up to `seconds` earlier, but keeps the minimum work time."""
        if self._seconds is None:
            return self
        spare = max(0.0, self.remaining_seconds - self._min_work_seconds)
        return self.with_limit(self._seconds - min(seconds, spare))

    def exclude_seconds(self, seconds: float) -> None:
        """Take `seconds` of elapsed time off the clock."""
        self._clock.start_time += seconds

    @contextmanager
    def charge_startup(self) -> Iterator[None]:
        """Charge the block to the budget, but only until the minimum work time remains."""
        floor = min(self.remaining_seconds, self._min_work_seconds)
        yield
        self.exclude_seconds(max(0.0, floor - self.remaining_seconds))
