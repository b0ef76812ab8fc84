import hashlib
import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from conftest import expect_error, require_dataset, run_cli

from evorun.data import named_datasets

BODY = b"a,y\n1,2\n"


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Serves on loopback. The first request for /flaky fails."""
    archive, requested_paths = io.BytesIO(), []
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("set.csv", BODY)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_response(503 if requested_paths == ["/flaky"] else 200)
            self.end_headers()
            self.wfile.write({"/zip": archive.getvalue(), "/wrong": b"other"}.get(self.path, BODY))

    def create_card(path, **more):
        url = f"http://127.0.0.1:{http.server_port}{path}"
        file = {"name": "set.csv", "sha256": hashlib.sha256(BODY).hexdigest(), "urls": [url]}
        return {"directory": "set", "files": [file | more]}

    monkeypatch.setenv("EVORUN_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda _: None)
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield create_card
        http.shutdown()


@pytest.mark.parametrize(("path", "more"), [("/flaky", {}), ("/zip", {"zipped": True})])
def test_a_download_is_retried_unpacked_and_checked(server, path, more):
    assert named_datasets.fetch_files(server(path, **more))[0].read_bytes() == BODY
    Path("set/set.csv").write_text("edited")
    with expect_error("checksum_mismatch"):
        named_datasets.fetch_files(server(path))


def test_failed_download_names_the_url_and_path(server):
    with expect_error("download_failed", "/wrong", "set/set.csv"):
        named_datasets.fetch_files(server("/wrong"))
    assert not list(Path("set").iterdir())


ROW_COUNTS = {
    "mnist": 70_000,
    "anuran": 7195,
    "energy": 19_735,
    "parking_birmingham": 35_501,
    "laser": 10_093,
    "raccoon": 1452,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=require_dataset(name)) for name in ROW_COUNTS]
)
def test_named_sets_have_their_published_rows(name):
    assert len(named_datasets.load_dataset(name)) == ROW_COUNTS[name]
    assert f"{name:19} present" in run_cli("data", "list").out


@require_dataset("anuran")
def test_anuran_excludes_leaking_columns():
    output = run_cli(
        "check", named_datasets.get_resource_directory("configs") / "edge_anuran.yaml"
    ).out
    assert "'RecordID', 'Family', 'Genus'" in output


def test_generated_sets():
    x = named_datasets.generate_mackey_glass().x.to_numpy()
    slope = 0.2 * x[:-18] / (1 + x[:-18] ** 10) - 0.1 * x[17:-1]
    np.testing.assert_allclose((x[18:] - x[16:-2]) / 2, slope, atol=0.004)
    park = named_datasets.generate_parking()
    assert set(np.minimum(park.occupancy // 10, 9)) == set(range(10))
    assert (
        park.occupancy[park.students_in_class > 0].mean()
        > 3 * park.occupancy[park.holiday == 1].mean()
    )
