"""What a look at one host has found."""

from msgspec import Struct

UNKNOWN_SPACE = -1
_LEAST_SPACE = 1 << 20


class Inspection(Struct):
    name: str
    problem: str = ""
    """Why a run would leave it out, going on from its name. If it never answered, the other fields are empty."""
    covey: str = ""
    python: str = ""
    platform: str = ""
    slots: int = 0
    memory: int = 0
    gpus: int = 0
    scratch_free: int = 0
    """In bytes, or -1 if the filesystem does not say."""
    sees_suite: bool = True
    labels: dict[str, list[str]] = {}
    tools: dict[str, str | None] = {}
    """The first line of each one's --version, or None if it is missing."""
    checks: dict[str, str] = {}
    """Why each failed; empty if it passed."""

    @property
    def is_full(self) -> bool:
        """Whether its scratch folder has no room to speak of."""
        return bool(self.covey) and 0 <= self.scratch_free < _LEAST_SPACE

    @property
    def ok(self) -> bool:
        return not self.problem and not self.is_full and None not in self.tools.values()
