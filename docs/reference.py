"""Writes fields.md from the suite's schema, options.md from the command line, and the generated keys of typed.py.

Tests hold them up to date.
"""

import re
from pathlib import Path

import click

from covey.cli.group import covey
from covey.suite.axes import SOURCES
from covey.suite.fields import FIELDS

TYPED = Path(__file__).parents[1] / "src/covey/suite/typed.py"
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


def accepted(schema):
    """Returns the words for what a schema accepts."""
    if "enum" in schema:
        return [f"`{word}`".replace("False", "false") for word in schema["enum"]]
    if parts := schema.get("anyOf") or schema.get("allOf"):
        return list({choice: None for part in parts for choice in accepted(part)})
    kinds = schema.get("type", "object")
    if isinstance(kinds, list) and {"string", "number", "boolean"} <= {*kinds}:
        return ["text"]  # a number stands for its spelling
    return [TYPES.get(kind, "list") for kind in (kinds if isinstance(kinds, list) else [kinds])]


def keys_table(schema, without=(), topics=None):
    """Returns the Markdown table of a schema's keys, with a link for each key that `topics` has."""
    pages = {key: f" See [{page}]({page.lower()}.md)." for page in topics or () for key in topics[page].split()}
    rows = [
        (
            f"`{key}` (required)" if key in schema.get("required", ()) else f"`{key}`",
            ", ".join(accepted(each)),
            each["description"] + pages.get(key, ""),
        )
        for key, each in schema["properties"].items()
        if key not in without
    ]
    return table(["key", "takes", "meaning"], rows)


def fields_page():
    from covey.suite.schema import suite_schema  # only now, since it loads the typed.py that this script writes

    schema = suite_schema()
    tables = schema["definitions"]
    *sources, last_source = [f"`{key}`" for key in SOURCES]
    devices = schema["properties"]["devices"]["additionalProperties"]["anyOf"]
    common = {
        key: each for key, each in devices[0]["properties"].items() if all(key in d["properties"] for d in devices)
    }
    common["kind"] = {**common["kind"], "enum": [each["properties"]["kind"]["enum"][0] for each in devices]}
    parts = [
        "# Fields",
        "Every key of a `covey.toml`; [Suites](suites.md) says how they work together. Where a key takes `false`,"
        " that takes back what it inherits.",
        keys_table(schema),
        "## Axes",
        f"An axis is a list of values, or a table with one of {', '.join(sources)} and {last_source}.",
        keys_table(tables["AxisTable"]),
        "## Tasks and defaults",
        keys_table(tables["TaskFields"], topics=TOPICS),
        "### In `results`",
        keys_table(tables["ResultsFields"]),
        "### In `gang`",
        keys_table(tables["GangFields"]),
        "### In a rule's `when`",
        "Any other key is an axis, with patterns for its values.",
        keys_table(tables["RuleFields"]["properties"]["when"]),
        "## Checks",
        "A [check](workers.md#checks) is a command, or a table.",
        keys_table(tables["CheckTable"]),
        "## Services",
        keys_table(tables["ServiceFields"]),
        "## Devices",
        keys_table({"properties": common, "required": ["kind"]}),
    ]
    for device in devices:
        parts += [f"### Of the kind `{device['properties']['kind']['enum'][0]}`", keys_table(device, common)]
    return parts


def commands(group=covey, context=None):
    """Yields the context of each command that does something."""
    context = context or click.Context(group, info_name="covey")
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        own = click.Context(command, context, name)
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
        parts += [f"## {context.command_path}", f"`{usage}`: {about}"]
        if rows:
            parts.append(table(["option", "meaning"], rows))
    return parts


def pages():
    """Returns the text of each page, by its name."""
    note = "<!-- Written by `make docs`. -->"
    return {
        name: "\n\n".join([note, *page()]) + "\n" for name, page in (("fields", fields_page), ("options", options_page))
    }


def typed_module():
    """Returns the text of typed.py, with the keys of its generated classes as sources and fields declare them."""
    text = TYPED.read_text()
    sources = {key: source for key, source in SOURCES.items() if key != "values"}  # `Suite.axis` has that parameter
    for name, declarations in {"_GeneratedSourceKeys": sources, "_GeneratedTaskKeys": FIELDS}.items():
        body = re.search(rf"class {name}\(.*\n.*\n\n((?:    .*\n)+)", text)
        lines = [f"    {key}: {declaration.takes}\n" for key, declaration in declarations.items()]
        text = text[: body.start(1)] + "".join(lines) + text[body.end(1) :]
    return text


if __name__ == "__main__":
    TYPED.write_text(typed_module())
    for name, text in pages().items():
        Path(__file__).with_name(f"{name}.md").write_text(text)
