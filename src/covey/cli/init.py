"""`covey init` and `covey schema`, which help to write a suite."""

import json
import os
import shlex
from importlib import resources

import click

from covey.model.errors import InputError
from covey.reports.text import printable
from covey.suite.suite import SUITE_FILE


@click.command("init")
@click.argument("folder", default=".", type=click.Path(readable=False))
def init_command(folder: str) -> None:
    """Write a covey.toml for the tests of the project here, or else a small one to start from.

    \b
    Example:
      covey init && covey run
    """
    path = os.path.normpath(os.path.join(folder, SUITE_FILE))
    if os.path.lexists(path):
        raise InputError(f"{path} exists already and is left as it is; name another folder")
    from covey import runners

    found = filter(None, (runners.runner_class(kind).detect(folder) for kind in runners.kinds()))
    text = "\n".join(found).encode() or resources.files("covey.cli").joinpath("starter.toml").read_bytes()
    try:
        os.makedirs(folder, exist_ok=True)
        with open(path, "xb") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    print(printable(f"Wrote {path}. Try: covey run" + ("" if folder == "." else f" {shlex.quote(folder)}")))


@click.command("schema")
def schema_command() -> None:
    """Print the JSON Schema of covey.toml, for an editor.

    Name the file in the suite's first line, as `#:schema ./covey.schema.json`.

    \b
    Example:
      covey schema >covey.schema.json
    """
    from covey.suite.schema import suite_schema

    print(json.dumps(suite_schema(), indent=1))
