"""Compare the figures that the two runs print, which shows what the program computes in Python."""

import collections
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from instep.tools.verification.journal import Printed

_NUMBER = re.compile(r"(?<![\w.])(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan\b|inf\b))")
_OF_THE_JOB = r"replica|worker|device|[gct]pu|rank|local|shard|process|host|task|pipeline|world"
_OF_THE_MACHINE = r"time|took|elapsed|duration|\beta\b|speed|throughput|memory|\bmem\b|rss|pid|version|\d:$"
_NO_RESULT = re.compile(f"({_OF_THE_JOB}|{_OF_THE_MACHINE})[^,;|]*$", re.IGNORECASE)
_UNIT = re.compile(r"\s*(m?s|secs?|seconds|min|[kmg]i?b|\w+/s(ec)?)\b|[:.]\d", re.IGNORECASE)
_ONE_OF_THE_JOB = re.compile(rf"({_OF_THE_JOB})\w*[\s=:#]*$", re.IGNORECASE)
_COUNT = re.compile(r"(count|rows|examples|samples|seen|correct|tokens|total)\W*$", re.IGNORECASE)
_AFTER_UNWATCHED_STEPS = 0.02  # Rounding has then had time to grow.


def compared(
    spread: Sequence[Printed], alone: Sequence[Printed], tolerance: float
) -> Iterator[tuple[Printed, str | None]]:
    """Each line that holds figures of the training, with the other run's text if they differ."""
    theirs: dict[str, list[Printed]] = collections.defaultdict(list)
    for printed in spread:
        theirs[printed.line].append(printed)
    counts = collections.Counter(printed.line for printed in alone)
    others = {line: iter(own) for line, own in theirs.items() if len(own) == counts[line]}
    for printed in (own for own in alone if own.line in others):
        other = next(others[printed.line])
        allowed = _AFTER_UNWATCHED_STEPS if printed.follows_unwatched_steps else tolerance
        if pairs := _figures(other.text, printed.text) if printed.follows_training else []:
            yield printed, other.text if any(_differ(*pair, allowed) for pair in pairs) else None


def _figures(spread: str, alone: str) -> list[tuple[str, str]]:
    """The numbers side by side, less those that describe the job or the machine."""
    theirs, own = _NUMBER.split(spread), _NUMBER.split(alone)
    if [text.split() for text in theirs[::2]] != [text.split() for text in own[::2]]:
        return []
    found = []
    for index in range(1, len(own), 2):
        before, number, after = own[index - 1 : index + 2]
        if number == theirs[index] == "0" and _ONE_OF_THE_JOB.search(before):  # The line is about one replica.
            return []
        is_figure = not number.lstrip("-").isdigit() or not theirs[index].lstrip("-").isdigit() or _COUNT.search(before)
        label = own[index - 2][-1:] + before if index > 1 and before == ":" else before
        if is_figure and not (_NO_RESULT.search(label) or _UNIT.match(after)):
            found.append((theirs[index], number))
    return found


def _differ(spread: str, alone: str, tolerance: float) -> bool:
    first, second = float(spread), float(alone)
    if not (math.isfinite(first) and math.isfinite(second)):
        return math.isfinite(first) or math.isfinite(second)
    exponent = min(int(Decimal(text).as_tuple().exponent) for text in (spread, alone))
    last_digit = 1.5 * 10.0**exponent if exponent else 0
    return abs(first - second) > tolerance * abs(second) + max(last_digit, 1e-5)
