"""The device and the threads that run pretrained weights in this process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from shutil import which

_thread_count = os.process_cpu_count() or 1


def get_thread_count() -> int:
    return _thread_count


def set_thread_count(count: int) -> None:
    """A search sets its job count. Otherwise all cores are used."""
    global _thread_count
    _thread_count = count


@cache
def choose_device() -> str:
    """Return "cuda" or "cpu". PyTorch is slow to import, so the driver is looked up first."""
    if not (which("nvidia-smi") and find_spec("torch")):
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


@contextmanager
def use_torch_threads() -> Iterator[None]:
    import torch

    previous_count = torch.get_num_threads()
    torch.set_num_threads(get_thread_count())
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
