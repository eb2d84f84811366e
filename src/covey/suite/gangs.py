"""Reads the field `gang`, and makes a task's Gang from it."""

import functools
import re
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from covey.model.gang import EVERY_WORKER, GANG_PREFIX, MAX_MEMBERS, SOLE_ROLE, Gang, GangShape
from covey.model.task import Task
from covey.model.text import to_bytes, to_text
from covey.suite import scalars
from covey.suite.files import Number
from covey.suite.place import Place
from covey.suite.template import NAME, Lookup, PlaceholderScope, Template

KEYS = ("size", "roles", "helpers", "spread", "oversubscribe", "port", "preset", "restarts", "recover")
_RECOVERIES = 3


@functools.cache
def presets() -> dict[str, Any]:
    return tomllib.loads(resources.files("covey.suite").joinpath("presets.toml").read_text("utf-8"))


def parse_gang(value: object, place: Place, names: PlaceholderScope) -> dict[str, Any]:
    """A count stays a template, since it may come from an axis."""
    if not isinstance(value, Mapping) or ("size" in place.table(value, KEYS)) == ("roles" in value):
        raise place.error("expected a table with either `size` or `roles`, such as { size = 4 }")
    roles = (place / "roles").table(value["roles"]) if "roles" in value else {SOLE_ROLE: value["size"]}
    gang: dict[str, Any] = {"place": place, "roles": {}, "env": {}, "fallback": {}}
    for role, count in roles.items():
        at = place / "roles" / role if "roles" in value else place / "size"
        if not isinstance(role, str) or not re.fullmatch(NAME, role):
            raise at.error("a role's name is a letter, then letters, digits, _ or -")
        gang["roles"][role] = names.early().template(count, at), at
    gang["helpers"] = [scalars.choice(*item, roles) for item in (place / "helpers").each(value.get("helpers", []))]
    if not roles.keys() - gang["helpers"]:
        raise place.error("it needs a role that is no helper, or nothing would end it")
    gang["flags"] = [scalars.boolean(value.get(key, False), place / key) for key in ("spread", "oversubscribe")]
    gang["port"] = scalars.integer(value["port"], place / "port", 1, 65535) if "port" in value else 0
    gang["recovers"] = scalars.choice(value.get("recover", "gang"), place / "recover", ("gang", "member")) == "member"
    restarts = value.get("restarts", _RECOVERIES if gang["recovers"] else None)
    gang["restarts"] = None if restarts is None else scalars.integer(restarts, place / "restarts", 0, 1000)
    if "preset" in value:
        preset = presets()[scalars.choice(value["preset"], place / "preset", presets())]
        if not roles.keys() >= set(wanted := preset.get("roles", ())):
            raise (place / "preset").error(f"this one needs the roles {' and '.join(wanted)}")
        gang["shares_gpus"] = preset.get("shares_gpus", False)
        own = PlaceholderScope(())
        for part in ("env", "fallback"):
            gang[part] = {to_bytes(name): own.template(text, place) for name, text in preset.get(part, {}).items()}
    return gang


def add_gang(task: Task, fields: dict[str, Any], lookup: Lookup) -> None:
    place = fields["place"]
    command = task.command
    roles = {
        role: _count(template, at, lookup, len(fields["roles"])) for role, (template, at) in fields["roles"].items()
    }
    if (size := sum(roles.values())) > MAX_MEMBERS:
        raise place.error(f"a gang may have {MAX_MEMBERS:,} members at most")
    if task.demand.device:
        raise place.error("a gang's members cannot hold devices; lease them with `covey lease`, or leave `gang` out")
    for name in command.late:
        if name.startswith(f"{GANG_PREFIX}sizes.") and name.rpartition(".")[2] not in roles:
            raise place.error(f"{{{name}}}: the gang has no such role")
    env, fallback = ({name: text.join(lookup) for name, text in fields[part].items()} for part in ("env", "fallback"))
    command.env = env | command.env
    shape = GangShape(size, *fields["flags"])
    how = (fields["port"], fields["restarts"], fields["recovers"])
    task.gang = Gang(roles, shape, fields["helpers"], *how, fallback, fields.get("shares_gpus", False))


def _count(template: Template, place: Place, lookup: Lookup, roles: int) -> int:
    if (text := to_text(template.join(lookup))) != "all":
        return scalars.integer(Number(text), place, 1)
    if roles > 1:
        raise place.error('"all" cannot stand beside other roles; give a number')
    return EVERY_WORKER
