import sys
from types import ModuleType

import numpy  # noqa: F401 (loads BLAS)
from threadpoolctl import threadpool_info, threadpool_limits

from evorun.runtime import thread_limits


def get_thread_counts():
    return {library["num_threads"] for library in threadpool_info()}


def test_limit_applies_and_is_restored():
    for thread_count in (2, 3):
        with threadpool_limits(thread_count):
            with thread_limits.limit_native_threads():
                assert get_thread_counts() == {1}
            assert get_thread_counts() == {thread_count}


def test_libraries_are_found_again_only_after_an_import(monkeypatch):
    scans, controller = [], thread_limits.ThreadpoolController()
    monkeypatch.setattr(
        thread_limits, "ThreadpoolController", lambda: scans.append(1) or controller
    )
    thread_limits._find_libraries.cache_clear()
    for name, expected_count in (("first_module", 1), ("first_module", 1), ("second_module", 2)):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        with thread_limits.limit_native_threads():
            assert len(scans) == expected_count
