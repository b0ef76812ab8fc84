"""A spec's values with the source location of each key, so that an error can name its line."""

import copy
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from evorun.data.readers.dialect import open_text
from evorun.data.readers.table_reader import STDIN
from evorun.errors import InputError, Key
from evorun.experiment.spec import Spec, describe_validation_error
from evorun.experiment.yaml_io import YamlParser, parse_key

MAX_SPEC_BYTES = 2_000_000
MAX_ERRORS = 10  # in one message


def convert_to_builtins(value: Any) -> Any:
    """Return `value` with NumPy and pandas scalars and arrays, at any depth, as built-in types."""
    match value:
        case np.datetime64():
            return pd.Timestamp(value)
        case np.floating():
            return float(str(value))  # np.float32(0.1) becomes 0.1, not 0.10000000149
        case np.generic():
            return value.item()
        case np.ndarray() if not value.ndim:
            return convert_to_builtins(value[()])
        case list() | np.ndarray() | pd.Index() | pd.Series():
            return [convert_to_builtins(item) for item in value]
        case tuple():
            return tuple(map(convert_to_builtins, value))
        case Mapping():
            return {convert_to_builtins(key): convert_to_builtins(value[key]) for key in value}
    return value


@dataclass
class SpecDocument:
    path: Path
    values: dict[str, Any] = field(default_factory=dict)
    locations: dict[Key, str] = field(default_factory=dict)

    @staticmethod
    def from_file(path: Path, overrides: Iterable[str] = ()) -> SpecDocument:
        if not path.is_file():
            raise InputError(f"the spec {path} does not exist", code="file_not_found")
        if path.stat().st_size > MAX_SPEC_BYTES:
            message = f"the spec {path} exceeds the limit of {MAX_SPEC_BYTES:,} bytes"
            raise InputError(message, code="limit_exceeded")
        try:
            text = open_text(io.BytesIO(path.read_bytes())).read()
        except (InputError, UnicodeError) as error:
            raise InputError(f"cannot read {path}: {error}", code="wrong_encoding") from None
        parser = YamlParser(text, str(path), is_file=True)
        document = SpecDocument(path, parser.parse_value(), parser.locations)
        if not isinstance(document.values, dict):
            message = f"{path}:1: a spec must be a mapping with the keys `data` and `engine`"
            raise InputError(message, code="invalid_spec")
        for override in overrides:
            document._apply_override(override)
        return document

    @staticmethod
    def from_mapping(values: Mapping[str, Any], name: str = "spec") -> SpecDocument:
        """Return a spec given in Python. Errors refer to it as `name`."""
        return SpecDocument(Path(name), convert_to_builtins(values), {(): name})

    def set_value(self, key: Key, value: Any) -> None:
        parent: Any = self.values
        try:
            for part in key[:-1]:
                if isinstance(parent, dict) and parent.get(part) is None:
                    parent[part] = {}
                parent = parent[part]
            parent[key[-1]] = value
        except TypeError, IndexError:
            message = f"{self.get_location(key)}: the spec has no key {'.'.join(map(str, key))}"
            raise InputError(message, code="unknown_key") from None

    def with_sweep_values(self, changes: dict[str, Any]) -> SpecDocument:
        """Return the document of one point of the sweep."""
        point = SpecDocument(
            self.path, copy.deepcopy(self.values) | {"sweep": {}}, dict(self.locations)
        )
        for name, value in sorted(changes.items(), key=lambda change: len(parse_key(change[0]))):
            index = self.values["sweep"][name].index(value)
            point.locations[parse_key(name)] = self.get_location(("sweep", name, index))
            point.set_value(parse_key(name), copy.deepcopy(value))
        return point

    def validate_spec(self) -> Spec:
        self._fill_swept_sections()
        try:
            spec = Spec.model_validate(self.values)
        except ValidationError as error:
            lines: dict[Key, str] = {}
            for details in error.errors()[: 5 * MAX_ERRORS]:  # a union has one for each member
                key, message = describe_validation_error(details, self.values)
                lines.setdefault(key, f"{self.get_location(key)}: {message}")
            message = "\n".join(list(lines.values())[:MAX_ERRORS])
            is_unknown_key = error.errors()[0]["type"] == "extra_forbidden"
            code = "unknown_key" if is_unknown_key else "invalid_spec"
            raise InputError(message, code=code) from None
        for name in ("path", "test_path"):
            if (path := getattr(spec.data, name)) and path != STDIN:
                setattr(spec.data, name, self._resolve_path(path))
        if spec.engine.kind == "edge" and (sources := spec.engine.pretrained):
            resolved = [self._resolve_source(source) for source in spec.engine.pretrained_sources]
            spec.engine.pretrained = resolved[0] if isinstance(sources, str) else resolved
        return spec

    def _resolve_source(self, source: str) -> str:
        """Return a directory as an absolute path. Anything else is a name on the model hub."""
        return str(path) if (path := self._resolve_path(source)).is_dir() else source

    def _resolve_path(self, path: str | Path) -> Path:
        """Return `path`, which is relative to the spec's directory, as an absolute path."""
        # Unlike Path.expanduser, this takes `~x.csv` for a file's name.
        return (self.path.parent / os.path.expanduser(path)).resolve()  # noqa: PTH111

    def get_location(self, key: Key) -> str:
        for kind in ("space", "settings"):  # a model's setting stands under either
            if (nested_key := (*key[:-1], kind, *key[-1:])) in self.locations:
                return self.locations[nested_key]
        known_prefixes = (
            key[:end] for end in range(len(key), 0, -1) if key[:end] in self.locations
        )
        return self.locations.get(next(known_prefixes, ()), f"{self.path}:1")

    def is_recorded(self, key: Key) -> bool:
        """Return True if `key` is read from the spec.yaml that a run wrote, and not overridden.

        Such a spec must stay runnable, even with a key that an older evorun accepted and ignored.
        """
        return (
            self.path.name == "spec.yaml"
            and self.path.with_name("run.json").is_file()
            and self.get_location(key).startswith(f"{self.path}:")
        )

    @contextmanager
    def add_error_locations(self) -> Iterator[None]:
        """Prefix each InputError that has a key with that key's file and line."""
        try:
            yield
        except InputError as error:
            if not error.key:
                raise
            raise InputError(f"{self.get_location(error.key)}: {error}", code=error.code) from None

    def _fill_swept_sections(self) -> None:
        """Give a section that only the sweep defines its first swept value."""
        sweep = self.values.get("sweep")
        for section in ("data", "engine"):
            options = sweep.get(section) if isinstance(sweep, dict) else None
            if section not in self.values and options and isinstance(options, list):
                self.values[section] = options[0]
                self.locations[(section,)] = self.get_location(("sweep", section, 0))

    def _apply_override(self, override: str) -> None:
        name, equals, value = override.partition("=")
        if not equals or not name:
            message = f"--set takes KEY=VALUE, as in --set seed=1, not {override!r}"
            raise InputError(message, code="invalid_argument")
        key = parse_key(name)
        option = f"--set {name}"
        self.locations = {
            other_key: location
            for other_key, location in self.locations.items()
            if other_key[: len(key)] != key
        }
        for end in range(1, len(key) + 1):
            self.locations.setdefault(key[:end], option)
        parser = YamlParser(value, option, is_file=False)
        self.set_value(key, parser.parse_value(key))
        self.locations |= parser.locations
