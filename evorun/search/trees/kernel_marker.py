"""A marker file that records that a preset's kernels are in numba's cache.

Checking it takes a millisecond. Asking numba means loading it, which takes most of a second.
"""

import hashlib
import os
import platform
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[2]


def has_cached_kernels(preset: str) -> bool:
    try:
        return _get_marker_path(preset).read_text() == _compute_fingerprint()
    except OSError, ValueError:
        return False


def mark_kernels_cached(preset: str) -> None:
    with suppress(OSError):  # a read-only install loads the kernels to check them
        if not has_cached_kernels(preset):
            _get_marker_path(preset).write_text(_compute_fingerprint())


def _get_marker_path(preset: str) -> Path:
    """Return a path in numba's cache directory, so that deleting the cache deletes the marker."""
    directory = os.environ.get("NUMBA_CACHE_DIR") or Path(__file__).with_name("__pycache__")
    return Path(directory) / f"evorun-kernels-{preset}.marker"


def _compute_fingerprint() -> str:
    """Hash what invalidates compiled kernels: their sources, numba, Python and the host."""
    numba_spec = find_spec("numba")
    assert numba_spec and numba_spec.origin
    paths = [Path(numba_spec.origin)]
    for pattern in ("*.py", "search/trees/*.py", "models/expression/*.py", "runtime/*.py"):
        paths += sorted(PACKAGE_DIRECTORY.glob(pattern))
    stamps = [(str(path), path.stat().st_mtime_ns, path.stat().st_size) for path in paths]
    return hashlib.sha256(repr((stamps, sys.version, platform.node())).encode()).hexdigest()
