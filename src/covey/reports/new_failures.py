"""Tells a run's new failures from those that an earlier run had too, for the reports that CI shows."""

from collections.abc import Iterator

from covey.model.ids import split_id, without_repeat
from covey.model.result import Result, stands_for_children
from covey.model.verdict import NOT_RUN
from covey.reports.diff import Diff
from covey.store.run import Run, notable_results


def failures(run: Run, diff: Diff | None, are_new: bool) -> Iterator[Result]:
    """Yields the new or the old ones of the tasks that have run and are red, a repeated one once.

    Without a diff, all are new. One that fails in another way than before is new too.
    """
    changes = [*diff.newly_red, *diff.added, *diff.otherwise_red, *diff.lost] if diff else []
    new = {split_id(change.id)[0] for change in changes if not change.after or change.after.red}
    seen = set()
    for result in notable_results(run):
        if result.verdict.red and result.verdict not in NOT_RUN and not stands_for_children(result):
            id = without_repeat(result.id)
            if id not in seen and (not diff or id in new) == are_new:
                yield result
                if id != result.id:
                    seen.add(id)
