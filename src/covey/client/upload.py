"""Sends a suite to a server, with the contents that it lacks."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from msgspec.structs import replace

from covey.client.bundle import SuiteBundle
from covey.client.connection import MissingContents
from covey.client.runs import ServerClient
from covey.client.snapshot import needed_files, other_names
from covey.model.attempt import Contents, FileEntry, add_content, plain_file_entry
from covey.model.errors import InputError, RunError
from covey.model.events import FilesMoved, Listener
from covey.model.request import RunOptions, RunRequest
from covey.model.text import escape_surrogates, size, to_bytes, to_text
from covey.protocol import http
from covey.suite.plan import Plan
from covey.system.ipc import pack

T = TypeVar("T")
_THREADS = 4
_CHUNK_SIZE = 1 << 18
_MAX_ROUNDS = 5


def upload_of_suite(
    client: ServerClient, bundle: SuiteBundle, plan: Plan, listener: Listener | None, with_tasks: bool = True
) -> "Uploader":
    """Lists and hashes a suite's files. Raises InputError now for what the server would refuse later."""
    about = client.about
    tasks = len(plan.matrix.positions())
    if about.refusal:
        raise InputError(about.refusal)
    if with_tasks and tasks > about.limits.tasks:
        raise InputError(http.too_many_tasks(tasks, about.limits))
    paths: dict[str, bytes] = {}
    files = needed_files(plan, paths, with_tasks)
    return Uploader(client, bundle, files, names=other_names(plan.root, files), paths=paths, listener=listener)


def upload_of_shards(client: ServerClient, request: RunRequest, shards: Iterable[str]) -> "Uploader":
    """Returns the upload of the files that --json wrote for some shards, for the server to merge."""
    paths = {}
    files = []
    for shard in shards:
        path = to_bytes(os.path.abspath(shard))
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        paths[digest] = path
        files.append(plain_file_entry(path, os.stat(path), digest))
    source = replace(request.source, path=os.getcwdb(), is_uploaded=True)
    bundle = SuiteBundle(
        replace(request, source=source), ids=None, options=RunOptions(), users_folder=source.path, suite=b""
    )
    return Uploader(client, bundle, files, names=[], paths=paths, listener=None)


class Uploader:
    """Uploads a suite and its files. It sends only the contents that the server lacks."""

    def __init__(
        self,
        client: ServerClient,
        bundle: SuiteBundle,
        files: list[FileEntry],
        names: list[FileEntry],
        paths: dict[str, bytes],
        listener: Listener | None,
    ) -> None:
        """`names` are the files that are listed without contents. `paths` has the path of each digest in `files`."""
        about = client.about
        self._client = client
        self._on_progress = listener or (lambda _: None)
        self._paths = paths
        self._sizes = {file.digest: file.size for file in files if file.digest}
        total = sum(self._sizes.values())
        if total > about.limits.upload_bytes:
            largest = max(files, key=lambda file: file.size if file.digest else 0)
            where = f"the largest is {escape_surrogates(to_text(largest.path))} with {size(largest.size)}"
            raise InputError(f"{http.too_large(total, about.limits)}; {where}")
        self._part_contents: Contents = {}
        parts = (bundle, files, names)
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
        raise RunError(f"{self._client.url} keeps losing what is uploaded; ask its admin")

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
