"""What passes between tasks: the {out} of needed ones, and the children that one adds."""

from collections.abc import Callable

from covey.dispatch.messages import AttemptEnded
from covey.model.attempt import KeptFile
from covey.model.errors import InputError, listing
from covey.model.ids import root_id, task_name, unicode
from covey.model.result import Record, record_of
from covey.model.task import Task
from covey.model.verdict import Verdict
from covey.store.run import Run
from covey.suite.files import MOST_TASKS
from covey.suite.plan import Plan


class Trees:
    def __init__(self, plan: Plan, resumed: Run | None, earlier_children: dict[str, Record]) -> None:
        self._plan, self._resumed, self._earlier_children = plan, resumed, earlier_children
        self._outs: dict[str, list[KeptFile]] = {}
        self._child_ids: set[str] = set()

    def needed_files(self, task: Task) -> dict[str, list[KeptFile]]:
        return {name: self._out(id) for name, id in task.command.needs.items()}

    def _out(self, id: str) -> list[KeptFile]:
        if id not in self._outs and self._resumed:
            try:
                attempts = record_of(self._resumed.result(id)).attempts
            except KeyError:
                attempts = []
            self._outs[id] = attempts[-1].files if attempts else []
        return self._outs.get(id, [])

    def warnings(self) -> list[str]:
        """Once a resumed run has finished."""
        red = [f"{id} ({record.verdict})" for id, record in self._earlier_children.items() if record.verdict.red]
        return [f"the resume dropped {listing(red, 5)}, which the parent did not add again"] if red else []

    def after_attempt(self, task: Task, fact: AttemptEnded, read: Callable[[str], bytes]) -> None:
        """Adds the children to the fact; a mistake in them makes the attempt an error."""
        attempt = fact.attempt
        if task.is_retried_after(attempt):
            return
        if attempt.children or task.id != root_id(task.id) or task_name(task.id) in self._plan.outs_in_use:
            self._outs[task.id] = attempt.files
        if not attempt.children:
            return
        try:
            children = self._plan.children(task, read(attempt.children))
            if taken := [child.task.id for child in children if child.task.id in self._child_ids]:
                raise InputError(f"{{children}}: another task has added {taken[0]} already")
            if len(self._plan.matrix.positions()) + len(self._child_ids) + len(children) > MOST_TASKS:
                raise InputError(f"{{children}}: a run may have {MOST_TASKS:,} tasks at most")
        except InputError as error:
            attempt.verdict, attempt.reason = Verdict.ERROR, unicode(str(error))
            return
        fact.children, fact.reusable = children, {}
        for child in children:
            id = child.task.id
            self._child_ids.add(id)
            earlier = self._earlier_children.pop(id, None)
            if earlier and earlier.task == child.task and not (child.needs or child.task.command.needs):
                fact.reusable[id], self._outs[id] = earlier, earlier.attempts[-1].files
