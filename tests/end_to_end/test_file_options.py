"""File options inferred in training also apply to `predict`."""

import io
import sys
from pathlib import Path

import numpy as np
import yaml
from conftest import make_regression_frame, parse_csv, run_cli, run_spec


def predict_text(text):
    Path("new.csv").write_text(text)
    return parse_csv(run_cli("predict", "run", "new.csv").out).prediction.tolist()


def test_a_level_called_average_is_predicted():
    frame = make_regression_frame(90).assign(rating=["Good", "Poor", "Average"] * 30)[
        ["rating", "a", "y"]
    ]
    run_spec(frame)
    rows = ["Good,1\n", "Poor,2\n", "Average,3\n"]
    alone = [predict_text(f"rating,a\n{row}")[0] for row in rows]
    assert predict_text("rating,a\n" + "".join(rows)) == alone


def test_numeric_names_and_unit_row_apply_to_new_rows(monkeypatch):
    frame = make_regression_frame(60)[["a", "b", "y"]]
    Path("data.csv").write_text(
        "400.5,401.0,y\nnm,nm,kg\n" + frame.to_csv(index=False, header=False)
    )
    run_spec(None, data={"header": True})
    expected = predict_text("400.5,401.0\n1,2\n")
    assert len(expected) == 1
    assert predict_text("401;400.5\nnm;nm\n2;1\n") == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"400.5,401.0\n1,2\n")))
    assert parse_csv(run_cli("predict", "run", "-").out).prediction.tolist() == expected


def test_a_file_without_a_header():
    frame = make_regression_frame(60).assign(y=lambda rows: 2 * rows.a)[["y", "a", "b"]]
    frame.to_csv("data.csv", index=False, header=False)
    assert run_spec(None, data={"target": "column 1"}, status=2).code == "ambiguous_header"
    run_spec(None, data={"target": "column 1", "header": False}, out="run")
    np.testing.assert_allclose(predict_text("0.5,1\n-1,0\n"), [1, -2], atol=0.05)
    assert predict_text("9,0.5,1\n") == predict_text("0.5,1\n")


def test_encoding_and_header_options_reach_the_spec_and_predict():
    frame = make_regression_frame(60).assign(town=["Łódź", "Kraków"] * 30)[["town", "a", "y"]]
    frame["y"] = 2 * frame.a + 10 * (frame.town == "Łódź")
    rows = frame.to_csv(index=False, header=False)
    Path("data.csv").write_text(f"town,a,y\n,100,10\n{rows}Kraków,1,-999\n", "cp1250")
    options = ["--encoding", "windows-1250", "--header-rows", 2, "--missing", -999]
    run_cli("init", "data.csv", "--target", "y", *options)
    data = yaml.safe_load(Path("data.yaml").read_text())["data"]
    run_spec(None, data=data)
    Path("new.csv").write_text("town,a\nŁódź,1\n", "cp852")
    result = run_cli("predict", "run", "new.csv", "--encoding", "cp852")
    np.testing.assert_allclose(parse_csv(result.out).prediction, [12], atol=0.1)
    assert run_cli("predict", "run", "new.csv", "--sheet", "x", status=2).code == "unused_key"
    Path("new.csv").write_text("a,town\n1,Kraków\n2,Kraków\nTotal,\n")
    assert "Line 4 " in run_cli("predict", "run", "new.csv", status=2).err
