"""A worker's own folder: shipped files by hash, {shared}, and the marks of the runs that go on."""

import contextlib
import fcntl
import hashlib
import os

from covey.files.blobs import list_blobs
from covey.model.errors import InputError
from covey.model.worker import WorkerConfig
from covey.protocol.worker import CleanupResult
from covey.store.liveness import clean_dead_runs, store_lock
from covey.system.fs import remove_tree
from covey.worker.host import host_name

MAX_KEPT = 10 << 30


def home_of(offer: WorkerConfig) -> str:
    """By default each host has its own, since hosts may share the user's home."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.fsdecode(offer.folder or os.environ.get("COVEY_WORKER_DIR") or f"{cache}/covey/{host_name()}")
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        with store_lock(folder):
            return os.path.realpath(folder)
    except OSError as error:
        fix = "choose another with --dir or COVEY_WORKER_DIR"
        raise InputError(f"cannot use {folder} as the worker's folder: {error.strerror}; {fix}") from None


def shared_folder(home: str, state: bytes) -> bytes:
    """One for each of the coordinators' stores, as in a local run."""
    return os.fsencode(f"{home}/shared-{hashlib.sha256(state).hexdigest()[:16]}")


def sweep(home: str, keep: int, shared: bool = False) -> CleanupResult:
    """Removes what killed runs left and, unless a run goes on, the oldest files beyond `keep` bytes."""
    with open(os.path.join(home, "running", "sweep"), "ab") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # or two workers on one host would take each other for a run
        with store_lock(home, alone=True) as alone:
            swept = CleanupResult(clean_dead_runs(home), 0, not alone)
            files = [(os.lstat(path), path) for path in list_blobs(home).values()] if alone else []
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                if (keep := keep - status.st_size) <= 0:
                    swept.freed_bytes += status.st_size
                    os.unlink(path)
                    with contextlib.suppress(OSError):
                        os.rmdir(os.path.dirname(path))
            for name in os.listdir(home) if shared and alone else ():
                if name.startswith("shared-") and len(name) == len("shared-") + 16:
                    remove_tree(os.fsencode(os.path.join(home, name)))
            return swept
