"""`covey run` and `covey list`."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from covey.api import running
from covey.api.arguments import Store, selection_of, server_at, state_folder, stored_run
from covey.api.options import earlier_run
from covey.cli import options
from covey.cli.group import DeferredSignals
from covey.cli.output import ReportOutput
from covey.model.errors import CoveyError, InputError, RunError
from covey.model.events import Event, Listener, RunStarted
from covey.reports.live import ProgressDisplay
from covey.reports.text import printable
from covey.store.liveness import hold_for_reports
from covey.store.run import Run, request_of
from covey.suite.plan import Plan
from covey.suite.suite import SUITE_FILE, Suite, load

if TYPE_CHECKING:
    from covey.client.runs import ServerClient


@click.command("run", cls=options.CommandWithArgv)
@options.selection
@click.option("--input", "inputs", multiple=True, metavar="GLOB", help="The `inputs` of the command after --.")
@click.option("-j", "--jobs", type=int, metavar="N", help="Tasks at once on a worker. [default: its cores]")
@click.option("--resume", is_flag=True, help="Go on with the last run, after any kind of end.")
@click.option("--failed", is_flag=True, help="Run what was red in the last run.")
@click.option("--run", metavar="RUN", help="With --resume or --failed: this run, not the last.")
@click.option("--repeat", type=int, metavar="N", help="Run each selected task N times, to find flaky ones.")
@click.option("--cache", "cache_all", is_flag=True, help="Reuse each result whose task has read nothing that changed.")
@click.option("--verify-cache", is_flag=True, help="As --cache, but run each hit too, and fail if one differs.")
@click.option("--no-cache", "cache", flag_value=False, default=True, help="Run tasks even if the cache has them.")
@click.option("--max-failures", type=int, metavar="N", help="Stop after N red tasks.")
@click.option("--timeout", metavar="TIME", help="The limit for every task, such as 90s or 5m.")
@click.option("--retries", type=int, metavar="N", help="Further attempts after fail or timeout.")
@click.option("--isolate", is_flag=True, help="Give every task `isolate = true`.")
@options.resources
@options.cluster
@options.batch
@click.option("--linger", metavar="TIME", help="How long tasks on ssh hosts go on while this coordinator is away.")
@click.option("--wait", metavar="TIME", help="How long a task waits for a worker that can take it. [default: 60s]")
@click.option("--interface", metavar="NAME|NETWORK", help="Where gangs meet, such as ib0 or 10.0.0.0/24.")
@options.state
@click.option("--detach", is_flag=True, help="On a server: print the run's number, and leave it to go on.")
@options.naming
@click.option(
    "--notify",
    multiple=True,
    metavar="NAME",
    callback=options.split_commas,
    help="On a server: tell this destination of its end.",
)
@click.option("--notify-on", metavar="end|newly-red", help="When to tell it. [default: end]")
@options.reports
def run_command(
    suite: str | None,
    axes: Sequence[str],
    tests: Sequence[str],
    inputs: Sequence[str],
    command: list[str] | None,
    detach: bool,
    **arguments: Any,
) -> int:
    """Run a suite's tasks, or one command over the axes given with -a.

    \b
    Examples:
      covey run --tests ctest=build
      covey run -s cc=gcc,tcc --junit report.xml
      covey run -a n=1..100 -a mode=fast,safe -- ./check --seed {n} --{mode}
    """
    output = ReportOutput(arguments)
    names_suite = suite is not None or command is not None or axes or tests
    uses_earlier_suite = (arguments["resume"] or arguments["failed"]) and not names_suite
    if inputs and command is None and not tests:
        raise InputError("--input is for a command after --; in a suite, give the task `inputs`")
    sort = _needs_fixed_order(arguments)
    loaded = None if uses_earlier_suite else _suite(suite, axes, tests, command, sort, inputs)
    server = server_at(arguments["on"])
    state = server or state_folder(arguments["state"], loaded.root if loaded else ".")
    resumed = earlier_run(loaded, state, arguments["run"]) if arguments["resume"] else None
    output.load_baseline(state, resumed)
    if resumed and not server and click.get_current_context().get_parameter_source("on") is ParameterSource.DEFAULT:
        _offer_workers_of(resumed, arguments)
    naming = {key: arguments.pop(key) for key in ("description", "priority", "notify", "notify_on")}
    if server:
        return _run_on_server(server, loaded, output, detach, arguments | naming)
    if given := [name for name, value in {**naming, "detach": detach or None}.items() if value not in (None, [])]:
        raise InputError(f"--{given[0].replace('_', '-')} is for a run on a server; add --on URL")
    return run_and_report(lambda on_event: running.run(loaded, on_event=on_event, **arguments), output, state)


def _offer_workers_of(resumed: Run, arguments: dict[str, Any]) -> None:
    """Asks whether a run is to go on where it ran before, and if so adds those options. It asks only on a terminal."""
    request = request_of(resumed)
    if "--on" not in request.placement or resumed.state == "running":
        return
    was = printable(f"Run {resumed.number} ran with {shlex.join(request.placement)}")
    if request.launcher or not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        launcher = f", under {printable(shlex.join(request.launcher))}" if request.launcher else ""
        print(f"note: {was}{launcher}; without --on it goes on here", file=sys.stderr)
    elif click.confirm(f"{was}. Go on there?", default=True, err=True):
        context = click.get_current_context()
        for name, value in run_command.make_context("run", list(request.placement)).params.items():
            if name in arguments and context.get_parameter_source(name) is ParameterSource.DEFAULT:
                arguments[name] = value


def _run_on_server(
    client: ServerClient, suite: Suite | None, output: ReportOutput, detach: bool, arguments: dict[str, Any]
) -> int:
    """Does `covey run --on URL`, and returns the exit status."""
    from covey.api import submitting

    local = ("memory", "gpus", "state", "scratch", "linger", "max_workers", "batch_option")
    submitting.refuse_local_options(**{name: arguments.pop(name) for name in local})
    del arguments["on"], arguments["ship"]
    if not detach:
        return run_and_report(lambda on_event: submitting.run(client, suite, on_event, None, arguments), output, client)
    if option := output.first_option():
        raise InputError(f"--detach returns before there is a report; give {option} to `covey watch`")
    with contextlib.closing(ProgressDisplay(sys.stderr, output.verbosity)) as live:
        number = submitting.submit(client, suite, live, **arguments).number
    if output.verbosity >= 0:
        hint = f"See {client.url}/runs/{number}, or: covey watch {number} --on {client.url}"
        print(hint, file=sys.stderr, flush=True)
    print(number)
    return 0


def run_and_report(
    work: Callable[[Listener], Run], output: ReportOutput, state: Store, defers_signals: bool = True
) -> int:
    """Calls `work` with a listener that shows the run's progress, and then reports on it. Returns the exit status."""
    signals = DeferredSignals()
    live = ProgressDisplay(output.stream, output.verbosity)
    number = None
    holds = contextlib.ExitStack()

    def on_event(event: Event) -> None:
        nonlocal number
        if type(event) is RunStarted:
            number = event.run
            signals.armed = defers_signals
            if isinstance(state, str):
                holds.enter_context(hold_for_reports(state, number))
            output.clear_files()
        live(event)

    with holds:
        try:
            with contextlib.closing(live):
                run = work(on_event)
        except RunError as error:
            if number and not getattr(error, "is_out_of_reach", False):  # report what the store still has
                with contextlib.suppress(CoveyError):
                    output.finish(stored_run(number, state), live.has_printed)
            raise
        status = output.finish(run, live.has_printed)
    if signals.received:
        return 128 + signals.received[0]
    return status


@click.command("list", cls=options.CommandWithArgv)
@options.selection
@options.state
def list_command(
    suite: str | None,
    axes: Sequence[str],
    tests: Sequence[str],
    command: list[str] | None,
    state: str | None,
    **arguments: Any,
) -> None:
    """Print the id of each task that `run` would run.

    \b
    Example:
      covey list -k '*tcc*'
    """
    if axes and command is None:
        command = ["true"]
    loaded = _suite(suite, axes, tests, command, _needs_fixed_order(arguments))
    store = state_folder(state, loaded.root)
    plan = Plan(loaded, selection_of(**arguments, state=store), {})
    warnings: list[str] = []
    ids = running.ids_of(plan, store, warnings.append)
    sys.stdout.writelines(f"{printable(id) if plan.has_tests else id}\n" for id in ids)
    sys.stdout.flush()
    for warning in warnings + plan.warnings():
        print(f"warning: {printable(warning)}", file=sys.stderr)


def _needs_fixed_order(arguments: dict[str, Any]) -> bool:
    return arguments["shard"] is not None or arguments["sample"] is not None


def _suite(
    path: str | None,
    axes: Sequence[str],
    tests: Sequence[str],
    command: list[str] | None,
    sort: bool,
    inputs: Sequence[str] = (),
) -> Suite:
    """Returns the suite that a command line means: that of --tests, of a command after --, or of a file."""
    if tests:
        from covey.suite.ad_hoc import tests_suite

        if path is not None or axes:
            raise InputError("--tests stands in place of a suite and of -a; for a matrix, give a suite's task `tests`")
        return tests_suite(tests, command or (), inputs)
    if command is not None:
        from covey.suite.ad_hoc import ad_hoc_suite, doubts_about

        if path is not None:
            hint = "quote a glob in -a, so that the shell leaves it alone" if axes else "give a suite or a command"
            raise InputError(f"{path} stands before --, where nothing but options may; {hint}")
        if not command:
            raise InputError("there is no command after --")
        for warning in doubts_about(axes):
            print(f"warning: {printable(warning)}", file=sys.stderr)
        return ad_hoc_suite(axes, command, sort, inputs)
    if axes:
        raise InputError("-a needs a command after --; to choose values of a suite's axis, use -s")
    if path is None and not os.path.exists(SUITE_FILE):
        raise InputError(f"there is no {SUITE_FILE} here; name a suite, make one with `covey init`, or add -- COMMAND")
    return load(path or SUITE_FILE)
