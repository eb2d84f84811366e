"""Text and commands with placeholders: how they are parsed, and how they are filled."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import astuple, replace

from covey.model import gang
from covey.model.command import Quoting, Script, Substitution, late_mark
from covey.model.device import Service
from covey.model.errors import suggest
from covey.model.task import CHECKPOINT, GATHER, LATE_NAMES, SETUP, WORK
from covey.model.text import to_bytes, to_text
from covey.suite import scalars
from covey.suite.place import Place
from covey.system.walk import glob_escape

if TYPE_CHECKING:
    from covey.suite.shell_syntax import AndOrList
    from covey.suite.shell_traps import ShellTrap

NAME = r"[^\W\d][\w-]*"
_YIELDING = (WORK, SETUP, GATHER, CHECKPOINT)  # to an axis or a service of the same name
BUILT_IN = ("root", "repeat", "needs", "device", "gang", *_YIELDING, *LATE_NAMES)
RESERVED = (*(name for name in BUILT_IN if name not in _YIELDING), "case", "listed")

_NUMBERS = ("slot", "cpus", "repeat", "gang.sizes.", *(f"gang.{field}" for field in gang.GANG_NUMBER_FIELDS))
_DOTTED = rf"{NAME}(?:\.{NAME})*"
_BARE = [b"", b""]
_PLACEHOLDER = re.compile(rf"\{{(\{{{_DOTTED}\}})\}}|(?<!\$)\{{({_DOTTED})\}}")
_SHELL = re.compile(rb"(?:.*/)?(?:ba|da|a|k|mk|z)?sh")
_SCRIPT_OPTION = re.compile(rb"-[a-z]*c[a-z]*")
_NEEDS_ANALYSIS = re.compile(rb"[\0|&!#$]")
_EMPTY_GUARD = b"""[ -n "%s" ] || { echo 'error: the command is empty' >&2; exit 127; }; """
_INTEGER = re.compile(rb"[+-]?(?:0[xX][0-9a-fA-F]+|[0-9]+)")


class Placeholder(Struct):
    """One {name} or {name.path} in a suite's text."""

    name: str
    path: tuple[str, ...]
    place: Place
    is_axis: bool
    quoting: Quoting = Quoting.BARE
    is_work: bool = False
    is_gather: bool = False

    def __str__(self) -> str:
        return "{" + self.dotted + "}"

    @property
    def dotted(self) -> str:
        return ".".join((self.name, *self.path))

    @property
    def is_late(self) -> bool:
        """Whether only a worker can fill it."""
        return not self.is_axis and self.name not in ("root", "repeat")

    @property
    def is_number(self) -> bool:
        return self.quoting is Quoting.ARITHMETIC

    def check(self, words: list[bytes]) -> list[bytes]:
        """Returns the words, or raises InputError if they cannot stand where the placeholder does."""
        if self.is_number and not (len(words) == 1 and _INTEGER.fullmatch(words[0])):
            value = to_text(b" ".join(words))
            raise self.place.error(f"{self} stands in $((...)), so it must be an integer, not {value!r}")
        return words


Lookup = Callable[[Placeholder], list[bytes]]  # returns the words that a placeholder stands for


class Template(Struct):
    """A text with placeholders, of which one stands between each two `texts`."""

    texts: list[bytes]
    placeholders: list[Placeholder]

    def join(self, lookup: Lookup) -> bytes:
        joined = self.texts[0]
        for placeholder, text in zip(self.placeholders, self.texts[1:], strict=True):
            joined += b" ".join(lookup(placeholder)) + text
        return joined

    def glob(self, lookup: Lookup) -> bytes:
        """Returns the filled text as a glob, in which a value is plain text and no further pattern."""
        return self.join(lambda placeholder: [*map(glob_escape, lookup(placeholder))])

    def folder_and_glob(self, lookup: Lookup) -> tuple[bytes, bytes]:
        """Cuts a path before its first part with a * or ? that is no value's. Without one, the glob is empty."""
        for index, text in enumerate(self.texts):
            if wildcard := re.search(rb"[*?]", text):
                head = Template([*self.texts[:index], text[: wildcard.start()]], self.placeholders[:index])
                tail = Template([text[wildcard.start() :], *self.texts[index + 1 :]], self.placeholders[index:])
                folder, slash, start = head.join(lookup).rpartition(b"/")
                return folder or slash or b".", glob_escape(start) + tail.glob(lookup)
        return self.join(lookup), b""

    def words(self, lookup: Lookup) -> list[bytes]:
        """Returns the filled text as one word, or as several if it is a lone placeholder for a list."""
        if not self.placeholders:
            return self.texts
        return lookup(self.placeholders[0]) if self.texts == _BARE else [self.join(lookup)]


class PlaceholderScope(Struct):
    """The names that placeholders may have in some part of a suite. It parses that part's text."""

    axes: Collection[str]
    built_in: Collection[str] = BUILT_IN
    tasks: Collection[str] = ()
    services: Mapping[str, Service] = {}
    setups: Collection[str] = ()
    traps: dict[object, tuple[CommandTemplate, ShellTrap]] = {}
    """The shell traps of the commands that tasks have been made from, each once."""

    def services_in(self, late: Iterable[str]) -> list[str]:
        """Returns the services whose values these placeholders are."""
        names = [dotted.partition(".")[0] for dotted in late]
        return [name for name in names if name in self.services]

    def early(self) -> PlaceholderScope:
        """Returns the scope for text that is needed before a task starts."""
        return PlaceholderScope(self.axes, ("root",))

    def template(self, value: object, place: Place) -> Template:
        pieces = _PLACEHOLDER.split(scalars.text(value, place))
        texts = [pieces[0]]
        placeholders = []
        for literal, dotted, following in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            if literal:
                texts[-1] += literal + following
            else:
                placeholders.append(self._placeholder(dotted, place))
                texts.append(following)
        return Template([*map(to_bytes, texts)], placeholders)

    def path(self, value: object, place: Place) -> Template:
        if not scalars.string(value, place, "a path"):
            raise place.error("the path is empty")
        return self.template(value, place)

    def runnable(self, value: object, place: Place) -> CommandTemplate:
        """Parses a command, which is a shell string or a list of words."""
        if isinstance(value, list | tuple) and value:
            return CommandTemplate([self.template(*item) for item in place.each(value)], place, is_script=False)
        if not scalars.string(value, place, "a shell string or a list of words").strip():
            raise place.error("the command is empty")
        command = CommandTemplate([self.template(value, place)], place, is_script=True)
        for placeholder in command.templates[0].placeholders:
            if placeholder.is_number and not placeholder.is_axis and not placeholder.dotted.startswith(_NUMBERS):
                raise place.error(f"{placeholder} stands in $((...)), but is no integer")
        return command

    def task(self, name: str, place: Place) -> str:
        if name not in self.tasks:
            raise place.error(f"it needs {name!r}, but there is no such task; {suggest(name, self.tasks)}")
        return name

    def _placeholder(self, dotted: str, place: Place) -> Placeholder:
        name, *path = dotted.split(".")
        placeholder = Placeholder(name, tuple(path), place, name in self.axes)
        if placeholder.is_axis:
            return placeholder
        field = ".".join(path)
        if name in self.services:
            groups = [group for pattern in self.services[name].ready for group in re.compile(pattern).groupindex]
            if field not in groups:
                raise place.error(
                    f"{placeholder}: the service's `ready` has no group {field!r}; {suggest(field, groups)}"
                )
            return placeholder
        placeholder.is_work = name == WORK
        placeholder.is_gather = name == GATHER
        if name in BUILT_IN and name not in self.built_in:
            raise place.error(f"{placeholder} exists only while a task runs, so it cannot stand here")
        if name not in self.built_in:
            nearest = suggest(name, [*self.axes, *self.built_in, *self.services])
            raise place.error(
                f"unknown placeholder {placeholder}; {nearest} (for the text itself, write {{{placeholder}}})"
            )
        if name in ("needs", GATHER) or (name == WORK and path):
            self.task(field, place)
        elif name == SETUP:
            if field not in self.setups:
                raise place.error(
                    f"{placeholder}: there is no [setup.{field or 'NAME'}]; {suggest(field, self.setups)}"
                )
        elif name == "gang":
            if field not in gang.GANG_FIELDS and not (len(path) == 2 and path[0] == "sizes"):
                raise place.error(f"{placeholder}: a gang has no field {field!r}; {suggest(field, gang.GANG_FIELDS)}")
        elif name == "device":
            if len(path) != 1:
                raise place.error(f"{placeholder}: name one of the device's fields, such as {{device.name}}")
        elif path:
            raise place.error(f"{{{name}}} has no fields; write {{{name}}} alone")
        return placeholder


class CommandTemplate:
    """A command with its placeholders unfilled. A script has one template, and an argv one for each word."""

    def __init__(self, templates: list[Template], place: Place, is_script: bool) -> None:
        self.templates = templates
        self.is_script = is_script
        self.place = place
        self.traps: list[ShellTrap] = []  # where it can hide a failure
        self._script = templates[0] if is_script else _script_in(templates)
        self._texts = self._script.texts if self._script else []
        self._vanishing: list[tuple[ShellTrap, list[int]]] = []
        """The script's commands that have no words but placeholders, with the indexes of those."""
        self._may_vanish = False  # whether the script has no other commands
        if self._script and _NEEDS_ANALYSIS.search(b"\0".join(self._texts)):
            self._analyze(self._script)
        self.may_have_traps = bool(self.traps or self._vanishing)

    def fill(self, lookup: Lookup, pipefail: bool = False) -> tuple[list[bytes], Script | None]:
        """Returns the filled argv and None, or else no words and the filled script."""
        if self.is_script:
            substitutions = [Substitution(each.quoting, lookup(each)) for each in self.templates[0].placeholders]
            if self._may_vanish and len(self._empty_commands(substitutions)) == len(self._vanishing):
                raise self.place.error("the command is empty")
            return [], Script(self._texts_with_pipefail if pipefail else self._texts, substitutions)
        argv: list[bytes] = []
        for template in self.templates:
            argv += template.words(lookup) if template.placeholders else template.texts
        is_bare_env = argv == [b"env"] and len(self.templates) > 1
        if not argv or not argv[0] or is_bare_env or (self._script and not self._script.join(lookup).strip()):
            raise self.place.error("the command is empty")
        return argv, None

    def traps_despite(self, pipefail: bool | None, script: Script | None = None) -> list[ShellTrap]:
        """Returns the traps to warn of, given the suite's `pipefail`, and the script as it was filled."""
        traps = self.traps + self._empty_commands(script.holes) if script and self._vanishing else self.traps
        if pipefail is None or not traps:
            return traps
        return [trap for trap in traps if trap.kind != "pipeline"] if pipefail else []

    def _empty_commands(self, substitutions: list[Substitution]) -> list[ShellTrap]:
        """Returns the commands that these values leave without a word."""
        return [trap for trap, indexes in self._vanishing if not any(substitutions[index].words for index in indexes)]

    def warning(self, trap: ShellTrap) -> str:
        assert self._script
        return f"{self.place}: {trap.message([str(placeholder) for placeholder in self._script.placeholders])}"

    def _analyze(self, script: Template) -> None:
        """Finds the script's traps, and the commands in it that may turn out empty."""
        from covey.suite import shell_traps as traps

        text = b"\0".join(script.texts)
        statements = self._parse(script)
        if statements is None:
            return  # the shell will say what is wrong
        self.traps = traps.find_traps(text, statements)
        if not self.is_script:  # it may run without -e, and then any line hides a failure
            self.traps = [replace(trap, kind="pipeline in an argv") for trap in self.traps if trap.kind == "pipeline"]
            return
        commands = list(traps.vanishing_commands(text, statements))
        self._vanishing = [(traps.trap_at("empty", text, start), numbers) for start, numbers in commands if numbers]
        self._may_vanish = len(self._vanishing) == len(commands)
        if variables := traps.sole_variables(statements):
            self._texts = [_EMPTY_GUARD % b"".join(variables) + script.texts[0], *script.texts[1:]]

    def _parse(self, script: Template) -> list[AndOrList] | None:
        """Notes how each placeholder is quoted, and returns the statements, or None for bad syntax."""
        from covey.suite.shell_scanner import MisplacedPlaceholder, scan
        from covey.suite.shell_syntax import ShellSyntaxError, parse

        try:
            quotings, tokens = scan(script.texts)
        except MisplacedPlaceholder as error:
            if self.is_script:
                raise self.place.error(f"{script.placeholders[error.index]} {error.reason}") from None
            return None
        if self.is_script:
            for placeholder, quoting in zip(script.placeholders, quotings, strict=True):
                placeholder.quoting = quoting
        try:
            return parse(tokens)
        except ShellSyntaxError:
            return None

    @cached_property
    def _texts_with_pipefail(self) -> list[bytes]:
        from covey.suite.shell_pipefail import TooManyDescriptors, with_pipefail

        text = b"\0".join(self.templates[0].texts)
        if b"|" not in text:
            return self._texts
        statements = self._parse(self.templates[0])
        if statements is None:
            raise self.place.error("`pipefail` needs a script in POSIX's syntax; correct this one, or put it in a file")
        try:
            return with_pipefail(text, statements).split(b"\0")
        except TooManyDescriptors:
            raise self.place.error("`pipefail` needs two of the descriptors 3 to 9 for itself; use fewer") from None


def _script_in(argv: list[Template]) -> Template | None:
    """Returns the script of an argv such as ["sh", "-c", "..."], unless the shell is told to fail pipelines itself."""
    words = [b"" if template.placeholders else template.texts[0] for template in argv]
    if _SHELL.fullmatch(words[0]) and b"pipefail" not in words:
        for option, following in zip(words[1:], argv[2:], strict=False):
            if _SCRIPT_OPTION.fullmatch(option):
                return following
            if not option.startswith(b"-"):
                break
    return None


def placeholders_in(value: object) -> Iterator[Placeholder]:
    """Yields every placeholder of a template, or of a collection or a struct that holds templates at any depth."""
    if isinstance(value, Template):
        yield from value.placeholders
    elif isinstance(value, CommandTemplate):
        yield from placeholders_in(value.templates)
    elif isinstance(value, dict):
        for item in value.values():
            yield from placeholders_in(item)
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from placeholders_in(item)
    elif isinstance(value, Struct):
        yield from placeholders_in(astuple(value))


def late_in(value: object) -> list[str]:
    """Returns the names of the placeholders that only a worker can fill."""
    return sorted({each.dotted for each in placeholders_in(value) if each.is_late})


def axes_in(value: object) -> set[str]:
    return {each.name for each in placeholders_in(value) if each.is_axis}


def needs_in(value: object) -> list[str]:
    """Returns the tasks that {needs.NAME} or {work.NAME} names."""
    named = (each for each in placeholders_in(value) if each.name == "needs" or each.is_work)
    return list(dict.fromkeys(".".join(each.path) for each in named if each.path))


def gathers_in(value: object) -> list[str]:
    """Returns the tasks that {gather.NAME} names."""
    return list(dict.fromkeys(".".join(each.path) for each in placeholders_in(value) if each.is_gather))


def root_lookup(root: str) -> Lookup:
    """Returns a lookup for text outside any task, which fills {root} and leaves all else for later."""
    return lambda placeholder: [to_bytes(root) if placeholder.name == "root" else late_mark(placeholder.dotted)]
