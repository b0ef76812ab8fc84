import subprocess
import sys
from pathlib import Path

import pytest

KERNEL_SOURCE = """
from evorun.runtime.jit import compile_kernel
from sample.helpers import (
    scale_value,
)

@compile_kernel
def compute_value(value):
    return scale_value(value)
"""
HELPER_SOURCE = """
from evorun.runtime.jit import compile_inline
from sample import constants

@compile_inline
def scale_value(value):
    return constants.FACTOR * value
"""
SCRIPT = """
from sample.kernels import compute_value
print(compute_value(5), len(compute_value.stats.cache_hits))
"""


def run_kernel():
    """Return the kernel's result in a new process, and whether it came from the cache."""
    output = subprocess.check_output([sys.executable, "-B", "-c", SCRIPT], text=True)
    result, hit_count = map(int, output.split())
    return result, bool(hit_count)


@pytest.mark.slow
def test_kernel_is_recompiled_only_when_an_imported_source_changes():
    Path("sample").mkdir()
    Path("sample/kernels.py").write_text(KERNEL_SOURCE)
    Path("sample/helpers.py").write_text(HELPER_SOURCE)
    Path("sample/constants.py").write_text("FACTOR = 2")
    assert run_kernel() == (10, False)
    Path("sample/unrelated.py").write_text("FACTOR = 4")
    assert run_kernel() == (10, True)
    Path("sample/constants.py").write_text("FACTOR = 3")
    assert run_kernel() == (15, False)
