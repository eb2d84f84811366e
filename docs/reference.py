"""Writes fields.md from the suite's schema, and options.md from the command line. A test holds both up to date."""

import re
from pathlib import Path

import click

from covey.cli.group import covey
from covey.suite.schema import suite_schema

TOPICS = {
    "Judging": "exit expect output exact scrub loose results",
    "Cache": "cache inputs tools",
    "Resources": "cpus memory gpus",
    "Workers": "labels rerun",
    "Devices": "device where",
    "Services": "services",
    "Gangs": "gang",
    "Metrics": "metrics",
    "Trees": "needs",
}
TYPES = {"string": "text", "integer": "integer", "number": "number", "boolean": "true or false", "object": "table"}


def row(*cells):
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def table(heads, rows):
    return "\n".join([row(*heads), "|---" * len(heads) + "|", *(row(*cells) for cells in rows)])


def choices(schema):
    if "enum" in schema:
        return [f"`{word}`".replace("False", "false") for word in schema["enum"]]
    if parts := schema.get("anyOf") or schema.get("allOf"):
        return list({choice: None for part in parts for choice in choices(part)})
    kinds = schema.get("type", "object")
    if isinstance(kinds, list) and {"string", "number", "boolean"} <= {*kinds}:
        return ["text"]  # a number stands for its spelling
    return [TYPES.get(kind, "list") for kind in (kinds if isinstance(kinds, list) else [kinds])]


def keys(schema, without=(), topics=None):
    pages = {key: f" See [{page}]({page.lower()}.md)." for page in topics or () for key in topics[page].split()}
    rows = [
        (
            f"`{key}`" + " (required)" * (key in schema.get("required", ())),
            ", ".join(choices(each)),
            each["description"] + pages.get(key, ""),
        )
        for key, each in schema["properties"].items()
        if key not in without
    ]
    return table(["key", "takes", "meaning"], rows)


def fields_page():
    schema = suite_schema()
    tables, devices = schema["definitions"], schema["properties"]["devices"]["additionalProperties"]["anyOf"]
    common = {
        key: each for key, each in devices[0]["properties"].items() if all(key in d["properties"] for d in devices)
    }
    common["kind"] = {**common["kind"], "enum": [each["properties"]["kind"]["enum"][0] for each in devices]}
    parts = [
        "# Fields",
        "Every key of a `covey.toml`; [Suites](suites.md) says how they work together. Where a key takes `false`,"
        " that takes back what it inherits.",
        keys(schema),
        "## Axes",
        "An axis is a list of values, or a table with one of `values`, `glob`, `range`, `lines` and `command`.",
        keys(tables["AxisTable"]),
        "## Tasks and defaults",
        keys(tables["TaskFields"], topics=TOPICS),
        "### In `results`",
        keys(tables["Results"]),
        "### In `gang`",
        keys(tables["Gang"]),
        "### In a rule's `when`",
        "Any other key is an axis, with patterns for its values.",
        keys(tables["Rule"]["properties"]["when"]),
        "## Checks",
        "A [check](workers.md#checks) is a command, or a table.",
        keys(tables["CheckTable"]),
        "## Services",
        keys(tables["ServiceFields"]),
        "## Devices",
        keys({"properties": common, "required": ["kind"]}),
    ]
    for device in devices:
        parts += [f"### Of the kind `{device['properties']['kind']['enum'][0]}`", keys(device, common)]
    return parts


def commands(group=covey, context=None):
    """The context of each command that does something."""
    context = context or click.Context(group, info_name="covey")
    for name in group.list_commands(context):
        own = click.Context(command := group.get_command(context, name), context, name)
        yield from commands(command, own) if isinstance(command, click.Group) else [own]


def options_page():
    parts = [
        "# Options",
        "Every command, as its `--help` has it; [Command line](command-line.md) says how to select tasks.",
    ]
    for context in commands():
        command = context.command
        about = " ".join(command.help.partition("\b")[0].split())
        usage = " ".join([context.command_path, *command.collect_usage_pieces(context)]).replace(" [OPTIONS]", "")
        records = [each.get_help_record(context) for each in command.params if isinstance(each, click.Option)]
        rows = [(f"`{flags}`", re.sub(r"\s*\[0<=x<=65535\]", "", " ".join(text.split()))) for flags, text in records]
        parts += [
            f"## {context.command_path}",
            f"`{usage}`: {about}",
            *[table(["option", "meaning"], rows)] * bool(rows),
        ]
    return parts


def pages():
    note = "<!-- Written by `make docs`. -->"
    return {
        name: "\n\n".join([note, *page()]) + "\n" for name, page in (("fields", fields_page), ("options", options_page))
    }


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(f"{name}.md").write_text(text)
