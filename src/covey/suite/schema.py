"""The JSON Schema of a suite file, from the types in `typed`.

msgspec's own generator refuses them: it allows a union only one kind of string, of list and of table.
"""

import os
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

from covey.devices.drivers import driver_of, kinds
from covey.suite import typed
from covey.suite.axes import SOURCES
from covey.suite.fields import FIELDS

Schema = dict[str, Any]

_SCALARS = {str: "string", os.PathLike: "string", int: "integer", float: "number", bool: "boolean"}
_SETTINGS: dict[type, object] = {str: typed.Word, list: typed.Words}


def suite_schema() -> Schema:
    tables: dict[str, Schema] = {}
    _schema(typed.SuiteFile, tables)
    top = tables.pop(typed.SuiteFile.__name__)
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "covey.toml", **top, "definitions": tables}


def _schema(kind: Any, tables: dict[str, Schema]) -> Schema:
    """Returns the schema of a type, and adds those of the TypedDicts within it to `tables`."""
    origin = get_origin(kind) or kind
    parts = get_args(kind)
    if origin is typing.Required:
        return _schema(parts[0], tables)
    if origin is Annotated:
        added: Schema = dict(("description", note) if isinstance(note, str) else note for note in parts[1:])
        if callable(added.get("enum")):  # the words are not known, or not read, on import
            added["enum"] = list(added["enum"]())
        if typing.is_typeddict(parts[0]) and added.keys() - {"description"}:
            return _table(parts[0], tables) | added
        plain = _schema(parts[0], tables)
        return ({"allOf": [plain]} if "$ref" in plain else plain) | added  # keys beside a $ref do not count
    if origin in (typing.Union, types.UnionType):
        return _either([_schema(part, tables) for part in parts if part != typed.Unchecked])
    if origin is Literal:
        return {"enum": parts}
    if origin is Sequence:
        return {"type": "array", "items": _schema(parts[0], tables)}
    if origin is Mapping:
        return {"type": "object", "additionalProperties": _schema(parts[1], tables)}
    if kind is typed.DeviceFields:
        return {"anyOf": [_device(name, tables) for name in kinds()]}
    if typing.is_typeddict(kind):
        tables[kind.__name__] = _table(kind, tables)
        return {"$ref": f"#/definitions/{kind.__name__}"}
    return {"type": _SCALARS[origin]}


def _either(choices: list[Schema]) -> Schema:
    """Returns the schema of a union. Scalars become one list of types, for which editors give shorter messages."""
    scalars = list({choice["type"]: None for choice in choices if choice.keys() == {"type"}})
    merged = [{"type": scalars if scalars[1:] else scalars[0]}] if scalars else []
    merged += [choice for choice in choices if choice.keys() != {"type"}]
    return {"anyOf": merged} if merged[1:] else merged[0]


def _table(kind: Any, tables: dict[str, Schema]) -> Schema:
    keys = {}
    for key, annotation in kind.__annotations__.items():
        if get_origin(annotation) not in (Annotated, typing.Required):
            annotation = Annotated[annotation, FIELDS[key].doc if key in FIELDS else SOURCES[key].doc]
        keys[key] = _schema(annotation, tables)
    required = {"required": sorted(kind.__required_keys__)} if kind.__required_keys__ else {}
    return {"type": "object", "properties": keys, "additionalProperties": False, **required}


def _device(kind: str, tables: dict[str, Schema]) -> Schema:
    table = _table(typed.DeviceFields, tables)
    driver = driver_of(kind)
    about = typed.DRIVER_SETTINGS.get(kind, {})
    table["properties"]["kind"]["enum"] = [kind]
    table["required"] += driver.REQUIRED
    for key, each in driver.SETTINGS.items():
        table["properties"][key] = _schema(Annotated[_SETTINGS.get(each, each), about.get(key, "")], tables)
    return table
