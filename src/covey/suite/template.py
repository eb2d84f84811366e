"""Text with placeholders."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

from covey.model import gang
from covey.model.command import Quoting
from covey.model.device import Service
from covey.model.errors import suggest
from covey.model.task import LATE_NAMES
from covey.model.text import to_bytes, to_text
from covey.suite import scalars
from covey.suite.place import Place
from covey.suite.runnable import Runnable as Runnable

if TYPE_CHECKING:
    from covey.suite.shell.trap import Trap

NAME = r"[^\W\d][\w-]*"
BUILT_IN = ("root", "repeat", "needs", "device", "gang", *LATE_NAMES)
RESERVED = (*BUILT_IN, "case", "listed")

_NUMBERS = ("slot", "cpus", "repeat", "gang.sizes.", *(f"gang.{field}" for field in gang.GANG_NUMBER_FIELDS))
_DOTTED = rf"{NAME}(?:\.{NAME})*"
_BARE = [b"", b""]
_PLACEHOLDER = re.compile(rf"\{{(\{{{_DOTTED}\}})\}}|(?<!\$)\{{({_DOTTED})\}}")
_INTEGER = re.compile(rb"[+-]?(?:0[xX][0-9a-fA-F]+|[0-9]+)")


class Placeholder(Struct):
    """One placeholder."""

    name: str
    path: tuple[str, ...]
    place: Place
    is_axis: bool
    quoting: Quoting = Quoting.BARE

    def __str__(self) -> str:
        return "{" + self.dotted + "}"

    @property
    def dotted(self) -> str:
        return ".".join((self.name, *self.path))

    @property
    def is_late(self) -> bool:
        return not self.is_axis and self.name not in ("root", "repeat")

    @property
    def is_number(self) -> bool:
        return self.quoting is Quoting.ARITHMETIC

    def check(self, words: list[bytes]) -> list[bytes]:
        if self.is_number and not (len(words) == 1 and _INTEGER.fullmatch(words[0])):
            value = to_text(b" ".join(words))
            raise self.place.error(f"{self} stands in $((...)), so it must be an integer, not {value!r}")
        return words


Lookup = Callable[[Placeholder], list[bytes]]
"""The words that a placeholder stands for."""


class Template(Struct):
    """A placeholder stands between each two texts."""

    texts: list[bytes]
    refs: list[Placeholder]

    def join(self, lookup: Lookup) -> bytes:
        joined = self.texts[0]
        for ref, text in zip(self.refs, self.texts[1:], strict=True):
            joined += b" ".join(lookup(ref)) + text
        return joined

    def glob(self, lookup: Lookup) -> bytes:
        """A value that stands in a glob is text, not a further pattern."""
        return self.join(lambda ref: [*map(glob_escape, lookup(ref))])

    def folder_and_glob(self, lookup: Lookup) -> tuple[bytes, bytes]:
        """Cuts a path before its first part with a * or ? that is no value's. Without one, the glob is empty."""
        for index, text in enumerate(self.texts):
            if wildcard := re.search(rb"[*?]", text):
                head = Template([*self.texts[:index], text[: wildcard.start()]], self.refs[:index]).join(lookup)
                tail = Template([text[wildcard.start() :], *self.texts[index + 1 :]], self.refs[index:]).glob(lookup)
                folder, slash, start = head.rpartition(b"/")
                return folder or slash or b".", glob_escape(start) + tail
        return self.join(lookup), b""

    def words(self, lookup: Lookup) -> list[bytes]:
        """Several, if the whole text is one placeholder for a list."""
        if not self.refs:
            return self.texts
        return lookup(self.refs[0]) if self.texts == _BARE else [self.join(lookup)]


class PlaceholderScope:
    """Parses text in which the given axes and built-in placeholders may stand."""

    def __init__(
        self,
        axes: Collection[str],
        built_in: Collection[str] = BUILT_IN,
        tasks: Collection[str] = (),
        services: Mapping[str, Service] | None = None,
    ) -> None:
        self.axes = axes
        self.built_in = built_in
        self.tasks = tasks
        self.services = services or {}
        self.traps: dict[object, tuple[Runnable, Trap]] = {}
        """Those of the commands that tasks have been made from, each once."""

    def services_in(self, late: Iterable[str]) -> list[str]:
        """The services whose values these placeholders are."""
        return [name for dotted in late if (name := dotted.partition(".")[0]) in self.services]

    def early(self) -> PlaceholderScope:
        """For text that is needed before a task starts."""
        return PlaceholderScope(self.axes, ("root",))

    def template(self, value: object, place: Place) -> Template:
        pieces = _PLACEHOLDER.split(scalars.text(value, place))
        texts = [pieces[0]]
        refs = []
        for literal, dotted, following in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            if literal:
                texts[-1] += literal + following
            else:
                refs.append(self._ref(dotted, place))
                texts.append(following)
        return Template([*map(to_bytes, texts)], refs)

    def path(self, value: object, place: Place) -> Template:
        if not scalars.string(value, place, "a path"):
            raise place.error("the path is empty")
        return self.template(value, place)

    def runnable(self, value: object, place: Place) -> Runnable:
        if isinstance(value, list | tuple) and value:
            return Runnable([self.template(*item) for item in place.each(value)], False, place)
        if not scalars.string(value, place, "a shell string or a list of words").strip():
            raise place.error("the command is empty")
        runnable = Runnable([self.template(value, place)], True, place)
        for ref in runnable.templates[0].refs:
            if ref.is_number and not ref.is_axis and not ref.dotted.startswith(_NUMBERS):
                raise place.error(f"{ref} stands in $((...)), but is no integer")
        return runnable

    def task(self, name: str, place: Place) -> str:
        if name not in self.tasks:
            raise place.error(f"it needs {name!r}, but there is no such task; {suggest(name, self.tasks)}")
        return name

    def _ref(self, dotted: str, place: Place) -> Placeholder:
        name, *path = dotted.split(".")
        ref = Placeholder(name, tuple(path), place, name in self.axes)
        if ref.is_axis:
            return ref
        if name in self.services:
            groups = [group for pattern in self.services[name].ready for group in re.compile(pattern).groupindex]
            if (group := ".".join(path)) not in groups:
                raise place.error(f"{ref}: the service's `ready` has no group {group!r}; {suggest(group, groups)}")
            return ref
        if name in BUILT_IN and name not in self.built_in:
            raise place.error(f"{ref} exists only while a task runs, so it cannot stand here")
        if name not in self.built_in:
            nearest = suggest(name, [*self.axes, *self.built_in, *self.services])
            raise place.error(f"unknown placeholder {ref}; {nearest} (for the text itself, write {{{ref}}})")
        if name == "needs":
            self.task(".".join(path), place)
        elif name == "gang":
            if (field := ".".join(path)) not in gang.GANG_FIELDS and not (len(path) == 2 and path[0] == "sizes"):
                raise place.error(f"{ref}: a gang has no field {field!r}; {suggest(field, gang.GANG_FIELDS)}")
        elif name == "device":
            if len(path) != 1:
                raise place.error(f"{ref}: name one of the device's fields, such as {{device.name}}")
        elif path:
            raise place.error(f"{{{name}}} has no fields; write {{{name}}} alone")
        return ref


def refs_in(value: object) -> Iterator[Placeholder]:
    """Every placeholder in a template, or in a collection that holds templates."""
    if isinstance(value, Template):
        yield from value.refs
    elif isinstance(value, Runnable):
        yield from refs_in(value.templates)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from refs_in(item)


def axes_in(value: object) -> set[str]:
    return {ref.name for ref in refs_in(value) if ref.is_axis}


def needs_in(value: object) -> list[str]:
    """The tasks that {needs.NAME} names."""
    return list(dict.fromkeys(".".join(ref.path) for ref in refs_in(value) if ref.name == "needs"))


def glob_escape(word: bytes) -> bytes:
    return word.replace(b"[", b"[[]").replace(b"*", b"[*]").replace(b"?", b"[?]")
