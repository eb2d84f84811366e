"""Where a job's process begins."""

import os
from typing import NoReturn

from covey.backends.backend import ClusterLost
from covey.backends.extras import silence_libraries
from covey.model.errors import CoveyError, InputError
from covey.model.ids import unicode
from covey.server.jobs import messages as j
from covey.server.jobs.line import Line

_NICENESS = 10
"""Tasks on the server's own slots inherit it, and leave the server its turn."""


def main(fd: int) -> NoReturn:
    line = Line(fd)
    os.nice(_NICENESS)
    silence_libraries()
    try:
        _do(line.heard.get(), line)
        line.say(j.Done())
    except ClusterLost as error:
        line.say(j.Stalled(unicode(str(error))))
    except (CoveyError, OSError) as error:
        status = getattr(error, "status", 400 if isinstance(error, InputError) else 500)
        line.say(j.Failed(unicode(str(error)), status, getattr(error, "digests", [])))
    os._exit(0)


def _do(work: j.ToJob, line: Line) -> None:
    if isinstance(work, j.Coordinate):
        from covey.server.jobs.coordinating import coordinate

        coordinate(work, line)
    elif isinstance(work, j.Report):
        from covey.server.stored import write_report

        write_report(work)
    elif isinstance(work, j.Inspect | j.Hold):
        from covey.server.jobs.visiting import hold, inspect

        inspect(work, line) if isinstance(work, j.Inspect) else hold(work, line)
