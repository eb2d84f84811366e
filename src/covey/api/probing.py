"""Runs a bisection's probes: each in a worktree, with its share of the slots or workers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from covey.api import running
from covey.api.arguments import On, Store, server_of, state_folder
from covey.api.options import RunArguments, check_run, worker_config
from covey.api.workers import check
from covey.backends.spec import backend_spec
from covey.coordinator.control import Control
from covey.culprit.rounds import Probe
from covey.culprit.trials import Trials, trials_in
from covey.culprit.worktrees import Worktree
from covey.files.inputs import is_within
from covey.model.errors import CoveyError, InputError, NoTasks
from covey.model.ids import parse_task_id, root_id, split_id, task_name
from covey.model.request import Selection
from covey.model.result import record_of
from covey.model.text import escape_surrogates, join_truncated, to_bytes, to_text
from covey.reports.reads import reads_of
from covey.store import maintenance
from covey.store.database import Database
from covey.store.run import Run, recorded_results
from covey.suite.plan import Plan
from covey.suite.suite import Suite, document_of, load, make_suite, source_of
from covey.system.git import GitError, git
from covey.worker.host import slots_of

_MAX_LANES = 7  # with which 1,000 commits take four rounds
_MAX_TASKS_LOOKED_AT = 1000


class Lane(Struct):
    """The resources of one of the probes that run at once."""

    jobs: int | None
    host: str = ""


def _task_name_of(id: str) -> str:
    return task_name(split_id(id)[0])


def plan_for(suite: Suite, ids: Sequence[str]) -> tuple[Plan, list[str]] | None:
    """Returns the plan of the suite's tasks that these ids belong to, and the ids that it has such a task for."""
    document, place = document_of(suite)
    names = (place / "tasks").table(document.get("tasks", {})).keys() & {_task_name_of(id) for id in ids}
    if not names:
        return None
    axes = (place / "axes").table(document.get("axes", {}))
    used = {axis for id in ids for axis in parse_task_id(id)[1]}
    beyond_default = [axis for axis in sorted(used) if isinstance(axes.get(axis), Mapping) and "default" in axes[axis]]
    try:
        plan = Plan(suite, Selection({axis: ["*"] for axis in beyond_default}, sorted(names)), {})
    except NoTasks:
        of_each = ([id for id in ids if _task_name_of(id) == name] for name in sorted(names) if len(names) > 1)
        return plan_for(suite, [id for own in of_each if plan_for(suite, own) for id in own])
    present = [id for id in ids if plan.matrix.position_of(root_id(split_id(id)[0])) is not None]
    return (plan, present) if present else None


def lanes_for(suite: Suite, ids: Sequence[str], on: On, given: RunArguments, parallel: int | None) -> list[Lane]:
    """Divides the slots or workers among as many probes as can run at once, or among `parallel`."""
    jobs = given.get("jobs")
    found = plan_for(suite, ids)
    if not found or parallel == 1:
        return [Lane(jobs)]
    plan, present = found
    roots = {plan.matrix.position_of(root_id(split_id(id)[0])) or 0 for id in present}
    tasks = [plan.task(position) for position in list(plan.graph.with_needs(roots))[:_MAX_TASKS_LOOKED_AT]]
    if any("shared" in task.command.late for task in tasks):  # two commits would overwrite each other's files
        return [Lane(jobs)]
    is_plain = not (plan.has_devices_or_gangs and any(t.gang or t.services or t.demand.device for t in tasks))
    is_plain &= not any(task.demand.gpus or task.demand.memory or task.demand.labels for task in tasks)
    if not (is_plain or parallel):
        return [Lane(jobs)]
    slots = _slots_by_host(suite, plan, on, given, may_choose_host=is_plain)
    lanes: list[tuple[int, Lane]] = []
    for host, own in slots.items():
        width = max(len({split_id(id)[0] for id in ids}), *(task.demand.cpus or own for task in tasks))
        number = -(-parallel // len(slots)) if parallel else min(max(1, own // width), _MAX_LANES)
        share = max(own // number, *(min(task.demand.cpus, own) for task in tasks), 1)
        lanes += [(turn, Lane(share if on == "local" or jobs else None, host)) for turn in range(number)]
    return [lane for _, lane in sorted(lanes, key=lambda each: each[0])][: parallel or _MAX_LANES] or [Lane(jobs)]


def _slots_by_host(suite: Suite, plan: Plan, on: On, given: RunArguments, may_choose_host: bool) -> dict[str, int]:
    """Returns the slots of each host that a probe is to be sent to, or of all under the name ""."""
    jobs = given.get("jobs")
    if on == "local":
        return {"": slots_of(worker_config(jobs))}
    if on in ("dask", "slurm"):  # each probe starts a cluster of its own
        return {"": 1}
    selection = plan.selection
    workers = check(suite, on=on, only=given.get("only", ()), select=selection.values, tasks=selection.tasks, jobs=jobs)
    slots: dict[str, int] = {}
    for worker in filter(lambda each: each.ok, workers[1:]):
        host = next(iter(worker.labels.get("host", ())), "") if may_choose_host and not server_of(on) else ""
        slots[host] = slots.get(host, 0) + worker.slots
    return slots


class ProbeRunner:
    """Runs probes as runs that no list shows, and removes those when it is closed."""

    def __init__(
        self,
        suite: Suite,
        checkout: str,
        bad: str,
        with_files: Sequence[str],
        on: On,
        store: Store,
        given: RunArguments,
    ) -> None:
        if not server_of(on) and on == "mpi":
            raise InputError("--on mpi carries one run, and a bisection makes many; use another kind of worker")
        self._suite = suite
        self._checkout = checkout
        self._bad = bad
        self._with_files = with_files
        self._on = on
        self._store = store
        self._given = given
        self._folder = os.path.relpath(os.path.realpath(suite.root), checkout)
        source = source_of(suite)
        self._file = os.path.join(self._folder, to_text(os.path.basename(source.path))) if source.kind == "file" else ""
        status = ("status", "--porcelain", "--ignored", "--", f":(literal){self._file}")
        self.prefers_own_file = bool(self._file) and not git(checkout, *status)
        """Whether a probe uses its commit's suite file, which it does if the user's has no uncommitted change."""
        self._numbers: list[int] = []
        self._has_checked_reads = False
        self.metric = ""
        """The metric that probes measure, if any."""
        self.uses_work = False
        """Whether a probe so far has had a {work}, in which another commit may have left something."""

    def run(self, probe: Probe, worktree: Worktree, lane: Lane, control: Control) -> dict[str, Trials]:
        """Returns the trials of each of the probe's tasks. Raises RunError if no probe could run."""
        try:
            worktree.check_out(probe.commit)
            if not os.path.isdir(os.path.join(worktree.path, self._folder)):
                worktree.add_folder_from(self._bad, self._folder)
            worktree.add_from_checkout(self._with_files)
            found = self._suite_in(worktree, probe.ids)
            run = found and self._run_suite(*found, probe, lane, control)
        except (InputError, GitError) as error:
            return {id: Trials(reason=str(error).replace(worktree.path + "/", "")) for id in probe.ids}
        if not (found and run):
            return {id: Trials(is_absent=True) for id in probe.ids}
        present = found[2]
        try:
            if not self._has_checked_reads:
                self._has_checked_reads = True
                self._check_reads(run)
            return {
                id: trials_in(run, id, present, self.metric) if id in present else Trials(is_absent=True)
                for id in probe.ids
            }
        finally:
            if server := server_of(self._store):  # or it would count among those that the server keeps
                with contextlib.suppress(CoveyError):
                    server.remove([run.number])

    def close(self) -> None:
        if self._numbers:
            with contextlib.suppress(CoveyError):  # a later sweep takes them
                database = Database(state_folder(self._store))
                maintenance.clean(database, self._numbers, maintenance.StoreLimits(), forgets=True)

    def _suite_in(self, worktree: Worktree, ids: Sequence[str]) -> tuple[Suite, Plan, list[str]] | None:
        """Returns the commit's own suite if it has one of the tasks, or else the user's, moved into the worktree."""
        own_file = os.path.join(worktree.path, self._file)
        if self.prefers_own_file and os.path.isfile(own_file):
            suite = load(own_file)
            if found := plan_for(suite, ids):
                return suite, *found
            if {_task_name_of(id) for id in ids} & set(document_of(suite)[0].get("tasks", ())):
                return None  # it lacks only their axis values
        root = os.path.normpath(os.path.join(worktree.path, self._folder))
        source = source_of(self._suite)
        path = own_file if self._file else root
        document, place = document_of(self._suite)
        suite = make_suite(root, dict(document), place, replace(source, path=to_bytes(os.path.normpath(path))))
        found = plan_for(suite, ids)
        return found and (suite, *found)

    def _run_suite(self, suite: Suite, plan: Plan, ids: list[str], probe: Probe, lane: Lane, control: Control) -> Run:
        given = self._given.copy()
        given["jobs"] = lane.jobs
        given["select"] = plan.selection.values
        given["tasks"] = sorted({_task_name_of(id) for id in ids})
        given["match"] = sorted({split_id(id)[0] for id in ids})
        given["repeat"] = probe.turns if probe.turns > 1 or self.metric else None  # a turn is never a cache hit
        given["cache_all"] = given.get("cache_all", False) or not self._has_checked_reads
        given["cache"] = not probe.empties_work
        self.uses_work |= plan.uses_work
        checked = check_run(suite, self._store, given)
        checked.request.empties_work = probe.empties_work
        checked.request.is_probe = True
        checked.request.name = f"bisect {probe.commit[:10]}"
        if lane.host:
            other_labels = [each for each in checked.options.only if each[0] != "host"]
            checked.options.only = (*other_labels, ("host", (lane.host,)))
        if server := server_of(self._store):
            from covey.api.submitting import run_checked_on_server

            return run_checked_on_server(server, checked, control)
        run = running.run_checked(checked, backend_spec(self._on), worker_config(lane.jobs), control=control)
        self._numbers.append(run.number)
        return run

    def _check_reads(self, run: Run) -> None:
        """Raises InputError if the first probe, which is observed, has read the user's checkout, not its worktree."""
        tracked = set(git(self._checkout, "ls-files", "-z").split(b"\0"))
        inside = to_bytes(self._checkout).rstrip(b"/") + b"/"
        names = set()
        for result in recorded_results(run):
            if any(attempt.reads for attempt in record_of(result).attempts):
                names |= {read.path.removeprefix(inside) for read in reads_of(result) if read.path.startswith(inside)}
        allowed = [*map(to_bytes, self._with_files)]
        if read := sorted(name for name in names & tracked if not any(is_within(name, each) for each in allowed)):
            files = escape_surrogates(join_truncated([*map(to_text, read)], 3))
            raise InputError(
                f"the task has read {files} from your checkout, and not from the commit's worktree, as with an editable"
                " install or an absolute path; make its paths relative (PYTHONPATH=src, if its runner passes that on),"
                " install the project in a task that it needs, or allow the files with --with"
            )
