"""What the server refuses, with the status that says so."""

from covey.model.errors import InputError


class Refusal(InputError):
    status = 400


class Unknown(Refusal):
    status = 401


class Forbidden(Refusal):
    status = 403


class NotFound(Refusal):
    status = 404


class Conflict(Refusal):
    status = 409


class Lacking(Conflict):
    def __init__(self, digests: list[str]) -> None:
        super().__init__("upload the missing contents, and try again")
        self.digests = digests


class TooLarge(Refusal):
    status = 413


class TooFast(Refusal):
    status = 429
