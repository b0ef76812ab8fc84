"""What a run records so that its report can be traced to a date and to its data."""

import hashlib
import platform
from datetime import UTC, datetime
from pathlib import Path

from evorun.tasks.run_metadata import Provenance, SourceFile
from evorun.tasks.table_loader import Table


def record_provenance(table: Table) -> Provenance:
    paths = filter(None, (table.data.path, table.data.test_path))
    return Provenance(
        started=f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
        python_version=platform.python_version(),
        row_count=len(table.frame),
        files=[SourceFile(name=path.name, sha256=_hash_file(path)) for path in paths],
    )


def _hash_file(path: Path) -> str | None:
    """Return what `sha256sum` prints, or None for a directory or a pipe."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
