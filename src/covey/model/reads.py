"""What a task's processes were seen to read. The store keeps these structs as they are encoded here."""

import enum
import functools
import zlib
from typing import Literal

from msgspec import Struct, msgpack

from covey.model.attempt import Contents, add_content

ABSENT = b""
"""The state of a path at which there is nothing."""
UNSTABLE = b"!"
"""The state of a path that somebody changed while the task ran. No file is ever in it."""


class Aspect(enum.IntEnum):
    """How much of a path a result depends on."""

    PRESENCE = 0  # its kind, its mode, and a link's target
    CONTENT = 1  # also a plain file's bytes
    NAMES = 2  # the names in a folder, with their kinds


class Read(Struct, array_like=True, omit_defaults=True, gc=False):
    """A path that must be in a certain state for a result to hold. No link is on the way to it."""

    path: bytes
    """Relative to the checkout, or else absolute on the host that ran the task."""
    aspect: Aspect
    state: bytes
    own_names: list[bytes] = []
    """The names in a listed folder that the task wrote itself, and that do not count."""


class ReadSet(Struct, array_like=True):
    """Reads and further sets. A set is named by its digest, so results share what they have in common."""

    reads: list[Read]
    """Either all of them are absolute, or none."""
    subsets: list[str] = []
    checkout: bytes = b""
    """Where the checkout was."""

    @property
    def is_absolute(self) -> bool:
        return bool(self.reads) and self.reads[0].path.startswith(b"/")


class Effects(enum.IntEnum):
    """Which of the files that a task leaves must still be as it left them, for its result to be reused."""

    NONE = 0  # a test that nothing waits for
    LASTING = 1  # all but temporary files, and logs that it appends to
    ALL_BUT_LOGS = 2  # later tasks get its {out} or its {work}, or are its children
    ALL = 3  # another task only waits for it, so its effects are what it is for


class Observation(Struct, array_like=True):
    """The order to observe an attempt."""

    checkout: bytes
    is_for_cache: bool
    """If not, it is only to learn which files a shipped task has missed."""
    effects: Effects = Effects.NONE


class LookupInVain(Struct, array_like=True):
    """A path of the coordinator's that a shipped task may have missed."""

    path: bytes
    how: Literal["absent", "absent and opened", "opened", "listed", "status", "original", "other original"]
    """Only a stand-in is "opened", or gives its "status".

    An "original" path was named as on the coordinator, and is absent. An "other original" differs from what was sent.
    """
    own_names: list[bytes] = []
    """Of a listed folder, the names that the task has seen or written."""
    is_written: bool = False
    is_decisive: bool = False
    """Whether the task may have gone another way for it, and would not just have built it again."""


class Observed(Struct, array_like=True):
    """What a slot has seen of an attempt. The attempt itself has the digest of its ReadSet."""

    read_sets: Contents = {}
    """Those that the slot has not sent before."""
    obstacle: str = ""
    """Why the reads are not all that its result depends on."""
    disturbance: str = ""
    """How observing may have changed its verdict, so that it must run again without."""
    is_always_disturbed: bool = False
    is_complete: bool = False
    """Whether its processes were observed at all."""
    in_vain: list[LookupInVain] = []
    """For a shipped task: what it may have missed."""
    written_folders: list[bytes] = []
    """And in which of the coordinator's folders it has written."""
    lost_write: str = ""
    """One file that it has written, in a copy that does not last."""


def add_read_set(contents: Contents, read_set: ReadSet) -> str:
    """Adds the packed set to `contents`, and returns its digest."""
    digest, data = _packed(msgpack.encode(read_set))
    contents[digest] = data
    return digest


@functools.lru_cache(256)
def _packed(encoded: bytes) -> tuple[str, bytes]:
    data = zlib.compress(encoded, 1)
    return add_content({}, data), data


def unpack_read_set(data: bytes) -> ReadSet:
    return _decode(zlib.decompress(data))


_decode = msgpack.Decoder(ReadSet).decode
