"""The routes below /api/v1. `app.py` finds each one here, and its docstring goes into the OpenAPI document."""

import asyncio
import contextlib
import os
from typing import Annotated, Literal

from litestar import Response, delete, get, patch, post, put
from litestar.params import FromPath, FromQuery, HeaderParameter, JSONBody, PathParameter, QueryParameter
from litestar.response import Stream

from covey.files.blobs import BlobWriter
from covey.model.control import ControlRequest, OutputPosition, Status
from covey.model.device import DeviceStatus
from covey.model.history import Flaky, FlakyTable, History
from covey.model.text import size
from covey.protocol import http
from covey.server.errors import RequestError, TooLarge
from covey.server.stored import ReportKind
from covey.server.web.middleware import ServerRequest
from covey.server.web.responses import OCTETS, attachment, content_attachment, journal_events, report_attachment
from covey.store.liveness import store_lock
from covey.store.run import RowKind
from covey.version import __version__

Digest = Annotated[str, PathParameter(pattern=http.DIGEST, max_length=64)]
Position = Annotated[int, QueryParameter(ge=-1, le=1 << 62)]
Count = Annotated[int, QueryParameter(ge=0, le=1 << 62)]
PageSize = Annotated[int, QueryParameter(ge=1, le=1000)]


@put("/files/{digest:str}", status_code=204, request_max_body_size=None)
async def upload(request: ServerRequest, digest: Digest) -> None:
    """Stores the body, whose SHA-256 this is, among the caller's own contents."""
    request.operations.check_may_run(request.user)
    store = request.operations.state.store(request.user.id).folder
    max_bytes = request.operations.config.limits.upload_bytes
    too_large = TooLarge(f"the server takes up to {size(max_bytes)} of files for a run; narrow `inputs`")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    await request.operations.check_room(request.user, int(request.headers.get("content-length", 0)))
    with contextlib.ExitStack() as stack:
        await asyncio.to_thread(stack.enter_context, store_lock(store))
        file = stack.enter_context(contextlib.closing(BlobWriter(os.fsencode(store))))
        async for chunk in request.stream():
            file.write(chunk)
            if file.size > max_bytes:
                raise too_large
        if file.digest() != digest:
            raise RequestError("it changed while it was being sent; try again")
        await asyncio.to_thread(file.commit)
    request.operations.quotas.add(request.user.id, file.size)


@post("/runs")
async def submit(request: ServerRequest, data: JSONBody[http.RunSubmission]) -> http.RunInfo:
    """Starts a run. Status 409 may list the contents to upload first."""
    return await request.operations.submit(request.user, data, str(request.base_url).rstrip("/"))


@get("/runs")
async def list_runs(
    request: ServerRequest,
    owner: FromQuery[str | None] = None,
    before: FromQuery[int | None] = None,
    most: PageSize = 50,
) -> list[http.RunInfo]:
    """Lists the runs that the caller may see, the latest first."""
    return [*map(request.operations.info, request.operations.index.entries(request.user, owner, before, most))]


@get("/runs/{number:int}")
async def read_run(request: ServerRequest, number: FromPath[int]) -> http.RunInfo:
    """Returns a run's state and its counts of verdicts."""
    return request.operations.info(request.visible_run(number))


@patch("/runs/{number:int}")
async def edit_run(request: ServerRequest, number: FromPath[int], data: JSONBody[http.RunEdit]) -> http.RunInfo:
    """Changes a run's name, description or priority."""
    return request.operations.edit(request.user, number, data)


@delete("/runs/{number:int}", status_code=200)
async def remove_run(request: ServerRequest, number: FromPath[int]) -> http.RemovalInfo:
    """Removes a run that is over."""
    return await request.operations.remove(request.user, number)


@get("/runs/{number:int}/results")
async def results(
    request: ServerRequest,
    number: FromPath[int],
    kind: FromQuery[RowKind] = "verdicts",
    after: Position = -1,
    most: PageSize = 100,
    id: FromQuery[str | None] = None,
) -> http.ResultPage:
    """Returns results in the suite's order, or the one with an id. `notable` leaves out plain passes."""
    entry = request.visible_run(number)

    def read() -> http.ResultPage:
        rows, next_after = request.operations.stored(entry).rows(kind, after, most, id)
        return http.ResultPage([http.ResultRow(*row) for row in rows], next_after)

    return await asyncio.to_thread(read) if kind == "notable" or most > 100 else read()


@get("/runs/{number:int}/packed/{part:str}", media_type=OCTETS)
async def packed(
    request: ServerRequest, number: FromPath[int], part: FromPath[Literal["matrix", "request"]]
) -> Response[bytes]:
    """Returns a run's matrix or request as it is stored, for covey's own client."""
    return attachment(request.operations.stored(request.visible_run(number)).packed(part), part)


@get("/runs/{number:int}/contents/{digest:str}", media_type=OCTETS)
async def content(request: ServerRequest, number: FromPath[int], digest: Digest) -> Response[bytes]:
    """Returns an output or a file of this run."""
    return await content_attachment(request.operations, request.visible_run(number), digest, name=digest)


@get("/runs/{number:int}/reports/{kind:str}", media_type=OCTETS)
async def report(request: ServerRequest, number: FromPath[int], kind: FromPath[ReportKind]) -> Response[bytes]:
    """Returns what `covey report --KIND` writes. For a run that goes on, it may be some seconds old."""
    return await report_attachment(request.operations, request.visible_run(number), kind, request.server_url)


@get("/runs/{number:int}/flaky")
async def known_flaky(request: ServerRequest, number: FromPath[int]) -> list[Flaky]:
    """Lists the run's red tasks and their cases that earlier runs have shown to be flaky, for its owner or an admin."""
    return await request.operations.known_flaky(request.visible_run(number))


@get("/history")
async def history(request: ServerRequest, id: FromQuery[str], folder: FromQuery[str | None] = None) -> History:
    """Returns the results of a task or a case in the caller's runs, of one suite's folder or of all."""
    return await request.operations.history(request.user, id, folder)


@get("/flaky")
async def flaky(
    request: ServerRequest,
    last: Annotated[int | None, QueryParameter(ge=1, le=1 << 30)] = None,
    folder: FromQuery[str | None] = None,
    until: Count = 1 << 62,
) -> FlakyTable:
    """Ranks what has both passed and failed on the same code in the caller's runs, up to that numbered `until`."""
    return await request.operations.flaky(request.user, last, folder, until)


@get("/runs/{number:int}/events", media_type="text/event-stream")
async def stream(
    request: ServerRequest,
    number: FromPath[int],
    last: Annotated[str, HeaderParameter(name="Last-Event-ID", pattern="^[0-9]{1,15}$")] = "0",
) -> Stream:
    """Streams server-sent events, each with `tasks` and `counts`, and at last one named `end`."""
    request.visible_run(number)
    events = journal_events(request.operations, number, int(last), request.identify)
    return Stream(events, media_type="text/event-stream", headers={"X-Accel-Buffering": "no"})


@get("/runs/{number:int}/status")
async def status(
    request: ServerRequest,
    number: FromPath[int],
    match: FromQuery[list[str] | None] = None,
    most: Annotated[int, QueryParameter(ge=0, le=100_000)] = 100,
) -> Status:
    """Tells what runs, with its last line and latest metrics, and why each waiting task waits."""
    control_request = ControlRequest("status", match or [], most=most, wants_progress=True)
    return await request.operations.control_run(request.user, number, control_request)


@get("/runs/{number:int}/tail")
async def tail(
    request: ServerRequest,
    number: FromPath[int],
    id: FromQuery[str],
    rank: Count = 0,
    started_ms: Count = 0,
    stdout: Count = 0,
    stderr: Count = 0,
) -> Status:
    """Gives an unfinished task's output since the `position` of the last reply. For a finished one it has no task."""
    since = OutputPosition(started_ms, stdout, stderr) if started_ms else None
    control_request = ControlRequest("tail", [id], since=since, rank=rank)
    return await request.operations.control_run(request.user, number, control_request)


@post("/runs/{number:int}/pause", status_code=200)
async def pause(request: ServerRequest, number: FromPath[int], data: JSONBody[http.ControlArguments]) -> Status:
    """Freezes the run, or the tasks that match."""
    return await request.operations.control_run(request.user, number, ControlRequest("pause", data.match))


@post("/runs/{number:int}/unpause", status_code=200)
async def unpause(request: ServerRequest, number: FromPath[int], data: JSONBody[http.ControlArguments]) -> Status:
    """Lets paused tasks go on."""
    return await request.operations.control_run(request.user, number, ControlRequest("unpause", data.match))


@post("/runs/{number:int}/stop", status_code=200)
async def stop(request: ServerRequest, number: FromPath[int], data: JSONBody[http.ControlArguments]) -> Status:
    """Cancels the run, or the tasks that match, and does not wait."""
    reason = data.reason or f"stopped by {request.user.name}"
    stop_request = ControlRequest("stop", data.match, at_once=data.at_once, reason=reason)
    return await request.operations.control_run(request.user, number, stop_request)


@post("/runs/{number:int}/rerun-failed")
async def rerun_failed(request: ServerRequest, number: FromPath[int]) -> http.RunInfo:
    """Starts a run of the red tasks, with the same files, owner and shares."""
    return await request.operations.rerun_red(request.user, number)


@get("/runs/{number:int}/shares")
async def shares(request: ServerRequest, number: FromPath[int]) -> dict[str, http.Right]:
    """Returns the right of each user with whom the run is shared."""
    request.visible_run(number)
    return request.operations.index.shares(number)


@put("/runs/{number:int}/shares/{name:str}", status_code=204)
async def share(
    request: ServerRequest, number: FromPath[int], name: FromPath[str], data: JSONBody[http.ShareGrant]
) -> None:
    """Shares a run: `read` sees and downloads; `full` also controls and removes."""
    request.operations.share(request.user, number, name, data.right)


@delete("/runs/{number:int}/shares/{name:str}")
async def unshare(request: ServerRequest, number: FromPath[int], name: FromPath[str]) -> None:
    """Takes a user's right away, and ends their streams."""
    request.operations.share(request.user, number, name, right=None)


@get("/server")
async def about(request: ServerRequest) -> http.ServerInfo:
    """Tells who the caller is, and the server's limits."""
    user = request.user
    refusal = request.operations.why_may_not_run(user)
    config = request.operations.config
    return http.ServerInfo(__version__, user.name, user.is_admin, config.limits, refusal, list(config.destinations))


@get("/workers")
async def workers(request: ServerRequest) -> http.WorkerList:
    """Lists the workers and their devices, as they were when last inspected."""
    return await request.operations.workers.survey()


@post("/checks", status_code=200)
async def check(request: ServerRequest, data: JSONBody[http.UploadParts]) -> http.WorkerList:
    """Tries an uploaded suite's tools and checks on the workers."""
    return await request.operations.check(request.user, data)


@post("/devices", status_code=200)
async def devices(request: ServerRequest, data: JSONBody[http.DeviceQuery]) -> list[DeviceStatus]:
    """Lists the workers' devices as they are now, with those that the caller declares."""
    if data.declared:
        request.operations.check_may_run(request.user)
    return await request.operations.workers.devices(request.user, data)


@post("/leases")
async def lease(request: ServerRequest, data: JSONBody[http.DeviceQuery]) -> http.LeaseInfo:
    """Asks for a device. Renew the lease until it is held, and for as long as it is needed."""
    request.operations.check_may_run(request.user)
    return request.operations.leases.add(request.user, data)


@put("/leases/{id:str}")
async def renew(request: ServerRequest, id: FromPath[str]) -> http.LeaseInfo:
    """Renews a lease, which ends 30 s after its last renewal."""
    return request.operations.leases.renew(request.user, id)


@delete("/leases/{id:str}")
async def give_back(request: ServerRequest, id: FromPath[str]) -> None:
    """Ends a lease."""
    await request.operations.leases.release(request.user, id)


@delete("/leases", status_code=200)
async def revoke(request: ServerRequest, key: FromQuery[str]) -> list[DeviceStatus]:
    """Ends the caller's leases with this key or device, or for an admin anyone's."""
    return await request.operations.leases.revoke(request.user, key)


@get("/reservations")
async def reservations(request: ServerRequest) -> dict[str, list[str]]:
    """Returns the users of each reserved group of workers."""
    return request.operations.accounts.reservations()


@put("/reservations", status_code=204)
async def reserve(request: ServerRequest, data: JSONBody[http.GroupReservation]) -> None:
    """Keeps a group for these users, and admins."""
    await request.operations.reserve(request.user, data.group, data.users)


@delete("/reservations")
async def unreserve(request: ServerRequest, group: FromQuery[str]) -> None:
    """Opens a group to all users' later runs."""
    await request.operations.reserve(request.user, group, names=[])
