"""The errors with which the server refuses a request, each with its HTTP status, and the server's log."""

import sys

from covey.model.errors import InputError

INTERNAL_ERROR = "the server has met a fault of its own; its log has the details"


class RequestError(InputError):
    """A request that the server refuses."""

    status = 400


class Forbidden(RequestError):
    """A request for which the user lacks the right."""

    status = 403


class NotFound(RequestError):
    """A request for something that does not exist, or that the user may not see."""

    status = 404


class Conflict(RequestError):
    """A request that does not fit the present state of what it names."""

    status = 409


class NotUploaded(Conflict):
    """A request that names contents which have not been uploaded."""

    def __init__(self, digests: list[str]) -> None:
        super().__init__("upload the missing contents, and try again")
        self.digests = digests


class TooLarge(RequestError):
    """A request, upload or run that is beyond one of the server's limits."""

    status = 413


def log(message: object) -> None:
    print(f"covey: {message}", file=sys.stderr, flush=True)
