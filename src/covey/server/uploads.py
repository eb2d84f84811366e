"""What a user has uploaded. It lies in their own store, so a digest tells nobody of another's file."""

import contextlib
import os
import re
import stat

from msgspec.structs import astuple, replace

from covey.client.bundle import SuiteBundle, unpack
from covey.client.snapshot import Snapshot
from covey.coordinator.resume import to_rerun_red
from covey.files.blobs import BlobWriter, has_blob, is_blob_intact, read_blob
from covey.model.attempt import FileEntry
from covey.model.request import RunRequest, Selection
from covey.protocol import http
from covey.server.errors import Lacking, Refusal, TooLarge
from covey.store.run import Run, request_of
from covey.system.ipc import pack


class Uploaded:
    def __init__(self, store: str, parts: http.Parts) -> None:
        self._store = os.fsencode(store)
        self._parts = parts

    def check(self, limits: http.Limits, reads_files: bool = False) -> list[str]:
        """Returns the digests of all that it is made of, if all is here.

        With `reads_files`, a file that does not match its hash counts as missing, so that it is uploaded anew.
        """
        own = list(astuple(self._parts))
        if missing := [digest for digest in own if not is_blob_intact(self._store, digest)]:
            raise Lacking(missing)
        sizes = {file.digest: file.size for file in self._listed(self._parts.files) if file.digest}
        if (total := sum(sizes.values())) > limits.upload_bytes:
            raise TooLarge(http.too_large(total, limits))
        if missing := [digest for digest, size in sizes.items() if not has_blob(self._store, digest, size)]:
            raise Lacking(missing)
        if reads_files and (missing := [digest for digest in sizes if not is_blob_intact(self._store, digest)]):
            raise Lacking(missing)
        return [*own, *sizes]

    def bundle(self) -> SuiteBundle:
        return unpack(self._read(self._parts.suite), SuiteBundle)

    def snapshot(self) -> Snapshot:
        names = [replace(file, digest="") for file in self._listed(self._parts.names)]
        return Snapshot(self._store, [*names, *self._listed(self._parts.files)])

    def narrowed_to_red(self, run: Run) -> http.Parts:
        bundle = self.bundle()
        before = request_of(run)
        request, ids = to_rerun_red(run, RunRequest(before.recipe, Selection()))
        with contextlib.closing(BlobWriter(self._store)) as file:
            file.write(pack(replace(bundle, request=request, ids=sorted(ids))))
            file.keep()
        return replace(self._parts, suite=file.digest())

    def _listed(self, digest: str) -> list[FileEntry]:
        files = unpack(self._read(digest), list[FileEntry])
        for file in files:
            is_valid = 0 <= file.mode < 1 << 16 and file.size >= 0 and file.path[:1] == b"/" and b"\0" not in file.path
            if not is_valid or (
                file.digest and not (re.fullmatch(http.DIGEST, file.digest) and stat.S_ISREG(file.mode))
            ):
                raise Refusal(f"the upload's list of files is not sound at {file.path[:200]!r}")
        return files

    def _read(self, digest: str) -> bytes:
        return read_blob(self._store, digest)
