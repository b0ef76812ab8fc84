"""Digests of a fit's inputs and source code, for cache keys."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np

from evorun.learners.external_estimator import ExternalEstimatorLearner
from evorun.learners.learner import Learner
from evorun.learners.registry import get_family
from evorun.search.learner_config import LearnerConfig

LIBRARIES = ("numpy", "scipy", "scikit-learn", "lightgbm", "numba")
PRETRAINED_LIBRARIES = {"text": ["tokenizers"], "table": ["tabicl", "torch"]}
PACKAGE_DIRECTORY = Path(__file__).parents[1]


@dataclass
class CacheKeys:
    """Creates keys that cover `arrays`, the repr of `parameters`, the libraries and the source."""

    arrays: list[np.ndarray | None]
    parameters: tuple[object, ...]
    _sources: dict[str, str] = field(default_factory=dict)

    def create_key(self, config: LearnerConfig, learner: Learner, job: object) -> str:
        if isinstance(learner, ExternalEstimatorLearner) and config.model not in self._sources:
            modules = {config.model, *(base.__module__ for base in learner.source.__mro__)}
            packages = {name.partition(".")[0] for name in modules}
            files = {file for package in packages for file in _list_source_files(package)}
            self._sources[config.model] = _hash_files(files)
        kinds = sorted(filter(None, (get_family(name).weights_kind for name in config.families)))
        versions = [version(name) for kind in kinds for name in PRETRAINED_LIBRARIES[kind]]
        return f"{self._digest} {self._sources.get(config.model)} {versions} {config.key} {job}"

    @cached_property
    def _digest(self) -> str:
        environment = hash_package(PACKAGE_DIRECTORY), sys.version, *_list_library_versions()
        digest = hashlib.sha256(repr((self.parameters, environment)).encode())
        for array in (np.empty(0) if array is None else array for array in self.arrays):
            digest.update(f"{array.shape} {array.dtype}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def hash_package(directory: Path) -> str:
    """It is not cached, because workers restart with the new source after an edit."""
    return _hash_files(directory.rglob("*.py"))


@cache
def _list_library_versions() -> list[str]:
    return list(map(version, LIBRARIES))


def _list_source_files(package: str) -> list[Path]:
    """Return a package's files, and for an uninstalled one also the modules beside it."""
    module = sys.modules.get(package)
    directories = [Path(directory) for directory in getattr(module, "__path__", [])]
    file = getattr(module, "__file__", None)
    paths = directories or ([Path(file)] if file else [])
    files = [] if directories else list(paths)
    for parent in {path.parent for path in paths if not _is_installed(path)}:
        files += parent.glob("*.py")
        directories += [marker.parent for marker in parent.glob("*/__init__.py")]
    return files + [file for directory in directories for file in directory.rglob("*.py")]


def _is_installed(path: Path) -> bool:
    in_library = path.is_relative_to(sysconfig.get_path("stdlib"))
    return in_library or bool({"site-packages", "dist-packages"} & set(path.parts))


def _hash_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, paths), key=str):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
