"""Lets a worker find out whether it sees the coordinator's own folders, and not merely copies of them."""

import contextlib
import os

from covey.worker.host import identity_of


class Tokens:
    """Empty files with names that no copy can have."""

    def __init__(self, root: bytes, state: bytes, run_folder: bytes) -> None:
        self._root, self._state = root, state
        self._name = b".covey-probe-" + os.urandom(8).hex().encode()
        self._in_state = os.path.join(run_folder, self._name)
        open(self._in_state, "xb").close()
        within = os.path.relpath(os.path.realpath(self._in_state), os.path.realpath(root))
        self._serves_both = not within.startswith(b"../") and os.stat(root).st_dev == os.stat(run_folder).st_dev
        self._in_root = os.path.join(root, within if self._serves_both else self._name)

    def offer(self) -> list[tuple[bytes, bytes, bytes]]:
        if not self._serves_both:
            with contextlib.suppress(OSError):  # a folder that cannot be written is shipped, unless it is on this host
                open(self._in_root, "xb").close()
        folders = ((self._root, self._in_root), (self._state, self._in_state))
        return [(folder, identity_of(folder), token) for folder, token in folders]

    def withdraw(self) -> None:
        """The suite's folder is the user's, so a token stays there only while a worker looks for it."""
        if not self._serves_both:
            with contextlib.suppress(OSError):
                os.unlink(self._in_root)


class NoTokens:
    """Where files are shipped in any case. The suite's folder may then be none of this host's."""

    def offer(self) -> list[tuple[bytes, bytes, bytes]]:
        return [(b"", b"", b"")] * 2

    def withdraw(self) -> None:
        pass
