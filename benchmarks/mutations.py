"""Edits a real project at random, and checks after each edit that --cache gives every verdict that --no-cache gives.

    python mutations.py cmake SOURCE    # a CMake project with tests and a shared library, such as cJSON
    python mutations.py pytest SOURCE   # a Python project with data files in `tests`, such as tomlkit

It works in a copy. EDITS and SEED change the number of edits and their choice. The exit status is 1 if one differs.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from measure import BIN, COVEY

EDITS = int(os.environ.get("EDITS", 200))
SWAPS = [(b"==", b"!="), (b"!=", b"=="), (b" < ", b" > "), (b" + ", b" - "), (b"1", b"2"), (b"0", b"1"), (b"e", b"a")]


class Project:
    """A copy of a project, whose edits can be taken back."""

    def __init__(self, kind, folder, rng):
        self.folder = folder
        self.rng = rng
        self.is_cmake = kind == "cmake"
        self.saved = {}  # by path: its bytes and mode, or None if it did not exist
        files = sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
        ending = ".c" if self.is_cmake else ".py"
        own = [path for path in files if len(path.relative_to(folder).parts) <= (2 if self.is_cmake else 3)]
        self.sources = [path for path in own if path.suffix == ending]
        self.headers = [path for path in own if path.suffix == ".h"] or [*folder.glob("*/_*.py")]
        if self.is_cmake:
            subprocess.run(
                ["cmake", "-S", ".", "-B", "build", "-G", "Ninja"], cwd=folder, check=True, capture_output=True
            )
            self.build()
            self.libraries = [path for path in folder.glob("build/*.so.*") if not path.is_symlink()]
            self.data = sorted(path for path in folder.glob("build/tests/inputs/*"))
            self.tests = ["--tests", "ctest=build"]
        else:
            self.libraries = [path for path in self.sources if "tests" not in path.relative_to(folder).parts]
            self.data = [path for path in files if path.is_relative_to(folder / "tests") and path.suffix != ".py"]
            self.tests = ["-j1", "--tests", "pytest=tests"]  # one of tomlkit's rewrites a file that others read

    def build(self):
        if self.is_cmake:
            subprocess.run(["ninja", "-C", "build", "-k0"], cwd=self.folder, capture_output=True)

    def replace(self, path, content, mode=0o644):
        """Writes a file, or with None removes it."""
        self.saved.setdefault(path, (path.read_bytes(), path.stat().st_mode) if path.exists() else None)
        path.unlink(missing_ok=True)
        if content is not None:
            path.write_bytes(content)
            path.chmod(mode)

    def take_back(self):
        for path, saved in self.saved.copy().items():
            self.replace(path, *(saved or [None]))
        self.saved.clear()

    def changed(self, path):
        """Returns a file's bytes with one small change."""
        content = path.read_bytes()
        old, new = self.rng.choice(SWAPS)
        starts = [found.start() for found in re.finditer(re.escape(old), content)]
        if not starts:
            return content + b"\n"
        at = self.rng.choice(starts)
        return content[:at] + new + content[at + len(old) :]

    def edit(self, kind):
        def pick(paths):
            return self.rng.choice([path for path in paths if path.exists()])

        files = {"source": self.sources, "header": self.headers, "library": self.libraries, "data": self.data}
        if kind in files:
            path = pick(files[kind])
            self.replace(path, self.changed(path), path.stat().st_mode)
        elif kind == "shadow":  # on the search path, before a library or a module
            library = pick(self.libraries)
            name = (
                ".".join(library.name.split(".")[:3]) if self.is_cmake else self.rng.choice(["decimal.py", "json.py"])
            )
            self.replace(self.folder / "first" / name, self.changed(library) if self.rng.random() < 0.5 else b"")
        elif kind == "deletion":
            self.replace(pick(self.rng.choice([self.data, self.sources])), None)
        elif kind == "mode":
            programs = [path for path in self.folder.glob("build/tests/*") if path.is_file() and not path.suffix]
            path = pick(programs or self.data)
            self.replace(path, path.read_bytes(), path.stat().st_mode ^ 0o111)
        else:
            path = pick(self.data)
            target = pick([other for other in self.data if other != path and not other.is_symlink()])
            self.replace(path, None)
            path.symlink_to(target)

    def run(self, store, option):
        """Returns each test's verdict, the number of hits, and the seconds."""
        first = self.folder / "first"
        env = {"PATH": f"{BIN}:{os.environ['PATH']}", "LD_LIBRARY_PATH": first, "PYTHONPATH": f"{first}:src:."}
        env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "HOME": self.folder.parent}
        command = [COVEY, "run", option, "--state", store, "--timeout", "5", "--json", "-", *self.tests]
        started = time.perf_counter()
        lines = subprocess.run(command, cwd=self.folder, env=env, capture_output=True).stdout.splitlines()
        seconds = time.perf_counter() - started
        tasks = [row for row in map(json.loads, lines) if "verdict" in row]
        return {task["id"]: task["verdict"] for task in tasks}, sum(task["cached"] for task in tasks), seconds


def main(kind, source, top):
    rng = random.Random(int(os.environ.get("SEED", 1)))
    shutil.copytree(source, top / "project", symlinks=True)
    (top / "project/first").mkdir()
    project = Project(kind, top / "project", rng)
    baseline, _, _ = project.run(top / "cached", "--cache")
    print(f"{len(baseline):,} results, {dict(Counter(baseline.values()))}")
    figures = defaultdict(Counter)
    for number in range(EDITS):
        if rng.random() < 0.8:
            project.take_back()
            project.build()
        edit = rng.choice(["source", "header", "library", "data", "shadow", "deletion", "mode", "link"])
        project.edit(edit)
        if edit in ("source", "header", "deletion"):
            project.build()
        if not project.is_cmake:  # Python itself misses a second edit of equal length within a second
            for path in (path for path in project.saved if path.suffix == ".py" and path.exists()):
                os.utime(path, (number, number))
        ours, hits, cached_seconds = project.run(top / "cached", "--cache")
        theirs, _, seconds = project.run(top / "plain", "--no-cache")
        if differing := sorted(ours.items() ^ theirs.items()):
            print(f"edit {number} ({edit} of {[*map(str, project.saved)]}): {differing[:6]}")
        for row in (figures[edit], figures["all"]):
            row.update(edits=1, red=theirs != baseline, differing=bool(differing), hits=hits, results=len(ours))
            row.update(cached_seconds=cached_seconds, seconds=seconds)
    print(f"{'':10}{'edits':>6}{'changed a verdict':>19}{'differ':>8}{'reused':>8}{'time saved':>12}")
    for edit, row in sorted(figures.items()):
        shares = f"{row['hits'] / row['results']:>8.0%}{1 - row['cached_seconds'] / row['seconds']:>12.0%}"
        print(f"{edit:10}{row['edits']:>6}{row['red']:>19}{row['differing']:>8}{shares}")
    return bool(figures["all"]["differing"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(*sys.argv[1:], Path(temporary)))
