"""The `Workers` protocol on a Dask cluster."""

import itertools
import math
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import cloudpickle

from evorun.errors import EvorunError, InputError
from evorun.runtime.process_pool import CallResult, LocalWorkers, start_workers
from evorun.runtime.search_context import POLL_SECONDS
from evorun.version import __version__, get_versions

try:
    import distributed
except ImportError:
    message = "--scheduler needs Dask: pip install 'evorun[cluster]'"
    raise InputError(message, code="missing_extra") from None

CONNECT_TIMEOUT = 10
SCHEDULER_TIMEOUT = 60  # seconds without a reply, after which the scheduler is lost
NO_WORKERS_TIMEOUT = 60  # seconds to wait for a new worker after all are lost
MAX_ATTEMPTS = 3  # per call, when its worker or its data is lost


class ClusterLostError(EvorunError, ConnectionError):
    """The cluster is unreachable. The run can be resumed."""

    code = "cluster_lost"


@dataclass(eq=False)
class _ScatteredValue:
    """A shared value, kept locally so that it can be scattered again."""

    value: Any
    future: distributed.Future | None = None


class Cluster:
    """A connection to a scheduler. The runs of a sweep share it, each from its own thread."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.versions = get_versions()
        self._scattered: dict[int, _ScatteredValue] = {}
        self._lock = threading.Lock()
        try:
            self.client = distributed.Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
        except (OSError, ValueError) as error:
            message = f"cannot connect to a Dask scheduler at {address}: {error}"
            raise InputError(message, code="scheduler_unreachable") from None
        try:
            self._check_workers()
            # Dask documents `broadcast=True` as incompatible with the Active Memory Manager,
            # whose ReduceReplicas policy deletes the copies.
            self._restarts_memory_manager = self._call_memory_manager("running")
            self._call_memory_manager("stop")
        except BaseException:
            self.client.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._restarts_memory_manager and self.client.status == "running":
            with suppress(OSError, AttributeError):  # the scheduler is lost
                self._call_memory_manager("start")
        with suppress(OSError):
            self.client.close(timeout=CONNECT_TIMEOUT)

    def create_workers(self) -> ClusterWorkers:
        return ClusterWorkers(self)

    def start_workers(self, modules: Sequence[str]) -> None:
        """Have each Dask worker start its child processes, which import `modules`."""
        self.client.run(_start_children, modules, on_error="ignore")

    def share_value(self, value: Any) -> _ScatteredValue:
        """Return a handle for `value`, which is scattered once however many runs share it."""
        with self._lock:
            return self._scattered.setdefault(id(value), _ScatteredValue(value))

    def get_future(self, handle: _ScatteredValue) -> distributed.Future:
        """Return the value's future, scattering the value if no worker holds it."""
        with self._lock:
            if handle.future is None or handle.future.status != "finished":
                handle.future = self.client.scatter([handle.value], broadcast=True, hash=False)[0]
            return handle.future

    def count_slots(self) -> int:
        """Return the number of calls that can run at once, or raise ClusterLostError."""
        try:
            if self.client.status == "running":
                return sum(self.client.nthreads(callback_timeout=SCHEDULER_TIMEOUT).values())
        except OSError, AttributeError:  # the client drops its scheduler while it reconnects
            pass
        raise ClusterLostError(f"lost the Dask scheduler at {self.address}")

    def _call_memory_manager(self, method: str) -> Any:
        """Call `method` as `client.amm` does, but with a timeout."""
        handler = self.client.scheduler.amm_handler
        return self.client.sync(handler, method=method, callback_timeout=CONNECT_TIMEOUT)

    def _check_workers(self) -> None:
        try:
            self.client.wait_for_workers(1, timeout=CONNECT_TIMEOUT)
        except TimeoutError:
            message = f"the scheduler at {self.address} has no workers. Start `dask worker`"
            raise InputError(message, code="no_cluster_workers") from None
        for worker, worker_versions in self.client.run(get_versions, on_error="return").items():
            if isinstance(worker_versions, Exception):
                raise InputError(
                    f"the worker at {worker} cannot import this evorun ({worker_versions}). "
                    f"Install evorun[cluster]=={__version__} there",
                    code="version_mismatch",
                )
            _require_same_versions(self.versions, worker_versions, worker)


@dataclass
class _RemoteCall:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    timeout: float
    future: distributed.Future | None = None  # None until it is sent, and after it is lost
    failed_attempts: int = 0


@dataclass
class ClusterWorkers:
    cluster: Cluster
    _calls: dict[int, _RemoteCall] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.slot_count = max(1, self.cluster.count_slots())
        self._call_ids = itertools.count()
        self._last_worker_seen = time.monotonic()

    def share_value(self, value: Any) -> _ScatteredValue:
        return self.cluster.share_value(value)

    def submit(self, function: Callable[..., Any], *args: Any, timeout: float = math.inf) -> int:
        call_id = next(self._call_ids)
        self._calls[call_id] = _RemoteCall(function, args, timeout)
        return call_id

    def collect_results(self, timeout: float) -> list[CallResult]:
        if not self._calls:
            return []
        if not self._has_workers():
            time.sleep(min(timeout, POLL_SECONDS))
            return []
        try:
            futures = [self._send_call(call_id, call) for call_id, call in self._calls.items()]
        except OSError, distributed.CancelledError:  # a connection was lost; the next call retries
            return []
        with self.cluster.client.as_current(), suppress(TimeoutError, distributed.CancelledError):
            distributed.wait(futures, timeout, "FIRST_COMPLETED")
        results = [self._poll_call(call_id, call) for call_id, call in list(self._calls.items())]
        return [result for result in results if result]

    def cancel(self, call_id: int) -> None:
        call = self._calls.pop(call_id, None)
        if call and call.future is not None:
            call.future.release()

    def close(self) -> None:
        for call_id in list(self._calls):
            self.cancel(call_id)

    def _has_workers(self) -> bool:
        if self.cluster.count_slots():
            self._last_worker_seen = time.monotonic()
            return True
        if time.monotonic() - self._last_worker_seen > NO_WORKERS_TIMEOUT:
            raise ClusterLostError(f"lost all workers of the scheduler at {self.cluster.address}")
        return False

    def _send_call(self, call_id: int, call: _RemoteCall) -> distributed.Future:
        if call.future is None:
            shared = {
                index: self.cluster.get_future(arg)
                for index, arg in enumerate(call.args)
                if isinstance(arg, _ScatteredValue)
            }
            # Pickled, so that Dask does not traverse the arguments and versions are checked first.
            local_args = [None if index in shared else arg for index, arg in enumerate(call.args)]
            call.future = self.cluster.client.submit(
                _run_in_child,
                self.cluster.versions,
                call.timeout,
                cloudpickle.dumps((call.function, local_args)),
                shared,
                key=f"evorun-{uuid.uuid4().hex}",
                priority=-call_id,
            )
        return call.future

    def _poll_call(self, call_id: int, call: _RemoteCall) -> CallResult | None:
        if call.future is None or not call.future.done():
            return None
        try:
            result = CallResult(call_id, *call.future.result(CONNECT_TIMEOUT))
        except InputError:
            raise
        except (Exception, distributed.CancelledError) as error:
            # `_run_in_child` returns a call's own error, so this is a lost worker or lost data.
            self.cluster.count_slots()
            call.future = None
            call.failed_attempts += 1
            if call.failed_attempts < MAX_ATTEMPTS:
                return None
            result = CallResult(call_id, error=f"{type(error).__name__}: {error}")
        del self._calls[call_id]
        return result


def _require_same_versions(expected: dict[str, str], actual: dict[str, str], worker: str) -> None:
    if pins := [f"{name}=={pin}" for name, pin in expected.items() if actual.get(name) != pin]:
        message = f"the worker at {worker} has different library versions. Run there: pip install"
        raise InputError(f"{message} {' '.join(pins)}", code="version_mismatch")


def _start_children(modules: Sequence[str], dask_worker: distributed.Worker) -> None:
    start_workers(dask_worker.state.nthreads, modules)


def _run_in_child(
    expected_versions: dict[str, str], timeout: float, call: bytes, shared: dict[int, Any]
) -> tuple[Any, str | None]:
    """Dask cannot stop a running task, so the call runs in a child that this task can stop."""
    worker = distributed.get_worker()
    _require_same_versions(expected_versions, get_versions(), worker.address)  # it may be new
    task = worker.state.tasks[worker.get_current_task()]
    function, args = cloudpickle.loads(call)
    with closing(LocalWorkers(1)) as child:
        for index, value in shared.items():
            args[index] = child.share_value(value)
        child.submit(function, *args, timeout=timeout)
        while not (results := child.collect_results(POLL_SECONDS)):
            if task.state == "cancelled":  # the client released it or disconnected
                return None, "cancelled"
    return results[0].value, results[0].error
