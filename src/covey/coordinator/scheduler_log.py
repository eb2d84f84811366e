"""Keeps the scheduler's latest events and instructions, and prints all of them if COVEY_DEBUG is set."""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator

from msgspec import Struct

from covey.model.attempt import Attempt
from covey.model.result import TaskRecord
from covey.model.task import ChildTask, Task
from covey.model.worker import Worker
from covey.scheduler import messages as m
from covey.scheduler.scheduler import Scheduler

_KEPT = 3000
_SHOWN_FIELDS: dict[type, tuple[str, ...]] = {  # a task's command and variables may hold secrets
    Attempt: ("number", "verdict", "reason", "slot", "lost"),
    ChildTask: ("task",),
    Task: ("id",),
    TaskRecord: ("id", "verdict", "reason"),
    Worker: ("name", "capacity", "first_slot"),
}


class SchedulerLog:
    """A log that stands between a coordinator and its scheduler. It formats nothing until that is asked for."""

    def __init__(self) -> None:
        self._items: deque[object] = deque(maxlen=_KEPT)  # a time, then an event, then its instructions
        self._is_debugging = bool(os.environ.get("COVEY_DEBUG"))

    def handle(self, scheduler: Scheduler, event: m.SchedulerEvent) -> list[m.Instruction]:
        """Passes an event to the scheduler, and returns its instructions."""
        instructions = []
        try:
            instructions = scheduler.handle(event)
        finally:
            if instructions or type(event) is not m.TimePassed:  # idle ticks would push all else out
                items = (time.time(), event, *instructions)
                self._items += items
                if self._is_debugging:
                    with contextlib.suppress(OSError):
                        sys.stderr.write("".join(f"covey: scheduler: {line}" for line in _lines(items)))
                        sys.stderr.flush()
        return instructions

    def save(self, path: str) -> bool:
        """Writes what it has kept, and says whether that worked."""
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w", encoding="utf-8") as file:
                file.writelines(_lines(self._items))
        except OSError:
            return False
        return True


def _lines(items: Iterable[object]) -> Iterator[str]:
    stamp = ""
    for item in items:
        if isinstance(item, float):
            stamp = f"{time.strftime('%H:%M:%S', time.localtime(item))}.{int(item % 1 * 1000):03}"
        else:
            yield f"{stamp or '  ->':<12} {_describe(item)}\n"
            stamp = ""


def _describe(value: object) -> str:
    if isinstance(value, Struct):
        names = _SHOWN_FIELDS.get(type(value), value.__struct_fields__)
        return f"{type(value).__name__}({', '.join(f'{name}={_describe(getattr(value, name))}' for name in names)})"
    if isinstance(value, list | dict):
        items = [_describe(item) for item in list(value)[:8]]
        return f"[{', '.join(items)}{', ...' if len(value) > len(items) else ''}]"
    return repr(str(value) if isinstance(value, str) else value)
