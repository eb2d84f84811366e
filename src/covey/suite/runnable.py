"""A command of a suite with its placeholders unfilled: a shell script or an argv."""

from __future__ import annotations

import re
from functools import cached_property
from typing import TYPE_CHECKING

from covey.model.command import Script, Substitution
from covey.suite.place import Place

if TYPE_CHECKING:
    from covey.suite.shell.syntax import AndOr
    from covey.suite.shell.trap import Trap
    from covey.suite.template import Lookup, Template

_SHELL = re.compile(rb"(?:.*/)?(?:ba|da|a|k|mk|z)?sh")
_SCRIPT_OPTION = re.compile(rb"-[a-z]*c[a-z]*")
_NEEDS_READING = re.compile(rb"[\0|&!#$]")
_EMPTY_GUARD = b"""[ -n "%s" ] || { echo 'error: the command is empty' >&2; exit 127; }; """


class Runnable:
    """A script has one template, and an argv one for each word."""

    def __init__(self, templates: list[Template], is_script: bool, place: Place) -> None:
        self.templates = templates
        self.is_script = is_script
        self.place = place
        self.traps: list[Trap] = []
        """Where it can hide a failure."""
        self._script = templates[0] if is_script else _script_in(templates)
        self._texts = self._script.texts if self._script else []
        self._vanishing: list[tuple[Trap, list[int]]] = []
        """Its commands that have no words but placeholders, with the numbers of those."""
        self._may_vanish = False
        """Whether it has no other commands."""
        if self._script and _NEEDS_READING.search(b"\0".join(self._texts)):
            self._read(self._script)

    def fill(self, lookup: Lookup, pipefail: bool = False) -> tuple[list[bytes], Script | None]:
        if self.is_script:
            holes = [Substitution(ref.quoting, lookup(ref)) for ref in self.templates[0].refs]
            if self._may_vanish and len(self.empty_lines(holes)) == len(self._vanishing):
                raise self.place.error("the command is empty")
            return [], Script(self._texts_with_pipefail if pipefail else self._texts, holes)
        argv: list[bytes] = []
        for template in self.templates:
            argv += template.words(lookup) if template.refs else template.texts
        is_bare_env = argv == [b"env"] and len(self.templates) > 1
        if not argv or not argv[0] or is_bare_env or (self._script and not self._script.join(lookup).strip()):
            raise self.place.error("the command is empty")
        return argv, None

    def traps_despite(self, pipefail: bool | None, script: Script | None = None) -> list[Trap]:
        """Returns the traps to warn of, given the suite's `pipefail`, and the script as it was filled."""
        traps = self.traps + self.empty_lines(script.holes) if script and self._vanishing else self.traps
        if pipefail is None or not traps:
            return traps
        return [trap for trap in traps if trap.kind != "pipeline"] if pipefail else []

    def empty_lines(self, holes: list[Substitution]) -> list[Trap]:
        """Returns the commands that these values leave without a word."""
        return [trap for trap, numbers in self._vanishing if not any(holes[number].words for number in numbers)]

    def warning(self, trap: Trap) -> str:
        assert self._script
        return f"{self.place}: {trap.message([str(ref) for ref in self._script.refs])}"

    def _read(self, script: Template) -> None:
        from msgspec.structs import replace

        from covey.suite.shell import traps

        text = b"\0".join(script.texts)
        if (statements := self._statements(script)) is None:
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

    def _statements(self, script: Template) -> list[AndOr] | None:
        """Also notes how each placeholder of a script is quoted."""
        from covey.suite.shell.scanner import Misplaced, scan
        from covey.suite.shell.syntax import BadSyntax, parse

        try:
            quotings, tokens = scan(script.texts)
        except Misplaced as error:
            if self.is_script:
                raise self.place.error(f"{script.refs[error.hole]} {error.reason}") from None
            return None
        if self.is_script:
            for ref, quoting in zip(script.refs, quotings, strict=True):
                ref.quoting = quoting
        try:
            return parse(tokens)
        except BadSyntax:
            return None

    @cached_property
    def _texts_with_pipefail(self) -> list[bytes]:
        from covey.suite.shell.pipefail import TooManyDescriptors, with_pipefail

        text = b"\0".join(self.templates[0].texts)
        if b"|" not in text:
            return self._texts
        if (statements := self._statements(self.templates[0])) is None:
            raise self.place.error("`pipefail` needs a script in POSIX's syntax; correct this one, or put it in a file")
        try:
            return with_pipefail(text, statements).split(b"\0")
        except TooManyDescriptors:
            raise self.place.error("`pipefail` needs two of the descriptors 3 to 9 for itself; use fewer") from None


def _script_in(argv: list[Template]) -> Template | None:
    """Returns the script of an argv such as ["sh", "-c", "..."], unless the shell is told to fail pipelines itself."""
    words = [b"" if template.refs else template.texts[0] for template in argv]
    if _SHELL.fullmatch(words[0]) and b"pipefail" not in words:
        for option, following in zip(words[1:], argv[2:], strict=False):
            if _SCRIPT_OPTION.fullmatch(option):
                return following
            if not option.startswith(b"-"):
                break
    return None
