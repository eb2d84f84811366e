"""Puts the routes together as an application, listens, and serves until it is cancelled."""

import asyncio
import contextlib
import gc
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import uvicorn
from litestar import Litestar, Response, Router, get
from litestar.datastructures import State
from litestar.handlers import HTTPRouteHandler
from litestar.openapi import OpenAPIConfig
from litestar.openapi.plugins import JsonRenderPlugin
from litestar.openapi.spec import Components, SecurityScheme
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST

from covey.model.errors import InputError
from covey.protocol.http import API
from covey.server.errors import Forbidden
from covey.server.operations import ServerConfig, ServerOperations
from covey.server.state import ServerState
from covey.server.web import api, pages, views
from covey.server.web.metrics import ServerMetrics
from covey.server.web.middleware import MAX_BODY, AuthMiddleware, ServerRequest
from covey.server.web.responses import error_response
from covey.system.fs import try_lock
from covey.version import __version__

_DESCRIPTION = 'A refusal has a status from 400 up, and a body such as {"error": "what is wrong, and the fix"}.'
_THREADS = 64  # most of them wait: for a run's answer, a lock or the disk


@get("/healthz")
async def health(request: ServerRequest) -> str:
    request.operations.index.count_ended()  # so that it fails with the disk
    return "ok\n"


@get("/metrics")
async def read_metrics(request: ServerRequest) -> Response[bytes]:
    if not request.user.is_admin:
        raise Forbidden("only an admin can read the metrics, which name users")
    return Response(request.app.state.metrics.text(), headers={"content-type": CONTENT_TYPE_LATEST})


def _routes_in(module: ModuleType) -> list[HTTPRouteHandler]:
    return [value for value in vars(module).values() if isinstance(value, HTTPRouteHandler)]


def application(operations: ServerOperations) -> Litestar:
    return Litestar(
        [
            Router(API, route_handlers=_routes_in(api)),
            Router(
                "/",
                route_handlers=[health, read_metrics, *_routes_in(pages), *_routes_in(views)],
                include_in_schema=False,
            ),
        ],
        state=State({"operations": operations, "metrics": ServerMetrics(operations)}),
        request_class=ServerRequest,
        middleware=[AuthMiddleware],
        exception_handlers={Exception: error_response},
        request_max_body_size=MAX_BODY,
        logging_config=None,
        openapi_config=OpenAPIConfig(
            "covey",
            __version__,
            description=_DESCRIPTION,
            path=API,
            render_plugins=[JsonRenderPlugin()],
            components=Components(security_schemes={"token": SecurityScheme("http", scheme="bearer")}),
            security=[{"token": []}],
            use_handler_docstrings=True,
        ),
    )


class ListenConfig(Struct):
    """Where the server listens, and who provides TLS."""

    host: str
    port: int
    certificate: str | None
    key: str | None
    is_behind_proxy: bool

    def open_socket(self) -> socket.socket:
        try:
            family, _, _, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            self._check_tls(str(address[0]))
            listener = socket.create_server(address[:2], family=family, backlog=1024)
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", 0) or 0
            cause = os.strerror(number) if number > 0 else "no such host"
            raise InputError(f"cannot listen on {self.host}:{self.port}: {cause}; see --host and --port") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def _check_tls(self, address: str) -> None:
        if self.key and not self.certificate:
            raise InputError("--tls-key needs --tls-cert")
        if not (self.certificate or self.is_behind_proxy or ipaddress.ip_address(address).is_loopback):
            fix = "give --tls-cert and --tls-key, or --behind-proxy if a proxy adds TLS"
            raise InputError(f"on {self.host}, tokens would cross the network in the clear; {fix}")
        try:
            if self.certificate:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            wanted = "a certificate and its unencrypted key, in PEM form"
            raise InputError(f"--tls-cert and --tls-key: {error.strerror}; give {wanted}") from None


class _SignalFreeUvicorn(uvicorn.Server):
    """A uvicorn server that leaves signals to covey."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve(folder: str, listen: ListenConfig, config: ServerConfig, on_message: Callable[[str], object]) -> None:
    """Runs a server on this state folder until it is cancelled."""
    with listen.open_socket() as listener, _locked_state(folder) as state:
        operations = ServerOperations(state, config)
        uvicorn_config = uvicorn.Config(
            application(operations),
            lifespan="off",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=listen.is_behind_proxy,
            forwarded_allow_ips="*",
            ssl_certfile=listen.certificate,
            ssl_keyfile=listen.key,
            timeout_keep_alive=30,
            timeout_graceful_shutdown=2,
        )
        server = _SignalFreeUvicorn(uvicorn_config)
        scheme = "https" if listen.certificate else "http"
        host = f"[{listen.host}]" if ":" in listen.host else listen.host
        gc.freeze()
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        async with operations.running():
            serving = asyncio.create_task(server.serve([listener]))
            on_message(f"Serving at {scheme}://{host}:{listener.getsockname()[1]}")
            if not operations.accounts.users():
                on_message(f"It has no user yet; add one with: covey user add NAME --admin --state {folder}")
            try:
                await asyncio.shield(serving)
            finally:
                server.should_exit = operations.is_closing = True
                await serving


@contextlib.contextmanager
def _locked_state(folder: str) -> Iterator[ServerState]:
    state = ServerState(folder, create=True)
    with open(os.path.join(state.folder, "server.lock"), "ab") as file:
        if not try_lock(file):
            raise InputError(f"another server is using {folder}; stop that first")
        yield state
