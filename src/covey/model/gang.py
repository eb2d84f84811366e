"""A task whose ranked members start together."""

from msgspec import Struct

GANG = "gang."
EVERY_WORKER = 0
SOLE_ROLE = "member"
MOST_MEMBERS = 10_000

NUMBERS = (
    "rank",
    "size",
    "role_rank",
    "role_size",
    "local_rank",
    "local_size",
    "host_rank",
    "hosts",
    "port",
    "restart",
)
FIELDS = (*NUMBERS, "role", "host", "address", "interface", "restarts", "id")
"""Of {gang.FIELD}; {gang.sizes.ROLE} is one more for each role."""


class Shape(Struct, frozen=True, array_like=True):
    """What a gang asks of the workers, beyond each member's demand."""

    size: int
    spread: bool = False
    oversubscribe: bool = False


class Gang(Struct, omit_defaults=True):
    roles: dict[str, int]
    shape: Shape
    helpers: list[str] = []
    port: int = 0
    restarts: int | None = None
    recovers_members: bool = False
    fallback_env: dict[bytes, bytes] = {}
    """Unless the worker or the task has them."""
    shares_gpus: bool = False
    """Each member sees the GPUs of all members on its worker."""

    def ranks(self, size: int) -> list[tuple[str, int]]:
        """Each member's role, and its rank within that."""
        return [(role, index) for role, count in self.roles.items() for index in range(count or size)]


class Interface(Struct, frozen=True, array_like=True):
    name: str
    address: str
    network: str


def member_name(rank: int, role: str) -> str:
    return f"rank {rank}" + ("" if role == SOLE_ROLE else f" ({role})")
