"""What a user has uploaded. It lies in their own store, so a digest tells nobody of another's file."""

import contextlib
import os
import re
import stat

from msgspec.structs import astuple, replace

from covey.api.again import to_rerun_red
from covey.model.attempt import KeptFile
from covey.model.request import Request, Selection
from covey.remote import wire
from covey.remote.bundle import Bundle, unpack
from covey.remote.snapshot import Snapshot
from covey.runner.files import Partial, is_kept, is_sound, read_checked
from covey.server.refusals import Lacking, Refusal, TooLarge
from covey.store.database import packed
from covey.store.run import Run, request_of


class Uploaded:
    def __init__(self, store: str, parts: wire.Parts) -> None:
        self._store, self._parts = os.fsencode(store), parts

    def check(self, limits: wire.Limits, reads_files: bool = False) -> list[str]:
        """Returns the digests of all that it is made of, if all is here.

        With `reads_files`, a file that does not match its hash counts as missing, so that it is uploaded anew.
        """
        own = list(astuple(self._parts))
        if missing := [digest for digest in own if not is_sound(self._store, digest)]:
            raise Lacking(missing)
        sizes = {file.digest: file.size for file in self._listed(self._parts.files) if file.digest}
        if (total := sum(sizes.values())) > limits.upload_bytes:
            raise TooLarge(wire.too_large(total, limits))
        if missing := [digest for digest, size in sizes.items() if not is_kept(self._store, digest, size)]:
            raise Lacking(missing)
        if reads_files and (missing := [digest for digest in sizes if not is_sound(self._store, digest)]):
            raise Lacking(missing)
        return [*own, *sizes]

    def bundle(self) -> Bundle:
        return unpack(self._read(self._parts.suite), Bundle)

    def snapshot(self) -> Snapshot:
        names = [replace(file, digest="") for file in self._listed(self._parts.names)]
        return Snapshot(self._store, [*names, *self._listed(self._parts.files)])

    def narrowed_to_red(self, run: Run) -> wire.Parts:
        bundle, before = self.bundle(), request_of(run)
        request, ids = to_rerun_red(run, Request(before.recipe, Selection()))
        with contextlib.closing(Partial(self._store)) as file:
            file.write(packed(replace(bundle, request=request, ids=sorted(ids))))
            file.keep()
        return replace(self._parts, suite=file.digest())

    def _listed(self, digest: str) -> list[KeptFile]:
        files = unpack(self._read(digest), list[KeptFile])
        for file in files:
            is_valid = 0 <= file.mode < 1 << 16 and file.size >= 0 and file.path[:1] == b"/" and b"\0" not in file.path
            if not is_valid or (
                file.digest and not (re.fullmatch(wire.DIGEST, file.digest) and stat.S_ISREG(file.mode))
            ):
                raise Refusal(f"the upload's list of files is not sound at {file.path[:200]!r}")
        return files

    def _read(self, digest: str) -> bytes:
        return read_checked(self._store, digest)
