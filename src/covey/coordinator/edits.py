"""Finds the files of a checkout that were edited since a run, whose results may depend on them unseen."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator

from covey.coordinator.resume import ResumeState
from covey.model.attempt import FileEntry
from covey.model.text import escape_surrogates, join_truncated, to_text
from covey.store.run import Run, request_of
from covey.system.git import GitError, git
from covey.system.walk import ignore_error, walk

_MAX_UNTRACKED_FILES = 50_000
_WRITTEN_AFTER_A_RUN = (b".jsonl", b".xml", b".html", b".md", b".log", b".pyc")


def edited_files(run: Run, resume: ResumeState, checkout: bytes, root: bytes) -> list[bytes]:
    """Returns the files on this host that have been edited since a run."""
    tracked = _tracked_files(checkout)
    edited = [path for path in tracked if _is_newer(path, run.started)]
    # Of the others, only their times tell the user's files from those that tasks have written.
    others = (path for path in itertools.islice(_files_below(root), _MAX_UNTRACKED_FILES) if path not in tracked)
    edited += [path for path in others if _is_newer(path, resume.last_end)]
    suite = os.path.realpath(request_of(run).source.path)
    return [path for path in edited if os.path.realpath(path) != suite]


def edited_uploads(before: Iterable[FileEntry], after: Iterable[FileEntry]) -> list[bytes]:
    """Returns the files that differ between two uploads to a server."""
    old, new = ({file.path: (file.digest, file.mode) for file in files if file.digest} for files in (before, after))
    added = [path for path in new if path not in old and not path.endswith(_WRITTEN_AFTER_A_RUN)]
    return added + [path for path in old if old[path] != new.get(path)]


def warn_of_edits(run: Run, resume: ResumeState, edited: Iterable[bytes], here: bytes) -> list[str]:
    """Returns a warning if an edited file has not made a task run again. It names files relative to `here`."""
    names = [escape_surrogates(to_text(path.removeprefix(here + b"/"))) for path in sorted(edited)]
    if unexplained := [name for name in names if name not in resume.changed_files]:
        advice = "a result stands unless its task has declared such a file; --cache sees what tasks read"
        return [f"{join_truncated(unexplained, 3)} changed since run {run.number}, and {advice}"]
    return []


def _tracked_files(checkout: bytes) -> set[bytes]:
    if os.path.exists(checkout + b"/.git"):
        with contextlib.suppress(GitError):
            listed = git(checkout, "ls-files", "-z", "--recurse-submodules")
            return {os.path.join(checkout, name) for name in listed.split(b"\0") if name}
    return set()


def _files_below(root: bytes) -> Iterator[bytes]:
    for folder in walk([root], on_error=ignore_error):
        folder.entries = [entry for entry in folder.entries if not entry.name.startswith(b".")]
        files = (
            entry.name for entry in folder.entries if not (entry.is_folder or entry.name.endswith(_WRITTEN_AFTER_A_RUN))
        )
        yield from (folder.path + name for name in files)


def _is_newer(path: bytes, since: float) -> bool:
    """Says whether a file has been written since then, or has gone and its folder has."""
    try:
        status = os.lstat(path)
    except OSError:
        return os.path.dirname(path) != path and _is_newer(os.path.dirname(path), since)
    is_own_output = False
    for fd in (1, 2):
        with contextlib.suppress(OSError):
            is_own_output |= status.st_mtime > since and os.path.samestat(status, os.fstat(fd))
    return status.st_mtime > since and not is_own_output
