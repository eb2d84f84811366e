"""Rewrites a script so that any stage can fail its pipeline.

The shell's own option will not do: dash and older devices lack it, and it counts the SIGPIPE that ends `yes | head`.
So each stage writes its number and status to a further pipe, whose reader exits with the last bad one:

    { { ( (a); echo 1 $? >&9 ) | ( (b) >&8; echo 2 $? >&9 ); } 9>&1 | _covey_pipe 2; } 8>&1

No line is added, so the shell's messages keep their line numbers and here-documents their place.
"""

import re

from covey.suite.shell_syntax import AndOrList, Pipeline, pipelines_in

# A shell reports SIGPIPE as 141. A stage that has not reported was killed with its subshell.
_STATUS_READER = (
    b"_covey_pipe() { _covey_left=$1 _covey_at=0 _covey_worst=0; "
    b"while IFS=' ' read -r _covey_stage _covey_status; do _covey_left=$((_covey_left - 1)); "
    b"case $_covey_status in 0) continue;; 141) [ $_covey_stage = $1 ] || continue;; esac; "
    b"[ $_covey_stage -lt $_covey_at ] || _covey_at=$_covey_stage _covey_worst=$_covey_status; done; "
    b"[ $_covey_left = 0 ] || return 137; "
    b"return $_covey_worst; }; "
)
# The outer subshell must outlive a failure, and stay out of a trace, while the stage keeps the script's -e and -x.
_OPEN_STAGE = (
    b"( { _covey_before=$? _covey_options=$-; set +ex; } 2>/dev/null; ( exec %s%d>&- %d>&-; "
    b"case $_covey_options in *e*) set -e;; esac; case $_covey_options in *x*) set -x;; esac; "
)


class TooManyDescriptors(Exception):
    """The script leaves fewer than two of the descriptors 3 to 9 free."""


def with_pipefail(script: bytes, statements: list[AndOrList]) -> bytes:
    """Returns the rewritten script. Raises TooManyDescriptors."""
    pipelines = [pipeline for pipeline in pipelines_in(statements) if len(pipeline.stages) > 1]
    if not pipelines:
        return script
    free = [fd for fd in range(9, 2, -1) if not re.search(rb"(?<!\w)%d[<>]|[<>]& *%d|/fd/%d" % (fd, fd, fd), script)]
    if len(free) < 2:
        raise TooManyDescriptors
    openings: dict[int, bytes] = {}
    closings: dict[int, bytes] = {}
    for pipeline in pipelines:  # the outer ones come first
        for start, opening, end, closing in _insertions(script, pipeline, status_fd=free[0], output_fd=free[1]):
            openings[start] = openings.get(start, b"") + opening
            closings[end] = closing + closings.get(end, b"")
    pieces = [_STATUS_READER]
    copied = 0
    for offset in sorted(openings.keys() | closings.keys()):
        pieces += [script[copied:offset], closings.get(offset, b""), openings.get(offset, b"")]
        copied = offset
    return b"".join([*pieces, script[copied:]])


def _insertions(
    script: bytes, pipeline: Pipeline, status_fd: int, output_fd: int
) -> list[tuple[int, bytes, int, bytes]]:
    """Returns where each bracket opens, its opening, where it closes and its closing."""
    stages = pipeline.stages
    ending = b"; } %d>&1 | { set +x; _covey_pipe %d; } 2>/dev/null; } %d>&1 " % (status_fd, len(stages), output_fd)
    found = [(stages[0].start, b" { { ", stages[-1].end, ending)]
    for number, stage in enumerate(stages, 1):
        output = b">&%d " % output_fd if stage is stages[-1] else b""
        # The descriptors are closed so that a process in the background does not keep the reader waiting.
        opening = _OPEN_STAGE % (output, status_fd, output_fd)
        if b"$?" in script[stage.start : stage.end]:
            opening += b"(exit $_covey_before) && :; "
        found.append((stage.start, opening, stage.end, b" ); echo %d $? >&%d )" % (number, status_fd)))
    return found
