"""Finds the GPUs that this host may use, and makes the variables that show a task only its own."""

import glob
import itertools
import os
import re
import subprocess
from collections.abc import Sequence

from covey.model.errors import InputError

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
OPENCL = "GPU_DEVICE_ORDINAL"
_MAX_GPUS = 4096
_NVIDIA_DRIVER = "/dev/nvidiactl"
_AMD_NODES = "/sys/class/kfd/kfd/topology/nodes"


class VisibleGpus:
    """The GPUs of a worker. Each of `entries` is an index or UUID, as CUDA_VISIBLE_DEVICES and its like take."""

    def __init__(self, declared: int | Sequence[str] | None) -> None:
        """Takes the `declared` count or entries, or else detects the GPUs."""
        self._is_amd = _is_amd()
        allowed = self._inherited()
        if isinstance(declared, int):
            if not 0 <= declared <= _MAX_GPUS:
                raise InputError(f"--gpus {declared}: give a number from 0 to {_MAX_GPUS}")
            if allowed is not None and declared > len(allowed):
                raise InputError(f"--gpus {declared}: this shell's *_VISIBLE_DEVICES allows only {len(allowed)}")
            self.entries = [*map(str, range(declared))] if allowed is None else allowed[:declared]
        elif declared is not None:
            self.entries = list(declared)
            are_valid = all(re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w/-]+", entry) for entry in declared)
            if len(set(declared)) < len(declared) or not are_valid:
                raise InputError(f"--gpus {','.join(declared)}: give a count, or distinct indexes or UUIDs such as 0,2")
        elif allowed is not None:
            self.entries = allowed
        else:
            self.entries = _list_amd() if self._is_amd else _list_nvidia()

    def _inherited(self) -> list[str] | None:
        """Returns the entries that this process's variables allow. A task's list replaces ours."""
        if not self._is_amd:
            return _entries(CUDA)
        outer = _entries(ROCR)
        inner = _entries(HIP) or _entries(CUDA)
        if (os.environ.get(HIP) or os.environ.get(CUDA, "")).startswith("-"):  # the usual way to hide them all
            return []
        if not inner or outer is None or inner == outer:  # Slurm gives every layer the same list
            return inner or outer
        return [outer[int(index)] for index in inner if index.isdigit() and int(index) < len(outer)]

    def identities(self) -> list[str]:
        """Returns for each entry a name that all of this host's processes have for that GPU."""
        cards = [] if self._is_amd else _list_nvidia()
        job = os.environ.get("SLURM_JOB_ID", "")  # whose GPUs may be numbered from 0, whichever they are
        names = []
        for entry in self.entries:
            matching = [card for card in cards if card.startswith(entry)]
            if entry.isdigit():
                matching = cards[int(entry) :] or [f"{job} {entry}"]
            names.append(f"gpu {os.uname().nodename} {(matching or [entry])[0]}")
        return names

    def variables(self, indexes: Sequence[int]) -> dict[bytes, bytes]:
        """Returns the variables that show a task the GPUs at these indexes of `entries`."""
        own = ",".join(self.entries[index] for index in indexes)
        if not self._is_amd:
            return {CUDA.encode(): os.fsencode(own)}
        # The inner layers count within what ROCR leaves; the same list in both would hide the GPU.
        within = ",".join(map(str, range(len(indexes)))).encode()
        return {
            ROCR.encode(): os.fsencode(own),
            **{name.encode(): within for name in (HIP, CUDA, OPENCL) if name in os.environ},
        }


def _is_amd() -> bool:
    """Says whether the GPUs are AMD's. Variables settle only a tie, since Slurm sets those of every vendor."""
    has_amd = bool(_list_amd())
    only_amd_is_named = (ROCR in os.environ or HIP in os.environ) and CUDA not in os.environ
    if not (has_amd or only_amd_is_named):
        return False
    has_nvidia = os.path.exists(_NVIDIA_DRIVER) or bool(_list_nvidia())
    return only_amd_is_named if has_amd == has_nvidia else has_amd


def _entries(name: str) -> list[str] | None:
    if name not in os.environ:
        return None
    entries = (entry.strip() for entry in os.environ[name].split(","))
    return [*dict.fromkeys(itertools.takewhile(re.compile("[0-9]+$|GPU-|MIG-").match, entries))]


def _list_nvidia() -> list[str]:
    """Lists NVIDIA's GPUs by UUID, since CUDA and nvidia-smi may number them differently."""
    try:
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, stdin=subprocess.DEVNULL, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    found: list[str] = []
    for card in re.split("(?m)^(?=GPU )", listed.decode(errors="replace")):
        found += re.findall(r"UUID: (MIG-[^)\s]+)", card) or re.findall(r"UUID: (GPU-[^)\s]+)", card)
    return found


def _list_amd() -> list[str]:
    count = 0
    for path in glob.glob(f"{_AMD_NODES}/*/properties"):
        try:
            with open(path) as file:
                count += bool(re.search(r"(?m)^simd_count [1-9]", file.read()))
        except OSError:  # a node that this container may not use
            continue
    return [*map(str, range(count))]
