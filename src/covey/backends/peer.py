"""The coordinator's end of the line to one agent."""

import errno
import time
from collections.abc import Callable

from msgspec import Struct, msgpack

from covey.backends.backend import News
from covey.model.errors import DISK_FULL, RunError
from covey.model.ids import to_text
from covey.model.verdict import Verdict
from covey.model.worker import Worker
from covey.runner.messages import Cancel, Ended, Frames, frame
from covey.worker.protocol import FromAgent
from covey.worker.transfers import Transfers

_DECODER: msgpack.Decoder[FromAgent] = msgpack.Decoder(FromAgent)


class Peer:
    """A result is passed on once the files of its {out} are in the store."""

    def __init__(
        self, line: int, address: str, state: bytes, sources: dict[str, bytes], tell: Callable[[News], object]
    ) -> None:
        self.line, self.address, self._state, self._tell = line, address, state, tell
        self.frames = Frames(_DECODER)
        self.unsent: list[bytes] = []
        self.heard = time.monotonic()
        self.worker: Worker | None = None
        self.is_resting = self.is_unfit = False
        self.clock_offset = 0.0
        self.deadline: float | None = None
        """When it is to be given up, and `cause` says why."""
        self.cause = ""
        self.transfers = Transfers(state, self.say, sources.get, self._on_file)
        self._held: list[tuple[Ended, set[str]]] = []

    def say(self, message: Struct) -> None:
        self.unsent.append(frame(message))

    def on_ended(self, ended: Ended) -> None:
        attempt = ended.attempt
        if self.clock_offset:
            attempt.started += self.clock_offset
            for phase in attempt.phases:
                phase.started += self.clock_offset
        if attempt.files and (missing := self.transfers.fetch(attempt.files)):
            self._held.append((ended, missing))
        else:
            self._tell(ended)

    def on_cancel(self, cancel: Cancel) -> None:
        for ended, _ in self._held:
            if ended.id == cancel.id:
                self._give_up(ended, Verdict.CANCELLED, cancel.reason)
                return

    def _on_file(self, digest: str, error: OSError | None) -> None:
        if error and error.errno:
            cause = DISK_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
            raise RunError(f"cannot keep {{out}} in {to_text(self._state)}: {cause}")
        for ended, missing in [entry for entry in self._held if digest in entry[1]]:
            missing.remove(digest)
            if error:
                self._give_up(ended, Verdict.ERROR, f"cannot fetch {{out}} from the worker: {error.strerror}")
            elif not missing:
                self._pass_on(ended)

    def _give_up(self, ended: Ended, verdict: Verdict, reason: str) -> None:
        attempt = ended.attempt
        attempt.verdict, attempt.reason, attempt.files, attempt.children = verdict, reason, [], ""
        self._pass_on(ended)
        self.transfers.keep_only({digest for _, missing in self._held for digest in missing})

    def _pass_on(self, ended: Ended) -> None:
        self._held = [entry for entry in self._held if entry[0] is not ended]
        self._tell(ended)
