"""Works out which further files a shipped task needs, from the paths that it looked for and did not find."""

import itertools
import os
import stat
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator

from msgspec import Struct

from covey.files.inputs import NEVER_INPUTS, THIS_HOST, InputFileSystem, is_in_store, is_within
from covey.files.manifest import ExtraFiles
from covey.files.states import counted_entries
from covey.files.tracked import GitFiles
from covey.model.ids import root_id, task_name
from covey.model.reads import LookupInVain, Observed
from covey.model.task import Task
from covey.model.text import escape_surrogates, to_text
from covey.system.walk import ignore_error, walk

_MAX_ROUNDS = 25
_GUESS_AFTER_ROUNDS = 2
_MAX_GUESSED = 2000
_MAX_GUESSED_BYTES = 1 << 20
_SHARED_AFTER_TASKS = 2
_USE_COPY = "write {root} for that folder, and do not use an editable install"


class MissedFiles(Struct):
    """The files that one attempt lacked. `names` is for messages, and `problem` says why they cannot be sent."""

    paths: ExtraFiles
    names: list[str] = []
    problem: str = ""
    note: str = ""
    ignored: set[bytes] = set()  # the stand-ins that it has opened of files that git ignores


class UnsentFiles:
    """The files that one run's tasks get besides their declared ones.

    A listed folder's entries go as stand-ins, and a file's content only once a task opens that.
    What two tasks of one name have missed goes to all of that name.
    """

    def __init__(self, disk: InputFileSystem, root: bytes, checkout: bytes, git: GitFiles | None) -> None:
        """With `git`, the content of a file that is not tracked is never sent."""
        self._git = git
        self._to_build: dict[str, set[bytes]] = {}  # by a task's name, the ignored files that such tasks have opened
        self._disk = disk
        self._root = root
        self._checkout = checkout
        self._own: dict[str, ExtraFiles] = defaultdict(ExtraFiles)  # by id; a runner's tests have their parent's
        self._shared: dict[str, ExtraFiles] = defaultdict(ExtraFiles)  # by the task's name
        self._tasks_missing = Counter[tuple[str, bytes, bool]]()
        self._rounds = Counter[str]()

    def extras_of(self, task: Task, is_observed: bool) -> ExtraFiles:
        """Returns a task's further files. One that is not observed gets no stand-ins, whose use nobody would see."""
        own = self._own.get(_owner(task)) or ExtraFiles()
        shared = self._shared.get(task_name(task.id)) or ExtraFiles()
        whole = own.whole | shared.whole
        names = own.names | shared.names
        return ExtraFiles(whole, names) if is_observed else ExtraFiles(whole | set(filter(self._has_content, names)))

    def example(self, sent: Container[bytes]) -> str:
        """Names a file in the suite's folder that a task lacks, other than a hidden or ignored one or a suite."""
        git = self._git
        if git:
            paths: Iterable[bytes] = (path for path in git.others if not git.ignored_part(path))
        else:
            paths = filter(self._disk.is_plain_file, itertools.islice(self._below(self._root), _MAX_GUESSED))
        for path in paths:
            is_hidden = b"/." in path.removeprefix(self._root)
            if is_within(path, self._root) and not (path in sent or is_hidden or path.endswith(b"/covey.toml")):
                return self._label(path)
        return ""

    def builds_afresh(self, task: Task) -> bool:
        """Says whether a task is to see no file that git ignores, in the hope that it makes those that it reads."""
        return task_name(task.id) in self._to_build

    def find(self, task: Task, observed: Observed) -> MissedFiles | None:
        """Returns the files that a task looked for and lacked, and that the coordinator has."""
        missed = MissedFiles(ExtraFiles())
        git = self._git
        rebuilt = {git.ignored_part(folder) for folder in observed.written_folders} - {b""} if git else set()
        for read in observed.in_vain:
            path = read.path
            mode = self._disk.mode(path)
            if not mode or is_in_store(path.removeprefix(self._checkout)):
                continue
            ignored = git.ignored_part(path) if git and not read.is_decisive else b""
            if path.endswith(b"/.git") and self._disk is not THIS_HOST:  # which many tools try, and can do without
                missed.note = "it looked for .git, which a server gets only if `inputs` names it"
            elif ignored and read.is_written and read.how != "opened":
                continue  # it has built its own
            elif ignored in rebuilt:
                if read.how != "listed" or self._unseen_entries(read):
                    missed.note = f"it built in {self._label(ignored)} without what is there, which git ignores"
            elif ignored and read.how == "opened" and not self.builds_afresh(task):
                missed.ignored.add(path)
                missed.names.append(self._label(path))
            elif read.how == "listed":
                self._add_listing(task, read, missed)
            elif read.how == "other original":
                missed.problem = (
                    f"it read {_text(path)} on its worker, not the other version that was sent; {_USE_COPY}"
                )
            elif read.how == "original":
                missed.problem = f"it looked for {_text(path)} by the coordinator's path; {_USE_COPY}"
            elif read.how != "status" or self._has_content(path):  # its content is only for the cache to compare
                self._add_lookup(read, mode, missed)
        return missed if missed.names or missed.problem or missed.note else None

    def add(self, task: Task, missed: MissedFiles) -> str:
        """Adds the missed files to what the task gets. Returns why another start would not help, or an empty text."""
        self._rounds[task.id] += 1
        if missed.problem:
            return missed.problem
        if self._rounds[task.id] > _MAX_ROUNDS:
            return f"it still missed {missed.names[0]} after {_MAX_ROUNDS} starts; name it in `inputs`"
        if missed.ignored:
            self._to_build.setdefault(task_name(task.id), set()).update(missed.ignored)
            return ""
        own = self._own[_owner(task)]
        shared = self._shared[task_name(task.id)]
        if self._rounds[task.id] > _GUESS_AFTER_ROUNDS:  # as for a chain of imports
            missed.paths.whole |= set(itertools.islice(self._similar_files(missed.paths.whole), _MAX_GUESSED))
        for is_whole, paths, own_paths, shared_paths in (
            (True, missed.paths.whole, own.whole, shared.whole),
            (False, missed.paths.names, own.names, shared.names),
        ):
            for path in paths - own_paths:
                own_paths.add(path)
                key = task_name(task.id), path, is_whole
                self._tasks_missing[key] += 1
                if self._tasks_missing[key] == _SHARED_AFTER_TASKS:
                    shared_paths.add(path)
        return ""

    def _add_listing(self, task: Task, read: LookupInVain, missed: MissedFiles) -> None:
        if not (is_within(read.path, self._checkout) or self._may_send(read.path)):
            return
        lacking = self._unseen_entries(read)
        if self._git and (opened := self._to_build.get(task_name(task.id))):
            lacking = [path for path in lacking if path in opened or self._git.ignored_part(path) != path]
        if lacking:
            missed.paths.names.update(lacking)
            missed.names.append(f"what is in {self._label(read.path)}")

    def _unseen_entries(self, listing: LookupInVain) -> list[bytes]:
        """Returns the paths in a folder that a task has listed which the coordinator has, and the task did not see."""
        entries = self._disk.entries(listing.path) if self._is_folder(listing.path) else []
        unseen = counted_entries(entries, [*listing.own_names, *NEVER_INPUTS])
        return [listing.path + b"/" + entry.name for entry in unseen]

    def _add_lookup(self, read: LookupInVain, mode: int, missed: MissedFiles) -> None:
        path = read.path
        if is_within(self._checkout, path):
            return
        missed.names.append(self._label(path))
        if not self._may_send(path):
            missed.problem = f"it looked for {_text(path)}, which covey sends only if `inputs` names it"
        elif stat.S_ISDIR(mode):
            missed.paths.names.update([path, *itertools.islice(self._below(path), _MAX_GUESSED)])
        elif stat.S_ISREG(mode) and self._has_content(path):
            missed.paths.whole.add(path)
        elif stat.S_ISREG(mode) and (read.how == "absent" or not self._disk.stat(path).st_size):
            missed.paths.names.add(path)
        else:
            withheld = "git does not track" if self._git else "was not uploaded"
            cause = f"{withheld}; name it in `inputs`" if stat.S_ISREG(mode) else "is no plain file"
            missed.problem = f"it looked for {self._label(path)}, which {cause}"

    def _has_content(self, path: bytes) -> bool:
        """Says whether a file's content is there to be sent, and may be."""
        return bool(self._disk.source(path)) and not (self._git and self._git.is_withheld(path))

    def _may_send(self, path: bytes) -> bool:
        """Says whether a missed path may be sent: one in the checkout or, without git, one beside the checkout."""
        if is_within(path, self._checkout):
            return True
        above = os.path.dirname(self._checkout)
        is_beside = path != above != b"/" and is_within(path, above) and b"/." not in path[len(above) :]
        return is_beside and not self._disk.mode(self._checkout + b"/.git")

    def _is_folder(self, path: bytes) -> bool:
        return stat.S_ISDIR(self._disk.mode(path))

    def _below(self, top: bytes) -> Iterator[bytes]:
        for folder in walk([top], on_error=ignore_error, files=self._disk):
            folder.entries = counted_entries(folder.entries, NEVER_INPUTS)
            yield from (folder.path + entry.name for entry in folder.entries)

    def _similar_files(self, paths: set[bytes]) -> Iterator[bytes]:
        """Yields the small files with the same ending in and below the folders of these, but no hidden one."""
        for folder, ending in {(os.path.dirname(path), os.path.splitext(path)[1]) for path in paths}:
            for path in itertools.islice(self._below(folder), 10 * _MAX_GUESSED) if ending else ():
                is_similar = (
                    path.endswith(ending) and b"/." not in path[len(folder) :] and self._disk.is_plain_file(path)
                )
                if is_similar and self._has_content(path) and self._disk.stat(path).st_size <= _MAX_GUESSED_BYTES:
                    yield path

    def _label(self, path: bytes) -> str:
        return _text(os.path.relpath(path, self._root))


def _owner(task: Task) -> str:
    return root_id(task.id) if task.runner else task.id


def _text(path: bytes) -> str:
    return escape_surrogates(to_text(path))
