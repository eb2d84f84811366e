"""What this host offers a run."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING

from msgspec import Struct

from covey import __version__
from covey.model.errors import InputError
from covey.model.ids import unicode
from covey.model.task import Demand
from covey.model.worker import parse_labels
from covey.runner.slots import check_room
from covey.runner.system import system

if TYPE_CHECKING:
    from covey.runner.gpus import Gpus

_ARCHITECTURES = {"arm64": ["aarch64"], "aarch64": ["arm64"], "x86_64": ["amd64"], "amd64": ["x86_64"]}


class Offer(Struct):
    """How a worker was told to work. What is None, it finds out."""

    slots: int | None = None
    memory: int | None = None
    gpus: int | list[str] | None = None
    scratch: bytes | None = None
    folder: bytes | None = None
    name: str = ""
    labels: dict[str, list[str]] = {}
    share: tuple[int, int] = (0, 1)
    """It is the Ith of N workers that divide this host."""
    core_sharers: int = 1

    def with_defaults(self, run: Offer) -> Offer:
        """A run may ask for fewer slots than the worker has, but not for more."""
        return Offer(
            min(filter(None, (self.slots, run.slots)), default=None),
            run.memory if self.memory is None else self.memory,
            run.gpus if self.gpus is None else self.gpus,
            self.scratch or run.scratch,
            self.folder or run.folder,
            self.name,
            self.labels,
            self.share,
            self.core_sharers,
        )


class Facts(Struct):
    covey: str
    python: str
    platform: str
    capacity: Demand
    scratch_free: int


def host_name() -> str:
    return unicode(os.uname().nodename)


def labels_of(offer: Offer) -> dict[str, list[str]]:
    machine, host = os.uname().machine, host_name()
    return {
        "os": ["macos", "darwin"] if sys.platform == "darwin" else [sys.platform],
        "arch": [machine, *_ARCHITECTURES.get(machine, ())],
        "host": [*dict.fromkeys((host, host.partition(".")[0]))],
        **parse_labels(os.environ.get("COVEY_LABELS", "").split(), "COVEY_LABELS"),
        **offer.labels,
    }


def gpus_of(offer: Offer, are_wanted: bool) -> Gpus | None:
    if offer.gpus is None and not are_wanted:
        return None
    from covey.runner.gpus import Gpus

    gpus, (index, sharers) = Gpus(offer.gpus), offer.share
    gpus.entries = gpus.entries[index::sharers]
    return gpus


def slots_of(offer: Offer) -> int:
    return offer.slots or max(1, system.usable_cpus() // offer.core_sharers)


def memory_of(offer: Offer) -> int:
    return system.usable_memory() // offer.share[1] if offer.memory is None else offer.memory


def scratch_of(offer: Offer) -> str:
    # The real path, because that is what `pwd` prints and what must read {scratch} in the output.
    if offer.scratch is None:
        usual = os.environ.get("TMPDIR", "")
        return os.path.realpath(usual if os.path.isdir(usual) else "/tmp")
    folder = os.fsdecode(offer.scratch)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise InputError(f"--scratch {folder}: cannot make the folder: {error.strerror}") from None
    return os.path.realpath(folder)


def check_offer(offer: Offer) -> None:
    """Raises now what the agent would raise later."""
    check_room(slots_of(offer))
    gpus_of(offer, False)
    scratch_of(offer)
    labels_of(offer)


def facts_of(capacity: Demand, scratch: str) -> Facts:
    kernel, space = os.uname(), os.statvfs(scratch)
    libc = os.confstr("CS_GNU_LIBC_VERSION") if "CS_GNU_LIBC_VERSION" in os.confstr_names else kernel.release
    platform = f"{sys.platform} {kernel.machine}, {libc}"
    return Facts(__version__, sys.version.split()[0], platform, capacity, space.f_bavail * space.f_frsize)


def identity_of(folder: bytes) -> bytes:
    """Equal for two processes only if they are on one running kernel and mean the same folder; empty if unknown."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        status = os.stat(folder)
        return b"%s %d %d" % (file.read(), status.st_dev, status.st_ino)
    return b""
