"""A slot's part in the cache: the wrapper that observes an attempt, and the check of earlier reads."""

import functools
import os
from collections.abc import Callable

from covey.files.digests import DigestCache
from covey.files.inputs import Uncacheable
from covey.files.states import ReadChecker
from covey.judge.evidence import ProcessExit
from covey.model.attempt import WORKSPACE
from covey.model.command import Command
from covey.model.reads import unpack_read_set
from covey.observing.observer import Observer
from covey.observing.places import Places
from covey.protocol.slot import AttemptFinished, CheckReads, ReadsChecked, SlotConfig, TasksReturned
from covey.slot.attempt import AttemptRunner
from covey.slot.inbox import SlotInbox


@functools.cache
def _digests(inbox: SlotInbox, folder: bytes) -> DigestCache:
    return DigestCache(inbox.is_cancelled, folder=folder)


class ObservingWrapper:
    """The CommandWrapper that gives an attempt its observer, unless its runner's process has one."""

    def __init__(self, runner: AttemptRunner) -> None:
        self._runner = runner

    def run(self, inner: Callable[[], AttemptFinished | TasksReturned]) -> AttemptFinished | TasksReturned:
        runner = self._runner
        order = runner.start.observation
        assert order
        digests = _digests(runner.inbox, runner.config.spool)
        observer = runner.observer = runner.observer or Observer(order, self._places, digests, runner.inbox)
        try:
            finished = inner()
        finally:
            if not runner.has_process():
                observer.close()
        if isinstance(finished, AttemptFinished):
            is_whole = runner.task.is_resident or not runner.start.batch
            observed = finished.observed = observer.report(order, finished.attempt, finished.contents, is_whole)
            if runner.start.work or runner.start.is_mirrored:
                observed.lost_write = ""
            elif observed.is_complete and not (runner.task.runner or observed.written_folders or observed.obstacle):
                runner.workspace.shipped.is_untouched = not runner.config.is_confined  # a task can fool its observer
        return finished

    def execute(self, inner: Callable[[Command], ProcessExit], command: Command) -> ProcessExit:
        return inner(command)

    def _places(self) -> Places:
        runner = self._runner
        config = runner.config
        assert runner.start.observation
        workspace = runner.workspace.values.get(WORKSPACE, b"")
        temporary = {**config.environment, **runner.task.command.env}.get(b"TMPDIR") or b"/tmp"
        private = config.scratch_prefix, config.run_folder
        mirrored = tuple(config.mirrored if runner.start.is_mirrored else ())
        return _places(runner.start.observation.checkout, workspace, mirrored, private, temporary, config.store)


@functools.lru_cache(8)
def _places(
    checkout: bytes,
    workspace: bytes,
    mirrored: tuple[bytes, ...],
    private: tuple[bytes, bytes],
    temporary: bytes,
    store: bytes,
) -> Places:
    scratch_prefix, run_folder = map(os.path.realpath, private)
    workspace = workspace and os.path.realpath(workspace)
    copies = (workspace,) if workspace else mirrored
    return Places(checkout, workspace, copies, (scratch_prefix, run_folder + b"/"), temporary, os.path.realpath(store))


def wrapper(runner: AttemptRunner) -> ObservingWrapper:
    return ObservingWrapper(runner)


def check_reads(order: CheckReads, config: SlotConfig, inbox: SlotInbox) -> ReadsChecked:
    digests = _digests(inbox, config.spool)
    checker = ReadChecker(digests, order.checkout, is_shipped=False)
    try:
        changes = {digest: checker.changes(unpack_read_set(data)) for digest, data in order.read_sets.items()}
    except Uncacheable:  # the slot is to end
        changes = {}
    digests.log.flush()
    return ReadsChecked(config.slot, changes)
