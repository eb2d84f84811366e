"""What passes between tasks: the {out} of needed ones, and the children that one adds."""

from collections.abc import Callable

from covey.coordinator.resume import DROPPED, ResumeState
from covey.files.blobs import open_blob
from covey.model.attempt import FileEntry
from covey.model.errors import InputError
from covey.model.ids import root_id, task_name
from covey.model.result import record_of
from covey.model.task import Task
from covey.model.text import escape_surrogates, join_truncated, to_bytes
from covey.model.verdict import Verdict
from covey.scheduler.messages import AttemptEnded
from covey.store.run import Run, folder_of
from covey.suite.files import MAX_TASKS
from covey.suite.plan import Plan


class Trees:
    def __init__(self, plan: Plan, resumed: Run | None, carried: ResumeState) -> None:
        self._plan = plan
        self._resumed = resumed
        self._earlier_children = carried.children
        self._red_children = carried.red_children
        self._outs: dict[str, list[FileEntry]] = {}
        self._child_ids: set[str] = set()

    def needed_files(self, task: Task) -> dict[str, list[FileEntry]]:
        return {name: self._out(id) for name, id in task.command.needs.items()}

    def _out(self, id: str) -> list[FileEntry]:
        if id not in self._outs and self._resumed:
            try:
                attempts = record_of(self._resumed.result(id)).attempts
            except KeyError:
                attempts = []
            files = attempts[-1].files if attempts else []
            for digest in {file.digest for file in files if file.digest}:  # or a worker would take the blame
                open_blob(to_bytes(folder_of(self._resumed)), digest).close()
            self._outs[id] = files
        return self._outs.get(id, [])

    def warnings(self, is_finished: bool) -> list[str]:
        """Names the red children of a resumed run that have not come back."""
        red = [f"{id} ({verdict})" for id, verdict in self._red_children.items() if id not in self._child_ids]
        if not red:
            return []
        if is_finished:
            return [f"{DROPPED}{join_truncated(red, 5)}, which the parent did not add again"]
        return [f"the run stopped before the parents of {join_truncated(red, 5)} had added them again"]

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
            if len(self._plan.matrix.positions()) + len(self._child_ids) + len(children) > MAX_TASKS:
                raise InputError(f"{{children}}: a run may have {MAX_TASKS:,} tasks at most")
        except InputError as error:
            attempt.verdict = Verdict.ERROR
            attempt.reason = escape_surrogates(str(error))
            return
        fact.children = children
        fact.reusable = {}
        for child in children:
            id = child.task.id
            self._child_ids.add(id)
            earlier = self._earlier_children.pop(id, None)
            if earlier and earlier.task == child.task and not (child.needs or child.task.command.needs):
                fact.reusable[id] = earlier
                self._outs[id] = earlier.attempts[-1].files
