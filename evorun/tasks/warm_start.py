"""What an estimator with `warm_start` keeps in memory, to continue its search in the next `fit`."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import pandas as pd
lazy import joblib

from evorun.runtime.search_context import EXTENSION_KEY, SearchContext, State
from evorun.tasks.task_settings import TaskSettings

# The settings that may differ between a search and its continuation.
ADJUSTABLE_KEYS = {"seed": True, "budget": True, "engine": {"generations", "pool_size"}}


@dataclass
class MemoryCache:
    entries: dict[str, bytes] = field(default_factory=dict)

    def get_entry(self, key: str) -> bytes | None:
        return self.entries.get(key)

    def store_entry(self, key: str, value: bytes) -> None:
        self.entries[key] = value


@dataclass
class WarmStart:
    digest: str  # of the data and the settings
    seed: int
    cache: MemoryCache = field(default_factory=MemoryCache)
    states: dict[int, State] = field(default_factory=dict)  # by target index

    def create_context(self, context: SearchContext, target_index: int = 0) -> SearchContext:
        """Return `context` with that target's last checkpoint. New checkpoints replace it."""
        state = copy.deepcopy(self.states.get(target_index, {}))
        return replace(
            context,
            cache=self.cache,
            state=state and state | {EXTENSION_KEY: True},
            save_state=partial(self.states.__setitem__, target_index),
        )


def resolve_warm_start(
    previous: WarmStart | None,
    settings: TaskSettings,
    context: SearchContext,
    cells: pd.DataFrame,
    arrays: Sequence[object] = (),
) -> WarmStart:
    """Return `previous` if it has the same `settings`, `cells` and `arrays`, or else a new one."""
    row_hashes = pd.util.hash_pandas_object(cells, index=False).to_numpy()
    keys = settings.model_dump(exclude=ADJUSTABLE_KEYS)  # type: ignore[arg-type]
    digest = joblib.hash((repr(keys), list(map(str, cells.columns)), row_hashes, arrays))
    if previous and previous.digest == digest:
        return previous
    if previous:
        context.notify_user("The data or a parameter has changed, so warm_start does not apply.")
    return WarmStart(digest, settings.seed)
