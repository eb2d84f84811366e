"""Parses the field `gang`, and makes a task's Gang from it."""

import re
from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from covey.files.inputs import member_globs
from covey.model.gang import EVERY_WORKER, GANG_PREFIX, MAX_MEMBERS, SOLE_ROLE, Gang, GangShape
from covey.model.task import Task
from covey.model.text import to_bytes, to_text
from covey.suite import scalars
from covey.suite.files import SpelledNumber, read_presets
from covey.suite.place import Place
from covey.suite.template import NAME, Lookup, PlaceholderScope, Template
from covey.suite.typed import GangFields

_DEFAULT_MEMBER_RESTARTS = 3


class GangTemplate(Struct):
    """The parsed field `gang`. The counts stay templates, since they may come from an axis."""

    place: Place
    roles: dict[str, tuple[Template, Place]] = {}
    helpers: list[str] = []
    spread: bool = False
    oversubscribe: bool = False
    port: int = 0
    recovers_members: bool = False
    restarts: int | None = None
    shares_gpus: bool = False
    env: dict[bytes, Template] = {}
    fallback_env: dict[bytes, Template] = {}

    @classmethod
    def parse(cls, value: object, place: Place, scope: PlaceholderScope) -> Self:
        table = place.table(value, GangFields.__annotations__) if isinstance(value, Mapping) else {}
        if ("size" in table) == ("roles" in table):
            raise place.error("expected a table with either `size` or `roles`, such as { size = 4 }")
        roles = (place / "roles").table(table["roles"]) if "roles" in table else {SOLE_ROLE: table["size"]}
        gang = cls(place)
        for role, count in roles.items():
            at = place / "roles" / role if "roles" in table else place / "size"
            if not isinstance(role, str) or not re.fullmatch(NAME, role):
                raise at.error("a role's name is a letter, then letters, digits, _ or -")
            gang.roles[role] = scope.early().template(count, at), at
        gang.helpers = [scalars.choice(*item, roles) for item in place.each_of(table, "helpers")]
        if not roles.keys() - gang.helpers:
            raise place.error("it needs a role that is no helper, or nothing would end it")
        gang.spread = scalars.boolean(table.get("spread", False), place / "spread")
        gang.oversubscribe = scalars.boolean(table.get("oversubscribe", False), place / "oversubscribe")
        if "port" in table:
            gang.port = scalars.integer(table["port"], place / "port", least=1, most=65535)
        recover = scalars.choice(table.get("recover", "gang"), place / "recover", ("gang", "member"))
        gang.recovers_members = recover == "member"
        restarts = table.get("restarts", _DEFAULT_MEMBER_RESTARTS if gang.recovers_members else None)
        if restarts is not None:
            gang.restarts = scalars.integer(restarts, place / "restarts", least=0, most=1000)
        if "preset" in table:
            gang._apply_preset(scalars.choice(table["preset"], place / "preset", read_presets()))
        return gang

    def _apply_preset(self, name: str) -> None:
        preset = read_presets()[name]
        wanted = preset.get("roles", ())
        if not self.roles.keys() >= set(wanted):
            raise (self.place / "preset").error(f"this one needs the roles {' and '.join(wanted)}")
        self.shares_gpus = preset.get("shares_gpus", False)
        for key, env in (("env", self.env), ("fallback", self.fallback_env)):
            for variable, text in preset.get(key, {}).items():
                env[to_bytes(variable)] = PlaceholderScope(()).template(text, self.place)

    def add_to(self, task: Task, lookup: Lookup) -> None:
        """Makes a task that is otherwise complete a gang."""
        roles = {role: self._count(template, at, lookup) for role, (template, at) in self.roles.items()}
        size = sum(roles.values())
        if size > MAX_MEMBERS:
            raise self.place.error(f"a gang may have {MAX_MEMBERS:,} members at most")
        if task.demand.device:
            advice = "lease them with `covey lease`, or leave `gang` out"
            raise self.place.error(f"a gang's members cannot hold devices; {advice}")
        for name in task.command.late:
            if name.startswith(f"{GANG_PREFIX}sizes.") and name.rpartition(".")[2] not in roles:
                raise self.place.error(f"{{{name}}}: the gang has no such role")
        task.command.env = {name: text.join(lookup) for name, text in self.env.items()} | dict(task.command.env)
        task.gang = Gang(
            roles=roles,
            shape=GangShape(size, self.spread, self.oversubscribe),
            helpers=self.helpers,
            port=self.port,
            restarts=self.restarts,
            recovers_members=self.recovers_members,
            fallback_env={name: text.join(lookup) for name, text in self.fallback_env.items()},
            shares_gpus=self.shares_gpus,
        )
        program = [word for word in task.command.argv[:1] if b"/" in word]
        files = [*program, *task.command.stdin, *(entry.path for entry in task.judging.expect)]
        task.inputs = [*task.inputs, *member_globs(task, files)]  # only a member knows which one is its own

    def _count(self, template: Template, place: Place, lookup: Lookup) -> int:
        text = to_text(template.join(lookup))
        if text != "all":
            return scalars.integer(SpelledNumber(text), place, least=1)
        if len(self.roles) > 1:
            raise place.error('"all" cannot stand beside other roles; give a number')
        return EVERY_WORKER
