"""A disk cache of fits, keyed by all of their inputs. A lost entry only costs a refit."""

import hashlib
import os
import re
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from evorun.errors import InputError
from evorun.storage.file_io import TEMPORARY_NAME, open_atomically

ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.fit")  # other files in the directory are ignored
DEFAULT_MEGABYTES = 4096
EVICTION_FRACTION = 1 / 20  # of the limit; freed at once, so that scans are rare


class FitCache:
    def __init__(self) -> None:
        self.directory = Path(
            os.environ.get("EVORUN_CACHE") or platformdirs.user_cache_path("evorun") / "fits"
        )
        megabytes = os.environ.get("EVORUN_CACHE_MB", DEFAULT_MEGABYTES)
        try:
            self.max_bytes = float(megabytes) * 2**20
        except ValueError:
            message = f"EVORUN_CACHE_MB={megabytes!r} must be a number, such as {DEFAULT_MEGABYTES}"
            raise InputError(message, code="invalid_argument") from None
        self._free_bytes = 0.0  # that may be written before the next scan

    def get_entry(self, key: str) -> bytes | None:
        path = self._get_entry_path(key)
        try:
            with path.open("rb") as file:
                if not _is_owned_by_user(os.fstat(file.fileno())):
                    return None
                checksum = file.read(4)
                value = file.read()
        except OSError:
            return None
        with suppress(OSError):
            path.touch()
        return value if checksum == _compute_checksum(key, value) else None

    def store_entry(self, key: str, value: bytes) -> None:
        if len(value) > self.max_bytes:
            return
        with suppress(OSError):
            self.directory.mkdir(0o700, parents=True, exist_ok=True)
            if self._free_bytes < len(value) + 4:
                self._remove_old_entries(len(value) + 4)
            self._free_bytes -= len(value) + 4
            with open_atomically(self._get_entry_path(key), durable=False) as file:
                file.write(_compute_checksum(key, value))
                file.write(value)

    def _get_entry_path(self, key: str) -> Path:
        return self.directory / f"{hashlib.sha256(key.encode()).hexdigest()}.fit"

    def _remove_old_entries(self, required_bytes: int) -> None:
        """Remove the least recently used entries until `required_bytes` and a margin are free."""
        entries = []
        for path in self.directory.iterdir():
            if not (ENTRY_NAME.fullmatch(path.name) or TEMPORARY_NAME.fullmatch(path.name)):
                continue
            with suppress(FileNotFoundError):  # removed by a concurrent run
                entries.append((path.stat().st_mtime, path.stat().st_size, path))
        free_bytes = self.max_bytes - sum(size for _, size, _ in entries)
        target_bytes = required_bytes + self.max_bytes * EVICTION_FRACTION
        for _, size, path in sorted(entries):
            if free_bytes >= target_bytes:
                break
            path.unlink(missing_ok=True)
            free_bytes += size
        self._free_bytes = min(free_bytes, target_bytes)


def _is_owned_by_user(entry: os.stat_result) -> bool:
    """Entries are pickles, so another user's are never read. Windows has no user ids."""
    return not hasattr(os, "getuid") or entry.st_uid == os.getuid()


def _compute_checksum(key: str, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(4)
