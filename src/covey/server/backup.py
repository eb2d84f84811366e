"""A copy of a server's state that a server can start from. The server may go on meanwhile."""

import contextlib
import os
import sqlite3
import tempfile

from covey.files.blobs import blob_path, copy_blob
from covey.model.errors import InputError
from covey.server.state import State
from covey.store.database import Database
from covey.store.liveness import store_lock
from covey.store.run import run_numbers
from covey.system.fs import remove_tree


def back_up(state: State, target: str) -> int:
    """Returns the number of runs. The folder gets its name only when it is whole."""
    if os.path.lexists(target) and (not os.path.isdir(target) or os.listdir(target)):
        raise InputError(f"{target} is there already; name a new folder")
    os.makedirs(parent := os.path.dirname(os.path.abspath(target)), exist_ok=True)
    partial = tempfile.mkdtemp(prefix="partial-backup-", dir=parent)
    try:
        _copy(state.catalogue, partial)  # first, so that each of its runs is in a store by then
        copy = State(partial)
        for user in state.users_with_stores():
            _copy_store(state.store(user), copy.store_folder(user))
            kept = {*run_numbers(Database(copy.store_folder(user)))}
            for (number,) in copy.catalogue.query("SELECT number FROM runs WHERE owner = ?", [user]):
                if number not in kept:
                    copy.catalogue.query("DELETE FROM runs WHERE number = ?", [number])
        ((runs,),) = copy.catalogue.query("SELECT count(*) FROM runs WHERE tally IS NOT NULL")
        copy.catalogue.query("PRAGMA journal_mode = DELETE")
        os.sync()
        os.rename(partial, target)
    finally:
        with contextlib.suppress(OSError):
            remove_tree(os.fsencode(partial))
    return int(runs)


def _copy_store(store: Database, folder: str) -> None:
    with store_lock(store.folder):  # no sweep takes a file away
        _copy(store, folder)
        for (digest,) in Database(folder).query("SELECT DISTINCT digest FROM uses"):  # one may be an output and a file
            source, target = (blob_path(os.fsencode(each), digest) for each in (store.folder, folder))
            if os.path.exists(source):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                copy_blob(os.fsencode(store.folder), digest, target)
                os.chmod(target, os.stat(source).st_mode & 0o777)


def _copy(database: Database, folder: str) -> None:
    os.makedirs(folder, exist_ok=True)
    with (
        database.explained(),
        contextlib.closing(sqlite3.connect(database.path)) as source,
        contextlib.closing(sqlite3.connect(os.path.join(folder, os.path.basename(database.path)))) as target,
    ):
        source.backup(target)
