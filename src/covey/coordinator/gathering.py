"""Makes the files behind {gather.NAME} from the results of the tasks of that name."""

import contextlib
import io
import stat

from msgspec import json
from msgspec.structs import replace

from covey.files.blobs import BlobWriter
from covey.model.attempt import FileEntry
from covey.model.ids import parse_task_id, readable_id, task_id
from covey.model.result import Result, record_of
from covey.model.result_table import write_table
from covey.model.task import GATHER, Task
from covey.model.text import count, file_name, join_truncated, to_text
from covey.model.verdict import Verdict
from covey.store.run import Run
from covey.suite.plan import Plan

_PASSES = (Verdict.PASS, Verdict.FLAKY)


class GatheredResults:
    """The results that some task of a run gathers, also from before a resume."""

    def __init__(self, plan: Plan, resumed: Run | None, store: bytes) -> None:
        self._plan = plan
        self._resumed = resumed
        self._store = store
        self._results: dict[str, Result] = {}  # by id

    def add(self, result: Result) -> None:
        if result.task in self._plan.gathered:
            self._results[result.id] = result

    def files_for(self, task: Task) -> dict[str, list[FileEntry]]:
        """Returns the files of each of a task's {gather.NAME}, by that placeholder."""
        named = [name for name in task.command.gathers if f"{GATHER}.{name}" in task.command.late]
        return {f"{{{GATHER}.{name}}}": self._files(self._of(task, name)) for name in named}

    def notes_for(self, task: Task) -> list[str]:
        """Says of which tasks it has got no files, so that a sum of some does not pass for that of all."""
        notes = []
        for name in task.command.gathers:
            results = self._of(task, name)
            if lacking := [readable_id(each.id) for each in results if each.verdict not in _PASSES]:
                share = f"{len(lacking):,} of {count(len(results), 'task')}"
                notes.append(f"{{{GATHER}.{name}}} lacks {share}, which did not pass: {join_truncated(lacking, 3)}")
        return notes

    def _of(self, task: Task, name: str) -> list[Result]:
        matrix = self._plan.matrix
        position = matrix.position_of(task.id)
        assert position is not None
        ids = [task_id(*matrix.at(need)) for need in self._plan.needs(position) if need in matrix.ranges[name]]
        for id in ids:
            if id not in self._results and self._resumed:
                self._results[id] = self._resumed.result(id)
        return [self._results[id] for id in ids]

    def _files(self, results: list[Result]) -> list[FileEntry]:
        table = io.BytesIO()
        write_table(lambda: results, {"out": lambda result: to_text(_folder_of(result))}, table)
        lines = b"".join(json.encode(_facts(result)) + b"\n" for result in results)
        files = [self._stored(b"results.csv", table.getvalue()), self._stored(b"results.jsonl", lines)]
        for result in results:
            if folder := _folder_of(result):
                files.append(FileEntry(folder, stat.S_IFDIR | 0o755))
                for attempt in record_of(result).attempts[-1:]:
                    files += [replace(file, path=folder + b"/" + file.path) for file in attempt.files]
        return files

    def _stored(self, name: bytes, data: bytes) -> FileEntry:
        with contextlib.closing(BlobWriter(self._store)) as blob:
            blob.write(data)
            blob.commit()
            return FileEntry(name, stat.S_IFREG | 0o644, len(data), blob.digest())


def _folder_of(result: Result) -> bytes:
    """Returns the name of the folder with a result's {out}, which only one that has passed gets."""
    values = parse_task_id(result.id)[1]
    return (
        file_name(",".join(map("=".join, values.items())) or f"task={result.task}")
        if result.verdict in _PASSES
        else b""
    )


def _facts(result: Result) -> dict[str, object]:
    return {
        "id": result.id,
        "verdict": result.verdict,
        "axes": result.axes,
        "fields": result.fields,
        "metrics": result.metrics,
        "series": result.series(),
        "seconds": round(result.seconds, 6),
        "out": to_text(_folder_of(result)) or None,
    }
