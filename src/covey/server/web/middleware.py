"""Runs before every route: finds out who asks, limits their rate, and sets the headers that keep a page safe."""

import asyncio
import time
from typing import Any, cast
from urllib.parse import quote

from litestar import Request, Response
from litestar.exceptions import HTTPException, NotAuthorizedException, TooManyRequestsException
from litestar.response import Redirect
from litestar.types import ASGIApp, Message, Receive, Scope, Send

from covey.model.errors import RunError
from covey.model.text import size
from covey.protocol.http import API
from covey.server.accounts import User
from covey.server.errors import RequestError, TooLarge
from covey.server.index import RunEntry
from covey.server.operations import ServerOperations
from covey.server.web.responses import COOKIE, error_response, is_page

MAX_BODY = 1 << 20  # of any request but an upload
PUBLIC_PATHS = ("/healthz", "/login", "/static/covey.css", "/static/covey.js", f"{API}/openapi.json")
_BURST_SECONDS = 10  # a caller may make the requests of so many seconds at once
_MAX_CALLERS = 10_000
_CONTENT_SECURITY_POLICY = (
    b"default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:;"
    b" form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)
_HEADERS = {
    b"content-security-policy": _CONTENT_SECURITY_POLICY,
    b"x-content-type-options": b"nosniff",
    b"referrer-policy": b"same-origin",
    b"cache-control": b"no-store",
}


class ServerRequest(Request[User, None, Any]):
    """The request class of every route, which adds access to the server's operations and the caller's runs."""

    @property
    def operations(self) -> ServerOperations:
        return cast(ServerOperations, self.app.state.operations)

    @property
    def server_url(self) -> str:
        return f"{self.scope['scheme']}://{self.headers.get('host', '')}"

    def visible_run(self, number: int) -> RunEntry:
        """Returns a run that the caller may read, or raises NotFound."""
        return self.operations.index.entry(self.user, number)

    def identify(self) -> User | None:
        """Looks the caller up. The API takes no cookie, so that no other site can have a browser call it."""
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.operations.accounts.with_token(token.strip())
        cookie = self.cookies.get(COOKIE) if is_page(self.scope["path"]) else None
        return self.operations.accounts.with_cookie(cookie) if cookie else None


class AuthMiddleware:
    """The ASGI middleware that admits or refuses each request."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        # For each caller, when their requests so far would be done at the allowed rate. Each request adds 1 / rate.
        self._backlog_ends: dict[object, float] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = ServerRequest(scope, receive)
        began = time.monotonic()
        has_answered = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_answered
            if message["type"] == "http.response.start":
                has_answered = True
                message["headers"] = [*(_HEADERS | dict(message["headers"])).items()]
                request.app.state.metrics.record_request(message["status"], time.monotonic() - began)
            await send(message)

        try:
            refusal = self._admit(request)
        except (RequestError, RunError, HTTPException) as error:
            refusal = error_response(request, error)
        app = refusal.to_asgi_response(None, request) if refusal else self._app
        try:
            await app(scope, receive, send_with_headers)
        except asyncio.CancelledError:
            if not request.operations.is_closing:
                raise
            if not has_answered:
                # This is what a proxy would say, and not a refusal, so that a client tries again.
                answer = Response("the server is stopping\n", status_code=503, headers={"connection": "close"})
                await answer.to_asgi_response(None, request, media_type="text/plain")(scope, receive, send_with_headers)

    def _admit(self, request: ServerRequest) -> Response[Any] | None:
        """Returns None if the request may go on, or a redirect to the sign-in page. Raises any other refusal."""
        path = request.scope["path"]
        user = request.scope["user"] = request.identify()
        address = request.client and request.client.host
        self._limit_rate(user.id if user else address, request.operations.config.limits.rate)
        if not (user or path in PUBLIC_PATHS):
            if is_page(path) and request.method == "GET":
                query = request.scope["query_string"].decode("latin-1")
                target = f"{quote(path)}?{query}" if query else quote(path)
                return Redirect(f"/login?next={quote(target)}", status_code=303)
            fix = "sign in first" if is_page(path) else "give a valid token, as `Authorization: Bearer TOKEN`"
            raise NotAuthorizedException(fix, headers={"WWW-Authenticate": "Bearer"})
        is_upload = path.startswith(f"{API}/files/")
        if not is_upload and int(request.headers.get("content-length", 0)) > MAX_BODY:
            raise TooLarge(f"a request may have {size(MAX_BODY)} at most")
        return None

    def _limit_rate(self, caller: object, rate: int) -> None:
        now = time.monotonic()
        backlog_end = max(self._backlog_ends.get(caller, now), now) + 1 / rate
        if backlog_end > now + _BURST_SECONDS:
            message = f"the server takes {rate:,} requests a second from each user; slow down"
            raise TooManyRequestsException(message, headers={"Retry-After": "1"})
        if len(self._backlog_ends) > _MAX_CALLERS:
            self._backlog_ends = {other: until for other, until in self._backlog_ends.items() if until > now + 1}
        self._backlog_ends[caller] = backlog_end
