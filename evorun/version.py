"""evorun's version, which the build reads, and the versions of the libraries that models use."""

from functools import cache
lazy from importlib.metadata import version

__version__ = "0.3.0"
LIBRARIES = ("numpy", "pandas", "scipy", "scikit-learn", "lightgbm", "numba", "skops")


@cache
def get_versions() -> dict[str, str]:
    return {"evorun": __version__} | {name: version(name) for name in LIBRARIES}
