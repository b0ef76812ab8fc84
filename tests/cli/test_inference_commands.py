"""`predict`, `forecast` and `export`: their inputs, outputs and levels."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    make_classification_frame,
    make_regression_frame,
    parse_csv,
    predict_frame,
    run_cli,
    run_spec,
)

from evorun.cli.inference_commands import NO_INTERVAL_NOTICE

ESCAPE = "\x1b[31m\x07\x9b"


def test_a_level_sets_the_width_of_the_intervals():
    run_spec(make_regression_frame(1000))
    new = make_regression_frame(2000, seed=1)
    for level in (0.5, 0.8):
        actual, _ = predict_frame(new, "--level", level)
        assert new.y.between(actual.lower, actual.upper).mean() == pytest.approx(level, abs=0.1)
    actual, stderr = predict_frame(new, "--level", 0.9999)
    assert actual.lower.isna().all() and NO_INTERVAL_NOTICE in stderr
    assert "80" in run_cli("predict", "run", "new.csv", "--level", 80, status=2).err


def test_every_row_gets_one_prediction_from_a_file_or_standard_input(monkeypatch):
    run_spec(make_regression_frame())
    text = 'id,a,b,c\n1,1,2,3\n,,,\n3,,NA,\nTotal,1,2,3\n"two\nlines",1,2,3\n1,1,2,3\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    piped = parse_csv(run_cli("predict", "run", "-", "--keep", "id", "-o", "-").out)
    assert piped.id.fillna("").tolist() == ["1", "", "3", "Total", "two\nlines", "1"]
    assert np.isfinite(piped.prediction).all() and piped.prediction[[0, 3, 4, 5]].nunique() == 1
    Path("new.csv").write_text(text)
    run_cli("predict", "run", "new.csv", "-o", "out.parquet")
    np.testing.assert_allclose(pd.read_parquet("out.parquet").prediction, piped.prediction)
    Path("new.csv").write_text(text.replace("id", "prediction"))
    renamed = parse_csv(run_cli("predict", "run", "new.csv", "--keep", "prediction").out)
    assert renamed.equals(piped.rename(columns={"id": "prediction (value)"}))


def test_no_command_writes_over_what_the_run_came_from():
    run_spec(make_regression_frame())
    make_regression_frame().to_csv("new.csv", index=False)
    commands = ["predict run new.csv", "forecast run --steps 1", "export run/model --to dot"]
    for name in ("data.csv", "spec.yaml", "run/metrics.csv", "run/model/model.json"):
        for command in commands:
            assert run_cli(*command.split(), "-o", name, status=2).code == "protected_file"
    assert (
        run_cli("export", "run", "--to", "latex", "-o", "x.png", status=2).code
        == "unsupported_suffix"
    )


def test_escape_codes_reach_no_message_and_no_page():
    frame = (
        make_classification_frame()
        .rename(columns={"a": f"a{ESCAPE}"})
        .replace({"yes": f"yes{ESCAPE}"})
    )
    numeric = make_regression_frame().rename(columns={"y": f"y{ESCAPE}"})
    results = [run_spec(numeric, data={"target": f"y{ESCAPE}"}, out="numeric"), run_spec(frame)]
    results += [run_cli("check", "spec.yaml"), run_cli("init", "data.csv", "--target", "y")]
    results += [
        run_cli("export", "run", "--to", export_format)
        for export_format in ("python", "latex", "dot")
    ]
    results += [run_cli("compare", f"no{ESCAPE}", status=2), run_cli(f"--{ESCAPE}", status=2)]
    texts = [result.out + result.err for result in results]
    pages = [path for suffix in ("md", "html", "svg") for path in Path().glob(f"*/*.{suffix}")]
    assert len(pages) >= 6
    for text in (*texts, *(path.read_text() for path in pages)):
        assert not set("\x1b\x07\x9b") & set(text)


def test_help_loads_no_heavy_library():
    code = "import sys, typer.main, evorun.cli.main as m; typer.main.get_command(m.app); "
    code += "print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "typer" in loaded and not {"numpy", "pandas", "pydantic", "rich"} & set(loaded)
