"""Starts the keeper, which forks the slots. This imports little, so that it can be called first of all."""

import contextlib

from covey.runner.forks import Helper

SLOT_REQUEST = b"+"
"""Goes to the keeper with a socket, which becomes the new slot's line to the coordinator."""
SLOT_REQUEST_WITH_RECEIPT = b"?"
"""The same, but the keeper sends the byte back once it has the socket."""

_KEEPER = "covey.runner.keeper"
_preforked: list[Helper] = []


def prefork() -> None:
    """Starts the next run's keeper while there is only one thread. It loads its code while the caller loads its own."""
    with contextlib.suppress(OSError):  # `start_keeper` tries again, where an error can be reported
        _preforked.append(Helper(_KEEPER, may_fork=True))


def discard_prefork() -> None:
    """For a run that never began. The keeper has no slot yet."""
    while _preforked:
        _preforked.pop().close()


def start_keeper() -> Helper:
    return _preforked.pop() if _preforked else Helper(_KEEPER, may_fork=False)
