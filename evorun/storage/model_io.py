"""Saved models: `model.json`, an npz file of arrays, and a skops file of external estimators."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evorun.errors import InputError
from evorun.models.base_model import Model
from evorun.storage.codec import Decoder, Encoder
from evorun.storage.file_io import (
    CORRUPT_FILE_ERRORS,
    dump_arrays,
    load_arrays,
    read_file,
    write_file,
)
from evorun.storage.probes import Probe, check_probes, record_probes
from evorun.version import get_versions
lazy from evorun.storage.format_1_migration import migrate_format_1
lazy from evorun.storage.format_2_migration import migrate_format_2
lazy from evorun.storage.skops_io import dump_estimators, load_estimators

FORMAT_VERSION = 3
DOCUMENT_NAME = "model.json"
# Attachments are named by the digest of their content. `members` belongs to format 1.
ATTACHMENT_NAME = re.compile(r"(arrays|estimators|members)-(?P<digest>[0-9a-f]{12})\.(npz|skops)")


@dataclass(frozen=True)
class EncodedModel:
    """A saved model's files, parsed but not yet decoded."""

    model: dict[str, Any]
    probes: list[dict[str, Any]]
    arrays: dict[str, np.ndarray]
    estimators: bytes | None


def save_model(model: Model, directory: str | os.PathLike[str]) -> None:
    """Write `model` over the directory's earlier model, and leave other files unchanged.

    `model.json` is written last and names its attachments, so they are always consistent.
    """
    directory = Path(directory)
    check_destination(directory)
    encoder = Encoder()
    encoded = encoder.encode_value(model)
    # Probes come from a decoded copy, so a model that cannot be loaded is never written.
    decoder = Decoder(encoder.arrays, encoder.estimators)
    decoder.decode_value(encoded, Model)
    probes = [asdict(probe) for probe in record_probes(decoder.objects)]
    arrays = dump_arrays(encoder.arrays) if encoder.arrays else None
    estimators = None
    if encoder.estimators:
        estimators = dump_estimators(encoder.estimators)
    directory.mkdir(parents=True, exist_ok=True)
    attachments = {
        "arrays": _write_attachment(directory, "arrays-{}.npz", arrays),
        "estimators": _write_attachment(directory, "estimators-{}.skops", estimators),
    }
    document = {"format": FORMAT_VERSION, "versions": get_versions(), **attachments}
    write_file(
        directory / DOCUMENT_NAME, json.dumps(document | {"model": encoded, "probes": probes})
    )
    for path in directory.iterdir():
        if path.name not in attachments.values() and _is_attachment(path):
            path.unlink()


def check_destination(directory: Path) -> None:
    """Raise InputError if saving in `directory` would replace a file that evorun did not write."""
    if directory.is_symlink():
        raise InputError(f"{directory} is a link, not a directory", code="invalid_output")
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file, not a directory", code="invalid_output")
    path = directory / DOCUMENT_NAME
    if path.is_symlink() or (path.exists() and not _is_document(path)):
        message = f"{path} is not a model that evorun saved. Move it, or choose another directory"
        raise InputError(message, code="protected_file")


def check_format(path: Path, format_version: object) -> None:
    if format_version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format {format_version!r:.20}, not 1 to {FORMAT_VERSION}. Upgrade evorun",
            code="unsupported_format",
        )


def load(run: str | os.PathLike[str], allow: Iterable[str] = ()) -> Any:
    """Return the model of a run directory, or of a directory that `save` wrote.

    `allow` names the modules whose estimators the model may hold. Loading them runs their code.
    """
    directory, document = _read_document(Path(run))
    modules = [allow] if isinstance(allow, str) else list(allow)
    try:
        encoded = _read_encoded_model(directory, document)
        estimators: list[object] = []
        if encoded.estimators is not None:
            estimators = load_estimators(encoded.estimators, modules)
        decoder = Decoder(encoded.arrays, estimators)
        model = decoder.decode_value(encoded.model, Model)
        for part in decoder.objects:
            if hasattr(part, "require_consent"):  # before the probes, which would run it
                part.require_consent(modules)
        with np.errstate(all="ignore"):
            check_probes(decoder.objects, [Probe(**probe) for probe in encoded.probes])
    except InputError:
        raise
    except CORRUPT_FILE_ERRORS as error:
        raise _build_load_error(directory, document, error) from None
    return model


def load_without_estimators(path: str | os.PathLike[str]) -> Any:
    """Return the model without its external estimators, to describe it and not to predict."""
    directory, document = _read_document(Path(path))
    try:
        encoded = _read_encoded_model(directory, document)
        decoder = Decoder(encoded.arrays, None)
        model = decoder.decode_value(encoded.model, Model)
        for part in decoder.objects:
            if hasattr(part, "block_loading"):
                part.block_loading()
        return model
    except CORRUPT_FILE_ERRORS as error:
        raise _build_load_error(directory, document, error) from None


def _read_document(path: Path) -> tuple[Path, dict[str, Any]]:
    directory = path if (path / DOCUMENT_NAME).exists() else path / "model"
    try:
        document = json.loads(read_file(directory / DOCUMENT_NAME))
        format_version = document["format"]
    except FileNotFoundError, NotADirectoryError:
        raise InputError(f"{path} holds no saved model", code="model_not_found") from None
    except CORRUPT_FILE_ERRORS as error:
        message = f"{directory / DOCUMENT_NAME} is corrupt: {error}"
        raise InputError(message, code="corrupt_file") from None
    check_format(path, format_version)
    return directory, document


def _read_encoded_model(directory: Path, document: dict[str, Any]) -> EncodedModel:
    """Return the model in the current format, migrated in memory if it is older."""
    if document["format"] == 1:
        members = _read_attachment(directory, document["members"])
        model, estimators = migrate_format_1(document, members)
        encoder = Encoder()
        model, arrays, probes = encoder.encode_value(model), encoder.arrays, [document["probe"]]
    else:
        archive = _read_attachment(directory, document["arrays"])
        estimators = _read_attachment(directory, document["estimators"])
        arrays = {} if archive is None else load_arrays(archive)
        model, probes = document["model"], document["probes"]
    if document["format"] <= 2:
        model, arrays, probes = migrate_format_2(model, arrays, probes)
    return EncodedModel(model, probes, arrays, estimators)


def _build_load_error(directory: Path, document: dict[str, Any], error: Exception) -> InputError:
    cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
    saved_versions = document.get("versions")
    saved_versions = saved_versions if isinstance(saved_versions, dict) else {}
    pins = [
        f"{name}=={saved_versions[name]}"
        for name, installed in get_versions().items()
        if saved_versions.get(name, installed) != installed
        and re.fullmatch(r"[\w.+]{1,30}", str(saved_versions[name]))
    ]
    advice = f"Install what saved it (pip install {' '.join(pins)}), or refit" if pins else "Refit"
    spec = directory.parent / "spec.yaml"
    command = f": evorun run {spec}" if spec.exists() else ""
    message = f"cannot load the model in {directory}: {cause}.\n{advice} it{command}"
    return InputError(message, code="invalid_model")


def _write_attachment(directory: Path, pattern: str, content: bytes | None) -> str | None:
    if content is None:
        return None
    name = pattern.format(_compute_digest(content))
    write_file(directory / name, content)
    return name


def _read_attachment(directory: Path, name: str | None) -> bytes | None:
    if name is None:
        return None
    if not ATTACHMENT_NAME.fullmatch(name):
        raise ValueError(f"{name!r:.60} is not the name of one of its files")
    return read_file(directory / name)


def _is_attachment(path: Path) -> bool:
    """Return True if the name of `path` holds the digest of its content, so evorun wrote it."""
    match = ATTACHMENT_NAME.fullmatch(path.name)
    if not match or path.is_symlink() or not path.is_file():
        return False
    return match["digest"] == _compute_digest(path.read_bytes())


def _is_document(path: Path) -> bool:
    try:
        return "evorun" in json.loads(read_file(path))["versions"]
    except CORRUPT_FILE_ERRORS:
        return False


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
