"""Turns what a task has done to files into the reads on which its result depends."""

import os
import stat
import zlib
from collections.abc import Iterator

from covey.files.blobs import is_stand_in
from covey.files.digests import DigestCache, stamp_of
from covey.files.inputs import is_within
from covey.files.states import FOLDER, as_shipped, content_state, names_state, presence_state
from covey.model.attempt import Contents
from covey.model.reads import (
    UNSTABLE,
    Aspect,
    Effects,
    LookupInVain,
    Observation,
    Observed,
    Read,
    ReadSet,
    add_read_set,
)
from covey.model.text import escape_surrogates
from covey.observing.paths import FileUse, Look, PathTracker, Write
from covey.observing.places import Places

_READS_PER_SET = 64  # on average
_MAX_INLINE = 16


class ReadReporter:
    """Builds one observer's read sets. Each includes the set of the observer's previous attempt as a subset."""

    def __init__(self, paths: PathTracker, places: Places, digests: DigestCache, sent: set[str]) -> None:
        self._paths = paths
        self._places = places
        self._digests = digests
        self._sent = sent
        self._earlier = ""

    def report(self, order: Observation, observed: Observed) -> str:
        """Returns the digest of all reads so far, and adds to `observed` what the coordinator needs besides."""
        paths = self._paths
        places = self._places
        uses = list(paths.unreported.values())
        paths.unreported.clear()
        paths.forget_lookups()
        if places.copies:
            observed.in_vain = [*self._possibly_missed(uses, order.is_for_cache)]
            written = [path for path in paths.written if places.is_copy(path)]
            observed.written_folders = sorted({os.path.dirname(path)[len(places.workspace) :] for path in written})
            observed.lost_write = escape_surrogates(next(map(paths.label, filter(os.path.isfile, written)), ""))
        if not order.is_for_cache:
            return ""
        contents: Contents = {}
        final_states = {
            path: self._state_now(path) for path, use in paths.written.items() if self._is_effect(use, order)
        }
        reads = []
        for use in uses:
            if use.look is Look.PRESENCE and not use.write and use.entries is None and places.is_elsewhere(use.path):
                reads.append(Read(use.path, Aspect.PRESENCE, use.presence))  # the usual case: a step of realpath
            else:
                reads += self._reads_of(use, final_states)
        reads += [Read(places.as_stored(path), Aspect.PRESENCE, UNSTABLE) for path in paths.unstable]
        paths.unstable.clear()
        if reads:
            self._earlier = self._pack(reads, contents)
        effects = [
            Read(self._places.as_stored(path), Aspect.CONTENT, state)
            for path, state in final_states.items()
            if state is not None
        ]
        digest = self._pack(effects, contents) if effects or not self._earlier else self._earlier
        if order.effects < Effects.ALL_BUT_LOGS:
            paths.written = {path: use for path, use in paths.written.items() if not self._places.is_temporary(path)}
        observed.read_sets = {each: data for each, data in contents.items() if each not in self._sent}
        self._sent.update(contents)
        self._digests.log.flush()
        return digest

    def _possibly_missed(self, uses: list[FileUse], is_for_cache: bool) -> Iterator[LookupInVain]:
        """Yields the paths at which the coordinator may have more: absent files, stand-ins, and listed folders."""
        places = self._places
        for use in uses:
            status = use.status
            if not places.is_copy(use.path):
                if is_within(use.path, places.checkout) and not use.write and self._depends_on_prior_state(use):
                    if not status:
                        yield LookupInVain(use.path, "original")
                    elif places.workspace and use.look >= Look.STATUS and self._differs_from_copy(use.path, status):
                        yield LookupInVain(use.path, "other original")
                continue
            path = use.path[len(places.workspace) :]
            was_stand_in = use.first_status and use.first_status.st_size and is_stand_in(use.first_status)
            if use.entries is not None:
                names = [*(entry.name for entry in use.entries), *self._own_names(use)]
                yield LookupInVain(path, "listed", own_names=names, is_decisive=use.is_decisive)
            elif use.look is Look.CONTENT and (was_stand_in or not status):
                yield LookupInVain(
                    path,
                    "opened" if status else "absent and opened",
                    is_written=bool(use.write),
                    is_decisive=use.is_decisive,
                )
            elif not status and self._depends_on_prior_state(use):
                yield LookupInVain(path, "absent", is_written=bool(use.write), is_decisive=use.is_decisive)
            elif was_stand_in and use.write is not Write.REPLACE and not self._is_still_stand_in(use.path):
                yield LookupInVain(path, "opened", is_decisive=True)  # it has touched it, so no later reader would know
            elif was_stand_in and is_for_cache and use.look is Look.STATUS:
                yield LookupInVain(path, "status")

    def _differs_from_copy(self, path: bytes, status: os.stat_result) -> bool:
        """Says whether a plain file at the coordinator's own path is another than the one that was shipped."""
        copy = self._places.workspace + path
        shipped = self._paths.status_of(copy)
        if not (shipped and stat.S_ISREG(shipped.st_mode) and stat.S_ISREG(status.st_mode)):
            return False
        if is_stand_in(shipped) or copy in self._paths.written:
            return False
        return self._digests.file_digest(path, status) != self._digests.file_digest(copy, shipped)

    def _is_still_stand_in(self, path: bytes) -> bool:
        status = self._paths.status_of(path)
        return bool(status and is_stand_in(status))

    def _is_effect(self, use: FileUse, order: Observation) -> bool:
        """Says whether a file must be as the task left it."""
        if order.effects is Effects.NONE or self._places.is_copy(use.path):
            return False
        if order.effects is Effects.LASTING:
            return use.write is not Write.APPEND and not self._places.is_temporary(use.path)
        if order.effects is Effects.ALL_BUT_LOGS:
            return use.write is not Write.APPEND
        if use.write is Write.APPEND and os.path.lexists(use.path):
            self._paths.mark_uncacheable(f"it added to {self._paths.label(use.path)}, which a later task may need")
        return True

    def _state_now(self, path: bytes) -> bytes | None:
        """Returns a written file's state, or None for one that has come and gone."""
        status = self._paths.status_of(path)
        if status and stat.S_ISREG(status.st_mode):
            return content_state(path, status, self._digests)
        if status or self._paths.uses[path].status:
            return presence_state(path, status, self._places.checkout)
        return None

    def _depends_on_prior_state(self, use: FileUse) -> bool:
        """Says whether the result may depend on what was there before the task wrote it."""
        if use.write is not Write.REPLACE or use.look is Look.CONTENT or not use.is_plain_output:
            return use.look is not Look.NONE
        status = self._paths.status_of(use.path)
        return bool(status and stat.S_ISREG(status.st_mode) and not status.st_size)  # a marker file, made to be found

    def _reads_of(self, use: FileUse, final_states: dict[bytes, bytes | None]) -> Iterator[Read]:
        paths = self._paths
        places = self._places
        path = use.path
        stored = places.as_stored(path)
        is_copy = places.is_copy(path)
        if not use.write:
            self._check_unchanged(use)
        if use.entries is not None and not self._is_in_own_temporary_folder(path + b"/"):
            own = self._own_names(use)
            entries = as_shipped(path, use.entries, self._digests) if is_copy else use.entries
            yield Read(stored, Aspect.NAMES, names_state(entries, own), own)
        is_folder = use.presence.startswith(FOLDER)
        if not self._depends_on_prior_state(use) or (is_folder and places.is_above_checkout(path)):
            return
        if not use.status and self._is_in_own_temporary_folder(path):
            return
        is_read = use.look is Look.CONTENT or (use.look is Look.STATUS and use.write is not Write.REPLACE)
        state = paths.content_of(use) if is_read else use.presence
        after = final_states.get(path)
        if after is not None and not (after.startswith(state) and bool(after) == bool(state)):
            paths.mark_uncacheable(f"it changed {paths.label(path)}, on which it depends")
        elif is_copy and is_folder:
            yield Read(stored, Aspect.PRESENCE, FOLDER)
        else:
            yield Read(stored, Aspect.CONTENT if is_read and state.startswith(b"f") else Aspect.PRESENCE, state)

    def _check_unchanged(self, use: FileUse) -> None:
        paths = self._paths
        before = use.content
        if use.look >= Look.STATUS:
            paths.content_of(use)  # first, so that the status is from after the reading
        status = paths.status_of(use.path)
        paths.check_unchanged(use, status)
        if not (before and status and use.status and stat.S_ISREG(status.st_mode)):
            return
        # A write within the same tick of the clock leaves the stamp as it was, so only the content shows it.
        if stamp_of(status) == stamp_of(use.status) and content_state(use.path, status, self._digests) != before:
            paths.mark_changed(use.path)

    def _own_names(self, folder: FileUse) -> list[bytes]:
        """Returns the names in a listed folder that the task has written, and that were there then or are now."""
        listed = {entry.name for entry in folder.entries or ()}
        written = (os.path.split(path) for path in self._paths.written if path.startswith(folder.path))
        names = (name for parent, name in written if parent == folder.path)
        return sorted(name for name in names if name in listed or os.path.lexists(folder.path + b"/" + name))

    def _is_in_own_temporary_folder(self, path: bytes) -> bool:
        while self._places.is_temporary(path := os.path.dirname(path)):
            use = self._paths.uses.get(path)
            if use and use.write and not use.status:
                return True
        return False

    def _pack(self, reads: list[Read], contents: Contents) -> str:
        """Returns the digest of a set with these reads and the earlier ones."""
        reads.sort(key=lambda read: read.path)
        relative = [read for read in reads if not read.path.startswith(b"/")]
        absolute = [read for read in reads if read.path.startswith(b"/")]
        chunks = list(_chunks(absolute))
        if len(relative) > _MAX_INLINE:
            chunks += _chunks(relative)
            relative = []
        checkout = self._places.checkout
        digests = [add_read_set(contents, ReadSet(chunk, checkout=checkout)) for chunk in chunks]
        return add_read_set(contents, ReadSet(relative, [*filter(None, [self._earlier]), *digests], checkout))


def _chunks(reads: list[Read]) -> Iterator[list[Read]]:
    """Cuts sorted reads at places that only the paths decide, so that similar lists have most pieces in common."""
    chunk = []
    for read in reads:
        chunk.append(read)
        if not zlib.crc32(read.path) % _READS_PER_SET:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
