import shutil
from pathlib import Path

from conftest import make_regression_frame, run_spec

from evorun.storage.fit_cache import FitCache


def test_the_cache_keeps_its_limit_and_drops_what_is_damaged(monkeypatch):
    monkeypatch.setenv("EVORUN_CACHE_MB", "1")
    cache = FitCache()
    for index in range(30):
        cache.store_entry(f"k{index}", bytes([index]) * 100_000)
        assert sum(path.stat().st_size for path in cache.directory.iterdir()) <= 2**20
    assert cache.get_entry("k0") is None and cache.get_entry("k29") == bytes([29]) * 100_000
    shutil.copy(cache._get_entry_path("k29"), cache._get_entry_path("k28"))
    assert cache.get_entry("k28") is None


def test_the_cache_never_serves_other_data_and_refits_damage():
    frame = make_regression_frame()
    run_spec(frame, "edge")
    first = set(Path("cache").iterdir())
    for path in first:
        path.write_bytes(path.read_bytes()[:-9] + b"corrupted")
    run_spec(frame, "edge", out="again")
    assert Path("again/predictions.csv").read_bytes() == Path("run/predictions.csv").read_bytes()
    run_spec(frame.assign(c=frame.c + 1e-9), "edge", out="other")
    assert len(set(Path("cache").iterdir())) == 2 * len(first)
