"""Draw a plan in plain text."""

import collections
import re
from collections.abc import Sequence

from instep.tools.planning.options import Option, Split

_DRAWN = 8  # kinds of weight


def size(count: float) -> str:
    """Bytes, in the largest unit that leaves a number above 1."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{int(bool(power))}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def printable(text: str) -> str:
    """A name that cannot steer the terminal."""
    return text if text.isprintable() else ascii(text)


def table(options: Sequence[Option], best: Option | None) -> list[str]:
    """One line for each option."""
    rows = [["On each device", "weights", "optimizer", "temporaries*", "total", "traffic*", "collectives*", ""]]
    for option in options:
        sizes = (option.weight_bytes, option.optimizer_bytes, option.temporary_bytes, option.total_bytes)
        verdict = "fits, recommended" if option is best else "fits" if option.fits else option.obstacle or "too large"
        rows.append(
            [option.name, *map(size, (*sizes, option.traffic_bytes)), str(option.collectives), printable(verdict)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]]) for row in rows]
    return [
        *map(str.rstrip, lines),
        "* Estimated. Traffic is what one device sends in a step. A mesh is batch x model.",
    ]


def mesh(option: Option) -> list[str]:
    """The devices, as a grid."""
    if option.shard is not None:
        return ["Devices, each with its own rows of a batch:", *_boxes([[_number(n) for n in _some(option.replicas)]])]
    cells = [
        [
            "..." if None in (row, column) else str((row or 0) * option.model_axis + (column or 0))
            for column in _some(option.model_axis)
        ]
        for row in _some(option.replicas, 4)
    ]
    return [f"Devices. Down, {option.replicas} along batch; across, {option.model_axis} along model:", *_boxes(cells)]


def splits(option: Option) -> list[str]:
    """The largest kinds of weight, each as its pieces."""
    kinds = collections.defaultdict(list)
    for split in option.splits:
        kinds[re.sub(r"_?\d+", "", split.path), split.shape, split.dimension].append(split)
    largest = sorted(kinds.values(), key=lambda alike: -alike[0].bytes)
    drawn = [alike for alike in largest[:_DRAWN] if 100 * alike[0].bytes >= largest[0][0].bytes]
    subject = "The optimizer's state for the largest weights" if option.shard == "optimizer" else "The largest weights"
    holder = "its position along model" if option.shard is None else "its device"
    return [f"{subject}. Each piece shows {holder}:", *(line for alike in drawn for line in _weight(option, alike))]


def _weight(option: Option, alike: Sequence[Split]) -> list[str]:
    split, count = alike[0], option.model_axis if option.shard is None else option.replicas
    others = f", and {len(alike) - 1} like it" if alike[1:] else ""
    title = f"{printable(split.path)} {split.shape}, {size(split.bytes)}{others}"
    if split.dimension is None:
        return ["", f"{title}: whole", *_boxes([["every device"]])]
    piece = tuple(n // count if d == split.dimension else n for d, n in enumerate(split.shape))
    is_by_rows = split.dimension == 0 and len(split.shape) > 1
    cells = [[_number(n).center(17)] for n in _some(count, 4)] if is_by_rows else [[_number(n) for n in _some(count)]]
    return ["", f"{title}: {count} pieces of {piece}", *_boxes(cells)]


def _some(count: int, most: int = 8) -> Sequence[int | None]:
    """The numbers below `count`, with None in place of those that there is no room for."""
    return range(count) if count <= most else [*range(most - 2), None, count - 1]


def _number(value: int | None) -> str:
    return "..." if value is None else str(value)


def _boxes(cells: Sequence[Sequence[str]]) -> list[str]:
    width = max(len(cell) for row in cells for cell in row) + 2
    rule = "    +" + f"{'-' * width}+" * len(cells[0])
    return [rule, *(line for row in cells for line in (f"    |{'|'.join(c.center(width) for c in row)}|", rule))]
