"""The routes of the pages, their forms and their downloads. `app.py` finds each one here."""

import hmac
import re
import zlib
from importlib import resources
from typing import Any, Literal
from urllib.parse import parse_qsl

import msgspec
from litestar import Response, get, post
from litestar.params import FromPath, FromQuery
from litestar.response import Redirect

from covey.model.control import ControlRequest
from covey.protocol import http
from covey.reports.view.assets import script, style_sheet
from covey.server.accounts import SIGN_IN_SECONDS
from covey.server.errors import Forbidden, RequestError
from covey.server.stored import ReportKind
from covey.server.web.api import Digest
from covey.server.web.middleware import ServerRequest
from covey.server.web.responses import (
    COOKIE,
    content_attachment,
    file_response,
    form_key,
    page,
    report_attachment,
    wants_json,
)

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
async def runs_page(request: ServerRequest) -> Response[str]:
    return page(request, "view.html", title="Runs", kind="runs", number=0)


@get("/workers")
async def workers_page(request: ServerRequest) -> Response[str]:
    return page(request, "view.html", title="Workers", kind="workers", number=0)


@get(["/runs/{number:int}", "/runs/{number:int}/tasks", "/runs/{number:int}/task"])
async def run_page(request: ServerRequest, number: FromPath[int]) -> Response[str]:
    request.visible_run(number)
    return page(request, "view.html", title=f"Run {number}", kind="run", number=number)


@post("/runs/{number:int}/{action:str}")
async def run_form(
    request: ServerRequest,
    number: FromPath[int],
    action: FromPath[Literal["pause", "unpause", "stop", "rerun", "share", "unshare", "edit"]],
) -> Response[Any]:
    """Carries out a form's action, and redirects to the run's page. A script gets the number of that run instead."""
    user = request.user
    operations = request.operations
    form = await _read_form(request)
    operations.index.entry(user, number, "full")
    if action == "rerun":
        number = (await operations.rerun_red(user, number, key=form.get("once", ""))).number
    elif action == "edit":
        operations.edit(user, number, _edit_of(form))
    elif action == "share" or action == "unshare":
        right = _field(form, "right", http.Right, "read or full") if action == "share" else None
        operations.share(user, number, form.get("user", "").strip(), right)
    else:
        await operations.control_run(user, number, ControlRequest(action, reason=f"stopped by {user.name}"))
    return Response({"number": number}, status_code=200) if wants_json(request) else _redirect(f"/runs/{number}")


def _edit_of(form: dict[str, str]) -> http.RunEdit:
    """Returns the changes that a form asks for. A field that it does not have stays as it is."""
    edit = http.RunEdit()
    if "name" in form:
        edit.name = _field(form, "name", http.Name, "a text of up to 200 characters")
    if "description" in form:
        edit.description = _field(form, "description", http.Description, "a text of up to 10,000 characters")
    if "priority" in form:
        edit.priority = _field(form, "priority", http.Priority, "a whole number from -1,000,000 to 1,000,000")
    return edit


def _field(form: dict[str, str], name: str, kind: Any, wanted: str) -> Any:
    try:
        return msgspec.convert(form.get(name), kind, strict=False)
    except msgspec.ValidationError:
        raise RequestError(f"the {name} must be {wanted}") from None


@get("/runs/{number:int}/report")
async def report_page(request: ServerRequest, number: FromPath[int]) -> Response[Any]:
    path = await request.operations.reports.path(request.visible_run(number), "html", request.server_url)
    return file_response(open(path, "rb"), "text/html", {"content-security-policy": _REPORT_POLICY})


@get("/runs/{number:int}/reports/{kind:str}")
async def download_report(request: ServerRequest, number: FromPath[int], kind: FromPath[ReportKind]) -> Response[Any]:
    return await report_attachment(request.operations, request.visible_run(number), kind, request.server_url)


@get("/runs/{number:int}/download/{digest:str}")
async def download(
    request: ServerRequest, number: FromPath[int], digest: Digest, name: FromQuery[str] = "file"
) -> Response[bytes]:
    return await content_attachment(request.operations, request.visible_run(number), digest, name.rpartition("/")[2])


_STATIC_FOLDER = resources.files("covey.server.web") / "static"
_SCRIPTS = ("requests.js", "lists.js", "controls.js", "start.js")
_STATIC = {
    "covey.css": ("text/css", style_sheet() + (_STATIC_FOLDER / "server.css").read_bytes()),
    "covey.js": ("text/javascript", script((_STATIC_FOLDER / name).read_bytes() for name in _SCRIPTS)),
}


@get("/static/{name:str}")
async def static(request: ServerRequest, name: FromPath[Literal["covey.css", "covey.js"]]) -> Response[bytes]:
    """Gives a file that a browser may keep, but must check, since the scripts have to match the server."""
    media_type, content = _STATIC[name]
    headers = {"cache-control": "no-cache", "etag": f'"{zlib.crc32(content):08x}"'}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(b"", status_code=304, headers=headers)
    return Response(content, media_type=media_type, headers=headers)
