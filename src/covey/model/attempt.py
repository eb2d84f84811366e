"""What one try of a task leaves behind. The store keeps these as they are encoded here."""

import zlib
from collections import Counter

from msgspec import Struct, msgpack

from covey.model.verdict import Verdict

Contents = dict[str, bytes]
"""Bytes by their SHA-256."""
Parts = dict[str, bytes]
"""What a cache key is made of: a digest for each thing that could change the result."""

MOST_LOSSES = 3
WORKSPACE = "workspace"
"""The late value that stands before the coordinator's paths in a task whose files were shipped."""
ON_DEVICE = "on device"
"""The one that stands before the host's paths on a device."""


def add_content(contents: Contents, data: bytes) -> str:
    import hashlib  # a run of silent tasks never loads OpenSSL

    digest = hashlib.sha256(data).hexdigest()
    contents[digest] = data
    return digest


class Case(Struct, array_like=True, omit_defaults=True, gc=False):
    name: str
    verdict: Verdict
    reason: str = ""
    seconds: float | None = None
    output: str = ""
    crash: str = ""
    """The kind of crash that its output reports, if any."""
    failed_subtests: int = 0


class Output(Struct, omit_defaults=True):
    digest: str
    size: int
    """What the task wrote, which is more than was kept if `cut`."""
    cut: bool = False


class KeptFile(Struct, omit_defaults=True):
    """A file, folder or symbolic link below {out}."""

    path: bytes
    mode: int
    size: int = 0
    digest: str = ""
    link: bytes = b""


class Compared(Struct, array_like=True):
    """The expected file that the output did not match."""

    entry: int | None
    """Its index in `expect`; None if no file existed."""
    digest: str = ""


class Phase(Struct, array_like=True):
    name: str
    started: float
    seconds: float


class Member(Struct, omit_defaults=True):
    """One process of a gang."""

    rank: int
    role: str
    attempt: "Attempt"
    was_stopped: bool = False
    """By covey, because of another member or with the whole gang."""
    is_last: bool = True
    """False if it was lost, and another took its rank."""


class Attempt(Struct, omit_defaults=True):
    number: int
    verdict: Verdict
    reason: str = ""
    worker: str = ""
    slot: int = 0
    started: float = 0.0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    peak_memory: int | None = None
    exit_status: int | None = None
    signal: int | None = None
    stdout: Output | None = None
    stderr: Output | None = None
    diff: str = ""
    """The digest of the difference from the expected file."""
    cases: str = ""
    """The digest of the packed cases."""
    case_counts: dict[Verdict, int] = {}
    files: list[KeptFile] = []
    late: dict[str, bytes] = {}
    """What {scratch} and its like stood for."""
    notes: list[str] = []
    matched_rules: list[str] = []
    """The origins of the rules that matched a case."""
    compared: Compared | None = None
    metrics: dict[str, float] = {}
    phases: list[Phase] = []
    children: str = ""
    """The digest of what it wrote to {children}."""
    gpus: str = ""
    cached: bool = False
    cache_note: str = ""
    """Why the cache did not serve it, or did not keep it."""
    device: str = ""
    may_lack_files: bool = False
    """It seems to have missed a file that was not shipped."""
    lost: bool = False
    """Its worker or device was lost or at fault, so it does not count as a try."""
    losses: int = 0
    """How many earlier attempts were lost."""
    members: list[Member] = []
    """The one that decided the verdict comes first."""
    interference: str = ""
    """What outside the task may have caused its verdict, such as a dead service. `--resume` runs it again."""
    failure: str = ""
    """How it failed, also under an xfail; see `model/failure.py`."""
    is_diagnosed: bool = False
    """Its reason quotes the line of its output that says what went wrong."""
    missing_expected: str = ""
    """The expected file that did not exist, if it passed by printing nothing."""

    def digests(self) -> list[str]:
        """Of all the contents that it refers to."""
        if not (self.stdout or self.stderr or self.diff or self.cases or self.children or self.files or self.members):
            return []
        outputs = [output.digest for output in (self.stdout, self.stderr) if output]
        outputs += [digest for member in self.members for digest in member.attempt.digests()]
        return [*filter(None, (*outputs, self.diff, self.cases, self.children, *(f.digest for f in self.files)))]

    def processes(self) -> list["Attempt"]:
        """Each that had a slot: itself, or a gang's members."""
        return [member.attempt for member in self.members] or [self]


def varying_paths(late: dict[str, bytes]) -> list[tuple[bytes, bytes]]:
    """The folders that differ for each attempt, with the placeholders that they read as."""
    prefixes = [(late[name], b"") for name in (ON_DEVICE, WORKSPACE) if name in late]
    names = [name for name in late if name in ("scratch", "out") or name.startswith("needs.")]
    return prefixes + [(late[name], b"{%s}" % name.encode()) for name in names]


def pack_cases(cases: list[Case]) -> bytes:
    return zlib.compress(msgpack.encode(cases), 1)


def keep_cases(attempt: Attempt, cases: list[Case], contents: Contents) -> None:
    attempt.cases = add_content(contents, pack_cases(cases))
    attempt.case_counts = dict(Counter(case.verdict for case in cases))


def unpack_cases(data: bytes) -> list[Case]:
    return msgpack.decode(zlib.decompress(data), type=list[Case])
