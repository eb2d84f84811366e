"""`covey diff` and `covey accept`."""

import sys
from collections.abc import Sequence

import click

from covey.api.arguments import Store
from covey.cli import options
from covey.model.text import count
from covey.reports.screen import wants_colour
from covey.reports.text import DIM, GREEN, RED, Palette, printable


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

    found = diff(
        *(int(side) if side and side.isdecimal() else side for side in (before, after)), run=number, state=state
    )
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
    written: dict[str, list[str]] = {}
    for outcome in outcomes:
        if outcome.path:
            written.setdefault(outcome.path, []).append(outcome.id)
    for outcome in outcomes:
        if not outcome.path:
            print(f"{paint('refused', RED)}  {printable(f'{outcome.id}: {outcome.reason}')}")
        elif (ids := written[outcome.path])[0] == outcome.id:
            others = f" and {len(ids) - 1:,} more" if ids[1:] else ""
            verb = paint("created" if outcome.created else "updated", GREEN)
            print(f"{verb}  {printable(f'{outcome.path} from {outcome.id}')}{others}")
            if outcome.reason:
                print(paint(f"         since {printable(outcome.reason)}", DIM))
    refused = sum(not outcome.path for outcome in outcomes)
    totals = f"Wrote {count(len(written), 'file')}" + (f"; refused {count(refused, 'task')}" if refused else "")
    print(totals if outcomes else "Nothing to accept: no output differs from its expected file")
    return 1 if refused else 0
