"""Follows the output of one task while it runs."""

import contextlib
import time
from collections.abc import Callable
from typing import Literal

from covey.api.arguments import RunName, Store
from covey.api.control import ask, live_run
from covey.api.stored import open_run
from covey.model.control import FIRST_TAIL_BYTES, ControlRequest, LiveOutput, OutputPosition
from covey.model.errors import InputError, suggest
from covey.model.ids import readable_id, turns_meant, with_sorted_axes
from covey.model.result import Result, members_by_rank, record_of, worst_turn
from covey.model.text import escape_surrogates
from covey.store.run import Run, recorded_verdicts
from covey.suite import scalars
from covey.suite.place import Place

Stream = Literal["stdout", "stderr", "note"]
_INTERVAL = 0.2
_STORE_TIMEOUT = 3.0  # seconds within which an ended task's result is in the store
_OUTPUT_TIMEOUT = 5.0


def tail(
    id: str,
    on_output: Callable[[Stream, bytes], object],
    *,
    run: RunName | None = None,
    rank: int = 0,
    state: Store = None,
) -> Result:
    """Gives a task's output to `on_output` as it comes, and returns the task's result.

    The stream "note" has covey's own remarks, one at a time, such as that an attempt has begun.
    """
    text = escape_surrogates(scalars.string(id, Place("the id")))
    rank = scalars.integer(rank, Place("--rank"), 0, 1 << 30)
    stored = live_run(run, state)
    relay = _OutputRelay(on_output)
    last_seen = time.monotonic()
    while True:
        request = ControlRequest("tail", [text], since=relay.position, rank=rank)
        tasks = ask(stored.number, state, request).tasks if stored.state == "running" else []
        if tasks:
            text = tasks[0].id
            last_seen = time.monotonic()
            if tasks[0].output:
                relay.pass_on(tasks[0].output)
            elif tasks[0].seconds is None:
                relay.note(f"{readable_id(text)} is {tasks[0].state}" + (f": {tasks[0].why}" if tasks[0].why else ""))
            elif tasks[0].seconds > _OUTPUT_TIMEOUT:
                relay.note(f"{tasks[0].worker} does not send its output now")
        else:
            stored = open_run(stored.number, state=state)
            is_last_try = stored.state != "running" or time.monotonic() > last_seen + _STORE_TIMEOUT
            if result := _result(stored, text, is_last_try):
                relay.finish(result, rank)
                return result
        time.sleep(_INTERVAL)


def _result(run: Run, text: str, is_last_try: bool) -> Result | None:
    """Returns the result with this exact id. Only on the last try does it match patterns, or raise InputError."""
    with contextlib.suppress(KeyError):
        return run.result(with_sorted_axes(text))
    if not is_last_try:
        return None
    ids = [id for _, id, _ in recorded_verdicts(run)]
    if turns := turns_meant(text, ids):
        return worst_turn([*map(run.result, turns)])
    raise InputError(f"there is no task {text} in run {run.number}; {suggest(text, ids[:5000])}")


class _OutputRelay:
    """Passes each byte of a task's output on once, and says what it leaves out."""

    def __init__(self, on_output: Callable[[Stream, bytes], object]) -> None:
        self._on_output = on_output
        self.position: OutputPosition | None = None
        self._attempt = 0
        self._last_note = ""

    def note(self, text: str) -> None:
        if text != self._last_note:
            self._last_note = text
            self._on_output("note", text.encode())

    def pass_on(self, output: LiveOutput) -> None:
        seen = self.position
        now = output.position
        if not seen or seen.started_ms != now.started_ms:
            if seen or output.attempt > 1:
                is_anew = output.attempt <= self._attempt
                self._on_output("note", b"it has begun again" if is_anew else b"attempt %d" % output.attempt)
            seen = OutputPosition(now.started_ms, 0, 0)
        self._write("stdout", output.stdout, now.stdout - seen.stdout)
        self._write("stderr", output.stderr, now.stderr - seen.stderr)
        self.position = now
        self._attempt = output.attempt

    def finish(self, result: Result, rank: int) -> None:
        """Passes on what has come since the last look, from the stored attempts."""
        if not result.attempts:
            return
        for number in range(self._attempt or result.attempts, result.attempts + 1):
            own = result.attempt(number)
            members = members_by_rank(own)
            if rank and rank not in members:
                raise InputError(f"{result.id} has no rank {rank}")
            own = members.get(rank, own)
            attempt = record_of(own).attempts[-1]
            seen = self.position if self.position and number == self._attempt else OutputPosition(0, 0, 0)
            if self._attempt and number > self._attempt:
                self.note(f"attempt {number}")
            streams: list[tuple[Stream, bytes, int]] = [
                ("stdout", own.stdout, attempt.stdout.size - seen.stdout if attempt.stdout else 0),
                ("stderr", own.stderr, attempt.stderr.size - seen.stderr if attempt.stderr else 0),
            ]
            for stream, data, unseen in streams:
                most = min(unseen, unseen if self.position or self._last_note else FIRST_TAIL_BYTES)
                self._write(stream, data[-most:] if most > 0 else b"", unseen)

    def _write(self, stream: Stream, data: bytes, unseen: int) -> None:
        """Passes on `data`, which is the end of `unseen` new bytes, with a note if it is not all of them."""
        if unseen > len(data):
            data = data[data.find(b"\n") + 1 :]
            self._on_output("note", f"{unseen - len(data):,} bytes of {stream} are left out".encode())
        if data:
            self._on_output(stream, data)
