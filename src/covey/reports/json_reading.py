"""Reads the files that --json wrote, for comparing, merging and balancing shards."""

import codecs
import math
import os
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from msgspec import DecodeError, Struct, json

from covey.model.errors import InputError
from covey.model.ids import split_id
from covey.model.request import SHARD_IN_SCOPE
from covey.model.result import measurements
from covey.model.text import size
from covey.model.verdict import Verdict

MAX_LINE_LENGTH = 128 << 20
MISSING_TASK = "(missing)"
"""The id of the cancelled task that stands for what a merged run lacks. No task of a suite can have it."""


def is_empty_file(source: object) -> bool:
    """Says whether a baseline is an empty file, which stands for there being none yet."""
    return isinstance(source, str) and os.path.isfile(source) and not os.path.getsize(source)


class JsonRow(Struct, gc=False):
    """One line of a --json file, for a task or a case. An empty shard's only line has the kind `run`, and no id."""

    id: str = ""
    verdict: Verdict = Verdict.CANCELLED
    reason: str = ""
    seconds: float | None = None
    cached: bool = False
    kind: str = ""
    selection: str | None = None
    run_tasks: int | None = None
    failure: str | None = None
    """The kinds of its failure; None if it was recorded without them."""
    signal: str | None = None
    attempts: int | None = None
    own_verdict: Verdict | None = None
    """For a parent, its verdict without its children, which have rows of their own."""
    shard_basis: str = ""
    listing: str = ""
    commit: str | None = None
    worker: str | None = None
    continued: bool = False
    cpu_seconds: float = 0.0
    peak_memory: int | None = None
    metrics: dict[str, float | None] | None = None

    def measurements(self) -> dict[str, float]:
        """Returns what `measurements_of` does for a result. JSON has null for a metric that is not finite."""
        if self.attempts == 0 or self.seconds is None:
            return {}
        own = {name: math.nan if value is None else value for name, value in (self.metrics or {}).items()}
        return measurements(self.seconds, self.cpu_seconds, self.peak_memory, own, self.continued)

    @property
    def is_task(self) -> bool:
        return bool(self.id) and split_id(self.id)[1] is None


Row = TypeVar("Row", bound=JsonRow)


def read_rows(path: str | bytes, label: str, kind: type[Row]) -> Iterator[Row]:
    """Yields the file's rows. Raises InputError."""
    decode = json.Decoder(kind).decode
    number = 0
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), b""), 1):
                if len(line) > MAX_LINE_LENGTH:
                    limit = f"it has more than {size(MAX_LINE_LENGTH)}, which is the limit"
                    raise InputError(f"{label}:{number}: not a line that --json wrote: {limit}")
                if line := line.removeprefix(codecs.BOM_UTF8).strip():
                    row = decode(line)
                    if row.kind != "run" and not (row.id and b'"verdict"' in line):
                        raise DecodeError("it needs an `id` and a `verdict`")
                    yield row
    except OSError as error:
        raise InputError(f"cannot read {label}: {error.strerror}; give a file that --json wrote") from None
    except (DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{label}:{number}: not a line that --json wrote, in UTF-8: {error}") from None


class ShardTally:
    """Counts the rows of one run, or of several shards, to tell whether together they are a whole run."""

    def __init__(self) -> None:
        self._found = Counter[str | None]()  # the tasks of each selection
        self._declared: dict[str | None, int | None] = {}
        self._bases: set[str] = set()
        self._listings: dict[str, set[str]] = {}  # by a task's id
        self._unlisted: set[str] = set()  # the tasks that a shard has skipped, and so has no listing of

    def add(self, row: JsonRow) -> None:
        if row.kind != "run" and not row.is_task:
            return
        self._found[row.selection] += row.kind != "run"
        self._declared[row.selection] = row.run_tasks
        if row.shard_basis:
            self._bases.add(row.shard_basis)
            if row.listing:
                self._listings.setdefault(row.id, set()).add(row.listing)
            elif row.verdict is Verdict.SKIP:
                self._unlisted.add(row.id)

    @property
    def selections(self) -> list[str | None]:
        return list(self._found)

    def check_no_run_twice(self, label: str) -> None:
        if any(whole and self._found[selection] > whole for selection, whole in self._declared.items()):
            raise InputError(f"{label} holds more than one run of the same tasks; join only different shards")

    def whole_selection(self) -> tuple[str, int] | None:
        """Returns the selection that all rows are shards of, with the number of shards, if there is one."""
        shards = [SHARD_IN_SCOPE.search(selection or "") for selection in self._found]
        wholes = {shard and (SHARD_IN_SCOPE.sub("", shard.string).strip(), int(shard[2])) for shard in shards}
        return wholes.pop() if len(wholes) == 1 else None

    def missing_shards(self) -> list[int]:
        whole = self.whole_selection()
        present = {int(shard[1]) for selection in self._found if (shard := SHARD_IN_SCOPE.search(selection or ""))}
        return [number for number in range(1, min(whole[1], 100_000) + 1) if number not in present] if whole else []

    def gaps(self) -> Iterator[str]:
        """Yields each reason, other than a missing shard, why tasks may be missing. Each completes "the run ..."."""
        for selection, whole in self._declared.items():
            if whole and self._found[selection] < whole:
                shard = SHARD_IN_SCOPE.search(selection or "")
                where = f" in shard {shard[1]}" if shard and len(self._found) > 1 else ""
                yield f"has only {self._found[selection]:,} of its {whole:,} tasks{where}"
        if len(self._bases) > 1 and self.whole_selection():
            yield "has shards that were made from different tasks or --timings, and so may lack tasks"
        for id, listings in self._listings.items():
            if (len(listings) > 1 or id in self._unlisted) and self.whole_selection():
                yield f"has shards that have found different tests in {id}, and so may lack tests"
