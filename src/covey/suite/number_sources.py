"""The sources of an axis's values that compute numbers: `range`, `linspace` and `logspace`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from covey.model.text import to_text
from covey.suite import scalars
from covey.suite.axis_values import AxisValues, range_values, too_many_values
from covey.suite.files import MAX_TASKS, SpelledNumber
from covey.suite.sources import ValuesSource
from covey.suite.template import Lookup, PlaceholderScope, Template

if TYPE_CHECKING:
    from fractions import Fraction

_USUAL_DIGITS = 6
_MAX_DIGITS = 17
_MAX_WHOLE = 1e15  # a larger float is spelled with an exponent


class _NumberSource(ValuesSource):
    """Numbers that a few others determine, each of which may be a placeholder."""

    takes = "Sequence[float | str]"
    form = "[first, last, count]"
    lengths: tuple[int, ...] = (3,)

    def parse(self, value: object, scope: PlaceholderScope) -> Sequence[object]:
        if not isinstance(value, list | tuple) or len(value) not in self.lengths:
            raise self.place.wrong(value, self.form)
        return super().parse(value, scope)

    def arguments(self, lookup: Lookup) -> list[object]:
        return [
            SpelledNumber(to_text(each.join(lookup))) if isinstance(each, Template) else each for each in self.given
        ]

    def exact(self, value: object) -> "Fraction":
        """Returns a number as it was spelled, so that three steps of 0.1 make 0.3."""
        from fractions import Fraction

        try:
            if isinstance(value, SpelledNumber | int | float) and math.isfinite(number := float(str(value))):
                return Fraction(str(value)) if number else Fraction(0)
        except ValueError:
            pass
        raise self.place.wrong(value, "a finite number")

    def spelled(self, numbers: list[float], digits: int = _USUAL_DIGITS) -> AxisValues:
        """Returns the numbers with so many significant digits, or with as many more as keep them apart."""
        for precision in range(digits, _MAX_DIGITS + 1):
            values = [_tidy(number, precision) for number in numbers]
            if len(set(values)) == len(values):
                return AxisValues(values)
        raise self.place.error("its values would not all differ; give ends that are further apart, or fewer values")

    def count(self, value: object) -> int:
        count = scalars.integer(value, self.place / 2, 2)
        if count > MAX_TASKS:
            raise too_many_values(self.place)
        return count


def _tidy(number: float, digits: int) -> str:
    if 10**digits <= abs(number) < _MAX_WHOLE:
        return f"{number:.0f}"
    return f"{number + 0.0:.{digits}g}"


class RangeSource(_NumberSource):
    """The numbers between two ends, in steps."""

    key = "range"
    doc = "`[first, last]`: the integers, both ends included. `[first, last, step]` may have fractions, or count down."
    form = "[first, last] or [first, last, step]"
    lengths = (2, 3)

    def read(self, lookup: Lookup, context: str) -> tuple[AxisValues, str]:
        given = self.arguments(lookup)
        why_empty = f"the range from {given[0]} to {given[1]} is empty"
        if len(given) == 2:
            if any(isinstance(end, SpelledNumber | float) and "." in str(end) for end in given):
                raise self.place.error("expected whole numbers; for fractions add a step, as in [0.1, 0.5, 0.1]")
            low, high = (scalars.integer(end, self.place) for end in given)
            return range_values(low, high, self.place), why_empty
        first, last, step = map(self.exact, given)
        if not step:
            raise self.place.error("the step is 0; give one that leads from the first number to the last")
        count = math.floor((last - first) / step) + 1
        if count > MAX_TASKS:
            raise too_many_values(self.place)
        if first.denominator == step.denominator == 1:
            return AxisValues([str(first.numerator + index * step.numerator) for index in range(count)]), why_empty
        return self.spelled([float(first + index * step) for index in range(count)], digits=15), why_empty


class LinspaceSource(_NumberSource):
    """Evenly spaced numbers."""

    key = "linspace"
    doc = "`[first, last, count]`: evenly spaced numbers, both ends included, with six significant digits."

    def read(self, lookup: Lookup, context: str) -> tuple[AxisValues, str]:
        *ends, given_count = self.arguments(lookup)
        first, last = map(self.exact, ends)
        steps = self.count(given_count) - 1
        return self.spelled([float(first + (last - first) * index / steps) for index in range(steps + 1)]), ""


class LogspaceSource(_NumberSource):
    """Numbers with an even ratio."""

    key = "logspace"
    doc = "`[first, last, count]`: likewise, with an even ratio. The ends are the values themselves, not exponents."

    def read(self, lookup: Lookup, context: str) -> tuple[AxisValues, str]:
        *ends, given_count = self.arguments(lookup)
        first, last = (float(self.exact(end)) for end in ends)
        if min(first, last) <= 0:
            raise self.place.error("the ends are values above 0, not exponents; write [1e-5, 1e-1, 5], say")
        steps = self.count(given_count) - 1
        return self.spelled([first ** (1 - index / steps) * last ** (index / steps) for index in range(steps + 1)]), ""
