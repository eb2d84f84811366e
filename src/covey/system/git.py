"""Calls git."""

import os

from covey.model.errors import RunError
from covey.model.text import escape_surrogates, to_text

_OF_ANOTHER_CHECKOUT = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


class GitError(RunError):
    """git could not be started, or has failed."""


def git(folder: str | bytes, *arguments: str | bytes) -> bytes:
    """Returns the output of a command on the checkout that the folder is in, even if a git hook has called covey."""
    import subprocess  # which a run outside a checkout does not need

    environment = {name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_CHECKOUT}
    command = ["git", "--no-optional-locks", "-c", "core.hooksPath=/dev/null", *arguments]
    try:
        # In a session of its own, so that Ctrl-C cannot stop it half-way, and it can ask for no password.
        done = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True
        )
    except OSError as error:
        raise GitError(f"cannot start git: {error.strerror}") from None
    if done.returncode:
        raise GitError(escape_surrogates("git says: " + to_text(done.stderr).strip().partition("\n")[0]))
    return done.stdout


def commit_of(folder: str | bytes, revision: str) -> str:
    """Returns the full hash of the commit that a hash, branch, tag or such names. Raises GitError."""
    return git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
