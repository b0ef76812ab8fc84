"""Local workers: real processes, which these tests share through the warm pool."""

import ctypes
import importlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import sklearn
from process_helpers import TIMEOUT_SECONDS, is_alive, wait_until

from evorun.errors import RunError
from evorun.runtime import process_pool
from evorun.runtime.budget import Budget
from evorun.runtime.process_pool import TIMEOUT_ERROR, LocalWorkers, resolve_job_count
from evorun.runtime.search_context import SearchContext


@pytest.fixture(scope="module", autouse=True)
def isolated_pool():
    """Use a separate pool, whose workers import nothing and so restart quickly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process_pool, "_pools", {})
        yield
        process_pool.get_pool().close()


@pytest.fixture
def workers():
    with closing(LocalWorkers(1)) as workers:
        yield workers


def run_call(workers, function, *args, **limit):
    workers.submit(function, *args, **limit)
    (result,) = workers.collect_results(TIMEOUT_SECONDS)
    return result


def run_in_worker(function, *args):
    with closing(LocalWorkers(1)) as workers:
        result = run_call(workers, function, *args)
    assert result.error is None
    return result.value


def start_script(text, **options):
    Path("script.py").write_text(text)
    return subprocess.Popen([sys.executable, "script.py"], stdout=subprocess.PIPE, **options)


def test_arrays_are_mapped_from_private_file_until_close(workers):
    values = np.arange(100_000.0)
    shared = workers.share_value({"x": values, "strided": values[::7], "empty": values[:0]})

    def sum_and_overwrite(data):
        total = data["x"].sum() + data["strided"].sum() + data["empty"].sum()
        data["x"][:] = 0
        return total, data["x"].flags.owndata

    assert run_call(workers, sum_and_overwrite, shared).value == (
        values.sum() + values[::7].sum(),
        False,
    )
    np.testing.assert_array_equal(shared.read_value()["x"], values)
    assert Path(shared.path).stat().st_mode & 0o077 == 0
    workers.close()
    assert not Path(shared.path).exists()


def test_exception_exit_and_crash_fail_only_their_call(workers):
    assert run_call(workers, int, "x").error.startswith("ValueError: invalid literal")
    assert run_call(workers, sys.exit, 4).error == "SystemExit: 4"
    assert run_call(workers, os._exit, 3).error.endswith("(exit status 3)")
    assert run_call(workers, print, "noise on standard output").error is None
    assert run_call(workers, abs, -2).value == 2


def test_timed_out_call_is_interrupted_or_killed(workers, monkeypatch):
    def run_forever():
        while True:
            time.sleep(0.01)

    first = run_call(workers, os.getpid).value
    with monkeypatch.context() as patch:
        patch.setattr(process_pool, "KILL_TIMEOUT", TIMEOUT_SECONDS)
        assert run_call(workers, run_forever, timeout=0.05).error == TIMEOUT_ERROR
    assert run_call(workers, os.getpid).value == first
    blocked = run_call(workers, lambda: ctypes.PyDLL(None).sleep(1000), timeout=0.2)
    assert blocked.error == TIMEOUT_ERROR
    assert run_call(workers, os.getpid).value != first
    assert not psutil.pid_exists(first)


@pytest.mark.slow
def test_slow_startup_consumes_neither_timeout_nor_minimum_work_time(monkeypatch):
    Path("slow_start.py").write_text("import time; time.sleep(1.2)")
    monkeypatch.syspath_prepend(".")
    with closing(LocalWorkers(1, ["slow_start"])) as workers:
        assert run_call(workers, abs, -1, timeout=1).value == 1
    process_pool.get_pool().close()
    context = SearchContext(budget=Budget(1))
    with context.open_workers(["slow_start"]):
        assert 0 < context.get_remaining_seconds() <= 0.5


def test_reused_worker_inherits_current_environment(monkeypatch):
    def get_environment():
        import sklearn

        output = sklearn.get_config()["transform_output"]
        return os.getpid(), Path.cwd(), os.environ.get("FLAVOUR"), output

    pid, *_ = run_in_worker(get_environment)
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    monkeypatch.setenv("FLAVOUR", "mint")
    with sklearn.config_context(transform_output="pandas"):
        assert run_in_worker(get_environment) == (pid, Path.cwd(), "mint", "pandas")
    monkeypatch.delenv("FLAVOUR")
    assert run_in_worker(get_environment) == (pid, Path.cwd(), None, "default")


def test_edited_module_restarts_worker(monkeypatch):
    Path("mine/deep").mkdir(parents=True)
    Path("mine/__init__.py").touch()
    source = Path("mine/deep/model.py")
    source.write_text("def answer(): return 1")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        module = importlib.import_module("mine.deep.model")
    assert run_in_worker(module.answer) == 1  # although its directory has left sys.path
    source.write_text("def answer(): return 22")
    assert run_in_worker(importlib.reload(module).answer) == 22


def test_pool_is_thread_safe_and_idle_workers_exit(monkeypatch):
    monkeypatch.setattr(process_pool, "IDLE_TIMEOUT", 0.2)
    with ThreadPoolExecutor(3) as threads:
        results = list(
            threads.map(lambda n: run_in_worker(lambda: (n * n, os.getpid())), range(12))
        )
    assert [square for square, _ in results] == [n * n for n in range(12)]
    wait_until(lambda: not any(is_alive(pid) for _, pid in results))


def test_worker_startup_failure_raises_error(monkeypatch):
    monkeypatch.setattr(process_pool, "_pools", {})
    monkeypatch.setattr(process_pool, "BOOTSTRAP", "raise SystemExit(9)")
    with pytest.raises(RunError, match="9") as excinfo:
        run_in_worker(abs, 1)
    assert excinfo.value.code == "worker_start_failed"


def test_job_count_respects_cpu_quota_and_joblib_limit(monkeypatch):
    monkeypatch.setattr("evorun.runtime.process_pool.cpu_count", lambda: 6)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert [resolve_job_count(n) for n in (None, 24, 3, -1, -2, -9)] == [6, 6, 3, 6, 5, 1]
    monkeypatch.setattr("multiprocessing.parent_process", object)
    assert [resolve_job_count(n) for n in (None, 4)] == [2, 4]
    assert run_in_worker(resolve_job_count, -1) == 1


def test_killed_parent_leaves_no_worker_or_file():
    parent = start_script("""
import ctypes, os
from evorun.runtime.process_pool import LocalWorkers
workers = LocalWorkers(1)
shared = workers.share_value([1])
def block(_):
    open("blocked", "w").close()
    ctypes.PyDLL(None).sleep(1000)
workers.submit(block, shared)
while not os.path.exists("blocked"):
    workers.collect_results(0.05)
print(shared.path, flush=True)
workers.collect_results(1000)
""")
    path = Path(parent.stdout.readline().decode().strip())
    children = psutil.Process(parent.pid).children()
    assert path.exists() and len(children) == 2
    parent.kill()
    parent.communicate()
    wait_until(lambda: not (path.exists() or any(is_alive(child.pid) for child in children)))


@pytest.mark.slow
def test_script_without_main_guard_fits_local_estimator_after_openmp():
    """Also from a forked daemon, and without what macOS or Windows lack."""
    process = start_script("""
import multiprocessing, os
import numpy as np
from lightgbm import LGBMRegressor
from sklearn.linear_model import Ridge
from evorun import EDGERegressor
from evorun.runtime.process_pool import LocalWorkers

class Own(Ridge):
    pass

def ask(_):
    workers = LocalWorkers(1)
    workers.submit(os.getppid)
    return workers.collect_results(100)[0].value == os.getpid()

x = np.random.default_rng(0).normal(size=(200, 2))
y = x[:, 0]
LGBMRegressor(n_jobs=2, verbose=-1).fit(x, y)
fork = os.fork
del os.fork, os.getuid
model = EDGERegressor(reservoir=[LGBMRegressor(n_estimators=5), Own()], n_jobs=1, generations=1)
print(model.fit(x, y).failures_, model.score(x, y) > 0.99)
os.fork = fork
with multiprocessing.get_context("fork").Pool(1) as daemons:
    print(daemons.map(ask, [0]))
""")
    assert process.communicate(timeout=TIMEOUT_SECONDS)[0] == b"[] True\n[True]\n"


def test_cancellation_in_finalizer_prints_nothing(capfd, monkeypatch):
    def run_slow_finalizer():
        class Slow:
            def __del__(self):
                while True:
                    time.sleep(0.01)

        Slow()

    monkeypatch.setattr(
        process_pool, "_pools", {}
    )  # a new worker writes to this test's standard error
    with closing(LocalWorkers(1)) as new_workers:
        assert run_call(new_workers, run_slow_finalizer, timeout=0.3).error == TIMEOUT_ERROR
        assert run_call(new_workers, abs, -1).value == 1
    process_pool.get_pool().close()
    assert "Traceback" not in capfd.readouterr().err


def test_sklearn_imports_scipy_stats_on_first_use(monkeypatch):
    Path("sklearn").mkdir()
    Path("sklearn/__init__.py").touch()
    Path("sklearn/ranks.py").write_text("import colorsys\nfrom scipy.stats import rankdata\n")
    Path("scipy").mkdir()
    Path("scipy/__init__.py").touch()
    Path("scipy/stats.py").write_text("rankdata = 7\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sklearn, "get_config", None)
    monkeypatch.setattr(process_pool, "_pools", {})

    def inspect_imports():
        loaded = [name for name in ("colorsys", "scipy.stats") if name in sys.modules]
        return loaded, sys.modules["sklearn.ranks"].rankdata, sys.get_lazy_imports()

    with closing(process_pool.get_pool()), closing(LocalWorkers(1, ["sklearn.ranks"])) as workers:
        assert run_call(workers, inspect_imports).value == (["colorsys"], 7, "normal")
