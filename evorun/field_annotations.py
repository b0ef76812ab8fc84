"""Annotations for the fields of saved dataclasses, which `storage/codec.py` validates."""

from dataclasses import dataclass

import numpy as np

DTYPE_KINDS = {float: "fiu", int: "iu", bool: "b", str: "U", np.datetime64: "M"}


@dataclass(frozen=True)
class Array:
    """An array's element type and axis names, as in `Array(float, "rows columns")`.

    Within one object, axes of the same name have the same length. A number, or the name of an
    integer field, fixes that length. Without `axes`, any shape is valid.
    """

    element_type: type
    axes: str | None = None

    def validate_array(self, array: np.ndarray, axis_lengths: dict[str, int]) -> None:
        """Raise ValueError unless `array` matches. New axes are added to `axis_lengths`."""
        if array.dtype.kind not in DTYPE_KINDS[self.element_type]:
            raise ValueError(
                f"expected an array of {self.element_type.__name__}, not of {array.dtype}"
            )
        if self.axes is None:
            return
        names = self.axes.split()
        if len(names) != array.ndim:
            raise ValueError(f"expected the axes ({self.axes}), not the shape {array.shape}")
        for name, length in zip(names, array.shape, strict=True):
            expected = int(name) if name.isdigit() else axis_lengths.setdefault(name, length)
            if length != expected:
                raise ValueError(f"axis {name!r} has length {length}, not {expected}")


class ExternalEstimatorField:
    """Marks a field that holds another library's estimator, which is saved with skops."""


def check_indices(indices: np.ndarray | list[int], length: int, description: str) -> None:
    if len(indices) and not 0 <= np.min(indices) <= np.max(indices) < length:
        raise ValueError(f"{description} is out of bounds")
