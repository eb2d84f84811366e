"""The table of `covey check`: a column for each host, or for several that are alike."""

from collections import Counter
from collections.abc import Iterator

from covey.model.text import count, join_truncated, size
from covey.model.worker import UNKNOWN_SPACE, Inspection
from covey.reports.table import table
from covey.reports.text import GREEN, RED, Palette, printable, shortened

_MAX_COLUMNS = 3
_MAX_CELL_WIDTH = 34
_FREE_SPACE = "scratch free"
_FREE_SPACE_TOLERANCE = 0.1
_MAY_DIFFER = ("slots", "memory", "gpus", _FREE_SPACE, "files", "labels")


def host_lines(coordinator: Inspection | None, workers: list[Inspection], paint: Palette) -> Iterator[str]:
    groups = ([[coordinator]] if coordinator else []) + _grouped([worker for worker in workers if worker.covey])
    heads = [_head(group, group[0] is coordinator) for group in groups]
    columns = [{**_facts(group[0]), _FREE_SPACE: _free_space(group)} for group in groups]
    rows = [_row(name, columns, groups) for name in {name: None for facts in columns for name in facts}]
    for first in range(0, len(columns), _MAX_COLUMNS):
        block = slice(first, first + _MAX_COLUMNS)
        cells = [[label, *values[block]] for label, *values in rows]
        yield from table(["", *heads[block]], cells, 1 + _MAX_COLUMNS, paint)
        yield ""
    if any(row[0].startswith("*") for row in rows):
        yield "* differs between hosts"
    for worker in workers:
        yield from (paint(printable(f"{worker.name} {problem}"), RED) for problem in _problems(worker))
    ready = [worker for worker in workers if worker.ok]
    slots = count(sum(worker.slots for worker in ready), "slot")
    colour = GREEN if ready == workers else RED
    yield paint(f"{len(ready):,} of {count(len(workers), 'worker')} ready, with {slots}", colour)


def _problems(worker: Inspection) -> Iterator[str]:
    if worker.problem:
        yield worker.problem
    if missing := [tool for tool, version in worker.tools.items() if version is None]:
        yield f"lacks {join_truncated(missing)}"
    if worker.is_full:
        yield f"has no room for scratch folders ({size(worker.scratch_free)} free)"


def _grouped(workers: list[Inspection]) -> list[list[Inspection]]:
    """Groups the hosts that share a column: all their facts are equal, and their free space nearly so."""
    alike: dict[object, list[list[Inspection]]] = {}
    for worker in sorted(workers, key=lambda worker: worker.scratch_free):
        groups = alike.setdefault((worker.is_full, *_facts(worker).items()), [])
        tolerance = abs(worker.scratch_free) * _FREE_SPACE_TOLERANCE
        if groups and worker.scratch_free - groups[-1][0].scratch_free <= tolerance:
            groups[-1].append(worker)
        else:
            groups.append([worker])
    order = {worker.name: index for index, worker in enumerate(workers)}
    columns = [sorted(group, key=lambda worker: order[worker.name]) for groups in alike.values() for group in groups]
    return sorted(columns, key=lambda group: order[group[0].name])


def _free_space(group: list[Inspection]) -> str:
    amounts = sorted(host.scratch_free for host in group)
    if amounts[0] == UNKNOWN_SPACE:
        return "unknown"
    return " to ".join(dict.fromkeys([size(amounts[0]), size(amounts[-1])]))


def _head(group: list[Inspection], is_coordinator: bool) -> str:
    return f"{group[0].name} (coordinator)" if is_coordinator else join_truncated([host.name for host in group], 2)


def _facts(host: Inspection) -> dict[str, str]:
    labels = [f"{name}={','.join(v)}" for name, v in host.labels.items() if name not in ("os", "arch", "host")]
    return {
        "covey": host.covey,
        "python": host.python,
        "platform": host.platform,
        "slots": str(host.slots),
        "memory": size(host.memory),
        "gpus": str(host.gpus),
        _FREE_SPACE: "",
        "files": "in place" if host.sees_suite else "shipped",
        "labels": " ".join(labels) or "-",
        **{f"tool {tool}": "MISSING" if version is None else version for tool, version in host.tools.items()},
        **{f"check {name}": f"FAILED: {cause}" if cause else "ok" for name, cause in host.checks.items()},
    }


def _row(name: str, columns: list[dict[str, str]], groups: list[list[Inspection]]) -> list[str]:
    """Returns the row of one fact. A value that is not as on most hosts gets a star."""
    values = Counter(facts[name] for facts, group in zip(columns, groups, strict=True) if name in facts for _ in group)
    differs = len(values) > 1 and name not in _MAY_DIFFER
    usual = values.most_common(1)[0][0]
    max_width = _MAX_CELL_WIDTH if len(columns) >= _MAX_COLUMNS else 2 * _MAX_CELL_WIDTH
    row = [f"{'*' if differs else ' '} {name}"]
    for facts in columns:
        star = "* " if differs and facts.get(name, usual) != usual else ""
        row.append(star + shortened(facts.get(name, "-"), max_width))
    return row
