"""Limits on the thread pools of BLAS and OpenMP."""

import sys
from contextlib import AbstractContextManager
from functools import lru_cache

from threadpoolctl import ThreadpoolController


def limit_native_threads() -> AbstractContextManager[object]:
    """Limit every loaded library to one thread, which makes sums independent of the core count."""
    return _find_libraries(len(sys.modules)).limit(limits=1)


@lru_cache(maxsize=1)
def _find_libraries(module_count: int) -> ThreadpoolController:
    """A scan takes about 10 ms, so it is repeated only after an import changes `module_count`."""
    return ThreadpoolController()
