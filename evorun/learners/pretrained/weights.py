"""Pretrained weights: their download, their pinned identity, and the consent to load them."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import ClassVar

from evorun.errors import InputError
from evorun.learners.learner import Learner, OptionalDependency, WeightsKind

SETTING_KEY = ("engine", "pretrained")
DIRECTORY_VARIABLE = "EVORUN_WEIGHTS"
DEPENDENCIES: dict[WeightsKind, OptionalDependency] = {
    "text": OptionalDependency("tokenizers", extra="text"),
    "table": OptionalDependency("tabicl", extra="tabicl"),
    "forecast": OptionalDependency("chronos", extra="chronos"),
}
CONFIG_FILE, TENSOR_FILE, TOKENIZER_FILE = "config.json", "model.safetensors", "tokenizer.json"
CLASSIFIER_FILE = "tabicl-classifier-v2-20260212.ckpt"
REGRESSOR_FILE = "tabicl-regressor-v2-20260212.ckpt"
# No other file is downloaded or read, so a repository's code never runs.
FILE_NAMES: dict[WeightsKind, tuple[str, ...]] = {
    "text": (CONFIG_FILE, TOKENIZER_FILE, TENSOR_FILE),
    "table": (CLASSIFIER_FILE, REGRESSOR_FILE),
    "forecast": (CONFIG_FILE, TENSOR_FILE),
}
CHRONOS_PIPELINES = ("Chronos2Pipeline", "Chronos3Pipeline")


@dataclass(frozen=True)
class Weights:
    kind: WeightsKind
    source: str  # an absolute directory, or `name@commit` on the model hub
    hashes: tuple[tuple[str, str], ...] = ()  # (file name, SHA-256); none in a model of 0.2.0
    is_blocked: bool = field(default=False, init=False, compare=False, repr=False)  # not saved

    # float32 sums depend on the processor and the batch size. `hashes` detects changed weights.
    probe_tolerance: ClassVar[float] = 1e-2

    def validate_fields(self) -> None:
        if not {name for name, _ in self.hashes} <= set(FILE_NAMES[self.kind]):
            raise ValueError(f"hashes names a file that {self.kind} weights do not have")

    @property
    def file_names(self) -> list[str]:
        return [name for name, _ in self.hashes] or list(FILE_NAMES[self.kind])

    def require_consent(self, allow: Sequence[str]) -> None:
        """Raise unless `allow` permits `source`, or the user has supplied a copy of its files."""
        module = DEPENDENCIES[self.kind].module
        if module not in allow and self._find_local_copy() is None:
            raise InputError(
                f"this model loads and runs the pretrained model {self.source!r:.200}. If you "
                f"trust it, add --allow-module {module} (in Python, `allow=[{module!r}]`), or set "
                f"{DIRECTORY_VARIABLE} to a directory with a copy of its files",
                code="module_not_allowed",
            )

    def block_loading(self) -> None:
        """Make `fetch_directory` require consent. Weights that are already loaded still run."""
        object.__setattr__(self, "is_blocked", True)

    def fetch_directory(self) -> Path:
        """Return the directory of the files, after verifying their hashes."""
        if self.is_blocked:
            self.require_consent(())
        DEPENDENCIES[self.kind].require()
        directory = self._find_local_copy() or _fetch_files(self.source, self.file_names)
        if name := self._find_mismatch(directory):
            message = f"{directory / name} differs from the file that the model was fitted with"
            raise InputError(f"{message}. Restore it, or refit", code="weights_changed")
        return directory

    def _find_local_copy(self) -> Path | None:
        """Return `$EVORUN_WEIGHTS`, or a subdirectory of it, if it has the pinned files."""
        if not (self.hashes and (root := os.environ.get(DIRECTORY_VARIABLE))):
            return None
        directories = [Path(root), *sorted(Path(root).glob("*/"))]
        return next((path for path in directories if not self._find_mismatch(path)), None)

    def _find_mismatch(self, directory: Path) -> str | None:
        changed = (name for name, digest in self.hashes if _hash_file(directory / name) != digest)
        return next(changed, None)


@dataclass(frozen=True, kw_only=True)
class PretrainedLearner(Learner):
    """Keyword-only fields are not settings, so neither a spec nor a checkpoint can set them."""

    weights: Weights | None = None

    def get_weights(self) -> Weights:
        assert self.weights, f"{self.name} has no weights"
        return self.weights


def identify_source(source: str) -> WeightsKind:
    """Return the kind of model in `source`. At most its `config.json` is downloaded."""
    if Path(source).is_dir():
        is_table = any(Path(source, name).is_file() for name in FILE_NAMES["table"])
    else:  # TabICL's repository has only checkpoints
        is_table = bool(re.match(r"[\w.-]+/tabicl", source, re.IGNORECASE))
    if is_table:
        return "table"
    with translate_errors(source):
        config = json.loads((_fetch_files(source, [CONFIG_FILE]) / CONFIG_FILE).read_bytes())
        if config.get("chronos_pipeline_class") in CHRONOS_PIPELINES:
            return "forecast"
        if config.get("model_type") == "bert" and config.get("hidden_act") == "gelu":
            return "text"
    message = f"{source!r} is not Chronos-2, Chronos-3, TabICL or a BERT text encoder"
    raise InputError(message, SETTING_KEY, code="unsupported_pretrained")


def pin_source(source: str, kind: WeightsKind, *, is_classification: bool = False) -> Weights:
    """Fetch `source`, and return it with its absolute path or its commit, and its hashes."""
    DEPENDENCIES[kind].require(SETTING_KEY)
    names = FILE_NAMES[kind]
    if kind == "table":
        names = (CLASSIFIER_FILE if is_classification else REGRESSOR_FILE,)
    directory = _fetch_files(source, names)
    name = source.partition("@")[0]
    source = str(directory) if Path(source).is_dir() else f"{name}@{directory.name}"
    return Weights(kind, source, tuple((name, _hash_file(directory / name)) for name in names))


@contextmanager
def translate_errors(source: str) -> Iterator[None]:
    """Raise InputError for any error of a hub, or of a library that parses `source`'s files."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # `tokenizers` raises the base class
        cause = error.__cause__ or error  # the hub's client wraps the HTTP error
        summary = f"{type(cause).__name__}: {cause}".partition("\n")[0]
        message = f"cannot load the pretrained model {source!r}: {summary}"
        raise InputError(message, SETTING_KEY, code="pretrained_unavailable") from None


def _fetch_files(source: str, names: Sequence[str]) -> Path:
    """Return the directory that has `names`. That of a hub snapshot is named after its commit."""
    with translate_errors(source):
        if Path(source).is_dir() or Path(source).is_absolute():
            for name in names:
                Path(source, name).stat()
            return Path(source).resolve()
        OptionalDependency("huggingface_hub", extra="pretrained").require(SETTING_KEY)
        from huggingface_hub import hf_hub_download

        repository, _, revision = source.partition("@")
        for name in names:
            directory = Path(hf_hub_download(repository, name, revision=revision or None)).parent
            revision = directory.name
        return directory


def _hash_file(path: Path) -> str:
    """Return the SHA-256 of `path`, or "" if it is not a regular file."""
    if not path.is_file():
        return ""
    status = path.stat()
    return _compute_digest(path.resolve(), status.st_size, status.st_ctime_ns)


@cache
def _compute_digest(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
