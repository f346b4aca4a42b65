"""Write a plan's figures as plain text."""

from collections.abc import Sequence

from instep.tools.planning.options import Option, best_of_each

_MOST_LINES = 8


def size(count: float) -> str:
    """Bytes, in the largest unit that leaves a number above 1."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{int(bool(power))}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def duration(seconds: float) -> str:
    """In seconds or milliseconds."""
    number, unit = (seconds, "s") if seconds >= 1 else (1000 * seconds, "ms")
    return f"{number:.{0 if number >= 100 else 1 if number >= 10 else 2}f} {unit}"


def printable(text: str) -> str:
    """A name that cannot steer the terminal."""
    return text if text.isprintable() else ascii(text)


def table(options: Sequence[Option]) -> list[str]:
    """For each kind of sharding and each mesh, the fastest option that fits, or else the smallest."""
    rows = [["On each device", "weights", "optimizer", "temporaries", "total", "step", "in collectives", ""]]
    for option in best_of_each(options, lambda own: (own.shard, *own.model_axes.items()))[:_MOST_LINES]:
        sizes = (option.weight_bytes, option.optimizer_bytes, option.temporary_bytes, option.total_bytes)
        share = f"{option.communication_seconds / option.step_seconds:.0%}"
        verdict = "too large" if not option.fits else "fits" if rows[1:] else "fastest"
        rows.append([option.name, *map(size, sizes), duration(option.step_seconds), share, verdict])
    return columns(rows)


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first and the last are set to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]]) for row in rows]
    return list(map(str.rstrip, lines))
