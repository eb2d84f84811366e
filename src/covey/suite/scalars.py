"""Parsers for the single values of a suite or an option. Each raises InputError with the place of a wrong value."""

import datetime
import math
import os
import re
from collections.abc import Collection
from typing import Any

from covey.model.errors import suggest
from covey.suite.files import SpelledNumber
from covey.suite.place import Place

STATUS_VERDICTS = ("pass", "skip", "xfail", "fail", "error")  # the words that `exit` may give a status
CASE_VERDICTS = ("pass", "flaky", "xfail", "skip", "xpass", "new", "near", "fail", "timeout", "error")

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+) *(ms|s|m|h|d) *"


def text(value: object, place: Place) -> str:
    """Returns any scalar as it was spelled."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if not isinstance(value, str | int | float | datetime.date | datetime.time):
        raise place.wrong(value, "a string or a number")
    spelled = str(value)
    if "\0" in spelled:
        raise place.error("a NUL character cannot reach a command; remove it")
    if not spelled.isascii() and re.search("[\ud800-\udc7f\udd00-\udfff]", spelled):
        raise place.error("it holds half of a surrogate pair, which UTF-8 cannot spell; remove it")
    return spelled


def string(value: object, place: Place, wanted: str = "a string") -> str:
    if not isinstance(value, str | os.PathLike) or isinstance(value, SpelledNumber):
        raise place.wrong(value, wanted)
    return text(value, place)


def boolean(value: object, place: Place) -> bool:
    if not isinstance(value, bool):
        raise place.wrong(value, "true or false")
    return value


def integer(value: Any, place: Place, least: float = -math.inf, most: float = math.inf) -> int:
    wanted = "a whole number"
    if least != -math.inf:
        wanted += f" from {least}" + (" up" if most == math.inf else f" to {most}")
    try:
        number = int(value, 0) if isinstance(value, SpelledNumber) else value
    except ValueError:
        raise place.wrong(value, wanted) from None
    if isinstance(number, bool) or not isinstance(number, int) or not least <= number <= most:
        raise place.wrong(value, wanted)
    return number


def seconds(value: Any, place: Place, zero: bool = False) -> float:
    """Returns seconds, from a number or from text such as 90s or 1m30s. `zero` allows 0."""
    try:
        if isinstance(value, str) and re.fullmatch(f"(?:{_AMOUNT})+", value):
            number = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, value))
        else:
            number = math.nan if isinstance(value, bool) else float(value)
    except (ValueError, TypeError, OverflowError):
        number = math.nan
    if not (0 < number < math.inf or (zero and number == 0)):
        raise place.wrong(value, f"seconds{'' if zero else ' above 0'}, or a time such as 90s, 5m or 1h30m")
    return number


def size(value: object, place: Place) -> int:
    """Returns bytes, from text such as 512M or 1.5GiB. Each unit is 1024 of the one before."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([KMGT])I?)?(B?)", str(value).upper())
    if not match or not (match[2] or match[3] or float(match[1]) == 0 or float(match[1]) >= 1 << 20):
        raise place.wrong(value, "a size with its unit, such as 512M or 4G")
    return min(int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " ")), 1 << 62)


def share(value: Any, place: Place) -> float:
    """Returns a part of a whole, from text such as 2% or a number such as 0.02."""
    is_percent = isinstance(value, str) and value.endswith("%")
    try:
        number = float(value[:-1]) / 100 if is_percent else float(value)
    except (ValueError, TypeError):
        number = math.nan
    if not 0 <= number < (math.inf if is_percent else 1):
        raise place.wrong(value, "a percentage such as 2%, or a fraction below 1 such as 0.02")
    return number


def choice(value: object, place: Place, valid: Collection[str]) -> str:
    word = string(value, place, f"one of {', '.join(valid)}")
    if word not in valid:
        raise place.error(f"unknown word {word!r}; {suggest(word, valid)}")
    return word


def regex(value: object, place: Place) -> re.Pattern[str]:
    try:
        return re.compile(string(value, place, "a regex"))
    except (re.error, OverflowError, RecursionError) as error:
        raise place.error(f"not a valid regex: {error}") from None


def regexes(value: object, place: Place) -> list[str]:
    return [regex(*item).pattern for item in place.each(value)]
