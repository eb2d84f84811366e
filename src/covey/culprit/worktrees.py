"""The git worktrees in which a bisection checks out commits, outside the user's checkout."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence

from covey.model.errors import InputError
from covey.model.text import to_bytes, to_text
from covey.system.fs import remove_tree, try_lock
from covey.system.git import GitError, git

_SUBMODULE = b"160000 "


class Worktree:
    """One worktree of a repository, with one for each submodule that the user's checkout has."""

    def __init__(self, checkout: str, path: str) -> None:
        self._checkout = checkout
        self.path = path
        self._submodules: dict[str, Worktree] = {}
        self._exists = False

    def check_out(self, commit: str) -> None:
        """Gives it just the commit's files. Those that are the same as before keep their times. Raises GitError."""
        if not self._exists:
            self._exists = True
            remove_tree(to_bytes(self.path))
            # The second --force takes over the entry that a killed bisection has left.
            git(self._checkout, "worktree", "add", "--force", "--force", "--detach", "--no-checkout", self.path, commit)
        wanted = self._submodules_of(commit)
        for name in self._submodules.keys() - wanted.keys():
            self._submodules.pop(name).remove()
        git(self.path, "checkout", "--quiet", "--force", "--no-recurse-submodules", "--detach", commit)
        git(self.path, "clean", "-qffdx")  # or a .pyc file, say, would pass for that of a source of the same size
        for name, own_commit in wanted.items():
            own = Worktree(os.path.join(self._checkout, name), os.path.join(self.path, name))
            self._submodules.setdefault(name, own).check_out(own_commit)

    def _submodules_of(self, commit: str) -> dict[str, str]:
        if not os.path.exists(os.path.join(self._checkout, ".gitmodules")):
            return {}
        found = {}
        for entry in git(self._checkout, "ls-tree", "-rz", "--full-tree", commit).split(b"\0"):
            if entry.startswith(_SUBMODULE):
                facts, _, name = to_text(entry).partition("\t")
                if os.path.exists(os.path.join(self._checkout, name, ".git")):
                    found[name] = facts.split()[2]
        return found

    def add_folder_from(self, commit: str, folder: str) -> None:
        """Adds a folder that the commit at hand lacks: as another commit has it, or else empty."""
        with contextlib.suppress(GitError):
            git(self.path, "--literal-pathspecs", "checkout", "--quiet", commit, "--", folder)
        os.makedirs(os.path.join(self.path, folder), exist_ok=True)

    def add_from_checkout(self, names: Sequence[str]) -> None:
        """Puts copies of some of the user's files, and links to some of their folders, in place of the commit's."""
        for name in names:
            source = os.path.join(self._checkout, name)
            target = os.path.join(self.path, name)
            if os.path.realpath(os.path.dirname(target)) != os.path.dirname(target):  # it would write through a link
                continue
            if os.path.isdir(target) and not os.path.islink(target):
                remove_tree(to_bytes(target))
            elif os.path.lexists(target):
                os.unlink(target)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            if os.path.isdir(source):
                os.symlink(source, target)
            else:
                shutil.copy2(source, target)

    def remove(self) -> None:
        while self._submodules:
            self._submodules.popitem()[1].remove()
        if self._exists:
            self._exists = False
            with contextlib.suppress(OSError):
                remove_tree(to_bytes(self.path))
            with contextlib.suppress(GitError):  # it may never have been added
                git(self._checkout, "worktree", "remove", "--force", "--force", self.path)


@contextlib.contextmanager
def worktrees(checkout: str, count: int) -> Iterator[list[Worktree]]:
    """Yields worktrees, which are made when first used and removed afterwards.

    Their paths are the same for each bisection of a checkout, so that their {work} folders last. They are not below
    the checkout, where runners and build tools would find its settings.
    """
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    digest = hashlib.sha256(to_bytes(checkout)).hexdigest()[:12]
    folder = os.path.realpath(os.path.join(cache, "covey-bisect", digest))
    os.makedirs(folder, 0o700, exist_ok=True)
    with open(os.path.join(folder, "lock"), "ab") as lock, contextlib.ExitStack() as stack:
        if not try_lock(lock):
            raise InputError(f"another `covey bisect` of {checkout} is going on; wait for its end")
        name = os.path.basename(checkout) or "root"
        made = [Worktree(checkout, os.path.join(folder, str(number), name)) for number in range(count)]
        for number in filter(str.isdecimal, os.listdir(folder)):
            if os.path.lexists(left := os.path.join(folder, number, name)):  # by a bisection that was killed
                remove_tree(to_bytes(left))
                with contextlib.suppress(GitError):
                    git(checkout, "worktree", "remove", "--force", "--force", left)
        for worktree in made:
            stack.callback(worktree.remove)
        yield made
