"""A run folder is untrusted: links, foreign files and damage."""

import json
import os
import shutil
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import ROOT, expect_error

from evorun.storage.checkpoints import Checkpoints
from evorun.storage.fit_cache import FitCache
from evorun.storage.run_directory import LOCK_NAME, RunDirectory
from evorun.tasks.run_metadata import RunMetadata

RUN = Path("run")
METADATA = RunMetadata(status="interrupted", spec={})


@pytest.fixture
def stopped():
    directory = RunDirectory(RUN)
    directory.acquire_directory(resume=False)
    directory.write_metadata(METADATA)
    directory.write_file("metrics.csv", "ours")
    directory.close()
    return RunDirectory(RUN)


@pytest.fixture
def finished():
    shutil.copytree(ROOT / "tests/stored/formula", RUN)
    return RunDirectory(RUN)


def test_one_run_at_a_time_and_no_lock_is_left(stopped):
    assert stopped.acquire_directory(resume=True)
    with expect_error("run_locked"):
        RunDirectory(RUN).acquire_directory(resume=True)
    stopped.close()
    assert {path.name for path in RUN.iterdir()} == {"run.json", "metrics.csv"}


@pytest.mark.parametrize("name", [".partial-notes", "thesis.tex"])
def test_directory_with_other_files_is_rejected(name):
    RUN.mkdir()
    (RUN / name).touch()
    with expect_error("output_exists"):
        RunDirectory(RUN).acquire_directory(resume=True)
    assert [path.name for path in RUN.iterdir()] == [name]


@pytest.mark.parametrize("name", ["model", "checkpoint", "002", LOCK_NAME])
@pytest.mark.parametrize("target", ["elsewhere", "elsewhere/file", "nowhere"])
def test_a_link_where_a_run_writes_is_refused(stopped, name, target):
    Path("elsewhere").mkdir()
    Path("elsewhere/file").write_text("kept")
    (RUN / name).symlink_to(Path(target).resolve())
    with expect_error("protected_file", name):
        stopped.acquire_directory(resume=True)
    assert Path("elsewhere/file").read_text() == "kept" and not Path("nowhere").exists()


def test_a_resumed_run_touches_only_its_own_files(stopped):
    stopped.checkpoints.save("search-0", {})
    foreign = ["report.html", ".partial-notes", "checkpoint/mine-1.npz"]
    for name in (*foreign, f".partial-{'a' * 32}"):
        (RUN / name).write_text("kept")
    stopped.acquire_directory(resume=True)
    stopped.write_metadata(METADATA)
    stopped.write_file("metrics.csv", "ours again")
    with expect_error("protected_file"):
        stopped.write_file("report.html", "ours")
    stopped.checkpoints.delete_all()
    stopped.close()
    remaining = {str(path.relative_to(RUN)) for path in RUN.rglob("*") if path.is_file()}
    assert remaining == {*foreign, "run.json", "metrics.csv"}
    assert {(RUN / name).read_text() for name in foreign} == {"kept"}


def test_the_cache_evicts_only_its_own_entries(monkeypatch):
    monkeypatch.setenv("EVORUN_CACHE_MB", "0.001")
    cache = FitCache()
    cache.directory.mkdir()
    (cache.directory / "morning-ride.fit").write_bytes(bytes(5000))
    for key in "abc":
        cache.store_entry(key, bytes(600))
    assert (cache.directory / "morning-ride.fit").exists()
    assert [cache.get_entry(key) for key in "ac"] == [None, bytes(600)]


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\0", b"[]", b'{"a": 1}', b"[" * 99_999, None])
def test_corrupt_file_is_rejected(finished, content):
    readers = {"sweep.json": finished.list_runs, "metrics.csv": finished.read_metrics}
    for name, reader in (readers | {"run.json": finished.read_metadata}).items():
        (RUN / name).unlink(missing_ok=True)
        if content is None:
            os.mkfifo(RUN / name)
        else:
            (RUN / name).write_bytes(content)
        with expect_error("not_regular_file" if content is None else "corrupt_file", name):
            reader()


@pytest.mark.parametrize("key", ["format", "status", "spec", "selection", "failures", "importance"])
def test_invalid_metadata_value_is_rejected(finished, key):
    metadata = finished.read_metadata().model_dump()
    for value in (None, "text", [["nested"]], {"a": "b"}):
        (RUN / "run.json").write_text(json.dumps(metadata | {key: value}))
        with expect_error("corrupt_file", "run.json"):
            finished.read_metadata()


def test_non_numeric_score_is_rejected(finished):
    finished.read_metrics().assign(rmse="good").to_csv(RUN / "metrics.csv", index=False)
    with expect_error("corrupt_file", "rmse"):
        finished.read_metrics()


def test_a_drawing_stays_valid_whatever_its_text(stopped):
    stopped.write_file("test.svg", "<svg><text>a\x1b[31m\0\uffff b</text></svg>")
    assert ElementTree.parse(RUN / "test.svg").find("text").text == "a?[31m?? b"


def test_a_changed_byte_of_a_checkpoint_never_gives_another_state():
    checkpoints = Checkpoints(Path("checkpoint"))
    checkpoints.save("search-0", {"nodes": np.arange(5), "history": [1, 2]})
    path = checkpoints.path / "search-0.npz"
    content = path.read_bytes()
    for index in range(len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x55]) + content[index + 1 :])
        state = checkpoints.load_state("search-0")
        assert state.get("history", [1, 2]) == [1, 2]
        assert list(state.get("nodes", range(5))) == [0, 1, 2, 3, 4]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("json.npy", bytes(10**6))
    assert checkpoints.load_state("search-0") == {}


def test_invalid_state_restarts_the_search():
    checkpoints, messages = Checkpoints(Path("checkpoint")), []

    def run_search(state):
        return state.get("generation", 0) + 1

    for saved, expected in ((4, 5), ("four", 1)):
        checkpoints.save("search-0", {"generation": saved})
        assert checkpoints.resume_search("search-0", run_search, messages.append) == expected
    assert len(messages) == 1 and "search-0" in messages[0]
