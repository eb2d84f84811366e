"""The routes of the pages and their forms. `app.py` finds each one here; the HTML is in templates/."""

import asyncio
import hmac
import re
from importlib import resources
from typing import Any, Literal
from urllib.parse import parse_qsl

import msgspec
from litestar import Response, get, post
from litestar.params import FromPath, FromQuery
from litestar.response import Redirect

from covey.model.attempt import Attempt
from covey.model.control import ControlRequest
from covey.model.errors import CoveyError
from covey.model.ids import root_id
from covey.model.result import record_of
from covey.model.text import escape_surrogates, to_text
from covey.protocol import http
from covey.reports.detail import LONG, detail
from covey.reports.reproduce import command_text
from covey.reports.text import PLAIN
from covey.server.accounts import SIGN_IN_SECONDS
from covey.server.errors import Forbidden, NotFound, RequestError
from covey.server.index import RunEntry
from covey.server.web.api import Digest, Position
from covey.server.web.middleware import ServerRequest
from covey.server.web.responses import COOKIE, content_attachment, file_response, form_key, page

_RUNS_SHOWN = 30
_TASKS_SHOWN = 100
_MAX_LINKS = 1000  # to a task's children, and to its files
_MAX_TASKS_TO_EMBED_REPORT = 200_000
_REPORT_POLICY = "sandbox allow-scripts; frame-ancestors 'self'"  # the report has a policy of its own within it


async def _read_form(request: ServerRequest, has_key: bool = True) -> dict[str, str]:
    """Returns a form's fields, or raises Forbidden if another site may have sent it."""
    form = dict(parse_qsl((await request.body()).decode("latin-1"), keep_blank_values=True))
    site = request.headers.get("sec-fetch-site")
    origin = request.headers.get("origin")
    is_ours = site == "same-origin" if site else not origin or origin.partition("://")[2] == request.headers.get("host")
    if not is_ours or (has_key and not hmac.compare_digest(form.get("key", "").encode(), form_key(request).encode())):
        raise Forbidden("this form did not come from the server's own page; load the page again")
    return form


def _redirect(path: str) -> Redirect:
    return Redirect(path, status_code=303)


@get("/login")
async def sign_in_page(request: ServerRequest, next: FromQuery[str] = "/") -> Response[str]:
    return page(request, "login.html", next=next, is_refused=False)


@post("/login")
async def sign_in(request: ServerRequest) -> Response[Any]:
    form = await _read_form(request, has_key=False)
    accounts = request.operations.accounts
    token = form.get("token", "").strip()
    target = form.get("next", "/")
    if not accounts.with_token(token):
        return page(request, "login.html", 401, next=target, is_refused=True)
    response = _redirect(target if re.fullmatch(r"/\w[!-~]*", target, re.ASCII) else "/")
    is_secure = request.scope["scheme"] == "https"
    response.set_cookie(COOKIE, accounts.sign_in(token), SIGN_IN_SECONDS, httponly=True, secure=is_secure)
    return response


@post("/logout")
async def sign_out(request: ServerRequest) -> Redirect:
    await _read_form(request)
    request.operations.accounts.sign_out(request.cookies.get(COOKIE, ""))
    response = _redirect("/login")
    response.delete_cookie(COOKIE)
    return response


@get("/")
async def runs_page(request: ServerRequest, before: FromQuery[int | None] = None) -> Response[str]:
    runs = [*map(request.operations.info, request.operations.index.entries(request.user, None, before, _RUNS_SHOWN))]
    return page(request, "runs.html", runs=runs, has_more=len(runs) == _RUNS_SHOWN, url=request.server_url)


@get("/runs/{number:int}")
async def run_page(request: ServerRequest, number: FromPath[int]) -> Response[str]:
    entry = request.visible_run(number)
    run = request.operations.info(entry)
    return page(
        request,
        "run.html",
        run=run,
        entry=entry,
        reds=request.operations.runs.current_summary(entry).reds,
        status=request.operations.runs.cached_status(entry),
        shares=request.operations.index.shares(number),
        is_embedded=run.summary.tasks <= _MAX_TASKS_TO_EMBED_REPORT,
    )


@post("/runs/{number:int}/{action:str}")
async def run_form(
    request: ServerRequest,
    number: FromPath[int],
    action: FromPath[Literal["pause", "unpause", "stop", "rerun", "share", "unshare", "edit"]],
) -> Redirect:
    user = request.user
    form = await _read_form(request)
    request.operations.index.entry(user, number, "full")
    form.pop("key")
    try:
        if action == "rerun":
            number = (await request.operations.rerun_red(user, number)).number
        elif action == "edit":
            request.operations.edit(user, number, msgspec.convert(form, http.RunEdit, strict=False))
        elif action == "share" or action == "unshare":
            name = form.pop("user", "").strip()
            right = msgspec.convert(form, http.ShareGrant).right if action == "share" else None
            request.operations.share(user, number, name, right)
        else:
            await request.operations.control_run(user, number, ControlRequest(action, reason=f"stopped by {user.name}"))
    except msgspec.ValidationError as error:
        raise RequestError(str(error)) from None
    return _redirect(f"/runs/{number}")


@get("/runs/{number:int}/report")
async def report_page(request: ServerRequest, number: FromPath[int]) -> Response[Any]:
    path = await request.operations.reports.path(request.visible_run(number), "html", request.server_url)
    return file_response(open(path, "rb"), "text/html", {"content-security-policy": _REPORT_POLICY})


@get("/runs/{number:int}/tasks")
async def tasks_page(request: ServerRequest, number: FromPath[int], after: Position = -1) -> Response[str]:
    rows, next_after = request.operations.stored(request.visible_run(number)).rows("verdicts", after, _TASKS_SHOWN)
    return page(request, "tasks.html", number=number, rows=rows, next_after=next_after)


@get("/runs/{number:int}/task")
async def task_page(request: ServerRequest, number: FromPath[int], id: FromQuery[str]) -> Response[str]:
    return await asyncio.to_thread(_render_task_page, request, request.visible_run(number), id)


def _render_task_page(request: ServerRequest, entry: RunEntry, id: str) -> Response[str]:
    run = request.operations.stored(entry, request.server_url)
    try:
        result = run.result(id)
    except KeyError:
        raise NotFound(f"run {entry.number} has no result for {id}") from None
    record = record_of(result)
    last = record.attempts[-1] if record.attempts else None
    return page(
        request,
        "task.html",
        number=entry.number,
        result=result,
        command=command_text(record.task.command) if record.task and last else "",
        lines=[*detail(result, LONG, PLAIN)],
        parent=id.rpartition("/")[0] if id != root_id(id) else None,
        needs=[*record.task.command.needs.values()] if record.task else [],
        children=run.children(id, _MAX_LINKS) if last and last.children else [],
        files=_downloads(last)[:_MAX_LINKS] if last else [],
    )


def _downloads(attempt: Attempt) -> list[tuple[str, str, int]]:
    """Returns the name, digest and size of each output and kept file."""
    outputs = [("stdout", attempt.stdout), ("stderr", attempt.stderr)]
    files = [(escape_surrogates(to_text(file.path)), file.digest, file.size) for file in attempt.files if file.digest]
    return [(name, output.digest, output.size) for name, output in outputs if output] + files


@get("/runs/{number:int}/download/{digest:str}")
async def download(
    request: ServerRequest, number: FromPath[int], digest: Digest, name: FromQuery[str] = "file"
) -> Response[bytes]:
    return await content_attachment(request.operations, request.visible_run(number), digest, name.rpartition("/")[2])


@get("/workers")
async def workers_page(request: ServerRequest) -> Response[str]:
    found = http.WorkerList([], [])
    problem = ""
    try:
        found = await request.operations.workers.survey()
    except CoveyError as error:
        problem = str(error)
    statuses = map(request.operations.runs.cached_status, request.operations.index.active(request.user))
    return page(
        request,
        "workers.html",
        found=found,
        problem=problem,
        held={name: cpus for name, cpus in request.operations.cpus_held().items() if cpus},
        reservations=request.operations.accounts.reservations(),
        waiting=[(status.run, [task for task in status.tasks if task.why][:3]) for status in statuses],
    )


_STATIC_FOLDER = resources.files("covey.server.web") / "static"
_REPORT_FOLDER = resources.files("covey.reports") / "page"
_STATIC = {
    "covey.css": ("text/css", (_REPORT_FOLDER / "page.css").read_bytes() + (_STATIC_FOLDER / "covey.css").read_bytes()),
    "live.js": ("text/javascript", (_STATIC_FOLDER / "live.js").read_bytes()),
}


@get("/static/{name:str}")
async def static(name: FromPath[Literal["covey.css", "live.js"]]) -> Response[bytes]:
    media_type, content = _STATIC[name]
    return Response(content, media_type=media_type, headers={"cache-control": "max-age=600"})
