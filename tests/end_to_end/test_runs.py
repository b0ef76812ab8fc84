"""Budgets, failures, signals and resuming, with real processes."""

import errno
import json
import os
import shutil
import signal
from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    QUICK_ENGINES,
    ROOT,
    both_engines,
    make_classification_frame,
    make_regression_frame,
    read_scores,
    run_cli,
    run_spec,
    start_cli,
    write_spec,
)
from process_helpers import (
    ALLOW,
    build_edge_engine,
    list_live_processes,
    read_metadata,
    read_predictions,
    wait_for_exit,
    wait_until,
)

import evorun
from evorun.errors import Interrupted
from evorun.experiment.plan import Plan
from evorun.experiment.runner import RunOptions
from evorun.experiment.spec_document import SpecDocument
from evorun.storage.checkpoints import Checkpoints

LONG_ENGINES = {
    "edge": QUICK_ENGINES["edge"] | {"generations": 120},
    "tree": {"kind": "tree", "generations": 60},
}
CHECKPOINTS = Checkpoints(Path("run/checkpoint"))


def run_until_disk_full(kind, full_at):
    """Run until the file `full_at` is written, or to the end if it is None."""
    replace = Path.replace

    def replace_or_fail(self, target):
        if target.name == full_at:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(self, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", replace_or_fail)
        patch.setenv("EVORUN_CACHE", "cache")
        result = run_spec(make_regression_frame(400), kind, status=1 if full_at else 0)
    assert ("No space left" in result.err) == bool(full_at)
    assert read_metadata()["status"] == ("failed" if full_at else "finished")


@pytest.fixture(scope="module")
def get_workspace(tmp_path_factory):
    """Return a function that caches the directory of `run_until_disk_full`, with its inputs."""

    @cache
    def create_workspace(kind, full_at=None):
        with chdir(directory := tmp_path_factory.mktemp("workspace")):
            run_until_disk_full(kind, full_at)
        return directory

    return create_workspace


def copy_workspace(directory):
    shutil.copytree(directory, ".", dirs_exist_ok=True)


@pytest.mark.slow
def test_blocking_fit_is_cancelled_at_the_deadline():
    """It would block for a minute. Alone, the repeat ends within the 3 s; 6 allows for load."""
    engine = build_edge_engine("faulty_estimators.Blocks", "linear", preset="paper", pool_size=2)
    run_spec(make_classification_frame(), "edge", out="warm-up")
    spec = write_spec(None, engine=engine, budget={"seconds": 3})
    run_cli("run", spec, "--out", "run", *ALLOW)
    assert (
        read_metadata()["timings"]["repeat_seconds"][0] < 6 and read_scores().accuracy["edge"] > 0.7
    )
    assert "faulty_estimators.Blocks" in [
        failure["model"] for failure in read_metadata()["failures"]
    ]


@pytest.mark.slow
def test_failed_fits_are_recorded_and_total_failure_reports_the_cause():
    spec = write_spec(
        make_classification_frame(),
        engine=build_edge_engine("faulty_estimators.Dies", "linear", folds=1),
    )
    run_cli("run", spec, "--out", "run", "--jobs", 1, *ALLOW)
    assert (
        read_metadata()["failures"][0]["model"] == "faulty_estimators.Dies"
        and read_scores().accuracy["edge"] > 0.9
    )
    spec = write_spec(None, engine=build_edge_engine("faulty_estimators.Raises"))
    assert "the flux is unbalanced" in run_cli("run", spec, "--out", "failed", *ALLOW, status=1).err
    assert read_metadata("failed")["status"] == "failed"


@pytest.mark.slow
@both_engines
def test_a_budgeted_run_replays_from_its_own_spec(kind):
    run_spec(make_regression_frame(1000), engine={"kind": kind}, budget={"seconds": 2}, refit=True)
    shutil.rmtree("cache", ignore_errors=True)
    run_cli("run", "run/spec.yaml", "--out", "again", "--jobs", 1)
    assert read_predictions() == read_predictions("again")
    np.testing.assert_array_equal(
        evorun.load("run").predict(make_regression_frame()),
        evorun.load("again").predict(make_regression_frame()),
    )


@pytest.mark.parametrize(
    ("kind", "signal_number"),
    [("edge", signal.SIGINT), ("edge", signal.SIGKILL), ("tree", signal.SIGTERM)],
)
@pytest.mark.slow
def test_resumed_run_equals_uninterrupted_run(kind, signal_number):
    """The two runs also differ in their jobs, hash seed and cache."""
    spec = write_spec(
        make_regression_frame(1000).assign(kind=list("pqrs") * 250), engine=LONG_ENGINES[kind]
    )
    run_cli("run", spec, "--out", "whole")
    process = start_cli(
        "run", spec, "--out", "run", "--jobs", 1, PYTHONHASHSEED="7", EVORUN_CACHE="own"
    )
    wait_until(lambda: len(CHECKPOINTS.load_state("search-0").get("history", [])) > 2)
    os.killpg(process.pid, signal_number)
    stderr = wait_for_exit(process, -signal_number if signal_number == signal.SIGKILL else 130)
    wait_until(lambda: not list_live_processes(process))
    assert read_metadata()["status"] == (
        "running" if signal_number == signal.SIGKILL else "interrupted"
    )
    if signal_number != signal.SIGKILL:
        assert "--resume" in stderr and "Traceback" not in stderr
        assert len(evorun.load("run").predict(make_regression_frame().assign(kind="p"))) == 200
    resume = "run", spec, "--out", "run", "--resume"
    assert run_cli(*resume, "--set", "seed=1", status=2).code == "spec_changed"
    assert "generation 0," not in run_cli(*resume).err
    assert (
        read_predictions() == read_predictions("whole") and read_metadata()["status"] == "finished"
    )
    assert Path("run/history.csv").read_bytes() == Path("whole/history.csv").read_bytes()
    make_regression_frame(1000, seed=1).assign(kind=list("pqrs") * 250).to_csv(
        "data.csv", index=False
    )
    assert run_cli(*resume, status=2).code == "data_changed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "full_at"),
    [("edge", "model.json"), ("tree", "predictions.csv"), ("edge", "report.html")],
)
def test_a_full_disk_leaves_a_run_that_resumes(kind, full_at, get_workspace):
    copy_workspace(get_workspace(kind, full_at))
    run_cli("run", "spec.yaml", "--out", "run", "--resume")
    assert read_predictions() == read_predictions(get_workspace(kind) / "run")


@pytest.mark.parametrize(
    ("kind", "full_at", "name"),
    [
        ("edge", "model.json", "search-0"),
        ("tree", "model.json", "search-0"),
        ("tree", "report.html", "result-0"),
    ],
)
@pytest.mark.slow
def test_invalid_checkpoint_restarts_the_search(kind, full_at, name, get_workspace):
    copy_workspace(get_workspace(kind, full_at))
    Path("run").rename("stopped")
    state = Checkpoints(Path("stopped/checkpoint")).load_state(name)
    invalid_values = [None, "text", [[1]], [{"a": None}], np.arange(3) + 10**6]
    assert len(state) > 1
    for index, key in enumerate(state):
        shutil.copytree("stopped", "run")
        CHECKPOINTS.save(name, state | {key: invalid_values[index % len(invalid_values)]})
        run_cli("run", "spec.yaml", "--out", "run", "--resume")
        assert read_predictions() == read_predictions(get_workspace(kind) / "run"), key
        shutil.rmtree("run")


def test_unfinished_run_of_format_1_restarts():
    shutil.copytree(ROOT / "tests/stored/formula", "run")
    shutil.copy(ROOT / "tests/stored/data.csv", ".")
    resume = "run", "run/spec.yaml", "--out", "run", "--resume"
    Path("run/run.json").write_text(json.dumps(read_metadata() | {"status": "interrupted"}))
    assert run_cli(*resume, "--set", "seed=99", status=2).code == "spec_changed"
    assert "restarts" in run_cli(*resume).err
    assert read_metadata()["status"] == "finished" and len(read_scores()) > 1


def test_it_runs_where_no_cache_can_be_written(monkeypatch):
    """A file stands where the folder should be, which stops root too."""
    Path("home").touch()
    monkeypatch.setenv("EVORUN_CACHE", "home/fits")
    run_spec(make_regression_frame(), "edge")
    assert read_metadata()["status"] == "finished"


@pytest.mark.slow
def test_kernels_compile_without_a_cache_directory():
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(evorun.__file__).parent, "site/evorun", ignore=skipped)
    for blocked in ("site/evorun/search/trees/__pycache__", "home"):
        Path(blocked).touch()
    env = {"PYTHONPATH": "site", "HOME": "home", "XDG_CACHE_HOME": "home", "NUMBA_CACHE_DIR": ""}
    spec = write_spec(
        make_regression_frame(), engine={"kind": "tree", "preset": "paper", "generations": 2}
    )
    assert "Compiling" in wait_for_exit(start_cli("run", spec, "--out", "run", **env))


def test_a_checkpoint_cannot_name_code_that_the_spec_does_not(get_workspace):
    copy_workspace(get_workspace("edge", "model.json"))
    state = CHECKPOINTS.load_state("search-0")
    state["members"][0] |= {"model": "subprocess.Popen", "settings": {"args": ["touch", "ran"]}}
    CHECKPOINTS.save("search-0", state)
    stderr = run_cli("run", "spec.yaml", "--out", "run", "--resume", status=2).err
    assert "subprocess.Popen" in stderr and not Path("ran").exists()


@pytest.mark.parametrize(
    "change", [{"member": -1}, {"predecessors": [9]}, {"trust": [[1, 2, 3]] * 2}]
)
def test_malformed_checkpoint_graph_restarts_the_search(change, get_workspace):
    copy_workspace(get_workspace("edge", "model.json"))
    state = CHECKPOINTS.load_state("search-0")
    state["graphs"][0][-1] |= change
    CHECKPOINTS.save("search-0", state)
    assert "restarts" in run_cli("run", "spec.yaml", "--out", "run", "--resume").err


def test_resume_retrains_a_deleted_model(get_workspace):
    copy_workspace(get_workspace("tree", "report.html"))
    shutil.rmtree("run/model")
    run_cli("run", "spec.yaml", "--out", "run", "--resume")
    assert len(evorun.load("run").predict(make_regression_frame())) == 200
    assert not CHECKPOINTS.path.exists()


def test_a_second_stop_without_the_cache_keeps_the_better_model():
    engine = QUICK_ENGINES["edge"] | {"preset": "paper", "pool_size": 3, "generations": 10**6}
    plan = Plan(
        SpecDocument.from_file(
            Path(write_spec(make_regression_frame(), engine=engine, budget={"seconds": 500}))
        )
    )

    def stop_when(condition):
        records = []
        options = RunOptions(
            resume=True,
            report_progress=records.append,
            is_stopped=lambda: any(map(condition, records)),
        )
        with pytest.raises(Interrupted):
            plan.run(Path("run"), options, None)
        return np.sqrt(
            np.mean(
                (evorun.load("run").predict(make_regression_frame()) - make_regression_frame().y)
                ** 2
            )
        )

    first = stop_when(lambda record: record.get("generation") == 3)
    shutil.rmtree("cache")
    assert stop_when(lambda record: record.get("fitted")) == first


def test_init_writes_to_standard_output_and_refuses_other_formats():
    make_regression_frame().to_csv("data.csv", index=False)
    init = "init", "data.csv", "--target", "y", "-o"
    assert run_cli(*init, "-").out.count("path: data.csv") == 1
    assert run_cli(*init, "spec.png", status=2).code == "unsupported_suffix"
    assert [path.name for path in Path().iterdir()] == ["data.csv"]


def test_a_sweep_checks_its_listing_and_follows_no_link():
    run_spec(make_regression_frame(), "edge", sweep={"engine.population": [4, 6]})
    resume = "run", "spec.yaml", "--out", "run", "--resume"
    Path("run/002").rename("elsewhere")
    Path("run/002").symlink_to("../elsewhere")
    assert run_cli(*resume, status=2).code == "protected_file"
    assert "Winner" in run_cli("compare", "run").out
    Path("run/002").unlink()
    Path("run/sweep.json").write_text("{")
    for command in (resume, ("compare", "run")):
        assert run_cli(*command, status=2).code == "corrupt_file"


def test_resume_accepts_a_newer_key_at_its_default(get_workspace):
    copy_workspace(get_workspace("tree"))
    before = json.loads(Path("run/run.json").read_text())
    del before["spec"]["level"]
    Path("run/run.json").write_text(json.dumps(before))
    resume = ["run", "spec.yaml", "--out", "run", "--resume"]
    assert "'level'" in run_cli(*resume, "--set", "level=0.5", status=2).err
    before["spec"]["level"] = 0.9
    del before["spec"]["threshold"], before["spec"]["split.fixed"]
    Path("run/run.json").write_text(json.dumps(before))
    assert "already finished" in run_cli(*resume).err
