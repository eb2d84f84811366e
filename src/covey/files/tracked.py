"""What git says of a checkout's files, for a worker that gets all the tracked ones."""

import os

from covey.files.inputs import is_in_store, is_within
from covey.files.manifest import MAX_FILES, CannotShip
from covey.system.git import GitError, git


class GitFiles:
    """The paths of one checkout. Of an untracked or ignored folder, it has only the folder itself."""

    def __init__(self, checkout: bytes) -> None:
        """Raises CannotShip."""
        self.checkout = checkout
        self.tracked = set(self._list("--recurse-submodules"))
        if len(self.tracked) > MAX_FILES:
            raise CannotShip(f"git tracks more than {MAX_FILES:,} files")
        self.others = [path for path in self._list("--others", "--directory") if not is_in_store(path[len(checkout) :])]
        self._ignored = set(self._list("--others", "--directory", "--ignored", "--exclude-standard"))

    def has_files_in(self, folder: bytes) -> bool:
        return any(is_within(path, folder) for path in self.tracked)

    def is_withheld(self, path: bytes) -> bool:
        """Says whether a file's content is sent only if a task names it: it is untracked, and not within .git."""
        within = os.path.relpath(os.path.realpath(path), os.path.realpath(self.checkout))
        return os.path.join(self.checkout, within) not in self.tracked and b".git" not in path.split(b"/")

    def ignored_part(self, path: bytes) -> bytes:
        """Returns the path or the ancestor of it that git ignores, if there is one."""
        while len(path) > len(self.checkout):
            if path in self._ignored:
                return path
            path = os.path.dirname(path)
        return b""

    def _list(self, *options: str) -> list[bytes]:
        try:
            listed = git(self.checkout, "ls-files", "-z", *options)
        except GitError as error:
            raise CannotShip(str(error)) from None
        return [os.path.join(self.checkout, name.rstrip(b"/")) for name in listed.split(b"\0") if name]
