"""Computes a digest of how messages are encoded: their fields, types, tags and defaults, at every depth."""

import hashlib

from msgspec import NODEFAULT, inspect, msgpack


def fingerprint(*types: object) -> str:
    """Returns a digest of the types, which is the same on every version of Python."""
    structs: dict[type, str] = {}
    roots = [_describe(info, structs) for info in inspect.multi_type_info(types)]
    text = "\n".join([*roots, *sorted(structs.values())])
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _describe(info: inspect.Type, structs: dict[type, str]) -> str:
    """Describes a type. A struct may contain itself, so only its name is returned, and the rest goes into `structs`."""
    match info:
        case inspect.StructType():
            if info.cls not in structs:
                structs[info.cls] = ""
                structs[info.cls] = _describe_struct(info, structs)
            return info.cls.__name__
        case inspect.UnionType():
            parts = sorted(_describe(each, structs) for each in info.types)
        case inspect.TupleType():
            parts = [_describe(each, structs) for each in info.item_types]
        case inspect.CollectionType():
            parts = [_describe(info.item_type, structs)]
        case inspect.DictType():
            parts = [_describe(info.key_type, structs), _describe(info.value_type, structs)]
        case inspect.EnumType():
            parts = [f"{member.name}={member.value!r}" for member in info.cls]
        case inspect.LiteralType():
            parts = sorted(map(repr, info.values))
        case _:
            parts = []
    return f"{type(info).__name__}[{', '.join(parts)}]"


def _describe_struct(info: inspect.StructType, structs: dict[type, str]) -> str:
    fields = [f"{field.encode_name}: {_describe(field.type, structs)} = {_default(field)}" for field in info.fields]
    return f"{info.cls.__name__} tag={info.tag} array={info.array_like} ({', '.join(fields)})"


def _default(field: inspect.Field) -> str:
    """Describes a field's default, which counts since a field that has it is left out of a message."""
    if field.default_factory is not NODEFAULT:
        return msgpack.encode(field.default_factory()).hex()
    return "required" if field.default is NODEFAULT else msgpack.encode(field.default).hex()
