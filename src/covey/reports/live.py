"""Shows a run while it goes on: a bar on a terminal, plain lines and a heartbeat in a log."""

import contextlib
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TextIO

from covey.model.events import (
    AttemptStarted,
    DeviceChanged,
    Event,
    FilesMoved,
    RunPaused,
    RunStarted,
    RunStopping,
    RunUnpaused,
    TaskEnded,
    TasksAdded,
    TasksWaiting,
    WorkerJoined,
    WorkerLeft,
)
from covey.model.ids import readable_id
from covey.model.result import Result, stands_for_children
from covey.model.text import count, duration, join_truncated, size
from covey.model.verdict import GREEN as GREEN_VERDICTS, NOT_RUN, Verdict
from covey.reports.detail import WHOLE, FailureFormatter, detail, headline, indented
from covey.reports.table import width
from covey.reports.text import DIM, GREEN, PLAIN, RED, YELLOW, Palette, is_terminal, printable, wants_colour
from covey.system.limits import start_thread

_FIRST_HEARTBEAT = 10.0
_HEARTBEAT_INTERVAL = 30.0
_REDRAW_INTERVAL = 0.1
_MAX_QUEUED_LINES = 100_000
_MAX_RUNNING_SHOWN = 5
_BAR_WIDTH = 20
_MAX_CAUSES = 5


class ResultFormatter:
    """Chooses how much is printed of each result. Verbosity -1 is -q, 1 is -v and 2 is -vv."""

    def __init__(self, paint: Palette, verbosity: int) -> None:
        self._paint = paint
        self._verbosity = verbosity
        self._failures = FailureFormatter(paint, lists_all=verbosity > 0)

    def format(self, result: Result) -> str | None:
        """Returns the text to print for a result, if any."""
        if stands_for_children(result) and (result.verdict.red or self._verbosity < 1):
            return None
        if self._verbosity > 1:
            lines = detail(result, WHOLE, self._paint, reproduce=result.verdict.red)
            return indented(headline(result, self._paint), lines)
        if result.verdict not in GREEN_VERDICTS and result.verdict not in NOT_RUN:
            return self._failures.format(result)
        return headline(result, self._paint) if self._verbosity > 0 else None


class ProgressDisplay:
    """A listener for a run's events that prints its progress."""

    def __init__(self, stream: TextIO, verbosity: int, heartbeat: float = _HEARTBEAT_INTERVAL) -> None:
        self.has_printed = False
        """Whether anything was printed after the first line."""
        self._paint = Palette(wants_colour(stream))
        self._formatter = ResultFormatter(self._paint, verbosity)
        self._verbosity = verbosity
        self._quiet = verbosity < 0
        self._has_footer = is_terminal(stream) and not self._quiet
        self._counts = Counter[Verdict]()
        self._running: dict[str, float] = {}  # when each running task started
        self._total = 0
        self._ended_before_resume = 0
        self._slots_at_start = 0
        self._slots_by_worker: dict[str, int] = {}
        self._device_messages: set[str] = set()
        self._moved = FilesMoved(0, 0)
        self._estimate = TimeEstimate({}, 1)
        self._paused_at: float | None = None
        self._paused_for = 0.0
        self._started = self._clock()
        self._heartbeat_interval = heartbeat
        self._next_heartbeat = min(heartbeat, _FIRST_HEARTBEAT)
        self._screen = _ScreenWriter(stream, self._footer if self._has_footer else None, self._heartbeat)

    def __call__(self, event: Event) -> None:
        if type(event) is AttemptStarted:
            self._running[event.id] = self._clock()
        elif type(event) is TaskEnded:
            result = event.result
            self._running.pop(result.id, None)
            if stands_for_children(result):
                self._total -= 1
            else:
                self._counts[result.verdict] += 1
            self._estimate.ended(result.id, 0 if result.cached else result.seconds)
            if text := self._formatter.format(result):
                self._print(text)
        elif isinstance(event, RunStarted):
            self._on_run_started(event)
        elif isinstance(event, TasksAdded):
            self._total += event.count
            self._running.pop(event.parent, None)
        elif isinstance(event, RunStopping) and self._running:
            hint = "; Ctrl-C again kills them at once" if "SIGINT" in event.reason else ""
            self._warn(f"Ending {count(len(self._running), 'running task')}{hint}")
        elif isinstance(event, RunPaused):
            self._paused_at = time.monotonic()
            self._warn("Paused")
            self._screen.flush()
        elif isinstance(event, RunUnpaused) and self._paused_at:
            self._paused_for += time.monotonic() - self._paused_at
            self._paused_at = None
        elif isinstance(event, DeviceChanged):
            self._on_device_changed(event)
        elif isinstance(event, FilesMoved):
            self._moved = event
        elif isinstance(event, WorkerJoined | WorkerLeft | TasksWaiting):
            self._on_worker_event(event)

    def _on_run_started(self, event: RunStarted) -> None:
        self._counts.update(event.earlier)
        ended = self._ended_before_resume = self._counts.total()
        self._estimate = TimeEstimate(event.expected_seconds, event.slots)
        self._started = self._clock()
        self._total = event.tasks
        self._slots_at_start = event.slots
        tasks = count(event.tasks, "task")
        if event.has_tests and not ended:
            tasks += " and its tests" if event.tasks == 1 else " and their tests"
        work = f"resumed with {event.tasks - ended:,} of {tasks} to go," if ended else tasks
        if not self._quiet:
            room = f" in {count(event.slots, 'slot')}" if event.slots else ""
            self._screen.print(f"Run {event.run}: {work}{room}".rstrip(","))
            causes = Counter(event.again)
            for why, number in causes.most_common(_MAX_CAUSES):
                self._screen.print(f"  {count(number, 'result')} dropped, to run again: {printable(why)}")
            if rest := sum(number for _, number in causes.most_common()[_MAX_CAUSES:]):
                self._screen.print(f"  {rest:,} more for other changes")

    def _on_device_changed(self, event: DeviceChanged) -> None:
        state = "held by another" if event.state == "queued" else event.state
        message = f"the device {event.name} is {state}" + (f": {event.note}" if event.note else "")
        if (event.note or self._verbosity > 0) and message not in self._device_messages:
            self._device_messages.add(message)
            self._warn(message)

    def _on_worker_event(self, event: WorkerJoined | WorkerLeft | TasksWaiting) -> None:
        if isinstance(event, WorkerJoined):
            self._slots_by_worker[event.name] = event.slots
            is_late = sum(self._slots_by_worker.values()) > self._slots_at_start
            if (is_late or event.lacks or self._verbosity > 0) and not self._quiet:
                lacks = f", but lacks {join_truncated(event.lacks)}" if event.lacks else ""
                self._screen.print(printable(f"{event.name} joins with {count(event.slots, 'slot')}{lacks}"))
        elif isinstance(event, WorkerLeft):
            self._slots_by_worker.pop(event.name, None)
            self._slots_at_start = 0
            self._warn(f"{event.name} {event.reason}")
        else:
            limit = f" up to {duration(event.seconds)} (--wait)" if event.seconds else ""
            text = f"{event.id} waits{limit}: {event.reason}"
            self._print(self._paint(printable(text), YELLOW))
        self._estimate.slots = max(1, sum(self._slots_by_worker.values()))

    def close(self) -> None:
        self._screen.close()

    def _print(self, text: str) -> None:
        self.has_printed = True
        self._screen.print(text)

    def _warn(self, text: str) -> None:
        if not self._quiet:
            self._print(self._paint(printable(text), YELLOW))

    def _clock(self) -> float:
        """Returns a monotonic time that stands still during a pause."""
        return (self._paused_at or time.monotonic()) - self._paused_for

    # The rest runs in the screen's thread, and so works on copies.

    def _progress(self, paint: Palette) -> str:
        counts = dict(self._counts)
        done = sum(counts.values())
        now = self._clock()
        running = {id: now - started for id, started in dict(self._running).items()}
        rate = (done - self._ended_before_resume) / max(now - self._started, 0.1)
        left = self._estimate.seconds_left(self._total - done, running, rate)
        rest = f", about {duration(round(left))} left" if left and left >= 1 else ""
        parts = (f"{done:,}/{self._total:,}", paint.counts(counts), self._since(self._started) + rest)
        return "  ".join(filter(None, parts))

    def _files(self) -> str:
        moved = self._moved
        return f"files: {size(moved.done)} of {size(moved.done + moved.due)}"

    def _files_bar(self, columns: int) -> list[str]:
        moved = self._moved
        if not moved.due:
            return []
        filled = _BAR_WIDTH * moved.done // (moved.done + moved.due)
        return [_fitted(f"[{'=' * filled:-<{_BAR_WIDTH}}] {self._files()}", columns)]

    def _since(self, moment: float) -> str:
        return duration(max(1, round(self._clock() - moment)))

    def _longest_running(self, limit: int) -> list[tuple[str, float]]:
        return sorted(dict(self._running).items(), key=lambda item: item[1])[:limit]

    def _footer(self, columns: int, rows: int) -> list[str]:
        """Returns the lines that stay at the bottom of a terminal of this size."""
        if not self._total or self._paused_at:
            return [] if self._total else self._files_bar(columns)
        counts = dict(self._counts)
        paint = self._paint
        filled = _BAR_WIDTH * sum(counts.values()) // self._total
        bar = "#" * filled
        plain = self._progress(PLAIN)
        if _BAR_WIDTH + 3 + len(plain) < columns - 1:
            colour = RED if any(verdict.red for verdict in counts) else GREEN
            lines = [f"[{paint(bar, colour)}{paint('-' * (_BAR_WIDTH - filled), DIM)}] {self._progress(paint)}"]
        else:
            lines = [_fitted(plain, columns)]
        lines += self._files_bar(columns)
        for id, started in self._longest_running(min(_MAX_RUNNING_SHOWN, max(0, rows - 4))):
            if self._clock() - started >= 0.5:
                lines.append(paint(_fitted(f"  {self._since(started):>6}  {printable(readable_id(id))}", columns), DIM))
        return lines

    def _heartbeat(self) -> str | None:
        """Returns a line on the progress for a log, if one is due."""
        is_idle = not (self._total or self._moved.due)
        if self._has_footer or self._quiet or is_idle or self._clock() - self._started < self._next_heartbeat:
            return None
        self._next_heartbeat = self._clock() - self._started + self._heartbeat_interval
        if not self._total:
            return f"... {self._files()}"
        longest = ", ".join(
            f"{printable(readable_id(id))} ({self._since(started)})" for id, started in self._longest_running(3)
        )
        files = f"  {self._files()}" if self._moved.due else ""
        return f"... {self._progress(self._paint)}{files}" + (f"  running: {longest}" if longest else "")


class TimeEstimate:
    """An estimate of how much longer a run will take.

    Tasks that history knows count with their earlier time, and the others with the mean of such tasks so far.
    """

    def __init__(self, expected: Mapping[str, float], slots: int) -> None:
        self._pending = dict(expected)
        self.slots = max(1, slots)
        self._others = 0
        self._seconds_of_others = 0.0

    def ended(self, id: str, seconds: float) -> None:
        if self._pending.pop(id, None) is None:
            self._others += 1
            self._seconds_of_others += seconds

    def seconds_left(self, unfinished: int, running: Mapping[str, float], rate: float) -> float | None:
        """Returns the estimate, given each running task's seconds so far and the tasks ended per second."""
        pending = dict(self._pending)
        if not pending:
            return unfinished / rate if rate and self._others >= 10 else None
        left = [max(0.0, seconds - running.get(id, 0.0)) for id, seconds in pending.items()]
        mean = self._seconds_of_others / self._others if self._others else 0.0
        return max(*left, (sum(left) + mean * max(0, unfinished - len(left))) / self.slots)


class _ScreenWriter:
    """Writes lines from a thread of its own, so that a slow or stopped terminal holds up no task.

    On a terminal a footer stays below the lines. Elsewhere `heartbeat` may add a line now and then.
    """

    def __init__(
        self, stream: TextIO, footer: Callable[[int, int], list[str]] | None, heartbeat: Callable[[], str | None]
    ) -> None:
        self._stream = stream
        self._footer = footer
        self._heartbeat = heartbeat
        self._queue: queue.Queue[str | threading.Event | None] = queue.Queue(_MAX_QUEUED_LINES)
        self._footer_lines = 0
        self._thread = start_thread(self._write_until_closed, name="covey-screen")

    def print(self, text: str) -> None:
        self._queue.put(text + "\n")

    def flush(self) -> None:
        """Waits a moment for all to be written, and takes the footer away."""
        written = threading.Event()
        self._queue.put(written)
        written.wait(0.5)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _write_until_closed(self) -> None:
        while True:
            items: list[str | threading.Event | None] = []
            with contextlib.suppress(queue.Empty):
                items.append(self._queue.get(timeout=_REDRAW_INTERVAL))
                while len(items) < 5000:
                    items.append(self._queue.get_nowait())
            texts = [item for item in items if isinstance(item, str)]
            heartbeat = self._heartbeat()
            self._write("".join(texts) + (f"{heartbeat}\n" if heartbeat else ""), with_footer=len(texts) == len(items))
            for item in items:
                if item is None:
                    return
                if isinstance(item, threading.Event):
                    item.set()
            if len(texts) > 1:
                time.sleep(0.01)  # lets lines gather, since each write costs a redraw

    def _write(self, text: str, with_footer: bool) -> None:
        # A reader that has left, as `head` does, is no reason to lose the run.
        with contextlib.suppress(OSError):
            footer = self._current_footer() if with_footer else []
            up = f"\x1b[{self._footer_lines - 1}A" if self._footer_lines > 1 else ""
            erase = f"\r{up}\x1b[J" if self._footer_lines else ""
            self._footer_lines = len(footer)
            if erase or text or footer:
                self._stream.write(erase + text + "\n".join(footer))
                self._stream.flush()

    def _current_footer(self) -> list[str]:
        if not self._footer:
            return []
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(self._stream.fileno()) != os.getpgrp():
                return []  # in the background, it would draw over the prompt
        columns, rows = os.get_terminal_size(self._stream.fileno())
        return self._footer(columns or 80, rows or 24)


def _fitted(text: str, columns: int) -> str:
    """Cuts a line so that it cannot wrap, which would leave lines of an old footer behind."""
    for end, char in enumerate(text):
        columns -= width(char)
        if columns < 1:
            return text[:end]
    return text
