"""SQL exports, evaluated by SQLite, DuckDB and PostgreSQL and compared with `predict`."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pytest
from conftest import ROOT, expect_error, run_cli
from export_cases import CASES, NUMBERS, create_column_case

import evorun
from evorun.export.export_formats import SQL_DIALECTS, export_model

STORED = ROOT / "tests/stored"
COLUMN_TYPES = {"f": "FLOAT8", "i": "BIGINT", "b": "BOOLEAN", "M": "TIMESTAMP", "O": "TEXT"}


@contextmanager
def connect_to_postgresql():
    """Start a temporary server that listens only on a Unix socket in its own directory."""
    candidates = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), shutil.which("initdb")]
    if not (initdb := next(filter(None, candidates), None)):
        pytest.skip("needs PostgreSQL's binaries")
    user = "nobody" if os.getuid() == 0 else None  # PostgreSQL does not run as root
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(name, *arguments):
            command = [Path(initdb).with_name(name), "-D", "data", *arguments]
            subprocess.run(command, check=True, cwd=directory, user=user, stdout=subprocess.DEVNULL)

        run_program("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        run_program("pg_ctl", "start", "-l", "log", "-o", f"-k {directory} -h '' -F -c jit=off")
        try:
            options = {"autocommit": True, "cursor_factory": psycopg.RawCursor}
            with psycopg.connect(
                host=directory, user="test", dbname="postgres", **options
            ) as connection:
                yield connection
        finally:
            run_program("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture(scope="module", params=SQL_DIALECTS)
def database(request):
    connect = {
        "postgresql": connect_to_postgresql,
        "sqlite": lambda: closing(sqlite3.connect(":memory:")),
        "duckdb": lambda: duckdb.connect(config={"threads": 1}),
    }
    with connect[request.param]() as connection:
        yield request.param, connection


def evaluate_sql(database, expression, rows):
    """Return the result as floats, with NaN for NULL."""
    dialect, connection = database
    columns = [
        '"' + name.replace('"', '""') + f'" {COLUMN_TYPES[rows[name].dtype.kind]}' for name in rows
    ]
    connection.execute("DROP TABLE IF EXISTS records")
    connection.execute(f"CREATE TABLE records ({', '.join(columns)})")
    cells = rows.astype({name: "str" for name in rows if rows[name].dtype.kind == "M"})
    cells = cells.astype(object).where(rows.notna(), None).to_numpy()
    marks = [f"${index + 1}" if dialect == "postgresql" else "?" for index in range(cells.size)]
    tuples = ", ".join(f"({', '.join(row)})" for row in np.reshape(marks, cells.shape))
    connection.execute(f"INSERT INTO records VALUES {tuples}", cells.ravel().tolist())
    return np.array(connection.execute(f"SELECT {expression} FROM records").fetchall(), float)


def predict_outputs(model, rows):
    if not model.labels:
        return model.predict(rows)[:, None]
    probabilities = model.predict_proba(rows)
    positive = 0 if model.positive == 0 else 1
    return probabilities if len(model.labels) > 2 else probabilities[:, [positive]]


@pytest.mark.parametrize("name", CASES)
def test_expression_matches_predict(database, name):
    model, rows = CASES[name]()
    actual = evaluate_sql(database, export_model(model, "sql", dialect=database[0]), rows)
    np.testing.assert_allclose(actual, predict_outputs(model, rows), rtol=1e-9, atol=1e-14)


def test_command_exports_a_stored_run(database):
    run = STORED / "formula"
    run_cli("export", run, "--to", "sql", "--dialect", database[0], "-o", "model.sql")
    rows = pd.read_csv(STORED / "data.csv")
    actual = evaluate_sql(database, Path("model.sql").read_text(), rows)
    np.testing.assert_allclose(actual[:, 0], evorun.load(run).predict(rows), rtol=1e-9)


def test_rejected_row_is_null_and_nan_is_missing(database):
    model, _ = create_column_case(NUMBERS, [])
    expression = export_model(model, "sql", dialect=database[0])
    actual = evaluate_sql(database, expression, pd.DataFrame({"x": [np.inf, -1e31, 1e-320]}))
    np.testing.assert_allclose(actual[:, 0], [np.nan, np.nan, 0], atol=1e-300)
    actual = evaluate_sql(database, expression, pd.DataFrame({"x": ["NaN", "2.5"]}))
    np.testing.assert_allclose(actual[:, 0], model.predict({"x": [np.nan, 2.5]}))
    model, rows = CASES["exposure"]()
    expression = export_model(model, "sql", dialect=database[0])
    actual = evaluate_sql(database, expression, rows.assign(years=[0, -1, None, 1]))
    assert np.isnan(actual[:, 0]).tolist() == [True, True, True, False]


def test_sqlite_does_not_read_text_or_an_absent_column_as_zero():
    model, _ = create_column_case(NUMBERS, [])
    expression = export_model(model, "sql", dialect="sqlite")
    with closing(sqlite3.connect(":memory:")) as connection:
        database = "sqlite", connection
        actual = evaluate_sql(database, expression, pd.DataFrame({"x": ["", "NA", "12 kg"]}))
        np.testing.assert_allclose(actual[:, 0], [*model.predict({"x": ["", "NA"]}), np.nan])
        with pytest.raises(sqlite3.OperationalError, match="no such column"):
            evaluate_sql(database, expression, pd.DataFrame({"other": [1.0]}))


@pytest.mark.parametrize(
    ("name", "options", "code"),
    [
        ("graph", ["--to", "sql"], "no_formula"),
        ("series", ["--to", "sql"], "unsupported_sql_input"),
        ("formula", ["--to", "python", "--dialect", "sqlite"], "unused_key"),
    ],
)
def test_unsupported_export_is_rejected(name, options, code):
    assert run_cli("export", STORED / name, *options, status=2).code == code


def test_free_text_and_unknown_dialect_are_rejected():
    notes = [f"order {index} was late" for index in range(9)]
    model, _ = create_column_case(notes, [], name="note", kinds={"note": "text"})
    with expect_error("unsupported_sql_input", "'note'", "data.columns"):
        export_model(model, "sql")
    with expect_error("unknown_dialect", "postgresql"):
        export_model(model, "sql", dialect="postgres")
