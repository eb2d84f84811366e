"""Results as a CSV table, for `--csv` and for {gather.NAME}."""

import codecs
import csv
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import IO

from covey.model.ids import readable_id
from covey.model.result import Result
from covey.model.text import escape_surrogates

_FIRST = ("id", "task", "verdict")
_FIGURES = ("seconds", "cpu_seconds", "peak_memory")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


def write_table(
    results: Callable[[], Iterable[Result]], last: Mapping[str, Callable[[Result], object]], file: IO[bytes]
) -> None:
    """Writes a table that ends with the columns `last`. It goes through the results twice, first to find the others."""
    values: dict[str, None] = {}
    metrics: dict[str, None] = {}
    for result in results():
        values |= dict.fromkeys([*result.axes, *result.fields])
        metrics |= dict.fromkeys(result.metrics)
    columns = sorted(values, key=lambda name: name.partition(".")[0])  # an axis, and then its fields
    own = {*_FIRST, *_FIGURES, *last}
    heads = [f"axis.{name}" if name in own else name for name in columns]
    heads += [f"metric.{name}" if name in own or name in heads else name for name in metrics]
    writer = csv.writer(codecs.getwriter("utf-8")(file))
    writer.writerow(map(_as_text, [*_FIRST, *heads, *_FIGURES, *last]))
    for result in results():
        texts = result.axes | result.fields
        measured = result.metrics
        times = [round(result.seconds, 6), round(result.cpu_seconds, 6)] if result.attempts else ["", ""]
        writer.writerow(
            [
                *map(_as_text, [readable_id(result.id), result.task, result.verdict]),
                *(_as_text(texts.get(name, "")) for name in columns),
                *(_number(measured.get(name, math.nan)) for name in metrics),
                *times,
                result.peak_memory,
                *(_as_text(str(cell(result))) for cell in last.values()),
            ]
        )


def _as_text(text: str) -> str:
    """Puts an apostrophe before what a spreadsheet would take for a formula."""
    is_formula = _FORMULA.match(text) and not _NUMBER.fullmatch(text)
    return escape_surrogates(f"'{text}" if is_formula else text)


def _number(value: float) -> str:
    return "" if math.isnan(value) else repr(value).removesuffix(".0")
