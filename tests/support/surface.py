"""Lists what a release promises, one line for each thing: its public names, and the form of what it stores.

`python -P tests/support/surface.py >tests/releases/COMMIT.txt` records a release.
"""

import enum
import inspect
import re

import click
import msgspec
import msgspec.inspect as types

import covey
from covey.backends.dask.nodes import JoinInfo
from covey.cli.group import covey as command_line
from covey.client.bundle import SuiteBundle
from covey.client.connection import SavedLogin
from covey.coordinator import cache_keys, resume, run
from covey.devices.locks import LockInfo, UndoLog
from covey.files import host_parts
from covey.judge import verdict
from covey.model import failure
from covey.model.attempt import Attempt, Case
from covey.model.control import DEFAULT_STOP_REASON, ControlReply, ControlRequest
from covey.model.device import Device
from covey.model.matrix import Matrix
from covey.model.request import RunRequest
from covey.model.result import TaskRecord
from covey.model.task import Task
from covey.protocol import http, journal
from covey.server.summary import RunSummary
from covey.store import writer
from covey.suite.schema import suite_schema

STORED = {
    "attempt": Attempt,
    "bundle": SuiteBundle,
    "case": Case,
    "control reply": ControlReply,
    "control request": ControlRequest,
    "device": Device,
    "device lock": LockInfo,
    "device undo log": UndoLog,
    "join file": JoinInfo,
    "journal entry": journal.JournalEntry,
    "login": SavedLogin,
    "matrix": Matrix,
    "record": TaskRecord,
    "request": RunRequest,
    "run summary": RunSummary,
    "task": Task,
    "upload": http.UploadParts,
    **{f"event {name}": kind for name, kind in journal._KINDS.items()},
}
"""What lasts on a disk, or passes between two releases. A class may be renamed or moved, but its label here stays."""

SENTENCES = {
    "stop reason of a broken run": run.BROKEN,
    "stop reason of a waiting run": writer.NOT_BEGUN,
    "warning after a crash": run.AFTER_CRASH,
    "warning after a restart": run.AFTER_RESTART,
    "start of a warning about dropped results": resume.DROPPED,
    "default stop reason": DEFAULT_STOP_REASON,
    "reason of a task with red cases": verdict.RED_CASES_REASON.replace("{others}", verdict.MORE_RED_CASES),
    "separator of reasons": repr(verdict.REASON_SEPARATOR),
    "cache key part for the definition": cache_keys.DEFINITION_PART,
    "cache key part for the platform": host_parts.PLATFORM_PART,
    "cache key part for judging": host_parts.JUDGING_PART,
    "cache key part for shipping": cache_keys.SHIPPED_PART,
    **{f"kind of failure {name}": text for name, text in vars(failure).items() if re.fullmatch("[A-Z][A-Z_]+", name)},
}
"""Texts that are stored, and that covey later compares."""

MADE_BY_COVEY = ("Lease", "Result", "Run", "Server", "ServerRun")
"""Programs get these from functions, so their constructors are no promise."""


def surface():
    lines = {*python_api(), *commands(command_line, "covey"), *routes()}
    schema = suite_schema()
    lines.update(schema_fields(schema, "suite ", schema))
    for label, kind in STORED.items():
        lines.update(stored_fields(types.type_info(kind), f"stored {label}", ()))
    lines.update(f"sentence {label}: {text}" for label, text in SENTENCES.items())
    return sorted(lines)


def python_api():
    named = {name: getattr(covey, name) for name in covey.__all__}
    named |= {f"tvm.{name}": getattr(covey.tvm, name) for name in covey.tvm.__all__}
    for name, value in named.items():
        label = f"python covey.{name}"
        yield label
        if inspect.isclass(value):
            yield from members(value, label)
        elif inspect.isfunction(value):
            yield from parameters(value, label)


def members(kind, label):
    own = [base for base in kind.__mro__ if base.__module__.startswith("covey")]
    for name in {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}:
        if not name.startswith("_"):
            yield f"{label}.{name}"
            if inspect.isfunction(method := getattr(kind, name, None)):
                yield from parameters(method, f"{label}.{name}")
    if issubclass(kind, enum.Enum):
        yield from (f"{label} value {each.value}" for each in kind)
    elif issubclass(kind, msgspec.Struct):
        fields = enumerate(kind.__struct_fields__)
        yield from (f"{label}({name}) at {place}" for place, name in fields if not name.startswith("_"))
    elif kind.__name__ not in MADE_BY_COVEY and any("__init__" in vars(base) for base in own):
        yield from parameters(kind.__init__, label)


def parameters(function, label):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        name = f"{label}({'**' if each.kind is each.VAR_KEYWORD else '*' if each.kind is each.VAR_POSITIONAL else each.name})"
        yield name
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name} at {place}"
        if each.default is not each.empty:
            yield f"{name} is optional"


def commands(command, label):
    yield f"command {label}"
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    yield from (f"command {label} argument {place}" for place in range(len(arguments)))
    for option in command.params:
        if isinstance(option, click.Option):
            takes = "" if option.is_flag or option.count else " VALUE"
            yield from (f"command {label} {spelling}{takes}" for spelling in option.opts + option.secondary_opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{label} {name}")


def schema_fields(schema, path, document, above=()):
    """Yields the path of each key that a JSON Schema allows, and each word that it lists."""
    if reference := schema.get("$ref"):
        target = document
        for key in reference.split("/")[1:]:
            target = target[key]
        if reference not in above:
            yield from schema_fields(target, path, document, (*above, reference))
    yield from (f"{path} = {word}" for word in schema.get("enum", ()))
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from schema_fields(inner, f"{path}.{key}", document, above)
    if isinstance(schema.get("additionalProperties"), dict):
        yield from schema_fields(schema["additionalProperties"], f"{path}.*", document, above)
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ()), schema.get("items")):
        if inner:
            yield from schema_fields(inner, path, document, above)


def routes():
    from covey.server.web.app import application

    app = application(None)
    yield from (f"route {method} {route.path_format}" for route in app.routes for method in route.methods)
    document = app.openapi_schema.to_schema()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            label = f"route {method.upper()} {path}"
            yield from (f"{label} ?{each['name']}" for each in operation.get("parameters", ()) if each["in"] == "query")
            bodies = {"takes": operation.get("requestBody", {})}
            bodies |= {f"gives {status}": body for status, body in operation["responses"].items() if status < "300"}
            for direction, body in bodies.items():
                for content in body.get("content", {}).values():
                    yield from schema_fields(content.get("schema", {}), f"{label} {direction} ", document)


def stored_fields(info, path, above):
    """Yields each field's path, with its place where the encoding goes by that, and each tag and enum value."""
    if isinstance(info, types.StructType):
        path += f"<{info.tag}>" if info.tag is not None else ""
        if above and info.cls in (*above, Task, Attempt):  # it has its lines elsewhere
            return
        for place, field in enumerate(info.fields):
            own = f"{path}[{place}:{field.name}]" if info.array_like else f"{path}.{field.encode_name}"
            yield own
            if not field.required:
                yield f"{own} is optional"
            yield from stored_fields(field.type, own, (*above, info.cls))
    elif isinstance(info, types.EnumType):
        yield from (f"{path} = {each.value}" for each in info.cls)
    elif isinstance(info, types.LiteralType):
        yield from (f"{path} = {value}" for value in info.values)
    else:
        inner = [getattr(info, name, None) for name in ("item_type", "key_type", "value_type")]
        for each in (*inner, *getattr(info, "types", ()), *getattr(info, "item_types", ())):
            if each is not None:
                yield from stored_fields(each, path, above)


if __name__ == "__main__":
    print(*surface(), sep="\n")
