"""Memory, and the time to a first and to a resumed batch, as files grow tenfold. See docs/performance.md."""

import itertools
import json
import random
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import google_crc32c
import numpy as np

BATCH, BUFFER = 256, 1000
KINDS = ("csv", "jsonl", "parquet", "tfrecord", "txt")
SOURCE = "from_source"


@click.command()
@click.option("--rows", default=30_000, show_default=True, help="In the smaller set, in four files.")
@click.option("--measure", nargs=3, hidden=True)
def main(rows: int, measure: tuple[str, str, str] | None) -> None:
    """Each pipeline shuffles in a buffer of 1,000 rows, and makes batches of 256. The times are also taken without."""
    if measure:
        return print(json.dumps(_measure(Path(measure[0]), measure[1], int(measure[2]))))
    print("| | Rows | Peak MiB | Rows a second | First batch, ms | Resumed at 90% | The same unshuffled | |")
    print("|---" * 8 + "|")
    for kind, count in itertools.product((*KINDS, SOURCE), (rows, 10 * rows)):
        with tempfile.TemporaryDirectory() as folder:
            for number in range(4 * (kind != SOURCE)):
                _write(Path(folder, f"{number}.{kind}"), count // 4)
            command = [sys.executable, __file__, "--measure", folder, kind, str(count)]
            figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(f"| {kind} | {count:,} | {' | '.join(f'{own:,.0f}' for own in figures)} |", flush=True)


def _measure(folder: Path, kind: str, rows: int) -> list[float]:
    from instep.data import Dataset, TextLineDataset, TFRecordDataset

    def make(shuffles: bool) -> Dataset:
        reader = {"txt": TextLineDataset, "tfrecord": TFRecordDataset}.get(kind, Dataset.from_files)
        if kind == SOURCE:
            dataset = Dataset.from_source(range(rows)).map(lambda _: np.random.rand(500))
        else:
            dataset = reader(sorted(folder.iterdir()))
        return (dataset.shuffle(BUFFER, seed=0) if shuffles else dataset).batch(BATCH)

    def milliseconds(shuffles: bool, position: dict | None) -> float:
        time.sleep(0.2)  # for the blocks that the last pass had asked for
        started, dataset = time.perf_counter(), make(shuffles)
        if position:
            dataset.set_state(position)
        next(iter(dataset))
        return 1000 * (time.perf_counter() - started)

    rates, positions, count = [], {}, int(0.9 * rows / BATCH)
    for shuffles in (True, False):
        started, batches = time.perf_counter(), iter(make(shuffles))
        next(itertools.islice(batches, count - 1, None))
        rates.append(count * BATCH / (time.perf_counter() - started))
        positions[shuffles] = batches.get_state()
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    cases = [(shuffles, own) for shuffles, position in positions.items() for own in (None, position)]
    return [peak, rates[0], *(statistics.median(milliseconds(*case) for _ in range(3)) for case in cases)]


def _write(path: Path, count: int) -> None:
    import pyarrow.csv
    import pyarrow.parquet

    chance = random.Random(path.name)
    columns = {"id": range(count), "size": [chance.random() for _ in range(count)]}
    table = pyarrow.table(columns | {"text": [chance.randbytes(250).hex() for _ in range(count)]})
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path)
    else:
        lines = (json.dumps(row).encode() + b"\n" for row in table.to_pylist())
        path.write_bytes(b"".join(map(_framed, lines) if path.suffix == ".tfrecord" else lines))


def _framed(content: bytes) -> bytes:
    def checksum(part: bytes) -> bytes:
        crc = google_crc32c.value(part)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return (length := struct.pack("<Q", len(content))) + checksum(length) + content + checksum(content)


if __name__ == "__main__":
    main()
