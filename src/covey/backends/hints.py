"""Guesses which undeclared file a shipped task has missed."""

import os
import re

from covey.model.attempt import WORKSPACE
from covey.model.errors import listing
from covey.model.ids import to_bytes, to_text, unicode
from covey.model.verdict import Verdict
from covey.runner.messages import Ended, Start

_COMPLAINT = re.compile(rb"(?i)no such file|not found|can(?:no|')t (?:open|find|access|stat)|no module named|not exist")
_WORD = re.compile(rb"[\w./+@\x80-\xff-]+")
_MOST_READ, _MOST_WORDS = 1 << 16, 300
_ADVICE = "this worker does not see the suite's folder, and gets only the files that `inputs` names"


def missing_file_hint(start: Start, ended: Ended, root: bytes) -> list[str]:
    """Also for a green task that complains, since `! grep -r TODO src` passes where there is no src."""
    attempt, command = ended.attempt, start.task.command
    streams = [ended.contents.get(output.digest, b"") for output in (attempt.stderr, attempt.stdout) if output]
    lines = b"\n".join([to_bytes(attempt.reason), *(stream[-_MOST_READ:] for stream in streams)]).split(b"\n")
    complaints = [*filter(_COMPLAINT.search, lines)]
    has_failed = attempt.verdict in (Verdict.FAIL, Verdict.ERROR, Verdict.XFAIL) and not attempt.lost
    if not (complaints or has_failed):
        return []
    script = command.script
    own = [*script.texts, *(word for hole in script.holes for word in hole.words)] if script else command.argv
    text = b" ".join(complaints or own).replace(attempt.late.get(WORKSPACE, b"\0"), b"")
    shipped = {file.path for file in start.files or ()}
    folders = [*dict.fromkeys([command.cwd, root, *(os.path.dirname(f.path) for f in start.files or () if f.digest)])]
    missed: dict[str, None] = {}
    for word in [*dict.fromkeys(_WORD.findall(text))][:_MOST_WORDS]:
        for path in (os.path.normpath(os.path.join(f, name)) for f in folders[:10] for name in (word, word + b".py")):
            if path.startswith(root + b"/") and path not in shipped and b"\0" not in path and os.path.exists(path):
                missed[unicode(to_text(path[len(root) + 1 :]))] = None
    if missed:
        return [f"it may have missed {listing([*missed], 3)}: {_ADVICE}"]
    return [f"it may have missed a file: {_ADVICE}"] if complaints and has_failed else []
