"""The table of `covey check`: a column for each host, or for several that are alike."""

from collections import Counter
from collections.abc import Iterator

from covey.model.errors import listing
from covey.model.inspection import Inspection
from covey.model.units import count, size
from covey.reports.table import table
from covey.reports.text import GREEN, RED, Palette, printable, shortened

_COLUMNS, _WIDEST = 3, 34
_FREE = "scratch free"
_MAY_DIFFER = ("slots", "memory", "gpus", _FREE, "files", "labels")


def host_lines(coordinator: Inspection | None, workers: list[Inspection], paint: Palette) -> Iterator[str]:
    groups: dict[object, list[Inspection]] = {"": [coordinator]} if coordinator else {}
    for worker in filter(lambda worker: worker.covey, workers):
        groups.setdefault(tuple({**_facts(worker), _FREE: ""}.items()), []).append(worker)
    heads = [_head(group, group[0] is coordinator) for group in groups.values()]
    columns = [_facts(min(group, key=lambda host: host.scratch_free)) for group in groups.values()]
    rows = [_row(name, columns, [*groups.values()]) for name in {name: None for facts in columns for name in facts}]
    for first in range(0, len(columns), _COLUMNS):
        block = slice(first + 1, first + 1 + _COLUMNS)
        yield from table(["", *["", *heads][block]], [[row[0], *row[block]] for row in rows], 1 + _COLUMNS, paint)
        yield ""
    if any(row[0].startswith("*") for row in rows):
        yield "* differs between hosts"
    for worker in workers:
        missing = [tool for tool, version in worker.tools.items() if version is None]
        for problem in filter(None, (worker.problem, missing and f"lacks {listing(missing)}")):
            yield paint(printable(f"{worker.name} {problem}"), RED)
    ready = [worker for worker in workers if worker.ok]
    slots = count(sum(worker.slots for worker in ready), "slot")
    yield paint(
        f"{len(ready):,} of {count(len(workers), 'worker')} ready, with {slots}", GREEN if ready == workers else RED
    )


def _head(group: list[Inspection], is_coordinator: bool) -> str:
    return f"{group[0].name} (coordinator)" if is_coordinator else listing([host.name for host in group], 2)


def _facts(host: Inspection) -> dict[str, str]:
    labels = [f"{name}={','.join(v)}" for name, v in host.labels.items() if name not in ("os", "arch", "host")]
    return {
        "covey": host.covey,
        "python": host.python,
        "platform": host.platform,
        "slots": str(host.slots),
        "memory": size(host.memory),
        "gpus": str(host.gpus),
        _FREE: size(host.scratch_free),
        "files": "in place" if host.sees_suite else "shipped",
        "labels": " ".join(labels) or "-",
        **{f"tool {tool}": "MISSING" if version is None else version for tool, version in host.tools.items()},
        **{f"check {name}": f"FAILED: {cause}" if cause else "ok" for name, cause in host.checks.items()},
    }


def _row(name: str, columns: list[dict[str, str]], groups: list[list[Inspection]]) -> list[str]:
    """What is not as on most hosts gets a star."""
    values = Counter(facts[name] for facts, group in zip(columns, groups, strict=True) if name in facts for _ in group)
    differs, usual = len(values) > 1 and name not in _MAY_DIFFER, values.most_common(1)[0][0]
    cells = [
        ("* " if differs and facts.get(name, usual) != usual else "")
        + shortened(facts.get(name, "-"), _WIDEST * (1 + (len(columns) < 3)))
        for facts in columns
    ]
    return [f"{'*' if differs else ' '} {name}", *cells]
