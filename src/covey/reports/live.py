"""Shows a run while it goes on: a bar on a terminal, plain lines and a heartbeat in a log."""

import time
from collections import Counter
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
from covey.model.result import Result
from covey.model.text import count, duration, join_truncated, size
from covey.model.verdict import GREEN as GREEN_VERDICTS, Verdict
from covey.reports.detail import WHOLE, detail, headline, indented
from covey.reports.estimate import Estimate
from covey.reports.failures import Failures
from covey.reports.screen import Screen, fitted, is_terminal, wants_colour
from covey.reports.text import DIM, GREEN, PLAIN, RED, YELLOW, Palette, printable

FIRST_HEARTBEAT = 10.0
HEARTBEAT = 30.0
_LONGEST_SHOWN = 5
_BAR = 20


class EventPrinter:
    """What is said about each result. Verbosity -1 is -q, 1 is -v and 2 is -vv."""

    def __init__(self, paint: Palette, verbosity: int) -> None:
        self._paint = paint
        self._verbosity = verbosity
        self._failures = Failures(paint, every_line=verbosity > 0)

    def tell(self, result: Result) -> str | None:
        if self._verbosity > 1:
            lines = detail(result, WHOLE, self._paint, reproduce=result.verdict.red)
            return indented(headline(result, self._paint), lines)
        if result.verdict not in GREEN_VERDICTS and result.verdict not in (Verdict.CANCELLED, Verdict.BLOCKED):
            return self._failures.tell(result)
        return headline(result, self._paint) if self._verbosity > 0 else None


def _about(device: DeviceChanged) -> str:
    state = "held by another" if device.state == "queued" else device.state
    return f"the device {device.name} is {state}" + (device.note and f": {device.note}")


class Live:
    def __init__(self, stream: TextIO, verbosity: int, heartbeat: float = HEARTBEAT) -> None:
        self.has_spoken = False
        """Whether anything came after the first line."""
        self._paint = Palette(wants_colour(stream))
        self._teller = EventPrinter(self._paint, verbosity)
        self._quiet = verbosity < 0
        self._has_footer = is_terminal(stream) and verbosity >= 0
        self._counts = Counter[Verdict]()
        self._running: dict[str, float] = {}
        self._total = self._earlier = self._first_slots = 0
        self._said: set[str] = set()
        self._slots: dict[str, int] = {}
        self._moved = FilesMoved(0, 0)
        self._verbosity = verbosity
        self._estimate = Estimate({}, 1)
        self._paused_at: float | None = None
        self._paused_for = 0.0
        self._started = self._clock()
        self._heartbeat = heartbeat
        self._next_beat = min(heartbeat, FIRST_HEARTBEAT)
        self._screen = Screen(stream, self._footer if self._has_footer else None, self._beat)

    def __call__(self, event: Event) -> None:
        if type(event) is AttemptStarted:
            self._running[event.id] = self._clock()
        elif type(event) is TaskEnded:
            result = event.result
            self._running.pop(result.id, None)
            self._counts[result.verdict] += 1
            self._estimate.ended(result.id, 0 if result.cached else result.seconds)
            if text := self._teller.tell(result):
                self._say(text)
        elif isinstance(event, RunStarted):
            self._counts.update(event.earlier)
            self._earlier = self._counts.total()
            self._estimate = Estimate(event.expected_seconds, event.slots)
            self._total, self._started, self._first_slots = event.tasks, self._clock(), event.slots
            tasks = count(event.tasks, "task")
            work = f"resumed with {event.tasks - self._earlier:,} of {tasks} to go," if self._earlier else tasks
            if not self._quiet:
                self._screen.say(f"Run {event.run}: {work} in {count(event.slots, 'slot')}")
        elif isinstance(event, TasksAdded):
            self._total += event.count
            self._running.pop(event.parent, None)
        elif isinstance(event, RunStopping) and self._running and not self._quiet:
            haste = "; Ctrl-C again kills them at once" if "SIGINT" in event.reason else ""
            self._say(self._paint(f"Ending {count(len(self._running), 'running task')}{haste}", YELLOW))
        elif isinstance(event, RunPaused):
            self._paused_at = time.monotonic()
            if not self._quiet:
                self._say(self._paint("Paused", YELLOW))
            self._screen.settle()
        elif isinstance(event, RunUnpaused) and self._paused_at:
            self._paused_for += time.monotonic() - self._paused_at
            self._paused_at = None
        elif isinstance(event, DeviceChanged) and not self._quiet:
            if (event.note or self._verbosity > 0) and _about(event) not in self._said:
                self._said.add(_about(event))
                self._say(self._paint(printable(_about(event)), YELLOW))
        elif isinstance(event, FilesMoved):
            self._moved = event
        elif isinstance(event, WorkerJoined | WorkerLeft | TasksWaiting):
            self._on_worker_news(event)

    def _on_worker_news(self, event: WorkerJoined | WorkerLeft | TasksWaiting) -> None:
        if isinstance(event, WorkerJoined):
            self._slots[event.name] = event.slots
            is_late = sum(self._slots.values()) > self._first_slots
            if (is_late or event.lacks or self._verbosity > 0) and not self._quiet:
                lacks = f", but lacks {join_truncated(event.lacks)}" if event.lacks else ""
                self._screen.say(printable(f"{event.name} joins with {count(event.slots, 'slot')}{lacks}"))
        elif isinstance(event, WorkerLeft):
            self._slots.pop(event.name, None)
            self._first_slots = 0
            if not self._quiet:
                self._say(self._paint(printable(f"{event.name} {event.reason}"), YELLOW))
        else:
            text = f"{event.id} waits up to {duration(event.seconds)} (--wait): {event.reason}"
            self._say(self._paint(printable(text), YELLOW))
        self._estimate.slots = max(1, sum(self._slots.values()))

    def close(self) -> None:
        self._screen.close()

    def _say(self, text: str) -> None:
        self.has_spoken = True
        self._screen.say(text)

    def _clock(self) -> float:
        return (self._paused_at or time.monotonic()) - self._paused_for

    # The rest runs in the screen's thread, and so works on copies.

    def _progress(self, paint: Palette) -> str:
        counts = dict(self._counts)
        done = sum(counts.values())
        now = self._clock()
        running = {id: now - started for id, started in dict(self._running).items()}
        left = self._estimate.seconds_left(
            self._total - done, running, (done - self._earlier) / max(now - self._started, 0.1)
        )
        rest = f", about {duration(round(left))} left" if left and left >= 1 else ""
        return "  ".join(
            filter(None, (f"{done:,}/{self._total:,}", paint.counts(counts), self._since(self._started) + rest))
        )

    def _files(self) -> str:
        moved = self._moved
        return f"files: {size(moved.done)} of {size(moved.done + moved.due)}"

    def _files_bar(self, columns: int) -> list[str]:
        if not (moved := self._moved).due:
            return []
        filled = _BAR * moved.done // (moved.done + moved.due)
        return [fitted(f"[{'=' * filled:-<{_BAR}}] {self._files()}", columns)]

    def _since(self, moment: float) -> str:
        return duration(max(1, round(self._clock() - moment)))

    def _longest(self, most: int) -> list[tuple[str, float]]:
        return sorted(dict(self._running).items(), key=lambda item: item[1])[:most]

    def _footer(self, columns: int, rows: int) -> list[str]:
        if not self._total or self._paused_at:
            return [] if self._total else self._files_bar(columns)
        counts = dict(self._counts)
        paint = self._paint
        filled = _BAR * sum(counts.values()) // self._total
        bar = "#" * filled
        plain = self._progress(PLAIN)
        if _BAR + 3 + len(plain) < columns - 1:
            colour = RED if any(verdict.red for verdict in counts) else GREEN
            lines = [f"[{paint(bar, colour)}{paint('-' * (_BAR - filled), DIM)}] {self._progress(paint)}"]
        else:
            lines = [fitted(plain, columns)]
        lines += self._files_bar(columns)
        for id, started in self._longest(min(_LONGEST_SHOWN, max(0, rows - 4))):
            if self._clock() - started >= 0.5:
                lines.append(paint(fitted(f"  {self._since(started):>6}  {printable(id)}", columns), DIM))
        return lines

    def _beat(self) -> str | None:
        is_idle = not (self._total or self._moved.due)
        if self._has_footer or self._quiet or is_idle or self._clock() - self._started < self._next_beat:
            return None
        self._next_beat = self._clock() - self._started + self._heartbeat
        if not self._total:
            return f"... {self._files()}"
        longest = ", ".join(f"{printable(id)} ({self._since(started)})" for id, started in self._longest(3))
        files = f"  {self._files()}" if self._moved.due else ""
        return f"... {self._progress(self._paint)}{files}" + (longest and f"  running: {longest}")
