"""A run's failures as annotations of a job in GitHub Actions."""

import itertools
import os
import re
from collections.abc import Iterator

from covey.model.ids import readable_id
from covey.model.result import Result
from covey.model.text import count, percent_encode
from covey.reports.detail import DetailLimits, detail, one_line
from covey.reports.diff import Diff
from covey.reports.new_failures import failures
from covey.reports.text import PLAIN, printable, shortened
from covey.store.run import Run

_MAX_PER_LEVEL = 10  # GitHub drops a step's further ones
_MAX_MESSAGE = 4000
_LIMITS = DetailLimits(diff=15, output=12, cases=5, case_output=4, line=200, members=1)
_IN_PROPERTY = re.compile("[%:,\r\n]")
_IN_MESSAGE = re.compile("[%\r\n]")
_PLACE = re.compile(r'(?<![\w./+-])([\w./+-]+\.\w+)(?::|", line )([0-9]{1,9})\b')


def annotations(run: Run, gate: Diff | None) -> Iterator[str]:
    """Yields the workflow commands: an error for each failure, or only a warning if the baseline had it too."""
    for level, are_new in (("error", True), ("warning", False)):
        results = failures(run, gate, are_new)
        first = list(itertools.islice(results, _MAX_PER_LEVEL))
        more = sum(1 for _ in results)
        yield from (_of_result(level, result) for result in first[: _MAX_PER_LEVEL - bool(more)])
        if more:
            yield _command(level, {"title": "covey"}, f"{count(more + 1, 'more failure')}; see the log")


def _of_result(level: str, result: Result) -> str:
    message = "\n".join([one_line(result.reason), *detail(result, _LIMITS, PLAIN, reproduce=False)])
    title = shortened(printable(f"{result.verdict}: {readable_id(result.id)}"), 200)
    return _command(level, {**_place(message, result.test), "title": title}, shortened(message, _MAX_MESSAGE))


def _place(message: str, test: str | None) -> dict[str, str]:
    """Returns the first file of the repository that the failure names, with its line."""
    workspace = os.path.realpath(os.environ.get("GITHUB_WORKSPACE") or ".")
    for path, line in [*_PLACE.findall(message), ((test or "").partition("::")[0], "1")]:
        if "\0" not in path and os.path.isfile(path):
            relative = os.path.relpath(os.path.realpath(path), workspace)
            if not relative.startswith((".", "venv/")):
                return {"file": printable(relative), "line": line}
    return {}


def _command(name: str, properties: dict[str, str], message: str) -> str:
    pairs = ",".join(f"{key}={_IN_PROPERTY.sub(percent_encode, value)}" for key, value in properties.items())
    return f"::{name} {pairs}::{_IN_MESSAGE.sub(percent_encode, message)}"
