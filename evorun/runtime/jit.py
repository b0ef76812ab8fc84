"""The decorators that compile kernels with numba, and the key of their disk cache."""

import hashlib
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba

from evorun.runtime.resource_tracker import get_scratch_directory

OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    # Not all of fastmath: overflowing trees are recognised by their infinite loss.
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "no_cfunc_wrapper": True,
}
# A pattern, because parsing every imported file would add to each start-up.
IMPORT_STATEMENT = re.compile(rb"^(?:from ([\w.]+) )?import (\([^)]*|.*)", re.MULTILINE)


@cache
def _compute_source_digest(module_name: str, path: Path) -> str:
    """Return a digest of the module at `path` and all that it imports from its own package.

    Numba compiles the functions and constants that a kernel imports into the kernel, but checks
    only the kernel's own file for changes.
    """
    package_name = module_name.partition(".")[0]
    root = path.parents[module_name.count(".")]
    sources: dict[str, bytes] = {}
    pending = [module_name]
    while pending:
        name = pending.pop()
        if name in sources or name.partition(".")[0] != package_name:
            continue
        stem = root.joinpath(*name.split("."))
        files = [file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file()]
        sources[name] = files[0].read_bytes() if files else b""
        for parent, imported in IMPORT_STATEMENT.findall(sources[name]):
            names = re.findall(r"\w[\w.]*", imported.decode())
            if parent:  # an imported name may be a submodule
                names = [parent.decode(), *(f"{parent.decode()}.{child}" for child in names)]
            pending += names
    return hashlib.sha256(b"\0".join(sources[name] for name in sorted(sources))).hexdigest()


def _compile_cached[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    decorate = numba.njit(cache=True, **OPTIONS, **options)
    try:
        dispatcher: Any = decorate(function)
    except RuntimeError:  # no writable cache directory; the workers must share one
        directory = str(get_scratch_directory())
        os.environ["NUMBA_CACHE_DIR"] = numba.config.CACHE_DIR = directory  # type: ignore[attr-defined]
        dispatcher = decorate(function)
    if dispatcher is not function:  # NUMBA_DISABLE_JIT returns the function itself
        # Numba has no public way to extend a cache's key. It discards an index with another stamp.
        index = dispatcher._cache._cache_file
        digest = _compute_source_digest(function.__module__, Path(function.__code__.co_filename))
        index._source_stamp = (index._source_stamp, digest)
    return cast(Function, dispatcher)


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function on first use, and keep it on disk. It runs without the GIL."""
    return _compile_cached(function, nogil=True)


def compile_inner_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that other kernels call.

    Each caller gets its own copy. Otherwise the linker picks among copies that round differently,
    and a run with newly compiled kernels differs from one with cached kernels.
    """
    return _compile_cached(function, nogil=True, forceinline=True)


def compile_short_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that is too short to be worth releasing the GIL."""
    return _compile_cached(function, forceinline=True)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Copy a function's source into each kernel that calls it, which is quickest to compile."""
    return cast(Function, numba.njit(inline="always")(function))
