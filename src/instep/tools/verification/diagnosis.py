"""From the shape of a gap to the mistake that most likely made it."""

import collections
import math
from collections.abc import Iterator, Mapping

from instep.tools.verification.causes import Cause
from instep.tools.verification.gaps import Gap, Tolerances, norm, wide
from instep.tools.verification.side import Census, Observation, Values
from instep.tools.verification.variables import Key

import numpy as np

_ROUNDING = 2e-6


def of_rows(spread: Census, alone: Census, name: str) -> Iterator[tuple[str, str, Cause]]:
    """Each fault in a pass over the data, with the quantity and the gap. The order of the rows does not matter."""
    is_whole = spread.is_whole and alone.is_whole
    total, expected, distinct = len(spread.hashes), len(alone.hashes), len(set(alone.hashes))
    # An endless pass is compared over what one device needs to see each row once.
    window = total if is_whole else min(total, distinct)
    shared = len(set(zip(spread.hashes[:window], spread.readers, strict=False))) - len(set(spread.hashes[:window]))
    repeats = len(alone.hashes[:window]) - len(set(alone.hashes[:window]))
    allowed = repeats + (alone.first if repeats else 0) + (0 if is_whole else window // 20)
    is_doubled = is_whole and total >= max(1.5 * expected, expected + spread.first, expected + alone.first)
    is_copied = is_whole and shared > 0 and collections.Counter(spread.hashes) == _times(alone, spread)
    has_same_rows = shared > allowed or is_copied
    if has_same_rows or (is_doubled and spread.first == alone.first):
        gap = f"{total} rows on {name} and {expected} on one device" if is_whole else f"among the first {window} rows"
        gap += f". {shared} rows are read by several of them" * bool(shared)
        yield "the rows of the data", gap, Cause.SAME_ROWS
    elif len(alone.cycles) == 1 < len(spread.cycles) and set(spread.cycles) == set(alone.cycles):
        # Augmentation makes all rows differ.
        gap = f"Each of {len(spread.cycles)} input pipelines repeats all {alone.cycles[0]} rows"
        yield "the rows of the data", gap, Cause.SAME_ROWS
    if spread.first != alone.first and not (is_copied and expected == alone.first):
        large = Cause.LARGE_PIECES if spread.is_per_replica else Cause.GROWING_BATCHES
        gap = f"{spread.first} rows on {name} and {alone.first} on one device"
        is_remainder = is_whole and total == spread.first < alone.first == expected and 2 * total > expected
        cause = large if spread.first > alone.first else Cause.DROPPED_ROWS if is_remainder else Cause.SMALL_BATCHES
        yield "the batch", gap, cause
    elif is_whole and total < expected:
        yield "the rows of the data", f"{total} rows on {name} and {expected} on one device", Cause.DROPPED_ROWS
    elif min(total, expected) > 2 * distinct and (seen := len(set(spread.hashes))) < distinct and not has_same_rows:
        gap = f"{seen} distinct rows on {name} and {distinct} on one device"
        if max(collections.Counter(alone.hashes).values()) * distinct < 2 * expected:  # whole passes, and no sampling
            yield "the rows of the data", gap, Cause.DROPPED_ROWS


def has_other_rows(spread: Census, alone: Census) -> bool:
    """Whether many rows that the workers read in every pass are none of those of one device."""
    has_seen_all = alone.is_whole or 2 * len(set(alone.hashes)) < len(alone.hashes)
    if not (spread.is_fixed and alone.is_fixed and has_seen_all and spread.marks and alone.marks):
        return False
    theirs, own = np.unique(spread.marks), np.unique(alone.marks)
    after = np.searchsorted(own, theirs).clip(0, len(own) - 1)
    nearest = np.minimum(abs(own[after] - theirs), abs(own[(after - 1).clip(0)] - theirs))
    # A remainder that is dropped after a shuffle has other rows each time.
    return bool((nearest > _ROUNDING * abs(own).mean()).sum() > len(theirs) / 50 + alone.may_drop * alone.first)


def _times(alone: Census, spread: Census) -> collections.Counter[int]:
    return collections.Counter(alone.hashes * len(set(spread.readers)))


def of_loss(spread: Observation, total: float, alone: tuple[float, float], tolerance: float) -> Cause | None:
    """`total` is the sum of the replicas' losses, and `alone` one device's loss and the regularisers in it."""
    (loss, penalty), count = alone, spread.replicas

    def is_near(value: float) -> bool:
        return abs(total - value) <= min(4 * tolerance * abs(total), abs(total - loss) / 4)

    if not math.isfinite(total):
        return Cause.NOT_FINITE
    if spread.is_global:
        return Cause.DIVIDED_TWICE if is_near(loss / count) else Cause.SCALED_BY_THE_REPLICAS
    if is_near(loss + (count - 1) * penalty) or is_near(loss + (1 / count - 1) * penalty):
        return Cause.REGULARISER
    if is_near(count * loss) or is_near(count * (loss - penalty) + penalty):
        has_own_size = any(divisor and divisor < sum(spread.pieces) for divisor in spread.divisors)
        return Cause.PER_REPLICA_DIVISOR if has_own_size else Cause.AVERAGED_PER_REPLICA
    if is_near(loss / count) or is_near((loss - penalty) / count + penalty):
        return Cause.DIVIDED_TWICE
    return None


def of_gradients(
    spread: Observation, gaps: Mapping[Key, Gap], weights: Values, loss: Gap | None, tolerances: Tolerances
) -> Cause:
    """Where the loss tells nothing by itself. `loss` is None if the program did not use value_and_grad."""
    whole, count = Gap.joining(gaps), spread.replicas
    if whole.size == math.inf:
        return Cause.NOT_FINITE
    if spread.is_global:
        return Cause.SCALED_BY_THE_REPLICAS
    if is_from_a_regulariser(gaps, weights):
        return Cause.REGULARISER
    if loss is None or not loss.exceeds(tolerances.loss):
        if whole.has_ratio(count, tolerances.gradient):
            return Cause.TOO_LARGE if loss is None else Cause.SUMMED_TWICE
        if whole.has_ratio(1 / count, tolerances.gradient):
            return Cause.NOT_SUMMED if loss is None or spread.has_own_gradients else Cause.GRADIENTS_DIVIDED
        if spread.has_own_gradients:
            return Cause.CHANGED_BEFORE_THE_SUM
    if spread.has_common_noise:
        return Cause.COMMON_NOISE
    if spread.is_uneven and None not in spread.divisors:
        return Cause.LOSS_OF_UNEQUAL_PIECES
    is_larger = loss is not None and norm(loss.spread) > 1.2 * norm(loss.alone)
    return Cause.AVERAGED_PER_REPLICA if is_larger and not spread.divisors else Cause.ROWS_MEET


def is_from_a_regulariser(gaps: Mapping[Key, Gap], weights: Values) -> bool:
    """Whether most of the gap lies along the weights or their signs, as the gradient of L2 or L1 does."""

    def is_along(key: Key) -> bool:
        own = wide(weights[key]) if key in weights else np.zeros(0)
        is_telling = own.size == gaps[key].alone.size > 2 and not gaps[key].follows(gaps[key].alone)
        return is_telling and (gaps[key].follows(own) or gaps[key].follows(np.sign(own)))

    whole = Gap.joining(gaps)
    along = Gap.joining({key: gap for key, gap in gaps.items() if is_along(key)})
    return whole.exceeds(_ROUNDING, 0) and along.size > 0.8 * whole.size


def of_result(spread: Observation, gap: Gap, tolerance: float) -> Cause:
    """A metric's, or that of a reduction or a compiled function."""
    if gap.size == math.inf:
        return Cause.NOT_FINITE
    if gap.has_ratio(1 / spread.replicas, tolerance):
        return Cause.MEAN_OF_SHARES
    if gap.has_ratio(spread.replicas, tolerance):
        return Cause.SUM_OF_MEANS
    if spread.is_global:
        return Cause.SCALED_BY_THE_REPLICAS
    return Cause.MEAN_OF_UNEQUAL_PIECES if spread.is_uneven else Cause.OWN_ROWS_ONLY
