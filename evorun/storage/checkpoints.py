"""Checkpoints of a run: npz files of arrays, with the other values as JSON."""

import json
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from evorun.errors import InputError
from evorun.runtime.search_context import EXTENSION_KEY, State
from evorun.storage.file_io import (
    CORRUPT_FILE_ERRORS,
    INVALID_CONTENT_ERRORS,
    CorruptFileError,
    dump_arrays,
    load_arrays,
    read_file,
    write_file,
)

CHECKPOINT_NAME = re.compile(r"((search|result)-\d+|saved-model)\.npz")
MIN_SAVE_INTERVAL_SECONDS = 0.1
MAX_SAVE_TIME_FRACTION = 1 / 30  # of a search's time


@contextmanager
def suppress_invalid_state() -> Iterator[None]:
    """Suppress the errors that an invalid checkpoint could cause.

    The caller then repeats the work without the checkpoint, so any other cause is raised again.
    """
    try:
        yield
    except INVALID_CONTENT_ERRORS as error:
        if isinstance(error, InputError) and not isinstance(error, CorruptFileError):
            raise


class Checkpoints:
    """A state's name is `search-N` or `result-N` for repeat N, or `saved-model`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pending: tuple[str, State] | None = None
        self._next_save_time = 0.0

    def save(self, name: str, state: State) -> None:
        arrays = {key: value for key, value in state.items() if isinstance(value, np.ndarray)}
        json_text = json.dumps({key: value for key, value in state.items() if key not in arrays})
        arrays["json"] = np.frombuffer(json_text.encode(), np.uint8)
        self.path.mkdir(exist_ok=True)
        write_file(self.path / f"{name}.npz", dump_arrays(arrays))

    def save_throttled(self, name: str, state: State) -> None:
        self._pending = name, state
        if (start_time := time.monotonic()) >= self._next_save_time:
            self.flush_pending()
            self._next_save_time = start_time + max(
                MIN_SAVE_INTERVAL_SECONDS, (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION
            )

    def flush_pending(self) -> None:
        if self._pending:
            self.save(*self._pending)
            self._pending = None

    def load_state(self, name: str) -> State:
        """Return the saved state, or an empty one if it is missing or corrupt."""
        try:
            return _decode_state(read_file(self.path / f"{name}.npz"))
        except CORRUPT_FILE_ERRORS:
            return {}

    def resume_search[Result](
        self, name: str, search: Callable[[State], Result], announce: Callable[[str], None]
    ) -> Result:
        """Run `search` from its checkpoint, or from the start if the checkpoint is unusable."""
        path = self.path / f"{name}.npz"
        if state := self.load_state(name):
            with suppress_invalid_state():
                return search(state)
        if path.exists():
            announce(f"{path} is invalid, so that search restarts.")
        return search({})

    def extend_searches(self) -> None:
        """Delete the repeats' results, and mark their searches to continue with more time."""
        self._delete_matching("result-*")
        for name in [path.stem for path in self._list_paths("search-*")]:
            if state := self.load_state(name):
                self.save(name, state | {EXTENSION_KEY: True})

    def delete_results(self) -> None:
        """Keep only what `extend_searches` needs."""
        self.flush_pending()
        self._delete_matching("result-*")

    def delete_all(self) -> None:
        self._pending = None
        self._delete_matching("*")

    def _list_paths(self, pattern: str) -> list[Path]:
        return [path for path in self.path.glob(pattern) if CHECKPOINT_NAME.fullmatch(path.name)]

    def _delete_matching(self, pattern: str) -> None:
        """Delete those checkpoints, and their directory if it is then empty."""
        with suppress(OSError):
            for path in self._list_paths(pattern):
                path.unlink()
            self.path.rmdir()


def _decode_state(content: bytes) -> State:
    arrays = load_arrays(content)
    state = json.loads(arrays.pop("json").tobytes()) | arrays
    if not 0 <= float(state.get("elapsed", 0)) < math.inf:
        raise ValueError("`elapsed` is out of range")
    return state
