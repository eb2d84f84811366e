"""What a shell offers at a Tab. It runs none of a suite's commands, and asks no server."""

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
from covey.backends.spec import NAMED
from covey.model.errors import CoveyError
from covey.model.ids import unescape
from covey.model.matrix import samples
from covey.reports.text import printable
from covey.store.run import matrix_of
from covey.suite.axes import Axes
from covey.suite.reader import NotRecorded
from covey.suite.suite import SUITE_FILE, load, parts_of

VARIABLE = "_COVEY_COMPLETE"
_MAX_OFFERED = 500
_MAX_VALUES = 100_000

Source = Callable[[click.Context, str], Iterable[str]]


@add_completion_class
class _Bash(ShellComplete):
    """click's own script goes by words that bash has cut at each =, and does not quote what it inserts."""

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
        (words, typed) = self.get_completion_args()
        quote = line.removesuffix(word)[-1:].strip("=: ")
        own = typed.partition("=")[2] if typed.startswith("--") and "=" in typed else typed
        # bash replaces only `word`: what follows the last = or the open quote.
        kept = len(own) - len(split_arg_string(f"{quote}{word}x")[-1]) + 1
        rests = (item.value[kept:] for item in self.get_completions(words, typed) if item.type == "plain")
        return "\n".join(_quoted(rest, quote) for rest in rests)


class _WholeWord(ShellComplete):
    """For shells that replace all of `--select=cc=t`."""

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        items = super().get_completions(args, incomplete)
        if option := re.match(r"--[\w-]+=", incomplete):
            return [CompletionItem(option[0] + item.value, item.type) for item in items]
        return items


@add_completion_class
class _Zsh(_WholeWord, ZshComplete):
    pass


@add_completion_class
class _Fish(_WholeWord, FishComplete):
    """click's own script cuts a word at its first comma."""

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


def script_for(shell: str, group: click.Command) -> str:
    kind = get_completion_class(shell)
    assert kind
    return kind(group, {}, "covey", VARIABLE).source()


def equip(command: click.Command) -> None:
    """Here and not at each option, so that no other run has to load this."""
    for each in command.commands.values() if isinstance(command, click.Group) else ():
        equip(each)
    for parameter in command.params:
        takes_paths = bool(re.search("FILE|DIR|WHERE", parameter.metavar or "")) or parameter.name in _SIDES
        if (source := _SOURCES.get(parameter.name or "")) or takes_paths:
            parameter.shell_complete = functools.partial(_offer, source, takes_paths)  # type: ignore[method-assign]


def _offer(source: Source | None, takes_paths: bool, context: click.Context, typed: str) -> list[CompletionItem]:
    found: set[str] = set()
    with contextlib.suppress(CoveyError, OSError):
        found.update(text for text in (source(context, typed) if source else ()) if text.startswith(typed))
    if not found:
        return [CompletionItem(typed, type="file")] if takes_paths else []
    # The last one stays, or the shell would insert more than all have in common.
    shown = dict.fromkeys([*heapq.nsmallest(_MAX_OFFERED, found), max(found)])
    return [CompletionItem(text) for text in shown if printable(text) == text and "\n" not in text]


def _values(context: click.Context, typed: str) -> Iterator[str]:
    axis, _, listed = typed.partition("=")
    earlier = listed[: listed.rfind(",") + 1]
    suite = load(context.params.get("suite") or SUITE_FILE)
    document, place = parts_of(suite)
    axes = Axes(document.get("axes", {}), place / "axes", suite.root)
    axes.may_read = False
    for name in [name for name in axes.sources if name.startswith(axis)]:
        values = ["all"]
        with contextlib.suppress(CoveyError):
            try:
                values += _of_last_run(context, name) if axes.sources[name].parents else axes.listing(name, {})
            except NotRecorded:
                values += _of_last_run(context, name)
        yield from (f"{name}={earlier}" + unescape(value).replace(",", "\\,") for value in values)


def _of_last_run(context: click.Context, axis: str) -> list[str]:
    spaces = matrix_of(stored_run(None, context.params.get("state"))).spaces.values()
    return [value for space in spaces for name, some in samples(space, _MAX_VALUES) if name == axis for value in some]


def _tasks(context: click.Context, _typed: str) -> Iterable[str]:
    document, place = parts_of(load(context.params.get("suite") or SUITE_FILE))
    return place.table(document.get("tasks", {}))


def _ids(context: click.Context, _typed: str) -> Iterable[str]:
    if context.params.get("on") not in (None, "local"):
        return ()
    return matrix_of(stored_run(context.params.get("number"), context.params.get("state"))).ids()


def _runs(context: click.Context, _typed: str) -> Iterable[str]:
    if context.params.get("on") or "state" not in context.params:
        return ()
    return (str(run.number) for run in list_runs(state=context.params["state"]))


def _sides(context: click.Context, typed: str) -> Iterable[str]:
    axis, equals, _ = typed.partition("=")
    return [f"{axis}={value}" for value in _of_last_run(context, axis)] if equals else _runs(context, typed)


def _places(context: click.Context, _typed: str) -> Iterable[str]:
    from covey.client.logins import logins

    takes_backends = any(each.name == "on" and each.metavar == "WHERE" for each in context.command.params)
    return [*(NAMED if takes_backends else ()), *logins()]


_SIDES = ("before", "after")
_SOURCES: dict[str, Source] = {
    "select": _values,
    "tasks": _tasks,
    "on": _places,
    **dict.fromkeys(("id", "match"), _ids),
    **dict.fromkeys(("run", "runs", "number"), _runs),
    **dict.fromkeys(_SIDES, _sides),
}
