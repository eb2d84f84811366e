"""What passes between tasks: the {out} of needed ones, and the children that one adds."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import msgpack
from msgspec.structs import replace

from covey.coordinator.resume import DROPPED, ResumeState, still_fits
from covey.coordinator.work import WorkFolders
from covey.files.blobs import open_blob
from covey.model.attempt import Attempt, FileEntry, add_content
from covey.model.errors import InputError
from covey.model.failure import MATCHES_NO_CHILD
from covey.model.ids import readable_id, root_id, task_name, without_repeat
from covey.model.result import TaskRecord, record_of
from covey.model.task import ChildTask, Task
from covey.model.text import escape_surrogates, join_truncated, to_bytes
from covey.model.verdict import Verdict
from covey.scheduler.messages import AttemptEnded
from covey.store.last_results import LastResults
from covey.store.run import Run, folder_of
from covey.suite.files import MAX_TASKS
from covey.suite.plan import Plan

if TYPE_CHECKING:
    from covey.coordinator.gathering import GatheredResults

PARENTS_FILES = "its parent's files"


class NeededOutputs:
    """The files of {out} of each task that another may name as {needs.NAME}, also from before a resume."""

    def __init__(self, plan: Plan, resumed: Run | None, work: WorkFolders, store: str) -> None:
        self._plan = plan
        self.work = work
        self._resumed = resumed
        self.files: dict[str, list[FileEntry]] = {}  # by id
        self.gathered: GatheredResults | None = None
        if plan.gathered:
            from covey.coordinator import gathering

            self.gathered = gathering.GatheredResults(plan, resumed, to_bytes(store))

    def on_last_attempt(self, task: Task, event: AttemptEnded) -> None:
        is_child = task.id != root_id(task.id)
        if event.attempt.children or is_child or task_name(task.id) in self._plan.outs_in_use:
            self.files[task.id] = event.attempt.files

    def needed_by(self, task: Task) -> dict[str, list[FileEntry]]:
        """Returns the files of each {needs.NAME} by that name, and of each {gather.NAME} by the whole placeholder."""
        files = {name: self._files_of(id) for name, id in task.command.needs.items()}
        return files | self.gathered.files_for(task) if self.gathered and task.command.gathers else files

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

    def __init__(self, plan: Plan, resume: ResumeState, outputs: NeededOutputs, last_results: LastResults) -> None:
        self._last_results = last_results
        self._plan = plan
        self._resume = resume
        self._outputs = outputs
        self._ids: set[str] = set()
        self._awaited: set[str] = set()  # the children that a sibling waits for
        self._plainly_needed: set[str] = set()  # those of them whose {out} it does not name
        self._parent_states: dict[str, bytes] = {}  # by a child's id, a digest of its parent's files
        self._listed: set[str] = set()  # the parents that have added their children
        self._searched: set[str] = set()  # those that may yet add a child that -k matches
        if plan.child_selection and plan.child_selection.unmatched:
            is_open = (position not in resume.verdicts for position in plan.matrix.positions())
            ids = itertools.compress(plan.matrix.ids(), is_open)
            self._searched = {id for id in ids if without_repeat(id) in plan.child_selection.candidates}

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
        self._listed.add(without_repeat(parent.id))
        event.children = children = self._urgent_first(children)
        event.reusable = {}
        attempt = event.attempt
        state = b""
        if (attempt.declared or attempt.reads) and not parent.runner:
            state = add_content({}, msgpack.encode((attempt.declared, attempt.reads)))[:16].encode()
        for child in children:
            id = child.task.id
            self._ids.add(id)
            if awaited := {children[index].task.id for index in (*child.needs, *child.after)}:
                self._awaited |= awaited
                self._plainly_needed |= awaited - {*child.task.command.needs.values()}
            if state:
                self._parent_states[id] = state
            earlier = self._resume.children.pop(id, None)
            is_stateful = child.task.test and child.task.test.is_stateful
            if not earlier or child.needs or child.task.command.needs or is_stateful:
                continue
            if still_fits(earlier, child.task) and earlier.attempts[0].declared.get(PARENTS_FILES, b"") == state:
                event.reusable[id] = earlier
                self._outputs.files[id] = earlier.attempts[-1].files

    def is_awaited(self, task: Task) -> bool:
        """Says whether another task may use what this one leaves: one that needs it or its parent, or a child."""
        return task_name(task.id) in self._plan.needed or task.id in self._awaited or "children" in task.command.late

    def is_plainly_needed(self, task: Task) -> bool:
        return task_name(task.id) in self._plan.plainly_needed or task.id in self._plainly_needed

    def add_parents_files(self, task: Task, attempt: Attempt) -> None:
        """Records in a child's attempt on which files its parent has run, which may have built what it runs."""
        if state := self._parent_states.get(task.id):
            attempt.declared = attempt.declared | {PARENTS_FILES: state}

    def _urgent_first(self, children: list[ChildTask]) -> list[ChildTask]:
        """Sorts children as `order.py` does the suite's tasks. The tests of a group stay together."""
        from covey.suite.child_selection import in_order

        groups: dict[object, list[int]] = {}
        urgency: dict[object, tuple[bool, float]] = {}
        for index, child in enumerate(children):
            was_red, child.seconds = self._last_results.get(without_repeat(child.task.id), (False, child.seconds))
            key = (child.task.test and child.task.test.group) or index
            groups.setdefault(key, []).append(index)
            red, seconds = urgency.get(key, (False, 0.0))
            urgency[key] = red or was_red, seconds + (child.seconds or 0.0)
        keys = sorted(groups, key=urgency.__getitem__, reverse=True)
        return in_order(children, [index for key in keys for index in groups[key]])

    def checked(self, record: TaskRecord) -> TaskRecord:
        """Returns a task's result, as an error if it was the last in which a pattern of -k could have matched."""
        selection = self._plan.child_selection
        if record.id not in self._searched or not selection:
            return record
        self._searched.remove(record.id)
        if self._searched or not selection.unmatched or record.verdict.red:
            return record
        reason = escape_surrogates(f"-k {next(iter(selection.unmatched))} {MATCHES_NO_CHILD}; see `covey list`")
        attempts = [replace(attempt, verdict=Verdict.ERROR, reason=reason) for attempt in record.attempts[-1:]]
        return replace(record, verdict=Verdict.ERROR, reason=reason, attempts=[*record.attempts[:-1], *attempts])

    def warnings(self, is_finished: bool) -> list[str]:
        gone = self._plan.child_selection.gone(self._listed) if self._plan.child_selection else []
        names = join_truncated([*map(readable_id, gone)], 5)
        return [*self._resume_warnings(is_finished), *([f"--failed did not find {names} any more"] if gone else [])]

    def _resume_warnings(self, is_finished: bool) -> list[str]:
        """Names the red children of a resumed run that have not come back."""
        red = [f"{id} ({verdict})" for id, verdict in self._resume.red_children.items() if id not in self._ids]
        if not red:
            return []
        if is_finished:
            return [f"{DROPPED}{join_truncated(red, 5)}, which the parent did not add again"]
        return [f"the run stopped before the parents of {join_truncated(red, 5)} had added them again"]
