"""A pool of reusable worker processes whose calls can be cancelled individually.

A worker is a new interpreter started by `subprocess`. It is not a fork, which hangs after OpenMP,
and it does not import the user's `__main__`. docs/architecture.md says why no library is used.
"""

import atexit
import itertools
import json
import math
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import cloudpickle
lazy from joblib import cpu_count

from evorun.errors import RunError
from evorun.runtime import resource_tracker, worker_process
from evorun.runtime.worker_process import ModuleSources, SharedValue, WorkerEnvironment

KILL_TIMEOUT = 0.3  # seconds for a cancelled call to abort before its worker is killed
IDLE_TIMEOUT = 60  # seconds after which an idle worker exits
MAX_FAILED_STARTS = 3  # per slot; Ctrl-C can kill a worker in its first milliseconds
TIMEOUT_ERROR = "timed out: it exceeded its fraction of the time budget"
BOOTSTRAP = """\
import signal, sys
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
import json
sys.path[:], modules = json.loads(sys.argv.pop())
from evorun.runtime.worker_process import WorkerServer
WorkerServer().serve_requests(modules)
"""


class WorkerProcess:
    """The parent's handle on one worker. A reader thread updates its attributes."""

    def __init__(self, environment: WorkerEnvironment, modules: Sequence[str]) -> None:
        self.changed = threading.Event()  # replaced by the borrower's event
        self.has_booted = False
        self.is_ready = False
        self.call_start_time: float | None = None  # excludes imports and loading the arguments
        self.reply: bytes | None = None
        self.exit_reason: str | None = None
        self.sources: ModuleSources = {}
        self._is_killed = False
        self._timer: threading.Timer | None = None
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", BOOTSTRAP, json.dumps([environment.path, modules])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment.variables,
        )
        resource_tracker.register_resource(self._process.pid)
        self._reader = threading.Thread(target=self._read_replies, daemon=True)
        self._reader.start()

    @property
    def is_alive(self) -> bool:
        return not self._is_killed and self.exit_reason is None

    def start_call(self, *call: Any) -> None:
        self.is_ready = False
        self.call_start_time = None
        self.reply = None
        self.send_request("call", call)

    def cancel_call(self) -> None:
        """Interrupt the call, and kill the worker if that does not end it."""
        self.send_request("stop")
        self._timer = _start_timer(KILL_TIMEOUT, self._kill_if_busy)
        if self.is_ready:
            self._timer.cancel()

    def kill_process(self) -> None:
        self._is_killed = True
        self._process.kill()

    def wait_for_exit(self) -> None:
        self._process.wait()
        self._reader.join(KILL_TIMEOUT)

    def _kill_if_busy(self) -> None:
        if not self.is_ready:
            self.kill_process()

    def send_request(self, kind: str, content: Any = None) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # the worker died, which `_read_replies` reports
            worker_process.send_message(self._process.stdin, kind, content)

    def _read_replies(self) -> None:
        replies = self._process.stdout
        assert replies
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            self.has_booted = any(line.endswith(worker_process.HANDSHAKE) for line in replies)
            while True:
                self._handle_reply(*pickle.load(replies))
                self.changed.set()
        with suppress(OSError), self._process:  # closes its pipes, and waits for it
            resource_tracker.unregister_resource(self._process.pid)
        code = self._process.wait()
        self.exit_reason = f"signal {-code}" if code < 0 else f"exit status {code}"
        self.changed.set()

    def _handle_reply(self, kind: str, content: Any) -> None:
        if kind == "started":
            self.call_start_time = time.monotonic()
            return
        if self._timer:
            self._timer.cancel()
        self.reply, self.sources = content
        self.is_ready = True


class ProcessPool:
    """Lends each worker to one borrower at a time. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[WorkerProcess, threading.Timer] = {}
        self._processes: list[WorkerProcess] = []

    def acquire_worker(self, environment: WorkerEnvironment, modules: list[str]) -> WorkerProcess:
        """Return an idle worker, preferably a ready one, or else start one with `modules`."""
        with self._lock:
            while self._idle:
                process = max(reversed(self._idle), key=lambda process: process.is_ready)
                self._idle.pop(process).cancel()
                if process.is_alive and not worker_process.has_stale_source(process.sources):
                    return process
                process.kill_process()
            self._processes = [other for other in self._processes if other.exit_reason is None]
            self._processes.append(WorkerProcess(environment, modules))
            return self._processes[-1]

    def release_worker(self, process: WorkerProcess) -> None:
        process.send_request("release")
        with self._lock:
            self._idle[process] = _start_timer(IDLE_TIMEOUT, lambda: self._kill_if_idle(process))

    def close(self) -> None:
        for process in self._processes:
            process.kill_process()
        for process in self._processes:
            process.wait_for_exit()

    def _kill_if_idle(self, process: WorkerProcess) -> None:
        with self._lock:
            if self._idle.pop(process, None):
                process.kill_process()


def _start_timer(seconds: float, action: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


_pools: dict[int, ProcessPool] = {}  # by process id: a child that the user forks gets its own


def get_pool() -> ProcessPool:
    return _pools.setdefault(os.getpid(), ProcessPool())


atexit.register(lambda: get_pool().close())


@dataclass(frozen=True)
class CallResult:
    call_id: int
    value: Any = None
    error: str | None = None


class Workers(Protocol):
    slot_count: int

    def share_value(self, value: Any) -> Any:
        """Return a handle to pass to `submit` in place of a large argument."""

    def submit(self, function: Callable[..., Any], *args: Any, timeout: float = math.inf) -> int:
        """Queue a call and return its ID. It is cancelled after running for `timeout` seconds."""

    def collect_results(self, timeout: float) -> list[CallResult]:
        """Return the finished calls, waiting up to `timeout` seconds for the first."""

    def cancel(self, call_id: int) -> None: ...
    def close(self) -> None: ...


def resolve_job_count(requested: int | None) -> int:
    """Return `requested`, capped at the usable cores. -1 means all, and -2 all but one.

    None also means all, except in a joblib worker, where it means that worker's thread limit.
    """
    core_count = cpu_count()
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    if requested is None and multiprocessing.parent_process() and thread_limit.isdecimal():
        requested = int(thread_limit)
    requested = requested or -1
    return min(requested, core_count) if requested > 0 else max(1, core_count + 1 + requested)


def start_workers(count: int, modules: Sequence[str]) -> None:
    """Start workers that import `modules` in the background, for a later `LocalWorkers`."""
    LocalWorkers(count, modules).close()


@dataclass(frozen=True)
class _LocalCall:
    call_id: int
    pickled: bytes
    timeout: float


class LocalWorkers:
    """Local processes, borrowed from the pool until `close`.

    A call's timeout starts once its worker has imported `modules` and loaded its arguments.
    """

    def __init__(self, slot_count: int, modules: Sequence[str] = ()) -> None:
        self.slot_count = slot_count
        self._modules = list(modules)
        self._environment = WorkerEnvironment.from_current_process()
        self._changed = threading.Event()
        self._call_ids = itertools.count()
        self._shared: list[SharedValue] = []
        self._waiting: list[_LocalCall] = []
        self._running: dict[WorkerProcess, _LocalCall] = {}
        self._processes: list[WorkerProcess] = []
        self._failed_starts = 0
        self._fill_slots()

    def wait_for_start(self, timeout: float) -> bool:
        """Return True if a worker is ready, waiting up to `timeout` seconds for one."""
        self._changed.clear()
        self._fill_slots()
        if not any(process.is_ready for process in self._processes):
            self._changed.wait(timeout)
        return any(process.is_ready for process in self._processes)

    def share_value(self, value: Any) -> SharedValue:
        self._shared.append(SharedValue.from_value(value))
        return self._shared[-1]

    def submit(self, function: Callable[..., Any], *args: Any, timeout: float = math.inf) -> int:
        call_id = next(self._call_ids)
        self._waiting.append(_LocalCall(call_id, cloudpickle.dumps((function, args)), timeout))
        self._dispatch_calls()
        return call_id

    def collect_results(self, timeout: float) -> list[CallResult]:
        deadline = time.monotonic() + timeout
        while True:
            self._changed.clear()
            results = [result for result in map(self._poll_call, list(self._running)) if result]
            self._dispatch_calls()
            if results or not (self._running or self._waiting) or time.monotonic() >= deadline:
                return results
            wake_time = min([deadline, *map(self._get_deadline, self._running)])
            self._changed.wait(min(wake_time - time.monotonic(), threading.TIMEOUT_MAX))

    def cancel(self, call_id: int) -> None:
        self._waiting = [call for call in self._waiting if call.call_id != call_id]
        for process, call in list(self._running.items()):
            if call.call_id == call_id:
                self._cancel_call(process)

    def close(self) -> None:
        self._waiting.clear()
        for process in list(self._running):
            self._cancel_call(process)
        while self._processes:
            get_pool().release_worker(self._processes.pop())
        while self._shared:
            self._shared.pop().remove_file()

    def _poll_call(self, process: WorkerProcess) -> CallResult | None:
        call_id = self._running[process].call_id
        if process.is_ready and process.reply:
            del self._running[process]
            return CallResult(call_id, *pickle.loads(process.reply))
        if process.exit_reason:
            del self._running[process]
            return CallResult(call_id, error=f"the worker process exited ({process.exit_reason})")
        if time.monotonic() >= self._get_deadline(process):
            self._cancel_call(process)
            return CallResult(call_id, error=TIMEOUT_ERROR)
        return None

    def _get_deadline(self, process: WorkerProcess) -> float:
        return (process.call_start_time or math.inf) + self._running[process].timeout

    def _cancel_call(self, process: WorkerProcess) -> None:
        del self._running[process]
        process.cancel_call()

    def _dispatch_calls(self) -> None:
        if self._waiting:
            self._fill_slots()
        for process in self._processes:
            is_idle = process.is_ready and process.is_alive and process not in self._running
            if self._waiting and is_idle:
                call = self._waiting.pop(0)
                self._running[process] = call
                process.start_call(self._environment, self._modules, call.pickled)

    def _fill_slots(self) -> None:
        """Replace the workers that have exited."""
        for process in [p for p in self._processes if p.exit_reason and p not in self._running]:
            self._processes.remove(process)
            self._failed_starts += not process.has_booted
            if self._failed_starts >= MAX_FAILED_STARTS * self.slot_count:
                message = f"worker processes cannot start ({process.exit_reason})"
                raise RunError(message, code="worker_start_failed")
        while len(self._processes) < self.slot_count:
            process = get_pool().acquire_worker(self._environment, self._modules)
            process.changed = self._changed
            self._processes.append(process)
