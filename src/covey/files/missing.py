"""Guesses which undeclared file a task has missed on a worker or device that got only copies."""

import functools
import glob
import itertools
import os
import re
from collections.abc import Callable

from covey.model.attempt import ON_DEVICE, WORKSPACE
from covey.model.text import escape_surrogates, join_truncated, to_bytes, to_text
from covey.model.verdict import Verdict
from covey.protocol.slot import AttemptFinished, StartTask

_COMPLAINT = re.compile(rb"(?i)no such file|not found|can(?:no|')t (?:open|find|access|stat)|no module named|not exist")
_NOT_ABOUT_DATA = re.compile(
    rb"(?i)no module named|cannot find (?:module|package)|can't locate \S+ in @INC|command not found"
    rb"|sh(?:\[\d+\])?: (?:\S+: )+(?:inaccessible or )?not found"
    rb"|shared (?:object|librar)|library not loaded|(?:library|version) \S+ not found|cannot link executable"
    rb"|/ld-[\w.-]+\.so|bad interpreter|required file not found|^(?:/usr/bin/)?env: |^(?:it )?c(?:an|ould )not start "
)
"""A complaint about a program, module or library that is not installed, or is for another system."""
_COULD_NOT_RUN = (126, 127)
_WORD = re.compile(rb"[\w./*+@\x80-\xff-]+")
_WRITTEN = re.compile(rb">\s*\S+")
_MAX_READ = 1 << 16
_MAX_WORDS = 300
_ADVICE = "this {} does not see the suite's folder, and gets only the files that `inputs` or --input names"


def _may_name_data(line: bytes) -> bool:
    return bool(_COMPLAINT.search(line)) and not _NOT_ABOUT_DATA.search(line)


class MissingFileDetector:
    """Searches a task's command and output for files of the suite that its worker or device lacked."""

    def __init__(self, root: bytes, place: str, find: Callable[[bytes], list[bytes]] = glob.glob) -> None:
        """`place` is "worker" or "device", and `find` returns the suite's files that match a glob."""
        self._root = root
        self._advice = _ADVICE.format(place)
        self._find = find
        self._matches = functools.lru_cache(10_000)(self._look_for)

    def check(self, finished: AttemptFinished, start: StartTask) -> None:
        """Adds what it finds to the attempt, also to a green one: `! grep -r TODO src` passes without src."""
        attempt = finished.attempt
        command = start.task.command
        if attempt.lost or attempt.verdict is Verdict.CANCELLED or finished.lacked == "folder":
            return
        streams = [finished.contents.get(output.digest, b"") for output in (attempt.stderr, attempt.stdout) if output]
        lines = b"\n".join([to_bytes(attempt.reason), *(stream[-_MAX_READ:] for stream in streams)]).split(b"\n")
        complaints = b" ".join(filter(_COMPLAINT.search, lines))
        for prefix in (ON_DEVICE, WORKSPACE):
            complaints = complaints.replace(attempt.late.get(prefix, b"\0"), b"")
        has_failed = attempt.verdict in (Verdict.FAIL, Verdict.ERROR, Verdict.XFAIL)
        script = command.script
        own = [*script.texts, *(word for hole in script.holes for word in hole.words)] if script else command.argv
        # What stands after > is written, and in a task that passes only a glob is likely to be a file at all.
        words = [word for word in _WORD.findall(_WRITTEN.sub(b"", b" ".join(own))) if has_failed or b"*" in word]
        named = self._missed(_WORD.findall(complaints), start)
        if missed := named or self._missed(words, start):
            attempt.may_lack_files = True
            attempt.notes.append(f"it may have missed {join_truncated(missed, 3)}: {self._advice}")
            if named and attempt.verdict is Verdict.XFAIL:
                attempt.verdict = Verdict.ERROR
                attempt.reason = f"it missed {named[0]}, which is not its known failure"
        elif has_failed and attempt.exit_status not in _COULD_NOT_RUN and any(map(_may_name_data, lines)):
            attempt.notes.append(f"it may have missed a file: {self._advice}")

    def _missed(self, words: list[bytes], start: StartTask) -> list[str]:
        """Returns the files of the suite that the words may name, and that were not shipped."""
        if not words:
            return []
        files = start.files or []
        results = start.task.judging.results
        present = {file.path for file in files} | {results and results.file}
        folders = [start.task.command.cwd, self._root, *(os.path.dirname(file.path) for file in files if file.digest)]
        candidates = itertools.product(list(dict.fromkeys(words))[:_MAX_WORDS], list(dict.fromkeys(folders))[:10])
        paths = (path for word, folder in candidates for path in self._matches(folder, word) if path not in present)
        return list(dict.fromkeys(escape_surrogates(to_text(path[len(self._root) + 1 :])) for path in paths))

    def _look_for(self, folder: bytes, word: bytes) -> list[bytes]:
        path = os.path.normpath(os.path.join(folder, word))
        if not path.startswith(self._root + b"/") or b"\0" in path or not word.strip(b"*/."):
            return []
        pattern = re.sub(rb"(\[\*\])+", b"*", glob.escape(path))
        return [found for each in (pattern, pattern + b".py") for found in self._find(each)][:100]
