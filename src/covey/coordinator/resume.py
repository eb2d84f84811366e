"""Works out what --resume and --failed ask for, and which results of an earlier run still hold."""

import itertools
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from covey.coordinator.revision import after_resume
from covey.model.attempt import NOT_KEPT, KeyParts
from covey.model.errors import InputError
from covey.model.failure import SHARED_FAILURE
from covey.model.ids import root_id, without_repeat
from covey.model.matrix import GroupMemo, groups_of
from covey.model.request import RunRequest, Selection, SuiteSource
from covey.model.result import TaskRecord, failure_of, origin_of, record_of, stands_for_children
from covey.model.task import CHECKPOINT, WORK, Task
from covey.model.text import count, join_truncated, to_bytes
from covey.model.verdict import Verdict
from covey.model.worker import SHARED_DISK, place_of_work
from covey.store.database import WORK_FOLDER
from covey.store.run import Run, earlier_runs, folder_of, matrix_of, recorded_results, request_of
from covey.suite.plan import Plan

DROPPED = "the resume dropped "
"""The start of each warning about results that have gone without a successor."""
_DEFINITION = "its definition or its limits changed"
_LAST_PLAIN_STATUS = 128  # above it, a shell reports a signal
_FROM_NEEDS = (Verdict.BLOCKED, Verdict.SKIP)


class ResumeState(Struct):
    """The results and facts that a resumed run keeps from before. It is empty for a new run."""

    run: Run | None = None
    verdicts: dict[int, Verdict] = {}
    """The verdicts that still hold, by new position."""
    moves: list[tuple[int, int | None]] = []
    """The old and new position of each stored result that moves, or goes."""
    children: dict[str, TaskRecord] = {}
    """Results of children whose parents will run again, and may add them again."""
    seconds: float = 0.0
    gone: dict[str, Verdict] = {}
    """The verdicts of the tasks that the suite no longer has."""
    red_children: dict[str, Verdict] = {}
    """The red children whose results go, since their parents will run again."""
    work_places: dict[str, str] = {}
    """By a task's id, the worker whose own folder has its {work}."""
    again: Counter[str] = field(default_factory=Counter)
    """How many results are dropped for each reason."""
    changed_files: set[str] = set()
    """Those that a task has declared."""
    has_unobserved: bool = False
    """Whether a result may stand of which only the declared files are known."""
    last_end: float = 0.0

    def warnings(self) -> list[str]:
        if not self.gone:
            return []
        red_first = sorted(self.gone.items(), key=lambda item: not item[1].red)
        names = join_truncated([f"{id} ({verdict})" for id, verdict in red_first], 5)
        return [f"{DROPPED}the results of {count(len(self.gone), 'task')} that the suite no longer has: {names}"]

    def counts(self) -> Counter[Verdict]:
        return Counter(self.verdicts.values())


def resume_state(run: Run, plan: Plan, changes_since: Callable[[TaskRecord], list[str]]) -> ResumeState:
    """Matches stored results with tasks by id. A task runs again if it or its files changed, or a need runs again."""
    matrix = plan.matrix
    state = ResumeState(run)
    old_extent = matrix_of(run).extent
    kept = state.verdicts
    old_positions = dict[int, int]()
    children: dict[str, TaskRecord] = {}
    parents: list[tuple[TaskRecord, Callable[[str], bytes]]] = []
    outdated: set[int | None] = set()
    first = float("inf")
    last = 0.0
    in_store = to_bytes(f"{os.path.realpath(folder_of(run))}/{WORK_FOLDER}/")

    def drop(position: int, why: str) -> None:
        if verdict := kept.pop(position, None):
            state.moves.append((old_positions.pop(position, position), None))
            if why and verdict not in _FROM_NEEDS:
                state.again[why] += 1

    def has_other_files(record: TaskRecord) -> bool:
        changed = _changed_devices(record, plan) or changes_since(record)
        is_observed = record.attempts and record.attempts[0].reads
        if changed:
            state.changed_files.update(() if is_observed else changed)
            state.again[f"{join_truncated(changed, 2)} changed"] += is_final(record)
        elif record.attempts and (not is_observed or NOT_KEPT in record.attempts[0].cache_note):
            state.has_unobserved = True
        return bool(changed)

    for result in recorded_results(run):
        record = record_of(result)
        if not result.cached:
            for attempt in record.attempts:
                first = min(first, attempt.started)
                last = max(last, attempt.started + attempt.seconds)
        if record.attempts and record.attempts[-1].late.get(WORK):
            writers = [each for each in record.attempts[-1].processes() if WORK in each.late]
            places = [SHARED_DISK if each.late[WORK].startswith(in_store) else each.worker for each in writers]
            if place := place_of_work(places):
                state.work_places[record.id] = place
        if record.attempts and record.attempts[-1].children:
            parents.append((record, origin_of(result).read))
        if record.position >= old_extent:
            if matrix.position_of(root_id(record.id)) is None:
                state.gone[record.id] = record.verdict
            elif record.verdict.red:
                state.red_children[record.id] = record.verdict
            if failure_of(result) == SHARED_FAILURE and not is_final(record):  # alone, the test would pass
                outdated.add(matrix.position_of(root_id(record.id)))
            if has_other_files(record):
                state.moves.append((record.position, None))
            else:
                children[record.id] = record
            continue
        new = matrix.position_of(record.id)
        if new is None:
            state.gone[record.id] = record.verdict
        if new is not None and record.task:
            task = plan.task(new)
            if not still_fits(record, task):
                outdated.add(new)
                state.again[_DEFINITION] += is_final(record)
            elif has_other_files(record):
                outdated.add(new)
            elif record.attempts and record.attempts[-1].children:
                record.task = task  # from which its children inherit
        if new is None or new in outdated or not is_final(record):
            state.moves.append((record.position, None))
        else:
            kept[new] = record.verdict
            if new != record.position:
                old_positions[new] = record.position
    state.last_end = last
    state.seconds = max(0.0, last - first) if run.seconds is None else run.seconds

    for parent, read in parents:
        root = matrix.position_of(root_id(parent.id))
        if root is not None and root in kept and not _children_hold(plan, parent, read, children):
            drop(root, "" if parent.task and parent.task.runner else "a child is to run again")
    # Needs have lower positions, so what is kept of a group is settled by the time that it is asked about.
    has_passed = GroupMemo(lambda group: all(kept.get(need) in (Verdict.PASS, Verdict.FLAKY) for need in group))

    def needs_hold(position: int) -> bool:
        return all(map(has_passed, groups_of(plan.needs(position))))

    for position in sorted(kept):
        # A result that came from its needs alone is worked out again, since the needs may be others now.
        if plan.needs(position) and (kept[position] in _FROM_NEEDS or not needs_hold(position)):
            drop(position, "a task that it needs runs again")
    state.moves += [(old, new) for new, old in old_positions.items()]

    free = matrix.extent
    for record in children.values():
        if (root := matrix.position_of(root_id(record.id))) in kept:
            kept[free] = record.verdict
            state.moves.append((record.position, free))
            state.red_children.pop(record.id, None)
            free += 1
            continue
        state.moves.append((record.position, None))
        is_leaf = record.attempts and not record.attempts[-1].children
        if is_leaf and is_final(record) and root is not None and root not in outdated and needs_hold(root):
            state.children[record.id] = record
        elif is_leaf and is_final(record) and root is not None:
            state.again["its parent runs on other files or needs"] += 1
    state.again = +state.again
    return state


def device_part(plan: Plan, name: str) -> KeyParts:
    """Returns what an attempt records of the suite's declaration of its device; nothing if a host declares it."""
    parts = {}
    for device in (each for each in plan.devices if name == each.name or name.startswith(f"{each.name}-")):
        settings = {key: value for key, value in device.settings.items() if key not in ("count", "boot_timeout")}
        parts[f"[devices.{device.name}]"] = zlib.crc32(msgpack.encode((device.kind, settings))).to_bytes(4)
    return parts


def _changed_devices(record: TaskRecord, plan: Plan) -> list[str]:
    last = record.attempts[-1] if record.attempts else None
    now = device_part(plan, last.device) if last and last.device else {}
    return [name for name, part in now.items() if last and last.declared.get(name, part) != part]


def still_fits(record: TaskRecord, task: Task) -> bool:
    """Says whether a result is one of this task. A green one outlasts a change of the limits within which it stays."""
    old = record.task
    if not old or old == task:
        return bool(old)
    if old.essence() != task.essence():
        return False
    if all(getattr(old, limit) == getattr(task, limit) for limit in ("timeout", "grace", "retries", "demand")):
        return True
    last = record.attempts[-1] if record.attempts else None
    is_green = last is None or last.verdict in (Verdict.PASS, Verdict.SKIP, Verdict.XFAIL)
    return is_green and (last is None or task.allows(last))


def _children_hold(plan: Plan, parent: TaskRecord, read: Callable[[str], bytes], stored: dict[str, TaskRecord]) -> bool:
    """Says whether a parent's lines still make the stored children, which changed defaults or axes may prevent."""
    if parent.task and parent.task.runner:
        return False  # only the runner knows whether its suite has changed
    attempt = parent.attempts[-1]
    try:
        children = plan.children(parent.task, read(attempt.children)) if parent.task else []
    except InputError:
        return attempt.verdict is Verdict.ERROR
    return all(
        (record := stored.get(child.task.id)) is not None and still_fits(record, child.task) and is_final(record)
        for child in children
    )


def is_final(record: TaskRecord) -> bool:
    """Says whether a resume may keep this result."""
    if record.verdict is Verdict.CANCELLED or not record.task:
        return False
    if not record.attempts:
        return record.verdict is not Verdict.ERROR  # it did not fit, and -j may be another now
    if record.attempts[-1].lost or record.attempts[-1].interference:
        return not record.task.rerun
    last = record.attempts[-1]
    was_ended = last.verdict is Verdict.TIMEOUT or last.signal or (last.exit_status or 0) > _LAST_PLAIN_STATUS
    if was_ended and record.verdict.red and CHECKPOINT in record.task.command.late:
        return False  # it can go on from where it was
    return not record.task.is_retried_after(record.attempts[-1])


def request_to_resume(run: Run, asked: RunRequest) -> tuple[RunRequest, Iterable[str] | None]:
    """Returns the request that goes on with a run, and the ids that it is narrowed to."""
    before = request_of(run)
    if run.state == "running":
        raise InputError(f"run {run.number} is still running; see `covey status`, or end it with `covey stop`")
    if before.is_merged:
        advice = "run a missing shard and merge again, or use --failed for what is red"
        raise InputError(f"run {run.number} was merged from shards, and cannot go on; {advice}")
    selection = before.selection
    draws_more = 0 < (selection.sample or 0) <= (asked.selection.sample or 0)
    if draws_more and asked.selection.seed in (0, selection.seed):
        selection = replace(selection, sample=asked.selection.sample)
        asked = replace(asked, selection=replace(asked.selection, sample=None, seed=0))
    if asked.selection not in (Selection(), selection, replace(selection, sample=None, seed=0)):
        scope = replace(before, source=SuiteSource("python")).scope() or "the whole suite"
        raise InputError(f"--resume goes on with the selection of run {run.number} ({scope}); give no other")
    request = RunRequest(asked.source, selection, before.forced | asked.forced, before.failed_in)
    request.children = before.children
    request.name = asked.name or before.name
    request.revision = after_resume(before.revision, asked.revision)
    narrowed = set(map(root_id, before.children))
    roots = (id for id in matrix_of(run).ids() if without_repeat(id) not in narrowed)
    return request, itertools.chain(roots, before.children) if before.failed_in else None


def request_for_failed(run: Run, asked: RunRequest) -> tuple[RunRequest, Iterable[str]]:
    """Returns the request of --failed, and the red ids. What an earlier --failed left out is still red."""
    red = set[str]()
    retried = set[str]()
    whole = set[str]()  # the tasks whose red children were all tried again, or have gone
    first = before = request_of(run)
    if before.is_merged and run.stop_reason:
        raise InputError(f"run {run.number} is incomplete ({run.stop_reason}); run that shard, and merge again")
    for each in itertools.chain([run], earlier_runs(run)):
        if each is not run and each.number != first.failed_in:
            continue
        first = request_of(each)
        failed = (result for result in each.results() if result.verdict.red and not stands_for_children(result))
        ids = {
            without_repeat(root_id(result.id) if failure_of(result) == SHARED_FAILURE else result.id)
            for result in failed
        }
        red |= {id for id in ids - retried if root_id(id) not in whole}
        if not first.failed_in:
            break
        retried.update(without_repeat(result.id) for result in each.results())
        if not (first.selection.ids or first.selection.shard):
            whole.update(map(without_repeat, matrix_of(each).ids()))
    if not red:
        raise InputError(f"--failed selects nothing: run {run.number} has no red task")
    selection = replace(asked.selection, values=first.selection.values | asked.selection.values)
    if first.selection.sample:  # the same draws need the same axes, so a new -s cannot narrow them
        if selection.values != first.selection.values or asked.selection.sample or asked.selection.tasks:
            raise InputError(f"run {run.number} was drawn with --sample; narrow --failed with -k alone")
        selection = replace(
            selection, tasks=first.selection.tasks, sample=first.selection.sample, seed=first.selection.seed
        )
    children = sorted(id for id in red if root_id(id) not in red)
    forced = before.forced | asked.forced
    return replace(asked, selection=selection, forced=forced, failed_in=run.number, children=children), red
