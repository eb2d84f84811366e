"""HTTP requests to a server. Any of them may be repeated, and their failures are raised as covey's errors."""

import contextlib
import os
import re
import ssl
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
from msgspec import DecodeError, Struct, json

from covey.model.errors import InputError, RunError
from covey.protocol.http import API, ErrorBody
from covey.system.fs import write_atomically

T = TypeVar("T")
RETRY_FOR = 60.0
"""The seconds for which a request is tried again, once the server has answered at all."""
_SERVER_DOWN = (502, 503, 504)
"""The statuses that a proxy gives for a server that is down."""


class ServerUnreachable(RunError):
    """The server cannot be reached, or is too busy, so a later try may succeed."""

    is_out_of_reach = True


class MissingContents(InputError):
    """The server refuses a request until these contents, named by their digests, are uploaded."""

    def __init__(self, problem: ErrorBody) -> None:
        super().__init__(problem.error)
        self.missing = problem.missing


class HttpConnection:
    """An HTTP client for one server, with a user's token."""

    def __init__(self, url: str, token: str | None = None, ca: str | None = None) -> None:
        self.url = plain_url(url)
        login = logins().get(self.url, SavedLogin())
        token = (token or os.environ.get("COVEY_TOKEN") or login.token).strip("\ufeff \t\r\n")
        if not token:
            raise InputError(f"there is no token for {self.url}; run `covey login {self.url}`, or set COVEY_TOKEN")
        if not re.fullmatch(r"[!-~]+", token):
            raise InputError("that is no token; it is the one word on the last line that `covey user add` prints")
        self._has_answered = False
        self._http = httpx.Client(
            base_url=self.url + API,
            headers={"Authorization": f"Bearer {token}"},
            verify=self.url.startswith("https") and _tls_context(ca or login.ca),
            timeout=httpx.Timeout(300, connect=10),
            trust_env=not re.match(r"\w+://(localhost|127\.[\d.]+|\[::1\])(:|$)", self.url),  # no proxy reaches these
        )

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, kind: type[T], /, **query: Any) -> T:
        return self.send("GET", path, None, kind, **query)

    def send(
        self, method: str, path: str, body: object, kind: type[T], /, retry_for: float = RETRY_FOR, **query: Any
    ) -> T:
        """Sends `body` as JSON and returns the answer as a `kind`. It tries again for `retry_for` seconds."""
        data = None if body is None else json.encode(body)
        answer = self.with_retries(lambda: self._read(method, path, data, query), retry_for)
        try:
            return json.decode(answer or b"null", type=kind)
        except DecodeError as error:
            message = f"{self.url} does not answer as this covey expects ({error}); is it the right URL?"
            raise RunError(message) from None

    def content(self, path: str) -> bytes:
        return self.with_retries(lambda: self._read("GET", path, data=None, query={}))

    def put(self, path: str, chunks: Callable[[], Iterable[bytes]], size: int) -> None:
        def try_once() -> None:
            with self.stream("PUT", path, content=chunks(), headers={"Content-Length": str(size)}) as response:
                response.read()

        self.with_retries(try_once)

    def with_retries(self, request: Callable[[], T], retry_for: float = RETRY_FOR) -> T:
        deadline = time.monotonic() + retry_for
        delay = 0.1
        while True:
            try:
                return request()
            except ServerUnreachable:
                if not self._has_answered or time.monotonic() > deadline:
                    raise
            time.sleep(delay)
            delay = min(2 * delay, 1.0)

    @contextlib.contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Makes one request, with no retry, and yields the response before its body is read."""
        try:
            with self._http.stream(method, path, **options) as response:
                self._has_answered |= response.status_code not in _SERVER_DOWN
                if not response.is_success:
                    raise self._error_for(response.status_code, response.read())
                yield response
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            advice = "is it running, and is that its URL, with http or https as it printed it?"
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                advice = f"to trust its certificate, run: covey login {self.url} --ca FILE"
            raise ServerUnreachable(f"cannot reach {self.url} ({cause}); {advice}") from None

    def _read(self, method: str, path: str, data: bytes | None, query: dict[str, Any]) -> bytes:
        query = {name: value for name, value in query.items() if value is not None}
        headers = {"Content-Type": "application/json"} if data else {}
        with self.stream(method, path, content=data, params=query, headers=headers) as response:
            return response.read()

    def _error_for(self, status: int, data: bytes) -> Exception:
        try:
            problem = json.decode(data, type=ErrorBody)
        except DecodeError:
            message = f"{self.url} answers with status {status}, and not as a covey server does"
            return ServerUnreachable(message) if status in (429, *_SERVER_DOWN) else RunError(message)
        if status == 401:
            fix = "check COVEY_TOKEN" if os.environ.get("COVEY_TOKEN") else f"run `covey login {self.url}`"
            return InputError(f"{self.url} does not know this token; {fix}, with a new one from an admin")
        if problem.missing:
            return MissingContents(problem)
        if status == 429:
            return ServerUnreachable(problem.error)
        return RunError(problem.error) if status >= 500 else InputError(problem.error)


def _tls_context(ca: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca or None)
    except OSError as error:
        raise InputError(f"cannot read a certificate in PEM form from {ca}: {error.strerror}") from None


class SavedLogin(Struct, omit_defaults=True):
    """What is kept for one server."""

    token: str = ""
    ca: str = ""  # a file with the certificate to trust


def plain_url(url: str) -> str:
    """Returns the one spelling of a server's URL under which its login is kept. Raises InputError."""
    try:
        parts = urlsplit(url.strip())
        port = "" if parts.port in (None, {"http": 80, "https": 443}.get(parts.scheme)) else f":{parts.port}"
    except ValueError:
        parts = urlsplit("")
        port = ""
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or re.search(r"\s", url.strip()):
        raise InputError(f"{url} is no server's URL; write it as https://HOST:PORT, or http:// on loopback")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    if parts.path.strip("/") or parts.query:
        raise InputError(f"{url} is more than a server's URL; write {parts.scheme}://{host}{port}")
    return f"{parts.scheme}://{host}{port}"


def _logins_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "covey", "logins.json")


def logins() -> dict[str, SavedLogin]:
    """Returns the logins by URL, the latest last."""
    try:
        return json.decode(_logins_path().read_text("utf-8-sig"), type=dict[str, SavedLogin])
    except FileNotFoundError:
        return {}
    except (DecodeError, UnicodeError) as error:
        raise InputError(f"{_logins_path()} is damaged ({error}); remove it, and log in again") from None


def save_login(url: str, login: SavedLogin) -> None:
    saved = logins()
    saved.pop(url, None)  # so that it comes last
    saved[url] = login
    _write_logins(saved)


def remove_login(url: str) -> None:
    saved = logins()
    if not saved.pop(url, None):
        others = f"; you are logged in to {', '.join(saved)}" if saved else ""
        raise InputError(f"you are not logged in to {url}{others}")
    _write_logins(saved)


def _write_logins(saved: dict[str, SavedLogin]) -> None:
    _logins_path().parent.mkdir(0o700, parents=True, exist_ok=True)
    write_atomically(os.fspath(_logins_path()), json.format(json.encode(saved)), mode=0o600)


def latest_url() -> str:
    if saved := logins():
        return list(saved)[-1]
    raise InputError("name the server with --on URL, or log in with `covey login URL`")
