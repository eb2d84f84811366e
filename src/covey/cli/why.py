"""The commands that say why something is red: `covey history`, `flaky` and `bisect`."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from covey.api import reading
from covey.api.arguments import Store
from covey.cli import options
from covey.model.ids import readable_id
from covey.model.text import count, join_truncated
from covey.reports.detail import one_line
from covey.reports.history import flaky_lines, flaky_list, history_lines
from covey.reports.text import BOLD, Palette, printable, shortened, wants_colour


@click.command("history")
@click.argument("id")
@click.option(
    "--metric", "metrics", multiple=True, metavar="NAME", help="Add this metric, or `seconds`, and mark its steps."
)
@click.option("-v", "--verbose", is_flag=True, help="List every run, not only the latest.")
@options.store
def history_command(id: str, metrics: Sequence[str], verbose: bool, state: Store) -> None:
    """Follow a task, test or case through the runs, and say since when it has been red.

    \b
    Examples:
      covey history 'exec[cc=tcc,prog=tests/a.c]'
      covey history 'train[lr=0.1]' --metric loss
    """
    found = reading.history(id, state=state)
    print("\n".join(history_lines(found, list(dict.fromkeys(metrics)), Palette(wants_colour(sys.stdout)), verbose)))


@click.command("flaky")
@click.option("--known", is_flag=True, help="Just print them as a list for a rule's `when.listed`.")
@click.option("--last", type=int, metavar="N", help="Only in the latest N runs. [default: all in the history]")
@click.option("-v", "--verbose", is_flag=True, help="List all of them.")
@options.store
def flaky_command(known: bool, last: int | None, verbose: bool, state: Store) -> None:
    """Rank the tasks and cases that have both passed and failed on the same code.

    \b
    Examples:
      covey flaky
      covey flaky --known >flaky.txt
    """
    found = reading.flaky(last=last, state=state)
    lines = flaky_list(found) if known else flaky_lines(found, Palette(wants_colour(sys.stdout)), verbose)
    sys.stdout.writelines(f"{line}\n" for line in lines)


@click.command("bisect")
@click.argument("id", required=False)
@click.option("--good", metavar="REV", help="A commit at which it passes. [default: its last pass in the history]")
@click.option("--bad", metavar="REV", default="HEAD", show_default=True, help="A commit at which it fails.")
@click.option("--newly-red", is_flag=True, help="In place of an id: all that is newly red in `covey diff`.")
@click.option("--metric", metavar="NAME", help="Find the commit that has changed this metric, or `seconds`.")
@options.threshold
@click.option("--suite", metavar="FILE", help="The suite. [default: that of the task's last run, or covey.toml]")
@click.option(
    "--with", "with_files", multiple=True, metavar="PATH", help="Give every commit this file or folder of yours."
)
@click.option("--parallel", type=int, metavar="N", help="Commits at once. [default: as many as the slots allow]")
@click.option("-j", "--jobs", type=int, metavar="N", help="Tasks at once on a worker. [default: its cores]")
@click.option("--timeout", metavar="TIME", help="The limit for every task. [default: as in the task's last run]")
@options.on
@click.option("--only", multiple=True, metavar="LABEL=VALUE|GROUP", help="Only the workers with this label.")
@options.state
def bisect_command(**arguments: Any) -> int:
    """Find the commit that has made a task, test or case fail, in git worktrees of its own.

    The last line is the culprit's full hash. The exit status is 1 if no commit is to blame.

    \b
    Examples:
      covey bisect 'exec[cc=tcc,prog=tests/a.c]'
      covey bisect --newly-red
      covey bisect 'bench[kernel=fft]' --metric ms
    """
    from covey.api.bisecting import bisect

    found = bisect(on_progress=lambda line: print(shortened(one_line(line), 400), flush=True), **arguments)
    paint = Palette(wants_colour(sys.stdout))
    print(f"{count(found.probes, 'probe')} of {count(found.commits, 'commit')}")
    groups: dict[str, list[str]] = {}
    explanations: dict[str, str] = {}
    for finding in found.findings:
        key = finding.culprit or finding.explanation.partition("\n")[0]
        groups.setdefault(key, []).append(readable_id(finding.id))
        explanations.setdefault(key, finding.explanation)
    for key, ids in groups.items():
        first, *rest = (shortened(one_line(line), 400) for line in explanations[key].splitlines())
        print(f"\n{paint(first, BOLD)}", *(f"  {line}" for line in rest), sep="\n")
        if len(found.findings) > 1:
            others = f"; likewise {join_truncated(ids[1:], 20)}" if ids[1:] else ""
            print(printable(f"  That is for {ids[0]}{others}"))
    if found.culprit:
        print(found.culprit)
    return 0 if found.culprit else 1
