"""The pages, and what their forms do."""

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

from covey.model.control import ControlRequest
from covey.model.errors import CoveyError
from covey.model.ids import root_id
from covey.model.result import record_of
from covey.model.text import escape_surrogates, to_text
from covey.protocol import http
from covey.reports.detail import LONG, detail
from covey.reports.reproduce import command_text
from covey.reports.text import PLAIN
from covey.server.accounts import SIGNED_IN_FOR
from covey.server.errors import Forbidden, NotFound, Refusal
from covey.server.web.api_runs import Digest, Position
from covey.server.web.downloads import file_response, kept_content
from covey.server.web.gate import Asking, service_of, url_of
from covey.server.web.rendering import COOKIE, form_key, page

_RUNS_SHOWN = 30
_TASKS_SHOWN = 100
_MAX_EMBEDDED = 200_000
_REPORT_POLICY = "sandbox allow-scripts; frame-ancestors 'self'"
"""The report has a policy of its own within it."""


async def _form(request: Asking, has_key: bool = True) -> dict[str, str]:
    form = dict(parse_qsl((await request.body()).decode("latin-1"), keep_blank_values=True))
    site = request.headers.get("sec-fetch-site")
    origin = request.headers.get("origin")
    is_ours = site == "same-origin" if site else not origin or origin.partition("://")[2] == request.headers.get("host")
    if not is_ours or (has_key and not hmac.compare_digest(form.get("key", "").encode(), form_key(request).encode())):
        raise Forbidden("this form did not come from the server's own page; load the page again")
    return form


def _to(path: str) -> Redirect:
    return Redirect(path, status_code=303)


@get("/login")
async def sign_in_page(request: Asking, next: FromQuery[str] = "/") -> Response[str]:
    return page(request, "login.html", next=next, is_refused=False)


@post("/login")
async def sign_in(request: Asking) -> Response[Any]:
    form = await _form(request, has_key=False)
    accounts = service_of(request).accounts
    token = form.get("token", "").strip()
    following = form.get("next", "/")
    if not accounts.with_token(token):
        return page(request, "login.html", 401, next=following, is_refused=True)
    response = _to(following if re.fullmatch(r"/\w[!-~]*", following, re.ASCII) else "/")
    is_secure = request.scope["scheme"] == "https"
    response.set_cookie(COOKIE, accounts.sign_in(token), SIGNED_IN_FOR, httponly=True, secure=is_secure)
    return response


@post("/logout")
async def sign_out(request: Asking) -> Redirect:
    await _form(request)
    service_of(request).accounts.sign_out(request.cookies.get(COOKIE, ""))
    (response := _to("/login")).delete_cookie(COOKIE)
    return response


@get("/")
async def runs_page(request: Asking, before: FromQuery[int | None] = None) -> Response[str]:
    service = service_of(request)
    runs = [*map(service.info, service.register.entries(request.user, None, before, _RUNS_SHOWN))]
    return page(request, "runs.html", runs=runs, has_more=len(runs) == _RUNS_SHOWN, url=url_of(request))


@get("/runs/{number:int}")
async def run_page(request: Asking, number: FromPath[int]) -> Response[str]:
    service = service_of(request)
    run = service.info(entry := service.register.entry(request.user, number))
    return page(
        request,
        "run.html",
        run=run,
        entry=entry,
        reds=service.runs.tally(entry).reds,
        status=service.steering.glance(entry),
        shares=service.register.shares(number),
        is_embedded=run.summary.tasks <= _MAX_EMBEDDED,
    )


@post("/runs/{number:int}/{action:str}")
async def act(
    request: Asking,
    number: FromPath[int],
    action: FromPath[Literal["pause", "unpause", "stop", "rerun", "share", "unshare", "edit"]],
) -> Redirect:
    service = service_of(request)
    user = request.user
    form = await _form(request)
    service.register.entry(user, number, "full")
    form.pop("key")
    try:
        if action == "rerun":
            number = (await service.rerun_red(user, number)).number
        elif action == "edit":
            service.edit(user, number, msgspec.convert(form, http.Edit, strict=False))
        elif action == "share" or action == "unshare":
            name = form.pop("user", "").strip()
            service.share(user, number, name, msgspec.convert(form, http.Share).right if action == "share" else None)
        else:
            await service.ask(user, number, ControlRequest(action, reason=f"stopped by {user.name}"))
    except msgspec.ValidationError as error:
        raise Refusal(str(error)) from None
    return _to(f"/runs/{number}")


@get("/runs/{number:int}/report")
async def report_page(request: Asking, number: FromPath[int]) -> Response[Any]:
    service = service_of(request)
    path = await service.reports.path(service.register.entry(request.user, number), "html", url_of(request))
    return file_response(path, "text/html", {"content-security-policy": _REPORT_POLICY})


@get("/runs/{number:int}/tasks")
async def tasks_page(request: Asking, number: FromPath[int], after: Position = -1) -> Response[str]:
    service = service_of(request)
    rows, following = service.stored(service.register.entry(request.user, number), "").rows(
        "verdicts", after, _TASKS_SHOWN
    )
    return page(request, "tasks.html", number=number, rows=rows, following=following)


@get("/runs/{number:int}/task")
async def task_page(request: Asking, number: FromPath[int], id: FromQuery[str]) -> Response[str]:
    service = service_of(request)
    entry = service.register.entry(request.user, number)

    def render() -> Response[str]:
        run = service.stored(entry, url_of(request))
        try:
            record = record_of(result := run.result(id))
        except KeyError:
            raise NotFound(f"run {number} has no result for {id}") from None
        last = record.attempts[-1] if record.attempts else None
        outputs = {"stdout": last.stdout, "stderr": last.stderr} if last else {}
        files = [(name, each.digest, each.size) for name, each in outputs.items() if each]
        files += [
            (escape_surrogates(to_text(f.path)), f.digest, f.size) for f in (last.files if last else ()) if f.digest
        ]
        return page(
            request,
            "task.html",
            number=number,
            result=result,
            command=command_text(record.task.command) if record.task and last else "",
            lines=[*detail(result, LONG, PLAIN)],
            parent=id.rpartition("/")[0] if id != root_id(id) else None,
            needs=[*record.task.command.needs.values()] if record.task else [],
            children=run.children(id, _TASKS_SHOWN * 10) if last and last.children else [],
            files=files[: _TASKS_SHOWN * 10],
        )

    return await asyncio.to_thread(render)


@get("/runs/{number:int}/download/{digest:str}")
async def download(
    request: Asking, number: FromPath[int], digest: Digest, name: FromQuery[str] = "file"
) -> Response[bytes]:
    service = service_of(request)
    return await kept_content(service, service.register.entry(request.user, number), digest, name.rpartition("/")[2])


@get("/workers")
async def workers_page(request: Asking) -> Response[str]:
    service = service_of(request)
    found = http.Workers([], [])
    problem = ""
    try:
        found = await service.workers.survey()
    except CoveyError as error:
        problem = str(error)
    runs = [(entry.number, service.steering.glance(entry)) for entry in service.register.active(request.user)]
    return page(
        request,
        "workers.html",
        found=found,
        problem=problem,
        held={name: cpus for name, cpus in service.cpus_held().items() if cpus},
        reservations=service.accounts.reservations(),
        waiting=[(number, [task for task in status.tasks if task.why][:3]) for number, status in runs],
    )


_OWN = resources.files("covey.server.web") / "static"
_REPORTS = resources.files("covey.reports") / "page"
_STATIC = {
    "covey.css": ("text/css", (_REPORTS / "page.css").read_bytes() + (_OWN / "covey.css").read_bytes()),
    "live.js": ("text/javascript", (_OWN / "live.js").read_bytes()),
}


@get("/static/{name:str}")
async def static(name: FromPath[Literal["covey.css", "live.js"]]) -> Response[bytes]:
    return Response(_STATIC[name][1], media_type=_STATIC[name][0], headers={"cache-control": "max-age=600"})


ROUTES: list[Any] = [
    *(sign_in_page, sign_in, sign_out, runs_page, run_page, act, report_page, tasks_page, task_page, download),
    *(workers_page, static),
]
