"""Finds out which code a run is about: its commit, and enough else to tell whether another run had the same."""

import contextlib
import os
import re
import stat
import zlib
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from covey.files.inputs import THIS_HOST, checkout_of, is_in_store, is_within
from covey.files.report_files import holds_a_report
from covey.model.request import Revision
from covey.model.text import escape_surrogates, to_bytes, to_text
from covey.suite.suite import Suite, document_of
from covey.system.git import GitError, git
from covey.system.host import VOLATILE_VARIABLES

_NOT_CODE = (b".log", b".pyc", b"__pycache__", b"_cache", b".swp", b".DS_Store")
_MAY_BE_REPORTS = (b".jsonl", b".json", b".xml", b".html", b".md", b".csv")
_MAX_OTHER_FILES = 20_000
_STATUS = ("status", "--porcelain=v2", "--branch", "-z", "--no-renames", "--untracked-files=all", "--ignored=matching")
_FIELDS_BEFORE_PATH = {b"1": 8, b"u": 10}
_BRANCH_VARIABLES = ("GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME")  # a CI job's HEAD is detached


def revision_of(suite: Suite, timeout: float | None, store: str) -> Revision:
    """Returns the present state of a suite's checkout. `timeout` is that of --timeout."""
    checkout = checkout_of(to_bytes(os.path.realpath(suite.root)), THIS_HOST)
    if not os.path.exists(checkout + b"/.git"):
        return Revision()
    try:
        entries = git(checkout, *_STATUS).split(b"\0")
    except GitError:
        return Revision()
    headers = dict(to_text(entry[2:]).split(" ", 1) for entry in entries if entry.startswith(b"# "))
    if headers["branch.oid"] == "(initial)":
        return Revision()
    changed = [
        os.path.join(checkout, entry.split(b" ", _FIELDS_BEFORE_PATH[entry[:1]])[-1])
        for entry in entries
        if entry[:1] in _FIELDS_BEFORE_PATH
    ]
    revision = Revision(headers["branch.oid"], _branch(headers), dirty=bool(changed))
    others = [os.path.join(checkout, entry[2:]) for entry in entries if entry[:1] in (b"?", b"!")]
    if len(others) > _MAX_OTHER_FILES or any(map(os.path.isdir, changed)):  # a folder is a submodule
        return revision
    document = document_of(suite)[0]
    facts = revision.commit, [(path, _stamp(path)) for path in changed], document, timeout, _environment()
    data = to_bytes(repr(facts).replace(to_text(checkout), ""))
    revision.code = f"{revision.commit[:12]}-{zlib.crc32(data):08x}"
    if not os.environ.get("CI"):  # each job makes its untracked files anew, from the commit
        others += [os.path.join(to_bytes(suite.root), path, b"") for path in _trees_outside(document)]
        written = sorted(_write_times(others, checkout, to_bytes(os.path.realpath(store))), reverse=True)
        revision.edited = next((time for time, path in written if not _is_report(path)), 0.0)
        revision.other_files = sum(not path.endswith(_MAY_BE_REPORTS) for _, path in written)
    return revision


def after_resume(before: Revision, now: Revision) -> Revision:
    """Returns the revision of a resumed run, whose results may be of other code than its rest."""
    dirty = now.dirty or before.dirty or (bool(now.commit) and before.commit != now.commit)
    return replace(now, dirty=dirty, code=now.code if now.code == before.code else "")


def _branch(headers: Mapping[str, str]) -> str:
    branch = headers["branch.head"]
    if branch == "(detached)":
        is_of_job = headers["branch.oid"] in (os.environ.get("GITHUB_SHA"), os.environ.get("CI_COMMIT_SHA"))
        branch = next(filter(None, map(os.environ.get, _BRANCH_VARIABLES)), "") if is_of_job else ""
    return escape_surrogates(branch)


def _stamp(path: bytes) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        return status.st_size, status.st_ctime_ns
    return None


def _environment() -> list[tuple[str, str]]:
    prefixes = tuple(name[:-1] for name in VOLATILE_VARIABLES if name.endswith("*"))
    variables = os.environ.items()
    return sorted(each for each in variables if each[0] not in VOLATILE_VARIABLES and not each[0].startswith(prefixes))


def _trees_outside(document: Mapping[str, object]) -> Iterator[bytes]:
    """Yields the paths in the tasks' `tests` that may lead out of the checkout, such as a build tree's."""
    tasks = document.get("tasks")
    for task in tasks.values() if isinstance(tasks, Mapping) else ():
        tests = task.get("tests") if isinstance(task, Mapping) else None
        for paths in tests.values() if isinstance(tests, Mapping) else ():
            for path in paths if isinstance(paths, list) else [paths]:
                if isinstance(path, str) and re.match(r"/|\.\./", path) and "\0" not in path:
                    yield to_bytes(path)


def _write_times(paths: list[bytes], checkout: bytes, store: bytes) -> Iterator[tuple[float, bytes]]:
    """Yields when each path last changed, and for a folder also its entries, of which a build changes some."""
    for path in paths:
        if path.rstrip(b"/").endswith(_NOT_CODE) or is_in_store(path.removeprefix(checkout)) or is_within(path, store):
            continue
        with contextlib.suppress(OSError):
            status = os.stat(path.rstrip(b"/"))
            yield status.st_ctime, path  # unlike the modification time, a copy cannot keep this
            if stat.S_ISDIR(status.st_mode):
                for entry in os.scandir(path):
                    if not entry.name.endswith(_NOT_CODE) and entry.path != store:
                        yield entry.stat(follow_symlinks=False).st_ctime, entry.path


def _is_report(path: bytes) -> bool:
    with contextlib.suppress(OSError):
        return path.endswith(_MAY_BE_REPORTS) and os.path.isfile(path) and holds_a_report(path)
    return False
