"""Builds the responses other than plain JSON: pages from templates, errors, downloads, and a run's event stream."""

import asyncio
import contextlib
import functools
import hashlib
import os
import re
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from typing import IO, Any
from urllib.parse import quote

import jinja2
from litestar import Request, Response
from litestar.exceptions import HTTPException
from litestar.response import Stream

from covey.model.errors import CoveyError, InputError
from covey.model.text import escape_surrogates
from covey.protocol import http, journal
from covey.reports.text import printable
from covey.server.accounts import User
from covey.server.errors import INTERNAL_ERROR, NotFound, NotUploaded
from covey.server.index import RunEntry
from covey.server.operations import ServerOperations
from covey.server.stored import REPORT_FORMATS, ReportKind, content_of

COOKIE = "covey"
OCTETS = "application/octet-stream"
_CHUNK_BYTES = 1 << 18
_JOURNAL_POLL_INTERVAL = 0.1
_HEARTBEAT_INTERVAL = 5.0
_AnyRequest = Request[Any, Any, Any]


def is_page(path: str) -> bool:
    return not path.startswith(("/api/", "/metrics", "/healthz"))


def form_key(request: _AnyRequest) -> str:
    """Returns the key that forms must send back. Another site cannot know it, and it does not reveal the cookie."""
    return hashlib.sha256(b"form " + request.cookies.get(COOKIE, "").encode(errors="replace")).hexdigest()


def page(request: _AnyRequest, name: str, status: int = 200, /, **values: object) -> Response[str]:
    """Fills a template, which escapes every value."""
    text = _TEMPLATES.get_template(name).render(user=request.scope.get("user"), form_key=form_key(request), **values)
    return Response(text, status_code=status, media_type="text/html")


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("covey.server.web"),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def wants_json(request: _AnyRequest) -> bool:
    return not is_page(request.scope["path"]) or request.headers.get("accept") == "application/json"


def error_response(request: _AnyRequest, error: Exception) -> Response[Any]:
    """Turns what a route has raised into its answer: JSON for the API and for scripts, and a page for a browser."""
    status, text = _status_and_text(error)
    text = escape_surrogates(text)
    if not wants_json(request):
        response: Response[Any] = page(request, "problem.html", status, text=text)
    else:
        missing = error.digests if isinstance(error, NotUploaded) else []
        response = Response(http.ErrorBody(text, missing), status_code=status, media_type="application/json")
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _status_and_text(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        extra = error.extra if isinstance(error.extra, list) else []
        causes = [f"{each.get('key', 'the request')}: {each.get('message')}" for each in extra]
        return error.status_code, "; ".join(causes) or error.detail
    if isinstance(error, CoveyError | OSError):
        status = getattr(error, "status", 400 if isinstance(error, InputError) else 503)
        return status, getattr(error, "strerror", None) or str(error)
    if isinstance(error, RecursionError | UnicodeDecodeError) and _is_from_decoding(error):
        cause = "nested too deeply" if isinstance(error, RecursionError) else "not UTF-8"
        return 400, f"the request is {cause}"
    traceback.print_exception(error)
    return 500, INTERNAL_ERROR


def _is_from_decoding(error: Exception) -> bool:
    """Says whether an error arose while the framework decoded the request, and so before any route of covey's ran."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return not any(module.startswith("covey.") and module != "covey.server.web.middleware" for module in modules)


def file_response(file: IO[bytes], media_type: str, headers: dict[str, str]) -> Response[Any]:
    """Streams a file and closes it. It takes an open file, since a newer report may soon take an older one's name."""

    def chunks() -> Iterator[bytes]:
        with file:
            yield from iter(functools.partial(file.read, _CHUNK_BYTES), b"")

    length = {"content-length": str(os.fstat(file.fileno()).st_size)}
    return Stream(chunks(), media_type=media_type, headers=headers | length)


def attachment(content: bytes | IO[bytes], name: str) -> Response[Any]:
    """Returns a response that a browser saves and never shows, since tasks have made its bytes."""
    name = printable(name)[-100:]
    plain = re.sub(r"[^\w.+=-]", "_", name, flags=re.ASCII)
    headers = {"content-security-policy": "default-src 'none'; sandbox"}
    headers["content-disposition"] = f'attachment; filename="{plain}"'
    if plain != name:
        headers["content-disposition"] += f"; filename*=UTF-8''{quote(name, safe='')}"
    if isinstance(content, bytes):
        return Response(content, media_type=OCTETS, headers=headers)
    return file_response(content, OCTETS, headers)


async def report_attachment(operations: ServerOperations, entry: RunEntry, kind: ReportKind, url: str) -> Response[Any]:
    path = await operations.reports.path(entry, kind, url)
    return attachment(open(path, "rb"), f"run-{entry.number}.{REPORT_FORMATS[kind][1]}")


async def content_attachment(operations: ServerOperations, entry: RunEntry, digest: str, name: str) -> Response[Any]:
    content = await asyncio.to_thread(lambda: content_of(operations.state.store(entry.owner), entry.number, digest))
    return attachment(content, name)


async def journal_events(
    operations: ServerOperations, number: int, offset: int, identify: Callable[[], User | None]
) -> AsyncIterator[bytes]:
    """Yields a run's journal from an offset on, until the run ends or its reader may no longer see it."""
    path = operations.state.journal_path(number)
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
        except FileNotFoundError:
            file = None
        yield journal.HEARTBEAT
        last_heartbeat = time.monotonic()
        waits_for = ""
        while not operations.is_closing:
            run = operations.runs.active.get(number)  # before the read, or the last entries could be missed
            data = journal.read_entries(file, offset) if file else b""
            user = identify()
            if not user:
                return
            try:
                operations.index.entry(user, number)
            except NotFound:
                return
            if data:
                offset += len(data)
                yield data
            elif not run:
                yield journal.END
                return
            elif not file and run.summary and os.path.exists(path):  # as after a restore
                file = stack.enter_context(open(path, "rb"))
            elif run.waits_for != waits_for:
                waits_for = run.waits_for
                if waits_for:
                    yield f": waiting: {' '.join(waits_for.split())}".encode() + journal.BOUNDARY
            elif time.monotonic() > last_heartbeat + _HEARTBEAT_INTERVAL:
                last_heartbeat = time.monotonic()
                yield journal.HEARTBEAT
            await asyncio.sleep(0 if len(data) > journal.READ_SIZE // 2 else _JOURNAL_POLL_INTERVAL)
