"""The worker side of the process pool: its environment, shared values and request loop."""

import _thread
import gc
import importlib
import mmap
import os
import pickle
import queue
import signal
import site
import sys
import sysconfig
import tempfile
import threading
import traceback
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import IO, Any, NoReturn, Self

import cloudpickle

from evorun.runtime import resource_tracker

# The pool allocates the cores. `joblib.cpu_count` reads the last variable.
THREAD_VARIABLES = [f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "BLIS")]
THREAD_VARIABLES += ["VECLIB_MAXIMUM_THREADS", "LOKY_MAX_CPU_COUNT"]
LIBRARY_PATHS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
ALIGNMENT = 64  # bytes; each shared array starts on a cache line
HANDSHAKE = b"evorun worker\n"  # earlier output, from start-up scripts, is discarded
# scikit-learn imports these for functions that no built-in family calls, in a third of a worker's
# start-up time. They are loaded on first use instead.
DEFERRED_MODULES = {"scipy.stats", "scipy.integrate", "scipy.interpolate"}
SKLEARN_IMPORTERS = ("sklearn", "lightgbm")

ModuleSources = dict[str, tuple[str, int]]  # module name -> (file, modification time)


@dataclass(frozen=True)
class WorkerEnvironment:
    directory: str
    path: list[str]
    variables: dict[str, str]
    sklearn_config: dict[str, Any] | None

    @classmethod
    def from_current_process(cls) -> Self:
        # An imported module must stay importable after its directory has left `sys.path`.
        roots = [
            str(Path(file).parents[Path(file).stem == "__init__"])
            for file in _find_editable_packages().values()
            if file
        ]
        path = list(dict.fromkeys([*map(str, sys.path), *roots]))
        get_config = getattr(sys.modules.get("sklearn"), "get_config", None)
        try:
            directory = str(Path.cwd())
        except FileNotFoundError:
            directory = Path(sys.executable).anchor
        variables = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")
        return cls(directory, path, variables, get_config and get_config())

    def apply_to_process(self) -> None:
        with suppress(OSError):
            os.chdir(self.directory)
        sys.path[:] = self.path
        importlib.invalidate_caches()
        os.environ.clear()
        os.environ.update(self.variables)


def has_stale_source(sources: ModuleSources) -> bool:
    """Return True if a worker's module was edited, or resolves to another file in this process."""
    return any(
        _get_mtime(file) != mtime or (_get_module_file(name) or file) != file
        for name, (file, mtime) in sources.items()
    )


def _find_editable_packages() -> dict[str, str]:
    """Map each imported top-level module that is not an installed library to its file, or ""."""
    names = [name for name in list(sys.modules) if "." not in name and name[:2] != "__"]
    files = {name: _get_module_file(name) or "" for name in names}
    return {name: file for name, file in files.items() if not _is_installed(file)}


def _find_editable_modules() -> dict[str, str]:
    """Return the files of the imported modules that are not installed libraries."""
    names, editable = list(sys.modules), _find_editable_packages()
    files = {name: _get_module_file(name) for name in names if name.partition(".")[0] in editable}
    return {name: file for name, file in files.items() if file}


def _is_installed(file: str) -> bool:
    return file.startswith(LIBRARY_PATHS) or "site-packages" in file


def _get_module_file(name: str) -> str | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    return file if isinstance(file, str) else None


def _get_mtime(file: str) -> int:
    try:
        return Path(file).stat().st_mtime_ns
    except OSError:
        return 0


@dataclass(frozen=True)
class SharedValue:
    """A value in a private temporary file: its pickle, then its array buffers, which are mapped."""

    path: str
    spans: tuple[tuple[int, int], ...]  # byte range of the pickle and of each buffer

    @classmethod
    def from_value(cls, value: Any) -> Self:
        arrays: list[pickle.PickleBuffer] = []
        pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=arrays.append)
        descriptor, path = tempfile.mkstemp(prefix="evorun-")  # only its owner can read it
        resource_tracker.register_resource(path)
        spans = []
        try:
            with os.fdopen(descriptor, "wb") as file:
                for content in (pickled, *(array.raw() for array in arrays)):
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    start = file.tell()
                    file.write(content)
                    spans.append((start, file.tell()))
        except OSError as error:
            cls(path, ()).remove_file()
            error.filename = path
            raise
        return cls(path, tuple(spans))

    def read_value(self) -> Any:
        """Return the value. Its arrays are copy-on-write."""
        with Path(self.path).open("rb") as file:
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        pickled, *arrays = (memory[start:end] for start, end in self.spans)
        return pickle.loads(pickled, buffers=arrays)

    def remove_file(self) -> None:
        if resource_tracker.remove_path(self.path):
            resource_tracker.unregister_resource(self.path)


class _CallCancelled(BaseException):
    """Aborts a cancelled call. `except Exception` does not catch it."""


def _handle_unraisable(unraisable: Any) -> None:
    """Silence a cancellation raised in a finalizer. The parent then kills the worker."""
    if unraisable.exc_type is not _CallCancelled:
        sys.__unraisablehook__(unraisable)


def send_message(stream: IO[bytes], kind: str, content: Any = None) -> None:
    pickle.dump((kind, content), stream, protocol=5)
    stream.flush()


class WorkerServer:
    """Receives `call`, `stop` and `release`. Sends `started` and `ready`."""

    def __init__(self) -> None:
        self._requests = os.fdopen(os.dup(0), "rb")
        self._replies = os.fdopen(os.dup(1), "wb")
        self._messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._environment: WorkerEnvironment | None = None
        self._shared: dict[SharedValue, Any] = {}
        self._sources: ModuleSources = {}
        self._module_count = 0  # len(sys.modules) when `_sources` was last updated
        self._is_cancelled = False
        self._is_running = False

    def serve_requests(self, modules: Iterable[str]) -> NoReturn:
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        os.dup2(null, 1)
        warnings.simplefilter("ignore")
        sys.unraisablehook = _handle_unraisable
        signal.signal(signal.SIGINT, self._handle_interrupt)
        threading.Thread(target=self._read_requests, daemon=True).start()
        gc.disable()  # collection takes a fifth of import time and frees nothing
        with suppress(Exception):  # the first call imports them again, and reports the error
            _import_modules(modules)
        gc.freeze()
        gc.enable()
        try:
            self._replies.write(HANDSHAKE)
            self._send_ready(None)
            while True:
                self._handle_request(*self._messages.get())
        except BrokenPipeError:
            os._exit(0)

    def _read_requests(self) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                kind, content = pickle.load(self._requests)
                self._is_cancelled = kind == "stop" or (self._is_cancelled and kind != "call")
                if kind == "stop":
                    _thread.interrupt_main()
                else:
                    self._messages.put((kind, content))
        os._exit(0)  # the parent has exited

    def _handle_interrupt(self, _: int, frame: FrameType | None) -> None:
        """Abort a cancelled call. A real Ctrl-C is ignored, since the parent handles it."""
        files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
        is_importing = any("importlib._bootstrap" in file for file in files)
        if self._is_cancelled and self._is_running and not is_importing:
            self._is_running = False
            raise _CallCancelled

    def _handle_request(self, kind: str, content: Any) -> None:
        if kind == "release":
            self._shared.clear()
            self._environment = None
            os.chdir(sys.prefix)  # Windows cannot remove a working directory
            gc.collect()
            return
        try:
            reply = cloudpickle.dumps((self._run_call(*content), None))
        except (Exception, SystemExit, _CallCancelled) as error:
            reply = cloudpickle.dumps((None, f"{type(error).__name__}: {error}"))
        self._send_ready(reply)

    def _run_call(self, environment: WorkerEnvironment, modules: Iterable[str], call: bytes) -> Any:
        if environment != self._environment:
            environment.apply_to_process()
            self._environment = environment
        _import_modules(modules)
        function, args = pickle.loads(call)
        args = [self._load_shared(arg) if isinstance(arg, SharedValue) else arg for arg in args]
        if environment.sklearn_config and "sklearn" in sys.modules:
            sys.modules["sklearn"].set_config(**environment.sklearn_config)
        send_message(self._replies, "started")
        try:
            self._is_running = True
            if self._is_cancelled:
                raise _CallCancelled
            return function(*args)
        finally:
            self._is_running = False

    def _load_shared(self, shared: SharedValue) -> Any:
        if shared not in self._shared:
            self._shared[shared] = shared.read_value()
        return self._shared[shared]

    def _send_ready(self, reply: bytes | None) -> None:
        if len(sys.modules) != self._module_count:
            for name, file in _find_editable_modules().items():
                self._sources.setdefault(name, (file, _get_mtime(file)))
            self._module_count = len(sys.modules)
        send_message(self._replies, "ready", (reply, self._sources))


def _import_modules(modules: Iterable[str]) -> None:
    for module in modules:
        if module.startswith(SKLEARN_IMPORTERS):
            sys.set_lazy_imports_filter(_is_deferred)
            sys.set_lazy_imports("all")
        try:
            importlib.import_module(module)
        finally:
            sys.set_lazy_imports("normal")
            sys.set_lazy_imports_filter(None)


def _is_deferred(importer: str | None, module: str, names: tuple[str, ...] | None) -> bool:
    imported = {module, *(f"{module}.{name}" for name in names or ())}
    return (importer or "").startswith("sklearn.") and not imported.isdisjoint(DEFERRED_MODULES)
