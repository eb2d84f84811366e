"""A suite of one task, made from `-a AXIS=VALUES ... -- COMMAND`."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence

from covey.model.errors import InputError
from covey.model.ids import is_pattern, unescape
from covey.model.request import SuiteSource
from covey.model.text import escape_surrogates
from covey.suite.axes import Axes
from covey.suite.axis_values import range_values, too_many_values
from covey.suite.files import MAX_TASKS, read_lines
from covey.suite.place import Place
from covey.suite.suite import Suite, make_suite
from covey.suite.template import NAME
from covey.system.walk import describe_error, glob

TASK_NAME = "cmd"

_ESCAPE = re.compile(r"\\([\\,*?@.])")
_ITEM = re.compile(r"((?:\\[\\,*?@.]|[^,])*)(,?)", re.DOTALL)
_RANGE = re.compile(r"(-?[0-9]{1,30})\.\.(-?[0-9]{1,30})")
_NUMBER = r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?(?:[eE][+-]?[0-9]{1,3})?"
_STEPS = re.compile(rf"({_NUMBER})\.\.({_NUMBER})\.\.({_NUMBER})")
_LIKE_A_RANGE = re.compile(rf"({_NUMBER})\.\.\.?({_NUMBER})")


class _ArgumentPlace(Place):
    """A place that messages name by its option on the command line."""

    hint_for_empty_axis = "correct it, or put \\ before a *, ? or @ that is part of a value"

    def __str__(self) -> str:
        if "tests" in self.path[2:3]:
            return f"--tests {self.path[1]}"
        return f"-a {self.path[1]}" if self.path[:1] == ("axes",) and self.path[1:] else "the command"


def ad_hoc_suite(axes: Sequence[str], command: Sequence[str], sort: bool, inputs: Sequence[str]) -> Suite:
    """Returns the suite. `sort` gives values from standard input an order that does not vary between hosts."""
    place = _ArgumentPlace()
    definitions = {}
    for argument in axes:
        name, equals, values = argument.partition("=")
        if not equals or not values:
            raise InputError(f"-a {argument}: write AXIS=VALUES, such as n=1..10, cc=gcc,clang or f=@list.txt")
        if name in definitions:
            raise InputError(f"-a {name} is given twice; join its values with commas")
        definitions[name] = _axis(name, values, place / "axes", sort)
    for pattern in inputs:
        if "{" not in pattern and not os.path.lexists(pattern):
            _check_input(pattern)
    task = {"run": command[0] if len(command) == 1 else list(command), "over": list(definitions)}
    if inputs:
        task["inputs"] = list(inputs)
    document = json.dumps({"axes": definitions, "tasks": {TASK_NAME: task}})
    label = escape_surrogates(shlex.join([*(word for axis in sorted(axes) for word in ("-a", axis)), "--"]))
    return from_source(SuiteSource("command", os.getcwdb(), document.encode(), label))


def doubts_about(axes: Sequence[str]) -> Iterator[str]:
    """Yields a warning for each item of an -a that looks like a range, but is one text."""
    for argument in axes:
        name, _, values = argument.partition("=")
        for item in values.split(","):
            if (ends := _LIKE_A_RANGE.fullmatch(item)) and not _RANGE.fullmatch(item):
                advice = f"for a range give its step, as in {ends[1]}..{ends[2]}..STEP, or else put \\ before a dot"
                yield f"-a {name}={item} is a single value, the text {item!r}; {advice}"


def tests_suite(tests: Sequence[str], args: Sequence[str], inputs: Sequence[str]) -> Suite:
    """Returns the suite of `--tests KIND=PATH ... -- ARGS`, which has a task for each kind."""
    paths: dict[str, list[str]] = {}
    for argument in tests:
        kind, equals, path = argument.partition("=")
        if not (kind and (path or not equals)):
            raise InputError(f"--tests {argument}: write KIND=PATH, such as ctest=build or pytest=tests")
        paths.setdefault(kind, []).append(_as_text(os.path.expanduser(path or ".")))
    if args and len(paths) > 1:
        raise InputError("the words after -- are for one runner; for several, write a suite with `args` for each")
    shipped = {"inputs": list(inputs)} if inputs else {}
    tasks = {kind: {"tests": {kind: own, "args": [*map(_as_text, args)]}, **shipped} for kind, own in paths.items()}
    words = [word for argument in tests for word in ("--tests", argument)]
    label = escape_surrogates(shlex.join([*words, *(["--", *args] if args else [])]))
    return from_source(SuiteSource("command", os.getcwdb(), json.dumps({"tasks": tasks}).encode(), label))


def _as_text(word: str) -> str:
    """Returns a word in which nothing reads as a placeholder."""
    return re.sub(rf"(?<!\$)\{{{NAME}(?:\.{NAME})*\}}", r"{\g<0>}", word)


def _check_input(pattern: str) -> None:
    try:
        matches = glob(os.fsencode(pattern))
    except OSError as error:
        raise InputError(f"--input {pattern}: cannot read {describe_error(error, b'.')}; narrow the glob") from None
    if not matches.paths:
        raise InputError(f"--input {pattern} matches no file; give one path or glob to each --input")


def from_source(source: SuiteSource) -> Suite:
    """Returns the ad hoc suite that a run has stored."""
    return make_suite(os.fsdecode(source.path), json.loads(source.document), _ArgumentPlace(), source)


def _axis(name: str, values: str, place: Place, sort: bool) -> object:
    """Returns what a suite file would have for the values of one -a, which are items joined by commas."""
    items = []
    at = 0
    while match := _ITEM.match(values, at):
        items.append(match[1])
        if not match[2]:
            break
        at = match.end()
    if len(items) == 1:
        return _item_axis(items[0], place / name, sort)
    # Ranges are counted before any is spelled out.
    ranges = [_RANGE.fullmatch(item) for item in items]
    total = sum(max(0, int(ends[2]) - int(ends[1]) + 1) for ends in ranges if ends)
    others = {}
    for index, item in enumerate(items):
        if not ranges[index] and total <= MAX_TASKS:
            others[index] = _spelled_out(name, item, place, sort)
            total += len(others[index])
    if total > MAX_TASKS:
        raise too_many_values(place / name)
    joined: list[str] = []
    for index, item in enumerate(items):
        joined += others[index] if index in others else _spelled_out(name, item, place, sort)
    return joined


def _spelled_out(name: str, item: str, place: Place, sort: bool) -> list[str]:
    axis = _item_axis(item, place / name, sort)
    if isinstance(axis, list):
        return axis
    return [*map(unescape, Axes({name: axis}, place, ".").listing(name, {}))]


def _item_axis(item: str, place: Place, sort: bool) -> object:
    """Returns what a suite file would have for one item: a value, a range, a glob or @FILE."""
    if item == "@-":
        lines = [line for line in read_lines(sys.stdin.buffer, place.error) if line]
        return sorted(lines) if sort else lines
    if item.startswith("@"):
        return {"lines": _ESCAPE.sub(r"\1", item[1:])}
    if ends := _RANGE.fullmatch(item):
        first = int(ends[1])
        last = int(ends[2])
        if re.match("0[0-9]", ends[1]):  # 001..100 keeps its width
            return [value.zfill(len(ends[1])) for value in range_values(first, last, place)]
        return {"range": [first, last]}
    if steps := _STEPS.fullmatch(item):
        return {"range": [int(each) if each.lstrip("-").isdecimal() else float(each) for each in steps.groups()]}
    if is_pattern(_ESCAPE.sub("", item)):
        return {"glob": _ESCAPE.sub(lambda match: f"[{match[1]}]", item)}
    return [_ESCAPE.sub(r"\1", item)]
