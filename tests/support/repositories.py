"""Real git repositories, made commit by commit."""

import subprocess
import textwrap

from support import require


class Repository:
    """A repository in a project's folder, or in another."""

    def __init__(self, project, folder=None):
        require("git")
        self.folder = folder or project.folder
        self.folder.mkdir(exist_ok=True)
        self.count = 0
        self.git("init", "--quiet", "--initial-branch=main")
        (self.folder / ".git/info").mkdir(exist_ok=True)
        (self.folder / ".git/info/exclude").write_text("log\n")

    def git(self, *arguments):
        settings = ["user.name=test", "user.email=test@localhost", "commit.gpgsign=false", "protocol.file.allow=always"]
        options = [word for setting in settings for word in ("-c", setting)]
        return subprocess.check_output(["git", *options, *arguments], cwd=self.folder, text=True).strip()

    def commit(self, files=None):
        """Writes the files, removes those that are None, and returns the new commit's hash."""
        for name, text in (files or {}).items():
            path = self.folder / name
            if text is None:
                path.unlink()
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(textwrap.dedent(text))
        self.count += 1
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", f"change {self.count}")
        return self.git("rev-parse", "HEAD")

    def commits(self, number):
        return [self.commit() for _ in range(number)]
