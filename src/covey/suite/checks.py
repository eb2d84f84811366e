"""What a suite asks of each worker: its [checks], and the tools that its tasks name."""

import contextlib
from collections.abc import Iterable, Mapping

from covey.model.errors import InputError
from covey.model.matrix import points
from covey.model.task import Task
from covey.suite.axes import Axes, Narrowing
from covey.suite.build import build_task, late_names
from covey.suite.fields import merged, parse_fields
from covey.suite.place import Place
from covey.suite.template import PlaceholderScope, Template, axes_in

TIMEOUT = 30.0
MAX_VALUES = 1000
_KEYS = ("run", "env", "cwd", "timeout", "inputs", "labels", "pipefail")
_NAMES = PlaceholderScope((), ("root", "scratch"))


def parse_checks(table: object, place: Place, axes: Axes) -> list[Task]:
    """Each is a task with the check's name for its id."""
    checks = []
    for name, given in place.table(table).items():
        at = place / name
        if not isinstance(given, Mapping):
            fields = {"run": _NAMES.runnable(given, at)}
        elif "run" not in (fields := parse_fields(at.table(given, _KEYS), at, _NAMES)):
            raise at.error('the check has no command; add run = "..."')
        fields = merged({"timeout": TIMEOUT, "output": "merged"}, fields)
        checks.append(build_task(name, fields, late_names(fields), [], axes, {}, at))
    return checks


def values_of(templates: Iterable[Template], axes: Axes, narrowing: Narrowing) -> list[bytes]:
    """The first word that each gives, for the selected values of its axes."""
    found: dict[bytes, None] = {}
    for template in templates:
        for point in points(axes.space(axes.closure(axes_in(template)), narrowing)):
            with contextlib.suppress(InputError):  # a rule spares the values that lack the field
                found |= dict.fromkeys(filter(None, template.words(axes.lookup(point))[:1]))
            if len(found) >= MAX_VALUES:
                return list(found)
    return list(found)
