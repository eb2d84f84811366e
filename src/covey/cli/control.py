"""The commands that control a run from another terminal: `covey status`, `tail`, `pause`, `unpause` and `stop`."""

import sys
from collections import Counter
from collections.abc import Sequence

import click

from covey.api import control
from covey.api.arguments import Store, server_of
from covey.api.stored import open_run
from covey.cli import options
from covey.model.control import Status
from covey.model.ids import readable_id
from covey.model.text import count, duration
from covey.reports.text import DIM, Palette, metrics_text, output_lines, printable, shortened, wants_colour
from covey.store.run import parent_counts
from covey.worker.host import host_name

_MAX_SHOWN = 100
_MAX_LINE = 200

_run_and_tasks = options.all_of(click.argument("run", required=False), options.match, options.store)


def _describe_target(status: Status, match: Sequence[str]) -> str:
    return f"{count(status.unfinished, 'task')} of run {status.run}" if match else f"run {status.run}"


@click.command("pause")
@_run_and_tasks
def pause_command(run: str | None, match: Sequence[str], state: Store) -> None:
    """Freeze a run's tasks and their timeouts, and start no more.

    \b
    Example:
      covey pause -k 'train*'
    """
    server = server_of(state)
    on = f" --on {server.url}" if server else ""
    status = control.pause(run, match=match, state=state)
    print(f"Paused {_describe_target(status, match)}; `covey unpause{on}` goes on")


@click.command("unpause")
@_run_and_tasks
def unpause_command(run: str | None, match: Sequence[str], state: Store) -> None:
    """Let paused tasks go on.

    \b
    Example:
      covey unpause
    """
    print(f"Unpaused {_describe_target(control.unpause(run, match=match, state=state), match)}")


@click.command("stop")
@_run_and_tasks
@click.option("--now", is_flag=True, help="Kill at once, without the grace.")
def stop_command(run: str | None, match: Sequence[str], state: Store, now: bool) -> None:
    """Cancel a run, or with -k some of its tasks. `covey run --resume` runs them later.

    \b
    Example:
      covey stop -k '*lr=0.1*'
    """
    status = control.stop(run, match=match, at_once=now, state=state)
    print(f"{'Stopping' if match else 'Stopped'} {_describe_target(status, match)}")


@click.command("status")
@_run_and_tasks
@click.option("-v", "--verbose", is_flag=True, help=f"List every task, not only the first {_MAX_SHOWN}.")
def status_command(run: str | None, match: Sequence[str], state: Store, verbose: bool) -> None:
    """Say what runs and how far it is, and why each waiting task waits.

    \b
    Example:
      covey status
    """
    status = control.status(run, match=match, most=sys.maxsize if verbose else _MAX_SHOWN, state=state)
    stored = open_run(status.run, state=state)
    paint = Palette(wants_colour(sys.stdout))
    for task in status.tasks:
        where = f" on {printable(task.worker)}" if task.worker and task.worker != host_name() else ""
        since = "" if task.seconds is None else paint(f" ({duration(task.seconds)}{where})", DIM)
        why = f": {printable(task.why)}" if task.why else ""
        print(f"{task.state:<8} {printable(readable_id(task.id))}{since}{why}")
        for line in filter(None, (metrics_text(task.metrics), *output_lines(task.last_line))):
            print(f"{'':11}{paint(shortened(printable(line), _MAX_LINE), DIM)}")
    problem = getattr(stored, "problem", "")  # only a server's run has one
    if stored.state == "running" and problem:
        print(f"waiting: {printable(problem)}")
    elif status.unfinished > len(status.tasks):
        print(paint(f"and {status.unfinished - len(status.tasks):,} more; -v lists all", DIM))
    for notification in getattr(stored, "notifications", ()):
        print(printable(notification.in_words()))
    word = "is paused" if status.paused else {"running": "is running", "died": "died"}.get(stored.state, "is over")
    to_go = f"; {status.unfinished:,} to go" if stored.state == "running" and not match else ""
    counts = Counter(stored.counts) - Counter(parent_counts(stored))
    print(f"Run {stored.number} {word}: {paint.counts(counts) or 'no result yet'}{to_go}")


@click.command("tail")
@click.argument("id")
@click.option("--run", metavar="RUN", help="In this run. [default: the one that goes on, or the latest]")
@click.option("--rank", type=int, default=0, metavar="N", help="This member of a gang. [default: 0]")
@options.store
def tail_command(id: str, run: str | None, rank: int, state: Store) -> int:
    """Follow a task's output until it ends. The exit status is 0 only if it is then green.

    \b
    Example:
      covey tail 'train[lr=0.1]'
    """
    from covey.api.following import tail
    from covey.reports.detail import headline

    paint = Palette(wants_colour(sys.stderr))

    def write(stream: str, data: bytes) -> None:
        if stream == "note":
            print(paint(f"[covey: {printable(data)}]", DIM), file=sys.stderr, flush=True)
        else:
            target = sys.stdout if stream == "stdout" else sys.stderr
            target.buffer.write(data)
            target.buffer.flush()

    result = tail(id, write, run=run, rank=rank, state=state)
    print(headline(result, paint), file=sys.stderr)
    return 1 if result.verdict.red else 0
