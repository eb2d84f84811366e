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
from covey.scheduler.messages import AttemptEnded
from covey.store.run import Run, folder_of
from covey.suite.files import MAX_TASKS
from covey.suite.plan import Plan


class NeededOutputs:
    """The files of {out} of each task that another may name as {needs.NAME}, also from before a resume."""

    def __init__(self, plan: Plan, resumed: Run | None) -> None:
        self._plan = plan
        self._resumed = resumed
        self.files: dict[str, list[FileEntry]] = {}  # by id

    def on_last_attempt(self, task: Task, event: AttemptEnded) -> None:
        is_child = task.id != root_id(task.id)
        if event.attempt.children or is_child or task_name(task.id) in self._plan.outs_in_use:
            self.files[task.id] = event.attempt.files

    def needed_by(self, task: Task) -> dict[str, list[FileEntry]]:
        return {name: self._files_of(id) for name, id in task.command.needs.items()}

    def _files_of(self, id: str) -> list[FileEntry]:
        if id not in self.files and self._resumed:
            try:
                attempts = record_of(self._resumed.result(id)).attempts
            except KeyError:
                attempts = []
            files = attempts[-1].files if attempts else []
            for digest in {file.digest for file in files if file.digest}:  # or a worker would get the blame for damage
                open_blob(to_bytes(folder_of(self._resumed)), digest).close()
            self.files[id] = files
        return self.files.get(id, [])


class ChildTasks:
    """The children that a run's tasks have added, and the results that some had before a resume."""

    def __init__(self, plan: Plan, resume: ResumeState, outputs: NeededOutputs) -> None:
        self._plan = plan
        self._resume = resume
        self._outputs = outputs
        self._ids: set[str] = set()

    def add_to(self, event: AttemptEnded, parent: Task, read: Callable[[str], bytes]) -> None:
        """Adds the children that an attempt wrote to its event. A mistake in them makes the attempt an error."""
        try:
            children = self._plan.children(parent, read(event.attempt.children))
            if taken := [child.task.id for child in children if child.task.id in self._ids]:
                raise InputError(f"{{children}}: another task has added {taken[0]} already")
            if len(self._plan.matrix.positions()) + len(self._ids) + len(children) > MAX_TASKS:
                raise InputError(f"{{children}}: a run may have {MAX_TASKS:,} tasks at most")
        except InputError as error:
            event.attempt.set_error(escape_surrogates(str(error)))
            return
        event.children = children
        event.reusable = {}
        for child in children:
            id = child.task.id
            self._ids.add(id)
            earlier = self._resume.children.pop(id, None)
            if earlier and earlier.task == child.task and not (child.needs or child.task.command.needs):
                event.reusable[id] = earlier
                self._outputs.files[id] = earlier.attempts[-1].files

    def warnings(self, is_finished: bool) -> list[str]:
        """Names the red children of a resumed run that have not come back."""
        red = [f"{id} ({verdict})" for id, verdict in self._resume.red_children.items() if id not in self._ids]
        if not red:
            return []
        if is_finished:
            return [f"{DROPPED}{join_truncated(red, 5)}, which the parent did not add again"]
        return [f"the run stopped before the parents of {join_truncated(red, 5)} had added them again"]
