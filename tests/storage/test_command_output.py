"""What `-o` writes, and what it refuses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import expect_error

from evorun.errors import InputError
from evorun.storage.command_output import CommandOutput

CHUNKS = [
    pd.DataFrame({"id": pd.array([None, None], object), "prediction": [1.5, 2.0]}),
    pd.DataFrame({"id": ["007", 'a,"b"\tc'], "prediction": [float("nan"), -4.0]}),
]
RUN, INPUT = Path("run"), Path("new.csv")


@pytest.fixture
def files():
    """The content of each file that no output may replace."""
    spec = {"data.path": str(Path("train.csv").resolve()), "data.test_path": "../test.csv"}
    metadata = {"spec": spec, "spec_file": str(Path("spec.txt").resolve()), "files": ["extra.csv"]}
    contents = dict.fromkeys(["train.csv", "test.csv", "new.csv", "spec.txt"], "kept")
    contents |= {f"{run}/run.json": json.dumps(metadata) for run in ("run", "other")}
    for name in ("run/metrics.csv", "run/extra.csv", "run/model/x.csv", "other/predictions.csv"):
        contents[name] = "kept"
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    return contents


def test_no_input_and_no_file_of_a_run_is_replaced(files):
    for index, name in enumerate(files):
        Path(f"link{index}.csv").symlink_to(name)
        for path in (name, f"run/../{name}", f"link{index}.csv"):
            with expect_error("protected_file"):
                CommandOutput.prepare_table(Path(path), [RUN, INPUT])


def test_other_names_are_replaced_and_stay_private(files):
    path = RUN / "mine.csv"
    path.touch(0o600)
    CommandOutput.prepare_table(path, [RUN, INPUT]).write_table(CHUNKS)
    assert len(pd.read_csv(path)) == 4 and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "name", ["x.csv", "x.CSV.gz", "x.csv.bz2", "x.tsv", "x.tsv.xz", "x.parquet", "x", "x.20240131"]
)
def test_a_suffix_gives_its_format(name):
    CommandOutput.prepare_table(Path(name)).write_table(iter(CHUNKS))
    if "parquet" in name:
        actual = pd.read_parquet(name)
    else:
        actual = pd.read_csv(name, sep="\t" if "tsv" in name else ",", dtype={"id": "str"})
    pd.testing.assert_frame_equal(
        actual, pd.concat(CHUNKS, ignore_index=True).astype({"id": "str"})
    )


@pytest.mark.parametrize("name", ["x.xlsx", "x.png", "x.json", "x.csv.zip", "x.json.gz", "x.yaml"])
def test_any_other_format_is_refused(name):
    with expect_error("unsupported_suffix"):
        CommandOutput.prepare_table(Path(name))
    with expect_error("unsupported_suffix", ".py"):
        CommandOutput.prepare_text(Path(name), [".py"])


def test_a_failure_midway_keeps_the_old_file():
    def iter_chunks():
        yield CHUNKS[0]
        raise InputError("an invalid row", code="invalid_number")

    Path("x.csv").write_text("old")
    with pytest.raises(InputError):
        CommandOutput.prepare_table(Path("x.csv")).write_table(iter_chunks())
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_files_that_the_shell_has_opened_are_appended_to():
    with Path("log").open("a") as log, Path("other").open("a") as other:
        for file in (log, other):
            print("before", file=file, flush=True)
        names = ["-", "/dev/stdout", "/dev/stderr", f"/dev/fd/{other.fileno()}"]
        code = (
            "from pathlib import Path; from evorun.storage.command_output import CommandOutput\n"
            f"for name in {names}:\n "
            "CommandOutput.prepare_text(Path(name), []).write_text('line\\n')"
        )
        streams = {"stdout": log, "stderr": other, "pass_fds": [other.fileno()]}
        subprocess.run([sys.executable, "-c", code], check=True, **streams)
    assert {path.name: path.read_text() for path in Path().iterdir()} == dict.fromkeys(
        ["log", "other"], "before\nline\nline\n"
    )


def test_a_terminal_gets_no_escape_code_and_a_file_gets_the_cell():
    table = pd.DataFrame({"\x1b[2Jname": ["\x1b]0;title\x07", "\x9b31m"]})
    screen, terminal = os.openpty()
    CommandOutput.prepare_table(Path(os.ttyname(terminal))).write_table([table])
    displayed = b""
    while b"31m" not in displayed:
        displayed += os.read(screen, 1000)
    assert displayed.decode().replace('"', "").split() == ["?[2Jname", "?]0;title?", "?31m"]
    CommandOutput.prepare_table(Path("x.csv")).write_table([table])
    pd.testing.assert_frame_equal(pd.read_csv("x.csv"), table)
