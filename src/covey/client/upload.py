"""Sends a suite to a server, with the contents that it lacks."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from covey.client.bundle import SuiteBundle
from covey.client.connection import MissingContents
from covey.client.runs import ServerClient
from covey.client.snapshot import needed_files, other_names
from covey.model.attempt import Contents, add_content
from covey.model.errors import InputError, RunError
from covey.model.events import FilesMoved
from covey.model.text import escape_surrogates, size, to_text
from covey.protocol import http
from covey.suite.plan import Plan
from covey.system.ipc import pack

T = TypeVar("T")
_THREADS = 4
_CHUNK_SIZE = 1 << 18
_MAX_ROUNDS = 5


class SuiteUploader:
    """A suite and its files, of which only the contents that the server lacks are sent."""

    def __init__(
        self,
        client: ServerClient,
        bundle: SuiteBundle,
        plan: Plan,
        on_progress: Callable[[FilesMoved], object],
        with_tasks: bool = True,
    ) -> None:
        """Lists and hashes the files. Raises InputError now for what the server would refuse later."""
        about = client.about
        tasks = len(plan.matrix.positions())
        if about.refusal:
            raise InputError(about.refusal)
        if with_tasks and tasks > about.limits.tasks:
            raise InputError(http.too_many_tasks(tasks, about.limits))
        self._client = client
        self._on_progress = on_progress
        self._paths: dict[str, bytes] = {}  # by digest
        files = needed_files(plan, self._paths, with_tasks)
        self._sizes = {file.digest: file.size for file in files if file.digest}
        total = sum(self._sizes.values())
        if total > about.limits.upload_bytes:
            largest = max(files, key=lambda file: file.size if file.digest else 0)
            where = f"the largest is {escape_surrogates(to_text(largest.path))} with {size(largest.size)}"
            raise InputError(f"{http.too_large(total, about.limits)}; {where}")
        self._part_contents: Contents = {}
        parts = (bundle, files, other_names(plan.root, files))
        self.parts = http.UploadParts(*(add_content(self._part_contents, pack(part)) for part in parts))
        self._sizes |= {digest: len(data) for digest, data in self._part_contents.items()}
        self._sent: dict[str, int] = {}  # bytes, by digest
        self._is_aborted = threading.Event()

    def until_accepted(self, request: Callable[[], T]) -> T:
        """Repeats the request, after uploading what the server says it lacks: first the parts, then their files."""
        for _ in range(_MAX_ROUNDS):
            try:
                return request()
            except MissingContents as refusal:
                self._send_all([digest for digest in refusal.missing if digest in self._sizes])
        raise RunError(f"{self._client.url} keeps losing what is uploaded; on_progress its admin")

    def _send_all(self, digests: list[str]) -> None:
        self._sent |= dict.fromkeys(digests, 0)
        threads = ThreadPoolExecutor(_THREADS, "covey-upload")
        try:
            pending = {threads.submit(self._send, digest) for digest in digests}
            while pending:
                done, pending = wait(pending, timeout=0.2, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
                sent = sum(self._sent.values())
                self._on_progress(FilesMoved(sent, sum(self._sizes[digest] for digest in self._sent) - sent))
        except BaseException:
            self._is_aborted.set()
            raise
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _send(self, digest: str) -> None:
        try:
            self._client.put(f"/files/{digest}", lambda: self._chunks(digest), self._sizes[digest])
        except (InputError, OSError) as error:
            name = escape_surrogates(to_text(self._paths.get(digest, b"the suite")))
            raise InputError(f"cannot upload {name}: {getattr(error, 'strerror', error)}") from None

    def _chunks(self, digest: str) -> Iterator[bytes]:
        self._sent[digest] = 0
        total = self._sizes[digest]
        if digest in self._part_contents:
            yield self._part_contents[digest]
            self._sent[digest] = total
            return
        with open(self._paths[digest], "rb") as file:
            while remaining := total - self._sent[digest]:
                chunk = file.read(min(_CHUNK_SIZE, remaining))
                if not chunk or self._is_aborted.is_set():
                    raise InputError("it changed while it was being sent; try again")
                yield chunk
                self._sent[digest] += len(chunk)
