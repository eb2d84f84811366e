"""The commands on stored runs: `report`, `runs`, `diff`, `compare`, `merge`, `accept`, `fetch`, `rm` and `clean`."""

import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from covey.api.arguments import Store, server_of
from covey.api.stored import RUNS_AFTER_CLEAN, clean, list_runs, merge, open_run, remove_runs
from covey.cli import options
from covey.cli.output import ReportOutput
from covey.model.errors import InputError, RunError
from covey.model.text import count, duration, size
from covey.model.verdict import NOT_RUN
from covey.reports.detail import one_line
from covey.reports.live import ResultFormatter
from covey.reports.table import padded, table, width
from covey.reports.target import STANDARD_OUTPUT, check_target
from covey.reports.text import DIM, GREEN, PLAIN, RED, Palette, commit_label, printable, shortened, wants_colour
from covey.store.maintenance import Cleaned
from covey.store.run import Run, notable_results, parent_counts


@click.command("report")
@click.argument("number", metavar="[RUN]", required=False)
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Tabulate a metric, and name its best row.")
@click.option(
    "--by", multiple=True, metavar="AXIS,...", callback=options.split_commas, help="Axes, fields or `worker`."
)
@click.option("--top", type=click.IntRange(1), metavar="N", help="Only its N best rows, the best first.")
@click.option("--maximize", is_flag=True, help="The highest value is the best, not the lowest.")
@click.option("--known", is_flag=True, help="Just print what failed, as a list of known failures, and exit with 0.")
@click.option("--timing", is_flag=True, help="Say where the time went.")
@options.store
@options.reports
def report_command(
    number: str | None,
    state: Store,
    metrics: Sequence[str],
    by: list[str],
    top: int | None,
    maximize: bool,
    known: bool,
    timing: bool,
    **reports: Any,
) -> int:
    """Report on a stored run, by default the latest. The exit status is 0 only if all of it is green.

    \b
    Examples:
      covey report 12 --html report.html
      covey report --metric loss --by lr,batch
      covey report --known >>known.txt
    """
    output = ReportOutput(reports)
    if (by not in ([], ["worker"]) or top or maximize) and not metrics:
        raise InputError("--by, --top and --maximize are about a metric; add --metric NAME")
    run = open_run(number, state=state)
    output.load_baseline(state, run)
    if known:
        if metrics or timing or by or output.first_option():
            raise InputError("--known prints nothing else; ask for the other report apart")
        _print_known_failures(run)
        return 0
    if metrics or timing or by:
        from covey.reports.metrics import metric_lines, metric_table
        from covey.reports.timing import timing as timing_of, timing_lines
        from covey.reports.workers import worker_lines

        tables = [timing_lines(timing_of(run), output.paint)] if timing else []
        tables += [worker_lines(run, output.paint)] if by and not metrics else []
        if metrics:
            first, *others = dict.fromkeys(metrics)
            found = [metric_table(run, first, by=by, maximize=maximize, top=top)]
            found += [metric_table(run, metric, by=by, maximize=maximize) for metric in others]
            tables.append(metric_lines(found, maximize, top is not None, output.paint))
        output.show("\n\n".join(map("\n".join, tables)))
        return output.finish(run, has_summary=False)
    return _report(run, output, is_latest=number is None)


def _report(run: Run, output: ReportOutput, is_latest: bool) -> int:
    """Prints a stored run as `covey run` would have, and returns the exit status."""
    printer = ResultFormatter(output.paint, output.verbosity)
    has_printed = False
    for result in run.results() if output.verbosity > 0 else notable_results(run):
        if text := printer.format(result):
            output.show(text)
            has_printed = True
    return output.finish(run, has_printed, is_latest)


@click.command("merge")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option("--name", metavar="TEXT", help="A name for the run. [default: that of the shards]")
@options.store
@options.reports
def merge_command(name: str | None, state: Store, **reports: Any) -> int:
    """Store the --json files of a run's shards as one run, and report on it. It is red if a shard is missing.

    \b
    Example:
      covey merge shard-*.jsonl --junit report.xml
    """
    output = ReportOutput(reports)
    output.load_baseline(state)
    return _report(merge(*reports["files"], name=name, state=state), output, is_latest=True)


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
        labels = {"owner": [run.owner for run in runs], "priority": [str(run.priority) for run in runs]}
        labels["name"] = [shortened(one_line(run.name or run.suite), 40) for run in runs]
    else:
        runs = list_runs(state=state)
        labels = {"name": [shortened(one_line(run.name), 40) for run in runs]}
    labels["commit"] = [shortened(commit_label(run.commit, run.branch, run.dirty), 40) for run in runs]
    labels = {head: cells for head, cells in labels.items() if any(cells) or (server and head != "commit")}
    lines = list(table([*labels], list(zip(*labels.values(), strict=True)), len(labels), PLAIN))
    widest = max(map(width, lines))
    label_columns = [padded(line, widest + 2) for line in lines] if labels else [""] * (len(runs) + 1)
    paint = Palette(wants_colour(sys.stdout))
    print(f"{'run':>4}  {label_columns[0]}{'started':19}  {'state':8}  {'time':>7}  {'tasks':>9}  verdicts")
    for run, columns in zip(runs, label_columns[1:], strict=True):
        started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.started))
        took = "?" if run.seconds is None else duration(run.seconds)
        parents = Counter(parent_counts(run))
        tasks = run.tasks - parents.total()
        verdicts = paint.counts(Counter(run.counts) - parents)
        print(f"{run.number:>4}  {columns}{started}  {run.state:8}  {took:>7}  {tasks:>9,}  {verdicts}")


@click.command("diff")
@click.argument("before", metavar="[A", required=False)
@click.argument("after", metavar="[B]]", required=False)
@click.option("--run", "number", metavar="RUN", help="With AXIS=VALUE: in this run. [default: the latest]")
@click.option("-v", "--verbose", is_flag=True, help="List every change.")
@click.option("--json", metavar="FILE", help="Write the changes as JSON Lines; - is standard output.")
@options.fail_on
@options.store
def diff_command(
    before: str | None,
    after: str | None,
    number: str | None,
    verbose: bool,
    json: str | None,
    fail_on: list[str],
    state: Store,
) -> int:
    """Say what changed from A to B: runs, --json files, or two values of an axis.

    By default B is the last run without --failed, and A the latest before it with the same suite, name and selection.
    The exit status is 1 if B is worse, and a line says why: something is newly red, crashing or skipped, a known
    failure has changed, results are gone, or B is unfinished.

    \b
    Examples:
      covey diff
      covey diff baseline.jsonl --fail-on newly-red,added-red
      covey diff cc=gcc cc=tcc
    """
    from covey.api.reading import diff
    from covey.reports.diff_text import diff_lines, write_diff_json

    if json is not None:
        check_target(json, "--json")
        if any(side and os.path.realpath(side) == os.path.realpath(json) for side in (before, after)):
            raise InputError(f"--json would overwrite {json}, which this command reads; give it another name")
    found = diff(before, after, run=number, state=state, fail_on=fail_on or None)
    if json is not None:
        write_diff_json(found, json)
    stream = sys.stderr if json in STANDARD_OUTPUT else sys.stdout
    print("\n".join(diff_lines(found, Palette(wants_colour(stream)), verbose)), file=stream)
    return 0 if found.ok else 1


@click.command("compare")
@click.argument("before", metavar="[A", required=False)
@click.argument("after", metavar="[B]]", required=False)
@click.option(
    "--metric",
    default="seconds",
    show_default=True,
    metavar="NAME",
    help="A metric, or seconds, cpu_seconds or peak_memory.",
)
@options.threshold
@click.option("--maximize", is_flag=True, help="A higher value is better, not a lower one.")
@click.option(
    "--over",
    multiple=True,
    metavar="AXIS,...",
    callback=options.split_commas,
    help="Take this axis's values for samples, as of a seed.",
)
@click.option("--exact", is_flag=True, help="The metric has no noise, as a size has none, so one sample is enough.")
@click.option("--run", metavar="RUN", help="With AXIS=VALUE: in this run. [default: the latest]")
@click.option("-v", "--verbose", is_flag=True, help="List every cell.")
@options.store
def compare_command(verbose: bool, **arguments: Any) -> int:
    """Say whether B is faster or slower than A: runs, --json files, or two values of an axis.

    The samples are the turns of `covey run --repeat N`. The exit status is 1 if a task is worse in B, or fails there.

    \b
    Examples:
      covey compare opt=O2 opt=O3 --metric ms
      covey compare main.jsonl --threshold 5%
    """
    from covey.api.reading import compare
    from covey.reports.comparison import comparison_lines

    found = compare(**arguments)
    print("\n".join(comparison_lines(found, Palette(wants_colour(sys.stdout)), verbose)))
    return 0 if found.ok else 1


@click.command("accept")
@options.match
@click.option("--run", "number", metavar="RUN", help="From this run. [default: the latest]")
@options.store
def accept_command(match: Sequence[str], number: str | None, state: Store) -> int:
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
@click.argument("run")
@click.argument("folder", metavar="DIR")
@options.match
@options.store
def fetch_command(run: str, folder: str, match: Sequence[str], state: Store) -> None:
    """Copy a run's verdicts, outputs and kept files into a tree of folders. It overwrites nothing.

    \b
    Example:
      covey fetch 12 results -k 'build*'
    """
    from covey.api.reading import fetch

    written = fetch(run, folder, match=match, state=state)
    print(f"Wrote {count(len(written), 'task')} below {printable(folder)}")


@click.command("rm")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@options.store
def rm_command(runs: Sequence[str], state: Store) -> None:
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
