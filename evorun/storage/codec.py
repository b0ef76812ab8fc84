"""Serialization of typed dataclasses to JSON values and arrays.

Decoding follows the annotations, so a file can select no class outside `TAGS`. A class needs a tag
if it is saved whole, or fills a field whose annotation admits several classes. Tags never change.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from evorun.data.time.period_codes import FiscalYear
from evorun.data.time.time_grids import EvenGrid, MonthGrid
from evorun.field_annotations import Array, ExternalEstimatorField
from evorun.learners.external_estimator import ExternalEstimatorLearner
from evorun.learners.registry import ALL_FAMILIES
from evorun.models.direct_strategy import DirectStrategy
from evorun.models.ensemble import GraphPredictor
from evorun.models.expression.tree_predictor import TreePredictor
from evorun.models.features.nodes import FEATURE_TAGS
from evorun.models.pipeline import CertainClassModel, Pipeline
from evorun.models.recursive_strategy import RecursiveStrategy
from evorun.models.series_model import SeriesModel
from evorun.models.table_model import TableModel
from evorun.models.transforms import TRANSFORM_TAGS

TAGS: dict[str, type] = {
    "table": TableModel,
    "series": SeriesModel,
    "direct_strategy": DirectStrategy,
    "recursive_strategy": RecursiveStrategy,
    "even_grid": EvenGrid,
    "month_grid": MonthGrid,
    "fiscal_year": FiscalYear,
    "graph": GraphPredictor,
    "pipeline": Pipeline,
    "certain_class": CertainClassModel,
    **TRANSFORM_TAGS,
    **FEATURE_TAGS,
    "neural_trees": TreePredictor,
    **{tag: kind for family in ALL_FAMILIES.values() for tag, kind in family.saved_classes.items()},
    **ExternalEstimatorLearner.saved_classes,
}


TYPE_KEY = "$type"
ARRAY_KEY = "$array"
ESTIMATOR_KEY = "$estimator"
TAG_BY_CLASS = {cls: tag for tag, cls in TAGS.items()}
BOUND_OPERATORS = {"ge": operator.ge, "gt": operator.gt, "le": operator.le, "lt": operator.lt}


@dataclass
class Encoder:
    """Collects the arrays and estimators, which JSON cannot hold, and emits references to them."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    estimators: list[object] = field(default_factory=list)

    def encode_value(self, value: Any) -> Any:
        match value:
            case np.generic():
                return value.item()
            case None | bool() | int() | float() | str():
                return value
            case list() | tuple():
                return [self.encode_value(item) for item in value]
            case dict():
                return {str(key): self.encode_value(item) for key, item in value.items()}
            case np.ndarray() if not value.dtype.hasobject:
                name = f"a{len(self.arrays)}"
                self.arrays[name] = value
                return {ARRAY_KEY: name}
            case _ if is_dataclass(value):
                return self._encode_dataclass(value)
        raise TypeError(f"a {type(value).__name__} cannot be saved")

    def _encode_dataclass(self, value: Any) -> dict[str, Any]:
        cls: type = type(value)
        encoded: dict[str, Any] = {TYPE_KEY: TAG_BY_CLASS[cls]} if cls in TAG_BY_CLASS else {}
        for name, annotation in _get_field_annotations(cls).items():
            if ExternalEstimatorField in _get_metadata(annotation):
                encoded[name] = {ESTIMATOR_KEY: len(self.estimators)}
                self.estimators.append(getattr(value, name))
            else:
                encoded[name] = self.encode_value(getattr(value, name))
        return encoded


@dataclass
class Decoder:
    """Raises ValueError, with the field's path, for a value that does not match its annotation."""

    arrays: Mapping[str, np.ndarray]
    estimators: Sequence[object] | None  # None leaves their fields empty
    objects: list[Any] = field(default_factory=list)  # every dataclass built, innermost first

    def decode_value(self, encoded: Any, annotation: Any = object) -> Any:
        if type(encoded) is annotation:
            return encoded
        type_arguments = get_args(annotation)
        origin = get_origin(annotation) or annotation
        if origin is Annotated:
            return self._decode_annotated(encoded, type_arguments[0], type_arguments[1:])
        if origin in (Union, UnionType):
            return self._decode_union(encoded, type_arguments)
        if origin is Literal:
            _require_match(encoded in type_arguments, encoded, f"one of {type_arguments}")
            return encoded
        if origin in (NoneType, bool, int, float, str):
            return _decode_scalar(encoded, origin)
        if origin in (list, tuple, Sequence):
            return self._decode_sequence(encoded, origin, type_arguments)
        if origin in (dict, Mapping):
            _require_match(type(encoded) is dict, encoded, "a mapping")
            key, item = type_arguments
            return {key(name): self.decode_value(value, item) for name, value in encoded.items()}
        if origin is np.ndarray:
            _require_match(
                type(encoded) is dict and encoded.get(ARRAY_KEY) in self.arrays, encoded, "an array"
            )
            return self.arrays[encoded[ARRAY_KEY]]
        if origin is Any:
            return self._decode_untyped(encoded)
        return self._decode_dataclass(encoded, origin)

    def _decode_annotated(self, encoded: Any, annotation: Any, metadata: tuple[Any, ...]) -> Any:
        if ExternalEstimatorField in metadata:
            return None if self.estimators is None else self.estimators[encoded[ESTIMATOR_KEY]]
        value = self.decode_value(encoded, annotation)
        for constraint in metadata:
            for name, compare in BOUND_OPERATORS.items():
                if value is not None and hasattr(constraint, name):
                    _require_match(
                        compare(value, getattr(constraint, name)), value, f"a value {constraint}"
                    )
        return value

    def _decode_union(self, encoded: Any, options: tuple[Any, ...]) -> Any:
        if type(encoded) in options:
            return encoded
        if type(encoded) is dict and TAGS.get(encoded.get(TYPE_KEY, "")) in options:
            return self._decode_dataclass(encoded, object)
        errors = []
        for option in options:
            try:
                return self.decode_value(encoded, option)
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def _decode_sequence(
        self, encoded: Any, origin: Any, type_arguments: tuple[Any, ...]
    ) -> Sequence[Any]:
        _require_match(type(encoded) is list, encoded, "a list")
        if origin is tuple and type_arguments[-1] is not Ellipsis:
            _require_match(
                len(encoded) == len(type_arguments), encoded, f"{len(type_arguments)} values"
            )
            return tuple(map(self.decode_value, encoded, type_arguments, strict=True))
        items = [self.decode_value(item, type_arguments[0]) for item in encoded]
        return tuple(items) if origin is tuple else items

    def _decode_untyped(self, encoded: Any) -> Any:
        if type(encoded) is dict and ARRAY_KEY in encoded:
            return self.decode_value(encoded, np.ndarray)
        if type(encoded) is dict and TYPE_KEY in encoded:
            return self._decode_dataclass(encoded, object)
        return encoded

    def _decode_dataclass(self, encoded: Any, expected: type) -> Any:
        _require_match(type(encoded) is dict, encoded, "an object")
        cls = _resolve_class(encoded.get(TYPE_KEY), expected)
        annotations = _get_field_annotations(cls)
        if unknown := encoded.keys() - annotations.keys() - {TYPE_KEY}:
            raise ValueError(f"unknown field {min(unknown)[:60]!r}")
        if missing := _get_required_fields(cls) - encoded.keys():
            raise ValueError(f"the field {min(missing)!r} is missing")
        axis_lengths = {name: value for name, value in encoded.items() if type(value) is int}
        values = {}
        for name in (name for name in annotations if name in encoded):
            try:
                values[name] = self.decode_value(encoded[name], annotations[name])
                _check_arrays(values[name], annotations[name], axis_lengths)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        instance = cls(**values)
        if hasattr(instance, "validate_fields"):
            instance.validate_fields()
        self.objects.append(instance)
        return instance


def _resolve_class(tag: Any, expected: type) -> type:
    if tag is None:
        _require_match(is_dataclass(expected), tag, "a type tag")
        return expected
    if tag not in TAGS:
        raise ValueError(f"unknown type {tag!r:.60}")
    cls = TAGS[tag]
    if getattr(expected, "_is_protocol", False):
        methods = [name for name, item in vars(expected).items() if callable(item)]
        is_compatible = all(hasattr(cls, name) for name in methods if not name.startswith("_"))
    else:
        is_compatible = issubclass(cls, expected)
    _require_match(is_compatible, tag, f"a {expected.__name__}")
    return cls


def _decode_scalar(encoded: Any, cls: type) -> Any:
    """Convert between int and float, which JSON does not distinguish."""
    convertible = cls in (int, float) and type(encoded) in (bool, int, float)
    _require_match(convertible and (cls is float or encoded % 1 == 0), encoded, cls.__name__)
    return cls(encoded)


def _check_arrays(value: Any, annotation: Any, axis_lengths: dict[str, int]) -> None:
    for constraint in _get_metadata(annotation):
        if isinstance(constraint, Array) and isinstance(value, np.ndarray):
            constraint.validate_array(value, axis_lengths)


def _require_match(condition: bool, actual: Any, expected: str) -> None:
    if not condition:
        raise ValueError(f"expected {expected}, not {actual!r:.60}")


@cache
def _get_metadata(annotation: Any) -> tuple[Any, ...]:
    """Return the `Annotated` metadata of `annotation`, or of its options if it is a union."""
    if get_origin(annotation) in (Union, UnionType):
        return tuple(
            constraint for option in get_args(annotation) for constraint in _get_metadata(option)
        )
    return getattr(annotation, "__metadata__", ())


@cache
def _get_field_annotations(cls: type) -> dict[str, Any]:
    annotations = get_type_hints(cls, include_extras=True)
    return {
        dataclass_field.name: annotations[dataclass_field.name]
        for dataclass_field in fields(cls)
        if dataclass_field.init
    }


@cache
def _get_required_fields(cls: type) -> set[str]:
    init_fields = (dataclass_field for dataclass_field in fields(cls) if dataclass_field.init)
    return {
        dataclass_field.name
        for dataclass_field in init_fields
        if dataclass_field.default is dataclass_field.default_factory is MISSING
    }
