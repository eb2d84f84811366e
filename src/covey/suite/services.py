"""Reads [services]."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from covey.model.command import Command
from covey.model.device import DEVICE_PREFIX, Service
from covey.model.text import to_bytes
from covey.suite import scalars
from covey.suite.devices import root_lookup
from covey.suite.fields import parse_fields
from covey.suite.graph import in_order_of_needs
from covey.suite.place import Place
from covey.suite.template import NAME, RESERVED, PlaceholderScope, Template, glob_escape, refs_in

_AS_IN_A_TASK = ("run", "env", "cwd", "inputs", "timeout", "grace", "where")
KEYS = (*_AS_IN_A_TASK, "ready", "failed", "bundle", "bundle_id", "args")


def parse_services(table: object, place: Place, root: str, axes: Collection[str]) -> dict[str, Service]:
    """Each comes after those whose values it names."""
    tables = place.table(table)
    services = {}
    for name, given in tables.items():
        if not isinstance(name, str) or not re.fullmatch(NAME, name) or name in (*RESERVED, *axes):
            raise (place / name).error("a service's name is a word that is neither an axis's nor one of covey's own")
        services[name] = _markers(name, (place / name).table(given, KEYS), place / name)
    names = PlaceholderScope((), ("root", "scratch", "shared", "device"), services=services)
    for name, service in services.items():
        _complete(service, tables[name], place / name, root, names)
    named = {name: names.services_in(service.command.late) for name, service in services.items()}
    ordered = {name: services[name] for name in in_order_of_needs(named, place)}
    for name, service in ordered.items():
        service.per_device |= any(ordered[other].per_device for other in named[name])
    return ordered


def _markers(name: str, table: Mapping[str, Any], place: Place) -> Service:
    ready, failed = (
        [scalars.regex(*item).pattern for item in (place / key).each(table.get(key, []))] for key in ("ready", "failed")
    )
    if "ready" not in table:
        raise place.error("add `ready`: a regex for what it prints once it can be used, or [] not to wait")
    return Service(name, Command(b""), ready, failed)


def _complete(service: Service, table: Mapping[str, Any], place: Place, root: str, names: PlaceholderScope) -> None:
    fields = parse_fields({key: table[key] for key in _AS_IN_A_TASK if key in table}, place, names)
    if ("run" in table) == ("bundle" in table):
        raise place.error("a service has either `run`, or an app's `bundle`")
    if "run" in table and (idle := sorted(table.keys() & {"args", "bundle_id"})):
        raise (place / idle[0]).error("this is for a `bundle`")
    lookup = root_lookup(root)
    base = to_bytes(root)
    command = service.command

    def path(template: Template) -> bytes:
        return text if (text := template.join(lookup)).startswith(b"\0") else os.path.join(base, text)

    if "run" in fields:
        command.argv, command.script = fields["run"].fill(lookup)
    else:
        fields["args"] = [names.template(*item) for item in (place / "args").each(table.get("args", []))]
        command.argv = [template.join(lookup) for template in fields["args"]]
        service.bundle = path(names.early().path(table["bundle"], place / "bundle"))
        service.bundle_id = scalars.string(table.get("bundle_id", ""), place / "bundle_id")
    command.cwd = path(fields["cwd"]) if "cwd" in fields else base
    command.env = {name: value.join(lookup) for name, value in fields.get("env", {}).items()}
    command.late = sorted({ref.dotted for ref in refs_in(fields) if ref.is_late})
    service.inputs = [os.path.join(glob_escape(base), each.glob(lookup)) for each in fields.get("inputs", ())]
    program = (
        os.path.join(command.cwd, command.argv[0]) if "run" in fields and b"/" in b"".join(command.argv[:1]) else b""
    )
    service.inputs += [
        glob_escape(own)
        for own in (service.bundle, program * program.startswith(base + b"/"))
        if own and b"\0" not in own
    ]
    service.timeout = fields.get("timeout") or service.timeout
    service.grace = fields.get("grace", service.grace)
    service.on_device = bool(service.bundle) or fields.get("where") == "device"
    service.per_device = service.on_device or any(name.startswith(DEVICE_PREFIX) for name in command.late)
