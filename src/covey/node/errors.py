"""What a Node raises."""

from covey.model.errors import CoveyError
from covey.model.text import join_truncated


class NodeTimeout(CoveyError, TimeoutError):
    """Some ranks have not joined, reached a barrier or replied in time. `replies` has those that came."""

    def __init__(self, what: str, missing: list[int], seconds: float, replies: dict[int, bytes] | None = None) -> None:
        noun = "ranks" if len(missing) > 1 else "rank"
        super().__init__(f"{noun} {join_truncated([*map(str, missing)])} did not {what} within {seconds:g} s")
        self.missing = missing
        self.replies = replies or {}


class HandlerError(CoveyError):
    """Another member's handler has raised. The message ends with its traceback."""

    def __init__(self, topic: str, rank: int, text: str, replies: dict[int, bytes]) -> None:
        super().__init__(f"the handler of {topic!r} on rank {rank} raised {text}")
        self.rank = rank
        self.replies = replies
