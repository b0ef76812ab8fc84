"""The report in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import make_regression_frame, read_metadata, run_spec

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
# A headless window has a minimum width, so iframes simulate the two viewports.
MEASUREMENT_SCRIPT = """<script>onload = () => document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page, contentWindow: view}) => ({
    overflow: page.documentElement.scrollWidth - view.innerWidth,
    charts: [...page.querySelectorAll("svg")]
      .filter(svg => svg.getBoundingClientRect().width > 150).length,
    loads: view.performance.getEntriesByType("resource").length,
    text: page.body.innerText,
  })))</script>"""


@pytest.mark.skipif(not BROWSER and not os.environ.get("CI"), reason="needs Chromium")
@pytest.mark.parametrize(("kind", "classes"), [("edge", 2), ("edge", 26), ("tree", 0)])
@pytest.mark.slow
def test_report_fits_wide_and_narrow_viewports(kind, classes, tmp_path):
    names = [
        f"a_very_long_column_name_without_any_spaces_in_it_number_{index}" for index in range(4)
    ]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 4)), columns=names)
    y = frame.sum(axis=1)
    run_spec(
        frame.assign(
            y=pd.qcut(y, classes, [f"class number {i}" for i in range(classes)]) if classes else y
        ),
        kind,
    )
    page = html.escape(Path("run/report.html").read_text())
    frames = "".join(f'<iframe width="{width}" srcdoc="{page}"></iframe>' for width in (1280, 360))
    Path("probe.html").write_text(f'<meta charset="utf-8">{frames}{MEASUREMENT_SCRIPT}')
    flags = [
        *BROWSER_FLAGS.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.getuid() == 0),
    ]
    process = subprocess.run(
        [BROWSER, *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    for view in json.loads(
        html.unescape(re.search(r"<body>(.*)</body>", process.stdout, re.DOTALL)[1])
    ):
        assert view["overflow"] <= 0 and view["charts"] >= 2 and not view["loads"]
        assert "rows that it had not seen" in view["text"][:200] and names[0] in view["text"]
        assert view["text"].index("Example explanations") < view["text"].index("\nModel\n")
        assert ("Precision and recall by threshold" in view["text"]) == (classes == 2)
        assert not re.search(r"\de[-+]\d|\bnan\b|-0(\.0+)?\s", view["text"])
        assert ("Confusion matrix" if classes else "Actual against predicted") in view["text"]


@pytest.mark.parametrize("labels", [(0, 1), (False, True), ("1.5", "2.50")])
def test_threshold_table_counts_numeric_labels(labels):
    frame = make_regression_frame()
    run_spec(frame.assign(y=np.where(frame.y > 3, *labels)), threshold=0.3)
    decision = read_metadata()["decision"]
    counts = [decision[key] for key in ("true_positives", "false_negatives", "false_positives")]
    row = "".join(f"<td>{cell}</td>" for cell in ["0.3 (in use)", *counts])
    assert row in Path("run/report.html").read_text()
