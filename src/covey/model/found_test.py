"""What covey knows of another runner's suite: how to call the runner, the tests that it lists, and their outcomes."""

import zlib
from typing import Any

from msgspec import Struct, msgpack

from covey.model.command import Command
from covey.model.verdict import Verdict


class RunnerSpec(Struct, omit_defaults=True):
    """A task's `tests` field with its axes filled in."""

    kind: str
    paths: list[bytes]
    """As they were written, so perhaps relative to the task's folder."""
    program: list[bytes] = []
    args: list[bytes] = []
    batch: bool = True
    has_build_tree: bool = False
    """Whether its paths lead into one that was built where the suite is, and not in a folder of covey's."""
    ships_suite: bool = False
    """Whether its first input is all in the suite's folder, for want of `inputs`."""


class Outcome(Struct, omit_defaults=True):
    """A runner's verdict on one test."""

    verdict: Verdict
    reason: str = ""
    output: bytes = b""
    seconds: float | None = None
    """By default the time that `run_test` took."""
    exit_status: int | None = None
    signal: int | None = None
    """These two are set if the end of a process is the reason. covey then looks in the output for its cause."""
    notes: list[str] = []
    is_shared: bool = False
    """Whether other tests of its process may be the cause. Running it alone then proves nothing, so it is an error."""


class FoundTest(Struct, omit_defaults=True):
    """One test that a runner has listed."""

    name: str
    """The runner's own name for it."""
    reproduce: list[bytes] = []
    """The runner's own command for this test alone, for the task's folder."""
    process: Command | None = None
    """What the adapter starts for it, if that depends on the test. covey translates its paths for each worker."""
    data: dict[str, Any] = {}
    """Whatever else the adapter needs to run it."""
    outcome: Outcome | None = None
    """Set if the listing has decided it, as for a disabled test, or a module that cannot be imported."""
    scope: str = ""
    """What stands before its name in its id, where names are not unique, such as the program that has it."""
    occurrence: int = 1
    """Its number among the tests with the same scope and name. covey sets this."""
    batch: str | None = None
    """Tests with the same text here may share a process. With None it has one of its own."""
    group: str = ""
    """Tests of one group, such as a module, stay in one process unless splitting them pays."""
    is_group_whole: bool = False
    """Whether its group is never split."""
    cpus: int | None = None
    """The cores that it takes; 0, or more than a worker has, is all of them."""
    locks: dict[str, int] = {}
    """The semaphores that it takes, each with the number of tests that may hold it at once."""
    after: list[str] = []
    """The names of tests that must have ended first, if they are selected."""
    needs: list[str] = []
    """The names of tests that are selected with it, and must have ended without being red."""
    cleanups: list[str] = []
    """The names of further tests that are selected with it."""
    is_stateful: bool = False
    """Whether it leaves or uses state on its host, as with a fixture. It runs where it was listed.

    If its group is whole as well, that is selected whole.
    """
    seconds: float | None = None
    """The runner's own estimate."""


def pack_tests(tests: list[FoundTest]) -> bytes:
    return zlib.compress(msgpack.encode(tests), 1)


def unpack_tests(data: bytes) -> list[FoundTest]:
    return msgpack.decode(zlib.decompress(data), type=list[FoundTest])
