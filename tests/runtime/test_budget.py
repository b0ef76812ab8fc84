import math
from types import SimpleNamespace

import pytest

from evorun.runtime import budget as budget_module
from evorun.runtime.budget import Budget


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=100.0)
    monkeypatch.setattr(budget_module, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


@pytest.mark.parametrize(
    ("seconds", "startup", "expected"),
    [(15, 4, 11), (16, 60, 4), (3, 2.5, 0.75), (1, 9, 0.5), (None, 9, math.inf)],
)
def test_startup_is_charged_until_minimum_work_time_remains(clock, seconds, startup, expected):
    budget = Budget(seconds)
    for _ in range(2):
        with budget.charge_startup():
            clock.seconds += startup / 2
    assert budget.remaining_seconds == pytest.approx(expected)


@pytest.mark.parametrize(("reserved", "expected"), [(3, 17), (100, 5)])
def test_reservation_shortens_only_the_child(clock, reserved, expected):
    budget = Budget(20)
    assert budget.reserve_seconds(reserved).remaining_seconds == expected
    assert budget.remaining_seconds == 20


def test_time_excluded_by_child_is_excluded_from_parent(clock):
    budget = Budget(20, elapsed=2)
    child = budget.with_limit(10)
    clock.seconds += 7
    child.exclude_seconds(6)
    assert (child.remaining_seconds, budget.remaining_seconds) == (7, 17)
    assert budget.with_limit(None).elapsed_seconds == 3
