"""The resources that a caller provides to a search: budget, workers, cache, state, callbacks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from evorun.runtime.budget import Budget
from evorun.runtime.process_pool import LocalWorkers, Workers
from evorun.runtime.user_hooks import Hooks

Record = dict[str, Any]
State = dict[str, Any]  # values are arrays, or JSON values
EXTENSION_KEY = "is_extension"  # in a state whose search continues with a larger budget
POLL_SECONDS = 0.2  # interval between checks for a stop request


class Cache(Protocol):
    def get_entry(self, key: str) -> bytes | None: ...
    def store_entry(self, key: str, value: bytes) -> None: ...


def ignore_value(_: object) -> None:
    pass


@dataclass(frozen=True)
class SearchContext:
    jobs: int = 1
    budget: Budget = field(default_factory=Budget)
    workers: Workers | None = None  # None: local processes
    cache: Cache | None = None
    state: State = field(default_factory=dict)  # of an interrupted search
    save_state: Callable[[State], None] = ignore_value
    on_progress: Callable[[Record], None] = ignore_value
    notify_user: Callable[[str], None] = ignore_value
    is_stopped: Callable[[], bool] = lambda: False
    hooks: Hooks = field(default_factory=Hooks)
    prediction_row_count: int = 0  # rows that the final model must predict within the budget
    test_row_count: int = 0  # those of them that the search does not see

    def get_remaining_seconds(self) -> float:
        """Return the budget's remaining seconds, or -inf once the user has stopped the run."""
        return -math.inf if self.is_stopped() else self.budget.remaining_seconds

    @contextmanager
    def open_workers(self, modules: Sequence[str] = ()) -> Iterator[Workers]:
        """Yield the cluster's workers, or else `jobs` local ones that have imported `modules`."""
        if self.workers:
            with closing(self.workers):
                yield self.workers
            return
        with closing(LocalWorkers(self.jobs, modules)) as workers:
            with self.budget.charge_startup():
                while not (self.is_stopped() or workers.wait_for_start(POLL_SECONDS)):
                    pass
            yield workers

    def report_progress(self, record: Record) -> None:
        remaining = None if self.budget.seconds is None else self.budget.remaining_seconds
        self.on_progress(record | {"left": remaining})

    def save_checkpoint(self, state: State) -> None:
        self.save_state(state | {"elapsed": self.budget.elapsed_seconds})


def create_rng(seed: int, *spawn_key: int) -> np.random.Generator:
    """Return the random stream for (`seed`, `spawn_key`), independent of all earlier draws."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))
