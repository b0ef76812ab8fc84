"""A run directory: its lock, its files and its checkpoints.

A directory is untrusted. Only files that a run wrote are deleted or overwritten, and all that is
read is validated.
"""

import errno
import io
import json
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from evorun.errors import InputError
from evorun.formatting import replace_control_characters
from evorun.storage.checkpoints import Checkpoints
from evorun.storage.file_io import (
    TEMPORARY_NAME,
    CorruptFileError,
    read_file,
    unescape_formulas,
    write_file,
)
from evorun.storage.metadata_migration import migrate_metadata
from evorun.storage.model_io import FORMAT_VERSION, check_format
from evorun.tasks.run_metadata import RunMetadata

DEFAULT_RUNS_PATH = Path("results/runs")
LOCK_NAME = ".evorun.lock"
LOCK_CONTENT = re.compile(rb"(\d+\n.*)?", re.DOTALL)  # empty, or a soft lock's PID and host
MAX_LOCK_BYTES = 1024
FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
SUBDIRECTORY_NAME = re.compile(r"model|checkpoint|\d{3,}")  # the numbers are a sweep's runs
DOCUMENT_SUFFIXES = (".md", ".html", ".svg")  # displayed, so control characters are replaced


def generate_run_path(name: str) -> Path:
    return DEFAULT_RUNS_PATH / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{uuid.uuid4().hex[:6]}"


def find_latest_run_path(name: str) -> Path | None:
    return max(DEFAULT_RUNS_PATH.glob(f"????????-??????-{name}-??????"), default=None)


def _is_lock_file(path: Path) -> bool:
    is_small = path.is_file() and path.stat().st_size <= MAX_LOCK_BYTES
    return is_small and bool(LOCK_CONTENT.fullmatch(path.read_bytes()))


def _acquire_lock(path: Path) -> BaseFileLock:
    """Lock with `flock`, or with a PID file on a file system that lacks it."""
    lock: BaseFileLock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=1)  # a killed process holds the lock until it has exited
    except OSError as error:
        if error.errno not in FLOCK_UNSUPPORTED:
            raise
        if path.exists() and not path.stat().st_size:  # left by the attempt above
            path.unlink(missing_ok=True)
        lock = SoftFileLock(path, thread_local=False)
        lock.acquire(timeout=1)
    return lock


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoint")
        self._lock: BaseFileLock | None = None
        self._metadata: RunMetadata | None = None  # as this process last wrote it
        self._written_names: set[str] = set()  # including those from before a resume

    def acquire_directory(self, resume: bool, marker: str = "run.json") -> bool:
        """Lock the directory for this process, and return True if it already holds a run."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a directory", code="invalid_output")
        self.path.mkdir(parents=True, exist_ok=True)
        if not (self.path / LOCK_NAME).exists():
            # before a lock file is created in an unrelated directory
            self._check_contents(resume, marker)
        self._lock_directory()
        resumed = self._check_contents(resume, marker)
        if resumed and marker == "run.json":
            # Format 1 kept no list of its files.
            files = self.read_metadata().files
            self._written_names = self._list_names() if files is None else set(files)
        for directory in (self.path, self.path / "model", self.checkpoints.path):
            for path in directory.glob(".*"):
                if TEMPORARY_NAME.fullmatch(path.name) and not path.is_dir():
                    path.unlink()
        return resumed

    def close(self) -> None:
        if self._lock:
            with suppress(OSError):  # Windows cannot remove it while it is open
                (self.path / LOCK_NAME).unlink()
            self._lock.release()
            self._lock = None

    def read_metadata(self) -> RunMetadata:
        """Return the validated content of `run.json`."""
        if not (self.path / "run.json").exists():
            raise InputError(f"{self.path} is not a run directory", code="run_not_found")
        metadata = self._read_json("run.json", dict[str, Any])
        format_version = metadata.get("format")
        if type(format_version) is not int or format_version < 1:
            raise CorruptFileError(self.path / "run.json", "`format` is invalid")
        check_format(self.path, format_version)
        with self._report_corruption("run.json"):
            is_old = format_version < 3
            return RunMetadata.model_validate(migrate_metadata(metadata) if is_old else metadata)

    def read_sweep(self) -> dict[str, dict[str, Any]]:
        """Return the overridden keys of each numbered run, from `sweep.json`."""
        return self._read_json("sweep.json", dict[str, dict[str, Any]])

    def list_runs(self) -> list[RunDirectory]:
        """Return a sweep's finished runs, or else this run."""
        if not (self.path / "sweep.json").exists():
            return [self]
        paths = [self.path / name for name in self.read_sweep() if name.isdecimal()]
        if scored := [RunDirectory(path) for path in paths if (path / "metrics.md").exists()]:
            return scored
        message = f"no run of the sweep in {self.path} has finished"
        raise InputError(message, code="run_not_finished")

    def read_metrics(self) -> pd.DataFrame:
        """Return `metrics.csv`: `repeat`, `model`, and a numeric column for each metric."""
        table = self.read_table("metrics.csv")
        if list(table.columns[:2]) != ["repeat", "model"] or table.shape[1] < 3 or table.empty:
            raise CorruptFileError(self.path / "metrics.csv", "it holds no scores")
        for name, values in table.drop(columns="model").items():
            if values.dtype.kind not in "iuf":
                raise CorruptFileError(self.path / "metrics.csv", f"{name!r} is not numeric")
        spec = self.read_metadata().spec
        if not (table.model == spec.get("engine.kind")).any():
            raise CorruptFileError(self.path / "metrics.csv", "it has no row for the run's engine")
        return table

    def read_table(self, name: str, **options: Any) -> pd.DataFrame:
        content = io.BytesIO(read_file(self.path / name))
        try:
            table = pd.read_csv(content, keep_default_na=False, na_values=[""], **options)
        except ValueError as error:
            raise CorruptFileError(self.path / name, str(error).strip()) from None
        return unescape_formulas(table)

    def read_text(self, name: str) -> str:
        return read_file(self.path / name).decode(errors="replace")

    def write_metadata(self, metadata: RunMetadata) -> None:
        self._metadata = metadata
        update = {"format": FORMAT_VERSION, "files": sorted(self._written_names)}
        document = metadata.model_copy(update=update).model_dump()
        write_file(self.path / "run.json", json.dumps(document, indent=1) + "\n")

    def write_file(self, name: str, content: str | bytes) -> None:
        """Record `name` in `run.json` first, so that a resumed run recognizes the file."""
        path = self.path / name
        if self._metadata is not None and name not in self._written_names:
            if os.path.lexists(path):
                message = f"{path} exists, and this run did not write it. Move it, then --resume"
                raise InputError(message, code="protected_file")
            self._written_names.add(name)
            self.write_metadata(self._metadata)
        if isinstance(content, str) and path.suffix in DOCUMENT_SUFFIXES:
            content = replace_control_characters(content)
        write_file(path, content)

    def _list_names(self) -> set[str]:
        names = {path.name for path in self.path.iterdir()} - {LOCK_NAME}
        return {name for name in names if not TEMPORARY_NAME.fullmatch(name)}

    def _check_contents(self, resume: bool, marker: str) -> bool:
        names = self._list_names()
        if names and not (resume and marker in names):
            hint = ", or add --resume" if marker in names else ""
            message = f"{self.path} is not empty. Choose another --out{hint}"
            raise InputError(message, code="output_exists")
        for path in (self.path / name for name in names if SUBDIRECTORY_NAME.fullmatch(name)):
            if path.resolve() != self.path.resolve() / path.name or not path.is_dir():
                message = f"{path} is a link or a file, not a directory. Move it, or change --out"
                raise InputError(message, code="protected_file")
        return bool(names)

    def _lock_directory(self) -> None:
        path = self.path / LOCK_NAME
        if path.is_symlink() or (path.exists() and not _is_lock_file(path)):
            message = f"{path} is not evorun's lock file. Move it, or choose another --out"
            raise InputError(message, code="protected_file")
        try:
            self._lock = _acquire_lock(path)
        except Timeout:
            raise InputError(
                f"another run is using {self.path}. If none is, delete {path}", code="run_locked"
            ) from None

    def _read_json(self, name: str, expected_type: Any) -> Any:
        content = read_file(self.path / name)
        with self._report_corruption(name):
            return TypeAdapter(expected_type).validate_python(json.loads(content), strict=True)

    @contextmanager
    def _report_corruption(self, name: str) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"])) or "its content"
            raise CorruptFileError(self.path / name, f"{location}: {first_error['msg']}") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise CorruptFileError(self.path / name, str(error)) from None
