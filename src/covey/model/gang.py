"""The declaration of a gang: a task whose ranked members start together."""

from msgspec import Struct

GANG_PREFIX = "gang."
EVERY_WORKER = 0
"""The size that stands for `size = "all"`."""
SOLE_ROLE = "member"
"""The role of each member of a gang that declares no roles."""
MAX_MEMBERS = 10_000

GANG_NUMBER_FIELDS = (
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
GANG_FIELDS = (*GANG_NUMBER_FIELDS, "role", "host", "address", "interface", "restarts", "id")
"""The names of {gang.FIELD}. There is also {gang.sizes.ROLE} for each role."""


class GangShape(Struct, frozen=True, array_like=True):
    """How a gang's members must be placed, beyond the resources that each needs."""

    size: int
    spread: bool = False
    oversubscribe: bool = False


class Gang(Struct, omit_defaults=True):
    """The `gang` field of a task."""

    roles: dict[str, int]
    shape: GangShape
    helpers: list[str] = []
    port: int = 0
    restarts: int | None = None
    recovers_members: bool = False
    fallback_env: dict[bytes, bytes] = {}
    """Variables that are set unless the worker or the task has them."""
    shares_gpus: bool = False
    """Whether each member sees the GPUs of all members on its worker."""

    def ranks(self, size: int) -> list[tuple[str, int]]:
        """Returns each member's role, and its rank within that role."""
        return [(role, index) for role, count in self.roles.items() for index in range(count or size)]


class NetworkInterface(Struct, frozen=True, array_like=True):
    """One IPv4 address of a host."""

    name: str
    address: str
    network: str


def has_gang_placeholder(path: bytes) -> bool:
    """Says whether a path still has the mark of a {gang.FIELD}, which each member fills for itself."""
    return b"\0" + GANG_PREFIX.encode() in path


def member_name(rank: int, role: str) -> str:
    return f"rank {rank}" + ("" if role == SOLE_ROLE else f" ({role})")
