import random
from pathlib import Path

import pandas as pd
import pytest
from conftest import expect_error

from evorun.data.readers import table_reader
from evorun.data.readers.header_layout import Header
from evorun.data.readers.table_reader import TableReader
from evorun.errors import InputError

IRIS = "5.1,3.5,setosa\n4.9,3.0,setosa\n7.0,3.2,versicolor\n6.4,3.2,versicolor\n"
RATINGS = "rating,n\n" + "Good,1\nPoor,20\n" * 5


def read_text(text, **options):
    Path("file.csv").write_text(text)
    reader = TableReader(Path("file.csv"), **options)
    return pd.concat(reader.iter_chunks()), reader


def read_cells(text, **options):
    return read_text(text, **options)[0].to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        IRIS,
        "1,2,3\n4,1,9\n2,2,7\n",
        "2020-01-01,5\n2020-01-02,6\n2020-01-03,4\n",
        "low,big,no\nlow,small,no\nhigh,big,yes\n",
        "1980-01-01,Peru,\n1980-02-01,Chad,\n",
        "ham,see you at the station\nspam,win a prize right now\nham,on my way home\n",
        "Ann,Oslo,blue,yes\nBo,Rome,blue,no\nCy,Bern,red,yes\n",
        "86\n141\n95\n41\n",
    ],
)
def test_data_in_first_row_requires_data_header(text):
    with expect_error("ambiguous_header", "line 1 "):
        read_text(text)
    frame, reader = read_text(text, header=False)
    assert frame.to_csv(index=False, header=False) == text
    assert (reader.detected_header.names[0], reader.detected_header.is_present) == (
        "column 1",
        False,
    )
    assert len(read_text(text, header=True)[0]) == len(frame) - 1


@pytest.mark.parametrize(
    "header", ["400.5,401.0,kind", "2019,2020,kind", "0,1,2", "a,3,b", "1st,2nd,kind"]
)
def test_numbers_may_be_names(header):
    assert list(read_text(f"{header}\n{IRIS}")[0]) == header.split(",")


def test_years_are_names_even_above_numbers_of_their_size():
    assert list(read_text("land,1999,2000\nChad,745,2666\nPeru,3773,8048\n")[0])[1:] == [
        "1999",
        "2000",
    ]


def test_numeric_names_match_training():
    trained = Header(["400.5", "401.0", "y"])
    frame, _ = read_text("401,400.5\n401,400.5\n1,2\n", trained=trained)
    assert frame.to_dict("list") == {"401.0": ["401", "1"], "400.5": ["400.5", "2"]}


def test_new_rows_without_a_header_may_lack_the_target():
    options = {"trained": read_text(IRIS, header=False)[1].detected_header, "target": "column 1"}
    assert list(read_text("3.5,setosa\n", **options)[0]) == ["column 2", "column 3"]
    assert read_cells("5,3.5,setosa\n", **options) == [["5", "3.5", "setosa"]]
    assert read_cells("column 3,column 2\nsetosa,3.5\n", **options) == [["setosa", "3.5"]]
    with expect_error("wrong_column_count"):
        read_text("1,2,3,4\n", **options)


def test_usgs_rdb_file():
    comments = '# Gauge height, feet, 5" well\n#\n#\tsite\tname\n' * 60
    rows = "".join(f"USGS\t2020-01-{day:02}\t{day}.5\n" for day in range(1, 9))
    frame, reader = read_text(f"{comments}agency\tdatetime\tflow\n5s\t20d\t14n\n{rows}")
    assert list(frame) == ["agency", "datetime", "flow"]
    assert frame.flow.tolist() == [f"{day}.5" for day in range(1, 9)]
    assert "180 lines" in reader.notes[0]


@pytest.mark.parametrize("units", [",,-,-", ",,1/s,m3", "date,,kg,%"])
def test_unit_row_is_skipped_in_new_rows_if_training_had_it(units):
    rows = "".join(f"2020-01-0{day},north,{day},2\n" for day in range(1, 6))
    frame, reader = read_text(f"day,shop,a,b\n{units}\n{rows}")
    assert len(frame) == 5
    assert read_cells(f"day,shop,a,b\n{units}\nx,y,1,2\n", trained=reader.detected_header) == [
        list("xy12")
    ]
    assert len(read_cells(f"day,shop,a,b\n{units}\n{rows}", trained=Header(list(frame)))) == 6


@pytest.mark.parametrize(
    ("last", "rows"),
    [("Average,3", 11), ("Total,7", 11), ("Average,10.5", 10), ("Total,105\nMean,10.5", 10)],
)
def test_last_row_is_a_total_only_if_it_is_the_sum(last, rows):
    assert len(read_cells(f"{RATINGS}{last}\n")) == rows
    assert read_cells(f"{RATINGS}{last}\n", trained=Header(["rating", "n"]))[-1][0] != "Poor"


@pytest.mark.parametrize(
    "below",
    [
        "\nCosts\nitem,cost\npaper,3\n",
        ",\nCosts,\nitem,cost\npaper,3\n",
        "\nitem,cost,tax\npaper,3,1\n",
        "\nLast year\nrating,n\nGood,3\n",
        "n,rating\n3,Good\n",
    ],
)
@pytest.mark.parametrize("block", [8, 1000])
def test_second_table_is_rejected(monkeypatch, below, block):
    monkeypatch.setattr(table_reader, "BLOCK_SIZE", block)
    with pytest.raises(
        InputError, match="line 1[234]:", check=lambda error: error.code == "second_table"
    ):
        read_text(RATINGS + below)


@pytest.mark.parametrize(
    "text",
    [
        "a,b,kind\n" + IRIS + "\nBy year,,\nplace,2020,2021\nOslo,3,4\n",
        "a,b\nred,big\nblue,small\n\nPlaces\ntown,land\nOslo,Norway\n",
    ],
)
def test_second_header_with_years_or_text_columns_is_rejected(text):
    with expect_error("second_table"):
        read_text(text)


@pytest.mark.parametrize("row", ["\nn.d.,n.d.,rose", "\nlost,wet,setosa", "\nAsia,,\n900,800,rose"])
def test_data_after_an_empty_line_is_not_a_header(row):
    assert read_cells(f"a,b,kind\n{IRIS}{row}\n{IRIS}")[4] == row.split("\n")[-1].split(",")


def test_word_row_among_numbers_is_data():
    assert read_cells(f"a,b,kind\n{IRIS}absent,lost,rose\n{IRIS}")[4] == ["absent", "lost", "rose"]


def test_new_rows_with_missing_values_and_words_are_kept():
    text = "rating,n\nGood,1\n,\nPoor,unknown\nGood,2\n"
    assert len(read_cells(text, trained=Header(["rating", "n"]))) == 4


def test_a_name_may_be_a_level_of_its_column():
    assert list(read_text("spam,text\nham,see you at six\nspam,win a prize now\n")[0]) == [
        "spam",
        "text",
    ]


def test_key_value_preamble_is_skipped():
    frame, reader = read_text(f"Station,Oslo\nLatitude,59.9\n\na,b,kind\n{IRIS}")
    assert frame.to_csv(index=False) == f"a,b,kind\n{IRIS}"
    assert len(reader.notes) == 1 and "2 lines" in reader.notes[0]


@pytest.mark.parametrize("delimiter", [" ", "\t"])
def test_row_names_need_no_quotes(delimiter):
    text = "y x\n" + "".join(f"gene{row} {2 * row} {row}\n" for row in range(12))
    frame, _ = read_text(text.replace(" ", delimiter))
    assert frame.iloc[5].to_dict() == {"unnamed 1": "gene5", "y": "10", "x": "5"}


def test_a_word_among_the_first_numbers_is_not_a_unit():
    assert read_cells("name,score\nAnn,absent\nBo,1\nCy,2\nDi,4\n")[0] == ["Ann", "absent"]


def test_a_title_may_mention_the_names():
    text = "Report on price and units\nprice,units\n1,2\n"
    assert read_cells(text, trained=Header(["price", "units", "y"])) == [["1", "2"]]


def test_empty_new_row_keeps_its_index():
    trained = Header(["a", "b"])
    assert read_cells("a,b\n1,2\n,\n\n3,4\n,\n", trained=trained) == [
        ["1", "2"],
        ["", ""],
        ["3", "4"],
    ]
    assert read_cells('a\n1\n\n""\n\n', trained=trained) == [["1"], [""], [""]]
    with expect_error("wrong_cell_count", "line 3:"):
        read_text("a,b\n1,2\n3\n4,5\n", trained=trained)


@pytest.mark.parametrize("seed", range(25))
def test_every_line_is_used_or_counted(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(table_reader, "BLOCK_SIZE", rng.choice([30, 10_000]))
    delimiter = rng.choice(",;\t")
    rows = [[f"{rng.random():.3}", rng.choice(["ab", "c d"]), str(row)] for row in range(30)]
    lines = [delimiter.join(row) for row in rows]
    filler = {
        "without values": delimiter * 2,
        "of comments": "# note",
        "with a repeated header": f"x{delimiter}k{delimiter}n",
    }
    counts = {reason: rng.randint(2, 4) for reason in filler}
    for reason, line in filler.items():
        for _ in range(counts[reason]):
            lines.insert(rng.randint(5, len(lines)), line)
    titles = rng.sample(
        ["Report", f"Shop 5{delimiter}{delimiter}", "# made today", ""], rng.randint(0, 3)
    )
    frame, reader = read_text("\n".join([*titles, filler["with a repeated header"], *lines]) + "\n")
    assert frame.to_numpy().tolist() == rows
    assert len(reader.notes) <= 4
    for reason, count in counts.items():
        assert f"{count} lines {reason}" in " ".join(reader.notes)


@pytest.mark.parametrize("seed", range(25))
def test_new_rows_are_read_independently(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(table_reader, "BLOCK_SIZE", rng.choice([10, 10_000]))
    names = rng.choice([["rating", "unit price", "n"], ["400.5", "401.0", "402"], ["0", "1", "2"]])
    header = rng.sample(names, rng.randint(1, 3))
    values = ["Good", "Total", "Average", "kg", "-", "1", "2", "0", "2.5", "#5", "5 kg", "NA"]
    rows = [rng.choices(values, k=len(header)) for _ in range(rng.randint(1, 8))]
    delimiter = rng.choice(",;\t|")
    for batch in [rows, *([row] for row in rows)]:
        text = "".join(delimiter.join(row) + "\n" for row in [header, *batch])
        frame, _ = read_text(text, trained=Header([*names, "y"]))
        assert (list(frame), frame.to_numpy().tolist()) == (header, batch)
