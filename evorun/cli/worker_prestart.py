"""Starts a run's workers early, so that their imports overlap with the main process's."""

import re
from contextlib import suppress
from pathlib import Path

from evorun.runtime.process_pool import resolve_job_count, start_workers
from evorun.search.edge import WORKER_MODULES

SCANNED_BYTES = 10_000  # of the spec
EDGE_ENGINE_PATTERN = re.compile(rb"\bkind\W+edge\b")
SERIES_KEY_PATTERN = re.compile(rb"^[^#\n]*\b(lags|steps|series)\W*: *(?!null)\S", re.MULTILINE)


def start_workers_for(spec: Path, jobs: int | None) -> None:
    """Start workers if `spec` matches `kind: edge` on a table. A wrong match only costs time."""
    if not spec.is_file():
        return
    with suppress(OSError), spec.open("rb") as file:
        text = file.read(SCANNED_BYTES)
        if EDGE_ENGINE_PATTERN.search(text) and not SERIES_KEY_PATTERN.search(text):
            # This process has the most to import, so it keeps a core. The last worker starts later.
            start_workers(min(resolve_job_count(jobs), resolve_job_count(-2)), WORKER_MODULES)
