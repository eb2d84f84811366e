"""Checks the fields of a task, a rule or the defaults."""

import re
import signal
from collections.abc import Callable, Mapping
from typing import Any

from covey.model.device import NO_DEVICE
from covey.model.errors import suggest
from covey.model.task import ALL_CPUS, CaseSource
from covey.model.text import to_bytes
from covey.model.verdict import Verdict
from covey.model.worker import is_label_name, parse_labels
from covey.suite import scalars
from covey.suite.files import Number
from covey.suite.place import Place
from covey.suite.template import PlaceholderScope, Template

Fields = dict[str, Any]
"""What the parsers below made of the fields that were given."""

PerValue = tuple[Template, Callable[[str], int]]

OF_STATUS = ("pass", "skip", "xfail", "fail", "error")
OF_CASES = ("pass", "flaky", "xfail", "skip", "xpass", "new", "near", "fail", "timeout", "error")
_RESULTS_KEYS = {
    "tap": ("format", "file", "exit", "verdicts"),
    "junit": ("format", "file", "exit", "verdicts"),
    "lines": ("format", "file", "exit", "pattern", "ignore", "verdicts"),
}
_RESULTS_WORDS = {"tap": ("xpass",), "junit": ("failure", "error", "skipped")}
"""What `verdicts` may rename. Lines have words of their own."""


def parse_fields(table: Mapping[str, Any], place: Place, names: PlaceholderScope) -> Fields:
    return {key: PARSERS[key](value, place / key, names) for key, value in table.items() if key in PARSERS}


def merged(base: Fields, overrides: Fields) -> Fields:
    """Variables are merged by name; every other field is replaced whole."""
    return {**base, **overrides, "env": {**base.get("env", {}), **overrides.get("env", {})}}


def _env(value: object, place: Place, names: PlaceholderScope) -> dict[bytes, Template]:
    table = place.table(value)
    for name in table:
        if not scalars.string(name, place) or "=" in name:
            raise place.error(f"{name!r} cannot name a variable")
    return {to_bytes(name): names.template(text, place / name) for name, text in table.items()}


def _timeout(value: object, place: Place, _names: PlaceholderScope) -> float | None:
    return None if value is False else scalars.seconds(value, place)


def _exit(value: object, place: Place, _names: PlaceholderScope) -> dict[int, Verdict] | str:
    if value == "any":
        return "any"
    if isinstance(value, str) or not (value or value == 0):
        raise place.wrong(value, 'statuses such as [0, 1], a table such as { 0 = "pass", 77 = "skip" }, or "any"')
    if not isinstance(value, Mapping):
        return {scalars.integer(status, at, 0, 255): Verdict.PASS for status, at in place.each(value)}
    verdicts = {}
    for key, word in value.items():
        status = scalars.integer(int(key) if re.fullmatch("[0-9]{1,9}", str(key)) else key, place / str(key), 0, 255)
        verdicts[status] = Verdict(scalars.choice(word, place / str(key), OF_STATUS))
    return verdicts


def _expect(value: object, place: Place, names: PlaceholderScope) -> list[tuple[Template, bool]]:
    entries = []
    for entry, at in place.each([] if value is False else value):
        if isinstance(entry, Mapping):
            entries.append((names.path(at.table(entry, ["xfail"]).get("xfail", ""), at / "xfail"), True))
        else:
            entries.append((names.path(entry, at), False))
    if not entries and value is not False:
        raise place.error("name a file, or write false to leave the output unjudged")
    return entries


def _scrub(value: object, place: Place, _names: PlaceholderScope) -> list[tuple[str, str]]:
    pairs = []
    for pair, at in place.each(value):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise place.error("expected a list of pairs, such as [['0x[0-9a-f]+', 'ADDRESS']]")
        pattern = scalars.regex(pair[0], at)
        replacement = scalars.text(pair[1], at)
        try:
            pattern.sub(replacement, "")
        except (re.error, IndexError) as error:
            raise at.error(f"not a valid replacement: {error}") from None
        pairs.append((pattern.pattern, replacement))
    return pairs


def _results(value: object, place: Place, names: PlaceholderScope) -> tuple[CaseSource, Template | None] | None:
    if value is False:
        return None
    if not isinstance(value, Mapping) or "format" not in place.table(value, _RESULTS_KEYS["lines"]):
        raise place.error('expected a table with a format, such as { format = "tap" }')
    source = CaseSource(scalars.choice(value["format"], place / "format", _RESULTS_KEYS))
    table = place.table(value, _RESULTS_KEYS[source.format])
    words = _RESULTS_WORDS.get(source.format)
    if "exit" in table:
        source.exit = [_status_of_failed_case(*item) for item in (place / "exit").each(table["exit"])]
    source.verdicts = {
        str(word): Verdict(scalars.choice(verdict, place / "verdicts" / word, OF_CASES))
        for word, verdict in (place / "verdicts").table(table.get("verdicts", {}), words).items()
    }
    if source.format == "lines":
        pattern = scalars.regex(table.get("pattern", ""), place / "pattern")
        if not {"name", "verdict"} <= pattern.groupindex.keys():
            raise (place / "pattern").error("it needs the groups (?P<name>...) and (?P<verdict>...)")
        source.pattern = pattern.pattern
        source.verdicts = source.verdicts or {word: Verdict(word) for word in OF_CASES}
        if "ignore" in table:
            source.ignore = scalars.regex(table["ignore"], place / "ignore").pattern
    return source, names.path(table["file"], place / "file") if "file" in table else None


def _status_of_failed_case(value: object, place: Place) -> int:
    status = scalars.integer(value, place, 1, 255)
    if 126 <= status < 128 + signal.NSIG:
        raise place.error(f"a shell exits with {status} for a crash or a missing command, so no case can excuse it")
    return status


def _reason(value: object, place: Place, names: PlaceholderScope) -> Template | None:
    """None takes back an earlier mark."""
    if value is False:
        return None
    if value is True:
        return Template([b"marked in the suite"], [])
    if not scalars.string(value, place, "a reason").strip():
        raise place.error("give a reason, or false to take the mark back")
    return names.early().template(value, place)


def _metrics(value: object, place: Place, _names: PlaceholderScope) -> dict[str, str]:
    patterns = {}
    for name, given in place.table({} if value is False else value).items():
        if len(scalars.string(name, place).split()) != 1:
            raise place.error(f"{name!r} cannot name a metric, which is one word")
        if given is not True and scalars.regex(given, place / name).groups != 1:
            raise (place / name).error("it needs exactly one group, as in 'loss=(\\S+)'; write other groups as (?:...)")
        patterns[name] = "" if given is True else given
    return patterns


def _cpus(value: object, place: Place, _names: PlaceholderScope) -> int:
    return ALL_CPUS if value == "all" else scalars.integer(value, place, 1, 1 << 20)


def _per_value(
    parse: Callable[[Any, Place, PlaceholderScope], int],
) -> Callable[[Any, Place, PlaceholderScope], int | PerValue]:
    """For an amount that may come from an axis, as in cpus = "{threads}"."""

    def parse_or_defer(value: object, place: Place, names: PlaceholderScope) -> int | PerValue:
        if isinstance(value, str) and (template := names.early().template(value, place)).refs:
            return template, lambda text: parse(Number(text), place, names)
        return parse(value, place, names)

    return parse_or_defer


def _labels(value: object, place: Place, names: PlaceholderScope) -> list[tuple[str, list[Template]]]:
    """A table, or the words that --only takes."""
    if not isinstance(value, Mapping):
        words = [scalars.string(*item, "a table such as { os = 'linux' }") for item in place.each(value)]
        value = parse_labels(words, f"{place}:")
    labels = []
    for name, values in place.table(value).items():
        if not is_label_name(name):
            raise place.error(f"{name!r} cannot name a label, which is made of letters, digits and _ . -")
        if not (templates := [names.early().template(*item) for item in (place / name).each(values)]):
            raise (place / name).error("no worker can match an empty list; give a value")
        labels.append((name, templates))
    return sorted(labels, key=lambda label: label[0])


def _services(value: object, place: Place, names: PlaceholderScope) -> list[str]:
    for name, at in place.each(value):
        if scalars.string(name, at, "a service's name") not in names.services:
            raise at.error(f"there is no service {name!r}; {suggest(name, names.services)}")
    return [name for name, _ in place.each(value)]


def _gang(value: object, place: Place, names: PlaceholderScope) -> dict[str, Any] | None:
    from covey.suite.gangs import parse_gang

    return None if value is False else parse_gang(value, place, names)


def _paths(value: object, place: Place, names: PlaceholderScope) -> list[Template]:
    return [names.early().path(*item) for item in place.each(value)]


PARSERS: dict[str, Callable[[Any, Place, PlaceholderScope], object]] = {
    "run": lambda value, place, names: names.runnable(value, place),
    "env": _env,
    "cwd": lambda value, place, names: names.path(value, place),
    "stdin": lambda value, place, names: [names.path(*item) for item in place.each(value)],
    "pipefail": lambda value, place, _: scalars.boolean(value, place),
    "timeout": _timeout,
    "grace": lambda value, place, _: scalars.seconds(value, place, zero=True),
    "exit": _exit,
    "expect": _expect,
    "output": lambda value, place, _: scalars.choice(value, place, ("stdout", "merged")),
    "exact": lambda value, place, _: scalars.boolean(value, place),
    "scrub": _scrub,
    "loose": lambda value, place, _: [scalars.regex(*item).pattern for item in place.each(value)],
    "results": _results,
    "skip": _reason,
    "xfail": _reason,
    "retries": lambda value, place, _: scalars.integer(value, place, 0, 1000),
    "inputs": _paths,
    "tools": _paths,
    "cache": lambda value, place, _: scalars.boolean(value, place),
    "metrics": _metrics,
    "cpus": _per_value(_cpus),
    "memory": _per_value(lambda value, place, _: scalars.size(value, place)),
    "gpus": _per_value(lambda value, place, _: scalars.integer(value, place, 0, 1 << 20)),
    "device": lambda value, place, names: names.early().template(NO_DEVICE if value is False else value, place),
    "where": lambda value, place, _: scalars.choice(value, place, (NO_DEVICE, "device")),
    "services": _services,
    "gang": _gang,
    "labels": _labels,
    "rerun": lambda value, place, _: scalars.boolean(value, place),
}
