"""The files that `-o` must not replace: a command's inputs, a run's files and its training data."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from evorun.data.readers.table_reader import STDIN
from evorun.errors import InputError
from evorun.storage.file_io import read_file
lazy from evorun.data import named_datasets

RUN_FILE_NAME = re.compile(
    r"(run|sweep)\.json|spec\.yaml|(metrics|sweep)\.md|report\.html|(train|test)\.svg"
    r"|(metrics|predictions|history|training|by_step|by_series|by_level|shown)\.csv"
)


def check_overwrite(path: Path, inputs: list[Path]) -> None:
    """Raise InputError unless `path` may be written by a command that reads `inputs`."""
    if path.is_dir():
        raise InputError(f"-o {path} is a directory, not a file", code="invalid_output")
    if path.exists() and not path.is_file():
        return
    if role := _describe_protected_file(Path(os.path.realpath(path)), inputs):
        raise InputError(f"-o {path} would overwrite {role}", code="protected_file")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"-o {path} is read-only", code="protected_file")


def _describe_protected_file(path: Path, inputs: list[Path]) -> str | None:
    if _is_run_file(path):
        return "a file of a run"
    runs = [input_path for input_path in inputs if _find_run_directory(input_path)]
    sources = [source for run in runs for source in _list_source_files(run)]
    if any(_contains_file(source, path) for source in sources):
        return "the spec or the data that the run was trained on"
    for input_path in inputs:
        is_stdin = input_path == STDIN and is_open_as(path, 0)
        if is_stdin or (input_path not in runs and _contains_file(input_path, path)):
            return "the input"
    return None


def _contains_file(input_path: Path, path: Path) -> bool:
    """Return True if `path` is `input_path`, or a file under that directory."""
    with suppress(OSError, ValueError):
        return path.exists() and any(map(input_path.samefile, (path, *path.parents)))
    return False


def _is_run_file(path: Path) -> bool:
    """Names are compared without case, as the default file systems of Windows and macOS do."""
    directory = path.parent
    name = path.name.casefold()
    if (
        directory.name.casefold() in ("model", "checkpoint")
        and (directory.parent / "run.json").exists()
    ):
        return True
    if RUN_FILE_NAME.fullmatch(name):
        return (directory / "run.json").exists() or (directory / "sweep.json").exists()
    return name in map(str.casefold, _filter_strings(_try_read_metadata(directory).get("files")))


def _find_run_directory(path: Path) -> Path | None:
    """Return the run directory of `path`, which may be the run's `model` directory."""
    if not ((path / "model.json").exists() or (path / "run.json").exists()):
        return None
    return path if (path / "run.json").exists() else path.resolve().parent


def _list_source_files(run: Path) -> list[Path]:
    """Return the spec and the data files that a run's metadata names."""
    directory = _find_run_directory(run) or run
    metadata = _try_read_metadata(directory)
    spec = metadata["spec"] if isinstance(metadata.get("spec"), dict) else {}
    names = _filter_strings(
        [metadata.get("spec_file"), spec.get("data.path"), spec.get("data.test_path")]
    )
    paths = [directory / name for name in names]
    if spec.get("data.name"):
        card = named_datasets.load_cards().get(str(spec["data.name"]))
        paths += named_datasets.get_file_paths(card) if card else []
    return paths


def _try_read_metadata(directory: Path) -> dict[str, Any]:
    """Return `run.json`, or nothing if it is unreadable. A model predicts without it."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads(read_file(directory / "run.json")))
    return {}


def _filter_strings(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []


def is_open_as(path: Path, descriptor: int) -> bool:
    """Return True if the file descriptor `descriptor` refers to `path`."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
