"""Wishes that reach a run from outside its loop: from threads, listeners and signals."""

import contextlib
import itertools
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec import DecodeError, msgpack

from covey.model.control import ControlReply, ControlRequest, Status, TaskStatus
from covey.model.ids import id_matcher
from covey.model.text import escape_surrogates, signal_name
from covey.scheduler import messages as m
from covey.scheduler.messages import PauseRequested, ProcessSuspended, StopRequested
from covey.scheduler.status import StatusView
from covey.suite.plan import Plan
from covey.system.signals import STOP_SIGNALS

ControlEvent = StopRequested | PauseRequested | ProcessSuspended


class Control:
    """Steers the run that it is given to. Any thread may call it."""

    def __init__(self) -> None:
        self._wishes: deque[ControlEvent] = deque()

    def stop(self, reason: str = "stopped on request", *, at_once: bool = False) -> None:
        """Starts no further task, and ends the running ones: after their grace, unless `at_once`."""
        self._wishes.append(StopRequested(escape_surrogates(reason) or "stopped", at_once))

    def pause(self) -> None:
        """Freezes the tasks and their timeouts."""
        self._wishes.append(PauseRequested(True))

    def unpause(self) -> None:
        self._wishes.append(PauseRequested(False))


def pending_events(control: Control) -> deque[ControlEvent]:
    return control._wishes


def suspend_this_process() -> None:
    """As Ctrl-Z would have done. Returns after `fg`."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTSTP)
    signal.signal(signal.SIGTSTP, handler)


@contextlib.contextmanager
def controlled_by_signals(control: Control, numbers: Iterable[int] = (*STOP_SIGNALS, signal.SIGTSTP)) -> Iterator[None]:
    """Turns signals into wishes. Afterwards the first that stopped the run goes to its earlier handler."""
    received: list[int] = []

    def on_stop(number: int, _frame: object) -> None:
        # `timeout` and batch systems may send TERM twice; only a person's second Ctrl-C means haste.
        hasty = number == signal.SIGQUIT or (number == signal.SIGINT and bool(received))
        control._wishes.append(StopRequested(f"stopped by {signal_name(number)}", hasty, by_signal=True))
        received.append(number)

    def on_suspend(_number: int, _frame: object) -> None:
        control._wishes.append(ProcessSuspended(True))

    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            # A shell starts background jobs with INT ignored, but whoever sends it on purpose means it.
            if signal.getsignal(number) not in (signal.SIG_IGN, None) or number == signal.SIGINT:
                before[number] = signal.signal(number, on_suspend if number == signal.SIGTSTP else on_stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        signal.raise_signal(received[0])


def answer(
    data: bytes,
    run: int,
    plan: Plan,
    view: StatusView,
    since: Mapping[int, float],
    tell: Callable[[m.SchedulerEvent], None],
) -> bytes:
    """`since` has the moment at which each running task started."""

    def refusal(mistake: str) -> bytes:
        return msgpack.encode(ControlReply(Status(run), mistake))

    try:
        question = msgpack.decode(data, type=ControlRequest)
    except DecodeError:
        return refusal(f"run {run} was started by another version of covey; use that one")
    tasks = view.unfinished()
    positions = None
    paused = view.paused
    if question.patterns:
        matches = id_matcher([*question.patterns, *(f"{pattern}/*" for pattern in question.patterns)])
        meant = set(plan.graph.with_members(position for position, id in view.unfinished() if matches(id)))
        if not meant:
            return refusal(f"-k {question.patterns[0]} matches no unfinished task of run {run}; see `covey status`")
        chosen = [task for task in tasks if task[0] in meant]
        tasks = iter(chosen)
        positions = [position for position, _ in chosen]

    now = time.monotonic()
    shown = [
        TaskStatus(id, *view.standing(at, at in since), now - since[at] if at in since else None, view.worker(at))
        for at, id in itertools.islice(tasks, question.most)
    ]
    status = Status(run, paused, shown, view.count if positions is None else len(positions))
    if question.action == "stop":
        tell(m.StopRequested(question.reason, question.at_once, positions))
    elif question.action == "unpause" and positions and paused:
        return refusal(f"all of run {run} is paused; unpause it without -k")
    elif question.action != "status":
        tell(m.PauseRequested(question.action == "pause", positions))
    return msgpack.encode(ControlReply(status))
