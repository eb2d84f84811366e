"""Reads what a user has uploaded. Each user has their own store, so no digest can reveal another user's file."""

import contextlib
import os
import re
import stat

from msgspec.structs import astuple, replace

from covey.client.bundle import SuiteBundle, unpack
from covey.client.snapshot import UploadedFileSystem
from covey.coordinator.resume import request_for_failed
from covey.files.blobs import BlobWriter, blob_path, has_blob, is_blob_intact, read_blob
from covey.model.attempt import FileEntry
from covey.model.request import RunRequest, Selection
from covey.model.text import to_text
from covey.protocol import http
from covey.server.errors import Conflict, NotUploaded, RequestError, TooLarge
from covey.store.run import Run, request_of
from covey.system.ipc import pack


class UploadedSuite:
    """The suite and files that a user has uploaded for one run."""

    def __init__(self, store: str, parts: http.UploadParts) -> None:
        self._store = os.fsencode(store)
        self._parts = parts

    def check(self, limits: http.ServerLimits, reads_files: bool = False) -> list[str]:
        """Returns the digests of all its contents, or raises NotUploaded or TooLarge.

        With `reads_files`, a file that does not match its hash counts as missing, so that it is uploaded anew.
        """
        part_digests = list(astuple(self._parts))
        if missing := [digest for digest in part_digests if not is_blob_intact(self._store, digest)]:
            raise NotUploaded(missing)
        sizes = {file.digest: file.size for file in self.files() if file.digest}
        if sum(sizes.values()) > limits.upload_bytes:
            raise TooLarge(http.too_large(sum(sizes.values()), limits))
        missing = [digest for digest, size in sizes.items() if not has_blob(self._store, digest, size)]
        if reads_files and not missing:
            missing = [digest for digest in sizes if not is_blob_intact(self._store, digest)]
        if missing:
            raise NotUploaded(missing)
        return [*part_digests, *sizes]

    def bundle(self) -> SuiteBundle:
        return unpack(read_blob(self._store, self._parts.suite), SuiteBundle)

    def snapshot(self) -> UploadedFileSystem:
        names = [replace(file, digest="") for file in self._read_file_list(self._parts.names)]
        return UploadedFileSystem(self._store, [*names, *self.files()])

    def files(self) -> list[FileEntry]:
        return self._read_file_list(self._parts.files)

    def file_paths(self) -> dict[str, bytes]:
        """Returns where the content of each uploaded file is, by the file's path on the client."""
        return {to_text(file.path): blob_path(self._store, file.digest) for file in self.files() if file.digest}

    def narrowed_to_red(self, run: Run) -> http.UploadParts:
        """Stores a copy of the suite that selects only the run's red tasks, and returns the parts with that copy."""
        before = request_of(run)
        if before.is_merged:
            raise Conflict(f"run {run.number} was merged from shards, so the server does not have its suite")
        asked = RunRequest(before.source, Selection(), name=before.name, revision=before.revision)
        request, ids = request_for_failed(run, asked)
        with contextlib.closing(BlobWriter(self._store)) as file:
            file.write(pack(replace(self.bundle(), request=request, ids=sorted(ids))))
            file.commit()
        return replace(self._parts, suite=file.digest())

    def _read_file_list(self, digest: str) -> list[FileEntry]:
        files = unpack(read_blob(self._store, digest), list[FileEntry])
        for file in files:
            is_valid = 0 <= file.mode < 1 << 16 and file.size >= 0 and abs(file.modified_ms) < 1 << 43
            is_valid &= file.path[:1] == b"/" and b"\0" not in file.path
            has_valid_digest = not file.digest or (re.fullmatch(http.DIGEST, file.digest) and stat.S_ISREG(file.mode))
            if not (is_valid and has_valid_digest):
                raise RequestError(f"the upload's list of files is invalid at {file.path[:200]!r}")
        return files
