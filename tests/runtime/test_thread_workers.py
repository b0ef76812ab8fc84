import sys
import threading
from contextlib import closing

import pytest

from evorun.runtime.process_pool import TIMEOUT_ERROR, CallResult
from evorun.runtime.thread_workers import ThreadWorkers


@pytest.fixture
def workers():
    with closing(ThreadWorkers(1)) as workers:
        yield workers


def collect_results(workers, count):
    results = []
    while len(results) < count:
        results += workers.collect_results(1)
    return results


def run_forever(started, ended):
    try:
        started.set()
        while True:
            started.wait()
    finally:
        ended.set()


def test_queued_calls_return_values_and_errors(workers):
    first, second = workers.submit(divmod, 7, 2), workers.submit(divmod, 7, 0)
    value, error = collect_results(workers, 2)
    assert value == CallResult(first, (3, 1))
    assert error.call_id == second and error.error.startswith("ZeroDivisionError")


def test_cancel_ends_the_thread_and_frees_its_slot(workers):
    started, ended = threading.Event(), threading.Event()
    cancelled, queued = workers.submit(run_forever, started, ended), workers.submit(abs, -1)
    assert started.wait(30)
    workers.cancel(cancelled)
    assert ended.wait(30)
    assert collect_results(workers, 1) == [CallResult(queued, 1)]


def test_timeout_does_not_wait_for_a_native_call(workers):
    with (lock := threading.Lock()):
        call_id = workers.submit(lock.acquire, timeout=0.01)
        assert collect_results(workers, 1) == [CallResult(call_id, error=TIMEOUT_ERROR)]


def test_cancel_lets_an_import_finish(workers, tmp_path, monkeypatch):
    started, resumed, ended = (threading.Event() for _ in range(3))
    monkeypatch.setitem(sys.modules, "import_events", (started, resumed))
    source = "import sys\nstarted, resumed = sys.modules['import_events']\n"
    (tmp_path / "slow_module.py").write_text(source + "started.set()\nresumed.wait()\n")
    monkeypatch.syspath_prepend(tmp_path)
    call_id = workers.submit(lambda: (__import__("slow_module"), run_forever(started, ended)))
    assert started.wait(30)
    workers.cancel(call_id)
    resumed.set()
    assert ended.wait(30) and sys.modules.pop("slow_module")
