"""Makes Python look for garbage less often while a cluster's run goes on."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000
"""With a large fleet's tasks alive, Python's usual 700 would spend half of the time finding no garbage."""

_lock = threading.Lock()
_usual_thresholds: list[tuple[int, int, int]] = []
"""The program's own setting, once for each run that goes on."""


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """The setting is the whole process's, so the last of several overlapping runs puts it back."""
    with _lock:
        _usual_thresholds.append(_usual_thresholds[0] if _usual_thresholds else gc.get_threshold())
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        with _lock:
            usual = _usual_thresholds.pop()
            if not _usual_thresholds:
                gc.set_threshold(*usual)
