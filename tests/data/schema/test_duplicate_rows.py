import numpy as np
import pandas as pd
import pytest

from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.duplicate_rows import find_duplicates
from evorun.data.schema.format_inference import infer_formats


def detect_duplicates(frame, y):
    formats, typed = infer_formats(frame, Diagnostics())
    return find_duplicates(typed, formats, y)


@pytest.mark.parametrize("values", [10, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_duplicates_are_distinguished_from_chance_repeats(values, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(values, size=(600, 3))).add_prefix("x")
    y, repeated_indices = rng.integers(2, size=600), np.arange(600) % 200
    ids = [f"K{row}" for row in range(600)]
    assert not detect_duplicates(frame.assign(code=ids), y).is_excessive
    duplicates = detect_duplicates(
        frame.iloc[repeated_indices].reset_index(drop=True).assign(code=ids), y[repeated_indices]
    )
    assert (
        duplicates.is_excessive
        and (duplicates.group_codes == duplicates.group_codes[repeated_indices]).all()
    )
