"""Files as people save them, and files that are wrong."""

import csv
import gzip
import io
import itertools
import json
import math
import random
from pathlib import Path

import instep
from data import pipelines
from data.parts import framed, through_json
from data.pipelines import plain
from instep.base import storage
from instep.data import Dataset, FixedLenFeature, TextLineDataset, TFRecordDataset, parse_example
from instep.data.files import blocks, parquet

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

TEXTS = ["plain", "a, b; c", 'a "quote"', "two\nlines", "5 é", '"\n"\n', "NA", "=1+1", "2020-01-02"]
ROWS = [{"id": n, "size": n / 4, "text": TEXTS[n * n % 11 % 9], "day": "2021-03-04"} for n in range(900)]


def as_csv(rows=ROWS, names=None, **options):
    writer = csv.DictWriter(text := io.StringIO(), names or list(rows[0]), **{"lineterminator": "\n"} | options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(name, content):
    content = content.encode() if isinstance(content, str) else content
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return name


def with_commas():
    return as_csv([row | {"size": str(row["size"]).replace(".", ",")} for row in ROWS], delimiter=";")


SAVED = {
    "clean.csv": as_csv,
    "marked.csv": lambda: "\ufeff" + as_csv(quoting=csv.QUOTE_NONNUMERIC),
    "windows.CSV": lambda: as_csv(lineterminator="\r\n"),
    "semicolons.csv": lambda: as_csv(delimiter=";"),
    "commas.csv": with_commas,
    "tabs.tsv": lambda: as_csv(delimiter="\t"),
    "blanks.csv": lambda: "\n" + as_csv().replace("04\n", "04\n\n,,,\n  \n"),
    "unfinished.csv": lambda: as_csv().rstrip(),
    "packed.csv.gz": as_csv,
    "clean.jsonl": as_lines,
    "marked.jsonl": lambda: "\ufeff" + as_lines().replace("\n", "\r\n\r\n").rstrip(),
    "packed.jsonl.gz": as_lines,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_has_the_same_rows_however_it_was_saved(name):
    assert plain(list(Dataset.from_files(write(name, SAVED[name]())))) == ROWS


def test_several_files_may_order_their_columns_otherwise():
    write("a.csv", as_csv(ROWS[:500]))
    write("b.csv", as_csv(ROWS[500:], ["text", "day", "id", "size"], delimiter=";"))
    batch = next(iter(Dataset.from_files("*.csv", columns=["size", "id"], types={"size": "float32"}).batch(900)))
    assert (list(batch), batch["size"].dtype) == (["size", "id"], "float32")
    assert batch["id"].tolist() == list(range(900))


def test_parquet_keeps_types_lists_and_gaps(monkeypatch):
    monkeypatch.setattr(parquet, "_PART_ROWS", 50)
    frame = pd.DataFrame(ROWS).assign(ids=[list(range(n % 3)) for n in range(900)], kind=pd.Categorical(["x"] * 900))
    frame["count"] = pd.array([None if n == 800 else n for n in range(900)], "Int32")
    frame[frame.id < 400].to_parquet("a.parquet", row_group_size=64)
    frame[frame.id % 1000 >= 400].sample(frac=1, random_state=0).sort_values("id").to_parquet("b.parquet", index=True)
    rows = plain(list(dataset := Dataset.from_files("*.parquet")))
    assert len(dataset) == 900 and math.isnan(rows[800]["count"])
    rows[800]["count"] = 800
    next(itertools.islice(elements := iter(dataset), 720, None))
    dataset.set_state(through_json(elements.get_state()))
    assert [row["id"] for row in dataset] == list(range(721, 900))
    assert rows == [row | {"ids": list(range(n % 3)), "kind": "x", "count": n} for n, row in enumerate(ROWS)]


def test_json_may_nest_and_leave_out():
    rows = [{"a": {"b": [1, 2]}, "words": ["x", "yz"], "n": 1}, {"a": {"b": []}, "words": [], "note": "z"}]
    found = plain(list(Dataset.from_files(write("a.jsonl", as_lines(rows)))))
    assert math.isnan(found[1].pop("n")) and found == [rows[0] | {"note": ""}, rows[1]]


@pytest.mark.parametrize(
    ("contents", "options", "expected"),
    [
        ({"a.csv": "x,y\n", "b.csv": "", "c.csv": "x,y\n1,2.5"}, {}, [[1, 2.5]]),
        ({"a.jsonl": "", "b.jsonl": '{"x": "NaN", "y": NaN}\n{"x": "", "y": 1.5}'}, {}, [["NaN", math.nan], ["", 1.5]]),
        ({"a.jsonl": '{"x": 1, "y": 1}\n{"x": 2, "y": "b"}'}, {"columns": ["x"]}, [[1], [2]]),
        ({"a.jsonl": '{"x": []}\n' * 2000 + '{"x": [1]}'}, {"types": {"x": "int32"}}, [[[]]] * 2000 + [[[1]]]),
        ({"a.csv": "x,y\n1,True\n2,"}, {}, [[1, 1], [2, math.nan]]),
        (
            {"a.csv": f"x,y\n{2**60 + 1},{2**64 - 1}\n,{2**64 - 2}"},
            {},
            [[f"{2**60 + 1}", f"{2**64 - 1}"], ["", f"{2**64 - 2}"]],
        ),
        ({"a.csv": 'x, y, z\n1, a b, "c, d"\n, e, f'}, {}, [[1, "a b", "c, d"], [math.nan, "e", "f"]]),
        ({"a.csv": 'x, y\n5" disk, a\n7" disk, b'}, {}, [['5" disk', "a"], ['7" disk', "b"]]),
        ({"a.csv": 'x, y\n"a, b\nc", d'}, {"use_quotes": False}, [['"a', "b"], ['c"', "d"]]),
        ({"a.csv": "x, y\n" + 'a, "b,\n\nc, d"\n' * 900}, {}, [["a", "b,\n\nc, d"]] * 900),
        ({"a.csv": "x,y\n$1,1.2.3\n2,4"}, {"types": {"x": "string"}}, [["$1", "1.2.3"], ["2", "4"]]),
        ({"a.csv": "5.1,iris\n2,rose"}, {"column_names": ["x", "y"]}, [[5.1, "iris"], [2, "rose"]]),
        ({"a.tsv": 'x\ty, cm\n"a\t1\nb"\t2'}, {"use_quotes": False}, [['"a', 1], ['b"', 2]]),
    ],
)
def test_the_less_usual_tables(contents, options, expected):
    for name, content in contents.items():
        write(name, content)
    np.testing.assert_equal([list(row.values()) for row in plain(list(Dataset.from_files("*", **options)))], expected)


def test_a_pandas_frame_with_text_gives_batches_of_dicts():
    frame = pd.DataFrame(ROWS[:5])
    for dataset in (rows := Dataset.from_tensor_slices((dict(frame), frame.id)), rows.map(lambda x, y: (x, y))):
        x, y = next(iter(dataset.batch(2)))
        assert (x["text"].tolist(), x["size"].tolist(), y.tolist()) == (TEXTS[:2], [0, 0.25], [0, 1])


RECORDS = [random.Random(n).randbytes(n * 97 % 3000) + b"\0" * (n % 3) for n in range(200)]


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz"])
def test_records_keep_each_byte_even_where_they_hold_records(name):
    records = [*RECORDS, b"".join(map(framed, RECORDS[:40])), b"", *RECORDS[:9]]
    dataset = TFRecordDataset(write(name, b"".join(map(framed, records))))
    assert list(dataset) == [own for batch in dataset.map(lambda own: own).batch(7) for own in batch] == records


def test_lines_lose_only_their_ends_and_the_mark():
    lines = ["", "a\tb ", "é" * 9000, "", "\u2028 z"]
    assert list(TextLineDataset(Path(write("a.txt", "\ufeff" + "\r\n".join(lines))))) == lines


def changed(text, number, line):
    lines = text.split("\n")
    lines[number - 1] = line
    return "\n".join(lines)


NUMBERS = as_csv([{"a": n, "b": n} for n in range(9000)])
WHOLE = b"".join(map(framed, RECORDS))
EARLY = {
    "no match": ({}, lambda: Dataset.list_files("*.csv"), r"No file matches \*.csv from"),
    "a folder": ({}, lambda: Dataset.from_files("."), r"give \./\*"),
    "no file": ({}, lambda: TextLineDataset("*.txt"), "list_files takes a pattern"),
    "a new column": (
        {"a.csv": "x,y\n1,2", "b.csv": "x,y,z\n1,2,3"},
        None,
        "b.csv has the column 'z', which a.csv lacks",
    ),
    "a lost column": ({"a.csv": "x,y\n1,2", "b.csv": "x\n1"}, None, "b.csv lacks the column 'y', which a.csv has"),
    "a new key": ({"a.jsonl": '{"x": 1}', "b.jsonl": '{"x": 1, "y": 2}'}, None, "b.jsonl, line 1 .*unexpected field"),
    "two delimiters": ({"a.csv": "x;y,z\n1;2,3"}, None, "a.csv, line 1 could .* ',' or by ';'. Give delimiter"),
    "thousands": ({"a.csv": "x;y\n1,500;2"}, None, "'1,500' in the column 'x', whose comma could"),
    "labels": ({"a.tsv": "x\ty\n6,22\t2"}, None, "'6,22' in the column 'x', whose comma could"),
    "points for thousands": ({"a.csv": "x;y\n1.234,5;1.200"}, None, "whose comma could"),
    **{
        cell: ({"a.csv": f'x,y\n1.5,a\nNA,b\n"{cell}",c'}, None, "in the column 'x', which could be numbers or text")
        for cell in ("1,234.5", "1 234.5", "$3", "40%", "(2.5)", "\u22122", "2-", "#DIV/0!", "?")
    },
    "plain quotes": ({"a.tsv": 'x\ty\n1\tfine\n2\t"Jaws" is good'}, None, "a.tsv, line 3 .*use_quotes=False"),
    "a name twice": ({"a.csv": "x,x\n1,2"}, None, "names the column 'x' twice"),
    "no header": ({"a.csv": "3,4.5,iris\n1,2,rose"}, None, "it is no header"),
    "a title": ({"a.csv": "Sales\nx,y\n1,2"}, None, "a.csv, line 2 cannot be read"),
    "an open quote": ({"a.csv": 'x,y\n1,2\n3,"4\n5,6'}, None, "a.csv, line 3 .*quote"),
    "nothing": ({"a.csv": ""}, None, "a.csv is empty"),
    "utf-16": ({"a.csv": "x,y\n1,2".encode("utf-16")}, None, "a.csv, line 1 is not UTF-8"),
    "a list": ({"a.json": '[{"x": 1}]'}, None, "begins a JSON list"),
    "bad JSON": ({"a.jsonl": '{"x": 1}\n\n{"x": }\n{"x": 1}'}, None, "a.jsonl, line 3 cannot be read"),
    "two formats": ({"a.csv": "x\n1", "b.jsonl": '{"x": 1}'}, None, "different formats"),
    "no format": ({"a.dat": "x\n1"}, None, 'Give format="csv"'),
    "no parquet": ({"a.parquet": "x\n1"}, None, "a.parquet is cut short, or no Parquet"),
    "a cut record": ({"a": WHOLE[:-3]}, lambda: TFRecordDataset("a"), "a is truncated: it ends inside record 200"),
    "a file for a cache": ({}, lambda: Dataset.range(1).cache("kept"), r"Use cache\(\)"),
}
LATE = {
    "another type": ({"a.csv": changed(NUMBERS, 8000, "1,2.5")}, None, r"a.csv, line 8,000 .*'2\.5'.*types="),
    "a gap": ({"a.csv": changed(NUMBERS, 7000, "1,")}, None, "a.csv, line 7,000 .*'b' holds int64, and has no value"),
    "a late column": ({"a.csv": "a,b\n" + "1,\n" * 9000 + "1,2"}, None, "line 9,002 .*'b' has a number, and was empty"),
    "a short row": ({"a.csv": changed(NUMBERS, 6000, "1")}, None, "a.csv, line 6,000 .*Expected 2 columns"),
    "latin-1": ({"a": b"x\n" * 9000 + b"\xe9\n"}, lambda: TextLineDataset("a"), "a, line 9,001 is not UTF-8"),
    "a flipped bit": ({"a": WHOLE[:-9] + b"?" + WHOLE[-8:]}, lambda: TFRecordDataset("a"), "a, record 200 is damaged"),
    "a cut archive": ({"a": gzip.compress(WHOLE)[:-99]}, lambda: TFRecordDataset("a", "GZIP"), "a is cut short"),
    "an archive": ({"a": gzip.compress(WHOLE)}, lambda: TFRecordDataset("a"), 'compression_type="GZIP"'),
    "a long line": (
        {"a": "x\n" + "y" * 99_000},
        lambda: TextLineDataset("a"),
        "a, line 1, or a line soon after it, is",
    ),
}


@pytest.mark.parametrize("case", [*EARLY, *LATE])
def test_a_bad_file_is_named_with_the_place(case, monkeypatch):
    monkeypatch.setattr(blocks, "LARGEST_RECORD", 50_000)
    contents, make, message = (EARLY | LATE)[case]
    for name, content in contents.items():
        write(name, content)
    with pytest.raises(instep.InputError, match=message):
        dataset = make() if make else Dataset.from_files("*")
        assert case in LATE
        list(dataset)


def test_parquet_files_whose_columns_differ_are_refused():
    for name, values in {"a": [1], "b": ["one"]}.items():
        pyarrow.parquet.write_table(pa.table({"x": values}), f"{name}.parquet")
    with pytest.raises(instep.InputError, match=r"b.parquet has the column 'x' as string, and a.parquet as int64"):
        Dataset.from_files("*.parquet")


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ({"number": FixedLenFeature([], "float32")}, "holds int64, and is asked for as float32"),
        ({"number": FixedLenFeature([2], "int64")}, r"1 value\(s\), which do not fit the shape \[2\]"),
        ({"label": FixedLenFeature([], "int64")}, r"no feature 'label', only \['name', 'number'\]"),
    ],
)
def test_a_feature_that_does_not_fit_is_named(feature, message):
    with pytest.raises(instep.InputError, match=message):
        parse_example(next(iter(TFRecordDataset(pipelines.files("a.tfrecord")))), feature)


ARRANGED = {
    "plain": lambda rows: rows.batch(50),
    "shuffled and filtered": lambda rows: rows.filter(lambda line: int(line) % 3).shuffle(40).batch(50).prefetch(2),
    "repeated": lambda rows: rows.batch(50).repeat(3).take(1200),
}


@pytest.mark.parametrize("arrangement", ARRANGED)
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_a_resumed_pass_seeks(arrangement, is_interleaved, monkeypatch):
    def make():
        names = Dataset.list_files("*.txt", seed=1) if is_interleaved else ["a.txt", "b.txt"]
        return ARRANGED[arrangement](TextLineDataset(names, num_parallel_reads=2 if is_interleaved else None))

    for name in ("a.txt", "b.txt"):
        write(name, "".join(f"{n:040}\n" for n in range(12_000)))
    read, stock, elements = [], storage.read_range, iter(make())
    next(itertools.islice(elements, 290 if "filtered" in arrangement else 430 + 480 * ("rep" in arrangement), None))
    position, expected = through_json(elements.get_state()), next(elements)
    monkeypatch.setattr(storage, "read_range", lambda *span: read.append(len(data := stock(*span))) or data)
    (resumed := make()).set_state(position)
    np.testing.assert_array_equal(next(iter(resumed)), expected)
    assert sum(read) < 0.2 * 2 * 12_000 * 41
