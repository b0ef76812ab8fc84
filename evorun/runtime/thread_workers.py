"""Workers that run calls in threads: no start-up time, and no copy of the data."""

import ctypes
import itertools
import math
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from evorun.runtime.process_pool import TIMEOUT_ERROR, CallResult

UNINTERRUPTIBLE_PACKAGES = ("importlib", "numba")  # an exception could corrupt their global state
RETRY_SECONDS = 0.02  # between attempts to interrupt a thread that is in one of them


class ThreadWorkers:
    """A cancelled call frees its slot at once, and ends when it next runs Python code."""

    def __init__(self, slot_count: int) -> None:
        self.slot_count = slot_count
        self._call_ids = itertools.count()
        self._queued: dict[int, tuple[Callable[[], Any], float]] = {}  # with its timeout
        self._running: dict[int, tuple[threading.Thread, float]] = {}  # with its deadline
        self._results: queue.SimpleQueue[CallResult] = queue.SimpleQueue()

    def share_value(self, value: Any) -> Any:
        return value

    def submit(self, function: Callable[..., Any], *args: Any, timeout: float = math.inf) -> int:
        call_id = next(self._call_ids)
        self._queued[call_id] = partial(function, *args), timeout
        self._start_calls()
        return call_id

    def collect_results(self, timeout: float) -> list[CallResult]:
        self._start_calls()
        delays = [deadline - time.monotonic() for _, deadline in self._running.values()]
        with suppress(queue.Empty):
            result = self._results.get(timeout=max(0, min(timeout, min(delays, default=0))))
            return [result] if self._running.pop(result.call_id, None) else []
        now = time.monotonic()
        expired = [call_id for call_id, (_, deadline) in self._running.items() if deadline <= now]
        for call_id in expired:
            self.cancel(call_id)
        return [CallResult(call_id, error=TIMEOUT_ERROR) for call_id in expired]

    def cancel(self, call_id: int) -> None:
        self._queued.pop(call_id, None)
        if call_id in self._running:
            _interrupt_thread(self._running.pop(call_id)[0])

    def close(self) -> None:
        for call_id in [*self._queued, *self._running]:
            self.cancel(call_id)

    def _start_calls(self) -> None:
        for call_id in list(self._queued)[: self.slot_count - len(self._running)]:
            call, timeout = self._queued.pop(call_id)
            thread = threading.Thread(target=self._run_call, args=(call_id, call), daemon=True)
            self._running[call_id] = thread, time.monotonic() + timeout
            thread.start()

    def _run_call(self, call_id: int, call: Callable[[], Any]) -> None:
        try:
            self._results.put(CallResult(call_id, call()))
        except (Exception, SystemExit) as error:
            self._results.put(CallResult(call_id, error=f"{type(error).__name__}: {error}"))


def _interrupt_thread(thread: threading.Thread) -> None:
    """Raise SystemExit in `thread`, as soon as it is outside UNINTERRUPTIBLE_PACKAGES."""
    if not thread.is_alive() or not (top := sys._current_frames().get(thread.ident or 0)):
        return
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(top))
    if any(module.startswith(UNINTERRUPTIBLE_PACKAGES) for module in modules):
        timer = threading.Timer(RETRY_SECONDS, _interrupt_thread, [thread])
        timer.daemon = True
        timer.start()
    else:
        thread_id = ctypes.c_ulong(thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))
