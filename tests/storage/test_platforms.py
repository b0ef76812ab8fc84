"""Spreadsheet formulas in CSV output, full disks, and other platforms' file systems and shells."""

import errno
import fcntl
import io
import re
import resource
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import expect_error

from evorun.cli.terminal import format_command
from evorun.errors import InputError
from evorun.storage.command_output import CommandOutput
from evorun.storage.file_io import to_csv_bytes
from evorun.storage.run_directory import LOCK_NAME, RunDirectory
from evorun.tasks.run_metadata import RunMetadata

FORMULAS = ["=1+1", "x;=1+1;", "-E1", "+e5", "a\t@b", "a\n=1+1", "-1+1", "'=1", 'x;"=1"']


@pytest.mark.parametrize("separator", ",\t")
def test_no_cell_starts_a_formula_at_any_delimiter(separator):
    frame = pd.DataFrame({"n": 1, "x;=2": FORMULAS, "-E1": pd.Categorical(FORMULAS)})
    text = to_csv_bytes(frame, separator=separator).decode()
    assert not re.search(r'(^|[,;\t\n])"*[-=+@]', text)


def test_signed_numbers_and_plain_text_are_not_escaped():
    cells = ["-1", "+1.5e-3", "-1,5", "-", "a-b", "a;b", "1;-2", "it's"]
    assert pd.read_csv(io.BytesIO(to_csv_bytes(pd.DataFrame({"x": cells})))).x.tolist() == cells


def test_run_table_returns_unescaped_text():
    frame = pd.DataFrame({"=name": [*FORMULAS, None]}).assign(n=1)
    Path("table.csv").write_bytes(to_csv_bytes(frame))
    pd.testing.assert_frame_equal(RunDirectory(Path()).read_table("table.csv"), frame)


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_short_write_to_stdout_exits_with_1(monkeypatch, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    with Path("out").open("wb") as file:
        result = subprocess.run(
            [sys.executable, "-B", "-m", "evorun", "--version"],
            stdout=file,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5, 5)),
        )
    assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_resume_without_flock(monkeypatch, error_number):
    def fail_flock(*_):
        raise OSError(error_number, "flock is not supported")

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    run = RunDirectory(Path("run"))
    run.acquire_directory(resume=False)
    run.write_metadata(RunMetadata(status="running", spec={}))
    if error_number == errno.ENOSYS:
        with pytest.raises(InputError) as excinfo:
            RunDirectory(run.path).acquire_directory(resume=True)
        assert excinfo.value.code == "run_locked"
    record = (run.path / LOCK_NAME).read_text()
    run.close()
    with subprocess.Popen(["true"]) as exited:
        pass
    (run.path / LOCK_NAME).write_text(re.sub(r"\d+", str(exited.pid), record, count=1))
    assert run.acquire_directory(resume=True)
    run.close()
    assert [path.name for path in run.path.iterdir()] == ["run.json"]


@pytest.mark.parametrize("name", ["Predictions.csv", "EXTRA.csv", "Model/x.csv"])
def test_run_files_are_protected_in_any_case(name):
    Path("run").mkdir()
    Path("run/run.json").write_text('{"files": ["extra.csv"]}')
    with expect_error("protected_file"):
        CommandOutput.prepare_table(Path("run", name))


def test_command_is_quoted_for_the_platform(monkeypatch):
    arguments = ["evorun", r"C:\my runs", r"D:\a.yaml", "a&b", "lags=[1,2]"]
    assert format_command(arguments[:2]) == r"evorun 'C:\my runs'"
    monkeypatch.setattr(sys, "platform", "win32")
    assert format_command(arguments) == r'evorun "C:\my runs" D:\a.yaml "a&b" "lags=[1,2]"'
