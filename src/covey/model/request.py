"""What a run was asked to do. It is stored, so that the run can be resumed, run again and compared."""

import os
import re
from typing import Literal

from msgspec import Struct, field

from covey.model.task import Labels
from covey.model.text import escape_surrogates, to_text

CACHE_BY_DEFAULT = "cache_by_default"
"""The entry of a request's `forced` for --cache. Unlike the others, it yields to the suite's own `cache`."""
ISOLATE = "isolate"
"""The entry of `forced` for --isolate."""
SHARD_IN_SCOPE = re.compile(r"(?:^| )--shard ([0-9]{1,9})/([0-9]{1,9})")
REPEAT_IN_SCOPE = re.compile(r"(?:^| )--repeat ([0-9]{1,9})(?= --failed |$)")


class SuiteSource(Struct, omit_defaults=True):
    """Where a run's suite came from, so that it can be loaded again."""

    kind: Literal["file", "command", "python"]
    path: bytes = b""
    """The suite file, or the folder of an ad hoc run. It is stored relative to the state folder."""
    document: bytes = b""
    """An ad hoc run's suite, as JSON."""
    label: str = ""
    """What tells it from other suites in one store; empty for a covey.toml."""
    is_uploaded: bool = False
    """Whether the path is on a server's client, and so is stored as it is."""

    def folder(self) -> str:
        return escape_surrogates(to_text(os.path.dirname(self.path) if self.kind == "file" else self.path))


class Selection(Struct, omit_defaults=True):
    """The part of a suite that -s, -t, -k, --sample, --shard and --repeat choose."""

    values: dict[str, list[str]] = {}
    tasks: list[str] = []
    ids: list[str] = []
    shard: tuple[int, int] | None = None
    repeat: int | None = None
    timings: dict[str, float] = {}
    """The seconds by which the shards are balanced, by id."""
    sample: int | None = None
    seed: int = 0

    def sample_options(self) -> list[str]:
        return ["--sample", str(self.sample), "--seed", str(self.seed)] if self.sample else []


class Revision(Struct, omit_defaults=True):
    """The state of a suite's git checkout when a run began. It is empty if there is none."""

    commit: str = ""
    branch: str = ""
    dirty: bool = False
    """Whether a tracked file differed from the commit."""
    code: str = ""
    """A digest of the commit, the changed files, the suite and the environment; empty if they are not all known."""
    edited: float = 0.0
    """When a file that git does not track, such as a build's, was last written."""
    other_files: int = 0
    """How many such files and folders there were."""


class RunRequest(Struct, omit_defaults=True):
    """The suite, the selection and the overrides of one run."""

    source: SuiteSource = field(name="recipe")
    selection: Selection
    forced: dict[str, int | float | None] = {}
    """Task fields from the command line, which override the suite's."""
    failed_in: int | None = None
    """The run whose red tasks it was narrowed to."""
    placement: list[str] = []
    """The options that chose its workers and their slots, such as --on and -j, for a line that runs a task again."""
    launcher: list[str] = []
    """What stood before `covey`, such as mpiexec."""
    children: list[str] = []
    """The red children that --failed has narrowed their parents to."""
    linger: float = 0.0
    """How long its tasks on ssh hosts may outlast its coordinator."""
    linger_hosts: list[str] = []
    """The hosts on which they may, also from before a resume."""
    name: str = ""
    revision: Revision = field(default_factory=Revision)
    shard_basis: str = ""
    """A digest of all that its shard was computed from, which must be the same for the other shards."""
    undrawn: str = ""
    """How many tasks --sample has left out. It is text, since the number may have more than 64 bits."""
    is_probe: bool = False
    """Whether `covey bisect` has made it. No list or history has such a run."""
    empties_work: bool = False
    """Whether each task begins with an empty {work}, as for a probe that must not depend on earlier ones."""
    is_merged: bool = False
    """Whether `covey merge` has made it. The label of its source is then its whole scope."""

    def scope(self) -> str:
        """Returns a text that is equal for two runs that were meant to have the same tasks."""
        selection = self.selection
        words = [
            self.source.label,
            *(f"-s {axis}={','.join(sorted(selection.values[axis]))}" for axis in sorted(selection.values)),
            *(f"-t {name}" for name in sorted(selection.tasks)),
            *(f"-k {pattern}" for pattern in sorted(selection.ids)),
            *selection.sample_options(),
            "--shard {}/{}".format(*selection.shard) if selection.shard else "",
            f"--repeat {selection.repeat}" if selection.repeat else "",
            f"--failed (run {self.failed_in})" if self.failed_in else "",
        ]
        return " ".join(filter(None, words))


def scope_without_repeat(scope: str) -> str:
    return REPEAT_IN_SCOPE.sub("", scope).strip()


def are_comparable(one: RunRequest, other: RunRequest) -> bool:
    """Says whether two runs have the same suite and selection."""
    is_same_suite = one.source.path == other.source.path or one.is_merged or other.is_merged
    return is_same_suite and scope_without_repeat(one.scope()) == scope_without_repeat(other.scope())


class RunOptions(Struct):
    """The checked options that say how a run is executed, here or on a server. A server stores them."""

    jobs: int | None = None
    max_failures: int | None = None
    cache: bool = True
    only: Labels = ()
    wait: float | None = None
    interface: str = ""
    verify_cache: bool = False
