"""`evorun serve`, tested over HTTP on the loopback interface."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import httpx
import numpy as np
import pandas as pd
import pytest
import uvicorn
from conftest import ROOT, run_cli, start_cli
from export_cases import CASES

import evorun
from evorun.serving.http_app import create_app
from evorun.serving.request_bodies import MAX_BODY_BYTES

STORED = ROOT / "tests/stored"
MIXED = pd.read_csv(STORED / "mixed.csv")
RECORDS = json.loads(MIXED.to_json(orient="records"))
FUTURE = pd.read_csv(STORED / "shops_future.csv")


@contextmanager
def connect_to_model(model):
    """Serve `model` in a thread, and yield a client."""
    server = uvicorn.Server(uvicorn.Config(create_app(model), log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with create_client(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def create_client(url):
    """Plain HTTP needs no certificates, which take long to load."""
    return httpx.Client(base_url=url, trust_env=False, timeout=None, verify=False)


@pytest.fixture(scope="module")
def regressor():
    model = evorun.load(STORED / "format2/graph")
    columns = [replace(c, format=replace(c.format, strict=True)) for c in model.schema.columns]
    model = replace(model, schema=replace(model.schema, columns=columns))
    with connect_to_model(model) as client:
        yield model, client


@pytest.fixture(scope="module")
def forecaster():
    model = evorun.load(STORED / "format2/forecast")
    with connect_to_model(model) as client:
        yield model, client


def post_body(client, body):
    response = client.post("/predict", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def read_predictions(client, body):
    return pd.DataFrame(post_body(client, body)["predictions"])


def assert_error(response, status, code, field):
    error = response.json()
    assert (response.status_code, error["code"], error["field"]) == (status, code, field)


def test_records_match_predict(regressor):
    model, client = regressor
    expected = np.column_stack([model.predict(MIXED), model.predict_interval(MIXED)])
    np.testing.assert_allclose(read_predictions(client, RECORDS), expected, rtol=1e-9)
    for index, record in enumerate(RECORDS[:4]):
        np.testing.assert_allclose(read_predictions(client, record), expected[[index]], rtol=1e-9)
    renamed = {f" {name.upper()}": cell for name, cell in RECORDS[0].items()}
    np.testing.assert_allclose(read_predictions(client, [renamed]), expected[:1], rtol=1e-9)
    assert post_body(client, []) == {"predictions": [], "notices": []}


@pytest.mark.parametrize("name", ["format2/graph_classes", "graph_nested", "graph_outside"])
def test_other_models_match_predict(name):
    model = evorun.load(STORED / name, allow=["sklearn"])
    with connect_to_model(model) as client:
        tables = [read_predictions(client, body) for body in (RECORDS[:9], *RECORDS[9:14])]
    table, rows = pd.concat(tables), MIXED[:14]
    assert table.prediction.tolist() == pytest.approx(model.predict(rows).tolist())
    if model.labels:
        probabilities = pd.DataFrame(table.probabilities.tolist())[model.labels]
        np.testing.assert_allclose(probabilities, model.predict_proba(rows), rtol=1e-9)


def test_exposure_scales_the_prediction_and_is_validated():
    model, rows = CASES["exposure"]()
    records = rows.to_dict("records")
    with connect_to_model(model) as client:
        actual = [read_predictions(client, record).prediction[0] for record in records]
        np.testing.assert_allclose(actual, model.predict(rows))
        invalid = records[0] | {"years": -1}
        for body in (invalid, [records[0], invalid]):
            assert_error(client.post("/predict", json=body), 422, "negative_exposure", ["years"])


def test_unknown_level_and_extrapolation_get_notices(regressor):
    model, client = regressor
    record = RECORDS[0] | {"shop": "Nowhere", "size": 5000}
    result = post_body(client, record)
    assert result["predictions"][0]["prediction"] == pytest.approx(model.predict(record)[0])
    assert all(name in str(result["notices"]) for name in ("'size'", "'shop'"))
    assert post_body(client, RECORDS[1])["notices"] == []


def test_bad_record_does_not_affect_concurrent_requests(regressor):
    model, client = regressor
    bodies = [
        record | {"size": "big"} if i % 5 == 0 else record for i, record in enumerate(RECORDS[:40])
    ]
    with ThreadPoolExecutor(8) as executor:
        responses = list(executor.map(lambda body: client.post("/predict", json=body), bodies))
    for index, (response, expected) in enumerate(
        zip(responses, model.predict(MIXED[:40]), strict=True)
    ):
        if index % 5 == 0:
            assert_error(response, 422, "invalid_number", ["size"])
        else:
            assert response.json()["predictions"][0]["prediction"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("body", "code", "field"),
    [
        (RECORDS[0] | {"size": [1]}, "invalid_field", ["size"]),
        (RECORDS[0] | {"size": 1e31}, "number_too_large", ["size"]),
        (RECORDS[0] | {"size": 10**400}, "invalid_number", ["size"]),
        (RECORDS[0] | {"when": "soon"}, "invalid_date", ["when"]),
        ([RECORDS[0], RECORDS[1] | {"when": "soon"}], "invalid_date", ["when"]),
        (
            [RECORDS[0], {k: v for k, v in RECORDS[1].items() if k != "b"}],
            "missing_column",
            [1, "b"],
        ),
        ([RECORDS[0], 3], "invalid_record", [1]),
        ("text", "invalid_record", []),
    ],
)
def test_invalid_record_names_the_field(regressor, body, code, field):
    assert_error(regressor[1].post("/predict", json=body), 422, code, field)


@pytest.mark.parametrize("content", [b"", b"{", b"\xff", b"[" * 5000, b'{"shop": "\\ud800"}'])
def test_invalid_json_is_rejected(regressor, content):
    assert_error(regressor[1].post("/predict", content=content), 400, "invalid_json", [])


def test_query_parameter_is_not_ignored(regressor):
    response = regressor[1].post("/predict?level=0.5", json=RECORDS[0])
    assert_error(response, 422, "invalid_field", ["level"])


@pytest.mark.parametrize("is_chunked", [False, True])
def test_body_size_is_limited(regressor, is_chunked):
    _, client = regressor
    content = json.dumps(RECORDS[0]).encode().ljust(MAX_BODY_BYTES)
    for chunks, status in (([content, b" "], 413), ([content], 200)):
        response = client.post("/predict", content=iter(chunks) if is_chunked else b"".join(chunks))
        assert response.status_code == status


def test_schema_lists_the_columns_and_no_page_is_served(regressor):
    model, client = regressor
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    record = operation["requestBody"]["content"]["application/json"]["schema"]["oneOf"][0]
    assert record["required"] == list(record["properties"]) == list(model.input_formats)
    assert record["properties"]["size"]["type"] == ["number", "null"]
    assert "north" in record["properties"]["shop"]["examples"]
    assert {client.get(path).status_code for path in ("/", "/docs", "/redoc")} == {404}


def test_forecast_matches_the_model(forecaster):
    model, client = forecaster
    history = pd.DataFrame({"day": ["2024-03-11"], "shop": ["A"], "promo": [0], "y": [60.0]})
    for arguments in ({"level": 0.5, "quantiles": [0.95], "paths": 2}, {"history": history}):
        arguments |= {"steps": 2, "future": FUTURE}
        expected = model.forecast(**arguments)
        for name in arguments.keys() & {"history", "future"}:
            arguments[name] = arguments[name].to_dict("records")
        actual = read_predictions(client, arguments).astype({"time": expected.time.dtype})
        pd.testing.assert_frame_equal(actual, expected)
    totals = read_predictions(client, {"sum": True, "steps": 2, "future": arguments["future"]})
    np.testing.assert_allclose(totals.upper, model.forecast(2, future=FUTURE, sum=True).upper)
    assert "history" in client.get("/openapi.json").text


@pytest.mark.parametrize(
    ("body", "code", "field"),
    [
        ({"steps": "3"}, "invalid_field", ["steps"]),
        ({"step": 3}, "invalid_field", ["step"]),
        ({"level": 90}, "invalid_field", ["level"]),
        ({"steps": 10**6}, "forecast_too_large", ["steps"]),
        ({"quantiles": [0.5, 2]}, "invalid_field", ["quantiles", 1]),
        ({"history": [{"y": 1}]}, "missing_column", ["history"]),
        ({"history": []}, "invalid_field", ["history"]),
        ({"future": [{"day": {}}]}, "invalid_field", ["future", 0, "day"]),
        ([3], "invalid_record", ["history", 0]),
    ],
)
def test_invalid_forecast_request_names_the_field(forecaster, body, code, field):
    assert_error(forecaster[1].post("/predict", json=body), 422, code, field)


@pytest.mark.slow
def test_command_serves_on_loopback_until_interrupted():
    with start_cli("serve", STORED / "formula", "--port", 0) as process:
        try:
            url = process.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with create_client(url) as client:
                assert client.get("/health").json() == {"status": "ok"}
            port = url.rpartition(":")[2]
            result = run_cli("serve", STORED / "formula", "--port", port, status=2)
            assert result.code == "address_unavailable"
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
