"""The JSON that the pages' scripts ask for. It is no part of the API, and may change with the scripts."""

import asyncio
import itertools
import zipfile
from typing import Annotated, Literal

from litestar import Response, get
from litestar.params import FromPath, FromQuery, PathParameter, QueryParameter

from covey.model.control import ControlRequest, TaskStatus
from covey.model.errors import CoveyError
from covey.model.ids import without_repeat
from covey.model.text import duration, size
from covey.protocol import http
from covey.reports.detail import one_line
from covey.reports.text import printable
from covey.reports.view.entry import Entry, EntryLimits, find_entry, live_entry
from covey.reports.view.heading import Heading, heading
from covey.reports.view.rows import label_of
from covey.server.errors import NotFound, RequestError
from covey.server.index import RunEntry
from covey.server.operations import ServerOperations
from covey.server.stored import REPORT_FORMATS
from covey.server.web.middleware import ServerRequest
from covey.store.run import histories

Json = dict[str, object]
Outcome = Literal["", "running", "passed", "failed", "stopped", "died"]
_RUNS_SHOWN = 30
_RUNS_IN_TRENDS = 500
_MAX_TRENDS = 12
_MAX_WAITING_PER_RUN = 3
_LIMITS = EntryLimits(lines=5000, line_length=5000, cases=20, members=64, files=1000, curves=50)


def _heading(operations: ServerOperations, entry: RunEntry) -> Heading:
    return heading(entry.number, entry.name, operations.runs.current_summary(entry).summary)


@get("/view/runs")
async def runs(
    request: ServerRequest,
    name: FromQuery[str] = "",
    user: FromQuery[str] = "",
    branch: FromQuery[str] = "",
    outcome: Annotated[Outcome, QueryParameter(name="state")] = "",
    before: FromQuery[int | None] = None,
) -> Json:
    """Lists the runs whose name, user and branch contain these texts."""
    operations = request.operations

    def matches(entry: RunEntry) -> bool:
        summary = entry.summary.summary
        pairs = (name, entry.name), (user, entry.owner_name), (branch, summary.branch)
        if not all(wanted.strip().casefold() in text.casefold() for wanted, text in pairs):
            return False
        return not outcome or outcome == ("running" if entry.is_active else heading(entry.number, "", summary).outcome)

    def find() -> list[RunEntry]:
        entries = operations.index.all_entries(request.user, before, page_size=_RUNS_SHOWN + 1)
        return [*itertools.islice(filter(matches, entries), _RUNS_SHOWN + 1)]

    found = await asyncio.to_thread(find) if name or user or branch or outcome else find()
    return {
        "runs": [(entry.owner_name, _heading(operations, entry)) for entry in found[:_RUNS_SHOWN]],
        "has_older": len(found) > _RUNS_SHOWN,
        "url": request.server_url,
    }


@get("/view/trends")
async def trends(request: ServerRequest, name: FromQuery[str] = "", user: FromQuery[str] = "") -> Json:
    """Gives the latest runs of each name, oldest first."""
    operations = request.operations
    entries = await asyncio.to_thread(operations.index.named_entries, request.user, _RUNS_IN_TRENDS)
    series: dict[tuple[str, str], list[RunEntry]] = {}
    for entry in entries:
        if name.strip().casefold() in entry.name.casefold() and user.strip().casefold() in entry.owner_name.casefold():
            series.setdefault((entry.owner_name, entry.name), []).append(entry)
    shown = [
        (owner, [_heading(operations, entry) for entry in own[:_RUNS_SHOWN][::-1]])
        for (owner, _), own in itertools.islice(series.items(), _MAX_TRENDS)
    ]
    return {"trends": shown, "left_out": len(series) - len(shown)}


@get("/view/workers")
async def workers(request: ServerRequest) -> Json:
    operations = request.operations
    found = http.WorkerList([], [])
    problem = ""
    try:
        found = await operations.workers.survey()
    except CoveyError as error:
        problem = str(error)
    worker_rows = [
        [
            worker.name,
            str(worker.slots),
            size(worker.memory),
            str(worker.gpus),
            worker.platform,
            " ".join(f"{name}={','.join(values)}" for name, values in worker.labels.items()),
            worker.problem,
        ]
        for worker in found.workers
    ]
    device_rows = [
        [each.worker, each.name, each.key, each.kind, each.state, each.holder, "; ".join(each.queue), each.note]
        for each in found.devices
    ]
    notes = [f"{name} holds {cpus} of the slots." for name, cpus in operations.cpus_held().items() if cpus]
    for group, users in operations.accounts.reservations().items():
        notes.append(f"The group {group} is reserved for {', '.join([*users, 'admins'])}.")
    waiting = []
    for status in map(operations.runs.cached_status, operations.index.active(request.user)):
        tasks = [task for task in status.tasks if task.why][:_MAX_WAITING_PER_RUN]
        waiting += [(status.run, *_unfinished_row(task)) for task in tasks]
    return {
        "problem": printable(problem),
        "workers": [[*map(printable, row)] for row in worker_rows],
        "devices": [[*map(printable, row)] for row in device_rows],
        "notes": [*map(printable, notes)],
        "waiting": waiting,
    }


def _unfinished_row(task: TaskStatus) -> tuple[str, str, str, str]:
    where = "" if task.seconds is None else f"{duration(task.seconds)} on {task.worker}"
    return task.id, label_of(task.id), task.state, printable("; ".join(filter(None, (task.why, where))))


@get("/runs/{number:int}/view")
async def run_state(request: ServerRequest, number: FromPath[int]) -> Json:
    """Tells what is known of a run without reading its results, and which version of its view there is."""
    operations = request.operations
    entry = request.visible_run(number)
    summary = operations.runs.current_summary(entry)
    run_heading = heading(number, entry.name, summary.summary)
    view = operations.reports.view(entry)
    requests = operations.index.control_requests(number) if entry.is_active else []
    actions = ["rerun"] if run_heading.tone == "red" else []
    if entry.is_active:
        actions = [] if summary.summary.paused else ["pause"]
        actions += ["unpause"] if any(each.action == "pause" for each in requests) else []
        actions += ["stop"]
    return {
        "heading": run_heading,
        "owner": entry.owner_name,
        "is_active": entry.is_active,
        "labels": {"name": entry.name, "description": entry.description, "priority": str(entry.priority)},
        "actions": actions if entry.allows("full") else [],
        "may_edit": entry.allows("full"),
        "shares": operations.index.shares(number) if entry.allows("owner") else None,
        "notifications": [
            (printable(each.in_words()), bool(each.problem)) for each in operations.index.notifications(number)
        ],
        "reports": [*REPORT_FORMATS],
        "reds": [(red.id, label_of(red.id), red.verdict, one_line(red.reason)) for red in summary.reds],
        "unfinished": [*map(_unfinished_row, operations.runs.cached_status(entry).tasks)],
        "version": view.version,
        "view_problem": printable(str(view.error or "")),
    }


@get("/runs/{number:int}/view/parts/{name:str}")
async def view_part(
    request: ServerRequest, number: FromPath[int], name: Annotated[str, PathParameter(max_length=100)]
) -> Response[bytes]:
    path = await request.operations.reports.path(request.visible_run(number), "view")

    def read() -> bytes:
        with zipfile.ZipFile(path) as parts:
            if name not in parts.namelist():
                raise NotFound(f"run {number} has no such part; load the page again")
            return parts.read(name)

    return Response(await asyncio.to_thread(read), media_type="application/json", headers={"content-encoding": "gzip"})


@get("/runs/{number:int}/view/entry")
async def view_entry(request: ServerRequest, number: FromPath[int], id: FromQuery[str]) -> Entry | None:
    """Gives a task or a case. It gives null for an id that the run does not have, or has not stored yet."""
    operations = request.operations
    entry = request.visible_run(number)
    url = request.server_url
    found = await asyncio.to_thread(lambda: find_entry(operations.stored(entry, url), id, _LIMITS))
    if found or not entry.is_active:
        return found
    try:
        status = await operations.control_run(request.user, number, ControlRequest("tail", [id], wants_series=True))
    except RequestError:  # it could mean several
        return None
    if not status.tasks:
        return None
    own = without_repeat(status.tasks[0].id)
    past = await asyncio.to_thread(lambda: histories(operations.stored(entry), [own]))
    return live_entry(status.tasks[0], past.get(own))
