from pathlib import Path

import pytest

from evorun.cli import worker_prestart


@pytest.mark.parametrize(
    ("text", "starts"),
    [
        ("engine: {kind: edge}\n# lags: auto", True),
        ('{"engine": {"kind": "edge"}, "data": {"lags": null}}', True),
        ("engine:\n  kind: tree", False),
        ("data:\n  lags: auto\nengine:\n  kind: edge", False),
    ],
)
def test_workers_start_early_only_for_a_graph_on_a_table(text, starts, monkeypatch):
    started = []
    monkeypatch.setattr(worker_prestart, "start_workers", lambda count, _: started.append(count))
    Path("spec.yaml").write_text(text)
    worker_prestart.start_workers_for(Path("spec.yaml"), jobs=1)
    assert started == ([1] if starts else [])
