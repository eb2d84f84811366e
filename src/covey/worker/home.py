"""A cluster worker's own folder, with shipped files by hash, {shared}, and the locks of the runs that go on."""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Sequence

from covey.files.blobs import list_blobs
from covey.model.errors import InputError
from covey.model.worker import WorkerConfig
from covey.protocol.worker import CleanupResult
from covey.store.liveness import clean_dead_runs, store_lock
from covey.system.fs import remove_tree
from covey.system.host import user_cache_folder
from covey.worker.host import host_name

MAX_KEPT_BYTES = 10 << 30


def home_of(config: WorkerConfig) -> str:
    """Makes the folder and returns its path. By default each host has its own, since hosts may share a user's home."""
    default = f"{user_cache_folder()}/{host_name()}"
    folder = os.fsdecode(config.folder or os.environ.get("COVEY_WORKER_DIR") or default)
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        with store_lock(folder):
            return os.path.realpath(folder)
    except OSError as error:
        fix = "choose another with --dir or COVEY_WORKER_DIR"
        raise InputError(f"cannot use {folder} as the worker's folder: {error.strerror}; {fix}") from None


def lasting_folder(home: str, kind: str, store: bytes) -> bytes:
    """Returns {shared}, or the parent of each {work}. Each of the coordinators' stores has one, as in a local run."""
    return os.fsencode(f"{home}/{kind}-{hashlib.sha256(store).hexdigest()[:16]}")


def work_folders(home: str, store: bytes) -> frozenset[str]:
    with contextlib.suppress(FileNotFoundError):
        return frozenset(filter(str.isascii, os.listdir(os.fsdecode(lasting_folder(home, "work", store)))))
    return frozenset()


def clean(home: str, max_bytes: int, kinds: Sequence[str] = ()) -> CleanupResult:
    """Removes what killed runs left and, unless a run goes on, the oldest files beyond `max_bytes`.

    It also removes the lasting folders of these `kinds`.
    """
    with open(os.path.join(home, "running", "sweep"), "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # or two workers on one host would take each other for a run
        with store_lock(home, exclusive=True) as exclusive:
            result = CleanupResult(clean_dead_runs(home), freed_bytes=0, deferred=not exclusive)
            if not exclusive:
                return result
            files = [(os.lstat(path), path) for path in list_blobs(home).values()]
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                max_bytes -= status.st_size
                if max_bytes <= 0:
                    result.freed_bytes += status.st_size
                    os.unlink(path)
                    with contextlib.suppress(OSError):
                        os.rmdir(os.path.dirname(path))
            for name in os.listdir(home):
                if any(re.fullmatch(kind + "-[0-9a-f]{16}", name) for kind in kinds):
                    remove_tree(os.fsencode(os.path.join(home, name)))
            return result
