"""Parses [services]."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from covey.model.command import Command
from covey.model.device import DEVICE_PREFIX, Service
from covey.model.task import SETUP
from covey.model.text import to_bytes
from covey.suite import scalars
from covey.suite.fields import Fields, parse_fields
from covey.suite.graph import in_order_of_needs
from covey.suite.place import Place
from covey.suite.template import NAME, RESERVED, PlaceholderScope, Template, late_in, root_lookup
from covey.suite.typed import ServiceFields
from covey.system.walk import glob_escape


def parse_services(table: object, place: Place, root: str, of_suite: PlaceholderScope) -> dict[str, Service]:
    """Returns the services by name, each after those whose values it uses."""
    tables = place.table(table)
    services = {name: _declare(name, given, place / name, of_suite.axes) for name, given in tables.items()}
    scope = PlaceholderScope(
        (), ("root", "scratch", "shared", "device", SETUP), services=services, setups=of_suite.setups
    )
    for name, service in services.items():
        _complete(service, tables[name], place / name, root=root, scope=scope)
    used = {name: scope.services_in(service.command.late) for name, service in services.items()}
    ordered = {name: services[name] for name in in_order_of_needs(used, place)}
    for name, service in ordered.items():
        service.per_device |= any(ordered[other].per_device for other in used[name])
    return ordered


def _declare(name: str, given: object, place: Place, axes: Collection[str]) -> Service:
    """Returns a service with only its patterns, which are all that the placeholders of other services need."""
    if not isinstance(name, str) or not re.fullmatch(NAME, name) or name in (*RESERVED, *axes):
        raise place.error("a service's name is a word that is neither an axis's nor one of covey's own")
    table = place.table(given, ServiceFields.__annotations__)
    ready = scalars.regexes(table.get("ready", []), place / "ready")
    failed = scalars.regexes(table.get("failed", []), place / "failed")
    if "ready" not in table:
        raise place.error("add `ready`: a regex for what it prints once it can be used, or [] not to wait")
    return Service(name, Command(cwd=b""), ready, failed)


def _complete(service: Service, table: Mapping[str, Any], place: Place, root: str, scope: PlaceholderScope) -> None:
    """Sets the remaining fields of a service."""
    fields = Fields(parse_fields(table, place, scope))
    if ("run" in table) == ("bundle" in table):
        raise place.error("a service has either `run`, or an app's `bundle`")
    if fields.run and table.keys() & {"args", "bundle_id"}:
        raise (place / ("args" if "args" in table else "bundle_id")).error("this is for a `bundle`")
    lookup = root_lookup(root)
    base = to_bytes(root)
    command = service.command

    def path(template: Template) -> bytes:
        text = template.join(lookup)
        return text if text.startswith(b"\0") else os.path.join(base, text)

    command.cwd = path(fields.cwd) if fields.cwd else base
    arguments = [scope.template(*item) for item in place.each_of(table, "args")]
    if fields.run:
        command.argv, command.script = fields.run.fill(lookup)
        program = os.path.join(command.cwd, command.argv[0]) if command.argv and b"/" in command.argv[0] else b""
        own_file = program if program.startswith(base + b"/") else b""
    else:
        command.argv = [template.join(lookup) for template in arguments]
        service.bundle = own_file = path(scope.early().path(table["bundle"], place / "bundle"))
        service.bundle_id = scalars.string(table.get("bundle_id", ""), place / "bundle_id")
    command.env = {name: value.join(lookup) for name, value in (fields.env or {}).items()}
    command.late = late_in([vars(fields), arguments])
    service.inputs = [os.path.join(glob_escape(base), each.glob(lookup)) for each in fields.inputs or ()]
    if own_file and b"\0" not in own_file:
        service.inputs.append(glob_escape(own_file))
    service.timeout = fields.timeout or service.timeout
    service.grace = service.grace if fields.grace is None else fields.grace
    service.on_device = bool(service.bundle) or fields.where == "device"
    service.per_device = service.on_device or any(name.startswith(DEVICE_PREFIX) for name in command.late)
