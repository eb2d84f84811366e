"""The record of one attempt of a task. The store keeps these structs as they are encoded here."""

import io
import os
import stat
import time
import zlib
from collections import Counter
from collections.abc import Iterator

from msgspec import Raw, Struct, msgpack

from covey.model.failure import FAILING_SUBTESTS, crash_in, of_case, subtests_in
from covey.model.verdict import Verdict

Contents = dict[str, bytes]
"""Output and other small contents, by their SHA-256."""
KeyParts = dict[str, bytes]
"""The parts of a cache key: a digest for each thing that could change the result, by that thing's name."""
Series = dict[str, list[tuple[int, float]]]
"""The values of each metric that was reported more than once, with their numbers, counted from 1."""

MAX_LOSSES = 3
"""How often a task may lose its worker before it is an error."""
NOT_KEPT = "; not kept: "
"""What stands in a `cache_note` before the reason for which the cache did not take the attempt."""
WORKSPACE = "workspace"
"""The late value that is put before the coordinator's paths in a task whose files were shipped."""
ON_DEVICE = "on device"
"""The late value that is put before the host's paths on a device."""
_CASES_AT_ONCE = 10_000
_ARRAY32 = b"\xdd"  # MessagePack's mark of an array whose length takes four bytes


def add_content(contents: Contents, data: bytes) -> str:
    """Adds the data to `contents`, and returns its digest."""
    import hashlib  # a run of silent tasks never loads OpenSSL

    digest = hashlib.sha256(data).hexdigest()
    contents[digest] = data
    return digest


class Case(Struct, array_like=True, omit_defaults=True, gc=False):
    """A sub-result that a task reports. Its six fields fill 64 bytes, and a task may have a million."""

    name: str
    verdict: Verdict
    reason: str = ""
    seconds: float | None = None
    output: str = ""
    failure: str = ""
    """The kind of crash that its output reports, and how many of its subtests failed; see `model/failure.py`."""

    @property
    def crash(self) -> str:
        return crash_in(self.failure) if FAILING_SUBTESTS in self.failure else self.failure

    @property
    def failed_subtests(self) -> int:
        return subtests_in(self.failure)

    def set_crash(self, crash: str) -> None:
        self.failure = of_case(crash, self.failed_subtests)


class StoredOutput(Struct, omit_defaults=True):
    """A reference to the stored copy of a task's stdout or stderr."""

    digest: str
    size: int
    """The bytes that the task wrote, which are more than were stored if `cut`."""
    cut: bool = False


class FileEntry(Struct, omit_defaults=True):
    """A file, folder or symbolic link that is stored from {out}, or shipped to a worker or device."""

    path: bytes
    mode: int
    size: int = 0
    digest: str = ""
    link: bytes = b""
    modified_ms: int = 0
    """A shipped file's time, by which `make` tells what is up to date."""

    @property
    def is_stand_in(self) -> bool:
        return stat.S_ISREG(self.mode) and not self.digest


def plain_file_entry(path: bytes, status: os.stat_result, digest: str = "") -> FileEntry:
    """Returns the entry by which a file is shipped. Without a digest, it goes as a stand-in."""
    return FileEntry(path, status.st_mode, status.st_size, digest, modified_ms=status.st_mtime_ns // 1_000_000)


class ComparedFile(Struct, array_like=True):
    """The expected file that the output did not match."""

    entry: int | None
    """The file's index in `expect`, or None if no file existed."""
    digest: str = ""


class Phase(Struct, array_like=True):
    """A named span of time that a task reported with `covey.phase`."""

    name: str
    started: float
    seconds: float


class MemberAttempt(Struct, omit_defaults=True):
    """The attempt of one member of a gang."""

    rank: int
    role: str
    attempt: "Attempt"
    was_stopped: bool = False
    """Whether covey stopped it, because of another member or with the whole gang."""
    is_last: bool = True
    """False if it was lost, and another took its rank."""


class Attempt(Struct, omit_defaults=True, gc=False):
    """One execution of a task, with its verdict, figures and output."""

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
    stdout: StoredOutput | None = None
    stderr: StoredOutput | None = None
    diff: str = ""
    """The digest of the difference from the expected file."""
    cases: str = ""
    """The digest of the packed cases."""
    case_counts: dict[Verdict, int] = {}
    files: list[FileEntry] = []
    late: dict[str, bytes] = {}
    """The values of {scratch} and the other late placeholders."""
    notes: list[str] = []
    matched_rules: list[str] = []
    """The origins of the rules that matched a case."""
    compared: ComparedFile | None = None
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
    """Whether the task seems to have missed a file that was not shipped."""
    lost: bool = False
    """Whether its worker or device was lost or at fault. A lost attempt uses up no retry."""
    losses: int = 0
    """How many earlier attempts were lost."""
    members: list[MemberAttempt] = []
    """The attempts of a gang's members. The one that decided the verdict comes first."""
    interference: str = ""
    """What outside the task may have caused its verdict, such as a dead service. `--resume` runs it again."""
    failure: str = ""
    """How it failed, also under an xfail; see `model/failure.py`."""
    is_diagnosed: bool = False
    """Whether `reason` quotes the line of output that says what went wrong."""
    missing_expected: str = ""
    """The expected file that did not exist, if it passed by printing nothing."""
    reads: str = ""
    """The digest of its ReadSet, if it was observed."""
    declared: KeyParts = {}
    """Its declared files as they were when it started, for --resume."""
    is_remote: bool = False
    """Whether it is red and ran on a cluster, so that reports name its worker."""
    of_host: KeyParts = {}
    """The parts of its cache key that are the coordinator's variables and programs, for --resume."""
    reproduce: str = ""
    """In a merged run, which has no commands, the line that its shard gave to run it again."""
    series: str = ""
    """The digest of its packed Series."""
    is_continued: bool = False
    """Whether it began with something in its {checkpoint}, so that its time is only a part of the task's."""

    def set_error(self, reason: str) -> None:
        self.verdict = Verdict.ERROR
        self.reason = reason

    def digests(self) -> list[str]:
        """Returns the digests of all the contents that this attempt refers to."""
        if not (self.stdout or self.stderr or self.diff or self.cases or self.children or self.files or self.members):
            return [*filter(None, (self.reads, self.series))] if self.reads or self.series else []
        outputs = [output.digest for output in (self.stdout, self.stderr) if output]
        outputs += [digest for member in self.members for digest in member.attempt.digests()]
        files = (file.digest for file in self.files)
        return [*filter(None, (*outputs, self.diff, self.cases, self.children, self.reads, self.series, *files))]

    def processes(self) -> list["Attempt"]:
        """Returns the attempts that occupied a slot: this one, or those of a gang's members."""
        return [member.attempt for member in self.members] or [self]


def error_attempt(
    number: int, reason: str, worker: str, slot: int, *, seconds: float = 0.0, lost: bool = False
) -> Attempt:
    """Returns the record of an attempt that has just ended without a reply from its slot, after so many seconds."""
    return Attempt(
        number, Verdict.ERROR, reason, worker, slot, started=time.time() - seconds, seconds=seconds, lost=lost
    )


def varying_paths(late: dict[str, bytes]) -> list[tuple[bytes, bytes]]:
    """Returns the folders that differ for each attempt, each with the placeholder that stands for it in output."""
    prefixes = [(late[name], b"") for name in (ON_DEVICE, WORKSPACE) if name in late]
    names = [
        name for name in late if name in ("scratch", "out", "checkpoint") or name.startswith(("needs.", "gather."))
    ]
    names = [name for name in names if late[name].startswith(b"/")]  # a service may be called `gather`
    return prefixes + [(late[name], b"{%s}" % name.encode()) for name in names]


def pack_cases(cases: list[Case]) -> bytes:
    """Returns the compressed MessagePack of the list. It encodes a part at a time, since there may be a million."""
    if len(cases) <= _CASES_AT_ONCE:
        return zlib.compress(msgpack.encode(cases), 1)
    compressor = zlib.compressobj(1)
    packed = io.BytesIO()  # which hands its buffer over without a copy
    packed.write(compressor.compress(_ARRAY32 + len(cases).to_bytes(4)))
    for first in range(0, len(cases), _CASES_AT_ONCE):
        packed.write(compressor.compress(b"".join(map(msgpack.encode, cases[first : first + _CASES_AT_ONCE]))))
    packed.write(compressor.flush())
    return packed.getvalue()


def set_cases(attempt: Attempt, cases: list[Case], contents: Contents) -> None:
    """Makes these the attempt's cases, and adds their packed form to `contents`."""
    attempt.cases = add_content(contents, pack_cases(cases))
    attempt.case_counts = dict(Counter(case.verdict for case in cases))


def unpack_cases(data: bytes) -> Iterator[Case]:
    """Decodes one case at a time, since a million of them take three times the memory of their encodings."""
    return map(msgpack.Decoder(Case).decode, msgpack.decode(zlib.decompress(data), type=list[Raw]))


def pack_series(series: Series) -> bytes:
    return zlib.compress(msgpack.encode(series), 1)


def unpack_series(data: bytes) -> Series:
    return msgpack.decode(zlib.decompress(data), type=Series)
