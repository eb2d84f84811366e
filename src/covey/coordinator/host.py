"""What a run needs of the server that it shares workers through."""

from typing import Protocol

from covey.dispatch.claims import Claim


class Host(Protocol):
    most_cpus: int | None
    """On each worker."""

    def standing_questions(self) -> list[bytes]:
        """The pauses and stops that were asked for before this stretch of the run. Later ones come by the mailbox."""

    def claim(self, claim: Claim) -> None: ...

    def on_stored(self, results: int) -> None:
        """So many further results are on the disk. The store's thread calls it."""
