"""`covey show`, `covey report` and `covey runs`."""

import itertools
import os
import sys
import time
from collections.abc import Sequence

import click

from covey.api import stored
from covey.api.arguments import Store, server_of
from covey.cli import options
from covey.cli.output import Output
from covey.model.errors import InputError, suggest
from covey.model.ids import id_matcher, is_pattern, parse_task_id, split_id, task_id
from covey.model.result import Result
from covey.model.text import count, duration, join_truncated
from covey.model.verdict import NOT_RUN
from covey.reports.detail import one_line
from covey.reports.live import EventPrinter
from covey.reports.screen import wants_colour
from covey.reports.show import show_case, show_task
from covey.reports.table import padded, table, width
from covey.reports.text import PLAIN, Palette, shortened
from covey.store.run import Run, matrix_of, notable_results

_MAX_COMPARED = 5000


@click.command("show")
@click.argument("id")
@click.option("--run", "number", type=int, metavar="RUN", help="From this run. [default: the latest that has it]")
@click.option("--attempt", type=int, metavar="N", help="This attempt. [default: the last]")
@click.option("--rank", type=int, metavar="N", help="This member of a gang.")
@click.option("--stdout", "raw", flag_value="stdout", help="Print just the bytes of its standard output.")
@click.option("--stderr", "raw", flag_value="stderr", help="Print just the bytes of its standard error.")
@click.option("--out", metavar="DIR", help="Just copy the files of its {out} into a folder.")
@options.store
def show_command(
    id: str,
    number: int | None,
    attempt: int | None,
    rank: int | None,
    raw: str | None,
    out: str | None,
    state: Store,
) -> None:
    """Print all about a task or a case, and a line that reproduces it.

    \b
    Example:
      covey show 'exec[cc=tcc,prog=tests/a.c]'
    """
    runs = list[Run]()
    server = server_of(state)
    if number is None:
        runs += server.runs_meant() if server else stored.list_runs(state=state)[::-1]
    task, case_name = split_id(id)
    run, result = _find(task, runs or [stored.open_run(number, state=state)])
    if attempt is not None:
        try:
            result = result.attempt(attempt)
        except IndexError as error:
            raise InputError(f"{error}; it has {result.attempts}") from None
    if rank is not None:
        members = {member.rank: member.result for member in result.members()}
        if rank not in members:
            known = f"its ranks are 0 to {len(members) - 1}" if members else "it is no gang, or did not start"
            raise InputError(f"{result.id} has no rank {rank}; {known}")
        if out:
            raise InputError("--out copies the files of all members, each rank's in a folder; leave --rank out")
        result = members[rank]
    paint = Palette(wants_colour(sys.stdout))
    if out:
        from covey.reports.tree import write_out

        write_out(result, os.fsencode(out))
    elif raw:
        sys.stdout.buffer.write(getattr(result, raw))
    elif case_name is None:
        print("\n".join(show_task(run, result, paint)))
    else:
        cases = {case.name: case for case in result.cases()}
        meant = [case_name] if case_name in cases else [*filter(id_matcher([case_name]), cases)]
        if meant[1:]:
            raise InputError(f"{id} is not one case's id; it could mean {join_truncated(meant, 5)}")
        if not meant:
            nearest = suggest(case_name, itertools.islice(cases, _MAX_COMPARED))
            raise InputError(f"{result.id} has no case {case_name!r}; {nearest}")
        print("\n".join(show_case(run, result, cases[meant[0]], paint)))


def _find(id: str, runs: list[Run]) -> tuple[Run, Result]:
    """Axes may come in any order, and a pattern will do if it matches one task of the latest run."""
    for run, spelling in itertools.product(runs, dict.fromkeys([id, task_id(*parse_task_id(id))])):
        try:
            return run, run.result(spelling)
        except KeyError:
            continue
    latest = runs[0]
    matches = id_matcher([id if is_pattern(id) else f"*{id}*"])
    similar = list(itertools.islice(filter(matches, matrix_of(latest).ids()), _MAX_COMPARED))
    if id in similar:
        raise InputError(f"{id} has no result yet; run {latest.number} is still running")
    if len(similar) == 1 and is_pattern(id):
        return _find(similar[0], [latest])
    if similar:
        raise InputError(
            f"{id} is not one task's id; in run {latest.number} it could mean {join_truncated(similar, 5)}"
        )
    nearest = suggest(id, itertools.islice(matrix_of(latest).ids(), _MAX_COMPARED))
    raise InputError(f"there is no task {id} in run {latest.number}; {nearest}")


@click.command("report")
@click.argument("number", metavar="[RUN]", type=int, required=False)
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Tabulate a metric, and name the best task.")
@click.option("--by", multiple=True, metavar="AXIS,...", callback=options.names, help="The axes of that table.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="Only its N best rows, the best first.")
@click.option("--maximize", is_flag=True, help="The highest value is the best, not the lowest.")
@click.option("--known", is_flag=True, help="Just print what failed, as a list of known failures, and exit with 0.")
@click.option("--timing", is_flag=True, help="Say where the time went.")
@options.store
@options.reports
def report_command(
    number: int | None,
    state: Store,
    metrics: Sequence[str],
    by: list[str],
    top: int | None,
    maximize: bool,
    known: bool,
    timing: bool,
    quiet: bool,
    verbose: int,
    **files: Sequence[str],
) -> int:
    """Report on a stored run, by default the latest. The exit status is 0 only if all of it is green.

    \b
    Examples:
      covey report 12 --html report.html
      covey report --metric loss --by lr,batch
      covey report --known >>known.txt
    """
    output = Output(quiet, verbose, **files)
    if (by or top or maximize) and not metrics:
        raise InputError("--by, --top and --maximize are about a metric; add --metric NAME")
    run = stored.open_run(number, state=state)
    if known:
        from covey.reports.known import known_lines

        if metrics or timing or output.first_file_option():
            raise InputError("--known prints nothing else; ask for the other report apart")
        if lines := [*known_lines(run)]:
            print("", *lines, sep="\n")  # the file that they are added to may lack its last newline
        untried = run.tasks - sum(run.counts.values()) + sum(run.counts.get(verdict, 0) for verdict in NOT_RUN)
        if untried:
            print(f"warning: {count(untried, 'task')} did not run, so the list may be short", file=sys.stderr)
        return 0
    if metrics or timing:
        from covey.reports.metrics import metric_lines, metric_table
        from covey.reports.timing import timing as timing_of, timing_lines

        tables = [timing_lines(timing_of(run), output.paint)] if timing else []
        for metric in dict.fromkeys(metrics):
            found = metric_table(run, metric, by=by, maximize=maximize, top=top)
            tables.append(metric_lines(found, maximize, output.paint))
        output.say("\n\n".join(map("\n".join, tables)))
        output.write_files(run)
        return 0 if run.ok else 1
    teller = EventPrinter(output.paint, output.verbosity)
    has_spoken = False
    for text in filter(None, map(teller.tell, run.results() if verbose else notable_results(run))):
        output.say(text)
        has_spoken = True
    output.finish(run, has_spoken, is_latest=number is None)
    return 0 if run.ok else 1


@click.command("runs")
@options.store
def runs_command(state: Store) -> None:
    """List the stored runs, oldest first.

    \b
    Example:
      covey runs
    """
    server = server_of(state)
    paint = Palette(wants_colour(sys.stdout))
    served = [*server.runs()][::-1] if server else []
    runs: Sequence[Run] = served if server else stored.list_runs(state=state)
    cells = [[run.owner, str(run.priority), shortened(one_line(run.name or run.suite), 40)] for run in served]
    about = [*table(["owner", "priority", "name"], cells, 3, PLAIN)] if server else [""] * (len(runs) + 1)
    about = [padded(line, max(map(width, about)) + 2 * bool(server)) for line in about]
    print(f"{'run':>4}  {about[0]}{'started':19}  {'state':8}  {'time':>7}  {'tasks':>9}  verdicts")
    for run, more in zip(runs, about[1:], strict=True):
        started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.started))
        took = "?" if run.seconds is None else duration(run.seconds)
        print(
            f"{run.number:>4}  {more}{started}  {run.state:8}  {took:>7}  {run.tasks:>9,}  {paint.counts(run.counts)}"
        )
