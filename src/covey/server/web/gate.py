"""Stands before every route: finds out who asks, limits their rate, and sets the headers that keep a page safe."""

import asyncio
import time
from typing import Any
from urllib.parse import quote

from litestar import Request, Response
from litestar.response import Redirect
from litestar.types import ASGIApp, Message, Receive, Scope, Send

from covey.model.errors import RunError
from covey.model.text import size
from covey.protocol.http import API
from covey.server.accounts import User
from covey.server.errors import Refusal, TooFast, TooLarge, Unknown
from covey.server.service import Operations
from covey.server.web.metrics import Metrics
from covey.server.web.problems import is_page, problem
from covey.server.web.rendering import COOKIE

LARGEST_BODY = 1 << 20
"""Of any request but an upload."""
OPEN = ("/healthz", "/login", "/static/covey.css", "/static/live.js", f"{API}/openapi.json")
"""All that a stranger may reach."""
_BURST = 10
_MAX_COUNTED = 10_000
_POLICY = (
    b"default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:; frame-src 'self';"
    b" form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)
_HEADERS = {
    b"content-security-policy": _POLICY,
    b"x-content-type-options": b"nosniff",
    b"referrer-policy": b"same-origin",
    b"cache-control": b"no-store",
}

Asking = Request[User, None, Any]


def identify(service: Operations, request: Asking) -> User | None:
    """The API takes no cookie, so no other site can have a browser call it."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return service.accounts.with_token(token.strip())
    cookie = request.cookies.get(COOKIE) if is_page(request.scope["path"]) else None
    return service.accounts.with_cookie(cookie) if cookie else None


class AuthMiddleware:
    def __init__(self, app: ASGIApp, service: Operations, metrics: Metrics) -> None:
        self._app = app
        self._service = service
        self._metrics = metrics
        self._paid_until: dict[object, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()
        has_answered = False

        async def send_safely(message: Message) -> None:
            nonlocal has_answered
            if message["type"] == "http.response.start":
                has_answered = True
                message["headers"] = [*(_HEADERS | dict(message["headers"])).items()]
                self._metrics.note_request(message["status"], time.monotonic() - began)
            await send(message)

        request: Asking = Request(scope, receive)
        try:
            refused = self._admit(request)
        except (Refusal, RunError) as refusal:
            refused = problem(request, refusal)
        app = refused.to_asgi_response(None, request) if refused else self._app
        try:
            await app(scope, receive, send_safely)
        except asyncio.CancelledError:
            if not self._service.is_closing:
                raise
            if not has_answered:
                # It is no refusal but what a proxy would say, so that a client tries again.
                away = Response("the server is stopping\n", status_code=503, headers={"connection": "close"})
                await away.to_asgi_response(None, request, media_type="text/plain")(scope, receive, send_safely)

    def _admit(self, request: Asking) -> Response[Any] | None:
        path = request.scope["path"]
        user = identify(self._service, request)
        request.scope["user"] = user
        self._charge(user.id if user else request.client and request.client.host)
        if not (user or path in OPEN):
            if is_page(path) and request.method == "GET":
                asked = quote(path) + (
                    "?" + query if (query := request.scope["query_string"].decode("latin-1")) else ""
                )
                return Redirect(f"/login?next={quote(asked)}", status_code=303)
            raise Unknown("sign in first" if is_page(path) else "give a valid token, as `Authorization: Bearer TOKEN`")
        is_upload = path.startswith(f"{API}/files/")
        if not is_upload and int(request.headers.get("content-length", 0)) > LARGEST_BODY:
            raise TooLarge(f"a request may have {size(LARGEST_BODY)} at most")
        return None

    def _charge(self, who: object) -> None:
        rate = self._service.settings.limits.rate
        now = time.monotonic()
        if (paid_until := max(self._paid_until.get(who, now), now) + 1 / rate) > now + _BURST:
            raise TooFast(f"the server takes {rate:,} requests a second from each user; slow down")
        if len(self._paid_until) > _MAX_COUNTED:
            self._paid_until = {other: until for other, until in self._paid_until.items() if until > now + 1}
        self._paid_until[who] = paid_until


def service_of(request: Asking) -> Operations:
    service: Operations = request.app.state.service
    return service


def url_of(request: Asking) -> str:
    return f"{request.scope['scheme']}://{request.headers.get('host', '')}"
