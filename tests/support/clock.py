"""Fake time, in which a wait of any length takes none. The code under test needs no parameter for it."""

import asyncio
import contextlib
import selectors
import time

_MAX_WAIT = 3600


class FakeClock:
    """A clock behind `time.monotonic`, `time.time` and `time.sleep`, with an event loop that runs by it.

    The loop runs only inside `run`, `call` and `advance`. When nothing is ready, it jumps to its next timer.
    """

    def __init__(self, monkeypatch):
        self.now = 1000.0
        epoch = time.time() - self.now
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(time, "time", lambda: epoch + self.now)
        monkeypatch.setattr(time, "sleep", self.skip)
        self.loop = _ThreadlessLoop(_JumpingSelector(self))

    def skip(self, seconds):
        """Moves the clock on while nothing runs."""
        self.now += seconds

    def advance(self, seconds=0.1):
        """Runs the loop for so long. The default is enough for all that is under way to settle."""
        self.loop.run_until_complete(asyncio.sleep(seconds))

    def run(self, awaitable):
        """Runs the loop until there is a result. What would wait for ever raises TimeoutError."""
        return self.loop.run_until_complete(asyncio.wait_for(awaitable, _MAX_WAIT))

    def start(self, coroutine):
        """Starts a task, lets it settle, and returns it."""
        task = self.loop.create_task(coroutine)
        self.advance()
        return task

    def call(self, function, *arguments):
        """Calls a plain function that needs a running loop, lets its tasks settle, and returns its result."""

        async def inside_the_loop():
            return function(*arguments)

        return self.start(inside_the_loop()).result()


@contextlib.contextmanager
def fake_clock(monkeypatch):
    """Yields a FakeClock. The test fails if it leaves a task that cancelling does not end."""
    with monkeypatch.context() as patches:
        clock = FakeClock(patches)
        with contextlib.closing(clock.loop):
            yield clock
            if tasks := asyncio.all_tasks(clock.loop):
                for task in tasks:
                    task.cancel()
                clock.run(asyncio.wait(tasks))


class _JumpingSelector(selectors.DefaultSelector):
    """A selector that moves the clock on where it would wait."""

    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def select(self, timeout=None):
        events = super().select(0)
        if not events:
            self._clock.skip(timeout)
        return events


class _ThreadlessLoop(asyncio.SelectorEventLoop):
    """A loop that does a thread's work at once, since the clock would jump while a real thread worked."""

    def run_in_executor(self, _executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future
