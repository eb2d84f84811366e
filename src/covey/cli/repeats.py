"""Warns of an option that takes one value and is given several, since click drops all but the last in silence."""

import contextlib
import itertools
import os
import sys

import click


def warn_of_repeats(group: click.Group, arguments: list[str]) -> None:
    """A mistake in the arguments is left for the command to report."""
    words = list(itertools.takewhile("--".__ne__, arguments))
    if sum(word.startswith("-") for word in words) < 2 or "_COVEY_COMPLETE" in os.environ:
        return
    with contextlib.suppress(click.ClickException, OSError):
        os.getcwd()  # no module can be imported in a folder that has gone
        command: click.Command | None = group
        context = click.Context(group)
        while isinstance(command, click.Group) and words:
            command = command.get_command(context, words.pop(0))
        if command:
            _, _, given = command.make_parser(click.Context(command)).parse_args(words)
            for warning in _warnings([each for each in given if isinstance(each, click.Option)]):
                print(f"warning: {warning}", file=sys.stderr)


def _warnings(given: list[click.Option]) -> list[str]:
    by_name: dict[str | None, list[click.Option]] = {}
    for option in given:
        if not (option.multiple or option.count):
            by_name.setdefault(option.name, []).append(option)
    warnings = []
    for options in by_name.values():
        spellings = list(dict.fromkeys(option.opts[-1] for option in options))
        if len(spellings) > 1:
            warnings.append(f"{' and '.join(spellings)} exclude each other, and only the last counts")
        elif len(options) > 1 and not options[0].is_flag:
            warnings.append(f"{spellings[0]} is given {len(options)} times, and only the last counts")
    return warnings
