"""A model's inputs, each of shape (row_count,), and the features that its schema makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from evorun.data.schema.column_formats import MAX_MAGNITUDE, ColumnFormat
from evorun.data.schema.feature_schema import Column, Schema
from evorun.errors import InputError
from evorun.export.level_spellings import list_missing_codes
from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.categories import encode_categories, join_vectors
from evorun.export.onnx_export.tensors import Tensor

ROW_AXIS = "row_count"
MICROSECONDS_PER_DAY = 86400e6
EPOCH_DAY_OF_ERA = 719_468  # the days from 1 March of the year 0 to 1970
DESCRIPTIONS = {
    "number": "A number{unit}, or NaN if missing",
    "date": "Seconds since 1970 on the local clock, or NaN if missing",
    "category": "A level, or an empty string if missing",
    "text": "Unused",
}

type FeatureBlock = tuple[Tensor, Sequence[int]]  # and the schema's index of each of its columns


def create_input(name: str, column_format: ColumnFormat) -> Tensor:
    unit = f" in {column_format.unit}" if column_format.unit else ""
    return ops.apply_operator(
        ops.INPUT,
        name=name,
        dtype=np.dtype(float if column_format.kind in ("number", "date") else object),
        shape=(ROW_AXIS,),
        description=DESCRIPTIONS[column_format.kind].format(unit=unit),
    )


def create_text_error(name: str) -> InputError:
    return InputError(
        f"the free text column {name!r} cannot be exported to ONNX. Set its kind to `ignore` or "
        "`category` in `data.columns`, or use `evorun serve`",
        ("data", "columns", name),
        code="unsupported_onnx_input",
    )


def encode_features(schema: Schema, inputs: dict[str, Tensor]) -> Tensor:
    """Return the tensor of `schema.encode`. `inputs` are by column name."""
    encoder = _FeatureEncoder(schema, inputs)
    blocks, indices = zip(*encoder.encode_blocks(), strict=True)
    if schema.is_float32:
        blocks = tuple(map(ops.round_to_float32, blocks))
    return ops.select_columns(ops.concatenate(blocks), np.argsort(np.concatenate(indices)))


@dataclass
class _FeatureEncoder:
    """Encodes all columns of a kind together, since each operator has a fixed cost."""

    schema: Schema
    inputs: dict[str, Tensor]
    starts: dict[str, int] = field(default_factory=dict)  # each column's first feature

    def encode_blocks(self) -> list[FeatureBlock]:
        for index, feature in enumerate(self.schema.features):
            self.starts.setdefault(feature.column.name, index)
        blocks: list[FeatureBlock] = []
        if numbers := self._select_kind("number"):
            cells = join_vectors([self.inputs[column.name] for column in numbers])
            values = clean_numbers(cells, [column.format for column in numbers])
            blocks += self._encode_numbers(numbers, values)
        for column in self._select_kind("date"):
            blocks += self._encode_date(column)
        if categories := self._select_kind("category"):
            codes = encode_categories(categories, [self.inputs[c.name] for c in categories])
            blocks.append((codes, [self.starts[column.name] for column in categories]))
        for column in self._select_kind("text"):
            width, start = len(column.parts) + column.packed, self.starts[column.name]
            refusal = ops.apply_operator(
                ops.REFUSAL, width=width, error=create_text_error(column.name)
            )
            blocks.append((refusal, range(start, start + width)))
        return blocks

    def _select_kind(self, kind: str) -> list[Column]:
        return [column for column in self.schema.columns if column.format.kind == kind]

    def _encode_numbers(self, columns: list[Column], values: Tensor) -> list[FeatureBlock]:
        """Return the main features, the outlier indicators and the key codes."""
        main, blocks = values, list[FeatureBlock]()
        if any(column.outliers for column in columns):
            low, high = np.array([column.limits for column in columns]).T
            fills = np.array([column.fill for column in columns])
            main = ops.where((values < low) | (values > high), fills, values)
            blocks.append(self._encode_indicators(columns, values))
        center, scale = np.array([(column.center, column.scale) for column in columns]).T
        if center.any() or (scale != 1).any():
            main = ops.clip((main - center) / scale, -MAX_MAGNITUDE, MAX_MAGNITUDE)
        for position, column in enumerate(columns):
            if column.keys:
                keys = np.array(column.keys, float)
                cells = ops.select_columns(values, [position])
                codes = ops.map_values(cells, keys, np.arange(len(keys), dtype=float), np.nan)
                blocks.append((codes, [self.starts[column.name] + 1 + len(column.outliers)]))
        return [(main, [self.starts[column.name] for column in columns]), *blocks]

    def _encode_indicators(self, columns: list[Column], values: Tensor) -> FeatureBlock:
        rows = []
        for position, column in enumerate(columns):
            start = self.starts[column.name] + max(1, len(column.parts))
            for index, (operator, threshold) in enumerate(column.conditions, start):
                rows.append((index, position, 1 if operator == ">" else -1, threshold))
        indices, positions, signs, thresholds = map(np.array, zip(*rows, strict=True))
        flags = ops.select_columns(values, positions) * signs > thresholds * signs
        return ops.cast(flags), indices.tolist()

    def _encode_date(self, column: Column) -> list[FeatureBlock]:
        seconds = ops.reshape(self.inputs[column.name], -1, 1)
        microseconds = ops.apply_elementwise("Round", seconds * 1e6)
        for code in column.format.missing:
            is_missing = ops.is_equal(microseconds / MICROSECONDS_PER_DAY, code)
            microseconds = ops.where(is_missing, np.nan, microseconds)
        # The years 1 to 9999, which also rejects most times in a unit smaller than seconds.
        is_invalid = (seconds < -62_135_596_800) | (seconds >= 253_402_300_800)
        message = f"{column.name!r} must be in seconds since 1970"
        parts = _compute_date_parts(ops.require_all(microseconds, is_invalid, message))
        start = self.starts[column.name]
        others = [(parts[part], [index]) for index, part in enumerate(column.parts, start)][1:]
        return [*self._encode_numbers([column], parts[column.parts[0]]), *others]


def clean_numbers(values: Tensor, formats: Sequence[ColumnFormat]) -> Tensor:
    """Replace missing-value codes by NaN. A number that `predict` rejects fails inference."""
    code_lists = list(map(list_missing_codes, formats))
    for index in range(max(map(len, code_lists))):
        codes = np.array([row[index] if index < len(row) else np.nan for row in code_lists])
        values = ops.where(ops.is_equal(values, codes), np.nan, values)
    limits = np.array([fmt.max_magnitude for fmt in formats])
    if not all(is_strict := [fmt.strict for fmt in formats]):
        values = ops.where(abs(values) > np.where(is_strict, np.inf, limits), np.nan, values)
    if not any(is_strict):
        return values
    return ops.require_all(values, abs(values) > limits, "a number is infinite or too large")


def _compute_date_parts(microseconds: Tensor) -> dict[str, Tensor]:
    """Return each of `DATE_PARTS`, in the Gregorian calendar with years that start in March."""
    days = microseconds / MICROSECONDS_PER_DAY
    whole_days = ops.floor(days)
    # In quarters of a day, so that a century and a year have whole lengths.
    quarters = 4 * (whole_days + EPOCH_DAY_OF_ERA) + 3
    day_of_century = ops.floor(_compute_remainder(quarters, 146_097) / 4)
    day_of_year = ops.floor(_compute_remainder(4 * day_of_century + 3, 1461) / 4)
    fifths = 5 * day_of_year + 2  # five months have 153 days
    return {
        "days": days,
        "month": _compute_remainder(ops.floor(fifths / 153) + 2, 12) + 1,
        "day": ops.floor(_compute_remainder(fifths, 153) / 5) + 1,
        "weekday": _compute_remainder(whole_days + 3, 7),
        "hour": (microseconds - whole_days * MICROSECONDS_PER_DAY) / 3600e6,
    }


def _compute_remainder(values: Tensor, divisor: int) -> Tensor:
    return values - ops.floor(values / divisor) * divisor
