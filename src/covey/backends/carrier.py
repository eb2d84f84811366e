"""What a cluster backend needs of Dask or MPI: who is there, and a line of bytes to an agent on each."""

from typing import Protocol

from msgspec import Struct


class Members(Struct):
    """The addresses of all workers, whenever they change."""

    addresses: list[str]


class Data(Struct):
    line: int
    data: bytes


class Closed(Struct):
    """The agent has ended, or could not be started."""

    line: int
    reason: str


Signal = Members | Data | Closed


class Carrier(Protocol):
    """Any thread may call it, but only one `receive`."""

    def open(self, line: int, address: str) -> None:
        """Starts an agent there."""

    def send(self, line: int, data: bytes) -> None: ...

    def hang_up(self, line: int) -> None:
        """Without waiting. Nothing more is said about the line."""

    def receive(self, seconds: float) -> list[Signal]:
        """The first signal is Members. Raises RunError once the cluster is lost."""

    def close(self) -> None: ...
