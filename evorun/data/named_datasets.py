"""The named datasets: their cards, downloads, readers and generators."""

import gzip
import hashlib
import os
import sys
import zipfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import platformdirs
import yaml
lazy import pooch
lazy from sklearn.datasets import load_digits

from evorun.data.readers.table_reader import TableReader
from evorun.errors import InputError
from evorun.formatting import suggest_option

PARKING_CAPACITY = 520
PARKING_HOLIDAYS = ["10-05", "11-01", "12-01", "12-08", "04-25", "05-01", "06-10", "06-24"]


def read_digits() -> pd.DataFrame:
    bunch = load_digits(as_frame=True)
    return bunch.data.astype(np.uint8).assign(digit=bunch.target)


def generate_mackey_glass() -> pd.DataFrame:
    """dx/dt = 0.2 x(t-17) / (1 + x(t-17)^10) - 0.1 x, from x(0) = 1.2 and 0 before.

    Fourth-order Runge-Kutta with a step of 0.1, sampled at t = 100 to 1128.
    """
    step = 0.1
    delay = 170
    x = [0.0] * delay + [1.2]

    def compute_slope(current: float, delayed: float) -> float:
        return 0.2 * delayed / (1 + delayed**10) - 0.1 * current

    for index in range(11_280):
        current = x[-1]
        delayed_start = x[index]
        delayed_end = x[index + 1]
        k1 = compute_slope(current, delayed_start)
        k2 = compute_slope(current + step * k1 / 2, (delayed_start + delayed_end) / 2)
        k3 = compute_slope(current + step * k2 / 2, (delayed_start + delayed_end) / 2)
        k4 = compute_slope(current + step * k3, delayed_end)
        x.append(current + step * (k1 + 2 * k2 + 2 * k3 + k4) / 6)
    return pd.DataFrame({"t": np.arange(100, 1129), "x": x[delay + 1000 :: 10]})


def generate_parking() -> pd.DataFrame:
    """Simulate a school year of a campus car park's occupancy, in percent, every half hour.

    Demand follows the timetable and the exams, and rises in rain or cold.
    """
    rng = np.random.default_rng(0)
    time = pd.date_range("2017-09-11", "2018-07-23", freq="30min", inclusive="left")
    day, slot = np.divmod(np.arange(len(time)), 48)
    week = day // 7
    weekday = day % 7
    day_count = day[-1] + 1
    holiday = time.strftime("%m-%d").isin(PARKING_HOLIDAYS) | np.isin(week, [15, 29])
    teaching = ((week < 14) | ((week >= 22) & (week < 37))) & ~holiday & (weekday < 5)
    exams = (((week >= 16) & (week < 21)) | ((week >= 38) & (week < 43))) & ~holiday & (weekday < 5)

    busy = np.array([0, 0, 0, 0, 0.9, 1.0, 0.55, 0.95, 0.7, 0.25, 0, 0])  # by two-hour block
    timetable = rng.uniform(900, 1700, (2, 7, 12)) * busy
    in_class = (timetable[(week >= 22) * 1, weekday, slot // 4] * teaching).round()
    sittings = rng.uniform(200, 1400, (day_count, 12)) * np.isin(np.arange(12), [4, 5, 7, 8])
    in_exam = (sittings[day, slot // 4] * exams).round()

    winter = np.cos(2 * np.pi * (time.day_of_year.to_numpy() - 20) / 365)
    temperature = (
        15 - 6 * winter - 4 * np.cos(2 * np.pi * (slot - 8) / 48) + rng.normal(0, 2, day_count)[day]
    )
    rain = (rng.random(day_count)[day] < 0.3 + 0.2 * winter) * rng.exponential(1, len(time))
    driving_fraction = 0.27 + 0.06 * (rain > 0.3) + 0.003 * (15 - temperature)
    demand = (in_class + in_exam) * driving_fraction * rng.normal(1, 0.07, day_count)[day] + 12
    cars = np.zeros(len(time))
    for index in range(1, len(time)):
        previous = int(cars[index - 1])
        remaining = rng.binomial(previous, 1 - 0.4 * max(0, 1 - demand[index] / max(previous, 1)))
        arrivals = rng.poisson(0.65 * max(0, demand[index] - remaining))
        cars[index] = min(PARKING_CAPACITY, remaining + arrivals)
    return pd.DataFrame({
        "time": time,
        "holiday": holiday * 1,
        "students_in_class": in_class,
        "students_in_exam": in_exam,
        "temperature": temperature.round(1),
        "rain": rain.round(1),
        "occupancy": 100 * cars / PARKING_CAPACITY,
    })  # fmt: skip


DatasetCard = dict[str, Any]


def get_resource_directory(name: str) -> Path:
    """Return `configs` or `datasets`: inside an installed package, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


@cache
def load_cards() -> dict[str, DatasetCard]:
    paths = sorted(get_resource_directory("datasets").glob("*.yaml"))
    return {path.stem: yaml.safe_load(path.read_text("utf-8")) for path in paths}


def get_card(name: str) -> DatasetCard:
    if name not in load_cards():
        message = f"unknown dataset {name!r}. {suggest_option(name, load_cards())}"
        raise InputError(message, ("data", "name"), code="unknown_dataset")
    return load_cards()[name]


def get_file_paths(card: DatasetCard) -> list[Path]:
    root = Path(os.environ.get("EVORUN_DATA") or platformdirs.user_cache_path("evorun") / "data")
    return [root / card["directory"] / file["name"] for file in card.get("files", [])]


def fetch_files(card: DatasetCard) -> list[Path]:
    """Return the paths of the dataset's files, after downloading and verifying them."""
    for file, path in zip(card.get("files", []), get_file_paths(card), strict=True):
        if not path.exists():
            _download_file(file, path)
        elif not _has_valid_checksum(file, path):
            message = f"{path} does not match its checksum. Delete it to download it again"
            raise InputError(message, code="checksum_mismatch")
    return get_file_paths(card)


def load_dataset(name: str) -> pd.DataFrame:
    paths = fetch_files(get_card(name))
    return READERS[name](*paths) if name in READERS else TableReader(paths[0]).read_frame()


def _has_valid_checksum(file: DatasetCard, path: Path) -> bool:
    content = path.read_bytes()
    if file.get("by_values"):  # upstream's spacing is unknown, so hash one value to a line
        content = b"".join(value + b"\n" for value in content.split())
    return bool(hashlib.sha256(content).hexdigest() == file["sha256"])


def _download_file(file: DatasetCard, path: Path) -> None:
    pooch.get_logger().setLevel("ERROR")
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=20)
    checksum = None if file.get("zipped") or file.get("by_values") else file["sha256"]
    cause = ""
    for url in file["urls"]:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=path.parent) as directory:
                registry, urls = {"file": checksum}, {"file": url}
                store = pooch.create(directory, "", registry=registry, urls=urls, retry_if_failed=2)
                downloaded = Path(store.fetch("file", downloader=downloader))
                if file.get("zipped"):
                    with zipfile.ZipFile(downloaded) as archive:
                        downloaded = Path(archive.extract(file["name"], directory))
                if not _has_valid_checksum(file, downloaded):
                    raise ValueError("the download does not match its checksum")
                downloaded.replace(path)
                return
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            cause = str(error)[:200]
    member = f"{file['name']} from the archive" if file.get("zipped") else "it"
    raise InputError(
        f"could not download {file['name']} ({cause}).\n"
        f"Get {file['urls'][0]} and put {member} at {path}",
        code="download_failed",
    )


def _read_mnist(*paths: Path) -> pd.DataFrame:
    def read_idx(path: Path, header_bytes: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)

    pixels = np.concatenate([read_idx(path, 16) for path in paths[::2]]).reshape(-1, 784)
    labels = np.concatenate([read_idx(path, 8) for path in paths[1::2]])
    return pd.DataFrame(pixels).add_prefix("pixel").assign(digit=labels)


def _read_birmingham(path: Path) -> pd.DataFrame:
    """Return occupancy in percent, without duplicate rows, which would straddle a split."""
    frame = pd.read_csv(path).drop_duplicates(ignore_index=True)
    return frame.assign(Occupancy=(100 * frame.Occupancy / frame.Capacity).clip(0, 100))


def _read_sangamon(path_2021: Path, path_2022: Path) -> pd.DataFrame:
    """Return nitrate in mg/L as nitrogen."""
    first = pd.read_csv(path_2021, skiprows=[1]).rename(columns={"Nitrates": "Nitrate"})
    frame = pd.concat([first[first.timedate < "2022"], pd.read_csv(path_2022)], ignore_index=True)
    return pd.DataFrame({"time": frame.timedate, "nitrate": 14.007 * frame.Nitrate})


def _read_raccoon(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, header=0, names=["date", "discharge", "nitrate"])


def _read_laser(*paths: Path) -> pd.DataFrame:
    return pd.DataFrame({"intensity": np.concatenate([np.loadtxt(path).ravel() for path in paths])})


READERS: dict[str, Callable[..., pd.DataFrame]] = {
    "digits": read_digits,
    "parking": generate_parking,
    "mackey_glass": generate_mackey_glass,
    "mnist": _read_mnist,
    "parking_birmingham": _read_birmingham,
    "sangamon": _read_sangamon,
    "raccoon": _read_raccoon,
    "laser": _read_laser,
}
