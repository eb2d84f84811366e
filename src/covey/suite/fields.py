"""The fields of a task, a rule or the defaults: their parsers, and then their declarations in `Fields`."""

import re
import signal
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgspec import Struct

from covey.judge.formats import FORMATS
from covey.model.device import NO_DEVICE
from covey.model.errors import suggest
from covey.model.task import ALL_CPUS, CaseSource
from covey.model.text import to_bytes, to_text
from covey.model.verdict import Verdict
from covey.model.worker import is_label_name, parse_labels
from covey.suite import scalars
from covey.suite.files import SpelledNumber
from covey.suite.place import Place
from covey.suite.template import CommandTemplate, Lookup, PlaceholderScope, Template

if TYPE_CHECKING:
    from covey.suite.gangs import GangTemplate

T = TypeVar("T")
Parser = Callable[[Any, Place, PlaceholderScope], T]

RESULTS_KEYS = ("format", "file", "exit", "pattern", "ignore", "verdicts")
TESTS_KEYS = ("program", "args", "batch")


class ExpectedFileTemplate(Struct):
    """One entry of `expect`."""

    path: Template
    known_wrong: bool


class ResultsTemplate(Struct):
    """The field `results`, whose file may have placeholders."""

    source: CaseSource
    file: Template | None


DECLARED = "declared"


class TestsTemplate(Struct):
    """The field `tests`."""

    kind: str
    paths: list[Template]
    program: list[Template]
    args: list[Template]
    batch: bool
    builds: bool
    is_resident: bool
    is_cacheable: bool
    has_build_tree: bool
    config_files: list[str]


class AmountTemplate(Struct):
    """An amount that comes from an axis, as in cpus = "{threads}", and so is parsed anew for each task."""

    template: Template
    parse: Callable[[str], int]

    def fill(self, lookup: Lookup) -> int:
        return self.parse(SpelledNumber(to_text(self.template.join(lookup))))


def _scalar(parse: Callable[..., T], **options: object) -> Parser[T]:
    """Returns a field's parser that calls a function of `scalars` with these options."""
    return lambda value, place, _scope: parse(value, place, **options)


def _amount(parse: Parser[int]) -> Parser[int | AmountTemplate]:
    """Returns a parser that takes what `parse` does, and placeholders too."""

    def parse_or_defer(value: object, place: Place, scope: PlaceholderScope) -> int | AmountTemplate:
        if isinstance(value, str):
            template = scope.early().template(value, place)
            if template.placeholders:
                return AmountTemplate(template, lambda text: parse(text, place, scope))
        return parse(value, place, scope)

    return parse_or_defer


def _run(value: object, place: Place, scope: PlaceholderScope) -> CommandTemplate:
    return scope.runnable(value, place)


def _tests(value: object, place: Place, scope: PlaceholderScope) -> TestsTemplate:
    from covey import runners

    table = value if isinstance(value, Mapping) else {}
    kinds = [str(key) for key in table if key not in TESTS_KEYS]
    if unknown := [kind for kind in kinds if kind not in runners.BUILT_IN and kind not in runners.kinds()]:
        advice = suggest(unknown[0], runners.kinds())
        raise (place / unknown[0]).error(f"there is no runner {unknown[0]!r}; {advice}")
    if len(kinds) != 1:
        raise place.error('name one runner and where its tests are, as in { ctest = "build" }')
    (kind,) = kinds
    try:
        adapter = runners.runner_class(kind)
    except runners.RunnerError as error:
        raise (place / kind).error(str(error)) from None
    paths = _paths(table[kind], place / kind, scope)
    if not paths or (len(paths) > 1 and not adapter.SEVERAL_PATHS):
        raise (place / kind).error(f"{kind} takes one path; for several, use an axis or a task for each")
    words = {key: [scope.template(*item) for item in place.each_of(table, key)] for key in ("program", "args")}
    batch = scalars.boolean(table.get("batch", True), place / "batch")
    return TestsTemplate(
        kind,
        paths,
        **words,
        batch=batch,
        builds=adapter.BUILDS,
        is_resident=adapter.RESIDENT,
        is_cacheable=adapter.CACHEABLE,
        has_build_tree=adapter.HAS_BUILD_TREE,
        config_files=[*adapter.CONFIG_FILES],
    )


def _env(value: object, place: Place, scope: PlaceholderScope) -> dict[bytes, Template]:
    table = place.table(value)
    for name in table:
        if not scalars.string(name, place) or "=" in name:
            raise place.error(f"{name!r} cannot name a variable")
    return {to_bytes(name): scope.template(text, place / name) for name, text in table.items()}


def _path(value: object, place: Place, scope: PlaceholderScope) -> Template:
    return scope.path(value, place)


def _paths(value: object, place: Place, scope: PlaceholderScope) -> list[Template]:
    return [scope.path(*item) for item in place.each(value)]


def _early_paths(value: object, place: Place, scope: PlaceholderScope) -> list[Template]:
    return _paths(value, place, scope.early())


def _timeout(value: object, place: Place, _scope: PlaceholderScope) -> float | None:
    return None if value is False else scalars.seconds(value, place)


def _exit(value: object, place: Place, _scope: PlaceholderScope) -> dict[int, Verdict] | str:
    if value == "any":
        return "any"
    if isinstance(value, str) or not (value or value == 0):
        raise place.wrong(value, 'statuses such as [0, 1], a table such as { 0 = "pass", 77 = "skip" }, or "any"')
    if not isinstance(value, Mapping):
        return {scalars.integer(status, at, least=0, most=255): Verdict.PASS for status, at in place.each(value)}
    verdicts = {}
    for key, word in value.items():
        at = place / str(key)
        status = scalars.integer(int(key) if re.fullmatch("[0-9]{1,9}", str(key)) else key, at, least=0, most=255)
        verdicts[status] = Verdict(scalars.choice(word, at, scalars.STATUS_VERDICTS))
    return verdicts


def _expect(value: object, place: Place, scope: PlaceholderScope) -> list[ExpectedFileTemplate]:
    files = []
    for entry, at in place.each([] if value is False else value):
        if isinstance(entry, Mapping):
            path = scope.path(at.table(entry, ["xfail"]).get("xfail", ""), at / "xfail")
            files.append(ExpectedFileTemplate(path, known_wrong=True))
        else:
            files.append(ExpectedFileTemplate(scope.path(entry, at), known_wrong=False))
    if not files and value is not False:
        raise place.error("name a file, or write false to leave the output unjudged")
    return files


def _scrub(value: object, place: Place, _scope: PlaceholderScope) -> list[tuple[str, str]]:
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


def _results(value: object, place: Place, scope: PlaceholderScope) -> ResultsTemplate | None:
    if value is False:
        return None
    if not isinstance(value, Mapping) or "format" not in place.table(value, RESULTS_KEYS):
        raise place.error('expected a table with a format, such as { format = "tap" }')
    source = CaseSource(scalars.choice(value["format"], place / "format", FORMATS))
    format = FORMATS[source.format]
    place.table(value, [key for key in RESULTS_KEYS if format.has_pattern or key not in ("pattern", "ignore")])
    if "exit" in value:
        source.exit = [_status_of_failed_case(*item) for item in (place / "exit").each(value["exit"])]
    for word, verdict in (place / "verdicts").table(value.get("verdicts", {}), format.verdict_words).items():
        source.verdicts[str(word)] = Verdict(scalars.choice(verdict, place / "verdicts" / word, scalars.CASE_VERDICTS))
    if format.verdict_words is None and not source.verdicts:
        source.verdicts = {word: Verdict(word) for word in scalars.CASE_VERDICTS}
    if format.has_pattern:
        pattern = scalars.regex(value.get("pattern", ""), place / "pattern")
        if not {"name", "verdict"} <= pattern.groupindex.keys():
            raise (place / "pattern").error("it needs the groups (?P<name>...) and (?P<verdict>...)")
        source.pattern = pattern.pattern
    if "ignore" in value:
        source.ignore = scalars.regex(value["ignore"], place / "ignore").pattern
    return ResultsTemplate(source, scope.path(value["file"], place / "file") if "file" in value else None)


def _status_of_failed_case(value: object, place: Place) -> int:
    status = scalars.integer(value, place, least=1, most=255)
    if 126 <= status < 128 + signal.NSIG:
        raise place.error(f"a shell exits with {status} for a crash or a missing command, so no case can excuse it")
    return status


def _reason(value: object, place: Place, scope: PlaceholderScope) -> Template | None:
    """Parses `skip`, `xfail` or `quarantine`. Returns None for false, which takes back an earlier mark."""
    if value is False:
        return None
    if value is True:
        return Template([b"marked in the suite"], [])
    if not scalars.string(value, place, "a reason").strip():
        raise place.error("give a reason, or false to take the mark back")
    return scope.early().template(value, place)


def _metrics(value: object, place: Place, _scope: PlaceholderScope) -> dict[str, str]:
    patterns = {}
    for name, given in place.table({} if value is False else value).items():
        if len(scalars.string(name, place).split()) != 1:
            raise place.error(f"{name!r} cannot name a metric, which is one word")
        if given is not True and scalars.regex(given, place / name).groups != 1:
            raise (place / name).error("it needs exactly one group, as in 'loss=(\\S+)'; write other groups as (?:...)")
        patterns[name] = "" if given is True else given
    return patterns


def _cpus(value: object, place: Place, _scope: PlaceholderScope) -> int:
    return ALL_CPUS if value == "all" else scalars.integer(value, place, least=1, most=1 << 20)


def _device(value: object, place: Place, scope: PlaceholderScope) -> Template:
    return scope.early().template(NO_DEVICE if value is False else value, place)


def _services(value: object, place: Place, scope: PlaceholderScope) -> list[str]:
    for name, at in place.each(value):
        if scalars.string(name, at, "a service's name") not in scope.services:
            raise at.error(f"there is no service {name!r}; {suggest(name, scope.services)}")
    return [name for name, _ in place.each(value)]


def _gang(value: object, place: Place, scope: PlaceholderScope) -> "GangTemplate | None":
    from covey.suite.gangs import GangTemplate

    return None if value is False else GangTemplate.parse(value, place, scope)


def _labels(value: object, place: Place, scope: PlaceholderScope) -> dict[str, list[Template]]:
    """Parses a table, or the words that --only takes. The result is sorted by name."""
    if not isinstance(value, Mapping):
        words = [scalars.string(*item, "a table such as { os = 'linux' }") for item in place.each(value)]
        value = parse_labels(words, f"{place}:")
    labels = {}
    for name, values in place.table(value).items():
        if not is_label_name(name):
            raise place.error(f"{name!r} cannot name a label, which is made of letters, digits and _ . -")
        labels[name] = [scope.early().template(*item) for item in (place / name).each(values)]
        if not labels[name]:
            raise (place / name).error("no worker can match an empty list; give a value")
    return dict(sorted(labels.items()))


def _cache(value: object, place: Place, _scope: PlaceholderScope) -> bool | str:
    if not isinstance(value, bool) and value != DECLARED:
        raise place.error(f'expected true, false or "{DECLARED}"')
    return value if isinstance(value, bool) else DECLARED


def _variable_patterns(value: object, place: Place, _scope: PlaceholderScope) -> list[str]:
    return [scalars.string(*item, "a variable's name") for item in place.each(value)]


_boolean = _scalar(scalars.boolean)
_seconds = _scalar(scalars.seconds, zero=True)
_output = _scalar(scalars.choice, valid=("stdout", "merged"))
_where = _scalar(scalars.choice, valid=(NO_DEVICE, "device"))
_retries = _scalar(scalars.integer, least=0, most=1000)
_gpus = _scalar(scalars.integer, least=0, most=1 << 20)


class Field(Struct, Generic[T]):
    """The declaration of one field. In an instance of `Fields` it reads as what `parse` has returned, or as None."""

    parse: Parser[T]
    takes: str  # the type of what a suite may write, in the names of typed.py
    doc: str  # for the JSON Schema and docs/fields.md

    def __set_name__(self, owner: type, name: str) -> None:
        FIELDS[name] = self
        setattr(owner, name, None)  # a plain attribute is quicker to read than a descriptor

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: type) -> T | None: ...


FIELDS: dict[str, Field[Any]] = {}  # those that `Fields` declares, by name


class Fields:
    """The parsed fields of a task, a rule or the defaults. `vars()` of an instance has those that were given.

    To add a field, declare it here, use it in build.py, and run `make docs`.
    """

    run = Field(_run, "Command", "The command: a list is an argv, and a string goes to `/bin/sh -e`.")
    tests = Field(_tests, "Tests | Unchecked", "In place of `run`: another runner's suite, whose tests are children.")
    env = Field(_env, "Variables", "Added variables. Those of defaults, task and rules are merged by name.")
    cwd = Field(_path, "Path", "The folder to run in; by default the suite's.")
    stdin = Field(_paths, "Paths", "The first of these files that exists; end with `/dev/null` to make it optional.")
    pipefail = Field(
        _boolean, "bool", "Whether any stage can fail a pipeline; `false` also ends the warnings about shell traps."
    )
    timeout = Field(_timeout, "Time | Off", 'Seconds, or a time such as `"90s"` or `"1h30m"`; by default none.')
    grace = Field(_seconds, "Time", "The wait between TERM and KILL; by default 2 s.")
    exit = Field(_exit, "ExitStatuses", "The statuses that pass, or a verdict for each; by default 0 passes.")
    expect = Field(_expect, "ExpectedFiles | Off", "Files with the right output; the first that exists decides.")
    output = Field(_output, 'Literal["stdout", "merged"]', "What is judged; by default standard output alone.")
    exact = Field(_boolean, "bool", "Line ends, a final newline and a byte order mark count too.")
    scrub = Field(_scrub, "Sequence[Sequence[Word]]", "`[[regex, replacement], ...]`, applied to both sides.")
    loose = Field(_scalar(scalars.regexes), "Texts", "Regexes of lines; output that differs only in them is `near`.")
    results = Field(_results, "ResultsFields | Unchecked | Off", "Reads cases from TAP, JUnit XML or lines.")
    skip = Field(_reason, "str | bool", "A reason not to run it.")
    xfail = Field(_reason, "str | bool", "A reason to expect it to fail.")
    quarantine = Field(_reason, "str | bool", "A reason why its failure, which is still reported, fails no run.")
    retries = Field(_retries, "int", "Further attempts after `fail` or `timeout`.")
    inputs = Field(_early_paths, "Paths", "Globs of the files that it reads, for the cache, workers and devices.")
    tools = Field(_early_paths, "Paths", "The programs that it calls, for the cache and for choosing workers.")
    cache = Field(_cache, 'bool | Literal["declared"]', "Reuses its result while nothing that it has read has changed.")
    volatile_env = Field(_variable_patterns, "Texts", "Further variables, by name or glob, that the cache leaves out.")
    metrics = Field(_metrics, "Metrics | Off", "Numbers that it must report, each by a regex with one group.")
    cpus = Field(_amount(_cpus), "int | str", 'The cores that it takes, or `"all"`; by default 1.')
    memory = Field(_amount(_scalar(scalars.size)), "int | str", 'What it takes, such as `"4G"`.')
    gpus = Field(_amount(_gpus), "int | str", "How many it takes.")
    device = Field(_device, "Word", 'The key of a device to hold; `"host"` is none.')
    where = Field(_where, 'Literal["host", "device"]', "Where a task that holds a device runs; by default on it.")
    services = Field(_services, "Texts", "Services that it needs, besides those whose values it names.")
    gang = Field(_gang, "GangFields | Unchecked | Off", "Makes it ranked members that start together.")
    labels = Field(_labels, "Labels", "Which workers may take it.")
    rerun = Field(_boolean, "bool", "Whether it may run again after its worker is lost; by default it may.")
    isolate = Field(_boolean, "bool", "Whether it runs in a sandbox, and is killed if it exceeds its `memory`.")
    network = Field(_boolean, "bool", "Whether it has the host's network although it is isolated.")
    cache_by_default: int | None = None  # --cache

    def __init__(self, parsed: dict[str, Any]) -> None:
        self.__dict__ = parsed

    def merged(self, *overrides: "Fields") -> "Fields":
        """Returns a copy with each of the overrides applied. Variables merge by name; other fields are replaced."""
        parsed = self.__dict__.copy()
        env = self.env or {}
        for other in overrides:
            parsed |= other.__dict__
            if other.env:
                env = env | other.env
            parsed["env"] = env
        return Fields(parsed)


def parse_fields(table: Mapping[str, Any], place: Place, scope: PlaceholderScope) -> dict[str, Any]:
    """Parses those keys of a table that are fields. The result can be stored, or given to `Fields`."""
    return {key: FIELDS[key].parse(value, place / key, scope) for key, value in table.items() if key in FIELDS}
