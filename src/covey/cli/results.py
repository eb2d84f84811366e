"""The commands on stored runs: `covey show`, `report`, `runs`, `diff`, `accept`, `fetch`, `rm` and `clean`."""

import itertools
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence

import click

from covey.api.arguments import Store, server_of
from covey.api.stored import RUNS_AFTER_CLEAN, clean, list_runs, open_run, remove_runs
from covey.cli import options
from covey.cli.output import ReportOutput
from covey.model.errors import InputError, RunError, suggest
from covey.model.ids import id_matcher, is_pattern, parse_task_id, readable_id, root_id, spellings, split_id, task_id
from covey.model.result import CaseResult, Result
from covey.model.text import count, duration, join_truncated, size
from covey.model.verdict import NOT_RUN
from covey.reports.detail import one_line
from covey.reports.live import ResultFormatter
from covey.reports.show import show_case, show_task
from covey.reports.table import padded, table, width
from covey.reports.text import DIM, GREEN, PLAIN, RED, Palette, printable, shortened, wants_colour
from covey.store.maintenance import Cleaned
from covey.store.run import Run, matrix_of, notable_results, parent_counts, recorded_verdicts

_MAX_RUNS_SEARCHED = 20
_MAX_COMPARED = 5000  # names that are searched for a suggestion


@click.command("show")
@click.argument("id")
@click.option("--run", "number", type=int, metavar="RUN", help="From this run. [default: the latest that has it]")
@click.option("--attempt", type=int, metavar="N", help="This attempt. [default: the last]")
@click.option("--rank", type=int, metavar="N", help="This member of a gang.")
@click.option("--stdout", "raw", flag_value="stdout", help="Print just the bytes of its standard output.")
@click.option("--stderr", "raw", flag_value="stderr", help="Print just the bytes of its standard error.")
@click.option("--reads", is_flag=True, help="Just list the files that it was seen to read.")
@click.option("--out", metavar="DIR", help="Just copy the files of its {out} into a folder.")
@options.store
def show_command(
    id: str,
    number: int | None,
    attempt: int | None,
    rank: int | None,
    raw: str | None,
    reads: bool,
    out: str | None,
    state: Store,
) -> None:
    """Print all about a task or a case, and a line that reproduces it.

    \b
    Example:
      covey show 'exec[cc=tcc,prog=tests/a.c]'
    """
    runs = _runs_to_search(number, state)
    task, case_name = split_id(id)
    try:
        run, result = _find_task(task, runs)
        if case_name is not None and not result.case_counts():
            raise InputError(f"{result.id} has no case {case_name!r}; it has reported none")
    except InputError:
        if not (child := _find_child(id, runs)):
            raise
        run, result = child
        case_name = None
    if attempt is not None:
        try:
            result = result.attempt(attempt)
        except IndexError as error:
            raise InputError(f"{error}; it has {result.attempts}") from None
    if rank is not None:
        result = _find_member(result, rank)
        if out:
            raise InputError("--out copies the files of all members, each rank's in a folder; leave --rank out")
    paint = Palette(wants_colour(sys.stdout))
    if out:
        from covey.reports.tree import write_out

        write_out(result, os.fsencode(out))
    elif reads:
        from covey.reports.reads import read_lines

        sys.stdout.writelines(f"{line}\n" for line in read_lines(result))
    elif raw:
        sys.stdout.buffer.write(getattr(result, raw))
    elif case_name is None:
        print("\n".join(show_task(run, result, paint)))
    else:
        print("\n".join(show_case(run, result, _find_case(result, case_name, id), paint)))


def _runs_to_search(number: int | None, state: Store) -> Sequence[Run]:
    """Returns the run with this number, or without one all, the latest first."""
    runs: Sequence[Run] = []
    if number is None:
        server = server_of(state)
        runs = server.default_runs() if server else list_runs(state=state)[::-1]
    return runs or [open_run(number, state=state)]


def _find_task(id: str, runs: Sequence[Run]) -> tuple[Run, Result]:
    """Returns the first run that has the task. Axes may be in any order; a pattern must match one task of runs[0]."""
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
        return _find_task(similar[0], [latest])
    if similar:
        choices = join_truncated(similar, 5)
        raise InputError(f"{id} is not one task's id; in run {latest.number} it could mean {choices}")
    nearest = suggest(id, itertools.islice(matrix_of(latest).ids(), _MAX_COMPARED))
    raise InputError(f"there is no task {id} in run {latest.number}; {nearest}")


def _find_child(text: str, runs: Sequence[Run]) -> tuple[Run, Result] | None:
    """Returns the first run with a child that people would call so, such as a test by its runner's name for it."""
    matches = id_matcher([text])
    for run in runs[:_MAX_RUNS_SEARCHED]:
        ids = [id for _, id, _ in recorded_verdicts(run) if root_id(id) != id]
        found = [id for id in ids if text in spellings(id)]
        found = found or [id for id in ids if readable_id(id).endswith(f"/{text}") and run.result(id).test == text]
        found = found or [id for id in ids if is_pattern(text) and any(map(matches, spellings(id)))]
        if len(found) > 1:
            choices = join_truncated([*map(readable_id, found)], 5)
            raise InputError(f"{text} is not one task's id; in run {run.number} it could mean {choices}")
        if found:
            return run, run.result(found[0])
    return None


def _find_member(result: Result, rank: int) -> Result:
    members = {member.rank: member.result for member in result.members()}
    if rank not in members:
        known = f"its ranks are 0 to {len(members) - 1}" if members else "it is no gang, or did not start"
        raise InputError(f"{result.id} has no rank {rank}; {known}")
    return members[rank]


def _find_case(result: Result, name: str, id: str) -> CaseResult:
    """Returns the case with this name, or else the only one that the name matches as a pattern."""
    cases = {case.name: case for case in result.cases()}
    matching = [name] if name in cases else list(filter(id_matcher([name]), cases))
    if len(matching) > 1:
        raise InputError(f"{id} is not one case's id; it could mean {join_truncated(matching, 5)}")
    if not matching:
        raise InputError(f"{result.id} has no case {name!r}; {suggest(name, itertools.islice(cases, _MAX_COMPARED))}")
    return cases[matching[0]]


@click.command("report")
@click.argument("number", metavar="[RUN]", type=int, required=False)
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Tabulate a metric, and name the best task.")
@click.option("--by", multiple=True, metavar="AXIS,...", callback=options.split_commas, help="Its axes, or `worker`.")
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
    output = ReportOutput(quiet, verbose, **files)
    if (by not in ([], ["worker"]) or top or maximize) and not metrics:
        raise InputError("--by, --top and --maximize are about a metric; add --metric NAME")
    run = open_run(number, state=state)
    if known:
        if metrics or timing or by or output.first_file_option():
            raise InputError("--known prints nothing else; ask for the other report apart")
        _print_known_failures(run)
        return 0
    if metrics or timing or by:
        from covey.reports.metrics import metric_lines, metric_table
        from covey.reports.timing import timing as timing_of, timing_lines
        from covey.reports.workers import worker_lines

        tables = [timing_lines(timing_of(run), output.paint)] if timing else []
        tables += [worker_lines(run, output.paint)] if by and not metrics else []
        for metric in dict.fromkeys(metrics):
            found = metric_table(run, metric, by=by, maximize=maximize, top=top)
            tables.append(metric_lines(found, maximize, output.paint))
        output.show("\n\n".join(map("\n".join, tables)))
        output.write_files(run)
    else:
        printer = ResultFormatter(output.paint, output.verbosity)
        has_printed = False
        shown = run.results() if verbose else notable_results(run)
        for result in shown:
            if text := printer.format(result):
                output.show(text)
                has_printed = True
        output.finish(run, has_printed, is_latest=number is None)
    return 0 if run.ok else 1


def _print_known_failures(run: Run) -> None:
    from covey.reports.known import known_lines

    if lines := list(known_lines(run)):
        print("", *lines, sep="\n")  # the file that they are added to may lack its last newline
    if not_run := run.tasks - sum(tasks for verdict, tasks in run.counts.items() if verdict not in NOT_RUN):
        print(f"warning: {count(not_run, 'task')} did not run, so the list may be short", file=sys.stderr)


@click.command("runs")
@options.store
def runs_command(state: Store) -> None:
    """List the stored runs, oldest first.

    \b
    Example:
      covey runs
    """
    runs: Sequence[Run]
    if server := server_of(state):
        runs = list(server.runs())[::-1]
        rows = [[run.owner, str(run.priority), shortened(one_line(run.name or run.suite), 40)] for run in runs]
        lines = list(table(["owner", "priority", "name"], rows, 3, PLAIN))
        widest = max(map(width, lines))
        server_columns = [padded(line, widest + 2) for line in lines]
    else:
        runs = list_runs(state=state)
        server_columns = [""] * (len(runs) + 1)
    paint = Palette(wants_colour(sys.stdout))
    print(f"{'run':>4}  {server_columns[0]}{'started':19}  {'state':8}  {'time':>7}  {'tasks':>9}  verdicts")
    for run, columns in zip(runs, server_columns[1:], strict=True):
        started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.started))
        took = "?" if run.seconds is None else duration(run.seconds)
        parents = Counter(parent_counts(run))
        tasks = run.tasks - parents.total()
        verdicts = paint.counts(Counter(run.counts) - parents)
        print(f"{run.number:>4}  {columns}{started}  {run.state:8}  {took:>7}  {tasks:>9,}  {verdicts}")


@click.command("diff")
@click.argument("before", metavar="[A", required=False)
@click.argument("after", metavar="[B]]", required=False)
@click.option("--run", "number", type=int, metavar="RUN", help="With AXIS=VALUE: in this run. [default: the latest]")
@click.option("-v", "--verbose", is_flag=True, help="List every change.")
@options.store
def diff_command(before: str | None, after: str | None, number: int | None, verbose: bool, state: Store) -> int:
    """Say what changed from A to B: runs' numbers, --json files, or two values of an axis.

    By default they are the last two runs without --failed. The exit status is 1 if B is worse, and a line says why:
    something is newly red, crashing or skipped, a known failure has changed, results are gone, or B is unfinished.

    \b
    Examples:
      covey diff
      covey diff baseline.jsonl
      covey diff cc=gcc cc=tcc
    """
    from covey.api.reading import diff
    from covey.reports.diff import diff_lines

    sides = [int(side) if side and side.isdecimal() else side for side in (before, after)]
    found = diff(*sides, run=number, state=state)
    print("\n".join(diff_lines(found, Palette(wants_colour(sys.stdout)), verbose)))
    return 0 if found.ok else 1


@click.command("accept")
@options.match
@click.option("--run", "number", type=int, metavar="RUN", help="From this run. [default: the latest]")
@options.store
def accept_command(match: Sequence[str], number: int | None, state: Store) -> int:
    """Write the output of new, fail and near tasks to their expected files.

    The exit status is 1 if it had to refuse any.

    \b
    Example:
      covey accept -k '*sort.c*'
    """
    from covey.api.accepting import accept

    outcomes = accept(number, match=match, state=state)
    paint = Palette(wants_colour(sys.stdout))
    ids_by_file: dict[str, list[str]] = {}
    for outcome in outcomes:
        if outcome.path:
            ids_by_file.setdefault(outcome.path, []).append(outcome.id)
    for outcome in outcomes:
        if not outcome.path:
            print(f"{paint('refused', RED)}  {printable(f'{outcome.id}: {outcome.reason}')}")
        elif outcome.id == ids_by_file[outcome.path][0]:
            others = len(ids_by_file[outcome.path]) - 1
            more = f" and {others:,} more" if others else ""
            verb = paint("created" if outcome.created else "updated", GREEN)
            print(f"{verb}  {printable(f'{outcome.path} from {outcome.id}')}{more}")
            if outcome.reason:
                print(paint(f"         since {printable(outcome.reason)}", DIM))
    refused = sum(not outcome.path for outcome in outcomes)
    totals = f"Wrote {count(len(ids_by_file), 'file')}" + (f"; refused {count(refused, 'task')}" if refused else "")
    print(totals if outcomes else "Nothing to accept: no output differs from its expected file")
    return 1 if refused else 0


@click.command("fetch")
@click.argument("run", type=int)
@click.argument("folder", metavar="DIR")
@options.match
@options.store
def fetch_command(run: int, folder: str, match: Sequence[str], state: Store) -> None:
    """Copy a run's verdicts, outputs and kept files into a tree of folders. It overwrites nothing.

    \b
    Example:
      covey fetch 12 results -k 'build*'
    """
    from covey.api.reading import fetch

    written = fetch(run, folder, match=match, state=state)
    print(f"Wrote {count(len(written), 'task')} below {printable(folder)}")


@click.command("rm")
@click.argument("runs", metavar="RUN...", type=int, nargs=-1, required=True)
@options.store
def rm_command(runs: Sequence[int], state: Store) -> None:
    """Remove runs, and the output and files that only they had.

    \b
    Example:
      covey rm 3 4
    """
    _print_cleaned(remove_runs(*runs, state=state))


@click.command("clean")
@click.option("--keep", type=int, default=RUNS_AFTER_CLEAN, show_default=True, metavar="N", help="Runs to keep.")
@click.option("--cache-size", metavar="SIZE", help="Shrink the cache to this, such as 500M; 0 empties it.")
@click.option("--shared", is_flag=True, help="Empty {shared} too.")
@click.option("--work", is_flag=True, help="Remove every {work} too.")
@options.on
@options.state
def clean_command(keep: int, cache_size: str | None, shared: bool, work: bool, state: str | None, on: str) -> None:
    """Remove old runs, unused files, and scratch folders that a crash left. With --on, clean every worker instead.

    \b
    Example:
      covey clean --keep 2 --cache-size 0
    """
    if on != "local" and (keep != RUNS_AFTER_CLEAN or cache_size is not None):
        raise InputError("--keep and --cache-size are about the store, which --on leaves alone; clean it without --on")
    _print_cleaned(clean(keep=keep, cache_size=cache_size, shared=shared, work=work, state=state, on=on))


def _print_cleaned(cleaned: Cleaned) -> None:
    for name in cleaned.devices:
        print(f"Put the device {printable(name)} back as it was found")
    for name, freed in cleaned.workers.items():
        print(f"{printable(name)}: {size(freed)} freed")
    if cleaned.workers and cleaned.deferred:
        print("A run is going on, so its workers keep their files; clean again when it has ended")
        return
    workers = len(cleaned.workers)
    parts = [f"shipped files from {count(workers, 'worker')}" if workers else count(len(cleaned.runs), "run")]
    if cleaned.cache_entries:
        parts.append(count(cleaned.cache_entries, "cached result"))
    if cleaned.scratch_folders:
        parts.append(count(cleaned.scratch_folders, "scratch folder"))
    later = "a run is going on, so the space comes back with a later `covey clean`"
    print(f"Removed {', '.join(parts)}; {later if cleaned.deferred else f'{size(cleaned.freed_bytes)} freed'}")
    if cleaned.left:
        raise RunError(f"cannot remove {'; '.join(cleaned.left)}")
