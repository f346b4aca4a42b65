"""Data files in a bucket."""

import gzip
import io

import instep
from instep.base.storage import as_path
from instep.data import Dataset, TextLineDataset, TFRecordDataset, read_file
from instep.tools.zoo.readers import tfrecord

import pyarrow as pa
import pyarrow.parquet
import pytest
from data.parts import framed
from tools.zoo.parts import write_shard


@pytest.mark.every_count(cases="gs")
def test_each_kind_of_file_is_read(bucket):
    records = [bytes([number]) * number for number in range(20)]
    table = "id,text\n" + "".join(f"{number},row {number}\n" for number in range(20))
    rows = [{"id": number, "text": f"row {number}"} for number in range(20)]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), parquet := io.BytesIO(), row_group_size=7)
    files = {"a.tfrecord": b"".join(map(framed, records)), "a.csv": table.encode()}
    files |= {f"{name}.gz": gzip.compress(content) for name, content in files.items()}
    files["a.parquet"] = parquet.getvalue()
    for name, content in files.items():
        bucket.put(f"data/{name}", content)
    folder = f"{bucket.url}/data"
    for name in ("a.csv", "a.csv.gz", "*.parquet"):
        assert list(Dataset.from_files(f"{folder}/{name}")) == rows
    assert list(TFRecordDataset(f"{folder}/a.tfrecord")) == records
    assert list(TFRecordDataset(f"{folder}/a.tfrecord.gz", "GZIP")) == records
    assert list(TextLineDataset(f"{folder}/a.csv")) == table.splitlines()
    names = Dataset.list_files(f"{folder}/*", shuffle=False)
    assert list(names.map(read_file)) == [files[name] for name in sorted(files)]


@pytest.mark.every_count
def test_the_imagenet_recipe_reads_shards(s3):
    write_shard("data/train-00000-of-00001", [b"first", b"second"], [3, 9])
    s3.copy_in("data", "data")
    records = tfrecord.Records(tfrecord.find_shards(as_path(s3.url))["train"])
    assert [tuple(records.read(row)) for row in range(records.rows)] == [(b"first", 2), (b"second", 8)]


@pytest.mark.parametrize("read", [Dataset.from_files, Dataset.list_files, TFRecordDataset, TextLineDataset, read_file])
@pytest.mark.every_count(cases="list|T|read")
def test_a_missing_bucket_or_file_is_named(s3, read):
    for url, message in (("s3://absent/a.csv", "s3://absent does not exist"), (f"{s3.url}/a.csv", rf"{s3.url}/a\.csv")):
        with pytest.raises(instep.InputError, match=message):
            read(url)
