"""A Dask scheduler and worker that open one port each, behind mutual TLS, and the file with their certificate."""

import contextlib
import datetime
import os
import re
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any

from distributed import Scheduler, Security, Worker
from distributed.comm.addressing import get_address_host_port, unparse_host_port
from distributed.http.routing import RoutingApplication
from msgspec import DecodeError, Struct, json

from covey.model.errors import InputError, RunError
from covey.model.worker import WorkerConfig
from covey.system.fs import try_lock, write_atomically

JOIN_FILE = "join.json"
LOOPBACK = "127.0.0.1"
_EVERYWHERE = ("0.0.0.0", "::")
_WORKER_TTL = "60s"
_MAX_JOIN_FILE_SIZE = 16 << 20

Log = Callable[[str], object]


class JoinInfo(Struct):
    """A cluster's address, and the one certificate that all its members show. Dask's scheduler file has none."""

    address: str
    certificate: str = ""
    key: str = ""

    def security(self) -> Security | None:
        if not self.certificate:
            return None
        pairs = {"cert": self.certificate, "key": self.key}
        roles = {f"tls_{role}_{part}": pairs[part] for role in ("client", "scheduler", "worker") for part in pairs}
        return Security(require_encryption=True, tls_ca_file=self.certificate, **roles)


def read_join(path: str, advice: str = "give the join.json of `covey scheduler`, or Dask's scheduler file") -> JoinInfo:
    try:
        with open(path, encoding="utf-8-sig") as file:
            join = json.decode(file.read(_MAX_JOIN_FILE_SIZE), type=JoinInfo)
        if not re.match(r"\w+://", join.address) or (join.certificate and "\n" not in join.key):
            raise ValueError("it has no address, or no key")
        if security := join.security():
            security.get_connection_args("client")
    except (DecodeError, ValueError, ssl.SSLError) as error:
        raise InputError(f"{path} is damaged or no join file ({error}); {advice}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; {advice}") from None
    return join


def write_join(join: JoinInfo, path: str) -> None:
    """Writes the file whole or not at all, since workers may be waiting for it."""
    write_atomically(path, json.format(json.encode(join)) + b"\n", mode=0o600)


def new_join() -> JoinInfo:
    """Makes a certificate. Dask's own ends after a year, and is refused by a host whose clock is a little behind."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization as s
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"covey {os.urandom(8).hex()}")])
    since = now - datetime.timedelta(days=2)
    until = now + datetime.timedelta(days=3650)
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=since,
        not_valid_after=until,
    )
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(s.Encoding.PEM)
    private_key = key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
    return JoinInfo(address="", certificate=certificate.decode(), key=private_key.decode())


class _WithoutHttp:
    """A mixin that starts no HTTP server. Even with no dashboard, Dask would serve HTTP to anyone."""

    def start_http_server(self, routes: Any, *_: object, **__: object) -> None:
        self.http_application = RoutingApplication(routes)


class _DaskScheduler(_WithoutHttp, Scheduler):  # type: ignore[misc]
    """Dask's scheduler without HTTP."""


class _DaskWorker(_WithoutHttp, Worker):  # type: ignore[misc]
    """Dask's worker without HTTP, which has covey's config and notices whether its scheduler has dismissed it."""

    covey_config: WorkerConfig
    is_dismissed = False

    async def close(self, *arguments: Any, **options: Any) -> Any:
        self.is_dismissed |= str(options.get("reason")).startswith("scheduler-close")
        return await super().close(*arguments, **options)


@contextlib.asynccontextmanager
async def scheduler_for(join: JoinInfo, folder: str, host: str, port: int) -> AsyncIterator[Any]:
    """Runs a scheduler during the block, and sets `join.address` to it."""
    options = {"security": join.security(), "worker_ttl": _WORKER_TTL, "local_directory": folder}
    scheduler = _DaskScheduler(host=_bracketed(host), port=port, protocol="tls", **options)
    try:
        try:
            await scheduler
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"cannot listen on {host} port {port}: {_cause(error)}; see --host and --port") from None
        join.address = "tls://" + unparse_host_port(
            socket.gethostname() if host in _EVERYWHERE else host, scheduler.port
        )
        yield scheduler
    finally:
        await scheduler.close()


async def serve_scheduler(folder: str, host: str, port: int | None, log: Log) -> None:
    """Runs `covey scheduler`. A folder keeps its certificate and port, so copies of the join file stay good."""
    path = os.path.join(folder, JOIN_FILE)
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        lock = open(os.path.join(folder, "scheduler.lock"), "ab")  # noqa: SIM115
        if not try_lock(lock):
            raise InputError(f"a scheduler is running for {folder} already; use it, or choose another --dir")
    except OSError as error:
        raise InputError(f"--dir {folder}: cannot use the folder: {error.strerror}") from None
    advice = "delete it to get a new one, which every worker then needs"
    join = read_join(path, advice) if os.path.exists(path) else new_join()
    if not join.certificate:
        raise InputError(f"{path} is not from `covey scheduler`; move it away, or choose another --dir")
    if port is None:
        port = get_address_host_port(join.address)[1] if join.address else 0
    with lock:
        async with scheduler_for(join, folder, host, port) as scheduler:
            write_join(join, path)
            log(f"Scheduler at {join.address}" + ("; for other hosts, give --host" if host == LOOPBACK else ""))
            log(f"Whoever has {path} can run any command on every worker")
            await scheduler.finished()


async def serve_worker(
    join: Callable[[], JoinInfo],
    config: WorkerConfig,
    *,
    folder: str,
    host: str | None = None,
    port: int | None = None,
    wait: float,
    log: Log,
    name: int | None = None,
) -> None:
    """Runs `covey worker` until it is dismissed. After a lost connection it tries to join for `wait` seconds."""
    while True:
        current = join()
        own_host = _bracketed(host or _address_towards(current.address))
        worker = _DaskWorker(
            current.address,
            security=current.security(),
            host=own_host,
            port=port,
            protocol="tls",
            name=name,
            local_directory=folder,
            death_timeout=wait,
            memory_limit=0,
            nthreads=1,
        )
        worker.covey_config = config
        try:
            try:
                await worker
            except Exception as error:
                advice = "is it running, with this join file?" if worker.listeners else "see --host and --port"
                raise RunError(f"cannot join the scheduler at {current.address}: {_cause(error)}; {advice}") from None
            log(f"Joined {current.address}")
            await worker.finished()
        finally:
            await worker.close()
        if worker.is_dismissed:
            log("The scheduler has closed")
            return
        log("Lost the scheduler")


def _address_towards(scheduler: str) -> str:
    """Returns this host's address towards the scheduler. Left to itself, Dask listens on every interface."""
    try:
        host, port = get_address_host_port(scheduler)
        family, *_, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # this sends nothing
            return str(probe.getsockname()[0])
    except (OSError, ValueError) as error:
        advice = "start it with --host and an address that this host can reach"
        raise RunError(f"cannot find the scheduler at {scheduler}: {_cause(error)}; {advice}") from None


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _cause(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it does not answer"
    inner = error.__cause__ or error
    return getattr(inner, "strerror", None) or str(inner).rpartition(">: ")[2]
