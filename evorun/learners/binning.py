"""LightGBM's binned tables, which a worker builds once for all folds and settings.

A table is identified by its content, and bin edges depend on no target. So a column that was
fitted on one fold's targets, such as a target encoding, never reaches another fold's fit.
"""

import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
lazy import lightgbm

BINNING_ROWS = 20_000  # sampled to find the bin edges
MAX_CACHED_BYTES = 50_000_000  # per worker; the latest table is kept even if it is larger
EDGE_BYTES = 8


class BinCache:
    """Binned tables, of which the least recently used are dropped. A pickled copy is empty."""

    def __init__(self) -> None:
        self._tables: dict[Hashable, tuple[Any, int]] = {}  # with their sizes in bytes

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BinCache, ()

    def get_table(self, x: np.ndarray, categorical_indices: list[int], max_bins: int) -> Any:
        """Return `x` as a constructed `lightgbm.Dataset`, whose labels are 0."""
        digest = hashlib.blake2b(np.ascontiguousarray(x).data).digest()
        key = digest, x.shape, tuple(categorical_indices), max_bins
        tables = self._tables  # each operation on it is atomic, since Dask's threads may share it
        if (entry := tables.pop(key, None)) is None:
            size = x.size * (1 if max_bins < 256 else 2) + x.shape[1] * max_bins * EDGE_BYTES
            free_bytes = MAX_CACHED_BYTES - size
            for old_key, (_, old_size) in reversed(list(tables.items())):
                if (free_bytes := free_bytes - old_size) < 0:
                    tables.pop(old_key, None)
            entry = _bin_table(x, categorical_indices, max_bins), size
        tables[key] = entry
        return entry[0]


class SharedRows(NamedTuple):
    """A fit's training rows, as a subset of a table that other fits may share."""

    cache: BinCache
    x: np.ndarray
    indices: np.ndarray  # ascending

    def create_dataset(self, categorical_indices: list[int], max_bins: int) -> Any:
        """Return a constructed `lightgbm.Dataset` of these rows, which the caller may modify."""
        table = self.cache.get_table(self.x, categorical_indices, max_bins)
        return table.subset(self.indices.tolist()).construct()


def _bin_table(x: np.ndarray, categorical_indices: list[int], max_bins: int) -> Any:
    parameters = {
        "max_bin": max_bins,
        "bin_construct_sample_cnt": BINNING_ROWS,
        "feature_pre_filter": False,  # it would tie the table to one `min_data_in_leaf`
        "num_threads": 1,
        "verbosity": -1,
    }
    labels = np.zeros(len(x), np.float32)
    table = lightgbm.Dataset(x, labels, categorical_feature=categorical_indices, params=parameters)
    return table.construct()
