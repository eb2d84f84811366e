"""`covey completion`, and what a shell offers at a Tab. It runs none of a suite's commands, and asks no server."""

import contextlib
import functools
import heapq
import os
import re
from collections.abc import Callable, Iterable, Iterator

import click
from click.shell_completion import (
    CompletionItem,
    FishComplete,
    ShellComplete,
    ZshComplete,
    add_completion_class,
    get_completion_class,
    split_arg_string,
)

from covey.api.arguments import stored_run
from covey.api.stored import list_runs
from covey.backends.spec import BACKENDS
from covey.model.errors import CoveyError
from covey.model.ids import unescape
from covey.model.matrix import samples
from covey.reports.text import printable
from covey.store.run import matrix_of
from covey.suite.axes import Axes
from covey.suite.reader import NotRecorded
from covey.suite.suite import SUITE_FILE, document_of, load

_MAX_OFFERED = 500
_MAX_VALUES = 100_000

Source = Callable[[click.Context, str], Iterable[str]]


@add_completion_class
class _BashCompleter(ShellComplete):
    """Completion for bash. click's own uses words that bash has cut at each =, and does not quote what it inserts."""

    name = "bash"
    source_template = """%(complete_func)s() {
    local reply
    COMPREPLY=()
    while IFS= read -r reply; do
        [ -z "$reply" ] || COMPREPLY+=("$reply")
    done < <(COVEY_LINE=${COMP_LINE:0:COMP_POINT} COVEY_WORD=$2 %(complete_var)s=bash_complete "$1")
}
complete -o default -F %(complete_func)s %(prog_name)s"""

    def get_completion_args(self) -> tuple[list[str], str]:
        _, *words, last = split_arg_string(os.environ["COVEY_LINE"] + "x")
        return words, last[:-1]

    def complete(self) -> str:
        line = os.environ["COVEY_LINE"]
        word = os.environ["COVEY_WORD"]
        words, typed = self.get_completion_args()
        quote = line.removesuffix(word)[-1:].strip("=: ")
        value = typed.partition("=")[2] if typed.startswith("--") and "=" in typed else typed
        # bash replaces only `word`: what follows the last = or the open quote.
        kept = len(value) - len(split_arg_string(f"{quote}{word}x")[-1]) + 1
        endings = (item.value[kept:] for item in self.get_completions(words, typed) if item.type == "plain")
        return "\n".join(_quoted(ending, quote) for ending in endings)


class _WholeWordCompleter(ShellComplete):
    """Completion for the shells that replace all of a word such as `--select=cc=t`."""

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        items = super().get_completions(args, incomplete)
        if option := re.match(r"--[\w-]+=", incomplete):
            return [CompletionItem(option[0] + item.value, item.type) for item in items]
        return items


@add_completion_class
class _ZshCompleter(_WholeWordCompleter, ZshComplete):
    """Completion for zsh."""


@add_completion_class
class _FishCompleter(_WholeWordCompleter, FishComplete):
    """Completion for fish. click's own script cuts a word at its first comma."""

    source_template = """function %(complete_func)s
    set -l offered (env COMP_WORDS=(commandline -cp) COMP_CWORD=(commandline -t) %(complete_var)s=fish_complete covey)
    if test -n "$offered"
        string join \\n -- $offered
    else
        __fish_complete_path (commandline -t)
    end
end
complete --no-files --command %(prog_name)s --arguments '(%(complete_func)s)'"""

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.value}\t{item.help or ''}".rstrip() if item.type == "plain" else ""


def _quoted(text: str, quote: str) -> str:
    if quote == "'":
        return text.replace("'", "'\\''")
    return re.sub(r'([$`"\\])' if quote == '"' else r"([^\w@%+=:,./-])", r"\\\1", text)


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion_command(shell: str) -> None:
    """Print the script that lets a shell complete commands, options, values and ids.

    \b
    Examples:
      eval "$(covey completion bash)"
      covey completion fish >~/.config/fish/completions/covey.fish
    """
    completer = get_completion_class(shell)
    assert completer
    print(completer(click.get_current_context().find_root().command, {}, "covey", "_COVEY_COMPLETE").source())


def add_completions(command: click.Command) -> None:
    """Sets the completions of the command's parameters. Declared at each option, they would load in every run."""
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            add_completions(subcommand)
    for parameter in command.params:
        source = _SOURCES.get(parameter.name or "")
        takes_paths = bool(re.search("FILE|DIR|WHERE", parameter.metavar or "")) or source is _diff_sides
        if source or takes_paths:
            parameter.shell_complete = functools.partial(_complete, source, takes_paths)  # type: ignore[method-assign]


def _complete(source: Source | None, takes_paths: bool, context: click.Context, typed: str) -> list[CompletionItem]:
    found: set[str] = set()
    if source:
        with contextlib.suppress(CoveyError, OSError):
            found.update(text for text in source(context, typed) if text.startswith(typed))
    if not found:
        return [CompletionItem(typed, type="file")] if takes_paths else []
    # The last one stays, or the shell would insert more than all have in common.
    shown = dict.fromkeys([*heapq.nsmallest(_MAX_OFFERED, found), max(found)])
    return [CompletionItem(text) for text in shown if printable(text) == text and "\n" not in text]


def _axis_values(context: click.Context, typed: str) -> Iterator[str]:
    axis, _, listed = typed.partition("=")
    earlier = listed[: listed.rfind(",") + 1]
    suite = load(context.params.get("suite") or SUITE_FILE)
    document, place = document_of(suite)
    axes = Axes(document.get("axes", {}), place / "axes", suite.root)
    axes.may_read = False
    for name in [name for name in axes.sources if name.startswith(axis)]:
        values = ["all"]
        with contextlib.suppress(CoveyError):
            try:
                values += _values_in_last_run(context, name) if axes.sources[name].parents else axes.listing(name, {})
            except NotRecorded:
                values += _values_in_last_run(context, name)
        yield from (f"{name}={earlier}" + unescape(value).replace(",", "\\,") for value in values)


def _values_in_last_run(context: click.Context, axis: str) -> list[str]:
    spaces = matrix_of(stored_run(None, context.params.get("state"))).spaces.values()
    return [value for space in spaces for name, some in samples(space, _MAX_VALUES) if name == axis for value in some]


def _task_names(context: click.Context, _typed: str) -> Iterable[str]:
    document, place = document_of(load(context.params.get("suite") or SUITE_FILE))
    return place.table(document.get("tasks", {}))


def _task_ids(context: click.Context, _typed: str) -> Iterable[str]:
    if context.params.get("on") not in (None, "local"):
        return ()
    return matrix_of(stored_run(context.params.get("number"), context.params.get("state"))).ids()


def _run_numbers(context: click.Context, _typed: str) -> Iterable[str]:
    if context.params.get("on") or "state" not in context.params:
        return ()
    return (str(run.number) for run in list_runs(state=context.params["state"]))


def _diff_sides(context: click.Context, typed: str) -> Iterable[str]:
    axis, equals, _ = typed.partition("=")
    if not equals:
        return _run_numbers(context, typed)
    return [f"{axis}={value}" for value in _values_in_last_run(context, axis)]


def _backends_and_servers(context: click.Context, _typed: str) -> Iterable[str]:
    from covey.client.connection import logins

    takes_backends = any(each.name == "on" and each.metavar == "WHERE" for each in context.command.params)
    return [*(BACKENDS if takes_backends else ()), *logins()]


_SOURCES: dict[str, Source] = {
    "select": _axis_values,
    "tasks": _task_names,
    "on": _backends_and_servers,
    **dict.fromkeys(("id", "match"), _task_ids),
    **dict.fromkeys(("run", "runs", "number"), _run_numbers),
    **dict.fromkeys(("before", "after"), _diff_sides),
}
"""The function that lists the values of a parameter, by the parameter's name."""
