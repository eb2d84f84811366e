"""The backend of a local run, whose one worker is in the coordinator's own process."""

import os
from collections.abc import Collection, Sequence

from covey.backends.backend import BackendEvent, WorkerConnected
from covey.model.worker import LOCAL_PREFETCH, SPARE_SLOTS
from covey.protocol.slot import SlotConfig
from covey.protocol.worker import WorkerOrder
from covey.system.host import task_environment
from covey.worker.host import host_info
from covey.worker.runtime import WorkerRuntime


class LocalBackend:
    """A WorkerRuntime as a Backend. `root` is the suite's folder."""

    def __init__(
        self, runtime: WorkerRuntime, root: bytes, store: bytes, run_folder: bytes, scratch_prefix: bytes
    ) -> None:
        self._runtime = runtime
        worker = runtime.describe()
        worker.spare_slots = SPARE_SLOTS
        self._pending = [WorkerConnected(worker, host_info(worker.capacity, runtime.scratch_root))]
        config = SlotConfig(
            worker=worker.name,
            environment=task_environment(),
            start_folder=os.getcwdb(),
            users_folder=os.getcwdb(),
            scratch_prefix=scratch_prefix,
            store=store,
            spool=store,
            shared=store + b"/shared",
            run_folder=run_folder,
            prefetch_timeout=LOCAL_PREFETCH.timeout,
        )
        runtime.open(config, root)

    def pending_workers(self) -> Collection[str]:
        return [""] * len(self._pending)

    def send(self, slot: int, order: WorkerOrder) -> None:
        self._runtime.send(slot, order)

    def wait(self, seconds: float) -> Sequence[BackendEvent]:
        return [self._pending.pop()] if self._pending else self._runtime.wait(seconds)

    def set_suspended(self, suspended: bool) -> None:
        self._runtime.slots.flush()

    def close(self) -> None:
        self._runtime.close()
