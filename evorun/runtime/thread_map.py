"""A parallel map for prediction, whose NumPy loops and compiled kernels release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

lazy from evorun.runtime.process_pool import resolve_job_count
lazy from evorun.runtime.thread_limits import limit_native_threads

ALL_CORES = 0  # as a thread count; counting them needs a slow import, so it is deferred
MAX_THREADS = 4  # more mostly wait for the GIL
MIN_PARALLEL_ITEMS = 4  # fewer do not repay starting the threads


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield the results in order, with at most `thread_count` + 1 calls pending.

    The first call runs alone, so that it fills the caches and completes the lazy imports.
    """
    remaining = iter(items)
    yield from map(function, islice(remaining, 1))
    head = list(islice(remaining, MIN_PARALLEL_ITEMS))
    if thread_count == 1 or len(head) < MIN_PARALLEL_ITEMS:
        yield from map(function, chain(head, remaining))
        return
    thread_count = min(MAX_THREADS, thread_count or resolve_job_count(None))
    pending: deque[Future[Result]] = deque()
    with limit_native_threads(), ThreadPoolExecutor(thread_count) as pool:
        for item in chain(head, remaining):
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
