"""Each row's largest contributions, by column name."""

import numpy as np
import pandas as pd

from evorun.errors import InputError

MAX_REASONS = 100
MIN_RELATIVE_SIZE = 1e-6  # anything smaller is rounding error


def validate_reason_count(count: int) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer):
        raise InputError(f"reasons={count!r} must be an integer", code="invalid_reasons")
    if not 1 <= count <= MAX_REASONS:
        message = f"reasons={count} must be between 1 and {MAX_REASONS}"
        raise InputError(message, code="invalid_reasons")
    return count


def select_reasons(contributions: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return `reason_<rank>` and `contribution_<rank>` for the `count` largest magnitudes per row.

    Both are missing where the magnitude is at most `MIN_RELATIVE_SIZE` times the row's largest.
    """
    values = np.pad(contributions.to_numpy(float), ((0, 0), (0, count)))
    names = np.array([*contributions.columns, *[None] * count], object)
    order = np.argsort(-np.abs(values), 1, kind="stable")[:, :count]
    ranked = np.take_along_axis(values, order, 1)
    has_effect = np.abs(ranked) > MIN_RELATIVE_SIZE * np.abs(ranked[:, :1])
    columns = {}
    for rank, (indices, sizes, mask) in enumerate(
        zip(order.T, ranked.T, has_effect.T, strict=True), 1
    ):
        columns[f"reason_{rank}"] = pd.array(np.where(mask, names[indices], None), "str")
        columns[f"contribution_{rank}"] = np.where(mask, sizes, np.nan)
    return pd.DataFrame(columns, contributions.index)
