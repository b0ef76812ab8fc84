from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evorun.data.readers import table_reader
from evorun.data.readers.table_reader import TableReader

LONG_INTEGER = 1234567890123456789


def test_nested_columns_are_skipped_with_a_note():
    pq.write_table(pa.table({"x": [1, 2], "tags": [["a"], []], "place": [{"n": 1}] * 2}), "a.pq")
    reader = TableReader(Path("a.pq"))
    assert reader.read_frame().to_dict("list") == {"x": [1, 2]}
    assert "'tags', 'place'" in reader.notes[0]


@pytest.mark.parametrize("periods", [False, True])
def test_an_unnamed_index_is_kept_if_it_holds_times(periods):
    months = pd.date_range("2024-01", periods=3, freq="MS")
    frame = pd.DataFrame({"y": [1, 2, 3]})
    frame.set_axis(months.to_period() if periods else months).to_parquet("times.parquet")
    frame.set_axis([7, 3, 4]).to_parquet("shuffled.parquet")
    assert TableReader(Path("times.parquet")).read_frame().time.tolist() == months.tolist()
    assert list(TableReader(Path("shuffled.parquet")).read_frame()) == ["y"]


def test_long_integers_and_decimals_are_exact(monkeypatch):
    monkeypatch.setattr(table_reader, "BLOCK_SIZE", 6)
    columns = {
        "id": [LONG_INTEGER, LONG_INTEGER + 1, None, LONG_INTEGER + 2],
        "key": [Decimal(LONG_INTEGER)] * 4,
        "price": [Decimal("1.074")] * 4,
    }
    pq.write_table(pa.table(columns), "a.parquet")
    reader = TableReader(Path("a.parquet"))
    for frame in reader.read_frame(), pd.concat(reader.iter_chunks()):
        assert frame.id.dropna().tolist() == [LONG_INTEGER, LONG_INTEGER + 1, LONG_INTEGER + 2]
        assert (int(frame.key[0]), frame.price[0]) == (LONG_INTEGER, 1.074)


def test_directory_of_parts_is_one_table():
    for year, part, x in [(2023, 2, 1), (2023, 10, 2.5), (2024, 0, None)]:
        Path(f"sales/year={year}").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"x": [x]}), f"sales/year={year}/part-{part}.parquet")
    Path("sales/_SUCCESS").touch()
    frame = TableReader(Path("sales")).read_frame()
    assert frame.fillna(0).to_dict("list") == {"x": [1, 2.5, 0], "year": [2023, 2023, 2024]}


def test_named_range_index_is_a_column(monkeypatch):
    monkeypatch.setattr(table_reader, "BLOCK_SIZE", 4)
    Path("parts").mkdir()
    indexes = [pd.RangeIndex(2000, 2010, 2), pd.Index([7, 3, 9, 1, 2]), pd.RangeIndex(5, 0, -1)]
    for number, index in enumerate(indexes):
        pd.DataFrame({"y": range(5)}, index.rename("year")).to_parquet(f"parts/{number}.parquet")
    assert TableReader(Path("parts/0.parquet")).read_frame().year.tolist() == list(indexes[0])
    reader = TableReader(Path("parts"))
    for frame in reader.read_frame(), pd.concat(reader.iter_chunks()):
        assert frame.year.tolist() == [year for index in indexes for year in index]


def test_partitions_and_paths_are_read_as_written():
    directories = ["_site=a%20b/zip=00501", "_site=c/zip=10001", "_temporary/zip=1"]
    for directory in directories:
        Path("day:1", directory).mkdir(parents=True)
        pq.write_table(pa.table({"x": [1]}), Path("day:1", directory, "0.parquet").absolute())
    expected = {"x": [1, 1], "_site": ["a b", "c"], "zip": ["00501", "10001"]}
    assert TableReader(Path("day:1")).read_frame().to_dict("list") == expected
    pq.write_table(pa.table({"x": [1]}), Path("snap-10:30.parquet").absolute())
    assert TableReader(Path("snap-10:30.parquet")).read_frame().x.tolist() == [1]
