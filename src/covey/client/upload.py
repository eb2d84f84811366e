"""Sends a suite to a server, with the contents that it lacks."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from covey.client.bundle import SuiteBundle
from covey.client.connection import Incomplete
from covey.client.runs import ServerClient
from covey.client.snapshot import files_of, other_names
from covey.model.attempt import Contents, add_content
from covey.model.errors import InputError, RunError
from covey.model.events import FilesMoved
from covey.model.text import escape_surrogates, size, to_text
from covey.protocol import http
from covey.suite.plan import Plan
from covey.system.ipc import pack

T = TypeVar("T")
_AT_ONCE = 4
_CHUNK = 1 << 18
_ROUNDS = 5


class Upload:
    def __init__(
        self,
        client: ServerClient,
        bundle: SuiteBundle,
        plan: Plan,
        tell: Callable[[FilesMoved], object],
        with_tasks: bool = True,
    ) -> None:
        """It refuses now what the server would refuse later."""
        about = client.about
        tasks = len(plan.matrix.positions())
        if about.refusal:
            raise InputError(about.refusal)
        if with_tasks and tasks > about.limits.tasks:
            raise InputError(http.too_many_tasks(tasks, about.limits))
        self._client = client
        self._tell = tell
        self._paths: dict[str, bytes] = {}
        files = files_of(plan, self._paths, with_tasks)
        self._sizes = {file.digest: file.size for file in files if file.digest}
        if (total := sum(self._sizes.values())) > about.limits.upload_bytes:
            largest = max(files, key=lambda file: file.size)
            where = f"the largest is {escape_surrogates(to_text(largest.path))} with {size(largest.size)}"
            raise InputError(f"{http.too_large(total, about.limits)}; {where}")
        self._own: Contents = {}
        parts = (bundle, files, other_names(plan.root, files))
        self.parts = http.Parts(*(add_content(self._own, pack(part)) for part in parts))
        self._sizes |= {digest: len(data) for digest, data in self._own.items()}
        self._sent: dict[str, int] = {}
        self._is_given_up = threading.Event()

    def until_taken(self, request: Callable[[], T]) -> T:
        """The server names what it lacks: first the parts, then the files that they list."""
        for _ in range(_ROUNDS):
            try:
                return request()
            except Incomplete as refusal:
                self._send_all([digest for digest in refusal.missing if digest in self._sizes])
        raise RunError(f"{self._client.url} keeps losing what is uploaded; tell its admin")

    def _send_all(self, digests: list[str]) -> None:
        self._sent |= dict.fromkeys(digests, 0)
        with contextlib.ExitStack() as stack:
            threads = ThreadPoolExecutor(_AT_ONCE, "covey-upload")
            stack.callback(threads.shutdown, wait=False, cancel_futures=True)
            stack.push(lambda kind, *_: self._is_given_up.set() if kind else None)
            pending = {threads.submit(self._send, digest) for digest in digests}
            while pending:
                done, pending = wait(pending, 0.2, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                sent = sum(self._sent.values())
                self._tell(FilesMoved(sent, sum(map(self._sizes.__getitem__, self._sent)) - sent))

    def _send(self, digest: str) -> None:
        try:
            self._client.put(f"/files/{digest}", lambda: self._chunks(digest), self._sizes[digest])
        except (InputError, OSError) as error:
            name = escape_surrogates(to_text(self._paths.get(digest, b"the suite")))
            raise InputError(f"cannot upload {name}: {getattr(error, 'strerror', error)}") from None

    def _chunks(self, digest: str) -> Iterator[bytes]:
        self._sent[digest] = 0
        whole = self._sizes[digest]
        if digest in self._own:
            yield self._own[digest]
            self._sent[digest] = whole
            return
        with open(self._paths[digest], "rb") as file:
            while due := whole - self._sent[digest]:
                if self._is_given_up.is_set() or not (chunk := file.read(min(_CHUNK, due))):
                    raise InputError("it changed while it was being sent; try again")
                yield chunk
                self._sent[digest] += len(chunk)
