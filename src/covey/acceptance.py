"""Makes the output of a run the expected output: chooses the expected file for each task, and writes it."""

import contextlib
import errno
import functools
import io
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from covey.judge import text
from covey.judge.evidence import JudgeInput, ProcessExit
from covey.judge.expect import digest_of, matches
from covey.judge.verdict import judge_status
from covey.model.attempt import varying_paths
from covey.model.errors import RunError
from covey.model.gang import has_gang_placeholder
from covey.model.ids import root_id
from covey.model.result import Result, record_of
from covey.model.task import ExpectedFile, Task
from covey.model.text import escape_surrogates, to_text
from covey.model.verdict import Verdict
from covey.suite.plan import Plan
from covey.system.fs import write_atomically

_ALSO_JUDGES = " also judges "


class Accepted(Struct, frozen=True):
    """What `accept` has done with one task's output."""

    id: str
    path: str | None
    """The file that now holds its output, relative to the suite; None if it was refused."""
    reason: str = ""
    """Why it was refused, or why a more general file would not do."""
    created: bool = False


class _Choice(NamedTuple):
    """The expected file that is to hold a task's output. Its path is empty if the task was refused."""

    path: bytes
    content: bytes
    remark: str


class _Refused(Exception):
    """The reason why a task's output is not accepted."""


class ExpectedFileUpdater:
    """Writes tasks' output to the most general expected files that change no other task's verdict.

    Every choice is made before any file is written, so that none depends on the order of the tasks.
    """

    def __init__(self, whole_suite: Plan, root: str, results: Iterable[Result]) -> None:
        self._plan = whole_suite
        self._root = os.fsencode(os.path.realpath(root))
        self._results = {result.id: result for result in results}
        self._realpath = functools.cache(os.path.realpath)
        self._exists = functools.cache(os.path.lexists)
        self._readers: dict[bytes, list[Task]] = defaultdict(list)
        self._conflict = functools.lru_cache(maxsize=16)(self._find_conflict)

    def accept(self, wanted: list[Result]) -> list[Accepted]:
        self._find_readers({self._realpath(e.path) for r in wanted for e in _entries(r) if not _is_late(e.path)})
        choices: list[tuple[str, _Choice]] = []
        for result in wanted:
            try:
                if choice := self._choose(result):
                    choices.append((result.id, choice))
            except _Refused as refusal:
                choices.append((result.id, _Choice(b"", b"", str(refusal))))
        contents = {choice.path: choice.content for _, choice in choices if choice.path}
        created = {path for path in contents if not self._exists(path)}
        errors = {path: _write(path, content) for path, content in contents.items()}
        accepted = []
        for id, (path, _, remark) in choices:
            if not path:
                accepted.append(Accepted(id, None, remark))
            elif errors[path]:
                accepted.append(Accepted(id, None, f"cannot write {self._label(path)}: {errors[path]}"))
            else:
                accepted.append(Accepted(id, self._label(path), remark, path in created))
        return accepted

    def _find_readers(self, paths: set[bytes]) -> None:
        """Records, for each of these files, the tasks that would be judged by it if it existed."""
        for task in self._all_tasks():
            for entry in self._candidates(task.judging.expect):
                if not _is_late(entry.path) and self._realpath(entry.path) in paths:
                    self._readers[self._realpath(entry.path)].append(task)

    def _all_tasks(self) -> Iterator[Task]:
        yield from map(self._plan.task, self._plan.matrix.positions())
        for id, result in self._results.items():
            task = record_of(result).task
            if task and id != root_id(id):
                yield task

    def _candidates(self, entries: list[ExpectedFile]) -> list[ExpectedFile]:
        """Returns the entries up to the first whose file exists."""
        existing = (n for n, entry in enumerate(entries) if _is_late(entry.path) or self._exists(entry.path))
        return entries[: next(existing, len(entries)) + 1]

    def _current_task(self, result: Result) -> Task | None:
        if result.id != root_id(result.id):
            return record_of(result).task
        position = self._plan.matrix.position_of(result.id)
        return None if position is None else self._plan.task(position)

    def _choose(self, result: Result) -> _Choice | None:
        """Returns the file for a task's output; None if the output is not what is wrong. Raises _Refused."""
        if why := _why_untrusted(result, self._current_task(result)):
            raise _Refused(why)
        compared = record_of(result).attempts[-1].compared
        if not compared:
            return None
        if why := _other_failure(result):
            raise _Refused(why)
        candidates = self._candidates(_entries(result))
        content = _expected_content(result)
        deciding = candidates[-1].path
        if _is_late(deciding):
            if has_gang_placeholder(deciding):
                raise _Refused(
                    "each member has an expected file of its own; `covey show ID --rank N --stdout` prints it"
                )
            raise _Refused("its expected file is made while the run goes on")
        now = (len(candidates) - 1, self._digest(deciding)) if self._exists(deciding) else (None, "")
        if now != (compared.entry, compared.digest):
            with contextlib.suppress(OSError), open(deciding, "rb") as file:
                if _would_match(result, file.read()):
                    return None
            raise _Refused(f"{self._label(deciding)} has changed since it was judged; run the task again")
        obstacle = ""
        for entry in reversed(candidates):  # the most general first
            why = self._obstacle(entry, content)
            if not why:
                return _Choice(self._realpath(entry.path), content, obstacle)
            obstacle = obstacle or why
        raise _Refused(obstacle + ("; `expect` names no more specific file" if _ALSO_JUDGES in obstacle else ""))

    def _obstacle(self, entry: ExpectedFile, content: bytes) -> str:
        """Returns why this file must not get this content, if it must not."""
        path = self._realpath(entry.path)
        label = self._label(entry.path)
        if not path.startswith(os.path.join(self._root, b"")):
            return f"{label} is outside the suite's folder, or is reached by a link that leaves it"
        if entry.known_wrong:
            return f"{label} is for known-wrong output, which only a person can tell"
        return self._conflict(path, content)

    def _find_conflict(self, path: bytes, content: bytes) -> str:
        """Returns why another task that the file judges might not match this content, if one might not."""
        for task in self._readers[path]:
            result = self._results.get(task.id)
            if result and result.verdict is Verdict.SKIP and not result.attempts:
                continue
            why = _why_untrusted(result, task) if result else "it was not in the run; run them together"
            if result and not why and not _would_match(result, content):
                why = "its output is another"
            if why:
                return f"{self._label(path)}{_ALSO_JUDGES}{task.id}, and {why}"
        return ""

    def _digest(self, path: bytes) -> str:
        try:
            with open(path, "rb") as file:
                return digest_of(file)
        except OSError as error:
            raise _Refused(f"cannot read {self._label(path)}: {error.strerror}") from None

    def _label(self, path: bytes) -> str:
        return to_text(os.path.relpath(path, self._root))


def _is_late(path: bytes) -> bool:
    """Says whether the path has a placeholder that only the worker fills, such as {scratch}."""
    return b"\0" in path


def _entries(result: Result) -> list[ExpectedFile]:
    task = record_of(result).task
    return task.judging.expect if task else []


def _write(path: bytes, content: bytes) -> str:
    """Writes an expected file, and returns what went wrong."""
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_atomically(path, content, keep_mode=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunError(f"cannot write {escape_surrogates(to_text(path))}: the disk is full") from None
        return error.strerror or str(error)
    return ""


def _why_untrusted(result: Result, now: Task | None) -> str:
    """Returns why a result's output cannot stand for the task as it is `now`; empty if it can."""
    record = record_of(result)
    then = record.task
    attempt = record.attempts[-1] if record.attempts else None
    if not (then and attempt) or attempt.verdict in (Verdict.ERROR, Verdict.CANCELLED):
        return "it did not run to its end"
    if attempt.verdict is Verdict.TIMEOUT:
        return "it timed out"
    if attempt.interference:
        return f"{attempt.interference}; run it again"
    if attempt.may_lack_files:
        return "it may have missed a file that was not shipped; add that to `inputs`"
    status = judge_status(then.judging, ProcessExit(attempt.exit_status, attempt.signal, then.command.is_shell))
    if status.verdict is not Verdict.PASS:
        return f"it ended badly: {status.reason}"
    if attempt.stdout and attempt.stdout.cut:
        return "its output was too long to keep whole"
    if now is None or _output_settings(now) != _output_settings(then):
        return "the suite has changed since it ran; run it again"
    return ""


def _other_failure(result: Result) -> str:
    """Returns what else is wrong with a result whose output is whole, if anything is."""
    task = record_of(result).task
    if any(verdict.red for verdict in result.case_counts()):
        return "some of its cases are red"
    declared = task.judging.metrics if task else {}
    lacking = [name for name in declared if math.isnan(result.metrics.get(name, math.nan))]
    return f"the metric {lacking[0]} is missing or NaN" if lacking else ""


def _output_settings(task: Task) -> object:
    """Returns the fields of a task that decide what it prints and how that is compared."""
    command = task.command
    spec = task.judging
    return command.argv, command.script, command.env, command.stdin, command.merged, spec.expect, spec.scrub, spec.exact


def _would_match(result: Result, content: bytes) -> bool:
    """Says whether a result's output would match an expected file with this content."""
    record = record_of(result)
    folders = varying_paths(record.attempts[-1].late)
    evidence = JudgeInput(io.BytesIO(result.stdout), open_file=lambda _: None, label=str, folders=folders)
    return record.task is not None and matches(record.task.judging, evidence, io.BytesIO(content))


def _expected_content(result: Result) -> bytes:
    """Returns a result's output without what differs each time, if that still matches."""
    record = record_of(result)
    (plain,) = text.replaced(iter([result.stdout]), varying_paths(record.attempts[-1].late))
    (scrubbed,) = text.scrubbed(iter([plain]), record.task.judging.scrub if record.task else [])
    return scrubbed if _would_match(result, scrubbed) else plain
