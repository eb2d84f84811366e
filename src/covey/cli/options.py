"""The options that several commands share, as decorators, and the callbacks that parse them."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from covey.api.arguments import server_at
from covey.model.errors import InputError
from covey.system.extras import silence_libraries

Function = TypeVar("Function", bound=Callable[..., Any])


def all_of(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    """Returns one decorator that has the effect of these, written in this order."""

    def decorate(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _parse_select(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for argument in given:
        axis, equals, listed = argument.partition("=")
        if not equals:
            raise InputError(f"-s {argument}: write AXIS=VALUE, AXIS=V1,V2 or AXIS=all")
        values.setdefault(axis, []).extend(value.replace("\\,", ",") for value in re.split(r"(?<!\\),", listed))
    return values


def split_commas(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> list[str]:
    """Splits each value of an option at its commas."""
    return [name.strip() for argument in given for name in argument.split(",")]


def _parse_gpus(_context: click.Context, _option: click.Parameter, given: str | None) -> int | list[str] | None:
    if given is None:
        return None
    return int(given) if re.fullmatch("[0-9]{1,9}", given) else given.removesuffix(",").split(",")


def _parse_shard(_context: click.Context, _option: click.Parameter, given: str | None) -> tuple[int, int] | None:
    if given is None:
        return None
    if parts := re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", given):
        return int(parts[1]), int(parts[2])
    raise InputError(f"--shard {given}: write I/N with I from 1 to N, such as 2/4")


def _prepare_backend(context: click.Context, _option: click.Parameter, given: str) -> str:
    if given != "local":
        silence_libraries()
    if given == "mpi" and not context.resilient_parsing:  # here, so that only rank 0 reads the suite or complains
        from covey.backends.spec import backend_spec

        backend_spec(given)
    return given


on = click.option("--on", default="local", metavar="WHERE", callback=_prepare_backend, is_eager=True,
                  help="local, ssh:HOSTS, slurm, dask, mpi, a Dask address or join file, or a URL.")  # fmt: skip

cluster = all_of(
    on,
    click.option("--only", multiple=True, metavar="LABEL=VALUE|GROUP", help="Only the workers with this label."),
    click.option("--ship", is_flag=True, help="Send tasks their files even where workers see the suite's folder."),
)

batch = all_of(
    click.option("--max-workers", type=int, metavar="N", help="With --on slurm: the most jobs at once. [default: 4]"),
    click.option("--batch-option", multiple=True, metavar="TEXT", help="An option of each job: --partition=gpu."),
)

resources = all_of(
    click.option("--memory", metavar="SIZE", help="What tasks with `memory` share. [default: all that covey may use]"),
    click.option("--gpus", metavar="N|I,J", callback=_parse_gpus, help="The GPUs, where they cannot be detected."),
    click.option("--scratch", metavar="DIR", help="Where {scratch} folders are made. [default: $TMPDIR]"),
)

match = click.option(
    "-k", "--match", multiple=True, metavar="GLOB", help="Only tasks whose whole id matches, or tests whose name does."
)

values_and_tasks = all_of(
    click.option("-s", "--select", multiple=True, metavar="AXIS=V1,V2|all", callback=_parse_select,
                 help="Only these values of an axis."),
    click.option("-t", "--task", "tasks", multiple=True, metavar="TASK", callback=split_commas, help="Only this task."),
)  # fmt: skip

selection = all_of(
    click.argument("suite", required=False, type=click.Path(readable=False)),
    click.option("-a", "--axis", "axes", multiple=True, metavar="AXIS=VALUES",
                 help="An axis for the command after --: a,b or '*.c' or 1..100 or 0..1..0.1 or @file or @-."),
    click.option("--tests", multiple=True, metavar="KIND=PATH",
                 help="The suite of ctest, gtest, pytest, lit or cargo there. Words after -- go to it."),
    values_and_tasks,
    match,
    click.option("--sample", type=int, metavar="N", help="Only N combinations of the axes, drawn at random."),
    click.option("--seed", type=int, metavar="N", help="Which ones --sample draws. [default: 0]"),
    click.option("--shard", metavar="I/N", callback=_parse_shard, help="Only every Nth task, from the Ith."),
    click.option("--timings", metavar="FILE|RUN", help="Balance the shards by the times in this --json file or run."),
)  # fmt: skip

state = click.option("--state", metavar="DIR", help="Where runs are stored. [default: $COVEY_STATE, or .covey]")


def store(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --state, and --on for a server's URL. The command gets either as `state`."""

    @state
    @click.option("--on", metavar="URL", help="The runs of this server.")
    @functools.wraps(command)
    def with_store(state: str | None, on: str | None, **arguments: Any) -> Any:
        server = server_at(on)
        if not server and on not in (None, "local"):
            raise InputError(f"--on {on}: write a server's URL with http:// or https://; any other run is stored here")
        if server and state:
            raise InputError("--state and --on name two places; give one")
        return command(state=server or state, **arguments)

    return with_store


naming = all_of(
    click.option("--name", metavar="TEXT", help="A name for the run, which may stand for its number."),
    click.option("--description", metavar="TEXT", help="On a server: more about the run."),
    click.option("--priority", type=int, metavar="N", help="On a server: of your runs, the highest goes first."),
)

fail_on = click.option("--fail-on", multiple=True, metavar="CHANGE,...", callback=split_commas,
                       help="The changes that give exit status 1, such as newly-red,added-red.")  # fmt: skip

threshold = click.option(
    "--threshold", default="2%", show_default=True, metavar="PERCENT", help="The least change of a metric that counts."
)

reports = all_of(
    click.option("--junit", multiple=True, metavar="FILE", help="Write JUnit XML."),
    click.option("--json", multiple=True, metavar="FILE", help="Write JSON Lines; - is standard output."),
    click.option("--csv", multiple=True, metavar="FILE", help="Write a table of the tasks, their values and metrics."),
    click.option("--html", multiple=True, metavar="FILE",
                 help="Write a page with the matrix, failures, metrics and timeline."),
    click.option("--trace", multiple=True, metavar="FILE", help="Write a trace for Perfetto."),
    click.option("--markdown", multiple=True, metavar="FILE", help="Write a summary for a pull request."),
    click.option("--baseline", metavar="FILE|RUN", help="Exit as `covey diff` from this --json file or run would."),
    fail_on,
    click.option("-q", "--quiet", is_flag=True, help="Show only failures and the last line."),
    click.option("-v", "--verbose", count=True, help="Show a line for every task; twice, its output too."),
)  # fmt: skip


class CommandWithArgv(click.Command):
    """A click command that passes what follows `--` as `command`, which is None if there is no `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else None
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = None if split is None else args[split + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "[SUITE | -- COMMAND...]"]
