import json

import numpy as np
import pytest

from evorun.runtime.lineage import MAX_CHANGES, Lineage


def test_lineage_keeps_first_last_and_largest_changes():
    gains = np.random.default_rng(0).random(200).tolist()
    lineage = Lineage()
    for generation, gain in enumerate(gains):
        lineage.count_children(["even", "odd", "odd"])
        operator = "odd" if generation % 2 else "even"
        lineage.record_best(generation, operator, fitness=0.0, gain=gain, nodes=1, best="")
        lineage = Lineage(**json.loads(json.dumps(lineage.get_state())))
    largest = 1 + np.argsort(gains[1:-1])[2 - MAX_CHANGES :]
    assert [change["generation"] for change in lineage.changes] == [0, *sorted(largest), 199]
    odd = {"children": 400, "new_bests": 100, "gain": pytest.approx(sum(gains[1::2]))}
    assert lineage.operators["odd"] == odd
