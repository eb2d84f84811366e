"""Chooses the expected file for each output, and writes it."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec import Struct

from covey.acceptance.evidence import content_for, gave, objection, other_trouble
from covey.judge.expect import digest_of
from covey.model.ids import root_id
from covey.model.result import Result, record_of
from covey.model.task import ExpectedFile, Task
from covey.model.text import to_text
from covey.model.verdict import Verdict
from covey.suite.plan import Plan


class Accepted(Struct, frozen=True):
    id: str
    path: str | None
    """The file that now holds its output, relative to the suite; None if it was refused."""
    reason: str = ""
    """Why it was refused, or why a more general file would not do."""
    created: bool = False


class _Refused(Exception):
    pass


class Acceptor:
    """Every choice is made before any file is written, so that none depends on the order of the tasks."""

    def __init__(self, whole_suite: Plan, root: str, results: Iterable[Result]) -> None:
        self._plan = whole_suite
        self._root = os.fsencode(os.path.realpath(root))
        self._results = {result.id: result for result in results}
        self._real = functools.cache(os.path.realpath)
        self._exists = functools.cache(os.path.lexists)
        self._readers: dict[bytes, list[Task]] = defaultdict(list)
        self._dissent = functools.lru_cache(maxsize=16)(self._find_dissent)

    def accept(self, wanted: list[Result]) -> list[Accepted]:
        self._find_readers({self._real(e.path) for r in wanted for e in _entries(r) if b"\0" not in e.path})
        choices = []
        contents = {}
        for result in wanted:
            try:
                if choice := self._choose(result):
                    path, content, remark = choice
                    contents[path] = content
                    choices.append((result.id, path, remark))
            except _Refused as refusal:
                choices.append((result.id, b"", str(refusal)))
        created = {path for path in contents if not self._exists(path)}
        failures = {path: _write(path, content) for path, content in contents.items()}
        return [
            Accepted(id, self._label(path), remark, path in created)
            if path and not failures[path]
            else Accepted(id, None, f"cannot write {self._label(path)}: {failures[path]}" if path else remark)
            for id, path, remark in choices
        ]

    def _find_readers(self, paths: set[bytes]) -> None:
        """For each file, the tasks that would be judged by it if it existed."""
        for task in self._all_tasks():
            for entry in self._reach(task.judging.expect):
                if b"\0" not in entry.path and self._real(entry.path) in paths:
                    self._readers[self._real(entry.path)].append(task)

    def _all_tasks(self) -> Iterator[Task]:
        yield from map(self._plan.task, self._plan.matrix.positions())
        for id, result in self._results.items():
            if id != root_id(id) and (child := record_of(result).task):
                yield child

    def _reach(self, entries: list[ExpectedFile]) -> list[ExpectedFile]:
        """Up to the first that exists."""
        existing = (n for n, entry in enumerate(entries) if b"\0" in entry.path or self._exists(entry.path))
        return entries[: next(existing, len(entries)) + 1]

    def _now(self, result: Result) -> Task | None:
        if result.id != root_id(result.id):
            return record_of(result).task
        position = self._plan.matrix.position_of(result.id)
        return None if position is None else self._plan.task(position)

    def _choose(self, result: Result) -> tuple[bytes, bytes, str] | None:
        """The file, its content and a remark; None if the output is not what is wrong."""
        if why := objection(result, self._now(result)):
            raise _Refused(why)
        if not (compared := record_of(result).attempts[-1].compared):
            return None
        if why := other_trouble(result):
            raise _Refused(why)
        entries = _entries(result)
        reach = self._reach(entries)
        content = content_for(result)
        if b"\0" in (deciding := reach[-1].path):
            raise _Refused("its expected file is made while the run goes on")
        now = (len(reach) - 1, self._digest(deciding)) if self._exists(deciding) else (None, "")
        if now != (compared.entry, compared.digest):
            with contextlib.suppress(OSError), open(deciding, "rb") as file:
                if gave(result, file.read()):
                    return None
            raise _Refused(f"{self._label(deciding)} has changed since it was judged; run the task again")
        obstacle = ""
        for entry in reversed(reach):  # the most general first
            if not (why := self._obstacle(entry, content)):
                return self._real(entry.path), content, obstacle
            obstacle = obstacle or why
        raise _Refused(obstacle + ("; `expect` names no more specific file" if " also " in obstacle else ""))

    def _obstacle(self, entry: ExpectedFile, content: bytes) -> str:
        path = self._real(entry.path)
        label = self._label(entry.path)
        if not path.startswith(os.path.join(self._root, b"")):
            return f"{label} is outside the suite's folder, or is reached by a link that leaves it"
        if entry.known_wrong:
            return f"{label} is for known-wrong output, which only a person can tell"
        return self._dissent(path, content)

    def _find_dissent(self, path: bytes, content: bytes) -> str:
        for task in self._readers[path]:
            result = self._results.get(task.id)
            if result and result.verdict is Verdict.SKIP and not result.attempts:
                continue
            why = objection(result, task) if result else "it was not in the run; run them together"
            if result and not why and not gave(result, content):
                why = "its output is another"
            if why:
                return f"{self._label(path)} also judges {task.id}, and {why}"
        return ""

    def _digest(self, path: bytes) -> str:
        try:
            with open(path, "rb") as file:
                return digest_of(file)
        except OSError as error:
            raise _Refused(f"cannot read {self._label(path)}: {error.strerror}") from None

    def _label(self, path: bytes) -> str:
        return to_text(os.path.relpath(path, self._root))


def _entries(result: Result) -> list[ExpectedFile]:
    task = record_of(result).task
    return task.judging.expect if task else []


def _write(path: bytes, content: bytes) -> str:
    """Whole or not at all. Returns what went wrong."""
    partial = os.path.join(os.path.dirname(path), b".covey-accept-" + os.urandom(4).hex().encode())
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(partial, "xb") as file:
            file.write(content)
            with contextlib.suppress(FileNotFoundError):
                os.fchmod(file.fileno(), os.stat(path).st_mode & 0o777)
        os.rename(partial, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        return error.strerror or str(error)
    return ""
