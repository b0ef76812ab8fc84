import threading

import pytest

from evorun.runtime.thread_map import map_in_threads


@pytest.mark.parametrize(("item_count", "is_parallel"), [(0, False), (3, False), (20, True)])
def test_results_keep_their_order(item_count, is_parallel):
    results = list(map_in_threads(lambda x: (x, threading.get_ident()), range(item_count), 2))
    assert [value for value, _ in results] == list(range(item_count))
    assert any(ident != threading.get_ident() for _, ident in results) == is_parallel
