"""The steps of a `Pipeline`. Each is a saved dataclass that computes one function of a matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Annotated, Literal, Protocol

import numpy as np
from annotated_types import Ge, Gt

from evorun.field_annotations import Array, check_indices

TRANSFORM_BLOCK_CELLS = 200_000  # transformed at once, so that they stay in the CPU's cache
TAIL_START = 4  # standard deviations, beyond which `CompressTails` is logarithmic
PAIR_OPERATIONS = (np.add, np.subtract, np.multiply, np.divide)
GRADIENT_GRID_SIZE = 7  # the maximum number of pooling cells along each side
GRADIENT_BLUR = 2.5  # a pixel one cell from a cell's center has the weight exp(-GRADIENT_BLUR)

ColumnIndices = Annotated[np.ndarray, Array(int, "columns")]
ColumnValues = Annotated[np.ndarray, Array(float, "columns")]


class Transform(Protocol):
    def transform(self, x: np.ndarray) -> np.ndarray:
        """Map `x`, shape (row_count, column_count), row by row and without modifying it."""


@dataclass(frozen=True)
class SelectColumns:
    indices: ColumnIndices

    def transform(self, x: np.ndarray) -> np.ndarray:
        return x[:, self.indices]


@dataclass(frozen=True)
class Concatenate:
    """Applies each branch to the same input, and joins the results' columns."""

    branches: list[list[Transform]]

    def transform(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([apply_in_order(branch, x) for branch in self.branches], 1)


@dataclass(frozen=True)
class Cast:
    dtype: Literal["float32", "float64"] = "float64"

    def transform(self, x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x, self.dtype)


@dataclass(frozen=True)
class Impute:
    values: ColumnValues

    def transform(self, x: np.ndarray) -> np.ndarray:
        missing = np.isnan(x)
        return np.where(missing, self.values, x) if missing.any() else x


@dataclass(frozen=True)
class FlagMissing:
    indices: ColumnIndices

    def transform(self, x: np.ndarray) -> np.ndarray:
        return np.isnan(x[:, self.indices])


@dataclass(frozen=True)
class OneHot:
    """Output column `i` is `x[:, indices[i]] == codes[i]`."""

    indices: ColumnIndices
    codes: Annotated[np.ndarray, Array(int, "columns")]

    def transform(self, x: np.ndarray) -> np.ndarray:
        return x[:, self.indices] == self.codes


@dataclass(frozen=True)
class Clip:
    bounds: Annotated[np.ndarray, Array(float, "2 columns")]

    def transform(self, x: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(x, self.bounds[0]), self.bounds[1])


@dataclass(frozen=True)
class Standardize:
    center: ColumnValues
    scale: ColumnValues  # infinite for a constant column, which becomes 0

    def transform(self, x: np.ndarray) -> np.ndarray:
        return (x - self.center) / self.scale


@dataclass(frozen=True)
class CompressTails:
    """The identity up to `TAIL_START` in magnitude, and logarithmic beyond."""

    def transform(self, x: np.ndarray) -> np.ndarray:
        result, in_tail = x.copy(), np.abs(x) > TAIL_START
        tails = x[in_tail]
        result[in_tail] = np.sign(tails) * (TAIL_START + np.log(np.abs(tails) - (TAIL_START - 1)))
        return result


@dataclass(frozen=True)
class RankNormalize:
    """Maps each column with more than two distinct quantiles to normal scores."""

    quantiles: Annotated[np.ndarray, Array(float, "columns knots")]

    @cached_property
    def knots(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """By column index: the distinct quantiles, and the normal scores of their midranks."""
        count = 2 * self.quantiles.shape[1]
        scores = np.array([NormalDist().inv_cdf(rank / count) for rank in range(1, count)])
        knots = {}
        for column, quantiles in enumerate(self.quantiles):
            values, first, ties = np.unique(quantiles, return_index=True, return_counts=True)
            if len(values) > 2:
                knots[column] = values, scores[2 * first + ties - 1]
        return knots

    def transform(self, x: np.ndarray) -> np.ndarray:
        result = x.copy("K")
        for column, (values, scores) in self.knots.items():
            result[:, column] = np.interp(x[:, column], values, scores)
        return result


@dataclass(frozen=True)
class Ramps:
    """Output column `i` goes linearly from `low` to `high` as `x[:, indices[i]]` goes from
    `starts[i]` to `ends[i]`, and is constant outside. A missing value gives `low`."""

    indices: ColumnIndices
    starts: ColumnValues
    ends: ColumnValues
    low: float
    high: float

    def transform(self, x: np.ndarray) -> np.ndarray:
        fractions = (x[:, self.indices] - self.starts) / (self.ends - self.starts)
        return (self.high - self.low) * np.fmin(np.fmax(fractions, 0), 1) + self.low


@dataclass(frozen=True)
class CombinePairs:
    """Each row of `pairs` indexes `PAIR_OPERATIONS` and two columns. Undefined results are NaN."""

    pairs: Annotated[np.ndarray, Array(int, "pairs 3")]

    def validate_fields(self) -> None:
        check_indices(self.pairs[:, 0], len(PAIR_OPERATIONS), "a pair's operation")

    def transform(self, x: np.ndarray) -> np.ndarray:
        values = np.empty((len(x), len(self.pairs)), x.dtype)
        with np.errstate(all="ignore"):
            for column, (operation, first, second) in enumerate(self.pairs):
                values[:, column] = PAIR_OPERATIONS[operation](x[:, first], x[:, second])
        return np.where(np.isfinite(values), values, np.nan)


@dataclass(frozen=True)
class Project:
    """Multiplies by `matrix` in the input's precision. A vector stands for a diagonal matrix."""

    matrix: Annotated[np.ndarray, Array(float)]

    def transform(self, x: np.ndarray) -> np.ndarray:
        matrix: np.ndarray = self.matrix.astype(x.dtype, copy=False)
        return x * matrix if matrix.ndim == 1 else x @ matrix


@dataclass(frozen=True)
class PoolGradients:
    """A grayscale image's Sobel gradient magnitude in eight directions, pooled onto a grid."""

    height: Annotated[int, Ge(1)]
    width: Annotated[int, Ge(1)]

    def transform(self, x: np.ndarray) -> np.ndarray:
        images = x.reshape(len(x), self.height, self.width)
        padded = np.pad(images, ((0, 0), (1, 1), (1, 1)), mode="edge")
        horizontal = padded[:, :, 2:] - padded[:, :, :-2]
        vertical = padded[:, 2:] - padded[:, :-2]
        dx = horizontal[:, :-2] + 2 * horizontal[:, 1:-1] + horizontal[:, 2:]
        dy = vertical[:, :, :-2] + 2 * vertical[:, :, 1:-1] + vertical[:, :, 2:]
        axial = [sign * u - np.abs(v) for u, v in ((dx, dy), (dy, dx)) for sign in (1, -1)]
        diagonal = [2**0.5 * np.minimum(s * dx, t * dy) for s in (1, -1) for t in (1, -1)]
        rows = compute_pooling_weights(self.height).astype(x.dtype)
        columns = compute_pooling_weights(self.width).astype(x.dtype)
        pooled = [rows.T @ (np.maximum(channel, 0) @ columns) for channel in axial + diagonal]
        return np.sqrt(np.stack(pooled, 1).reshape(len(x), -1))


@dataclass(frozen=True)
class UnscaleTarget:
    """Converts a learner's output to the target's original units."""

    center: float
    scale: Annotated[float, Gt(0)]
    max_log: float | None = None  # if set, `center + scale * x` is a logarithm with this cap
    shift: float = 0.0  # added to the target before its logarithm was taken

    def transform(self, x: np.ndarray) -> np.ndarray:
        values = self.center + self.scale * x.astype(float)
        if self.max_log is None:
            return values
        return np.exp(np.minimum(values, self.max_log)) - self.shift


# Each output column is a nondecreasing function of the input column with its index.
NONDECREASING_STEPS = (Cast, Impute, Clip, Standardize, CompressTails, RankNormalize)
TRANSFORM_TAGS: dict[str, type] = {
    "select_columns": SelectColumns,
    "concatenate": Concatenate,
    "cast": Cast,
    "impute": Impute,
    "flag_missing": FlagMissing,
    "one_hot": OneHot,
    "clip": Clip,
    "standardize": Standardize,
    "compress_tails": CompressTails,
    "rank_normalize": RankNormalize,
    "ramps": Ramps,
    "combine_pairs": CombinePairs,
    "project": Project,
    "pool_gradients": PoolGradients,
    "unscale_target": UnscaleTarget,
}


def apply_transforms(
    transforms: Sequence[Transform], x: np.ndarray, row_indices: np.ndarray | None = None
) -> np.ndarray:
    """Return the transformed rows in C order. Blocks of rows bound the temporary memory."""
    row_count = len(x if row_indices is None else row_indices)
    block_size = max(64, TRANSFORM_BLOCK_CELLS // x.shape[1])

    def transform_block(start: int) -> np.ndarray:
        block = slice(start, start + block_size)
        return apply_in_order(transforms, x[block if row_indices is None else row_indices[block]])

    first = transform_block(0)
    result = np.empty((row_count, first.shape[1]), first.dtype)
    result[:block_size] = first
    for start in range(block_size, row_count, block_size):
        result[start : start + block_size] = transform_block(start)
    return result


def to_float32(transforms: Sequence[Transform]) -> list[Transform]:
    """Return `transforms` with every `Cast` in single precision, in which learners are fitted."""

    def convert_step(step: Transform) -> Transform:
        if isinstance(step, Concatenate):
            return Concatenate([to_float32(branch) for branch in step.branches])
        return Cast("float32") if isinstance(step, Cast) else step

    return [convert_step(step) for step in transforms]


def apply_in_order(transforms: Sequence[Transform], x: np.ndarray) -> np.ndarray:
    for step in transforms:
        x = step.transform(x)
    return x


def compute_pooling_weights(pixel_count: int) -> np.ndarray:
    """Return each pixel's weight in each cell along one side, shape (pixel_count, cell_count)."""
    cell_count = min(GRADIENT_GRID_SIZE, max(1, pixel_count // 2))
    centers = (np.arange(cell_count) + 0.5) * pixel_count / cell_count - 0.5
    distances = (np.arange(pixel_count)[:, None] - centers) * cell_count / pixel_count
    return np.exp(-GRADIENT_BLUR * distances**2)
