"""Gives a task its files for a worker that does not see them, and sends those that it turns out to miss."""

import hashlib
import os
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from covey.backends.backend import BackendEvent, WorkerLost
from covey.backends.connections import ClusterRunConfig
from covey.files.build_trees import build_folders, needs_original_paths
from covey.files.inputs import THIS_HOST, checkout_of, named_files
from covey.files.manifest import CannotShip, ExtraFiles, ManifestBuilder, relocation
from covey.files.missing import MissingFileDetector
from covey.files.tracked import GitFiles
from covey.files.unsent import MissedFiles, UnsentFiles
from covey.model.attempt import WORKSPACE, FileEntry
from covey.model.command import late_mark, map_words
from covey.model.ids import root_id, task_name
from covey.model.task import Task, map_paths
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.protocol.slot import AttemptFinished, StartTask, TasksReturned
from covey.protocol.worker import WorkerWarning
from covey.system.ipc import pack

_LONG_AGO_MS = 1000  # the time of an ignored file's stand-in, so that `make` takes it for out of date


class Tree(Struct):
    """Files that many tasks get, with the blob that lists them."""

    files: list[FileEntry]
    blob: FileEntry


class Shipment(Struct):
    """The files that are sent for one task."""

    tree: Tree | None
    files: list[FileEntry]
    roots: list[bytes]  # the paths to translate
    extras: ExtraFiles


class FileShipper:
    """Chooses the files to ship for a run's tasks. It adds the path of each that may be fetched to `sources`."""

    def __init__(
        self, config: ClusterRunConfig, sources: dict[str, bytes], post: Callable[[BackendEvent], None]
    ) -> None:
        self._config = config
        self._post = post
        self._warned: set[str] = set()  # the names of tasks and services
        self._sources = sources
        self._checkout = checkout_of(config.root, config.files)
        self._git = None
        if config.ships_checkout and os.path.exists(self._checkout + b"/.git"):
            try:
                git = GitFiles(self._checkout)
                self._git = git if git.has_files_in(config.root) else None
            except CannotShip as error:
                post(WorkerWarning(f"workers do not get the checkout, but only what tasks name or miss: {error}"))
        self._manifests = ManifestBuilder(sources, config.files, config.store if config.files is THIS_HOST else b"")
        self._missing_files = MissingFileDetector(config.root, "worker", config.files.glob)
        self._unsent = UnsentFiles(config.files, config.root, self._checkout, self._git)
        self._checkouts: dict[tuple[int, bool], Tree] = {}  # by a worker's first slot, and whether built afresh
        self._of_tests: dict[tuple[str, int, bool], Shipment] = {}  # by their parent's id, and as `_checkouts`
        self._shipped: dict[tuple[int, str], tuple[StartTask, Shipment, str]] = {}  # by slot and id, with the worker
        self._of_batch: dict[int, Shipment] = {}  # by slot, as is the next
        self._missed_by_batch: dict[int, MissedFiles] = {}

    def with_files(self, slot: int, start: StartTask, worker: Worker) -> StartTask:
        """Returns the order with the task's files, and with its paths moved into the workspace. Raises CannotShip."""
        task = start.task
        start.is_mirrored = bool(self._config.mirrored) and needs_original_paths(task)
        has_files = start.joins_batch and slot in self._of_batch
        if has_files:
            shipment = self._of_batch[slot]
        else:
            extras = self._unsent.extras_of(task, is_observed=bool(start.observation))
            shipment = self._of_runner(start, extras, worker) if task.runner else self._of_task(task, extras, worker)
            if not task.runner and (task.services or not start.observation):
                self._warn_if_unobserved(start, shipment)
            self._of_batch[slot] = shipment
            self._missed_by_batch.pop(slot, None)
            has_files = bool(task.test and start.work and not (extras.whole or extras.names))  # from its listing
        if task.services or not has_files:  # a service may have to start again
            start.files = shipment.files
            start.tree = shipment.tree.blob if shipment.tree else None
        self._shipped[slot, task.id] = start, shipment, worker.name
        relocate = relocation(shipment.roots, late_mark(WORKSPACE))
        task = map_paths(task, relocate)
        task.command.late = [*task.command.late, WORKSPACE]
        task.services = [
            replace(service, command=map_words(service.command, relocate), bundle=relocate(service.bundle))
            for service in task.services
        ]
        return replace(start, task=task)

    def on_event(self, event: BackendEvent) -> None:
        """Looks for files that a shipped task has missed, and forgets the tasks that are over."""
        if isinstance(event, AttemptFinished) and (found := self._shipped.pop((event.attempt.slot, event.id), None)):
            start, shipment, _ = found
            if event.observed and event.observed.is_complete:
                self._send_missed_files(event, start)
            elif not start.task.test:
                tree = [file for file in shipment.tree.files if not file.is_stand_in] if shipment.tree else []
                self._missing_files.check(event, replace(start, files=shipment.files + tree))
        elif isinstance(event, TasksReturned):
            for id in event.ids:
                self._shipped.pop((event.slot, id), None)
        elif isinstance(event, WorkerLost) and event.is_gone:
            self._shipped = {key: found for key, found in self._shipped.items() if found[2] != event.name}

    def _warn_if_unobserved(self, start: StartTask, shipment: Shipment) -> None:
        """Warns once of a task or a service that declares no files, and could miss one without anybody's seeing it."""
        task = start.task
        names = [f"the service {service.name}" for service in task.services if not service.inputs]
        if not (start.observation or task.inputs or task.command.work or start.is_setup):
            names.append(task_name(task.id))
        for name in set(names) - self._warned:
            self._warned.add(name)
            if example := self._unsent.example({file.path for file in shipment.files}):
                cause = f"covey cannot see whether it misses a file that was not sent, such as {example}"
                self._post(WorkerWarning(f"{name} is not observed, so {cause}; name what it reads in `inputs`"))

    def _of_task(self, task: Task, extras: ExtraFiles, worker: Worker, more: Sequence[bytes] = ()) -> Shipment:
        tree = None
        if self._git:
            if not task.runner:
                more = [*more, *named_files(task, THIS_HOST, self._checkout + b"/")]
            tree = self._checkout_tree(self._git, worker, self._unsent.builds_afresh(task))
        files, roots = self._manifests.build_for_worker(task, self._config.root, extras, more)
        return Shipment(tree, files, roots, extras)

    def _of_runner(self, start: StartTask, extras: ExtraFiles, worker: Worker) -> Shipment:
        """Returns the files of a listing or a test, all in one tree."""
        task = start.task
        assert task.runner
        key = root_id(task.id), worker.first_slot if self._git else 0, self._unsent.builds_afresh(task)
        known = self._of_tests.get(key)
        if not (known and task.test and known.extras == extras):
            if self._git and task.runner.ships_suite:
                task = replace(task, inputs=task.inputs[1:])
            more = build_folders(task, self._checkout) if start.is_mirrored else []
            known = self._of_tests[key] = self._of_task(task, extras, worker, more)
            files = {file.path: file for file in [*(known.tree.files if known.tree else ()), *known.files]}
            known.tree = self._tree(list(files.values()))
            known.files = [file for file in known.files if file.is_stand_in]  # a lasting copy takes none of a tree's
        return known

    def _checkout_tree(self, git: GitFiles, worker: Worker, is_afresh: bool) -> Tree:
        """Returns the tree of tracked files. It is made once for each worker, which then fetches all of it."""
        key = worker.first_slot, is_afresh
        if key not in self._checkouts:
            others = [path for path in git.others if not (is_afresh and git.ignored_part(path))]
            files = self._manifests.build_checkout(git.tracked, others)
            for file in files:
                if file.is_stand_in and git.ignored_part(file.path):
                    file.modified_ms = _LONG_AGO_MS
            self._checkouts[key] = self._tree(files)
        return self._checkouts[key]

    def _tree(self, files: list[FileEntry]) -> Tree:
        data = pack(files)
        digest = hashlib.sha256(data).hexdigest()
        path = self._sources[digest] = b"%s/tree-%s" % (self._config.run_folder, digest.encode())
        if not os.path.exists(path):
            with open(path, "wb") as file:
                file.write(data)
        return Tree(files, FileEntry(b"the list of its files", mode=0, size=len(data), digest=digest))

    def _send_missed_files(self, finished: AttemptFinished, start: StartTask) -> None:
        """Has an observed task start again with what it has missed, or makes that an error."""
        attempt = finished.attempt
        assert finished.observed
        missed = self._unsent.find(start.task, finished.observed)
        if start.batch:  # its process may have kept what it found for an earlier test
            missed = missed or self._missed_by_batch.get(attempt.slot)
            if missed:
                self._missed_by_batch[attempt.slot] = missed
        if not missed or attempt.lost or attempt.verdict is Verdict.CANCELLED:
            return
        if not (missed.names or missed.problem):
            attempt.may_lack_files = True
            attempt.notes.append(missed.note)
        elif problem := self._unsent.add(start.task, missed):
            attempt.may_lack_files = True
            attempt.children = ""
            attempt.set_error(problem)
        else:
            finished.sent_later = missed.names
