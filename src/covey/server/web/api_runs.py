"""The API's routes for runs."""

import asyncio
import contextlib
import functools
import os
from typing import Annotated, Any, Literal

from litestar import Response, delete, get, patch, post, put
from litestar.params import FromPath, FromQuery, HeaderParameter, JSONBody, PathParameter, QueryParameter
from litestar.response import Stream

from covey.files.blobs import BlobWriter
from covey.model.control import ControlRequest, Status
from covey.model.text import size
from covey.protocol import http
from covey.server.errors import Refusal, TooLarge
from covey.server.jobs.protocol import ReportKind
from covey.server.web.downloads import OCTETS, attachment, kept_content
from covey.server.web.events import events
from covey.server.web.gate import Asking, identify, service_of, url_of
from covey.store.liveness import store_lock
from covey.store.run import RowKind

Digest = Annotated[str, PathParameter(pattern=http.DIGEST, max_length=64)]
Position = Annotated[int, QueryParameter(ge=-1, le=1 << 62)]
_ENDINGS = {"json": "jsonl", "junit": "xml", "html": "html", "trace": "json"}


@put("/files/{digest:str}", status_code=204, request_max_body_size=None)
async def upload(request: Asking, digest: Digest) -> None:
    """Stores the body, whose SHA-256 this is, among the caller's own contents."""
    (service := service_of(request)).check_may_run(request.user)
    store = service.state.store(request.user.id).folder
    most = service.settings.limits.upload_bytes
    too_large = TooLarge(f"the server takes up to {size(most)} of files for a run; narrow `inputs`")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    with contextlib.ExitStack() as stack:
        await asyncio.to_thread(stack.enter_context, store_lock(store))
        file = stack.enter_context(contextlib.closing(BlobWriter(os.fsencode(store))))
        async for chunk in request.stream():
            file.write(chunk)
            if file.size > most:
                raise too_large
        if file.digest() != digest:
            raise Refusal("it changed while it was being sent; try again")
        await asyncio.to_thread(file.keep)


@post("/runs")
async def submit(request: Asking, data: JSONBody[http.Submission]) -> http.RunInfo:
    """Starts a run. Status 409 may list the contents to upload first."""
    return service_of(request).info(await service_of(request).submit(request.user, data))


@get("/runs")
async def list_runs(
    request: Asking,
    owner: FromQuery[str | None] = None,
    before: FromQuery[int | None] = None,
    most: Annotated[int, QueryParameter(ge=1, le=1000)] = 50,
) -> list[http.RunInfo]:
    """The runs that the caller may see, the latest first."""
    service = service_of(request)
    return [*map(service.info, service.register.entries(request.user, owner, before, most))]


@get("/runs/{number:int}")
async def read_run(request: Asking, number: FromPath[int]) -> http.RunInfo:
    """A run's state and its counts of verdicts."""
    return service_of(request).info(service_of(request).register.entry(request.user, number))


@patch("/runs/{number:int}")
async def edit_run(request: Asking, number: FromPath[int], data: JSONBody[http.Edit]) -> http.RunInfo:
    """Changes a run's name, description or priority."""
    return service_of(request).info(service_of(request).edit(request.user, number, data))


@delete("/runs/{number:int}", status_code=200)
async def remove_run(request: Asking, number: FromPath[int]) -> http.Removed:
    """Removes a run that is over."""
    return await service_of(request).remove(request.user, number)


@get("/runs/{number:int}/results")
async def results(
    request: Asking,
    number: FromPath[int],
    kind: FromQuery[RowKind] = "verdicts",
    after: Position = -1,
    most: Annotated[int, QueryParameter(ge=1, le=1000)] = 100,
    id: FromQuery[str | None] = None,
) -> http.Page:
    """Results in the suite's order, or the one with an id. `notable` leaves out plain passes."""
    service = service_of(request)
    entry = service.register.entry(request.user, number)

    def read() -> http.Page:
        rows, following = service.stored(entry, "").rows(kind, after, most, id)
        return http.Page([http.Row(*row) for row in rows], following)

    return await asyncio.to_thread(read) if kind == "notable" or most > 100 else read()


@get("/runs/{number:int}/packed/{part:str}", media_type=OCTETS)
async def packed(
    request: Asking, number: FromPath[int], part: FromPath[Literal["matrix", "request"]]
) -> Response[bytes]:
    """For covey's own client."""
    service = service_of(request)
    return attachment(service.stored(service.register.entry(request.user, number), "").packed(part), part)


@get("/runs/{number:int}/contents/{digest:str}", media_type=OCTETS)
async def content(request: Asking, number: FromPath[int], digest: Digest) -> Response[bytes]:
    """An output or a file of this run."""
    service = service_of(request)
    return await kept_content(service, service.register.entry(request.user, number), digest, digest)


@get("/runs/{number:int}/reports/{kind:str}", media_type=OCTETS)
async def report(request: Asking, number: FromPath[int], kind: FromPath[ReportKind]) -> Response[bytes]:
    """What `covey report --KIND` writes. For a run that goes on, it may be some seconds old."""
    service = service_of(request)
    path = await service.reports.path(service.register.entry(request.user, number), kind, url_of(request))
    return attachment(path, f"run-{number}.{_ENDINGS[kind]}")


@get("/runs/{number:int}/events", media_type="text/event-stream")
async def stream(
    request: Asking,
    number: FromPath[int],
    last: Annotated[str, HeaderParameter(name="Last-Event-ID", pattern="^[0-9]{1,15}$")] = "0",
) -> Stream:
    """Server-sent events, each with `tasks` and `counts`, and at last one named `end`."""
    (service := service_of(request)).register.entry(request.user, number)
    reader = functools.partial(identify, service, request)
    headers = {"X-Accel-Buffering": "no"}
    return Stream(events(service, number, int(last), reader), media_type="text/event-stream", headers=headers)


@get("/runs/{number:int}/status")
async def status(
    request: Asking,
    number: FromPath[int],
    match: FromQuery[list[str] | None] = None,
    most: Annotated[int, QueryParameter(ge=0, le=100_000)] = 100,
) -> Status:
    """What runs, and why each waiting task waits."""
    return await service_of(request).ask(request.user, number, ControlRequest("status", match or [], most=most))


@post("/runs/{number:int}/pause", status_code=200)
async def pause(request: Asking, number: FromPath[int], data: JSONBody[http.Steering]) -> Status:
    """Freezes the run, or the tasks that match."""
    return await service_of(request).ask(request.user, number, ControlRequest("pause", data.match))


@post("/runs/{number:int}/unpause", status_code=200)
async def unpause(request: Asking, number: FromPath[int], data: JSONBody[http.Steering]) -> Status:
    """Lets paused tasks go on."""
    return await service_of(request).ask(request.user, number, ControlRequest("unpause", data.match))


@post("/runs/{number:int}/stop", status_code=200)
async def stop(request: Asking, number: FromPath[int], data: JSONBody[http.Steering]) -> Status:
    """Cancels the run, or the tasks that match, and does not wait."""
    reason = data.reason or f"stopped by {request.user.name}"
    return await service_of(request).ask(
        request.user, number, ControlRequest("stop", data.match, data.at_once, 0, reason)
    )


@post("/runs/{number:int}/rerun-failed")
async def rerun_failed(request: Asking, number: FromPath[int]) -> http.RunInfo:
    """Starts a run of the red tasks, with the same files, owner and shares."""
    return service_of(request).info(await service_of(request).rerun_red(request.user, number))


@get("/runs/{number:int}/shares")
async def shares(request: Asking, number: FromPath[int]) -> dict[str, http.Right]:
    """Rights by user."""
    (register := service_of(request).register).entry(request.user, number)
    return register.shares(number)


@put("/runs/{number:int}/shares/{name:str}", status_code=204)
async def share(request: Asking, number: FromPath[int], name: FromPath[str], data: JSONBody[http.Share]) -> None:
    """`read` sees and downloads; `full` also controls and removes."""
    service_of(request).share(request.user, number, name, data.right)


@delete("/runs/{number:int}/shares/{name:str}")
async def unshare(request: Asking, number: FromPath[int], name: FromPath[str]) -> None:
    """Takes a user's right away, and ends their streams."""
    service_of(request).share(request.user, number, name, None)


ROUTES: list[Any] = [
    *(upload, submit, list_runs, read_run, edit_run, remove_run, results, packed, content, report, stream),
    *(status, pause, unpause, stop, rerun_failed, shares, share, unshare),
]
