import gc
import io
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import typer.main
import yaml

from evorun.cli.main import main
from evorun.data import named_datasets
from evorun.errors import EvorunError
from evorun.runtime import process_pool
from evorun.search import fingerprint

gc.set_threshold(50_000)  # as `main` does; the default slows collection and kernel compilation

ROOT = Path(__file__).parents[1]
QUICK_ENGINES = {
    "edge": {
        "kind": "edge",
        "pool_size": 3,
        "generations": 2,
        "reservoir": [
            {"model": "linear"},
            {"model": "knn"},
            {"model": "decision_tree", "settings": {"max_depth": 4}},
        ],
    },
    # Only sums and products: on a few columns, fitting the other listed forms doubles a run's time.
    "tree": {"kind": "tree", "generations": 5, "operators": []},
}
ALL_OPERATOR_ENGINES = QUICK_ENGINES | {"tree": {"kind": "tree", "generations": 5}}
both_engines = pytest.mark.parametrize("kind", ["edge", "tree"])


def require_dataset(name):
    is_missing = not all(
        path.exists() for path in named_datasets.get_file_paths(named_datasets.get_card(name))
    )
    return pytest.mark.skipif(is_missing, reason=f"needs `evorun data fetch {name}`")


@pytest.fixture(scope="session", autouse=True)
def skip_repeated_costs():
    """Skip disk flushes, and reuse idle workers, the argument parser and the source's digest."""
    hash_package = fingerprint.hash_package
    digests = {fingerprint.PACKAGE_DIRECTORY: hash_package(fingerprint.PACKAGE_DIRECTORY)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr(process_pool, "IDLE_TIMEOUT", 3600)
        patch.setattr(typer.main, "get_command", cache(typer.main.get_command))
        patch.setattr(
            fingerprint, "hash_package", lambda path: digests.get(path) or hash_package(path)
        )
        yield


@pytest.fixture
def tmp_path(tmp_path_factory):
    """Replace pytest's fixture, which lists all earlier tests' directories to number a new one."""
    return Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    if data := os.environ.get("EVORUN_DATA"):
        monkeypatch.setenv("EVORUN_DATA", str(Path(data).resolve()))
    monkeypatch.setenv("EVORUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.chdir(tmp_path)


def run_cli(*args, status=0):
    """Run a command in this process, and return its `out`, `err` and error `code`."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    original_argv, sys.argv = sys.argv, ["evorun", *map(str, args)]
    try:
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exit_info:
            main()
    finally:
        sys.argv = original_argv
    assert (exit_info.value.code or 0) == status, err.getvalue()
    code = re.search(r"\[([a-z_]+)\]\s*$", err.getvalue()) if status else None
    return SimpleNamespace(
        out=out.buffer.getvalue().decode(), err=err.getvalue(), code=code and code[1]
    )


@contextmanager
def expect_error(code, *fragments):
    """Expect an error with `code`, whose message contains each of the user's `fragments`."""
    with pytest.raises(EvorunError) as excinfo:
        yield
    assert excinfo.value.code == code, str(excinfo.value)
    assert all(str(fragment) in str(excinfo.value) for fragment in fragments), str(excinfo.value)


def start_cli(*args, **env):
    """Start a command in a subprocess."""
    command = [sys.executable, "-m", "evorun", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        command, text=True, env=os.environ | env, start_new_session=True, **pipes
    )


def write_spec(frame, kind="tree", data=None, name="spec", **keys):
    if frame is not None:
        frame.to_csv("data.csv", index=False)
    spec = {
        "data": {"path": "data.csv", "target": "y"} | (data or {}),
        "engine": QUICK_ENGINES[kind],
    } | keys
    Path(f"{name}.yaml").write_text(yaml.safe_dump(spec))
    return f"{name}.yaml"


def run_spec(frame, kind="tree", data=None, out="run", status=0, **keys):
    return run_cli("run", write_spec(frame, kind, data, **keys), "--out", out, status=status)


def parse_csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def read_metadata(directory="run"):
    return json.loads(Path(directory, "run.json").read_text())


def predict_frame(frame, *args):
    frame.to_csv("new.csv", index=False)
    result = run_cli("predict", "run", "new.csv", *args)
    return parse_csv(result.out), result.err


def read_scores(directory="run"):
    return pd.read_csv(f"{directory}/metrics.csv").set_index("model")


def make_regression_frame(row_count=200, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, 3)).round(3), columns=["a", "b", "c"])
    return frame.assign(
        y=(3 * frame.a + frame.a * frame.b + rng.normal(0, 0.1, row_count)).round(3)
    )


def make_classification_frame(row_count=200, seed=0):
    frame = make_regression_frame(row_count, seed)
    return frame.assign(y=np.where(frame.y > 0, "yes", "no"))
