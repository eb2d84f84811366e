"""`covey show`, and how it finds the result that a user means."""

import itertools
import os
import sys
from collections.abc import Sequence

import click

from covey.api.arguments import Store, server_of
from covey.api.stored import list_runs, open_run
from covey.cli import options
from covey.model.errors import InputError, suggest
from covey.model.ids import (
    id_matcher,
    is_pattern,
    parse_task_id,
    readable_id,
    root_id,
    spellings,
    split_id,
    task_id,
    without_repeat,
)
from covey.model.result import CaseResult, Result, members_by_rank, origin_of, worst_turn
from covey.model.text import join_truncated
from covey.reports.show import show_case, show_task
from covey.reports.text import Palette, wants_colour
from covey.store.run import Run, matrix_of, recorded_verdicts, turns_of

_MAX_RUNS_SEARCHED = 20
_MAX_COMPARED = 5000  # names that are searched for a suggestion


@click.command("show")
@click.argument("id")
@click.option("--run", "number", metavar="RUN", help="From this run. [default: the latest that has it]")
@click.option("--attempt", type=int, metavar="N", help="This attempt. [default: the last]")
@click.option("--rank", type=int, metavar="N", help="This member of a gang.")
@click.option("--stdout", "raw", flag_value="stdout", help="Print just the bytes of its standard output.")
@click.option("--stderr", "raw", flag_value="stderr", help="Print just the bytes of its standard error.")
@click.option("--reads", is_flag=True, help="Just list the files that it was seen to read.")
@click.option("--out", metavar="DIR", help="Just copy the files of its {out} into a folder.")
@options.store
def show_command(
    id: str,
    number: str | None,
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


def _runs_to_search(number: str | None, state: Store) -> Sequence[Run]:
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
            if spelling == without_repeat(spelling) and (turns := turns_of(run, spelling)):
                return run, worst_turn(turns)
    latest = runs[0]
    matches = id_matcher([id if is_pattern(id) else f"*{id}*"])
    similar = list(itertools.islice(filter(matches, matrix_of(latest).ids()), _MAX_COMPARED))
    if id in similar:
        raise InputError(f"{id} has no result yet; run {latest.number} is still running")
    if len({*map(without_repeat, similar)}) == 1 and is_pattern(id):
        return _find_task(without_repeat(similar[0]) if similar[1:] else similar[0], [latest])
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
        found = [id for id in ids if text in spellings(id) or text in spellings(without_repeat(id))]
        found = found or [id for id in ids if readable_id(id).endswith(f"/{text}") and run.result(id).test == text]
        found = found or [id for id in ids if is_pattern(text) and any(map(matches, spellings(id)))]
        if len({*map(without_repeat, found)}) > 1:
            choices = join_truncated([*map(readable_id, found)], 5)
            raise InputError(f"{text} is not one task's id; in run {run.number} it could mean {choices}")
        if found:
            return run, worst_turn([*map(run.result, found)])
    return None


def _find_member(result: Result, rank: int) -> Result:
    members = members_by_rank(result)
    if rank not in members:
        known = f"its ranks are 0 to {len(members) - 1}" if members else "it is no gang, or did not start"
        if origin_of(result).request().is_merged:
            known = "a merged run has only the output of a gang's lead; look in the shard's own store"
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
