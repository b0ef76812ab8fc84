"""A deadline for work in stages, which a replay can reproduce without a clock."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class StageLimit:
    """Allows optional stages up to `max_count`. Once `is_expired()`, that is the count so far."""

    max_count: int | None = None
    is_expired: Callable[[], bool] = lambda: False
    count: int = 0

    def allow_stage(self) -> bool:
        if self.count != self.max_count and self.is_expired():
            self.max_count = self.count
        if self.count == self.max_count:
            return False
        self.count += 1
        return True
