"""Tells the parts of a host's file tree apart, as they bear on a task's result."""

import os
from collections.abc import Iterable

_TEMPORARY = (b"/tmp", b"/var/tmp", b"/dev/shm")
_STORE_FILES = (b"/store.sqlite", b"/files", b"/running", b"/logs", b"/digests", b"/lock", b"/.gitignore")


class Places:
    """Classifies the paths on a task's host: in the checkout, shipped copies, temporary, covey's own, and so on."""

    def __init__(
        self,
        checkout: bytes,
        workspace: bytes,
        copies: tuple[bytes, ...],
        private: Iterable[bytes],
        temporary: bytes,
        store: bytes,
    ) -> None:
        """A shipped task has its files in the folders `copies`, with `workspace` before their original paths.

        `private` has the prefixes of the paths in covey's own folders.
        """
        self.copies = copies
        self._copies = tuple(folder + b"/" for folder in copies)
        self.checkout = checkout
        self.workspace = workspace
        self._private = tuple(private)
        self._temporary = tuple({os.path.realpath(folder) + b"/" for folder in (*_TEMPORARY, temporary)})
        self._inside = workspace + checkout.rstrip(b"/") + b"/"
        self._near = (*self._temporary, self._inside, *copies)
        self._store_files = tuple(store + name for name in _STORE_FILES)
        of_pytest = (folder + b"pytest-of-" for folder in self._temporary)
        self._private += tuple(prefix for prefix in of_pytest if not self._inside.startswith(prefix))

    def is_private(self, path: bytes) -> bool:
        """Says whether a path is in a folder that only this task, or each run of its runner, has."""
        return path.startswith(self._private) and not self.is_copy(path)

    def is_store_file(self, path: bytes) -> bool:
        """Says whether a path is one of the store's own, which change with every run."""
        return path.startswith(self._store_files)

    def is_copy(self, path: bytes) -> bool:
        return bool(self.copies) and (path + b"/").startswith(self._copies)

    def is_temporary(self, path: bytes) -> bool:
        return path.startswith(self._temporary) and not path.startswith(self._inside) and not self.is_copy(path)

    def is_elsewhere(self, path: bytes) -> bool:
        """Says whether a path has nothing to do with the checkout or with temporary files."""
        return not (path.startswith(self._near) or self._inside.startswith(path))

    def is_above_checkout(self, path: bytes) -> bool:
        return self._inside.startswith(path.rstrip(b"/") + b"/")

    def as_stored(self, path: bytes) -> bytes:
        """Returns a path as a Read stores it: relative to the checkout if it moves with that, and else absolute."""
        if path.startswith(self._inside):
            return path[len(self._inside) :]
        if self.is_copy(path) or self.is_above_checkout(path):
            return os.path.relpath(path, self._inside)
        return path
