"""A lock that serializes the pandas calls of threads that predict concurrently.

Many pandas operations enter `warnings.catch_warnings`, which saves and restores the process-wide
`warnings.filters`. When two threads interleave there, a temporary filter stays installed.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_thread_state = threading.local()


@contextmanager
def hold_pandas_lock() -> Iterator[None]:
    """Hold the lock for the duration of the block. Reentrant."""
    if getattr(_thread_state, "holds_lock", False):
        yield
        return
    with _lock:
        _thread_state.holds_lock = True
        try:
            yield
        finally:
            _thread_state.holds_lock = False


@contextmanager
def release_pandas_lock() -> Iterator[None]:
    """Let other threads run during a block that does not call pandas, if this one has the lock."""
    if not getattr(_thread_state, "holds_lock", False):
        yield
        return
    _thread_state.holds_lock = False
    _lock.release()
    try:
        yield
    finally:
        _lock.acquire()
        _thread_state.holds_lock = True
