import numpy as np
import pytest

from evorun.report.charts import Axis, AxisScale


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ([-0.2, 0.2], "-0.2 -0.1 0 0.1 0.2"),
        ([0.0, 4.1e6], "0 1M 2M 3M 4M"),
        ([0.0, 41_000], "0 10,000 20,000 30,000 40,000"),
        ([1e-5, 5e-5], "0.00001 0.00002 0.00003 0.00004 0.00005"),
        ([1990, 2010], "1990 1995 2000 2005 2010"),
        ([1, 2], "1 2"),
        (np.array(["2003-05", "2021-02"], "M8[us]"), "2005 2010 2015 2020"),
        (np.array(["2016-05-07", "2016-05-15"], "M8[us]"), "08 May 16 11 May 16 14 May 16"),
        (
            np.array(["2020-12-20", "2021-02-10"], "M8[us]"),
            "24 Dec 20 07 Jan 21 21 Jan 21 04 Feb 21",
        ),
    ],
)
def test_tick_labels_are_round_numbers(limits, expected):
    ticks = AxisScale(Axis(""), np.array(limits), (0, 100)).get_ticks()
    assert " ".join(label for _, label in ticks) == expected


def test_ticks_are_distinct_and_within_range():
    rng = np.random.default_rng(0)
    for _ in range(300):
        low = rng.choice([-1, 0, 1]) * 10 ** rng.uniform(-20, 20)
        values = np.array([low, low + rng.choice([0, 1]) * 10 ** rng.uniform(-20, 20)])
        pixels, labels = zip(*AxisScale(Axis(""), values, (0, 100)).get_ticks(), strict=True)
        assert len(set(labels)) == len(labels) > 1
        assert min(pixels) > -0.01
        assert max(pixels) < 100.01
