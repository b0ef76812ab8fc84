"""Kills this process's workers and removes its temporary files, however this process exits.

The tracker is this file, run as a separate process. It reads resources from a pipe and cleans up
when the pipe closes, which happens even after SIGKILL. A worker cannot do that itself, because
native code may hold its GIL.
"""

import atexit
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

KILL_SIGNAL = getattr(
    signal, "SIGKILL", signal.SIGTERM
)  # on Windows, SIGTERM cannot be caught either
MAX_REMOVAL_ATTEMPTS = 20  # 0.1 s apart: Windows cannot remove a file that is open

_lock = threading.Lock()
_tracker: subprocess.Popen[bytes] | None = None


def register_resource(resource: int | str) -> None:
    """Register a process ID to kill, or a path to remove, when this process exits."""
    _send_update(resource, is_tracked=True)


def unregister_resource(resource: int | str) -> None:
    _send_update(resource, is_tracked=False)


@cache
def get_scratch_directory() -> str:
    """Return a private temporary directory that lasts as long as this process."""
    register_resource(path := tempfile.mkdtemp(prefix="evorun-"))
    return path


def remove_path(path: str) -> bool:
    """Remove a file or directory. Return True if it no longer exists."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        Path(path).unlink()
    return not os.path.lexists(path)


def _send_update(resource: int | str, is_tracked: bool) -> None:
    global _tracker
    with _lock:
        if _tracker is None or _tracker.poll() is not None:
            _tracker = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=Path(sys.executable).anchor,
                start_new_session=True,  # it outlives a kill of the whole process group
            )
        assert _tracker.stdin
        _tracker.stdin.write(json.dumps([resource, is_tracked]).encode() + b"\n")


def _stop_tracker() -> None:
    """On a normal exit, wait for the cleanup."""
    if _tracker and _tracker.stdin:
        _tracker.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            _tracker.wait(timeout=1)


def _reset_after_fork() -> None:
    """Close the pipe in a forked child, which would otherwise delay the cleanup."""
    global _tracker, _lock
    if _tracker and _tracker.stdin:
        _tracker.stdin.close()
    _tracker = None
    _lock = threading.Lock()


def _run_tracker() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    resources: set[int | str] = set()
    for resource, is_tracked in map(json.loads, sys.stdin):
        if is_tracked:
            resources.add(resource)
        else:
            resources.discard(resource)
    paths = {resource for resource in resources if isinstance(resource, str)}
    for pid in resources - paths:
        with suppress(OSError):
            os.kill(int(pid), KILL_SIGNAL)
    for _ in range(MAX_REMOVAL_ATTEMPTS):
        if not (paths := {path for path in paths if not remove_path(path)}):
            break
        time.sleep(0.1)


if __name__ == "__main__":
    _run_tracker()
else:
    atexit.register(_stop_tracker)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_reset_after_fork)
