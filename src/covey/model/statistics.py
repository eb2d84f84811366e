"""The statistics by which measurements are compared: a rank test, its interval, and the steps in a series."""

import bisect
import functools
import itertools
import math
import statistics
import struct
from collections import Counter
from collections.abc import Sequence

ALPHA = 0.03
"""The most chance of any false alarm in a comparison. It is below 5% so that one in twenty is a safe bound."""
_OUTSIDE_INTERVAL = 0.05
DEFAULT_THRESHOLD = 0.02
_MAX_EXACT = 60  # samples of both sides, beyond which the normal distribution is close enough
_MAX_FOR_INTERVAL = 200  # samples of one side; the interval looks at every pair
_ALPHA_OF_STEP = 0.005
_NORMAL = statistics.NormalDist()


def rank_test(one: Sequence[float], other: Sequence[float]) -> float:
    """Returns the two-sided p-value of Mann and Whitney's test. For small samples it is exact, also with ties."""
    pooled = sorted([*one, *other])
    # Twice the mean rank of equal values is a whole number.
    ranks = {value: bisect.bisect_left(pooled, value) + bisect.bisect_right(pooled, value) + 1 for value in pooled}
    total = sum(ranks[value] for value in one)
    if len(pooled) <= _MAX_EXACT:
        ways = _ways_to_sum(tuple(ranks[value] for value in pooled), len(one))
        return min(1.0, 2 * min(sum(ways[: total + 1]), sum(ways[total:])) / math.comb(len(pooled), len(one)))
    size = len(pooled)
    ties = sum(equal**3 - equal for equal in Counter(pooled).values())
    variance = len(one) * len(other) / 12 * (size + 1 - ties / (size * (size - 1)))
    distance = abs(total - len(one) * (size + 1)) / 2 - 0.5
    return min(1.0, math.erfc(distance / math.sqrt(2 * variance))) if variance > 0 else 1.0


@functools.lru_cache(256)
def _ways_to_sum(ranks: tuple[int, ...], chosen: int) -> Sequence[int]:
    """Returns for each sum in how many ways it is that of so many of the ranks.

    The counts for one number of ranks are packed in one integer, 64 bits each, so that a shift adds a rank to all.
    """
    packed = [1] + [0] * chosen
    for rank in ranks:
        for number in range(chosen, 0, -1):
            packed[number] += packed[number - 1] << 64 * rank
    sums = sum(ranks[-chosen:]) + 1
    return struct.unpack(f"<{sums}Q", packed[chosen].to_bytes(8 * sums, "little"))


def least_p_value(one: int, other: int) -> float:
    """Returns what `rank_test` gives for samples of these sizes that do not overlap at all."""
    return 2 / math.comb(min(one, _MAX_EXACT) + min(other, _MAX_EXACT), min(one, _MAX_EXACT))


def turns_needed(cells: int) -> int:
    """Returns the fewest samples on each side with which one change among so many cells can be significant."""
    return next(turns for turns in itertools.count(1) if least_p_value(turns, turns) * cells <= ALPHA)


def holm(p_values: Sequence[float]) -> list[float]:
    """Returns p-values that are corrected by Holm's method, so that ALPHA bounds the chance of any false alarm."""
    corrected = [0.0] * len(p_values)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, p_values[index] * (len(p_values) - rank)))
        corrected[index] = highest
    return corrected


def ratio_interval(before: Sequence[float], after: Sequence[float]) -> tuple[float, float] | None:
    """Returns Hodges and Lehmann's 95% interval for the ratio of positive samples, if they are enough for one."""
    before, after = (sorted(each)[:: math.ceil(len(each) / _MAX_FOR_INTERVAL)] for each in (before, after))
    beyond = _pairs_beyond_interval(len(before), len(after))
    if beyond < 0:
        return None
    ratios = sorted(new / old for old in before for new in after)
    return ratios[beyond], ratios[-1 - beyond]


@functools.cache
def _pairs_beyond_interval(one: int, other: int) -> int:
    """Returns how many of the pairs' ratios lie beyond each end of the interval, or -1 if there can be none."""
    size = one + other
    if size > _MAX_EXACT:
        spread = math.sqrt(one * other * (size + 1) / 12)
        return math.floor(one * other / 2 - 0.5 + _NORMAL.inv_cdf(_OUTSIDE_INTERVAL / 2) * spread)
    ways = _ways_to_sum(tuple(range(1, size + 1)), one)[one * (one + 1) // 2 :]
    return bisect.bisect_right(list(itertools.accumulate(ways)), _OUTSIDE_INTERVAL / 2 * math.comb(size, one)) - 1


def relative_change(before: float, after: float) -> float:
    """Returns by what part of its size a value has risen, which is infinite if it was 0."""
    return (after - before) / abs(before) if before else math.copysign(math.inf, after) if after else 0.0


def steps_in(values: Sequence[float], threshold: float = DEFAULT_THRESHOLD) -> list[int]:
    """Returns the indexes at which a series takes a new level, by splitting it where that explains the most."""
    if _lacks_noise(values):
        return [at for at in range(1, len(values)) if abs(relative_change(values[at - 1], values[at])) > threshold]
    steps = []
    parts = [range(len(values))]
    for part in parts:
        if at := _step_in(values[part.start : part.stop], threshold):
            steps.append(part[at])
            parts += [part[:at], part[at:]]
    return sorted(steps)


def _lacks_noise(values: Sequence[float]) -> bool:
    """Says whether values often repeat exactly, and not just because they are rounded."""
    changes = [abs(new - old) for old, new in itertools.pairwise(values) if new != old]
    if 3 * len(changes) > 2 * (len(values) - 1):
        return False
    decimals = next((digits for digits in range(9) if all(round(each, digits) == each for each in values)), 9)
    return min(changes, default=math.inf) > 3.5 * 10.0**-decimals


def _step_in(values: Sequence[float], threshold: float) -> int:
    """Returns the index of the clearest step if it is significant, and otherwise 0."""
    size = len(values)
    if size < 3:
        return 0
    mean = statistics.fmean(values)
    sums = list(itertools.accumulate(value - mean for value in values))
    # One value alone is a level only beside values that do not vary. Otherwise it may be an outlier.
    is_constant = len(set(values[1:])) == 1, len(set(values[:-1])) == 1
    splits = range(1 if is_constant[0] else 2, size if is_constant[1] else size - 1)
    contrasts = {at: abs(sums[at - 1]) * math.sqrt(size / (at * (size - at))) for at in splits}
    at = max(contrasts, key=contrasts.__getitem__, default=0)
    if not at or abs(relative_change(statistics.median(values[:at]), statistics.median(values[at:]))) <= threshold:
        return 0
    if at == 2 or size - at == 2:  # the median of two values is no guard against an outlier
        pair, rest = (values[:at], values[at:]) if at == 2 else (values[at:], values[:at])
        if min(pair) <= max(rest) and max(pair) >= min(rest):
            return 0
    within_levels = math.sqrt(
        max(0.0, math.hypot(*(each - mean for each in values)) ** 2 - contrasts[at] ** 2) / (size - 2)
    )
    # Further steps swell that estimate of the noise, but hardly the one from neighbours' differences.
    of_neighbours = statistics.median(abs(new - old) for old, new in itertools.pairwise(values)) / 0.954
    chance = _ALPHA_OF_STEP / len(contrasts)
    noise = min(
        within_levels * _student_quantile(chance, size - 2), of_neighbours * _student_quantile(chance, size / 3)
    )
    return at if contrasts[at] > noise else 0


def _student_quantile(chance: float, freedom: float) -> float:
    """Returns about the t that is exceeded either way with this chance, by Peizer and Pratt's approximation."""
    freedom = max(freedom, 2.0)
    square = _NORMAL.inv_cdf(chance / 2) ** 2
    return math.sqrt(freedom * math.expm1(square * (freedom - 5 / 6) / (freedom - 2 / 3 + 0.1 / freedom) ** 2))
