"""Turns what a route has raised into its answer: JSON for the API, and a page for a browser."""

import traceback
from typing import Any

from litestar import Request, Response
from litestar.exceptions import HTTPException

from covey.model.errors import CoveyError, InputError
from covey.model.text import escape_surrogates
from covey.protocol.http import Problem
from covey.server.errors import Lacking
from covey.server.web.rendering import page

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def is_page(path: str) -> bool:
    return not path.startswith(("/api/", "/metrics", "/healthz"))


def _is_from_the_body(error: Exception) -> bool:
    """Says whether it arose while the framework decoded the request, and so before any route of covey's ran."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return not any(module.startswith("covey.") and module != "covey.server.web.gate" for module in modules)


def problem(request: Request[Any, Any, Any], error: Exception) -> Response[Any]:
    if isinstance(error, HTTPException):
        extra = error.extra if isinstance(error.extra, list) else []
        causes = [f"{each.get('key', 'the request')}: {each.get('message')}" for each in extra]
        status = error.status_code
        text = "; ".join(causes) or error.detail
        headers = error.headers
    elif isinstance(error, CoveyError | OSError):
        status = getattr(error, "status", 400 if isinstance(error, InputError) else 503)
        text = getattr(error, "strerror", None) or str(error)
        headers = _HEADERS.get(status)
    elif isinstance(error, RecursionError | UnicodeDecodeError) and _is_from_the_body(error):
        status = 400
        text = "the request is nested too deeply" if isinstance(error, RecursionError) else "the request is not UTF-8"
        headers = None
    else:
        traceback.print_exception(error)
        status = 500
        text = "the server has met a fault of its own; its log has the details"
        headers = None
    if is_page(request.scope["path"]):
        response: Response[Any] = page(request, "problem.html", status, text=escape_surrogates(text))
        response.headers.update(headers or {})
        return response
    missing = error.digests if isinstance(error, Lacking) else []
    return Response(
        Problem(escape_surrogates(text), missing), status_code=status, headers=headers, media_type="application/json"
    )
