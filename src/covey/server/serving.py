"""Listens, and serves until it is cancelled."""

import asyncio
import contextlib
import fcntl
import gc
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from msgspec import Struct

from covey.model.errors import InputError
from covey.server.service import Operations, ServerConfig
from covey.server.state import State
from covey.server.web.app import application

_THREADS = 64
"""Most of them wait: for a run's answer, a lock or the disk."""


class ListenConfig(Struct):
    host: str
    port: int
    certificate: str | None
    key: str | None
    is_behind_proxy: bool

    def listen(self) -> socket.socket:
        try:
            family, _, _, _, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            self._check(str(address[0]))
            listener = socket.create_server(address[:2], family=family, backlog=1024)
        except (OSError, UnicodeError) as error:
            cause = os.strerror(number) if (number := getattr(error, "errno", 0) or 0) > 0 else "no such host"
            raise InputError(f"cannot listen on {self.host}:{self.port}: {cause}; see --host and --port") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def _check(self, address: str) -> None:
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


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve(folder: str, door: ListenConfig, settings: ServerConfig, say: Callable[[str], object]) -> None:
    with door.listen() as listener, _alone_with(state := State(folder, create=True)):
        service = Operations(state, settings)
        config = uvicorn.Config(
            application(service),
            lifespan="off",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=door.is_behind_proxy,
            forwarded_allow_ips="*",
            ssl_certfile=door.certificate,
            ssl_keyfile=door.key,
            timeout_keep_alive=30,
            timeout_graceful_shutdown=2,
        )
        server = _Server(config)
        host = f"[{door.host}]" if ":" in door.host else door.host
        gc.freeze()
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        async with service.at_work():
            serving = asyncio.create_task(server.serve([listener]))
            say(f"Serving at http{'s' * bool(door.certificate)}://{host}:{listener.getsockname()[1]}")
            if not service.accounts.users():
                say(f"It has no user yet; add one with: covey user add NAME --admin --state {folder}")
            try:
                await asyncio.shield(serving)
            finally:
                server.should_exit = service.is_closing = True
                await serving


@contextlib.contextmanager
def _alone_with(state: State) -> Iterator[None]:
    with open(os.path.join(state.folder, "server.lock"), "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another server is using {state.catalogue.label}; stop that first") from None
        yield
